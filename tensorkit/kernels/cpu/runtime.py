"""Loads the pool and the launcher into this process, once, as Python built-in functions."""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkit.core.alignment import ALIGN_BYTES
from tensorkit.core.backend import get_device
from tensorkit.core.cuda.memory import DeviceArray
from tensorkit.core.views import TensorView, wrap
from tensorkit.kernels.cache import COMPILING
from tensorkit.kernels.cpu import dispatch, keys, launcher, pool, tables
from tensorkit.kernels.cpu.host import HostBuilder
from tensorkit.kernels.cpu.jit import link
from tensorkit.kernels.cpu.objects import HEAD, Known
from tensorkit.kernels.cpu.render import render_module
from tensorkit.kernels.cpu.targets import running_target
from tensorkit.kernels.target import Target

__all__ = ["Runtime", "render_runtime", "runtime"]

_FASTCALL, _WITH_KEYWORDS = 0x80, 0x3
# The two libraries: their functions, and those that are exported with CPython's flags for their
# conventions. A program that repeats no call needs only the first, and so starts sooner.
_LIBRARIES = {
    "runtime": (
        (*pool.FUNCTIONS, *tables.FUNCTIONS, *keys.FUNCTIONS, *launcher.FUNCTIONS),
        {"describe": _FASTCALL, "run": _FASTCALL, "run_loop": 0, "clock": 0},
    ),
    "dispatch": (
        (*keys.CALL_FUNCTIONS, *dispatch.FUNCTIONS),
        {"dispatch": _WITH_KEYWORDS, "new_view": _FASTCALL},
    ),
}
_OBJECTS = {
    Known.NDARRAY: np.ndarray,
    Known.DEVICE_ARRAY: DeviceArray,
    Known.VIEW: TensorView,
    Known.FLOAT: float,
    Known.INT: int,
    Known.INT64: np.int64,
    Known.BOOL: bool,
    Known.STR: str,
    Known.TUPLE: tuple,
    Known.LIST: list,
    Known.DICT: dict,
    Known.NONE: None,
    Known.OUT: sys.intern("out"),
}
# Positions in NumPy's table of C functions, and in DLPack's.
_NEW_FROM_DESCR, _SET_BASE_OBJECT, _TENSOR_FROM_OBJECT = 94, 282, 5
_DLPACK_MAJOR = 1


def render_runtime(target: Target, library: str = "runtime") -> str:
    functions = [HostBuilder.function(body, target) for body in _LIBRARIES[library][0]]
    return f"; {library}\n{render_module(functions, target)}"


class _Library:
    def __init__(self, name: str) -> None:
        render = functools.partial(render_runtime, running_target(), name)
        exports = _LIBRARIES[name][1]
        self.addresses = link(render, f"{name} {HEAD}", list(exports))
        self._names = {each: ctypes.create_string_buffer(each.encode()) for each in exports}
        self._definitions = {
            each: (ctypes.c_void_p * 4)(ctypes.addressof(text), self.addresses[each], exports[each])
            for each, text in self._names.items()
        }
        # Workers may still be in this code while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def bound(self, name: str, owner: object) -> Callable[..., Any]:
        """A built-in function of Python, whose first argument is `owner`."""
        function: Callable[..., Any] = _new_function(self._definitions[name], owner, None)
        return function


class Runtime:
    """The functions of `keys`, `launcher` and `dispatch`, and the address of a `loop`'s entry."""

    def __init__(self) -> None:
        library = _Library("runtime")
        self.loop: int = library.addresses["run_loop"]
        state = get_device().address
        rate = ctypes.c_int64.from_address(state + 8 * pool.Pool.TICKS_PER_MILLISECOND)
        rate.value = _ticks_per_millisecond(
            ctypes.PYFUNCTYPE(ctypes.c_int64)(library.addresses["clock"])
        )
        self._known, self._kept = bytearray(8 * len(Known)), list[Any]()
        self._words = memoryview(self._known).cast("Q")
        for word, each in _OBJECTS.items():
            self._words[word] = self._address(each)
        numpy = _table(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
        self._words[Known.NEW_ARRAY] = numpy[_NEW_FROM_DESCR]
        self._words[Known.SET_BASE] = numpy[_SET_BASE_OBJECT]
        self._words[Known.ARRAY_SLOT], self._words[Known.POOL] = _array_slot(), state
        self.describe: Callable[..., bytes | None] = library.bound("describe", self._known)
        self.run: Callable[..., int] = library.bound("run", self._known)

    @functools.cached_property
    def _dispatch(self) -> _Library:
        return _Library("dispatch")

    def dispatcher(self, *fields: Any) -> Callable[..., Any]:
        """`dispatch`, for the `Dispatch` that has these fields after its first."""
        return self._dispatch.bound("dispatch", dispatch.Dispatch(self._known, *fields))

    def view_maker(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], TensorView]:
        """Makes aligned C-ordered views whose contents are arbitrary."""
        nbytes = math.prod(shape) * dtype.itemsize + ALIGN_BYTES
        allocate = functools.partial(np.empty, nbytes, np.dtype(np.uint8))
        new_view = self._dispatch.bound("new_view", self._known)
        return functools.partial(new_view, allocate, dtype, np.int64(shape).tobytes())

    def admit_torch(self) -> None:
        """Lets warm calls read PyTorch's tensors, if it is loaded with a known DLPack table."""
        if self._words[Known.TORCH]:
            return
        torch: Any = sys.modules.get("torch")
        capsule = getattr(getattr(torch, "Tensor", None), "__dlpack_c_exchange_api__", None)
        if capsule is None:
            return
        table = _table(capsule, b"dlpack_exchange_api")
        if table[0] & 0xFFFFFFFF == _DLPACK_MAJOR and table[_TENSOR_FROM_OBJECT]:
            names = torch.autograd.forward_ad, "_current_level", "requires_grad", "is_neg"
            self._words[Known.IS_SPECIAL] = self._address(names)
            self._words[Known.READ_TENSOR] = table[_TENSOR_FROM_OBJECT]
            self._words[Known.TORCH] = self._address(torch.Tensor)

    def _address(self, value: object) -> int:
        self._kept.append(value)
        return id(value)


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_table = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _array_slot() -> int:
    view = wrap(array := np.empty(0))
    words = (ctypes.c_uint64 * (TensorView.__basicsize__ // 8)).from_address(id(view))
    return list(words).index(id(array))


def _ticks_per_millisecond(clock: Callable[[], int]) -> int:
    rates = []
    for _ in range(3):
        ticks, start = clock(), time.perf_counter_ns()
        while (elapsed := time.perf_counter_ns() - start) < 50_000:
            pass
        rates.append((clock() - ticks) * 1_000_000 // elapsed)
    # Being descheduled between two readings can only raise a rate.
    return max(1, min(rates))


_load = functools.cache(Runtime)


@functools.cache
def runtime() -> Runtime:
    with COMPILING:
        return _load()
