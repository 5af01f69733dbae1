"""Turns a graph into launches: finds each stored node a place, and keeps aliased calls right."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorkit.graph.fusion import Group, fuse
from tensorkit.graph.joining import slices
from tensorkit.graph.node import (
    IDENTITY,
    Argument,
    Call,
    Check,
    Constant,
    Join,
    Map,
    Node,
    Positions,
    Product,
    Reduce,
    Result,
    View,
    ancestors,
)
from tensorkit.graph.schedules.elementwise import copy, elementwise
from tensorkit.graph.schedules.product import new_factor, product
from tensorkit.graph.schedules.recipe import bind
from tensorkit.graph.schedules.reduction import reduction
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.operand import Operand, row_major

__all__ = ["Lowering", "Overlap"]


@dataclass(frozen=True)
class Overlap:
    """An input that shares memory with an output; `is_exact` if it does so element for element."""

    argument: int
    output: int
    is_exact: bool


class Lowering:
    """`launches` compute `results` into `outputs`; `origins` says which step made each launch."""

    def __init__(
        self,
        results: Sequence[Node],
        checks: Sequence[Check],
        arguments: Sequence[Operand],
        outputs: Sequence[Operand],
        overlaps: Sequence[Overlap] = (),
    ) -> None:
        self.launches: list[Launch] = []
        self.origins: list[Group | Call | None] = []
        self._arguments = list(arguments)
        self._places: dict[Node, Operand] = {}
        checked, shared = set(ancestors(checks)), {each.output for each in overlaps}
        for number, (result, output) in enumerate(zip(results, outputs, strict=True)):
            base = result.base
            if number not in shared and _is_reshaped(result) and self._is_free(base, checked):
                whole = output.reshaped(base.shape)
                result, output = (base, whole) if whole else (result, output)
            # The parts of a join are written early, when an input in their place may be needed.
            if not self._is_free(result, checked) or (number in shared and _is_joined(result)):
                result = Map((result,), result.shape, result.dtype, IDENTITY)
            self._places[result] = output
        finals = list(self._places)
        self._steps = fuse(finals, checks)
        self._factors = {each.base for step in self._steps for each in _factors(step)}
        for position in _overwritten(self._steps, finals, overlaps):
            source = self._arguments[position]
            self._arguments[position] = self._copied(source, source)
        written = set(finals).union(leaf.base for step in self._steps for leaf in _leaves(step))
        for step in reversed(self._steps):
            if isinstance(step, Join):
                self._place_parts(step, checked)
        for step in self._steps:
            if isinstance(step, Call):
                self._emit(self._call(step, written), step)
            else:
                self._emit(self._group(step, written), step)

    def _is_free(self, node: Node, checked: set[Node]) -> bool:
        """Only a computed node can be made right in an output, and only after every check."""
        is_computed = isinstance(node, Map | Product | Reduce | Result)
        return is_computed and node not in self._places and node not in checked

    def _place_parts(self, join: Join, checked: set[Node]) -> None:
        whole = self._place(join.results[0])
        for part, window in zip(join.inputs, slices(whole, join.inputs, join.axis), strict=True):
            if part.dtype == whole.dtype and self._is_free(
                part, set() if join in checked else checked
            ):
                self._places[part] = window

    def _emit(self, launches: Iterable[Launch], origin: Group | Call | None = None) -> None:
        for launch in launches:
            self.launches.append(launch)
            self.origins.append(origin)

    def _copied(self, source: Operand | float, like: Operand | Node) -> Operand:
        result = Operand.temporary(like.shape, like.dtype)
        self._emit([copy(source, result)])
        return result

    def _place(self, node: Node) -> Operand:
        chain = [node]
        while isinstance(chain[-1], View) and chain[-1] not in self._places:
            chain.append(chain[-1].inputs[0])
        for each in reversed(chain):
            if each not in self._places:
                self._places[each] = self._new_place(each)
        return self._places[node]

    def _new_place(self, node: Node) -> Operand:
        if isinstance(node, Argument) and node.position < 0:
            raise ValueError(
                "scan: a value of the cell is used outside it, as a running statistic of "
                "BatchNorm is; return it in the state or the output"
            )
        if isinstance(node, Argument):
            return self._arguments[node.position]
        if isinstance(node, Constant):
            return self._copied(node.number, node)
        if isinstance(node, Positions):
            steps = dict(zip(node.axes, row_major([node.shape[a] for a in node.axes]), strict=True))
            return Operand(
                None, "int64", node.shape, tuple(steps.get(a, 0) for a in range(len(node.shape)))
            )
        if isinstance(node, View):
            source = self._places[node.inputs[0]]
            window = node.window(source) or node.window(self._copied(source, source))
            assert window is not None
            return window
        return (new_factor if node in self._factors else Operand.temporary)(node.shape, node.dtype)

    def _group(self, group: Group, written: set[Node]) -> list[Launch]:
        if 0 in (group.kept_shape if group.axes else group.domain):
            return []
        bound = bind(group, self._place, written)
        if group.product:
            return list(product(bound, *map(self._place, group.factors)))
        return [reduction(bound, group) if group.axes else elementwise(bound, group.domain)]

    def _call(self, call: Call, written: set[Node]) -> list[Launch]:
        if all(spec.size == 0 for spec in call.specs):
            return []
        outputs = [
            self._place(x) if x in written or not call.is_lazy else None for x in call.results
        ]
        return list(call.schedule(*map(self._place, call.inputs), *outputs))


def _is_reshaped(node: Node) -> bool:
    """Whether it is a view with all the elements of its base, in their order."""
    if not isinstance(node, View):
        return False
    source, seen = node.example()
    flat, below = seen.reshaped((seen.size,)), node.inputs[0]
    is_whole = flat is not None and (flat.shape, flat.strides) == ((source.size,), (1,))
    return is_whole and (not isinstance(below, View) or _is_reshaped(below))


def _is_joined(node: Node) -> bool:
    return isinstance(node, Result) and isinstance(node.inputs[0], Join)


def _overwritten(
    steps: Sequence[Group | Call], finals: Sequence[Node], overlaps: Iterable[Overlap]
) -> set[int]:
    """The arguments of which an element is read after an output has taken its place."""
    writers: dict[Node, int] = {}
    reads: defaultdict[int, list[tuple[int, Node]]] = defaultdict(list)
    for number, step in enumerate(steps):
        writers.update(
            dict.fromkeys(step.results if isinstance(step, Call) else step.members, number)
        )
        for leaf in _leaves(step):
            if isinstance(base := leaf.base, Argument):
                reads[base.position].append((number, leaf))

    def is_safe(overlap: Overlap) -> bool:
        result = finals[overlap.output]
        step = steps[writer := writers[result]]
        in_step = overlap.is_exact and isinstance(step, Group) and _is_in_step(step, result)
        return all(
            number < writer
            or (number == writer and in_step and leaf.base is leaf and leaf not in _factors(step))
            for number, leaf in reads[overlap.argument]
        )

    return {each.argument for each in overlaps if not is_safe(each)}


def _is_in_step(group: Group, result: Node) -> bool:
    """Whether `result` is stored element by element, after all reads of that element."""
    if result in group.kept:
        # Then whatever reads the input, which has the same shape, does so within that row.
        return (1,) * (len(group.domain) - len(result.shape)) + result.shape == group.kept_shape
    # Rows of one element are read once more, for the values that are kept, after they are stored.
    return not (group.axes and group.kept_shape == group.domain)


def _leaves(step: Group | Call) -> Iterable[Node]:
    return step.inputs if isinstance(step, Call) else (*step.leaves, *step.factors)


def _factors(step: Group | Call) -> Iterable[Node]:
    return step.factors if isinstance(step, Group) else ()
