"""`Padding`: which tensors of a pass are padded series along axis 1, and how long each is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tensorkit.core.nesting import flatten
from tensorkit.graph.axes import keeps_apart, sees_first_step
from tensorkit.graph.function import function
from tensorkit.graph.node import Node, ancestors
from tensorkit.graph.primitives import aliased, refuse_where
from tensorkit.graph.trace import Value

__all__ = ["Padding"]


@dataclass
class _Conduct:
    """Whether a layer has asked for lengths, the series whose steps it has combined, and the
    lengths of those that it has paired step by step."""

    name: str
    has_asked: bool = False
    combined: dict[tuple[Node, int], Value] = field(default_factory=dict)
    paired: list[tuple[Value, Value]] = field(default_factory=list)


_COMBINES = (
    "may combine the steps of a series, and so would count padding: one has {} of {} steps. Use a "
    "pooling, recurrent or signature layer there; a layer of your own reads self.lengths(x), and "
    "returns a series through self.with_lengths"
)
_LOSES = (
    "has lost the lengths of a series, of which one has {} of {} steps. Pass on "
    "self.with_lengths(y, lengths), with None for lengths if y has no padding"
)


@function
def _require_whole(lengths: Value, *, layer: str, fault: str, steps: int) -> tuple[()]:
    refuse_where(
        lengths < steps, lengths, lambda _, n: ValueError(f"{layer}: {fault.format(n, steps)}")
    )
    return ()


@function
def _require_equal(first: Value, second: Value, *, layer: str) -> tuple[()]:
    def error(_: tuple[int, ...], gap: int) -> ValueError:
        return ValueError(f"{layer}: pairs the steps of series whose lengths differ by {gap}")

    refuse_where(first != second, abs(first - second), error)
    return ()


class Padding:
    """What is done to each step of a series gives a series with the same lengths."""

    def __init__(self) -> None:
        self._known: dict[Node, Value | None] = {}
        # What was made of series in another way, and may still have their steps.
        self._lost: dict[Node, tuple[Value, int]] = {}
        self._layers = [_Conduct("apply")]

    def lengths(self, x: Any, *, is_asked: bool = False) -> Value | None:
        self._layers[-1].has_asked |= is_asked
        if not (self._known and isinstance(x, Value)):
            return None
        for node in ancestors([x.node], self._known):
            if node not in self._known:
                self._known[node] = self._inherited(node)
        return self._known[x.node]

    def _inherited(self, node: Node) -> Value | None:
        found = lost = None
        for index, source in enumerate(node.inputs):
            lost = self._lost.get(source, lost)
            if (lengths := self._known[source]) is None or sees_first_step(node):
                continue
            if keeps_apart(node, index, 2):
                if found is not None and found.node is not lengths.node:
                    self._layers[-1].paired.append((found, lengths))
                found = lengths
            else:
                self._layers[-1].combined[lengths.node, source.shape[1]] = lengths
                lost = lengths, source.shape[1]
        is_pooled = lost and len(node.shape) < 3 and node.shape[:1] == lost[0].node.shape
        if lost and found is None and not is_pooled:
            self._lost[node] = lost
        return found

    def _hand_over(self, x: Any) -> None:
        """Between layers, a tensor with steps needs its lengths."""
        self.lengths(x)
        if isinstance(x, Value) and x.node in self._lost and self._layers[-1].has_asked:
            lengths, steps = self._lost[x.node]
            _require_whole(lengths, layer=self._layers[-1].name, fault=_LOSES, steps=steps)

    def declare(self, x: Value, lengths: Value | None) -> Value:
        """`x`, as series with these lengths, or as no series."""
        self._layers[-1].has_asked = True
        if self._known or lengths is not None:
            if x.node in self._known:
                x = x.require_trace("with_lengths").step(aliased, x)
            self._known[x.node] = lengths
        return x

    def watched(
        self, name: str, function: Callable[..., Any], /, *inputs: Any, **options: Any
    ) -> Any:
        """Calls `function`. Unless that asks for lengths, the program refuses series whose padding
        it would count."""
        for each in inputs:
            self._hand_over(each)
        self._layers.append(conduct := _Conduct(name))
        try:
            for each in flatten(result := function(*inputs, **options))[0]:
                self._hand_over(each)
        finally:
            self._layers.pop()
        if not conduct.has_asked:
            for (_, steps), lengths in conduct.combined.items():
                _require_whole(lengths, layer=name, fault=_COMBINES, steps=steps)
            for pair in conduct.paired:
                _require_equal(*pair, layer=name)
        return result
