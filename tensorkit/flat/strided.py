"""The checked operators, on padded matrices within flat arrays."""

from __future__ import annotations

from collections.abc import Hashable
from operator import index
from typing import Any

import numpy as np

from tensorkit import checked
from tensorkit.core.arrays import Array
from tensorkit.core.storage import window
from tensorkit.flat.arguments import BAD_ARGUMENT, BAD_SIZE, SIZE_MAX, as_number, memory_of, success
from tensorkit.graph.function import Function, remember
from tensorkit.graph.plan import Plan
from tensorkit.kernels.cpu.runtime import runtime

__all__ = [
    "leaky_relu_strided_f32_checked",
    "tanh_strided_f32_checked",
    "transpose_strided_f32_checked",
]

_FLOAT32 = np.dtype("float32")
_PLANS: dict[Hashable, Plan] = {}


def _rows(tensor: Any, elements: int, stride: int, rows: int, columns: int) -> Array | int:
    """The padded matrix within a flat array, or the status that refuses it."""
    try:
        elements, stride = index(elements), index(stride)
        rows, columns = index(rows), index(columns)
    except Exception:
        return BAD_SIZE
    array, capacity = memory_of(tensor, _FLOAT32)
    span = (rows - 1) * stride + columns
    if rows < 1 or not 0 < columns <= stride <= SIZE_MAX:
        return BAD_SIZE
    if not span <= elements <= capacity or 4 * span > SIZE_MAX:
        return BAD_SIZE
    if array is None:
        return BAD_ARGUMENT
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
            return BAD_ARGUMENT
    shape = sizes[4:]
    x = _rows(input, *sizes[:2], *shape)
    out = _rows(output, *sizes[2:4], *(shape[::-1] if function is checked.TRANSPOSE else shape))
    if type(x) is int or type(out) is int:
        return min(each for each in (x, out) if isinstance(each, int))
    try:
        function(x, *map(as_number, slope), out=out)
    except checked.CheckedError as error:
        return error.status
    except Exception:
        return BAD_ARGUMENT
    if key[1] is not None and all(type(each) is float for each in slope):
        remember(_PLANS, key, function.plan(x, *slope, out=out))
    return success(output)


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
