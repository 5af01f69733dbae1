"""The windows that a convolution or a pooling takes of each series, and their adjoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorkit.core.spec import TensorSpec
from tensorkit.functional.basic import at_least, at_most, quotient
from tensorkit.functional.expression import Expr, select
from tensorkit.graph.function import Function
from tensorkit.graph.operator import Operator
from tensorkit.graph.trace import Value
from tensorkit.kernels.kernel import kernel
from tensorkit.kernels.language import Builder, Tensor, as_index, pieces
from tensorkit.operators.lengths import whole_lengths

__all__ = ["Field", "patches"]

_TASK_STEPS = {False: 128, True: 4}
_MOST_UNROLLED = 9


class Field(NamedTuple):
    """`size` steps that are `dilation` apart, at every `stride`-th place of a series that has
    `before` and `after` more steps of zeros."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def shortest(self) -> int:
        """The fewest steps that give a window."""
        return (self.size - 1) * self.dilation + 1 - self.before - self.after

    def count(self, steps: Any) -> Any:
        return (steps - self.shortest) // min(self.stride, 2**31 - 1) + 1


def _over_steps(k: Builder, out: Tensor, lengths: Tensor, most: Expr) -> Iterator[tuple[Expr, ...]]:
    """Each row and step of `out`, with the row's length."""
    step, unroll = _TASK_STEPS[k.target.is_gpu], 4 if k.target.is_native else 1
    for row, part in k.tasks(out.shape[0], pieces(out.shape[1], step), unroll=unroll):
        length = at_least(at_most(as_index(lengths[row]), most), 1)
        for t in k.range(part * step, at_most((part + 1) * step, out.shape[1])):
            yield row, t, length


def _taps(k: Builder, field: Field) -> Any:
    return range(field.size) if field.size <= _MOST_UNROLLED else k.range(field.size)


@kernel
def copy_patches(
    k: Builder, x: Tensor, lengths: Tensor, out: Tensor, *, field: Field, channels: int
) -> None:
    for row, t, length in _over_steps(k, out, lengths, x.shape[1]):
        last = quotient(at_least(length - field.shortest, 0), field.stride)
        for tap in _taps(k, field):
            step = at_most(t, last) * field.stride + (tap * field.dilation - field.before)
            inside = at_least(at_most(step, length - 1), 0)
            for c in k.lanes(channels):
                out[row, t, tap, c] = select(step == inside, x[row, inside, c], 0)


@kernel
def add_patches(
    k: Builder, grad: Tensor, lengths: Tensor, out: Tensor, *, field: Field, channels: int
) -> None:
    for row, step, length in _over_steps(k, out, lengths, out.shape[1]):
        last = quotient(at_least(length - field.shortest, 0), field.stride)
        for c in k.lanes(channels):
            total = k.variable(0, out.dtype)
            for tap in _taps(k, field):
                start = step + (field.before - tap * field.dilation)
                t = at_most(quotient(at_least(start, 0), field.stride), last)
                is_used = (t * field.stride == start) & (step < length)
                total.value += select(is_used, grad[row, t, tap, c], 0)
            out[row, step, c] = total.value


_copy: Operator = Operator(
    "patches",
    shape=lambda x, lengths, *, field: TensorSpec(
        (x.shape[0], field.count(x.shape[1]), field.size, x.shape[2]), x.dtype_name
    ),
    kernel=lambda *operands, field: copy_patches(
        *operands, field=field, channels=operands[0].shape[2]
    ),
    backward=lambda grad, x, lengths, result, *, field: (
        _add(grad, lengths, field=field, spec=x.spec),
        None,
    ),
)
_add: Operator = Operator(
    "patches.backward",
    shape=lambda grad, lengths, *, field, spec: spec,
    kernel=lambda *operands, field, spec: add_patches(
        *operands, field=field, channels=spec.shape[2]
    ),
)


def _patches(x: Value, *lengths: Value, field: Field) -> Any:
    """Of shape (batch, windows, size, channels), for series of at least `field.shortest` steps.

    The padding repeats the last real window, and takes no gradient.
    """
    return _copy(x, lengths[0] if lengths else whole_lengths(x), field=field)


patches = Function("patches", _patches)
