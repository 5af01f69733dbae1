"""Series of unequal lengths in a trace: padded along an axis, with the length of each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorkit.core.dtypes import FLOATS
from tensorkit.core.errors import DTypeError
from tensorkit.functional.basic import at_least, at_most
from tensorkit.graph.function import function
from tensorkit.graph.node import IDENTITY, Map
from tensorkit.graph.operator import Operator
from tensorkit.graph.primitives import convert, filled, positions, refuse_where
from tensorkit.graph.trace import Value
from tensorkit.kernels.kernel import kernel
from tensorkit.kernels.language import Builder, Tensor, as_index, pieces
from tensorkit.operators.ops import Ops
from tensorkit.operators.reductions import sum_reduce

__all__ = ["checked_lengths", "held", "lengths_for", "masked", "real_steps", "whole_lengths"]

_TASK_STEPS = 256


@dataclass(frozen=True)
class _BadLength:
    operation: str
    steps: int

    def __call__(self, index: tuple[int, ...], value: Any) -> ValueError:
        return ValueError(
            f"{self.operation}: lengths{list(index)} is {value}, but must be a whole number from 1 "
            f"to the {self.steps} steps that the input has"
        )


def _are_checked(lengths: Value, error: _BadLength) -> bool:
    """Whether the program has checked them for as few steps. On a GPU each check is a wait."""
    node = lengths.node
    is_converted = isinstance(node, Map) and node.formula is IDENTITY and node.dtype == "int32"
    origin = node.inputs[0] if is_converted else node
    return any(
        isinstance(check.error, _BadLength)
        and check.witness in (node, origin)
        and check.error.steps <= error.steps
        for check in lengths.require_trace(error.operation).checks
    )


def checked_lengths(operation: str, lengths: Value, shape: Sequence[int], axis: int = 1) -> Value:
    """As int32, for series along `axis` of `shape`. The program raises unless each fits there."""
    if len(shape) <= axis or lengths.node.shape != tuple(shape[:axis]):
        raise ValueError(
            f"{operation}: lengths has shape {lengths.node.shape}, but needs one number for each "
            f"series of the input, whose shape is {tuple(shape)} with the steps along axis {axis}"
        )
    if lengths.node.dtype == "bool":
        raise DTypeError(f"{operation}: lengths must count steps; for a mask, pass mask.sum(-1)")
    if not _are_checked(lengths, error := _BadLength(operation, shape[axis])):
        is_valid = (lengths >= 1) & (lengths <= shape[axis])
        if lengths.node.dtype in FLOATS:
            is_valid &= Ops.floor(lengths) == lengths
        refuse_where(~is_valid, lengths, error)
    return convert(lengths, "int32")


@function
def lengths_for(lengths: Value, x: Value, *, operation: str) -> Value:
    """`checked_lengths` for the series along axis 1 of `x`, as a step of a compiled function."""
    return checked_lengths(operation, lengths, x.shape)


def whole_lengths(x: Value) -> Value:
    """Those of series without padding, so that one kernel serves both kinds."""
    return filled(x, x.shape[1], x.shape[:1], "int32")


@function
def real_steps(lengths: Value, *, steps: int, rank: int) -> Any:
    """Whether each step is real: with the axes of `lengths`, the steps, and 1s up to `rank`."""
    ones = (1,) * (rank - lengths.ndim - 1)
    step = convert(positions((steps, *ones), [0]), "int32")
    return step < lengths.reshape(*lengths.shape, 1, *ones)


def masked(x: Any, lengths: Any, padding: float = 0) -> Any:
    """`x` with this padding, which also stops the gradient there."""
    is_real = real_steps(lengths, steps=x.shape[lengths.ndim], rank=x.ndim)
    return Ops.if_then_else(is_real, x, False if x.dtype == bool else padding)


@kernel
def hold_last(k: Builder, x: Tensor, lengths: Tensor, out: Tensor) -> None:
    count, steps, width = out.shape
    for row, part in k.tasks(count, pieces(steps, _TASK_STEPS)):
        last = at_least(as_index(lengths[row]) - 1, 0)
        for t in k.range(part * _TASK_STEPS, at_most((part + 1) * _TASK_STEPS, steps)):
            for i in k.lanes(width):
                out[row, t, i] = x[row, at_most(t, last), i]


def _hold_backward(grad: Value, x: Value, lengths: Value, result: Value, *, is_read: bool) -> Any:
    real = masked(grad, lengths)
    if not is_read:
        return real, None
    is_real, is_before_last = (
        real_steps(n, steps=x.shape[1], rank=3) for n in (lengths, lengths - 1)
    )
    repeats = sum_reduce(Ops.if_then_else(is_real, 0, grad), 1, keepdims=True)
    return Ops.if_then_else(is_real & ~is_before_last, grad + repeats, real), None


_hold = Operator(
    "lengths",
    shape=lambda x, lengths, *, is_read: x,
    kernel=lambda *operands, is_read: hold_last(*operands),
    backward=_hold_backward,
)


@function
def held(x: Value, lengths: Value, *, is_read: bool = False) -> Any:
    """`x`, of shape (batch, steps, ...), padded with the last real step of each series.

    Whatever is then done to each step gives nothing there that real steps do not give, such as the
    NaN that would spoil a sum of gradients. The caller sees to it that padding decides nothing,
    or says that it `is_read`, and then its gradient goes to the step that it repeats.
    """
    if not x.size:
        return x
    return _hold(x.reshape(*x.shape[:2], -1), lengths, is_read=is_read).reshape(x.shape)
