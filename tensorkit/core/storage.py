"""Allocating, clearing and moving arrays, on whichever device holds them."""

from __future__ import annotations

import contextvars
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array, aligned_allocator, aligned_array
from tensorkit.core.backend import cuda_context
from tensorkit.core.cuda import transfer
from tensorkit.core.cuda.context import recording, refuse_capture
from tensorkit.core.cuda.memory import DeviceArray, device_array
from tensorkit.core.dtypes import dtype_name, numpy_dtype
from tensorkit.core.upward import upward

__all__ = [
    "allocate",
    "allocator",
    "copy_bytes",
    "device_constant",
    "device_of",
    "moved",
    "new_base",
    "set_zero",
    "window",
]

_LARGEST_REMEMBERED = 1 << 16


def device_of(array: object) -> str:
    return "cuda" if type(array) is DeviceArray else "cpu"


def allocator(shape: Sequence[int], dtype: str, device: str) -> Callable[[], Array]:
    """Makes aligned C-ordered arrays whose contents are arbitrary."""
    if device == "cpu":
        return aligned_allocator(shape, dtype)
    return functools.partial(cuda_context("allocate").allocate, shape, dtype)


def allocate(shape: Sequence[int], dtype: str, device: str, *, zeroed: bool = False) -> Array:
    if device == "cpu":
        return aligned_array(shape, dtype, zeroed=zeroed)
    array = allocator(shape, dtype, device)()
    if zeroed:
        with recording.into(None):
            set_zero(array)
    return array


def set_zero(array: Array) -> None:
    """Clears a contiguous array."""
    if not isinstance(array, DeviceArray):
        array.fill(0)
    elif array.size:
        transfer.set_zero(cuda_context("set_zero"), array)


def copy_bytes(target: Array, source: Array) -> None:
    """Between C-ordered arrays of one shape and dtype, which do not overlap. Never captured."""
    if not source.size:
        return
    if isinstance(source, DeviceArray) and isinstance(target, DeviceArray):
        transfer.copy_on_device(cuda_context("copy"), target, source)
    elif isinstance(source, DeviceArray):
        transfer.download(cuda_context("copy"), target, source)
    elif isinstance(target, DeviceArray):
        transfer.upload(cuda_context("copy"), target, source)
    else:
        target[...] = source


def moved(array: Array, device: str, operation: str) -> Array:
    """`array` itself if it is on `device`, or else a C-ordered copy there."""
    if device_of(array) == device:
        return array
    refuse_capture(operation, "it copies between the host and the GPU")
    dtype = dtype_name(array.dtype, operation)
    result = allocate(array.shape, dtype, device)
    if not isinstance(array, DeviceArray):
        array = np.asarray(array, numpy_dtype(dtype), order="C")
    else:
        array.memory.read_at = time.monotonic_ns()
        if not array.flags.c_contiguous:
            # In a context of its own, so that it runs even while a function is being traced.
            array = contextvars.Context().run(upward()["copy"], array)
    copy_bytes(result, array)
    return result


def device_constant(array: Array, operation: str) -> Array:
    """A copy on the GPU that nothing may change. Small ones are remembered by their contents."""
    upload = _constant if array.nbytes <= _LARGEST_REMEMBERED else _constant.__wrapped__
    dtype = dtype_name(array.dtype, operation)
    return upload(np.asarray(array, numpy_dtype(dtype)).tobytes(), array.shape, dtype)


@functools.lru_cache(maxsize=256)
def _constant(contents: bytes, shape: tuple[int, ...], dtype: str) -> Array:
    result = allocate(shape, dtype, "cuda")
    copy_bytes(result, np.ndarray(shape, result.dtype, contents))
    return result


def window(
    array: Array,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    offset: int = 0,
    strides: Sequence[int] | None = None,
) -> Array:
    """Another layout over the bytes of the contiguous `array`, which must hold all of it."""
    result: Array = type(array)(shape, dtype, array, offset, strides)
    if isinstance(result, DeviceArray) and isinstance(array, DeviceArray):
        result.memory = array.memory
    return result


def new_base(raw: Array) -> Array:
    """The bytes `raw` again, as an array that lives for as long as any view of it does."""
    if isinstance(raw, DeviceArray):
        return device_array(raw.memory, raw.ptr, raw.shape, raw.dtype)
    return np.frombuffer(raw.data, np.uint8)
