"""`Padding`: which tensors of a pass are padded series along axis 1, and how long each is."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tensorkit.graph.axes import keeps_apart
from tensorkit.graph.function import function
from tensorkit.graph.node import IDENTITY, Map, Node, ancestors
from tensorkit.graph.primitives import refuse_where
from tensorkit.graph.trace import Value

__all__ = ["Padding"]


@dataclass
class _Conduct:
    """Whether a layer has asked for lengths, and the series whose steps it has combined."""

    has_asked: bool = False
    combined: dict[tuple[Node, int], Value] = field(default_factory=dict)


@function
def _require_whole(lengths: Value, *, layer: str, steps: int) -> tuple[()]:
    def error(index: tuple[int, ...], length: int) -> ValueError:
        return ValueError(
            f"{layer}: may combine the steps of a series, and so would count padding: one has "
            f"{length} of {steps} steps. Use a pooling, recurrent or signature layer there; a "
            "layer of your own reads self.lengths(x)"
        )

    refuse_where(lengths < steps, lengths, error)
    return ()


def _twin(x: Value) -> Value:
    return Value(Map((x.node,), x.node.shape, x.node.dtype, IDENTITY))


class Padding:
    """What is done to each step of a series gives a series with the same lengths."""

    def __init__(self) -> None:
        self._known: dict[Node, Value | None] = {}
        self._layers = [_Conduct()]

    @property
    def is_used(self) -> bool:
        return bool(self._known)

    def lengths(self, x: Any, *, is_asked: bool = False) -> Value | None:
        self._layers[-1].has_asked |= is_asked
        if not (self.is_used and isinstance(x, Value)):
            return None
        for node in ancestors([x.node], self._known):
            if node not in self._known:
                self._known[node] = self._inherited(node)
        return self._known[x.node]

    def _inherited(self, node: Node) -> Value | None:
        found = None
        for index, source in enumerate(node.inputs):
            if (lengths := self._known[source]) is None:
                continue
            if keeps_apart(node, index, 2):
                found = lengths
            else:
                self._layers[-1].combined[lengths.node, source.shape[1]] = lengths
        return found

    def declare(self, x: Value, lengths: Value | None) -> Value:
        """`x`, as series with these lengths, or as no series."""
        self._layers[-1].has_asked = True
        if self.is_used or lengths is not None:
            if x.node in self._known:
                x = x.require_trace("with_lengths").step(_twin, x)
            self._known[x.node] = lengths
        return x

    @contextmanager
    def watching(self, layer: str) -> Iterator[None]:
        """Refuses padded series if the layer combines their steps and never asks for lengths."""
        self._layers.append(conduct := _Conduct())
        try:
            yield
        finally:
            self._layers.pop()
        for (_, steps), lengths in () if conduct.has_asked else conduct.combined.items():
            _require_whole(lengths, layer=layer, steps=steps)
