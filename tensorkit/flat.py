"""C-style entry points over flat arrays. Each returns a status, and never raises.

0 is success. Otherwise the output is untouched, and the status is the first of these that applies:
-2 for sizes; -1 for memory, a dtype or a parameter; -3 for data that is not finite.

>>> import numpy as np
>>> padded, result = np.float32([1, 2, np.nan, 3, 4]), np.zeros(4, np.float32)
>>> transpose_strided_f32_checked(padded, 5, 3, result, 4, 2, rows=2, columns=2), result
(0, array([1., 3., 2., 4.], dtype=float32))
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from operator import index
from typing import Any, Protocol

import numpy as np

from tensorkit import checked
from tensorkit.core.arrays import Array, shared_array
from tensorkit.core.storage import window
from tensorkit.core.views import TensorView, unwrap
from tensorkit.graph.function import Function, remember
from tensorkit.graph.kinds import kind_of
from tensorkit.graph.plan import Plan
from tensorkit.kernels.cpu.runtime import runtime
from tensorkit.operators.paths import transform_path, transform_path_backprop, transformed_shape

__all__ = [
    "batch_transform_path_backprop_cuda",
    "batch_transform_path_cuda_double",
    "batch_transform_path_cuda_float",
    "batch_transform_path_cuda_int32",
    "batch_transform_path_cuda_int64",
    "leaky_relu_strided_f32_checked",
    "tanh_strided_f32_checked",
    "transform_path_backprop_cuda",
    "transform_path_cuda_double",
    "transform_path_cuda_float",
    "transform_path_cuda_int32",
    "transform_path_cuda_int64",
    "transpose_strided_f32_checked",
]

_BAD_SIZE, _BAD_ARGUMENT = checked.SizeError.status, checked.ArgumentError.status
_SIZE_MAX = 2**64 - 1
_OWN_KINDS = np.ndarray, TensorView
_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")
_PLANS: dict[Hashable, Plan] = {}


def _memory(tensor: Any, dtype: np.dtype[Any]) -> tuple[Array | None, int]:
    """The array, if it can stand for a pointer to `dtype`, and how many elements it holds.

    What is not an array is missing memory, which counts as large as a size can be.
    """
    if type(tensor) is TensorView:
        tensor = unwrap(tensor)
    elif type(tensor) is not np.ndarray:
        try:
            tensor = shared_array(tensor, "flat")
        except Exception:
            return None, _SIZE_MAX
    flags = tensor.flags
    is_usable = flags.c_contiguous and flags.aligned and tensor.dtype == dtype
    return tensor if is_usable else None, tensor.size


def _number(value: Any) -> float:
    """As `float`, which would also parse text."""
    if type(value) is not float and isinstance(value, str | bytes | np.complexfloating):
        raise TypeError(f"expected a real number, not {value!r}")
    return float(value)


def _written(output: Any) -> int:
    """The status of success, after telling the output's library that its memory has changed."""
    if type(output) not in _OWN_KINDS and (touch := kind_of([output]).touch):
        touch(output)
    return 0


def _rows(tensor: Any, elements: int, stride: int, rows: int, columns: int) -> Array | int:
    """The padded matrix within a flat array, or the status that refuses it."""
    try:
        elements, stride = index(elements), index(stride)
        rows, columns = index(rows), index(columns)
    except Exception:
        return _BAD_SIZE
    array, capacity = _memory(tensor, _FLOAT32)
    span = (rows - 1) * stride + columns
    if rows < 1 or not 0 < columns <= stride <= _SIZE_MAX:
        return _BAD_SIZE
    if not span <= elements <= capacity or 4 * span > _SIZE_MAX:
        return _BAD_SIZE
    if array is None:
        return _BAD_ARGUMENT
    # One row may have a stride too large for NumPy, since nothing steps by it.
    return window(array, (rows, columns), _FLOAT32, 0, (4 * stride if rows > 1 else 4, 4))


def _strided(
    function: Function, input: Any, output: Any, sizes: tuple[int, ...], *slope: Any
) -> int:
    """`sizes` are the input's elements and stride, the output's, the rows and the columns.

    A matrix starts where its flat array does. So once a call has succeeded, its plan serves every
    call with the same sizes and arrays of the same layout, without the matrices being made again.
    """
    key = function, runtime().describe((input, *slope, *sizes), output, True)
    if (plan := _PLANS.get(key)) is not None:
        try:
            if not plan.run((input, *slope), output):
                return 0
        except (RuntimeError, MemoryError):  # From a GPU.
            return _BAD_ARGUMENT
    shape = sizes[4:]
    x = _rows(input, *sizes[:2], *shape)
    out = _rows(output, *sizes[2:4], *(shape[::-1] if function is checked.TRANSPOSE else shape))
    if type(x) is int or type(out) is int:
        return min(each for each in (x, out) if isinstance(each, int))
    try:
        function(x, *map(_number, slope), out=out)
    except checked.CheckedError as error:
        return error.status
    except Exception:
        return _BAD_ARGUMENT
    if key[1] is not None and all(type(each) is float for each in slope):
        remember(_PLANS, key, function.plan(x, *slope, out=out))
    return _written(output)


def leaky_relu_strided_f32_checked(
    input: Any,
    input_elements: int,
    input_stride: int,
    output: Any,
    output_elements: int,
    output_stride: int,
    rows: int,
    columns: int,
    negative_slope: float,
) -> int:
    """`checked.leaky_relu` of float32 rows. Strides count elements."""
    sizes = input_elements, input_stride, output_elements, output_stride, rows, columns
    return _strided(checked.LEAKY_RELU, input, output, sizes, negative_slope)


def tanh_strided_f32_checked(
    input: Any,
    input_elements: int,
    input_stride: int,
    output: Any,
    output_elements: int,
    output_stride: int,
    rows: int,
    columns: int,
) -> int:
    """`checked.tanh` of float32 rows. Strides count elements."""
    sizes = input_elements, input_stride, output_elements, output_stride, rows, columns
    return _strided(checked.TANH, input, output, sizes)


def transpose_strided_f32_checked(
    input: Any,
    input_elements: int,
    input_stride: int,
    output: Any,
    output_elements: int,
    output_stride: int,
    rows: int,
    columns: int,
) -> int:
    """`checked.transpose` of float32 rows. The output has `columns` rows of `rows` elements."""
    sizes = input_elements, input_stride, output_elements, output_stride, rows, columns
    return _strided(checked.TRANSPOSE, input, output, sizes)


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
        return _BAD_SIZE
    if batch_size < 1 or dimension < 1 or length < 1:
        return _BAD_SIZE
    source, source_capacity = _memory(data_in, dtype)
    target, target_capacity = _memory(data_out, _FLOAT64)
    try:
        points, channels = transformed_shape(length, dimension, time_aug, lead_lag)
        read, written = (batch_size, length, dimension), (batch_size, points, channels)
        needs = batch_size * length * dimension, batch_size * points * channels
        if operator is transform_path_backprop:
            read, written, needs = written, read, needs[::-1]
        if needs[0] > source_capacity or needs[1] > target_capacity or 8 * max(needs) > _SIZE_MAX:
            return _BAD_SIZE
        if source is None or target is None:
            return _BAD_ARGUMENT
        x, out = window(source, read, dtype), window(target, written, _FLOAT64)
        if np.may_share_memory(x, out):
            return _BAD_ARGUMENT
        operator(x, time_aug=time_aug, lead_lag=lead_lag, end_time=_number(end_time), out=out)
    except Exception:
        return _BAD_ARGUMENT
    return _written(data_out)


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
