"""The linear algebra of the second-order optimizers, on the host and in float64.

NumPy's would bring a second pool of threads, and give bits that depend on their number.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorkit.core.spec import TensorSpec
from tensorkit.functional.basic import at_least, at_most, mul_add
from tensorkit.functional.expression import Expr, select
from tensorkit.graph.operator import Operator
from tensorkit.graph.schedules.product import plain_product
from tensorkit.kernels.kernel import Launch, kernel
from tensorkit.kernels.language import Builder, Tensor, as_index, pieces
from tensorkit.kernels.operand import Operand
from tensorkit.operators.ops import Ops

__all__ = ["damped_step", "quasi_newton_step"]

_BLOCK = 64


def _dot(k: Builder, x: Tensor, y: Tensor, first: Expr | int = 0) -> Expr:
    total = k.variable(0, "float64", per_lane=True)
    for i in k.lanes(first, x.shape[0]):
        total.value = mul_add(x[i], y[i], total.value)
    return k.reduce_lanes(Expr.__add__, total.value)


@kernel
def two_loops(
    k: Builder,
    gradient: Tensor,
    steps: Tensor,
    changes: Tensor,
    count: Tensor,
    shares: Tensor,
    out: Tensor,
) -> None:
    for _ in k.tasks(1, unroll=2):
        history, size = steps.shape
        newest, held = count[()] - 1, at_most(count[()], history)
        for i in k.lanes(size):
            out[i] = -gradient[i]
        for age in k.range(held):
            step, change = steps[(newest - age) % history], changes[(newest - age) % history]
            shares[age, 0] = curvature = _dot(k, step, change)
            shares[age, 1] = share = _dot(k, step, out) / curvature
            for i in k.lanes(size):
                out[i] -= share * change[i]
        scale = shares[0, 0] / _dot(k, changes[newest % history], changes[newest % history])
        for i in k.lanes(size):
            out[i] *= scale
        for turn in k.range(held):
            age = held - 1 - turn
            step, change = steps[(newest - age) % history], changes[(newest - age) % history]
            share = shares[age, 1] - _dot(k, change, out) / shares[age, 0]
            for i in k.lanes(size):
                out[i] += share * step[i]


def _like_gradient(
    gradient: TensorSpec, steps: TensorSpec, changes: TensorSpec, count: TensorSpec
) -> TensorSpec:
    return gradient


def _quasi_newton(
    gradient: Operand, steps: Operand, changes: Operand, count: Operand, out: Operand
) -> Launch:
    shares = Operand.temporary((steps.shape[0], 2), "float64")
    return two_loops(gradient, steps, changes, count, shares, out)


# The step of L-BFGS, from rings of steps and of the gradient's changes that have had `count` pairs.
quasi_newton_step = Operator("quasi_newton_step", shape=_like_gradient, kernel=_quasi_newton)


@kernel
def factor_rows(k: Builder, system: Tensor, earlier: Tensor, damping: Tensor, out: Tensor) -> None:
    """Rows of Cholesky's upper factor, from the diagonal on. `earlier` is the part of the rows
    above them. The square on the diagonal comes first, and then the rest in parallel."""
    height, width = out.shape
    for is_square, count in ((True, 1), (False, pieces(width - height, _BLOCK))):
        for (part,) in k.tasks(count, unroll=4):
            first = as_index(0) if is_square else height + part * _BLOCK
            end = height if is_square else at_most(first + _BLOCK, width)
            for row in k.range(height):
                span = at_least(row, first), end
                for i in k.lanes(*span):
                    rest = system[row, i] - earlier[row, i] + select(i == row, damping[()], 0)
                    total = k.variable(rest)
                    for above in k.range(row):
                        total.value = mul_add(-out[above, row], out[above, i], total.value)
                    out[row, i] = total.value
                inverse = 1 / (Ops.sqrt(out[row, row]) if is_square else out[row, row])
                for i in k.lanes(*span):
                    out[row, i] *= inverse


@kernel
def substitute_back(k: Builder, factor: Tensor, out: Tensor) -> None:
    size = out.shape[0]
    for _ in k.tasks(1, unroll=2):
        for turn in k.range(size):
            row = size - 1 - turn
            out[row] = -(factor[row, size] + _dot(k, out, factor[row], row + 1)) / factor[row, row]


def _one_for_each_row(system: TensorSpec, damping: TensorSpec) -> TensorSpec:
    return TensorSpec(system.shape[0], "float64")


def _cholesky(system: Operand, damping: Operand, out: Operand) -> Iterator[Launch]:
    factor = Operand.temporary(system.shape, "float64")
    for start in range(0, system.shape[0], _BLOCK):
        rows = slice(start, start + _BLOCK)
        block, above = factor[rows, start:], factor[:start, start:]
        earlier = Operand.temporary(block.shape, "float64")
        yield from plain_product(above[:, : block.shape[0]].swapped(), above, earlier)
        yield factor_rows(system[rows, start:], earlier, damping, block)
    yield substitute_back(factor, out)


# The x with (A + damping I) x = -b, where b is the last column of `system` and A the others.
# It holds NaN unless that matrix is positive definite.
damped_step = Operator("damped_step", shape=_one_for_each_row, kernel=_cholesky)
