"""The kernels of a matrix product with the elementwise work that follows it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorkit.core.dtypes import computing_dtype
from tensorkit.functional.basic import at_least, at_most, mul_add, quotient
from tensorkit.functional.expression import Expr, Scalar, convert, select
from tensorkit.graph.schedules.mapping import store_results
from tensorkit.graph.schedules.recipe import Evaluator, Recipe, loader_at
from tensorkit.kernels.cells import cells
from tensorkit.kernels.kernel import kernel
from tensorkit.kernels.language import Builder, Tensor, Variable, as_index, pieces

__all__ = [
    "DEPTH",
    "MOST_TASK_ROWS",
    "multiply_columns",
    "multiply_panels",
    "multiply_rows",
    "multiply_slices",
    "multiply_stacks",
    "pack_panels",
]

# The most terms that are summed in registers before they join the total.
DEPTH = 512
MOST_TASK_ROWS = 256
# In instructions and accesses, for each result.
_LIGHT = 8
_GPU_LANES = 256
# Columns whose sums do not wait for each other.
_ABREAST = 4


@dataclass
class _Job:
    """One product of a batch. The first instruction of `recipe` stands for its entries."""

    k: Builder
    recipe: Recipe
    a: Tensor
    b: Tensor
    sources: list[Tensor]
    results: list[Tensor]
    numbers: list[Expr]

    @property
    def dtype(self) -> str:
        return computing_dtype(self.recipe.instructions[0].dtype)

    def of_batch(self, batch: Sequence[Expr]) -> _Job:
        a, b, *rest = (each.row(*batch) for each in (self.a, self.b, *self.sources, *self.results))
        count = len(self.sources)
        return replace(self, a=a, b=b, sources=rest[:count], results=rest[count:])

    def depths(self, step: Expr, extent: Expr) -> Iterator[tuple[Expr, Expr]]:
        """A loop over parts of the inner axis, of which there is at least one."""
        for first in self.k.range(0, at_least(extent, 1), step):
            yield first, at_most(first + step, extent)

    def new_tile(self, rows: int, columns: int) -> list[list[Variable]]:
        variable = self.k.variable
        return [
            [variable(0, self.dtype, per_lane=True) for _ in range(columns)] for _ in range(rows)
        ]

    def add_outer(
        self, tile: list[list[Variable]], left: Iterable[Expr], right: list[Expr]
    ) -> None:
        for sums, x in zip(tile, left, strict=True):
            for total, y in zip(sums, right, strict=True):
                factors = convert(x, self.dtype), convert(y, self.dtype)
                total.value = mul_add(*factors, total.value)

    def sums(
        self, lines: list[Tensor], panel: Tensor, depth: tuple[Expr, Expr]
    ) -> list[list[Variable]]:
        """The tile of these rows of `a` times a packed panel of `b`."""
        k = self.k
        starts = range(0, panel.shape[1].data, k.width)
        tile = self.new_tile(len(lines), len(starts))
        for inner in k.range(*depth):
            right = [panel[inner, start + k.lane] for start in starts]
            self.add_outer(tile, (line[inner] for line in lines), right)
        return tile

    def finish(self, entry: Expr, *index: Expr) -> None:
        known = {0: convert(entry, self.recipe.instructions[0].dtype)}
        evaluate = Evaluator(self.recipe, self.numbers, loader_at(self.sources, index), known=known)
        store_results(self.k, self.recipe, evaluate, self.results, index)


@kernel
def multiply_rows(
    k: Builder, piece: Expr, depth: Expr, *operands: Any, recipe: Recipe, unroll: int
) -> None:
    """For a row or two, which read `b` too seldom to repay packing it."""
    whole = _Job(k, recipe, *operands)
    *batches, height, width = whole.results[0].shape
    tasks = k.tasks(
        *batches, height, pieces(width, piece), lanes=k.target.lanes(whole.dtype), unroll=unroll
    )
    for *batch, row, part in tasks:
        job = whole.of_batch(batch)
        end = at_most((part + 1) * piece, width)
        totals = k.scratch(MOST_TASK_ROWS, job.dtype).at(-part * piece)
        for first, last in job.depths(depth, job.a.shape[-1]):
            for column in k.lanes(part * piece, end):
                tile = job.new_tile(1, 1)
                for inner in k.range(first, last):
                    job.add_outer(tile, [job.a[row, inner]], [job.b[inner, column]])
                totals[column] = _joined(first, totals[column], tile[0][0].value)
        for column in k.lanes(part * piece, end):
            job.finish(totals[column], row, column)


@kernel
def multiply_columns(k: Builder, piece: Expr, *operands: Any, recipe: Recipe) -> None:
    """As `multiply_rows`, for a `b` that lies by columns and comes swapped. The lanes share the
    terms of a few columns."""
    whole = _Job(k, recipe, *operands)
    *batches, height, width = whole.results[0].shape
    tasks = k.tasks(*batches, height, pieces(width, piece), lanes=k.target.lanes(whole.dtype))
    for *batch, row, part in tasks:
        job = whole.of_batch(batch)
        end = at_most((part + 1) * piece, width)
        totals = k.scratch(MOST_TASK_ROWS + _ABREAST, job.dtype).at(-part * piece)
        for first, last in job.depths(as_index(DEPTH * k.width), job.a.shape[-1]):
            for left in k.range(part * piece, end, _ABREAST):
                columns = [job.b.row(at_most(left + i, end - 1)) for i in range(_ABREAST)]
                tile = job.new_tile(1, _ABREAST)
                for inner in k.lanes(first, last):
                    job.add_outer(tile, [job.a[row, inner]], [each[inner] for each in columns])
                for i, total in enumerate(tile[0]):
                    sums = k.reduce_lanes(Expr.__add__, total.value)
                    totals[left + i] = _joined(first, totals[left + i], sums)
        for column in k.lanes(part * piece, end):
            job.finish(totals[column], row, column)


@kernel
def multiply_stacks(k: Builder, piece: Expr, *operands: Any, recipe: Recipe) -> None:
    """For many small products, of which a task takes a `piece` under one mask, with no packing."""
    whole = _Job(k, recipe, *operands)
    *batches, count, height, width = whole.results[0].shape
    rows = _ABREAST if _is_light(whole) else 1
    for *batch, part in k.tasks(*batches, pieces(count, piece), lanes=k.target.lanes(whole.dtype)):
        for column in k.lanes(width):
            for number in k.range(part * piece, at_most((part + 1) * piece, count)):
                job = whole.of_batch((*batch, number))
                for top in k.range(0, height, rows):
                    lines = [job.a.row(at_most(top + i, height - 1)) for i in range(rows)]
                    tile = job.new_tile(rows, 1)
                    for inner in k.range(job.a.shape[-1]):
                        job.add_outer(tile, (x[inner] for x in lines), [job.b[inner, column]])
                    for i, (total,) in enumerate(tile):
                        with k.when(i == 0 or top + i < height):
                            job.finish(total.value, top + i, column)


def _joined(first: Expr, earlier: Expr, sums: Expr) -> Expr:
    return select(first > 0, earlier + sums, sums)


def _pack(k: Builder, b: Tensor, panel: Tensor, depth: tuple[Expr, Expr], count: Expr) -> None:
    """The first `count` columns of `b`. The rest are zeros, as stray subnormals would be slow."""
    starts = range(0, panel.shape[1].data, k.width)
    with k.when(count == panel.shape[1]):
        for inner in k.range(*depth):
            for start in starts:
                panel[inner, start + k.lane] = b[inner, start + k.lane]
    with k.when(count < panel.shape[1]):
        for inner in k.range(*depth):
            for start in starts:
                panel[inner, start + k.lane] = 0
        for column in k.lanes(count):
            for inner in k.range(*depth):
                panel[inner, column] = b[inner, column]


def _pack_transposed(
    k: Builder, b: Tensor, panel: Tensor, depth: tuple[Expr, Expr], count: Expr
) -> None:
    """As `_pack`, by squares. The last one overlaps, and the last column is repeated."""
    for start in k.range(0, panel.shape[1], k.width):
        columns = [at_most(start + i, count - 1) for i in range(k.width)]
        for step in k.range(*depth, k.width):
            inner = at_most(step, depth[1] - k.width)
            square = k.transpose_lanes([b[inner + k.lane, column] for column in columns])
            for i, values in enumerate(square):
                panel[inner + i, start + k.lane] = values


def _is_light(job: _Job) -> bool:
    """Whether the work after a product is so little that each sum can have its own copy of it."""
    steps = (each.strides[-1] for each in (*job.sources, *job.results))
    return job.recipe.total_cost() + len(job.sources) + len(job.results) <= _LIGHT and all(
        x.op == "constant" for x in steps
    )


def _panel(b: Tensor, number: Expr, span: int) -> Tensor:
    panel, sizes = b.row(number), (as_index(span), as_index(1))
    return replace(panel, shape=(panel.shape[0], sizes[0]), strides=sizes)


@kernel
def pack_panels(k: Builder, b: Tensor, panels: Tensor, *, span: int, is_swapped: bool) -> None:
    b, pack = (b.T, _pack_transposed) if is_swapped else (b, _pack)
    for (number,) in k.tasks(panels.shape[0], lanes=k.target.lanes(panels.dtype)):
        count, depth = at_most(b.shape[1] - number * span, span), (as_index(0), b.shape[0])
        pack(k, b.at(0, number * span), _panel(panels, number, span), depth, count)


@kernel
def multiply_panels(
    k: Builder,
    block: tuple[Expr, Expr],
    depth: Expr,
    terms: Expr,
    *operands: Any,
    recipe: Recipe,
    tile: tuple[int, int],
    source: str,
) -> None:
    """A task takes a `block` of the result, one panel of `b` at a time, with a `tile` of rows and
    vectors in registers. The products of a batch have no more than `terms` between them.

    By its `source`, a panel is packed from "rows", or from "columns", with which `b` comes swapped;
    or it is read "in place", or is one of "panels".
    """
    whole = _Job(k, recipe, *operands)
    *batches, height, width = whole.results[0].shape
    lanes, (rows, vectors) = k.target.lanes(whole.dtype), tile
    span, is_light = lanes * vectors, _is_light(whole)
    tasks = k.tasks(*batches, pieces(height, block[0]), pieces(width, block[1]), lanes=lanes)
    for *batch, down, across in tasks:
        job, extent = whole.of_batch(batch), whole.a.shape[-1]
        extent = at_most(extent, terms - batch[0] * extent) if batch else extent
        top, bottom = down * block[0], at_most((down + 1) * block[0], height)
        totals = k.scratch((MOST_TASK_ROWS + rows, span), job.dtype)
        for left in k.range(across * block[1], at_most((across + 1) * block[1], width), span):
            count = at_most(width - left, span)
            for first, last in job.depths(depth, extent):
                panel, shift = _panel_from(k, source, job, (first, last), left, span)
                for row in k.range(top, bottom, rows):
                    # Rows past the end repeat the last one, and are not stored.
                    lines = [job.a.row(at_most(row + i, bottom - 1)) for i in range(rows)]
                    sums = job.sums(lines, panel, (first, last))
                    is_done = (extent <= depth) & (count == span) & (row + rows <= bottom)
                    with k.when(is_done & is_light):
                        for i, line in enumerate(sums if is_light else ()):
                            for v, total in enumerate(line):
                                job.finish(total.value, row + i, left + v * lanes + k.lane)
                    with k.when(~(is_done & is_light)):
                        held = totals.at(select(extent > depth, row - top, 0))
                        _hold(k, held, sums, first)
                        with k.when(last == extent):
                            for column in k.lanes(count):
                                for r in k.range(at_most(bottom - row, rows)):
                                    job.finish(held[r, shift + column], row + r, left + column)


def _panel_from(
    k: Builder, source: str, job: _Job, depth: tuple[Expr, Expr], left: Expr, span: int
) -> tuple[Tensor, Scalar]:
    """The panel for the columns from `left` on, and how many columns it has before those."""
    b, width = job.b, job.results[0].shape[-1]
    if source == "panels":
        return _panel(b, quotient(left, span), span), 0
    if source == "in place":
        start = at_most(left, width - span)
        return replace(b.at(0, start), shape=(b.shape[0], as_index(span))), left - start
    # A transposed square at the end of a short part starts before that part.
    panel = k.scratch((k.width + DEPTH, span), job.dtype).at(k.width - depth[0])
    b, pack = (b.T, _pack_transposed) if source == "columns" else (b, _pack)
    pack(k, b.at(0, left), panel, depth, at_most(width - left, span))
    return panel, 0


def _hold(k: Builder, held: Tensor, sums: list[list[Variable]], first: Expr) -> None:
    places = [
        ((i, v * k.width + k.lane), total)
        for i, line in enumerate(sums)
        for v, total in enumerate(line)
    ]
    with k.when(first > 0):
        for index, total in places:
            total.value = held[index] + total.value
    for index, total in places:
        held[index] = total.value


@kernel
def multiply_slices(
    k: Builder, *operands: Any, recipe: Recipe, tile: tuple[int, int], columns: int, ahead: int
) -> None:
    """For a GPU. The lanes lie `columns` abreast, and each such slice takes its share of the inner
    axis, `ahead` terms at a time, with `tile` sums in each lane. Then the slices are added up."""
    whole = _Job(k, recipe, *operands)
    *batches, height, width = whole.results[0].shape
    (rows, vectors), slices = tile, _GPU_LANES // columns
    span = columns * vectors
    tasks = k.tasks(*batches, pieces(height, rows), pieces(width, span), lanes=_GPU_LANES)
    for *batch, down, across in tasks:
        job = whole.of_batch(batch)
        top, left, extent = down * rows, across * span, job.a.shape[-1]
        own, offsets = k.lane // columns, [v * columns + k.lane % columns for v in range(vectors)]
        lines = [job.a.row(at_most(top + i, height - 1)) for i in range(rows)]
        others = [job.b.T.row(at_most(left + offset, width - 1)) for offset in offsets]
        sums = job.new_tile(rows, vectors)
        for first in k.range(0, extent, ahead * slices):
            terms = []
            for inner in (first + step * slices + own for step in range(ahead)):
                at = at_most(inner, extent - 1)
                terms.append(
                    [[select(inner < extent, x[at], 0) for x in side] for side in (lines, others)]
                )
            for factors in terms:
                job.add_outer(sums, *factors)
        shares = k.scratch((rows, vectors, _GPU_LANES), job.dtype)
        for i, line in enumerate(sums):
            for v, total in enumerate(line):
                shares[i, v, k.lane] = total.value
        k.barrier()
        for row, j in cells(k, at_most(height - top, rows), at_most(width - left, span)):
            parts = [shares[row, j // columns, s * columns + j % columns] for s in range(slices)]
            while len(parts) > 1:
                parts = [x + y for x, y in zip(parts[::2], parts[1::2], strict=True)]
            job.finish(parts[0], top + row, left + j)
