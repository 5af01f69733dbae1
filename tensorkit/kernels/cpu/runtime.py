"""Loads the pool and the launcher into this process, once, as Python built-in functions."""

from __future__ import annotations

import ctypes
import functools
import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkit.core.backend import get_device
from tensorkit.core.cuda.memory import DeviceArray
from tensorkit.core.views import TensorView, wrap
from tensorkit.kernels.cache import COMPILING
from tensorkit.kernels.cpu import launcher, pool, tables
from tensorkit.kernels.cpu.host import HostBuilder
from tensorkit.kernels.cpu.jit import link
from tensorkit.kernels.cpu.render import render_module
from tensorkit.kernels.cpu.targets import running_target
from tensorkit.kernels.target import Target

__all__ = ["Runtime", "render_runtime", "runtime"]

_METH_FASTCALL = 0x80


def render_runtime(target: Target) -> str:
    bodies = (*pool.FUNCTIONS, *tables.FUNCTIONS, *launcher.FUNCTIONS)
    return "; runtime\n" + render_module([HostBuilder.function(b, target) for b in bodies], target)


class Runtime:
    """`describe` and `run`, as `launcher` explains them, and the address of a `loop`'s entry."""

    def __init__(self) -> None:
        render = functools.partial(render_runtime, running_target())
        self._library = link(render, "runtime", ("describe", "run", "run_loop", "clock"))
        self.loop: int = self._library["run_loop"]
        state = get_device().address
        rate = ctypes.c_int64.from_address(state + 8 * pool.Pool.TICKS_PER_MILLISECOND)
        rate.value = _ticks_per_millisecond(
            ctypes.PYFUNCTYPE(ctypes.c_int64)(self._library["clock"])
        )
        known = map(id, (np.ndarray, DeviceArray, TensorView, float, int, bool, tuple, None))
        self._known = struct.pack(f"{len(launcher.Known)}Q", *known, _array_slot(), state)
        self._definitions: list[Any] = []
        self.describe: Callable[..., bytes | None] = self._built_in("describe")
        self.run: Callable[..., int] = self._built_in("run")
        # Workers may still be in this code while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _built_in(self, name: str) -> Any:
        text = ctypes.create_string_buffer(name.encode())
        fields = ctypes.addressof(text), self._library[name], _METH_FASTCALL, None
        definition = (ctypes.c_void_p * 4)(*fields)
        self._definitions += [text, definition]
        signature = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        return signature(("PyCFunction_NewEx", ctypes.pythonapi))(definition, self._known, None)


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
