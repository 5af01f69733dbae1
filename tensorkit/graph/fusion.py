"""Decides which nodes are stored, and gathers them into groups that run as one kernel each.

A node is stored if it is a result, a reduction or a product, is needed in memory by a view, a
product or an operator, or is too dear to repeat. Every other `Map` is computed inside each group
that uses it. A stored node reaches memory only if another step reads it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tensorkit.graph.node import (
    IDENTITY,
    Call,
    Check,
    Map,
    Node,
    Product,
    Reduce,
    Result,
    View,
    ancestors,
)

__all__ = ["Group", "fuse"]

# In instructions. A dearer expression is stored before it is broadcast, not computed again.
CHEAP = 12
# In instructions. A value with several uses is stored if it costs more, or reads four tensors.
_REPEATED = 60
# In instructions. A longer expression is cut, so that compile time grows in step with the program.
_LONGEST = 3000
# In elements. A row this short is still in the caches when a second pass reads it again.
LONGEST_CACHED_ROW = 16384

# The nodes that a kernel computes for some value, with the instructions that each takes.
type _Work = dict[Node, int]


@dataclass(eq=False)
class Group:
    """Stored nodes that one sweep over `domain` computes.

    If it reduces, its `kept` members have one value for each index of the other axes. A member that
    needs one of those at every element makes a further pass over each row. If its first member is
    a `product`, the others are elementwise work on that.
    """

    domain: tuple[int, ...]
    axes: tuple[int, ...] = ()
    members: list[Node] = field(default_factory=list)
    kept: set[Node] = field(default_factory=set)
    leaves: set[Node] = field(default_factory=set)
    has_passes: bool = False
    work: _Work = field(default_factory=dict)

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.domain))

    @property
    def product(self) -> Product | None:
        return self.members[0] if self.members and isinstance(self.members[0], Product) else None

    @property
    def factors(self) -> tuple[Node, ...]:
        return () if self.product is None else self.product.inputs

    def take(self, node: Node, leaves: set[Node], work: _Work) -> bool:
        """Adds `node`, which is computed from the stored nodes `leaves`, if it fits."""
        own = leaves.intersection(self.members)
        if self.product and not (own and isinstance(node, Map)):
            return False
        if self.members and sum((self.work | work).values()) > _LONGEST:
            return False
        reduced = own & self.kept
        if (
            isinstance(node, Map)
            and reduced
            and all(each in reduced and each.shape == node.shape for each in own)
        ):
            self.kept.add(node)
        elif (
            _domain(node) != self.domain
            or (reduced and not self._can_pass_again(reduced))
            or (isinstance(node, Reduce) and self.axes not in ((), node.axes))
        ):
            return False
        else:
            self.has_passes |= bool(reduced)
            if isinstance(node, Reduce):
                self.axes = node.axes
                self.kept.add(node)
        self.members.append(node)
        self.leaves |= leaves - own
        self.work |= work
        return True

    def _can_pass_again(self, reduced: set[Node]) -> bool:
        first = len(self.domain) - len(self.axes)
        return (
            0 < first == self.axes[0]
            and math.prod(self.domain[first:]) <= LONGEST_CACHED_ROW
            and all(each.shape == self.kept_shape for each in reduced)
        )


def _domain(node: Node) -> tuple[int, ...]:
    return node.inputs[0].shape if isinstance(node, Reduce) else node.shape


def fuse(results: Sequence[Node], checks: Sequence[Check]) -> list[Group | Call]:
    """The steps that compute `results`, in order. The checks, and what they need, come first."""
    _skip_aliases(ancestors([*checks, *results]))
    order = list(dict.fromkeys([*ancestors(checks), *ancestors(results)]))
    stored, work = _choose_stored(order, results)
    leaves: dict[Node, set[Node]] = {}
    steps = _Steps()
    for node in order:
        if isinstance(node, Call | Product):
            step = node if isinstance(node, Call) else Group(node.shape, members=[node])
            steps.note(node, node.inputs, steps.add(step))
        elif isinstance(node, View | Result):
            steps.made_in[node] = index = steps.made_in.get(node.inputs[0], -1)
            steps.read.add(index)
        elif isinstance(node, Map | Reduce | Check):
            leaves[node] = set().union(
                *(
                    {each} if each in stored or each not in leaves else leaves[each]
                    for each in node.inputs
                )
            )
            if node in stored:
                steps.note(node, leaves[node], steps.place(node, leaves[node], work[node]))
    return [each for each in steps.all if each is not None]


def _skip_aliases(order: Sequence[Node]) -> None:
    """Makes each node read past the copies that change nothing, which only gradients tell apart."""

    def original(node: Node) -> Node:
        is_copy = isinstance(node, Map) and node.formula is IDENTITY
        source = node.inputs[0] if is_copy else node
        return source if (source.shape, source.dtype) == (node.shape, node.dtype) else node

    for node in order:
        node.inputs = tuple(map(original, node.inputs))


class _Steps:
    """`made_in` has the index of each stored node's step, and `read` those that others need."""

    def __init__(self) -> None:
        self.all: list[Group | Call | None] = []
        self.made_in: dict[Node, int] = {}
        self.read: set[int] = set()
        # Nothing joins a step that comes before a check.
        self._first_open = 0

    def add(self, step: Group | Call) -> int:
        self.all.append(step)
        return len(self.all) - 1

    def note(self, node: Node, sources: Iterable[Node], index: int) -> None:
        self.made_in[node] = index
        self.read |= {self.made_in.get(each, -1) for each in sources} - {index}
        if isinstance(node, Check):
            self._first_open = len(self.all)

    def place(self, node: Node, leaves: set[Node], work: _Work) -> int:
        """Puts `node` into the first group that can take it, and gives its index."""
        # A view reads memory, so the step that fills that memory must have ended.
        ready = {self.made_in.get(each, -1) + isinstance(each, View) for each in leaves}
        start = len(self.all) if isinstance(node, Check) else max([self._first_open, *ready])
        for index in range(start, len(self.all)):
            if isinstance(step := self.all[index], Group) and step.take(node, leaves, work):
                return index
        # A product that nothing has read yet can wait for the node's other operands.
        earlier = range(self._first_open, min(start, len(self.all)))
        for index in sorted(each for each in ready - self.read if each in earlier):
            step = self.all[index]
            if isinstance(step, Group) and step.product and step.take(node, leaves, work):
                self.all[index] = None
                self.made_in.update(dict.fromkeys(step.members, moved := self.add(step)))
                return moved
        (group := Group(_domain(node))).take(node, leaves, work)
        return self.add(group)


