"""`Recipe`: what a fused group computes, free of sizes, so that one kernel serves them all."""

from __future__ import annotations

import struct
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorkit.core.dtypes import computing_dtype
from tensorkit.functional.expression import Expr, convert, walk
from tensorkit.graph.fusion import Group
from tensorkit.graph.node import IDENTITY, Check, Constant, Map, Node, Reduce
from tensorkit.kernels.language import Tensor
from tensorkit.kernels.operand import Operand

__all__ = ["Bound", "Evaluator", "Loader", "Recipe", "bind", "loader_at"]


class Instruction(NamedTuple):
    """`detail` is, by `kind`: a position for "source", "kept" and "number"; the text of a
    "literal"; the formula of a "map"; the reducer of a "reduce"; nothing for a "product", which
    can only be the first. `inputs` are earlier ones."""

    kind: str
    detail: Any
    dtype: str
    inputs: tuple[int, ...] = ()


class Recipe(NamedTuple):
    """Instructions, and those whose values are stored at each element, once a row, or checked."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    kept_results: tuple[int, ...] = ()
    checks: tuple[int, ...] = ()

    def passes(self) -> list[list[int]]:
        """The reductions of each pass over a row. One that needs another comes a pass later."""
        passes: list[list[int]] = []
        for slot, depth in enumerate(self.depths()):
            if self.instructions[slot].kind == "reduce":
                passes += [[] for _ in range(depth - len(passes))]
                passes[depth - 1].append(slot)
        return passes

    def depths(self) -> list[int]:
        """For each instruction, how many passes must have ended before it is known."""
        depths: list[int] = []
        for kind, _, _, inputs in self.instructions:
            depths.append(max((depths[each] for each in inputs), default=0) + (kind == "reduce"))
        return depths

    def cost(self, slot: int) -> int:
        """About how many machine instructions this one takes, without its inputs."""
        kind, formula, _, inputs = self.instructions[slot]
        dtypes = tuple(self.instructions[each].dtype for each in (*inputs, slot))
        return int(formula.cost(dtypes)) if kind == "map" else 0

    def total_cost(self) -> int:
        return sum(map(self.cost, range(len(self.instructions))))

    def outline(self) -> list[Expr]:
        """The value of each instruction, with a leaf for all that comes from elsewhere."""
        leaves = {
            slot: Expr(kind, computing_dtype(dtype), data=slot)
            for slot, (kind, _, dtype, _) in enumerate(self.instructions)
            if kind not in ("map", "literal")
        }
        return Evaluator(self, (), known=leaves)(range(len(self.instructions)))

    def fingerprint(self) -> str:
        """Text that two recipes share only if they compute the same, whatever the names."""
        numbers: dict[Expr, int] = {}
        steps = []
        for expr in walk(values := self.outline()):
            data = struct.pack("d", expr.data) if isinstance(expr.data, float) else expr.data
            steps.append((expr.op, expr.dtype, data, *map(numbers.get, expr.args)))
            numbers[expr] = len(numbers)
        slots = [
            (kind, kind != "map" and getattr(detail, "name", detail), *rest, numbers[value])
            for (kind, detail, *rest), value in zip(self.instructions, values, strict=True)
        ]
        return repr((steps, slots, self[1:]))

    def __str__(self) -> str:
        def text(slot: int) -> str:
            kind, detail, dtype, inputs = self.instructions[slot]
            if not inputs:
                return str(detail) if kind == "literal" else f"{kind}{detail}"
            name = dtype if detail.name == "copy" else detail.name
            return f"{name}({', '.join(names[each] for each in inputs)})"

        uses = [each for instruction in self.instructions for each in instruction.inputs]
        targets = {slot: f"result{i}" for i, slot in enumerate(self.results + self.kept_results)}
        targets.update(dict.fromkeys(self.checks, "refuse"))
        names, lines = [], []
        for slot, instruction in enumerate(self.instructions):
            names.append(text(slot))
            if slot in targets or (instruction.inputs and uses.count(slot) > 1):
                lines.append(f"{targets.get(slot, f't{slot}')} = {names[slot]}")
                names[slot] = targets.get(slot, f"t{slot}")
        return "; ".join(lines)


@dataclass
class Bound:
    """A recipe with its operands, all broadcast to the group's domain."""

    recipe: Recipe
    sources: list[Operand]
    results: list[Operand]
    numbers: list[float] = field(default_factory=list)
    kept_sources: list[Operand] = field(default_factory=list)
    kept_results: list[Operand] = field(default_factory=list)


# A node, and the shape that it is broadcast to if it is computed once a row.
type _Use = tuple[Node, tuple[int, ...] | None]


