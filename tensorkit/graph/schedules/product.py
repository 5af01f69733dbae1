"""Chooses the kernels of a matrix product and of the elementwise work that follows it.

The order of summation never depends on threads. On a GPU, large products of floats go to cuBLAS.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorkit.core.alignment import align_up
from tensorkit.core.dtypes import ITEMSIZE, computing_dtype
from tensorkit.functional.table import FORMULAS
from tensorkit.graph.fusion import CHEAP
from tensorkit.graph.schedules.elementwise import copy, elementwise
from tensorkit.graph.schedules.product_kernels import (
    DEPTH,
    MOST_TASK_ROWS,
    multiply_columns,
    multiply_panels,
    multiply_rows,
    multiply_slices,
    multiply_stacks,
    pack_panels,
)
from tensorkit.graph.schedules.recipe import Bound, Instruction, Recipe
from tensorkit.kernels.cpu.targets import running_target
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.operand import Operand, merge_axes
from tensorkit.kernels.target import scheduled_target

__all__ = ["Panels", "new_factor", "packed", "plain_product", "product"]

# In bytes. No target has a wider vector.
_VECTOR = 64
# In bytes. Rows that lie a multiple of this apart compete for a few sets of each cache.
_ALIASING = 2048
# In multiplications. A smaller product is over before a second thread could join it.
_SHARED_FROM = 120_000
# A product with so many terms, and a result no larger than this, is cut into shares of its terms.
_SHARED_TERMS, _LARGEST_SHARED, _SHARES = 1024, (256, 1024), 4
_ALL_TERMS = 1 << 62
# Rows: of the lowest tile, and a multiple of those of every tile.
_LOW_TILE, _ANY_TILE = 4, 24
# In bytes: what a task keeps of `a`, and a `b` that is too large to pack for each block of rows.
_CACHED_ROWS, _LARGE_FACTOR = 160 << 10, 1 << 19
# A stack of so many matrices, with no side above this, is not worth packing.
_STACK, _SMALL_SIDE = 16, 12
# In multiplications. Up to here a product on a GPU is bound by latency, and fusing it gains most.
LARGEST_FUSED_ON_GPU = 1 << 25


class Panels(Operand):
    """A right-hand matrix that is packed already, with the shape (panels, rows, span)."""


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
    cost = bound.recipe.total_cost()
    if len(bound.results) == 1 and not (cost > CHEAP and bound.results[0].shape[-1] % lanes):
        return False
    return merge_axes([*bound.results, *bound.sources], [range(bound.results[0].ndim)])[0].ndim == 1


def _depth(extent: int) -> int:
    return -(-extent // -(-extent // DEPTH)) if extent else 1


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


def _rows(vectors: int, height: int, *, is_packed: bool = False) -> int:
    """The rows of a tile. Packed panels mostly serve a loop's few rows, which come in eights.
    Other heights share a tile, so that a last, short batch compiles nothing."""
    most = min(8, (running_target().registers - 4) // vectors)
    is_low = height <= _LOW_TILE or (is_packed and most < 8 and height <= 32)
    return _LOW_TILE if is_low else most


def _with_panels(a: Operand, b: Panels, bound: Bound, rows: int = MOST_TASK_ROWS) -> Launch:
    vectors = b.shape[-1] // running_target().lanes(b.dtype)
    block, depth = (rows, b.shape[0] * b.shape[-1]), _depth(a.shape[-1])
    operands = a, b, bound.sources, bound.results, bound.numbers
    form = {
        "recipe": bound.recipe,
        "tile": (_rows(vectors, a.shape[-2], is_packed=True), vectors),
        "source": "panels",
    }
    return multiply_panels(block, depth, _ALL_TERMS, *operands, **form)


def _packed_first(a: Operand, b: Operand, bound: Bound) -> Iterator[Launch]:
    """For one large product. `b` is packed once, and a task takes so few rows of `a` through all
    of it that they stay in the second cache."""
    launch, panels = packed(b[0], bound.recipe.instructions[0].dtype)
    fitting = _CACHED_ROWS // (a.shape[-1] * ITEMSIZE[a.dtype]) // _ANY_TILE * _ANY_TILE
    sources, results = ([each[0] for each in role] for role in (bound.sources, bound.results))
    rows = min(max(fitting, _ANY_TILE), 4 * _ANY_TILE)
    yield launch
    yield _with_panels(a[0], panels, replace(bound, sources=sources, results=results), rows)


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
    span, rows, depth = lanes * vectors, _rows(vectors, height), _depth(extent)
    panels = -(-width // span)
    # The terms of a transposed `a` are mostly rows that different threads have just written.
    many = _SHARED_TERMS // 2 if a.strides[-2] == 1 else _SHARED_TERMS
    is_deep = is_alone and extent >= many and 2 < height <= _LARGEST_SHARED[0]
    if is_deep and 0 < width <= _LARGEST_SHARED[1] and dtype == computing_dtype(dtype):
        yield from _in_shares(a, b, bound)
        return
    if _is_better_apart(bound, lanes):
        yield from _unfused(a, b, bound)
        return
    if batch[-1] >= _STACK and max(height, extent, width) <= _SMALL_SIDE:
        yield multiply_stacks(4 * _STACK, a, b, *rest, recipe=recipe)
        return
    if height <= 2 and b.strides[-1] == 1:
        unroll = 1 if width <= lanes else 4 if width <= 4 * lanes else 8
        yield multiply_rows(MOST_TASK_ROWS, depth, a, b, *rest, recipe=recipe, unroll=unroll)
        return
    if height <= 2 and a.strides[-1] == b.strides[-2] == 1 and extent >= 2 * lanes:
        yield multiply_columns(MOST_TASK_ROWS // 4, a, b.swapped(), *rest, recipe=recipe)
        return
    if _thrashes(a) and width > 2 * span and terms == _ALL_TERMS:
        yield copy(a, even := new_factor(a.shape, a.dtype))
        a = even
    if is_alone and height > 2 * MOST_TASK_ROWS and b.size * ITEMSIZE[dtype] >= _LARGE_FACTOR:
        yield from _packed_first(a, b, bound)
        return
    # Threads that share out the columns each pack only their own. But that is uneven for an odd
    # number of panels, and has them write to the same cache lines unless each row starts one.
    is_uneven = is_alone and (panels % 2 or width % lanes)
    halves = bool(is_uneven) and height * extent * panels * span > _SHARED_FROM
    down = max(-(-height // MOST_TASK_ROWS), 1 + halves)
    source = "columns" if _is_swapped(b) else "rows"
    # Packing does not pay for one tile, which may then be taller. A transposed `a` is mostly a
    # layer's input, whose height here is its width, and so the same for every batch.
    tallest = min(12, (running_target().registers - 4) // vectors)
    if a.strides[-2] == b.strides[-1] == 1 and height <= tallest and width >= span:
        source, rows, down = "in place", min(align_up(height, 4), tallest), 1
    block = min(align_up(-(-height // down), 8), MOST_TASK_ROWS), span * (1 + panels // 16)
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
    if not scheduled_target().is_native or nbytes % _ALIASING or math.prod(shape[:-1]) < 64:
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


def _in_c(a: Operand, b: Operand, bound: Bound) -> Iterator[Launch]:
    """Little code and little stack, with sums side by side for the C compiler to vectorise."""
    operands = a, b, bound.sources, bound.results, bound.numbers
    unroll = min(8, 1 << (max(b.shape[-1] - 1, 0) // 8).bit_length())
    depth = _depth(a.shape[-1])
    yield multiply_rows(MOST_TASK_ROWS, depth, *operands, recipe=bound.recipe, unroll=unroll)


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
    target = scheduled_target()
    return (_on_cpu if target.is_native else _on_gpu if target.is_gpu else _in_c)(a, b, bound)


def plain_product(a: Operand, b: Operand, out: Operand) -> Iterator[Launch]:
    """The launches that set `out` to `a @ b`, which it does not overlap."""
    return product(_plain(out), a, b)
