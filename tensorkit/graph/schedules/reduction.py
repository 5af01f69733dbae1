"""Chooses the kernel of a fused group that reduces, and how its work is cut.

Long reductions are cut into pieces whose partial results a second phase folds in order. The cuts
depend on the shape alone, so the bits do not depend on the number of threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkit.core.alignment import align_up
from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.graph.fusion import LONGEST_CACHED_ROW, Group
from tensorkit.graph.schedules.elementwise import by_stride
from tensorkit.graph.schedules.recipe import Bound
from tensorkit.graph.schedules.reduction_kernels import (
    BLOCK,
    COLUMN_BLOCK,
    LONGEST_LANE_ROW,
    accumulator,
    reduce_columns,
    reduce_rows,
    reduce_short_rows,
)
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.operand import Operand, merge_axes, row_major
from tensorkit.kernels.target import WARP, scheduled_device, scheduled_target

__all__ = ["reduction"]

_SHORTEST_PIECE = 1024
_COLUMN_SCRATCH = 16384
# Of a piece of columns, whose partial results are then few beside its elements.
_FEWEST_ROWS = 256
_LONG_ROW = 512
# Rows that go one to a lane are counted along an axis of at least so many, if there is one.
_FEW_LANES = 16
# On a GPU each lane adds up at least this many, so that the partial results are few beside them.
_LANE_RUN = 64
_GPU_TASKS = 16384


@dataclass(frozen=True)
class _Cut:
    """A kernel with the arguments that tune it, and how many reduced elements a piece has."""

    launch: Callable[..., Launch]
    budget: int
    is_across: bool = False


def _is_whole(x: Operand) -> bool:
    return all(step or extent == 1 for extent, step in zip(x.shape, x.strides, strict=True))


def _lane_row(group: Group, bound: Bound) -> int:
    """Up to so many elements a lane takes a whole row. Gathering them costs the same on any target,
    while a row's own vectors gain from their width and lose at each further pass."""
    if not group.has_passes:
        return 16
    if scheduled_target().vector_bytes > 32:
        return 24
    recipe = bound.recipe
    gathered = sum(_is_whole(each) for each in bound.sources + bound.results)
    is_narrow = ITEMSIZE[recipe.instructions[recipe.passes()[0][0]].dtype] < 8
    return LONGEST_LANE_ROW if is_narrow and gathered <= 2 else 16


