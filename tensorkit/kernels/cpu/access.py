"""Loads and stores on the CPU: scalar, contiguous, strided and scattered, whole or masked."""

from __future__ import annotations

from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.functional.expression import Expr
from tensorkit.kernels import statements as st
from tensorkit.kernels.analysis import contiguous_start, split_affine
from tensorkit.kernels.cpu.writer import Writer, llvm_type

__all__ = ["load", "store"]

_LINE_BYTES = 64
_PREFETCH_BYTES = 4096


def _stored_dtype(memory: st.Memory) -> str:
    return "uint8" if memory.dtype == "bool" else memory.dtype


def _pointer(w: Writer, memory: st.Memory, offset: Expr) -> str:
    base = w.let(f"inttoptr i64 {w.value(memory.address)} to ptr")
    element = llvm_type(_stored_dtype(memory))
    return w.let(f"getelementptr {element}, ptr {base}, {w.type_of(offset)} {w.value(offset)}")


def _lane_pointers(w: Writer, memory: st.Memory, offset: Expr) -> list[str] | None:
    """One scalar pointer for each lane, which beats a gather when the stride is even."""
    affine = split_affine(offset)
    if affine is None or w.mask:
        return None
    pointers, step = [_pointer(w, memory, affine[0])], w.value(affine[1])
    element = llvm_type(_stored_dtype(memory))
    while len(pointers) < w.width:
        pointers.append(w.let(f"getelementptr {element}, ptr {pointers[-1]}, i64 {step}"))
    return pointers


def _mask(w: Writer) -> tuple[str, str]:
    return llvm_type("bool", w.width), w.mask or "splat (i1 true)"


def _prefetch(w: Writer, pointer: str, nbytes: int) -> None:
    for distance in range(_PREFETCH_BYTES, _PREFETCH_BYTES + nbytes, _LINE_BYTES):
        ahead = w.let(f"getelementptr i8, ptr {pointer}, i64 {distance}")
        # For reading, into every level of the cache, as data.
        w.call(
            "llvm.prefetch.p0", "void", [("ptr", ahead), ("i32", "0"), ("i32", "3"), ("i32", "1")]
        )


def load(w: Writer, statement: st.Load) -> str:
    memory, offset = statement.memory, statement.offset
    dtype = _stored_dtype(memory)
    element, kind = llvm_type(dtype), llvm_type(dtype, w.width * offset.varying)
    align = f"align {ITEMSIZE[dtype]}"
    first = contiguous_start(offset) if offset.varying else offset
    masking = [_mask(w), (kind, "zeroinitializer")]
    if first is not None and not (w.mask and offset.varying):
        pointer = _pointer(w, memory, first)
        if w.prefetches and offset.varying:
            _prefetch(w, pointer, w.width * ITEMSIZE[dtype])
        value = w.let(f"load {kind}, ptr {pointer}, {align}")
    elif first is not None:
        value = w.intrinsic("masked.load", kind, [("ptr", _pointer(w, memory, first)), *masking])
    elif pointers := _lane_pointers(w, memory, offset):
        value = "poison"
        for lane, pointer in enumerate(pointers):
            one = w.let(f"load {element}, ptr {pointer}, {align}")
            value = w.let(f"insertelement {kind} {value}, {element} {one}, i32 {lane}")
    else:
        addresses = llvm_type("ptr", w.width), f"{align} {_pointer(w, memory, offset)}"
        value = w.intrinsic("masked.gather", kind, [addresses, *masking])
    return w.let(f"icmp ne {kind} {value}, zeroinitializer") if memory.dtype == "bool" else value


def _store_first_lanes(w: Writer, dtype: str, value: str, pointer: str, count: Expr) -> None:
    """Without AVX-512 a masked store is missing, or on some processors takes twenty cycles. So each
    bit of `count` stores a piece, behind a branch that a loop predicts."""
    width, element = w.width, llvm_type(dtype)
    if w.target.has("avx512f"):
        arguments = [(llvm_type(dtype, width), value), ("ptr", pointer), _mask(w)]
        w.intrinsic("masked.store", "void", arguments)
        return
    while width > 1:
        (low, high), width = w.halves(value, dtype, width), width // 2
        kind, is_stored = llvm_type(dtype, width), w.value(count & width != 0)
        with w.only_if(is_stored):
            start = w.value(count & -2 * width)
            place = w.let(f"getelementptr {element}, ptr {pointer}, i64 {start}")
            w.do(f"store {kind} {low}, ptr {place}, align {ITEMSIZE[dtype]}")
        value = w.let(f"select i1 {is_stored}, {kind} {high}, {kind} {low}")


def store(w: Writer, statement: st.Store, *, is_aligned: bool) -> None:
    """`is_aligned` promises that a whole vector starts on a multiple of its size, up to 64."""
    memory, offset = statement.memory, statement.offset
    dtype, width = _stored_dtype(memory), w.width * offset.varying
    element, kind = llvm_type(dtype), llvm_type(dtype, width)
    align = f"align {ITEMSIZE[dtype]}"
    value = w.value(statement.value, as_vector=offset.varying)
    if memory.dtype == "bool":
        value = w.let(f"zext {llvm_type('bool', width)} {value} to {kind}")
    first = contiguous_start(offset) if offset.varying else offset
    if first is None and (pointers := _lane_pointers(w, memory, offset)):
        for lane, pointer in enumerate(pointers):
            one = w.let(f"extractelement {kind} {value}, i32 {lane}")
            w.do(f"store {element} {one}, ptr {pointer}, {align}")
        return
    if first is None:
        addresses = llvm_type("ptr", width), f"{align} {_pointer(w, memory, offset)}"
        w.intrinsic("masked.scatter", "void", [(kind, value), addresses, _mask(w)])
        return
    pointer = _pointer(w, memory, first)
    plain = f"store {kind} {value}, ptr {pointer}, {align}"
    if w.count is not None and offset.varying:
        # A masked store is slow on some processors, so a full mask takes the plain one.
        is_plain = w.value(w.count == w.width)
        with w.only_if(w.value(w.count < w.width)):
            _store_first_lanes(w, dtype, value, pointer, w.count)
    elif is_aligned and statement.stream is not None:
        is_plain = w.value(~statement.stream)
        with w.only_if(w.value(statement.stream)):
            # Volatile, or LLVM would merge it with the plain store.
            size = min(64, width * ITEMSIZE[dtype])
            w.do(f"store volatile {kind} {value}, ptr {pointer}, align {size}, !nontemporal !1")
    else:
        w.do(plain)
        return
    with w.only_if(is_plain):
        w.do(plain)
