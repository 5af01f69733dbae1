"""Writes the text of one LLVM function: blocks, registers, and the spelling of each primitive."""

from __future__ import annotations

import itertools
import struct
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorkit.core.dtypes import FLOATS, HALVES, ITEMSIZE
from tensorkit.functional.expression import Expr, eager_arguments, walk
from tensorkit.kernels.emulation import emulate
from tensorkit.kernels.statements import LANE, out_of_scope
from tensorkit.kernels.target import Target

__all__ = ["METADATA", "Writer", "llvm_type"]

_TYPES = {
    "float32": "float",
    "float64": "double",
    "int32": "i32",
    "int64": "i64",
    "uint8": "i8",
    "bool": "i1",
    "float16": "i16",
    "bfloat16": "i16",
}
# The instruction for floats, for signed integers and for unsigned ones.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "fma": "fma",
    "mul_add": "fma",
}
METADATA = '!0 = !{!"branch_weights", i32 1, i32 2000}\n!1 = !{i32 1}'


def llvm_type(dtype: str, width: int = 0) -> str:
    """The type of one value, or with a `width`, of a vector of them."""
    element = _TYPES.get(dtype, dtype)
    return f"<{width} x {element}>" if width else element


def _signedness(dtype: str) -> int:
    return 0 if dtype in FLOATS else 2 if dtype in ("uint8", "bool") else 1


def _literal(expr: Expr) -> str:
    if expr.is_float:
        return f"0x{struct.pack('>d', expr.data).hex()}"
    return str(expr.data - 256 if expr.dtype == "uint8" and expr.data > 127 else expr.data)


