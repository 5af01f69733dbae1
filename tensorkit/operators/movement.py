"""Operators that rearrange elements: transpose, concatenate and take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tensorkit.core.dtypes import promote
from tensorkit.core.errors import BoundsError, DTypeError
from tensorkit.core.shape import normalize_axes, normalize_axis
from tensorkit.core.spec import TensorSpec
from tensorkit.functional.basic import at_least, at_most
from tensorkit.functional.expression import Expr, select
from tensorkit.graph.function import Function, function
from tensorkit.graph.joining import joined
from tensorkit.graph.operator import Operator
from tensorkit.graph.primitives import convert, refuse_where
from tensorkit.graph.schedules.elementwise import copy
from tensorkit.graph.schedules.short_rows import has_short_rows
from tensorkit.graph.trace import Value, windowed
from tensorkit.kernels.cpu.keys import MAX_ARGUMENTS
from tensorkit.kernels.kernel import Launch, kernel
from tensorkit.kernels.language import Builder, Tensor, as_index, pieces
from tensorkit.kernels.operand import Operand, merge_axes
from tensorkit.kernels.target import scheduled_target

__all__ = ["concatenate", "gather", "take", "transpose"]

_ROWS = 32


def _piece(k: Builder) -> int:
    return 512 if k.target.is_gpu else 4096


@function
def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    """A C-ordered copy of `x` with its axes in the order `axes`, by default reversed."""
    order = range(x.ndim)[::-1] if axes is None else normalize_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"transpose: axes {axes} do not name each axis of shape {x.shape} once")
    return windowed(x, lambda operand: operand.permute(order))


def _join(*parts: Value, axis: int = 0) -> Value:
    first = parts[0].shape
    axis = normalize_axis("concatenate", axis, len(first))
    others = first[:axis], first[axis + 1 :]
    for shape in (part.shape for part in parts):
        if len(shape) != len(first) or (shape[:axis], shape[axis + 1 :]) != others:
            raise ValueError(
                f"concatenate: cannot join {first} and {shape} along axis {axis}; "
                "all other extents must match"
            )
    return joined(parts, axis, promote(part.node.dtype for part in parts))


_concatenate = Function("concatenate", _join)


def concatenate(tensors: Sequence[Any], axis: int | None = 0, *, out: Any = None) -> Any:
    """The tensors joined along `axis`, in their common dtype; with `None`, flattened first."""
    parts = tuple(tensors)
    if not parts:
        raise ValueError("concatenate: needs at least one tensor")
    batch = MAX_ARGUMENTS // 2
    if len(parts) > batch:
        parts = tuple(concatenate(parts[i : i + batch], axis) for i in range(0, len(parts), batch))
        return concatenate(parts, axis, out=out)
    return _join_flat(*parts, out=out) if axis is None else _concatenate(*parts, out=out, axis=axis)


_join_flat = Function("concatenate", lambda *parts: _concatenate(*(x.reshape(-1) for x in parts)))


def _position(index: Expr, extent: Expr) -> Expr:
    """Clamped, so that indices which change after their check still stay inside the tensor."""
    index = as_index(index)
    return at_least(at_most(select(index < 0, index + extent, index), extent - 1), 0)


@kernel
def gather_rows(k: Builder, x: Tensor, indices: Tensor, out: Tensor, *, axis: int) -> None:
    """out[a, i, b] = x[a, indices[i], b], with lanes along the last axis of `b`."""
    piece, unroll = _piece(k), 1 if k.target.is_gpu else 2
    for *row, part in k.tasks(*out.shape[:-1], pieces(out.shape[-1], piece), unroll=unroll):
        source = x.row(*row[:axis], _position(indices[row[axis]], x.shape[axis]), *row[axis + 1 :])
        for i in k.lanes(part * piece, at_most((part + 1) * piece, out.shape[-1])):
            out[*row, i] = source[i]


@kernel
def gather_vectors(k: Builder, x: Tensor, indices: Tensor, out: Tensor) -> None:
    """out[a, i, j] = x[a, indices[i], j] on a CPU, for a `j` of a few vectors. The last of them
    overlaps the one before, so that a row needs no mask."""
    *_, height, width = out.shape
    for *outer, part in k.tasks(
        *out.shape[:-2], pieces(height, _ROWS), lanes=k.target.lanes(x.dtype)
    ):
        for i in k.range(part * _ROWS, at_most((part + 1) * _ROWS, height)):
            source = x.row(*outer, _position(indices[i], x.shape[-2]))
            for start in k.range(0, width, k.width):
                j = at_most(start, width - k.width) + k.lane
                out[*outer, i, j] = source[j]


@kernel
def gather_strips(
    k: Builder, x: Tensor, indices: Tensor, out: Tensor, block: tuple[Expr, Expr]
) -> None:
    """out[a, i, j] = x[a, indices[i], j], for an `i` or a `j` that is short, as in `map_strips`."""
    *_, height, width = out.shape
    for *outer, down, across in k.tasks(*out.shape[:-2], *map(pieces, (height, width), block)):
        top, left = down * block[0], across * block[1]
        for j in k.lanes(left, at_most(left + block[1], width)):
            for i in k.range(top, at_most(top + block[0], height)):
                out[*outer, i, j] = x[*outer, _position(indices[i], x.shape[-2]), j]


@kernel
def gather_elements(k: Builder, x: Tensor, indices: Tensor, out: Tensor) -> None:
    """out[a, i] = x[a, indices[i]], with lanes along `i`."""
    piece = _piece(k)
    for *row, part in k.tasks(*out.shape[:-1], pieces(out.shape[-1], piece)):
        for i in k.lanes(part * piece, at_most((part + 1) * piece, out.shape[-1])):
            out[*row, i] = x[*row, _position(indices[i], x.shape[-1])]


@kernel
def scatter_rows(k: Builder, grad: Tensor, indices: Tensor, out: Tensor, *, axis: int) -> None:
    """out[a, indices[i], b] += grad[a, i, b]. One task goes through all `i`, in order."""
    others = *out.shape[:axis], *out.shape[axis + 1 : -1]
    for *row, part in k.tasks(*others, pieces(out.shape[-1], 64)):
        for i in k.range(indices.shape[0]):
            target = out.row(*row[:axis], _position(indices[i], out.shape[axis]), *row[axis:])
            for j in k.lanes(part * 64, at_most((part + 1) * 64, out.shape[-1])):
                target[j] = target[j] + grad[*row[:axis], i, *row[axis:], j]


def _around(first: Operand, second: Operand, axis: int) -> tuple[Operand, Operand, int]:
    """Both with the axes before and after `axis` merged, and where `axis` then is."""
    before, after = range(axis), range(axis + 1, first.ndim)
    rank = merge_axes([first, second], [before])[0].ndim
    first, second = merge_axes([first, second], [before, [axis], after])
    return first, second, rank


def _gather_schedule(x: Operand, indices: Operand, out: Operand, *, axis: int) -> Launch:
    is_last = axis == x.ndim - 1
    x, out, axis = _around(x, out, axis)
    if is_last:
        x, out = x[..., 0], out[..., 0]
        if has_short_rows(out.shape):
            return gather_strips(x.swapped(), indices, out.swapped(), (out.shape[-1], 128))
        return gather_elements(x, indices, out)
    target = scheduled_target()
    if axis == out.ndim - 2 and target.is_native and target.lanes(x.dtype) <= out.shape[-1] <= 256:
        return gather_vectors(x, indices, out)
    if axis == out.ndim - 2 and has_short_rows(out.shape):
        return gather_strips(x, indices, out, (_ROWS, out.shape[-1]))
    return gather_rows(x, indices, out, axis=axis)


def _scatter_schedule(
    grad: Operand, indices: Operand, out: Operand, *, axis: int, extent: int
) -> Iterator[Launch]:
    yield copy(0, out)
    grad, out, axis = _around(grad, out, axis)
    yield scatter_rows(grad, indices, out, axis=axis)


def _resized(x: TensorSpec, axis: int, extent: int) -> TensorSpec:
    return TensorSpec((*x.shape[:axis], extent, *x.shape[axis + 1 :]), x.dtype_name)


_gather: Operator = Operator(
    "take",
    shape=lambda x, indices, *, axis: _resized(x, axis, indices.size),
    kernel=_gather_schedule,
    backward=lambda grad, x, indices, result, *, axis: (
        _scatter(grad, indices, axis=axis, extent=x.shape[axis]),
        None,
    ),
)
_scatter: Operator = Operator(
    "scatter_add",
    shape=lambda grad, indices, *, axis, extent: _resized(grad, axis, extent),
    kernel=_scatter_schedule,
    backward=lambda grad, x, indices, result, *, axis, extent: (
        _gather(grad, indices, axis=axis),
        None,
    ),
)


@function
def take(x: Value, indices: Value, axis: int | None = None) -> Any:
    """The entries of `x` at `indices` along `axis`, or of the flattened `x`, as NumPy's `take`.

    A negative index counts from the end. One out of range raises before anything is written.

    >>> import numpy as np
    >>> take(np.array([[1, 2], [3, 4], [5, 6]]), [2, 0], axis=0).tolist()
    [[5, 6], [1, 2]]
    """
    if indices.size and indices.dtype.kind not in "iu":
        raise DTypeError(f"take: indices must be integers, not {indices.dtype.name}")
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normalize_axis("take", axis, x.ndim))
    extent = x.shape[axis]
    indices = convert(indices, indices.dtype.name if indices.size else "int64")

    def error(_: tuple[int, ...], index: int) -> BoundsError:
        return BoundsError(f"take: index {index} is out of range for an axis of extent {extent}")

    refuse_where((indices < -extent) | (indices >= extent), indices, error)
    return gather(x, indices, axis)


def gather(x: Value, indices: Value, axis: int) -> Any:
    """As `take`, for a caller that checks the indices itself. Any that it missed are clamped."""
    shape = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]
    return _gather(x, indices.reshape(-1), axis=axis).reshape(shape)
