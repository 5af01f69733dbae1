"""Lead-lag and time augmentation of paths of shape (..., length, dimension), and their adjoint."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorkit.core.dtypes import ITEMSIZE, float_dtype
from tensorkit.core.spec import TensorSpec
from tensorkit.functional.basic import at_least, at_most
from tensorkit.functional.expression import Expr, Scalar, convert, python_number, select
from tensorkit.graph.function import Function
from tensorkit.graph.joining import joined
from tensorkit.graph.kinds import as_output
from tensorkit.graph.operator import Operator
from tensorkit.graph.primitives import positions
from tensorkit.graph.schedules.elementwise import copy
from tensorkit.graph.trace import Value
from tensorkit.kernels.cells import cells
from tensorkit.kernels.kernel import Launch, kernel
from tensorkit.kernels.language import Builder, Tensor, pieces
from tensorkit.kernels.operand import Operand, merge_axes
from tensorkit.kernels.target import scheduled_device
from tensorkit.operators.lengths import checked_lengths, masked
from tensorkit.operators.ops import Ops
from tensorkit.operators.ragged import as_lengths, over_series, refuse_out, series_of
from tensorkit.operators.scalar import cast

__all__ = [
    "asks_for_float64",
    "check_path",
    "finite_time",
    "transform_path",
    "transform_path_backprop",
    "transformed_shape",
]

# Up to this dimension it is compiled in, so that a point moves in a few unmasked instructions.
_LARGEST_FIXED = 32
_TASK_ELEMENTS = {"cpu": 4096, "cuda": 512}
# For each warp, so that a multiprocessor has room for all that it can run.
_STAGE_BYTES = 3072
_NUMBERS = (float, int, np.floating, np.integer)


def transformed_shape(
    length: Any, dimension: int, time_aug: bool, lead_lag: bool
) -> tuple[Any, int]:
    """The points and the channels of a transformed path."""
    if lead_lag:
        length, dimension = 2 * length - 1, 2 * dimension
    return length, dimension + bool(time_aug)


def check_path(operation: str, path: TensorSpec, end_time: Any = None) -> tuple[int, int]:
    """Its length and dimension."""
    if end_time is not None and end_time.shape:
        raise ValueError(f"{operation}: end_time must be a number, not of shape {end_time.shape}")
    if path.shape.rank < 2 or 0 in path.shape[-2:]:
        raise ValueError(
            f"{operation}: a path has shape (..., length, dimension) with at least one point and "
            f"one channel, not {tuple(path.shape)}"
        )
    return path.shape[-2], path.shape[-1]


def _over_points(k: Builder, path: Tensor, step: Expr) -> Iterator[tuple[list[Expr], Expr, Expr]]:
    """Tasks that each take up to `step` points of one path: its indices, and the span of points."""
    length = path.shape[-2]
    for *batch, part in k.tasks(*path.shape[:-2], pieces(length, step)):
        yield batch, part * step, at_most((part + 1) * step, length)


def _over_values(
    k: Builder, first: Expr, end: Expr, dimension: Scalar, *, is_flat: bool
) -> Iterator[tuple[Expr, Expr]]:
    """Each point and channel. A GPU has too many lanes for one short point, and takes them flat."""
    if is_flat:
        for i, j in cells(k, end - first, dimension):
            yield first + i, j
    else:
        for i in k.range(first, end):
            for j in k.lanes(dimension):
                yield i, j


def _staged_rows(channels: int, dtype: str) -> int:
    return _STAGE_BYTES // (channels * max(ITEMSIZE[dtype], 4))


@kernel
def transform_points(
    k: Builder,
    path: Tensor,
    out: Tensor,
    step: Expr,
    end_time: Tensor,
    *,
    fixed: int,
    time_aug: bool,
    lead_lag: bool,
    is_staged: bool,
) -> None:
    """If it `is_staged`, a task gathers its rows in scratch and writes them out as one run."""
    dimension, last, copies = fixed or path.shape[-1], out.shape[-2] - 1, 1 + lead_lag
    channels = copies * fixed + time_aug
    for batch, first, end in _over_points(k, path, step):
        source, result = path.row(*batch), out.row(*batch)
        top = copies * first
        rows = at_most(copies * end, last + 1) - top
        if is_staged:
            result = k.scratch((_staged_rows(channels, out.dtype), channels), out.dtype).at(-top)
        for i, j in _over_values(k, first, end, dimension, is_flat=is_staged):
            point = source[i, j]
            if not lead_lag:
                result[i, j] = point
                continue
            # A stage has room for one row too many, and a GPU wants its loads before any store.
            following: Any = source[at_most(i + 1, path.shape[-2] - 1), j] if is_staged else None
            result[2 * i, j] = result[2 * i, dimension + j] = point
            with k.when(is_staged or 2 * i < last):
                result[2 * i + 1, j] = point
                result[2 * i + 1, dimension + j] = following if is_staged else source[i + 1, j]
        if time_aug:
            stop, start = convert(end_time[()], "float64"), convert(top, "float64")
            for i in k.lanes(rows):
                # From int32, since few processors convert a vector of int64.
                share = (start + convert(i, "int32")) / at_least(last, 1)
                result.at(top)[i, copies * dimension] = select(share == 0, 0, stop * share)
        if is_staged:
            k.barrier()
            for i in k.lanes(rows * channels):
                out[*batch, top, i] = result[top, i]


@kernel
def sum_lead_lag(k: Builder, derivs: Tensor, out: Tensor, step: Expr, *, fixed: int) -> None:
    """A point is the lag of rows 2i and 2i + 1, and the lead of rows 2i - 1 and 2i."""
    dimension, last = fixed or out.shape[-1], derivs.shape[-2] - 1
    for batch, first, end in _over_points(k, out, step):
        source, result = derivs.row(*batch), out.row(*batch)
        for i, j in _over_values(k, first, end, dimension, is_flat=k.target.is_gpu and fixed > 0):
            total = k.variable(source[2 * i, j], out.dtype)
            total.value += source[2 * i, dimension + j]
            neighbours = (i > 0, 2 * i - 1, dimension + j), (2 * i < last, 2 * i + 1, j)
            for exists, row, channel in neighbours:
                if exists.varying:
                    term = source[select(exists, row, 0), channel]
                    total.value = select(exists, total.value + term, total.value)
                    continue
                with k.when(exists):
                    total.value += source[row, channel]
            result[i, j] = total.value


def _arrange(source: Operand, out: Operand, dimension: int) -> tuple[Operand, Operand, int, int]:
    """Both with their batch axes merged, the points of a task, and the dimension to compile in."""
    rank = out.ndim - 2
    source, out = merge_axes([source, out], [range(rank), [rank], [rank + 1]])
    fixed = dimension if dimension <= _LARGEST_FIXED else 0
    return source, out, max(1, _TASK_ELEMENTS[scheduled_device()] // dimension), fixed


def _forward_spec(
    path: TensorSpec, end_time: TensorSpec, *, time_aug: bool, lead_lag: bool, is_wide: bool
) -> TensorSpec:
    sizes = check_path("transform_path", path, end_time)
    shape = transformed_shape(*sizes, time_aug, lead_lag)
    return TensorSpec((*path.shape[:-2], *shape), _result_dtype(path, is_wide))


def _result_dtype(source: TensorSpec, is_wide: bool) -> str:
    return "float64" if is_wide else float_dtype(source.dtype_name)


def _forward_schedule(
    path: Operand, end_time: Operand, out: Operand, *, time_aug: bool, lead_lag: bool, is_wide: bool
) -> Launch:
    if not (time_aug or lead_lag):
        return copy(path, out)
    path, out, step, fixed = _arrange(path, out, path.shape[-1])
    is_dense = out.strides[-2:] == (out.shape[-1], 1)
    if is_staged := fixed > 0 and is_dense and scheduled_device() == "cuda":
        step = _staged_rows(out.shape[-1], out.dtype) // (1 + lead_lag)
    return transform_points(
        path,
        out,
        step,
        end_time,
        fixed=fixed,
        time_aug=time_aug,
        lead_lag=lead_lag,
        is_staged=is_staged,
    )


def _forward_backward(
    grad: Value, path: Value, end_time: Value, result: Value, **options: Any
) -> Any:
    if not options["time_aug"]:
        return _backprop(grad, **options), None
    clock = _transform(path, 1.0, **options)[..., -1]
    return _backprop(grad, **options), grad[..., -1] * clock


def _backprop_spec(
    derivs: TensorSpec, *, time_aug: bool, lead_lag: bool, is_wide: bool
) -> TensorSpec:
    points, channels = check_path("transform_path_backprop", derivs)
    length, dimension = (
        (points + lead_lag) // (1 + lead_lag),
        (channels - time_aug) // (1 + lead_lag),
    )
    if dimension < 1 or transformed_shape(length, dimension, time_aug, lead_lag) != (
        points,
        channels,
    ):
        raise ValueError(
            f"transform_path_backprop: no path transforms to {points} points of {channels} "
            f"channels with time_aug={time_aug} and lead_lag={lead_lag}; lead-lag gives "
            "2 * length - 1 points and 2 * dimension channels, and time adds one channel"
        )
    return TensorSpec((*derivs.shape[:-2], length, dimension), _result_dtype(derivs, is_wide))


def _backprop_schedule(
    derivs: Operand, out: Operand, *, time_aug: bool, lead_lag: bool, is_wide: bool
) -> Launch:
    if not lead_lag:
        return copy(derivs[..., : out.shape[-1]], out)
    derivs, out, step, fixed = _arrange(derivs, out, out.shape[-1])
    return sum_lead_lag(derivs, out, step, fixed=fixed)


_transform = Operator(
    "transform_path", shape=_forward_spec, kernel=_forward_schedule, backward=_forward_backward
)
_backprop = Operator(
    "transform_path_backprop",
    shape=_backprop_spec,
    kernel=_backprop_schedule,
    backward=lambda grad, derivs, result, **options: _transform(grad, 0.0, **options),
)


def _transform_series(path: Value, end_time: Value, lengths: Value, **flags: bool) -> Any:
    check_path("transform_path", path.spec, end_time)
    lengths = checked_lengths("transform_path", lengths, path.shape, path.ndim - 2)
    points = transformed_shape(lengths, 1, False, flags["lead_lag"])[0]
    result = _transform(path, 0.0, **flags | {"time_aug": False})
    if flags["time_aug"]:
        last = Ops.max(points - 1, 1).reshape(*points.shape, 1, 1)
        share = positions((result.shape[-2], 1), [0]) / last
        clock = cast(Ops.if_then_else(share, end_time * share, 0), result.dtype)
        result = joined([result, clock], result.ndim - 1, result.node.dtype)
    return masked(result, points)


def _backprop_series(derivs: Value, lengths: Value, **flags: bool) -> Any:
    shape = _backprop_spec(derivs.spec, **flags).shape
    lengths = checked_lengths("transform_path_backprop", lengths, shape, derivs.ndim - 2)
    points = transformed_shape(lengths, 1, False, flags["lead_lag"])[0]
    return _backprop(masked(derivs, points), **flags)


@functools.cache
def _with_flags(name: str, build: Any, time_aug: bool, lead_lag: bool, is_wide: bool) -> Function:
    """A function without options, since a short path takes less time than looking them up."""
    flags = {"time_aug": time_aug, "lead_lag": lead_lag, "is_wide": is_wide}
    return Function(name, lambda *inputs: build(*inputs, **flags))


def asks_for_float64(out: Any, operation: str) -> bool:
    """A float64 `out` is accepted for any input."""
    return out is not None and as_output(out, operation).dtype.itemsize == 8


def finite_time(operation: str, end_time: Any) -> Any:
    if not isinstance(end_time, _NUMBERS):
        return end_time
    if not abs(end_time := python_number(end_time)) <= sys.float_info.max:
        raise ValueError(f"{operation}: end_time must be a finite float, not {end_time}")
    return float(end_time)


def transform_path(
    path: Any,
    *,
    time_aug: bool = False,
    lead_lag: bool = False,
    end_time: Any = 1.0,
    lengths: Any = None,
    out: Any = None,
) -> Any:
    """Applies lead-lag and then time augmentation to paths of shape (..., length, dimension).

    Lead-lag has 2L - 1 points, with channels (lag, lead), and the lead moves first. Time is the
    last channel: `end_time * (i / (points - 1))` in float64, and 0 for a single point. Floats keep
    their dtype, and int32 and int64 give float64. A float64 `out` is always accepted. With
    `lengths`, or a list of paths, each gives what it would alone, and padding becomes zeros.

    >>> transform_path([[1], [2], [4]], time_aug=True, lead_lag=True).T
    array([[1.  , 1.  , 2.  , 2.  , 4.  ],
           [1.  , 2.  , 2.  , 4.  , 4.  ],
           [0.  , 0.25, 0.5 , 0.75, 1.  ]])
    """
    name = "transform_path"
    flags, end_time = (
        (bool(time_aug), bool(lead_lag), asks_for_float64(out, name)),
        finite_time(name, end_time),
    )
    if items := series_of(name, path, lengths, 2):
        refuse_out(name, out)
        run = _with_flags(name, _transform_series, *flags)
        return over_series(
            name,
            items,
            lambda x, n, _: (run(x, end_time, as_lengths(name, n)), 2 * n - 1 if lead_lag else n),
        )
    if lengths is None:
        return _with_flags(name, _transform, *flags)(path, end_time, out=out)
    lengths = as_lengths(name, lengths)
    return _with_flags(name, _transform_series, *flags)(path, end_time, lengths, out=out)


def transform_path_backprop(
    derivs: Any,
    *,
    time_aug: bool = False,
    lead_lag: bool = False,
    end_time: Any = 1.0,
    lengths: Any = None,
    out: Any = None,
) -> Any:
    """The exact adjoint of `transform_path`: from the gradient of its result to that of the path.

    The time channel does not depend on the path, so `end_time` has no effect. `lengths` are
    those of the paths.
    """
    name = "transform_path_backprop"
    flags = bool(time_aug), bool(lead_lag), asks_for_float64(out, name)
    if items := series_of(name, derivs, lengths, 2):
        refuse_out(name, out)
        return [_with_flags(name, _backprop, *flags)(each) for each in items]
    if lengths is None:
        return _with_flags(name, _backprop, *flags)(derivs, out=out)
    return _with_flags(name, _backprop_series, *flags)(derivs, as_lengths(name, lengths), out=out)