def bind(group: Group, operand_of: Callable[[Node], Operand], written: Container[Node]) -> Bound:
    """The recipe of `group`, which stores those of its members that are `written`."""
    members = set(group.members)

    def use(node: Node, frame: tuple[int, ...] | None) -> _Use:
        if node in members:
            return node, node.shape if node in group.kept else None
        return node, None if isinstance(node, Constant) else frame

    def inputs(node: Node, frame: tuple[int, ...] | None) -> list[_Use]:
        if node in group.leaves or node is group.product:
            return []
        return [use(each, None if isinstance(node, Reduce) else frame) for each in node.inputs]

    def by_row(operand: Operand, frame: tuple[int, ...]) -> Operand:
        kept = operand.broadcast_to(frame)
        if len(frame) < len(group.domain):
            kept = kept[
                tuple(None if a in group.axes else slice(None) for a in range(len(group.domain)))
            ]
        return kept

    uses = [use(member, None) for member in group.members]
    found = set(uses)
    for each in uses:
        uses += [new for new in dict.fromkeys(inputs(*each)) if new not in found]
        found.update(inputs(*each))

    bound = Bound(Recipe((), ()), [], [])
    slots: dict[_Use, int] = {}
    instructions: list[Instruction] = []
    for node, frame in sorted(uses, key=lambda use: (use[0] is not group.product, use[0].serial)):
        earlier = tuple(slots[each] for each in inputs(node, frame))
        is_copy = isinstance(node, Map) and node.formula is IDENTITY and node not in group.leaves
        if isinstance(node, Check) or (is_copy and node.dtype == node.inputs[0].dtype):
            slots[node, frame] = earlier[0]
            continue
        detail: Any
        if node is group.product:
            kind, detail = "product", ""
        elif isinstance(node, Constant) and node.is_literal:
            kind, detail = "literal", repr(float(node.number))
        elif isinstance(node, Constant):
            kind, detail = "number", _append(bound.numbers, node.number)
        elif node in group.leaves and frame is None:
            kind = "source"
            detail = _append(bound.sources, operand_of(node).broadcast_to(group.domain))
        elif node in group.leaves and frame is not None:
            kind, detail = "kept", _append(bound.kept_sources, by_row(operand_of(node), frame))
        elif isinstance(node, Reduce):
            kind, detail = "reduce", node.reducer
        else:
            assert isinstance(node, Map)
            kind, detail = "map", node.formula
        slots[node, frame] = _append(instructions, Instruction(kind, detail, node.dtype, earlier))

    whole = [each for each in group.members if each in written and each not in group.kept]
    kept = [each for each in group.members if each in written and each in group.kept]
    checks = [each for each in group.members if isinstance(each, Check)]
    bound.results = [operand_of(each) for each in whole]
    bound.kept_results = [by_row(operand_of(each), each.shape) for each in kept]
    roles = (tuple(slots[use(each, None)] for each in role) for role in (whole, kept, checks))
    bound.recipe = Recipe(tuple(instructions), *roles)
    return bound


def _append(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1


type Loader = Callable[[int], Expr]


def loader_at(tensors: Sequence[Tensor], index: Sequence[Expr]) -> Loader:
    return lambda position: tensors[position][tuple(index)]


class Evaluator:
    """Builds the expressions of a recipe, each once. The loaders read operands by position."""

    def __init__(
        self,
        recipe: Recipe,
        numbers: Sequence[Expr],
        load_source: Loader | None = None,
        load_kept: Loader | None = None,
        known: Mapping[int, Expr] | None = None,
    ) -> None:
        self._instructions, self._numbers = recipe.instructions, numbers
        self.load_source, self.load_kept = load_source, load_kept
        self.values = dict(known or {})

    def __call__(self, slots: Sequence[int]) -> list[Expr]:
        needed = set(slots)
        for slot in reversed(range(max(slots, default=-1) + 1)):
            if slot in needed and slot not in self.values:
                needed.update(self._instructions[slot].inputs)
        for slot in sorted(needed - self.values.keys()):
            self.values[slot] = self._build(self._instructions[slot])
        return [self.values[slot] for slot in slots]

    def _build(self, instruction: Instruction) -> Expr:
        kind, detail, dtype, inputs = instruction
        if kind == "map":
            result: Expr = detail.evaluate([self.values[each] for each in inputs], dtype)
            return result
        if kind == "literal":
            return convert(float(detail), dtype)
        if kind == "number":
            return convert(self._numbers[detail], dtype)
        load = self.load_source if kind == "source" else self.load_kept
        assert load is not None
        return load(detail)