def _choose_stored(
    order: list[Node], results: Sequence[Node]
) -> tuple[set[Node], dict[Node, _Work]]:
    """The stored nodes, and the work that is inlined in each of them."""
    stored = set(results)
    for node in order:
        if isinstance(node, Reduce | Check | Product):
            stored.add(node)
        if isinstance(node, View | Call | Product):
            stored.update(node.inputs)
    work: dict[Node, _Work] = {}
    loads: dict[Node, set[Node]] = {}
    uses = Counter(each for node in order for each in set(node.inputs))
    uses_left = uses.copy()
    for node in order:
        cost = 1
        if isinstance(node, Map):
            cost += node.formula.cost(tuple(each.dtype for each in (*node.inputs, node)))
        work[node], loads[node] = {node: cost}, set()
        for each in node.inputs:
            if isinstance(each, Map) and each not in stored:
                limit = _LONGEST // 2 if uses[each] == 1 else _REPEATED * (len(loads[each]) < 4)
                if sum(work[each].values()) <= (limit if each.shape == _domain(node) else CHEAP):
                    work[node] |= work[each]
                    loads[node] |= loads[each]
                    continue
                stored.add(each)
            if each.shape == node.shape != ():
                loads[node].add(each)
        for each in set(node.inputs):
            uses_left[each] -= 1
            if not uses_left[each] and each not in stored:
                del work[each], loads[each]
    return stored, work
