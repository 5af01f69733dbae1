"""The path transform and its gradient, on paths within flat arrays."""

from __future__ import annotations

from collections.abc import Callable
from operator import index
from typing import Any, Protocol

import numpy as np

from tensorkit.core.storage import window
from tensorkit.flat.arguments import BAD_ARGUMENT, BAD_SIZE, SIZE_MAX, as_number, memory_of, success
from tensorkit.operators.paths import transform_path, transform_path_backprop, transformed_shape

__all__ = [
    "batch_transform_path_backprop_cuda",
    "batch_transform_path_cuda_double",
    "batch_transform_path_cuda_float",
    "batch_transform_path_cuda_int32",
    "batch_transform_path_cuda_int64",
    "transform_path_backprop_cuda",
    "transform_path_cuda_double",
    "transform_path_cuda_float",
    "transform_path_cuda_int32",
    "transform_path_cuda_int64",
]

_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")


def _paths(
    operator: Callable[..., Any],
    dtype: np.dtype[Any],
    data_in: Any,
    data_out: Any,
    batch_size: int,
    dimension: int,
    length: int,
    time_aug: bool,
    lead_lag: bool,
    end_time: float,
) -> int:
    """Runs either path operator. The sizes are those of the paths before their transform."""
    try:
        batch_size, dimension, length = index(batch_size), index(dimension), index(length)
    except Exception:
        return BAD_SIZE
    if batch_size < 1 or dimension < 1 or length < 1:
        return BAD_SIZE
    source, source_capacity = memory_of(data_in, dtype)
    target, target_capacity = memory_of(data_out, _FLOAT64)
    try:
        points, channels = transformed_shape(length, dimension, time_aug, lead_lag)
        read, written = (batch_size, length, dimension), (batch_size, points, channels)
        needs = batch_size * length * dimension, batch_size * points * channels
        if operator is transform_path_backprop:
            read, written, needs = written, read, needs[::-1]
        if needs[0] > source_capacity or needs[1] > target_capacity or 8 * max(needs) > SIZE_MAX:
            return BAD_SIZE
        if source is None or target is None:
            return BAD_ARGUMENT
        x, out = window(source, read, dtype), window(target, written, _FLOAT64)
        if np.may_share_memory(x, out):
            return BAD_ARGUMENT
        operator(x, time_aug=time_aug, lead_lag=lead_lag, end_time=as_number(end_time), out=out)
    except Exception:
        return BAD_ARGUMENT
    return success(data_out)


class _OnePath(Protocol):
    def __call__(
        self,
        data_in: Any,
        data_out: Any,
        dimension: int,
        length: int,
        time_aug: bool = False,
        lead_lag: bool = False,
        end_time: float = 1.0,
    ) -> int: ...


class _ManyPaths(Protocol):
    def __call__(
        self,
        data_in: Any,
        data_out: Any,
        batch_size: int,
        dimension: int,
        length: int,
        time_aug: bool = False,
        lead_lag: bool = False,
        end_time: float = 1.0,
    ) -> int: ...


def _named[Entry: Callable[..., int]](function: Entry, name: str, summary: str) -> Entry:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`tk.transform_path` of {summary} in row-major order, written as float64."
    return function


def _entry_points(suffix: str, dtype: np.dtype[Any]) -> tuple[_OnePath, _ManyPaths]:
    def one(
        data_in: Any,
        data_out: Any,
        dimension: int,
        length: int,
        time_aug: bool = False,
        lead_lag: bool = False,
        end_time: float = 1.0,
    ) -> int:
        rest = 1, dimension, length, time_aug, lead_lag, end_time
        return _paths(transform_path, dtype, data_in, data_out, *rest)

    def many(
        data_in: Any,
        data_out: Any,
        batch_size: int,
        dimension: int,
        length: int,
        time_aug: bool = False,
        lead_lag: bool = False,
        end_time: float = 1.0,
    ) -> int:
        rest = batch_size, dimension, length, time_aug, lead_lag, end_time
        return _paths(transform_path, dtype, data_in, data_out, *rest)

    return (
        _named(one, f"transform_path_cuda_{suffix}", f"one {dtype} path"),
        _named(many, f"batch_transform_path_cuda_{suffix}", f"`batch_size` {dtype} paths"),
    )


transform_path_cuda_float, batch_transform_path_cuda_float = _entry_points("float", _FLOAT32)
transform_path_cuda_double, batch_transform_path_cuda_double = _entry_points("double", _FLOAT64)
transform_path_cuda_int32, batch_transform_path_cuda_int32 = _entry_points("int32", np.dtype("i4"))
transform_path_cuda_int64, batch_transform_path_cuda_int64 = _entry_points("int64", np.dtype("i8"))


def transform_path_backprop_cuda(
    derivs: Any,
    data_out: Any,
    dimension: int,
    length: int,
    time_aug: bool = False,
    lead_lag: bool = False,
    end_time: float = 1.0,
) -> int:
    """`tk.transform_path_backprop` in float64. The sizes are those of the original path."""
    rest = 1, dimension, length, time_aug, lead_lag, end_time
    return _paths(transform_path_backprop, _FLOAT64, derivs, data_out, *rest)


def batch_transform_path_backprop_cuda(
    derivs: Any,
    data_out: Any,
    batch_size: int,
    dimension: int,
    length: int,
    time_aug: bool = False,
    lead_lag: bool = False,
    end_time: float = 1.0,
) -> int:
    """`tk.transform_path_backprop` in float64. The sizes are those of the original paths."""
    rest = batch_size, dimension, length, time_aug, lead_lag, end_time
    return _paths(transform_path_backprop, _FLOAT64, derivs, data_out, *rest)