def _cut_for_cpu(
    group: Group, bound: Bound, kept: Sequence[int], reduced: Sequence[int], is_across: bool
) -> _Cut:
    budget, recipe = LONGEST_CACHED_ROW, bound.recipe
    if (
        len(group.axes) < len(group.domain)
        and len(reduced) == 1
        and reduced[0] <= _lane_row(group, bound)
        and not is_across
    ):
        return _Cut(reduce_short_rows, budget, is_across=True)
    if is_across:
        widest = min(COLUMN_BLOCK, _COLUMN_SCRATCH // len(recipe.passes()[0]))
        # Whole rows stream best, so the columns are cut only if the rows give too few tasks.
        blocks = -(-kept[-1] // widest) if math.prod(reduced) > 2 * _FEWEST_ROWS else 4
        block = min(align_up(kept[-1] // blocks + 1, 64), widest)
        depth = 8 if kept[-1] > 64 else _FEWEST_ROWS
        launch = functools.partial(reduce_columns, block, depth, widest=widest)
        return _Cut(
            launch, max(_FEWEST_ROWS, budget // max(1, min(block, kept[-1]))), is_across=True
        )
    if not group.has_passes and math.prod(kept) < 16:
        budget = min(max(align_up(math.prod(group.domain) // 16, 256), _SHORTEST_PIECE), budget)
    is_long = len(group.axes) == len(group.domain) or reduced[-1] >= _LONG_ROW
    return _Cut(functools.partial(reduce_rows, is_long=is_long, gpu_lanes=0), budget)


def _cut_for_gpu(
    group: Group, bound: Bound, kept: Sequence[int], reduced: Sequence[int], is_across: bool
) -> _Cut:
    """A task is as many lanes as a row keeps busy: a few, a warp or a block."""
    if is_across and (kept[-1] >= WARP // 2 or reduced[-1] < WARP):
        budget = max(_LANE_RUN, math.prod(group.domain) // (WARP * _GPU_TASKS))
        launch = functools.partial(reduce_columns, WARP, budget, widest=WARP)
        return _Cut(launch, budget, is_across=True)
    is_long = len(group.axes) == len(group.domain)
    lanes = 4 if reduced[-1] <= WARP // 2 else WARP
    if reduced[-1] >= 8 * BLOCK or (is_long and len(reduced) == 1):
        lanes = BLOCK
    launch = functools.partial(reduce_rows, is_long=is_long, gpu_lanes=lanes)
    return _Cut(launch, LONGEST_CACHED_ROW if group.has_passes else _LANE_RUN * lanes)


def _steps(extents: Sequence[int], budget: int) -> tuple[int, ...]:
    """Cuts `extents` into pieces of about `budget` elements, keeping the inner axes whole."""
    steps = []
    for extent in reversed(extents):
        count = max(1, -(-extent // max(1, budget)))
        steps.append(max(1, min(extent, budget, align_up(-(-extent // count), 64))))
        budget //= steps[-1]
    return tuple(reversed(steps))


def reduction(bound: Bound, group: Group) -> Launch:
    """Puts the lanes on whichever of the kept and the reduced axes is closer together in memory."""
    domain, recipe = group.domain, bound.recipe
    roles = bound.sources, bound.results, bound.kept_sources, bound.kept_results
    operands = [each.broadcast_to(domain) for role in roles for each in role]
    in_memory = (each for each in operands if each.storage is not None)
    guide = max(in_memory, key=lambda each: sum(map(bool, each.strides)), default=None)
    operands.append(guide or Operand(None, "int64", domain, (0,) * len(domain)))
    kept_axes = by_stride(operands[-1], [a for a in range(len(domain)) if a not in group.axes])
    rank = merge_axes(operands, [kept_axes])[0].ndim
    *operands, guide = merge_axes(operands, [kept_axes, by_stride(operands[-1], group.axes)])
    kept, reduced = guide.shape[:rank], guide.shape[rank:]
    across = not group.has_passes and 0 < abs(guide.strides[rank - 1]) < abs(guide.strides[-1])

    choose = _cut_for_cpu if scheduled_device() == "cpu" else _cut_for_gpu
    cut = choose(group, bound, kept, reduced, across)
    order = list(range(guide.ndim))
    if cut.launch is reduce_short_rows and kept[-1] < _FEW_LANES < max(kept):
        order.insert(rank - 1, order.pop(kept.index(max(kept))))
    kept_order = order[:rank]
    kept = tuple(kept[axis] for axis in kept_order)
    if cut.is_across:
        order.append(order.pop(rank - 1))
    steps = _steps(reduced, cut.budget)
    count = math.prod(
        max(1, -(-extent // step)) for extent, step in zip(reduced, steps, strict=True)
    )
    partials = [
        Operand.temporary(
            (count * math.prod(kept) * (count > 1),), accumulator(recipe, slot)[1]
        ).with_layout((count, *kept), row_major((count, *kept)))
        for slot in ([] if group.has_passes else recipe.passes()[0])
    ]

    remaining = iter(operands)
    sources, results, kept_sources, kept_results = (
        [next(remaining).permute(order if number < 2 else kept_order) for _ in role]
        for number, role in enumerate(roles)
    )
    if kept == (1,):
        kept_results = [each.with_layout(kept, (1,)) for each in kept_results]
    arguments = sources, results, bound.numbers, kept_sources, kept_results, partials
    return cut.launch(*arguments, kept, reduced, steps, recipe=recipe)