class Writer:
    """A varying value is a vector of `width` lanes, of which those in `mask` count."""

    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.target = target
        self.declarations = declarations
        self.width = 0
        self.count: Expr | None = None
        self.mask: str | None = None
        # Where to jump, if anywhere, when a lane needs a rare branch, instead of computing it.
        self.retreat: str | None = None
        self.prefetches = False
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.names: ChainMap[Expr, str] = ChainMap()
        self._block = "entry"
        self._numbers = itertools.count()

    def let(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def allocate(self, kind: str, count: int = 1) -> str:
        name = f"%m{next(self._numbers)}"
        alignment = ", align 64" if count > 1 else ""
        self.allocations.append(f"  {name} = alloca {kind}, i64 {count}{alignment}")
        return name

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def jump(self, label: str, *, then: str | None = None) -> None:
        """Ends the block with a jump to `label`, and begins `then`, by default that one."""
        self.do(f"br label %{label}")
        self.begin(then or label)

    def call(self, function: str, result: str, arguments: Sequence[tuple[str, str]]) -> str:
        """Calls a function by name, declaring it, with (type, value) arguments."""
        kinds = ", ".join(kind for kind, _ in arguments)
        self.declarations.setdefault(function, f"declare {result} @{function}({kinds})")
        text = f"call {result} @{function}({', '.join(' '.join(each) for each in arguments)})"
        if result != "void":
            return self.let(text)
        self.do(text)
        return ""

    def intrinsic(self, name: str, result: str, arguments: Sequence[tuple[str, str]]) -> str:
        """Calls an overloaded intrinsic. The parser replaces the suffix with the right one."""
        types = "".join(filter(str.isalnum, result + "_".join(kind for kind, _ in arguments)))
        return self.call(f"llvm.{name}.{types}", result, arguments)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed inside is forgotten after it, since its block may not have run."""
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    @contextmanager
    def lanes(self, width: int, count: Expr | None = None) -> Iterator[None]:
        """A scope of `width` lanes, of which the first `count` are active.

        Varying values from outside are out of reach if the width differs.
        """
        outer = self.width, self.count, self.mask, self.names
        mask = None if count is None else self._first_lanes(width, count)
        kept = {e: name for e, name in self.names.items() if width == self.width or not e.varying}
        self.width, self.count, self.mask, self.names = width, count, mask, ChainMap(kept)
        yield
        self.width, self.count, self.mask, self.names = outer

    def _first_lanes(self, width: int, count: Expr) -> str:
        """A mask read from a table, which unlike a comparison holds no register between uses."""
        table, kind = f"masks{width}", llvm_type("int32", width)
        entries = ", ".join(["i32 -1"] * width + ["i32 0"] * width)
        self.declarations[table] = f"@{table} = private constant [{2 * width} x i32] [{entries}]"
        start = self.let(f"getelementptr i32, ptr @{table}, i64 {self.value(width - count)}")
        return self.let(
            f"icmp slt {kind} {self.let(f'load {kind}, ptr {start}, align 4')}, zeroinitializer"
        )

    @contextmanager
    def only_if(self, condition: str, *, rarely: bool = False) -> Iterator[None]:
        inside, after = self.label(), self.label()
        self.do(f"br i1 {condition}, label %{inside}, label %{after}{', !prof !0' * rarely}")
        self.begin(inside)
        with self.scope():
            yield
        self.jump(after)

    def type_of(self, expr: Expr) -> str:
        return llvm_type(expr.dtype, self.width * expr.varying)

    def splat(self, value: str, dtype: str, width: int) -> str:
        element, vector = llvm_type(dtype), llvm_type(dtype, width)
        if not value.startswith("%"):
            return f"splat ({element} {value})"
        first = self.let(f"insertelement {vector} poison, {element} {value}, i32 0")
        return self.shuffle(vector, first, "poison", [0] * width)

    def shuffle(self, vector: str, first: str, second: str, lanes: Sequence[int]) -> str:
        picks = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.let(f"shufflevector {vector} {first}, {vector} {second}, {picks}")

    def any_lane(self, condition: Expr) -> str:
        flags, width = self.value(condition), self.width
        if not condition.varying:
            return flags
        if self.mask:
            flags = self.let(f"and <{width} x i1> {flags}, {self.mask}")
        # Folding whole registers first is far cheaper than gathering one bit from each lane.
        dtype = _compared_dtype(condition)
        element = f"i{8 * ITEMSIZE[dtype]}"
        flags = self.let(f"sext <{width} x i1> {flags} to <{width} x {element}>")
        while width > self.target.lanes(dtype) and width % 2 == 0:
            low, high = self.halves(flags, element, width)
            width //= 2
            flags = self.let(f"or <{width} x {element}> {low}, {high}")
        signs = self.let(f"icmp slt <{width} x {element}> {flags}, zeroinitializer")
        return self.intrinsic("vector.reduce.or", "i1", [(f"<{width} x i1>", signs)])

    def halves(self, vector: str, dtype: str, width: int) -> list[str]:
        kind, half = llvm_type(dtype, width), width // 2
        return [self.shuffle(kind, vector, "poison", range(at, at + half)) for at in (0, half)]

    def value(self, root: Expr, *, as_vector: bool = False) -> str:
        """The register or literal that holds `root`, after computing what is not yet computed."""
        for expr in walk([root], self.names, eager_arguments):
            if expr not in self.names:
                self.names[expr] = self._compute(expr)
                if expr.op in ("mul", "mul_add") and expr.is_float and expr.varying:
                    self.names[expr] = self._in_step(self.names[expr], expr.dtype, self.width)
        name = self.names[root]
        return self.splat(name, root.dtype, self.width) if as_vector and not root.varying else name

    def _compute(self, expr: Expr) -> str:
        op = expr.op
        if op == "constant":
            return _literal(expr)
        if expr is LANE:
            return f"<{', '.join(f'i64 {lane}' for lane in range(self.width))}>"
        if not expr.args:
            raise out_of_scope(expr)
        if op == "branch":
            return self._branch(expr)
        if (replacement := emulate(expr, self.target)) is not None:
            return self.value(replacement)
        width, kind = self.width * expr.varying, self.type_of(expr)
        types = [llvm_type(arg.dtype, width) for arg in expr.args]
        values = [self.value(arg, as_vector=expr.varying) for arg in expr.args]
        typed = list(zip(types, values, strict=True))
        if op in _BINARY:
            instruction = _BINARY[op][_signedness(expr.args[0].dtype)]
            if op in ("shl", "shr"):
                # A shift by the whole width or more is undefined in LLVM.
                limit = str(8 * ITEMSIZE[expr.dtype] - 1)
                limit = self.splat(limit, expr.dtype, width) if width else limit
                values[1] = self.let(f"and {kind} {values[1]}, {limit}")
            return self.let(f"{instruction} {types[0]} {values[0]}, {values[1]}")
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], kind, typed)
        if op == "library" and expr.data != "fmod":
            return self.intrinsic(expr.data, kind, typed)
        if op == "library":
            return self.let(f"frem {kind} {values[0]}, {values[1]}")
        if op in ("neg", "select"):
            instruction = "fneg" if op == "neg" else op
            return self.let(f"{instruction} {', '.join(' '.join(each) for each in typed)}")
        return self._cast(expr, values[0], width)

    def _in_step(self, value: str, dtype: str, width: int) -> str:
        """`value`, through empty instructions that each need four of its registers at once.

        Left alone, LLVM finishes one register's chain of products before it starts the next, which
        is longer than the processor can look ahead. This keeps the chains side by side.
        """
        lanes = self.target.vector_bytes // ITEMSIZE[dtype]
        if self.mask or width not in (4 * lanes, 8 * lanes):
            return value
        halves = self.halves(value, dtype, width)
        if width == 8 * lanes:
            halves = [self._in_step(half, dtype, width // 2) for half in halves]
        else:
            kind, register = llvm_type(dtype, lanes), "=v," if self.target.is_x86 else "=w,"
            results = f"{{{', '.join([kind] * 4)}}}"
            parts = [part for half in halves for part in self.halves(half, dtype, 2 * lanes)]
            operands = ", ".join(f"{kind} {part}" for part in parts)
            call = f'call {results} asm "", "{register * 4}0,1,2,3"({operands})'
            held = self.let(f"{call} nounwind willreturn memory(none)")
            parts = [self.let(f"extractvalue {results} {held}, {index}") for index in range(4)]
            halves = [self.shuffle(kind, parts[i], parts[i + 1], range(2 * lanes)) for i in (0, 2)]
        return self.shuffle(llvm_type(dtype, width // 2), halves[0], halves[1], range(width))

    def _cast(self, expr: Expr, value: str, width: int) -> str:
        source, result = expr.args[0].dtype, expr.dtype
        if expr.op == "bitcast":
            steps = [
                ("zext" if source in HALVES else "trunc" if result in HALVES else "bitcast", result)
            ]
        elif source == "float16":
            steps = [("bitcast", "half"), ("fpext", result)]
        elif result == "float16":
            steps = [("fptrunc", "half"), ("bitcast", result)]
        else:
            steps = [(_conversion(source, result), result)]
        for instruction, dtype in steps:
            kinds = llvm_type(source, width), llvm_type(dtype, width)
            value, source = self.let(f"{instruction} {kinds[0]} {value} to {kinds[1]}"), dtype
        return value

    def _branch(self, expr: Expr) -> str:
        condition, lazy, usual = expr.args
        otherwise, kind = self.value(usual, as_vector=expr.varying), self.type_of(expr)
        is_needed = self.any_lane(condition)
        if self.retreat is not None and expr.data == "rarely":
            onward = self.label()
            self.do(f"br i1 {is_needed}, label %{self.retreat}, label %{onward}, !prof !0")
            self.begin(onward)
            return otherwise
        before = self._block
        with self.only_if(is_needed, rarely=expr.data == "rarely"):
            chosen = self.value(Expr("select", expr.dtype, (condition, lazy, usual)))
            inside = self._block
        return self.let(f"phi {kind} [{otherwise}, %{before}], [{chosen}, %{inside}]")


def _compared_dtype(condition: Expr) -> str:
    while condition.dtype == "bool" and condition.args:
        condition = condition.args[0]
    return condition.dtype


def _conversion(source: str, result: str) -> str:
    widens = source == "bool" or ITEMSIZE[result] > ITEMSIZE[source]
    if source in FLOATS and result in FLOATS:
        return "fpext" if widens else "fptrunc"
    if source in FLOATS:
        return ("", "fptosi", "fptoui")[_signedness(result)]
    if result in FLOATS:
        return ("", "sitofp", "uitofp")[_signedness(source)]
    return ("", "sext", "zext")[_signedness(source)] if widens else "trunc"
