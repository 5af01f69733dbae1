"""The kernels of a matrix product with the elementwise work that follows it, and how one is chosen.

The order of summation depends on the shapes alone. On a GPU, large products of floats go to cuBLAS.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorkit.core.alignment import align_up
from tensorkit.core.dtypes import ITEMSIZE, computing_dtype
from tensorkit.functional.basic import at_least, at_most, mul_add, quotient
from tensorkit.functional.expression import Expr, Scalar, convert, select
from tensorkit.functional.table import FORMULAS
from tensorkit.graph.elementwise import copy, elementwise, pieces, store_results
from tensorkit.graph.fusion import CHEAP
from tensorkit.graph.recipe import Bound, Evaluator, Instruction, Recipe, loader_at
from tensorkit.kernels.cells import cells
from tensorkit.kernels.cpu.targets import running_target
from tensorkit.kernels.kernel import Launch, kernel
from tensorkit.kernels.language import Builder, Tensor, Variable, as_index
from tensorkit.kernels.operand import Operand, merge_axes
from tensorkit.kernels.target import scheduled_device

__all__ = ["Panels", "new_factor", "packed", "plain_product", "product"]

# The most terms that are summed in registers before they join the total.
_DEPTH = 512
_MOST_TASK_ROWS = 256
# In bytes. No target has a wider vector.
_VECTOR = 64
# In bytes. Rows that lie a multiple of this apart compete for a few sets of each cache.
_ALIASING = 2048
# In multiplications. A smaller product is over before a second thread could join it.
_SHARED_FROM = 120_000
# In instructions.
_LIGHT = 8
_SHARES, _SHARED_TERMS, _ALL_TERMS = 4, 1024, 1 << 62
_GPU_LANES = 256
# In multiplications. Up to here a product on a GPU is bound by latency, and fusing it gains most.
LARGEST_FUSED_ON_GPU = 1 << 25


class Panels(Operand):
    """A right-hand matrix that is packed already, with the shape (panels, rows, span)."""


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
        totals = k.scratch(_MOST_TASK_ROWS, job.dtype).at(-part * piece)
        for first, last in job.depths(depth, job.a.shape[-1]):
            for column in k.lanes(part * piece, end):
                tile = job.new_tile(1, 1)
                for inner in k.range(first, last):
                    job.add_outer(tile, [job.a[row, inner]], [job.b[inner, column]])
                totals[column] = _joined(first, totals[column], tile[0][0].value)
        for column in k.lanes(part * piece, end):
            job.finish(totals[column], row, column)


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
    cost = sum(map(job.recipe.cost, range(len(job.recipe.instructions))))
    return cost + len(job.sources) + len(job.results) <= _LIGHT and all(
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
        totals = k.scratch((_MOST_TASK_ROWS + rows, span), job.dtype)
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
    panel = k.scratch((k.width + _DEPTH, span), job.dtype).at(k.width - depth[0])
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


def _flattened(a: Operand, b: Operand, others: list[Operand]) -> list[Operand]:
    """All with as few batch axes as they can have, and at least one."""
    batch = others[0].shape[:-2]
    rank = len(batch)
    a, b = (each.broadcast_to((*batch, *each.shape[-2:])) for each in (a, b))
    a, b, *others = merge_axes([a, b, *others], [range(rank), [rank], [rank + 1]])
    if a.ndim == 3 and b.strides[0] == 0:
        # A stack of matrices times one matrix is one taller product, if its rows are evenly spaced.
        tall = merge_axes([a, *others], [[0, 1], [2]])
        if tall[0].ndim == 2:
            (a, *others), b = (each[None] for each in tall), b[:1]
    return [a, b, *others]


def _plain(out: Operand) -> Bound:
    return Bound(Recipe((Instruction("product", "", out.dtype),), (0,)), [], [out])


def _summed(parts: Sequence[Operand], bound: Bound) -> Launch:
    """The work that follows a product, which is the sum of `parts`."""
    first, *others = bound.recipe.instructions
    head = [Instruction("source", len(bound.sources), first.dtype)]
    for position in range(1, len(parts)):
        head.append(Instruction("source", len(bound.sources) + position, first.dtype))
        head.append(
            Instruction("map", FORMULAS["add"], first.dtype, (len(head) - 2, len(head) - 1))
        )

    def moved(slots: Sequence[int]) -> tuple[int, ...]:
        return tuple(slot + len(head) - 1 for slot in slots)

    instructions = (*head, *(each._replace(inputs=moved(each.inputs)) for each in others))
    recipe = Recipe(instructions, *map(moved, bound.recipe[1:]))
    whole = replace(bound, recipe=recipe, sources=[*bound.sources, *parts])
    return elementwise(whole, parts[0].shape)


def _unfused(a: Operand, b: Operand, bound: Bound) -> Iterator[Launch]:
    """The product alone, into a temporary, and then the work that follows it."""
    plain = Operand.temporary(bound.results[0].shape, bound.recipe.instructions[0].dtype)
    yield from plain_product(a, b, plain)
    yield _summed([plain], bound)


def _is_better_apart(bound: Bound, lanes: int) -> bool:
    """Whether the work after a product would be one straight run through memory on its own, and
    gain by that: it writes several tensors, as an optimizer does, or is dear and wastes lanes."""
    cost = sum(map(bound.recipe.cost, range(len(bound.recipe.instructions))))
    if len(bound.results) == 1 and not (cost > CHEAP and bound.results[0].shape[-1] % lanes):
        return False
    return merge_axes([*bound.results, *bound.sources], [range(bound.results[0].ndim)])[0].ndim == 1


def _depth(extent: int) -> int:
    return -(-extent // -(-extent // _DEPTH)) if extent else 1


def _vectors(width: int, lanes: int) -> int:
    needed = -(-width // lanes)
    return 1 if needed == 1 else 3 if needed % 6 == 3 else 2


def _is_swapped(b: Operand) -> bool:
    """Whether it lies by columns, which are long enough to be transposed in squares."""
    return b.strides[-2] == 1 and b.strides[-1] != 1 and b.shape[-2] >= _VECTOR // 4


def packed(b: Operand, dtype: str) -> tuple[Launch, Panels]:
    """The matrix `b`, made ready for many products of `dtype` on the CPU, and what makes it so."""
    lanes, (extent, width) = running_target().lanes(dtype), b.shape
    span, is_swapped = lanes * _vectors(width, lanes), _is_swapped(b)
    panels = Panels.temporary((-(-width // span), extent, span), computing_dtype(dtype))
    source = b.swapped() if is_swapped else b
    return pack_panels(source, panels, span=span, is_swapped=is_swapped), panels


def _rows(vectors: int) -> int:
    return min(8, (running_target().registers - 4) // vectors)


def _with_panels(a: Operand, b: Panels, bound: Bound) -> Launch:
    vectors = b.shape[-1] // running_target().lanes(b.dtype)
    block, depth = (_MOST_TASK_ROWS, b.shape[0] * b.shape[-1]), _depth(a.shape[-1])
    operands = a, b, bound.sources, bound.results, bound.numbers
    form = {"recipe": bound.recipe, "tile": (_rows(vectors), vectors), "source": "panels"}
    return multiply_panels(block, depth, _ALL_TERMS, *operands, **form)


def _in_shares(a: Operand, b: Operand, bound: Bound) -> Iterator[Launch]:
    """For a small result with many terms, as a weight's gradient over all steps of a batch has.
    Threads share the terms, and so mostly read what they wrote themselves."""
    first = bound.recipe.instructions[0]
    extent = a.shape[-1]
    share, shape = -(-extent // _SHARES), bound.results[0].shape
    a = a.with_layout((_SHARES, shape[1], share), (share * a.strides[2], *a.strides[1:]))
    b = b.with_layout((_SHARES, share, shape[2]), (share * b.strides[1], *b.strides[1:]))
    parts = Operand.temporary((_SHARES, *shape[1:]), first.dtype)
    yield from _on_cpu(a, b, _plain(parts), extent)
    yield _summed([parts[i : i + 1] for i in range(_SHARES)], bound)


def _on_cpu(a: Operand, b: Operand, bound: Bound, terms: int = _ALL_TERMS) -> Iterator[Launch]:
    recipe, rest = bound.recipe, (bound.sources, bound.results, bound.numbers)
    *batch, height, width = bound.results[0].shape
    dtype = recipe.instructions[0].dtype
    extent, lanes = a.shape[-1], running_target().lanes(dtype)
    vectors, is_alone = _vectors(width, lanes), math.prod(batch) == 1
    span, rows, depth = lanes * vectors, _rows(vectors), _depth(extent)
    panels = -(-width // span)
    is_deep = is_alone and extent >= _SHARED_TERMS and 2 < height <= _MOST_TASK_ROWS
    if is_deep and panels < _SHARES and dtype == computing_dtype(dtype):
        yield from _in_shares(a, b, bound)
        return
    if _is_better_apart(bound, lanes):
        yield from _unfused(a, b, bound)
        return
    if height <= 2 and b.strides[-1] == 1:
        unroll = 1 if width <= lanes else 4 if width <= 4 * lanes else 8
        yield multiply_rows(_MOST_TASK_ROWS, depth, a, b, *rest, recipe=recipe, unroll=unroll)
        return
    if _thrashes(a) and width > 2 * span and terms == _ALL_TERMS:
        yield copy(a, even := new_factor(a.shape, a.dtype))
        a = even
    # Threads that share out the columns each pack only their own. But that is uneven for an odd
    # number of panels, and has them write to the same cache lines unless each row starts one.
    is_uneven = is_alone and (panels % 2 or width % lanes)
    halves = bool(is_uneven) and height * extent * panels * span > _SHARED_FROM
    down = max(-(-height // _MOST_TASK_ROWS), 1 + halves)
    source = "columns" if _is_swapped(b) else "rows"
    # Packing does not pay for one tile, which may then be taller. A transposed `a` is mostly a
    # layer's input, whose height here is its width, and so the same for every batch.
    tallest = min(12, (running_target().registers - 4) // vectors)
    if a.strides[-2] == b.strides[-1] == 1 and height <= tallest and width >= span:
        source, rows, down = "in place", min(align_up(height, 4), tallest), 1
    block = min(align_up(-(-height // down), 8), _MOST_TASK_ROWS), span * (1 + panels // 16)
    b = b.swapped() if source == "columns" else b
    yield multiply_panels(
        block, depth, terms, a, b, *rest, recipe=recipe, tile=(rows, vectors), source=source
    )


def _thrashes(a: Operand) -> bool:
    """Whether a walk along a row of `a` meets too few cache sets."""
    step = abs(a.strides[-1]) * ITEMSIZE[a.dtype]
    return step % _ALIASING == 0 and a.shape[-1] * step >= 1 << 20


def new_factor(shape: tuple[int, ...], dtype: str) -> Operand:
    """A temporary that a product will read, with rows that spread over the sets of a cache."""
    nbytes = math.prod(shape[-1:]) * ITEMSIZE[dtype]
    if scheduled_device() != "cpu" or nbytes % _ALIASING or math.prod(shape[:-1]) < 64:
        return Operand.temporary(shape, dtype)
    pitch = shape[-1] + _VECTOR // ITEMSIZE[dtype]
    return Operand.temporary((*shape[:-1], pitch), dtype)[..., : shape[-1]]


def _on_gpu(a: Operand, b: Operand, bound: Bound) -> Iterator[Launch]:
    from tensorkit.kernels.cuda.gemm import cublas_product, suits_cublas

    recipe, out = bound.recipe, bound.results[0]
    dtype = recipe.instructions[0].dtype
    if out.size * a.shape[-1] > LARGEST_FUSED_ON_GPU and suits_cublas(a, out.shape, dtype):
        is_plain = recipe.results == (0,)
        yield from cublas_product(a, b, out, copy) if is_plain else _unfused(a, b, bound)
        return
    yield multiply_slices(
        a, b, bound.sources, bound.results, bound.numbers, recipe=recipe, **_gpu_shape(out)
    )


def _gpu_shape(out: Operand) -> dict[str, Any]:
    if out.size >= 1 << 16:
        return {"tile": (8, 2), "columns": 32, "ahead": 2}
    return {"tile": (4, 1), "columns": 8, "ahead": 4}


def product(bound: Bound, a: Operand, b: Operand) -> Iterator[Launch]:
    """The launches of a group that starts with `a @ b`."""
    if isinstance(b, Panels):
        return iter([_with_panels(a, b, bound)])
    a, b, *others = _flattened(a, b, [*bound.results, *bound.sources])
    count = len(bound.results)
    bound = replace(bound, results=others[:count], sources=others[count:])
    return (_on_cpu if scheduled_device() == "cpu" else _on_gpu)(a, b, bound)


def plain_product(a: Operand, b: Operand, out: Operand) -> Iterator[Launch]:
    """The launches that set `out` to `a @ b`, which it does not overlap."""
    return product(_plain(out), a, b)
