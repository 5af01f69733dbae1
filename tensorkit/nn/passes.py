"""`Pass`: one traced run through a model, with what its layers read and leave behind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tensorkit.graph.primitives import placeholder
from tensorkit.graph.trace import Value
from tensorkit.nn.padding import Padding
from tensorkit.nn.parameter import Parameter
from tensorkit.nn.randomness import uniform
from tensorkit.operators.scalar import cast

__all__ = ["Pass", "current_pass", "declared", "watched"]

current_pass: ContextVar[Pass | None] = ContextVar("current_pass", default=None)


def watched(name: str, function: Callable[[Any], Any], x: Any) -> Any:
    """`function(x)`, which knows no lengths even if the layer that calls it does."""
    run = current_pass.get()
    return run.padding.watched(name, function, x) if run else function(x)


def declared(y: Any, lengths: Any) -> Any:
    """`y`, as series with these lengths, which are known to fit it."""
    run = current_pass.get()
    return run.padding.declare(y, lengths) if run else y


@dataclass(eq=False)
class Pass:
    """`values` has each parameter's traced value. A pass that trains has `clock`: the seed and the
    number of the step. One that `is_building` sets up new layers, and is never run. One that
    `is_open` reads the parameters of other models as constants.

    `changes` counts the reads of a trained parameter or of the mode, and `changing` has the layers
    that made any. `reads_mode` is whether a layer has asked if it is training.
    """

    dtype: str
    values: Mapping[Any, Value]
    clock: tuple[Value, Value] | None = None
    is_building: bool = False
    is_open: bool = False
    reads_mode: bool = False
    draws: int = 0
    changes: int = 0
    changing: set[Any] = field(default_factory=set)
    padding: Padding = field(default_factory=Padding)
    updates: dict[Parameter, Value] = field(default_factory=dict)
    inputs: dict[Any, Value] = field(default_factory=dict)
    outputs: dict[Any, Any] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[Pass]:
        token = current_pass.set(self)
        try:
            yield self
        finally:
            current_pass.reset(token)

    def value(self, parameter: Parameter) -> Value:
        self.changes += parameter.is_trained
        if parameter in self.updates:
            return self.updates[parameter]
        if self.is_building:
            return placeholder(parameter.spec.shape, parameter.spec.dtype_name)
        if parameter not in self.values and self.is_open and parameter.view is not None:
            return cast(parameter.view, parameter.spec.dtype_name)  # type: ignore[no-any-return]
        if parameter not in self.values:
            raise ValueError(
                "a model called a layer that is not a part of it; keep each layer in an attribute "
                "of another, or in a list, tuple or dict there"
            )
        return self.values[parameter]

    def uniform(self, shape: Sequence[int]) -> Value:
        """A hash of the seed, the step, the number of this draw and each element's position."""
        if self.clock is None:
            raise ValueError("uniform: a layer can draw random numbers only while it is training")
        self.draws += 1
        return uniform(shape, self.dtype, *self.clock, self.draws)
