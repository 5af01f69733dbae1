"""The kernels of a fused group that reduces: along rows, along columns, and a row to a lane."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkit.functional.basic import at_least, at_most
from tensorkit.functional.expression import Expr, convert
from tensorkit.graph.fusion import CHEAP, LONGEST_CACHED_ROW
from tensorkit.graph.node import Reducer
from tensorkit.graph.schedules.mapping import choose_unroll, row_loader, store_results
from tensorkit.graph.schedules.recipe import Evaluator, Recipe, loader_at
from tensorkit.kernels.kernel import kernel
from tensorkit.kernels.language import Builder, Tensor, Variable, as_index, pieces
from tensorkit.kernels.target import WARP

__all__ = [
    "BLOCK",
    "COLUMN_BLOCK",
    "LONGEST_LANE_ROW",
    "accumulator",
    "reduce_columns",
    "reduce_rows",
    "reduce_short_rows",
]

# The rows of a CPU's task that takes one to a lane, and the lanes of a GPU's largest task.
BLOCK = 256
COLUMN_BLOCK = 1024
LONGEST_LANE_ROW = 48


def accumulator(recipe: Recipe, slot: int) -> tuple[Reducer, str]:
    """The reducer of a "reduce" instruction, and the dtype in which it accumulates."""
    _, reducer, _, (source,) = recipe.instructions[slot]
    return reducer, reducer.accumulator(recipe.instructions[source].dtype)


@dataclass
class _Sweep:
    """A reduction in a kernel: operands of `kept` axes and `reduced` ones, cut by `steps`."""

    k: Builder
    recipe: Recipe
    sources: list[Tensor]
    results: list[Tensor]
    numbers: list[Expr]
    kept_sources: list[Tensor]
    kept_results: list[Tensor]
    partials: list[Tensor]
    kept: tuple[Expr, ...]
    reduced: tuple[Expr, ...]
    steps: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self.passes = self.recipe.passes()
        self.counts = [
            at_least(pieces(*pair), 1) for pair in zip(self.reduced, self.steps, strict=True)
        ]
        self.piece_count = math.prod(self.counts, start=as_index(1))

    def last_pass(self) -> int:
        depths = self.recipe.depths()
        return max([len(self.passes) - 1, *(depths[slot] for slot in self.recipe.results)])

    def spans(self, piece: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
        return [
            (index * step, at_most(index * step + step, extent))
            for index, step, extent in zip(piece, self.steps, self.reduced, strict=True)
        ]

    def nest(self, spans: Sequence[tuple[Expr, Expr]]) -> Iterator[tuple[Expr, ...]]:
        if not spans:
            yield ()
            return
        for index in self.k.range(*spans[0]):
            for inner in self.nest(spans[1:]):
                yield index, *inner

    def neutral(self, slot: int) -> Expr:
        reducer, dtype = accumulator(self.recipe, slot)
        return convert(reducer.neutral(dtype), dtype)

    def absorb(self, totals: dict[int, Variable], values: Sequence[Expr]) -> None:
        for (slot, total), value in zip(totals.items(), values, strict=True):
            reducer, dtype = accumulator(self.recipe, slot)
            total.value = reducer.combine(total.value, convert(value, dtype))

    def absorb_inputs(self, totals: dict[int, Variable], evaluate: Evaluator) -> None:
        self.absorb(totals, evaluate([self.recipe.instructions[slot].inputs[0] for slot in totals]))

    def finished(self, totals: dict[int, Expr], row: Sequence[Expr]) -> Evaluator:
        """An evaluator of what is computed once a row, given the accumulators of its reductions."""
        known = {s: convert(v, self.recipe.instructions[s].dtype) for s, v in totals.items()}
        return Evaluator(self.recipe, self.numbers, None, loader_at(self.kept_sources, row), known)

    def store_kept(self, totals: dict[int, Expr], row: Sequence[Expr]) -> None:
        values = self.finished(totals, row)(self.recipe.kept_results)
        for result, value in zip(self.kept_results, values, strict=True):
            result[tuple(row)] = value

    def deliver(self, totals: dict[int, Expr], piece: Sequence[Expr], row: Sequence[Expr]) -> None:
        """Stores a row's results if this piece is all of it, or else leaves partial ones."""
        with self.k.when(self.piece_count == 1):
            self.store_kept(totals, row)
        number = as_index(0)
        for index, count in zip(piece, self.counts, strict=True):
            number = number * count + index
        with self.k.when(self.piece_count > 1):
            for partial, total in zip(self.partials, totals.values(), strict=False):
                partial[number, *row] = total

    def folded(self, totals: dict[int, Variable]) -> dict[int, Expr]:
        return {
            slot: self.k.reduce_lanes(accumulator(self.recipe, slot)[0].combine, total.value)
            for slot, total in totals.items()
        }

    def fold_partials(self, gpu_lanes: int) -> None:
        """A GPU has many pieces, and gives its lanes those of one row. A CPU gives them rows."""
        if not self.partials:
            return
        if gpu_lanes:
            k, rows = self.k, self.kept[-1] * (self.piece_count > 1)
            for row in k.tasks(*self.kept[:-1], rows, lanes=gpu_lanes):
                totals = {s: k.variable(self.neutral(s), per_lane=True) for s in self.passes[0]}
                for number in k.lanes(self.piece_count):
                    self.absorb(totals, [each[number, *row] for each in self.partials])
                self.store_kept(self.folded(totals), row)
            return
        k, blocks = self.k, pieces(self.kept[-1], COLUMN_BLOCK) * (self.piece_count > 1)
        for *outer, block in k.tasks(*self.kept[:-1], blocks, lanes=k.target.lanes("float64")):
            start = block * COLUMN_BLOCK
            for column in k.lanes(start, at_most(start + COLUMN_BLOCK, self.kept[-1])):
                totals = {slot: k.variable(self.neutral(slot)) for slot in self.passes[0]}
                for number in k.range(self.piece_count):
                    self.absorb(totals, [each[number, *outer, column] for each in self.partials])
                self.store_kept({s: total.value for s, total in totals.items()}, (*outer, column))

    def lanes(self) -> int:
        moving = [each for each in self.sources + self.results if each.memory is not None]
        return self.k.target.lanes(*(t.dtype for t in moving if not t.strides[-1].is_constant(0)))


