"""The CPU's kernels for elementwise work on many short rows, on which a loop along each row would
spend most of its time starting and ending."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkit.core.dtypes import computing_dtype
from tensorkit.functional.basic import at_most
from tensorkit.functional.expression import Expr
from tensorkit.graph.fusion import CHEAP
from tensorkit.graph.schedules.mapping import lanes_for, store_results, sweep
from tensorkit.graph.schedules.recipe import Bound, Evaluator, Recipe, loader_at
from tensorkit.kernels.kernel import Launch, kernel
from tensorkit.kernels.language import Builder, Tensor, pieces
from tensorkit.kernels.operand import Operand
from tensorkit.kernels.target import scheduled_target

__all__ = ["has_short_rows", "in_short_rows"]

_SHORT_ROW, _MANY_ROWS = 64, 512
# The rows of a strip, and the longest row that leaves most lanes idle.
_STRIP, _IDLE = 32, 4
# The longest row that is joined with others, the elements of such a run, and the runs of a task.
_JOINED_ROW, _RUN, _RUNS = 16, 1024, 8
# The broadcast sources of a run, each of which takes a tile of scratch.
_MOST_SPREAD = 8
# The elements that stay in the caches.
_CACHED = 1 << 20


def _long_axis(shape: Sequence[int]) -> int | None:
    return next((axis for axis in reversed(range(len(shape) - 1)) if shape[axis] >= _STRIP), None)


def has_short_rows(shape: Sequence[int]) -> bool:
    """Whether the last axis is too short for a task on a CPU, often enough to repay a kernel."""
    is_many = _long_axis(shape) is not None and math.prod(shape[:-1]) >= _MANY_ROWS
    return is_many and 0 < shape[-1] < _SHORT_ROW and scheduled_target().is_native


@kernel
def map_strips(
    k: Builder,
    sources: list[Tensor],
    results: list[Tensor],
    numbers: list[Expr],
    shape: tuple[Expr, ...],
    block: tuple[Expr, Expr],
    *,
    recipe: Recipe,
    axis: int,
) -> None:
    """The lanes go down a `block` of the last two axes with one mask. The leading axes from `axis`
    on lie inside those blocks in memory, so they change first."""
    counts, lanes = map(pieces, shape[-2:], block), lanes_for(k, recipe, sources + results)
    for task in k.tasks(*shape[:axis], *counts, *shape[axis:-2], lanes=lanes):
        outer = task[:axis] + task[axis + 2 :]
        top, left = task[axis] * block[0], task[axis + 1] * block[1]
        for column in k.lanes(left, at_most(left + block[1], shape[-1])):
            for row in k.range(top, at_most(top + block[0], shape[-2])):
                index = *outer, row, column
                evaluate = Evaluator(recipe, numbers, loader_at(sources, index))
                store_results(k, recipe, evaluate, results, index)


def _spread(k: Builder, source: Tensor, tile: Tensor, rows: Expr, width: Expr) -> None:
    """Lays out one value for each row, or one row for all, as a whole matrix would lie."""
    if not source.strides[-1].is_constant(0):
        for column in k.lanes(width):
            for row in k.range(rows):
                tile[row * width + column] = source[0, column]
        return
    # A whole vector runs into the next rows, which are written after it.
    for row in k.range(rows):
        for start in range(0, _JOINED_ROW, k.width):
            with k.when(start == 0 or start < width):
                tile[row * width + start + k.lane] = source[row, 0]


@kernel
def map_runs(
    k: Builder,
    sources: list[Tensor],
    results: list[Tensor],
    numbers: list[Expr],
    shape: tuple[Expr, ...],
    step: Expr,
    *,
    recipe: Recipe,
    spread: tuple[int, ...],
) -> None:
    """Takes `step` rows as one long one. Each operand has its last two axes merged, apart from the
    sources listed in `spread`, which are the same along one of them."""
    *outer_extents, height, width = shape
    lanes = lanes_for(k, recipe, sources + results)
    for *outer, part in k.tasks(*outer_extents, pieces(height, step * _RUNS), lanes=lanes):
        tiles = {
            i: k.scratch(_RUN + 2 * _JOINED_ROW, computing_dtype(sources[i].dtype)) for i in spread
        }
        first = part * step * _RUNS
        for top in k.range(first, at_most(first + step * _RUNS, height), step):
            rows = at_most(height - top, step)
            for i, tile in tiles.items():
                with k.when((top == first) | sources[i].strides[-1].is_constant(0)):
                    _spread(k, sources[i].row(*outer).at(top), tile, rows, width)
            runs = [tiles.get(i) or x.row(*outer).at(top * width) for i, x in enumerate(sources)]
            targets = [each.row(*outer).at(top * width) for each in results]
            sweep(k, recipe, runs, targets, numbers, (0, rows * width))


def _joined(x: Operand) -> Operand | None:
    """`x` with its last two axes as one, if that is contiguous or the same throughout."""
    *outer, height, width = x.shape
    if x.strides[-2:] not in ((width, 1), (0, 0)):
        return None
    return x.with_layout((*outer, height * width), (*x.strides[:-2], x.strides[-1]))


def _in_runs(bound: Bound, shape: tuple[int, ...]) -> Launch | None:
    sources, results = ([_joined(x) or x for x in role] for role in (bound.sources, bound.results))
    spread = tuple(i for i, each in enumerate(sources) if each.ndim == len(shape))
    if (
        shape[-1] > _JOINED_ROW
        or len(spread) > _MOST_SPREAD
        or any(each.ndim == len(shape) for each in results)
        or not all(0 in sources[i].strides[-2:] for i in spread)
    ):
        return None
    arguments = sources, results, bound.numbers, shape, _RUN // shape[-1] // 16 * 16
    return map_runs(*arguments, recipe=bound.recipe, spread=spread)


def in_short_rows(bound: Bound, shape: tuple[int, ...]) -> Launch:
    """For operands of a `shape` that `has_short_rows`. The lanes of a strip lie along the rows,
    unless they would gather under a mask or mostly idle."""
    recipe, axis, last = bound.recipe, _long_axis(shape), len(shape) - 1
    assert axis is not None
    if axis == last - 1 and (launch := _in_runs(bound, shape)):
        return launch
    is_dear = shape[-1] <= _IDLE and recipe.total_cost() > CHEAP
    # Beyond the caches, a tall strip would go too far against the order that is fetched ahead.
    height = _STRIP if math.prod(shape) < _CACHED else max(4, min(_STRIP, 256 // shape[-1]))
    order, block = [*range(axis), *range(axis + 1, last), axis, last], (height, shape[-1])
    if is_dear or any(each.strides[-1] not in (0, 1) for each in bound.sources + bound.results):
        order[-2:], block = [last, axis], (shape[-1], _STRIP * 4)
    sources, results = ([x.permute(order) for x in role] for role in (bound.sources, bound.results))
    arguments = sources, results, bound.numbers, tuple(shape[each] for each in order), block
    return map_strips(*arguments, recipe=recipe, axis=axis)
