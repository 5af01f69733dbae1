"""The kernels of a fused group that does not reduce, and how one is chosen."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorkit.core.alignment import align_up
from tensorkit.core.dtypes import computing_dtype
from tensorkit.functional.basic import at_most, operation_count
from tensorkit.functional.expression import Expr, Scalar, select
from tensorkit.graph.fusion import CHEAP
from tensorkit.graph.recipe import Bound, Evaluator, Instruction, Loader, Recipe, loader_at
from tensorkit.kernels.cells import cells
from tensorkit.kernels.kernel import Launch, kernel
from tensorkit.kernels.language import Builder, Tensor, pieces
from tensorkit.kernels.operand import Operand, merge_axes
from tensorkit.kernels.target import scheduled_device, scheduled_target

__all__ = [
    "by_stride",
    "choose_unroll",
    "copy",
    "elementwise",
    "has_short_rows",
    "row_loader",
    "store_results",
]

# Past this many bytes a kernel's output would leave the caches before anything read it.
_STREAM_FROM = 24 << 20
_TILE = 32, 128
_MAX_TILED = 4
_SHORT_ROW, _MANY_ROWS = 64, 2048
# The rows of a strip, and the longest row that leaves most lanes idle.
_STRIP, _IDLE = 32, 4
# No target has more lanes, so a tile this large always holds a whole square of them.
_SMALLEST_TILED = 32
# What a warp of a GPU takes, in elements: one batch of loads at least, and few enough to spread.
_GPU_PIECE = 256, 1024
_GPU_TILE_LANES = 128


def has_short_rows(shape: Sequence[int]) -> bool:
    """Whether the last axis is too short for a task on a CPU, often enough to repay a kernel."""
    is_many = len(shape) > 1 and shape[-2] >= _STRIP and math.prod(shape[:-1]) >= _MANY_ROWS
    return is_many and 0 < shape[-1] < _SHORT_ROW and scheduled_target().is_native


def by_stride(operand: Operand, axes: Sequence[int]) -> list[int]:
    """`axes` in the order that walks through the memory of `operand`."""
    return sorted(axes, key=lambda axis: -(abs(operand.strides[axis]) or 2**63))


def _should_stream(results: Sequence[Operand], total_bytes: int) -> bool:
    return total_bytes >= _STREAM_FROM and all(r.storage and r.storage.is_cold for r in results)


def choose_unroll(k: Builder, recipe: Recipe) -> int:
    """Enough independent vectors to hide latency, but not so many that compiling takes long."""
    if not k.target.is_native:
        return 1
    count = operation_count(recipe.outline())
    return 4 if count <= 120 else 2 if count <= 400 else 1


def row_loader(sources: Sequence[Tensor]) -> Callable[[Expr], Loader]:
    """For vectors `sources`: from an index to a loader. What is broadcast is read once, here."""
    shared = {i: each[0] for i, each in enumerate(sources) if each.strides[-1].is_constant(0)}
    return lambda index: lambda i: shared[i] if i in shared else sources[i][index]


def store_results(
    k: Builder, recipe: Recipe, evaluate: Evaluator, results: Sequence[Tensor], index: Any
) -> None:
    """Computes all before storing any, so that a result may take the place of a source."""
    for condition in evaluate(recipe.checks):
        k.refuse(condition)
    for result, value in zip(results, evaluate(recipe.results), strict=True):
        result[index] = value


def _sweep(
    k: Builder,
    recipe: Recipe,
    sources: Sequence[Tensor],
    results: Sequence[Tensor],
    numbers: Sequence[Expr],
    span: tuple[Expr, Expr],
) -> None:
    loader = row_loader(sources)
    for i in k.lanes(*span):
        store_results(k, recipe, Evaluator(recipe, numbers, loader(i)), results, i)


def _lanes(k: Builder, recipe: Recipe, tensors: Sequence[Tensor]) -> int:
    """Python numbers arrive in 64 bits but are converted once, so they do not set the width."""
    moving = [each.dtype for each in tensors if not each.strides[-1].is_constant(0)]
    return k.target.lanes(*moving, *(each.dtype for each in recipe.instructions[-1:]))


@kernel
def map_rows(
    k: Builder,
    sources: list[Tensor],
    results: list[Tensor],
    numbers: list[Expr],
    shape: tuple[Expr, ...],
    piece: Expr,
    stream: Expr,
    *,
    recipe: Recipe,
) -> None:
    lanes, unroll = _lanes(k, recipe, sources + results), choose_unroll(k, recipe)
    for *row, part in k.tasks(*shape[:-1], pieces(shape[-1], piece), lanes=lanes, unroll=unroll):
        start = part * piece
        rows = [each.row(*row) for each in sources]
        targets = [each.row(*row).streaming(stream) for each in results]
        _sweep(k, recipe, rows, targets, numbers, (start, at_most(start + piece, shape[-1])))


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
) -> None:
    """For many short rows on a CPU. The lanes go down a `block` of the last two axes with one mask,
    which a loop along each row would set up anew."""
    lanes = _lanes(k, recipe, sources + results)
    for *outer, down, across in k.tasks(*shape[:-2], *map(pieces, shape[-2:], block), lanes=lanes):
        top, left = down * block[0], across * block[1]
        for column in k.lanes(left, at_most(left + block[1], shape[-1])):
            for row in k.range(top, at_most(top + block[0], shape[-2])):
                index = *outer, row, column
                evaluate = Evaluator(recipe, numbers, loader_at(sources, index))
                store_results(k, recipe, evaluate, results, index)


def _in_strips(
    bound: Bound, sources: list[Operand], results: list[Operand], shape: tuple[int, ...]
) -> Launch:
    """The lanes lie along the rows, unless they would gather under a mask or mostly idle."""
    recipe, (*outer, height, width) = bound.recipe, shape
    is_dear = width <= _IDLE and sum(map(recipe.cost, range(len(recipe.instructions)))) > CHEAP
    if not (is_dear or any(each.strides[-1] not in (0, 1) for each in sources + results)):
        return map_strips(sources, results, bound.numbers, shape, (_STRIP, width), recipe=recipe)
    sources, results = ([each.swapped() for each in role] for role in (sources, results))
    block = width, _STRIP * 4
    return map_strips(
        sources, results, bound.numbers, (*outer, width, height), block, recipe=recipe
    )


def _sweep_cells(
    k: Builder,
    recipe: Recipe,
    sources: Sequence[Tensor],
    results: Sequence[Tensor],
    numbers: Sequence[Expr],
    extents: Sequence[Scalar],
) -> None:
    for index in cells(k, *extents):
        evaluate = Evaluator(recipe, numbers, loader_at(sources, index))
        store_results(k, recipe, evaluate, results, index)


@kernel
def map_cells(
    k: Builder,
    sources: list[Tensor],
    results: list[Tensor],
    numbers: list[Expr],
    shape: tuple[Expr, ...],
    step: Expr,
    *,
    recipe: Recipe,
    axis: int,
) -> None:
    """For short rows on a GPU. A task takes `step` indices of `axis`, and all of the later axes."""
    for *outer, part in k.tasks(*shape[:axis], pieces(shape[axis], step)):
        windows = [[x.row(*outer).at(part * step) for x in role] for role in (sources, results)]
        extents = at_most(shape[axis] - part * step, step), *shape[axis + 1 :]
        _sweep_cells(k, recipe, windows[0], windows[1], numbers, extents)


def _shared_tile(k: Builder, source: Tensor, first: Sequence[Expr], end: Sequence[Expr]) -> Tensor:
    """As `_transposed_tile`, for a GPU, whose lanes can store down a column of shared memory."""
    side = _SMALLEST_TILED
    top, left = (at_most(start, stop - side) for start, stop in zip(first, end, strict=True))
    # The spare column puts the elements of a column in different banks.
    tile, window = k.scratch((side, side + 1), computing_dtype(source.dtype)), source.at(left, top)
    for j, i in cells(k, side, side):
        tile[i, j] = window[j, i]
    return tile.at(-top, -left)


def _transposed_tile(
    k: Builder, source: Tensor, first: Sequence[Expr], end: Sequence[Expr]
) -> Tensor:
    """The window of `source.T` from `first` to `end`, in scratch but under its own indices.

    At an edge the squares overlap rather than shrink, so none needs a mask.
    """
    side = k.width
    top, left = (at_most(start, stop - side) for start, stop in zip(first, end, strict=True))
    height, width = _TILE
    # The padding keeps the rows of a square in different cache sets.
    tile = k.scratch((height, width + 16), computing_dtype(source.dtype)).at(-top, -left)
    for column in k.range(left, end[1], side):
        j = at_most(column, end[1] - side)
        for row in k.range(top, end[0], side):
            i = at_most(row, end[0] - side)
            square = k.transpose_lanes([source[j + step, i + k.lane] for step in range(side)])
            for step, values in enumerate(square):
                tile[i + step, j + k.lane] = values
    return tile


@kernel
def map_tiles(
    k: Builder,
    sources: list[Tensor],
    results: list[Tensor],
    numbers: list[Expr],
    shape: tuple[Expr, ...],
    *,
    recipe: Recipe,
    transposed: tuple[int, ...],
) -> None:
    """As `map_rows`, where the sources listed in `transposed` come with their last axes swapped."""
    is_gpu = k.target.is_gpu
    tile = (_SMALLEST_TILED,) * 2 if is_gpu else _TILE
    lanes = _GPU_TILE_LANES if is_gpu else _lanes(k, recipe, sources + results)
    for *outer, down, across in k.tasks(*shape[:-2], *map(pieces, shape[-2:], tile), lanes=lanes):
        first = down * tile[0], across * tile[1]
        end = [at_most(first[axis] + tile[axis], shape[axis - 2]) for axis in (0, 1)]
        matrices, targets = ([each.row(*outer) for each in role] for role in (sources, results))
        for i in transposed:
            matrices[i] = (_shared_tile if is_gpu else _transposed_tile)(k, matrices[i], first, end)
        k.barrier()
        bottom = end[0]
        if is_gpu:
            # All of a GPU's lanes take a whole square. Only one at an edge goes row by row.
            is_square = (end[0] - first[0] == tile[0]) & (end[1] - first[1] == tile[1])
            bottom = select(is_square, first[0], bottom)
            with k.when(is_square):
                windows = [[each.at(*first) for each in role] for role in (matrices, targets)]
                _sweep_cells(k, recipe, windows[0], windows[1], numbers, tile)
        for row in k.range(first[0], bottom):
            rows = [[each.row(row) for each in role] for role in (matrices, targets)]
            _sweep(k, recipe, rows[0], rows[1], numbers, (first[1], end[1]))


def _along_rows(
    bound: Bound, sources: list[Operand], results: list[Operand], shape: tuple[int, ...]
) -> Launch:
    size, arguments = math.prod(shape), (sources, results, bound.numbers, shape)
    if has_short_rows(shape):
        return _in_strips(bound, sources, results, shape)
    if scheduled_device() == "cpu":
        nbytes = sum(each.nbytes for each in sources + results if all(each.strides))
        piece = min(max(align_up(size // 16, 256), 1024), 32768)
        return map_rows(*arguments, piece, _should_stream(results, nbytes), recipe=bound.recipe)
    piece = _GPU_PIECE[size >= 1 << 23]
    if len(shape) == 1 or shape[-1] >= _GPU_PIECE[0]:
        return map_rows(*arguments, piece, False, recipe=bound.recipe)
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= piece)
    step = piece // max(1, math.prod(shape[axis + 1 :]))
    return map_cells(*arguments, step, recipe=bound.recipe, axis=axis)


def elementwise(bound: Bound, domain: tuple[int, ...]) -> Launch:
    """Walks in the order of the first result. Sources that lie across it go through tiles."""
    operands = [*bound.results, *bound.sources] or [
        Operand(None, "int64", domain, (0,) * len(domain))
    ]
    operands = merge_axes(operands, [by_stride(operands[0], range(len(domain)))])
    count, shape = len(bound.results), operands[0].shape
    across = _crossing_axis(operands[count:])
    if across is None:
        sources = operands[count : count + len(bound.sources)]
        return _along_rows(bound, sources, operands[:count], shape)
    last = len(shape) - 1
    outer = [axis for axis in range(last) if axis != across]
    crossing = [i for i, each in enumerate(operands[count:]) if _crosses(each, across)][:_MAX_TILED]
    sources = [
        each.permute([*outer, last, across] if i in crossing else [*outer, across, last])
        for i, each in enumerate(operands[count:])
    ]
    results = [each.permute([*outer, across, last]) for each in operands[:count]]
    shape = tuple(shape[axis] for axis in (*outer, across, last))
    return map_tiles(
        sources,
        results,
        bound.numbers,
        shape,
        recipe=bound.recipe,
        transposed=tuple(crossing),
    )


def _crosses(source: Operand, axis: int) -> bool:
    is_large = min(source.shape[axis], source.shape[-1]) >= _SMALLEST_TILED
    return is_large and source.strides[axis] == 1 and abs(source.strides[-1]) > 1


def _crossing_axis(sources: Sequence[Operand]) -> int | None:
    crossing = (axis for each in sources for axis in range(each.ndim - 1) if _crosses(each, axis))
    return next(crossing, None)


def copy(source: Operand | float, result: Operand) -> Launch:
    """The launch that sets `result` to `source`, broadcast and converted. They must not overlap."""
    if isinstance(source, Operand):
        recipe = Recipe((Instruction("source", 0, source.dtype),), (0,))
        return elementwise(
            Bound(recipe, [source.broadcast_to(result.shape)], [result]), result.shape
        )
    recipe = Recipe((Instruction("number", 0, result.dtype),), (0,))
    return elementwise(Bound(recipe, [], [result], [source]), result.shape)