def _worth_saving(s: _Sweep, gathers: bool = False) -> dict[int, str]:
    """The costliest value of an early pass, as softmax's exponential, with its dtype."""
    if not s.k.target.is_native:
        return {}
    instructions, last_pass = s.recipe.instructions, s.last_pass()
    early = [slot for slot, depth in enumerate(s.recipe.depths()) if depth < last_pass]
    slots = [x for x in sorted(early, key=s.recipe.cost)[-1:] if s.recipe.cost(x) > CHEAP]
    if gathers:
        sources = (x for x in early if instructions[x].kind == "source")
        slots += [
            x for x in sources if s.sources[instructions[x].detail].strides[-1].op != "constant"
        ][:2]
    return {slot: instructions[slot].dtype for slot in slots}


@kernel
def reduce_rows(k: Builder, *arguments: Any, recipe: Recipe, is_long: bool, gpu_lanes: int) -> None:
    """Lanes run along the last reduced axis. Operands have the kept axes, then the reduced ones."""
    s = _Sweep(k, recipe, *arguments)
    last_pass = s.last_pass()
    # Four vectors of float32 have eight of sums, which crowd a light recipe out of 16 registers.
    is_widened = any(accumulator(recipe, x)[1] != recipe.instructions[x].dtype for x in s.passes[0])
    is_crowded = k.target.registers < 32 and is_widened and 2 < recipe.total_cost() <= CHEAP
    unroll = min(choose_unroll(k, recipe), 4 if is_long and not is_crowded else 2)
    for task in k.tasks(*s.kept, *s.counts, lanes=gpu_lanes or s.lanes(), unroll=unroll):
        row, piece = task[: len(s.kept)], task[len(s.kept) :]
        *outer_spans, span = s.spans(piece)
        folded: dict[int, Expr] = {}
        unsaved = {
            slot: k.scratch(LONGEST_CACHED_ROW, dtype)
            for slot, dtype in _worth_saving(s).items()
            if len(s.reduced) == 1
        }
        saved: dict[int, Tensor] = {}
        for number in range(last_pass + 1):
            slots = s.passes[number] if number < len(s.passes) else []
            totals = {slot: k.variable(s.neutral(slot), per_lane=True) for slot in slots}
            once = s.finished(folded, row)
            for outer in s.nest(outer_spans):
                loader = row_loader([each.row(*row, *outer) for each in s.sources])
                for i in k.lanes(*span):
                    known = once.values | {slot: values[i] for slot, values in saved.items()}
                    evaluate = Evaluator(recipe, s.numbers, loader(i), once.load_kept, known)
                    s.absorb_inputs(totals, evaluate)
                    for slot in unsaved.keys() & evaluate.values.keys():
                        saved[slot] = unsaved.pop(slot)
                        saved[slot][i] = evaluate.values[slot]
                    if number == last_pass:
                        store_results(k, recipe, evaluate, s.results, (*row, *outer, i))
            folded |= s.folded(totals)
        s.deliver(folded, piece, row)
    s.fold_partials(gpu_lanes and (BLOCK if is_long else WARP))


