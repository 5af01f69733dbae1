"""The kernels of a fused group that does not reduce, and how one is chosen."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorkit.core.alignment import align_up
from tensorkit.core.dtypes import computing_dtype
from tensorkit.functional.basic import at_most
from tensorkit.functional.expression import Expr, Scalar, select
from tensorkit.graph.schedules.mapping import choose_unroll, lanes_for, store_results, sweep
from tensorkit.graph.schedules.recipe import Bound, Evaluator, Instruction, Recipe, loader_at
from tensorkit.graph.schedules.short_rows import has_short_rows, in_short_rows
from tensorkit.kernels.cells import cells
from tensorkit.kernels.kernel import Launch, kernel
from tensorkit.kernels.language import Builder, Tensor, pieces
from tensorkit.kernels.operand import Operand, merge_axes
from tensorkit.kernels.target import scheduled_device

__all__ = ["by_stride", "copy", "elementwise"]

# Past this many bytes a kernel's output would leave the caches before anything read it.
_STREAM_FROM = 24 << 20
_TILE = 32, 128
_MAX_TILED = 4
# No target has more lanes, so a tile this large always holds a whole square of them.
_SMALLEST_TILED = 32
# What a warp of a GPU takes, in elements: one batch of loads at least, and few enough to spread.
_GPU_PIECE = 256, 1024
_GPU_TILE_LANES = 128


def by_stride(operand: Operand, axes: Sequence[int]) -> list[int]:
    """`axes` in the order that walks through the memory of `operand`."""
    return sorted(axes, key=lambda axis: -(abs(operand.strides[axis]) or 2**63))


def _should_stream(results: Sequence[Operand], total_bytes: int) -> bool:
    return total_bytes >= _STREAM_FROM and all(r.storage and r.storage.is_cold for r in results)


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
    lanes, unroll = lanes_for(k, recipe, sources + results), choose_unroll(k, recipe)
    for *row, part in k.tasks(*shape[:-1], pieces(shape[-1], piece), lanes=lanes, unroll=unroll):
        start = part * piece
        rows = [each.row(*row) for each in sources]
        targets = [each.row(*row).streaming(stream) for each in results]
        sweep(k, recipe, rows, targets, numbers, (start, at_most(start + piece, shape[-1])))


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
    lanes = _GPU_TILE_LANES if is_gpu else lanes_for(k, recipe, sources + results)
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
            sweep(k, recipe, rows[0], rows[1], numbers, (first[1], end[1]))


def _along_rows(
    bound: Bound, sources: list[Operand], results: list[Operand], shape: tuple[int, ...]
) -> Launch:
    size, arguments = math.prod(shape), (sources, results, bound.numbers, shape)
    if has_short_rows(shape):
        return in_short_rows(replace(bound, sources=sources, results=results), shape)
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