@kernel
def reduce_columns(
    k: Builder, block: Expr, depth: Expr, *arguments: Any, recipe: Recipe, widest: int
) -> None:
    """Lanes run along the last kept axis, which operands have last, after the reduced ones.

    A task adds `depth` rows at a time into a `block` of totals, and so reads whole cache lines.
    """
    s = _Sweep(k, recipe, *arguments)
    (slots,), columns = s.passes, s.kept[-1]
    unroll = min(choose_unroll(k, recipe), 2)
    extents = *s.kept[:-1], *s.counts, pieces(columns, block)
    for *task, part in k.tasks(*extents, lanes=s.lanes(), unroll=unroll):
        outer, piece = task[: len(s.kept) - 1], task[len(s.kept) - 1 :]
        *outer_spans, (top, bottom) = s.spans(piece)
        span = part * block, at_most(part * block + block, columns)
        tiles = {
            slot: k.scratch(widest, accumulator(recipe, slot)[1]).at(-span[0]) for slot in slots
        }
        for column in k.lanes(*span):
            for slot, tile in tiles.items():
                tile[column] = s.neutral(slot)
        for rows in s.nest(outer_spans):
            for first in k.range(top, bottom, depth):
                for column in k.lanes(*span):
                    totals = {slot: k.variable(tile[column]) for slot, tile in tiles.items()}
                    for row in k.range(first, at_most(first + depth, bottom)):
                        index = *outer, *rows, row, column
                        evaluate = Evaluator(recipe, s.numbers, loader_at(s.sources, index))
                        s.absorb_inputs(totals, evaluate)
                        store_results(k, recipe, evaluate, s.results, index)
                    for slot, tile in tiles.items():
                        tile[column] = totals[slot].value
        for column in k.lanes(*span):
            s.deliver({slot: tile[column] for slot, tile in tiles.items()}, piece, (*outer, column))
    s.fold_partials(WARP * k.target.is_gpu)


@kernel
def reduce_short_rows(k: Builder, *arguments: Any, recipe: Recipe) -> None:
    """Each lane takes a whole row, so none has to wait for another. Axes are as for columns."""
    s = _Sweep(k, recipe, *arguments)
    last_pass, count = s.last_pass(), s.kept[-1]
    for *outer, part in k.tasks(
        *s.kept[:-1],
        pieces(count, BLOCK),
        lanes=k.target.lanes(recipe.instructions[s.passes[0][0]].dtype),
    ):
        first = part * BLOCK
        unsaved = {
            slot: k.scratch((LONGEST_LANE_ROW, k.width), dtype)
            for slot, dtype in _worth_saving(s, gathers=True).items()
        }
        saved: dict[int, Tensor] = {}
        for row in k.lanes(first, at_most(first + BLOCK, count)):
            folded: dict[int, Expr] = {}
            for number in range(last_pass + 1):
                slots = s.passes[number] if number < len(s.passes) else []
                totals = {slot: k.variable(s.neutral(slot)) for slot in slots}
                once = s.finished(folded, (*outer, row))
                for i in k.range(s.reduced[0]):
                    known = once.values | {slot: tile[i, k.lane] for slot, tile in saved.items()}
                    loader = loader_at(s.sources, index := (*outer, i, row))
                    evaluate = Evaluator(recipe, s.numbers, loader, once.load_kept, known)
                    s.absorb_inputs(totals, evaluate)
                    for slot in sorted(unsaved.keys() & evaluate.values.keys()):
                        saved[slot] = unsaved.pop(slot)
                        saved[slot][i, k.lane] = evaluate.values[slot]
                    if number == last_pass:
                        store_results(k, recipe, evaluate, s.results, index)
                folded |= {slot: total.value for slot, total in totals.items()}
            s.store_kept(folded, (*outer, row))
