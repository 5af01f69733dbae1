"""`Pass`: one traced run through a model, with what its layers read and leave behind."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tensorkit.functional.expression import Expr, convert
from tensorkit.functional.formula import Formula
from tensorkit.graph import primitives
from tensorkit.graph.node import Argument, Map
from tensorkit.graph.trace import Value
from tensorkit.nn.parameter import Parameter

__all__ = ["Pass", "current_pass", "placeholder"]

current_pass: ContextVar[Pass | None] = ContextVar("current_pass", default=None)


def placeholder(shape: Sequence[int], dtype: str) -> Value:
    """A tensor for a trace that is never run."""
    return Value(Argument((), tuple(shape), dtype, -1))


def _scrambled(x: Expr, bits: int, rounds: Sequence[tuple[int, int]]) -> Expr:
    for shift, factor in rounds:
        x = (x ^ ((x >> shift) & (2 ** (bits - shift) - 1))) * (
            factor - (factor >> bits - 1 << bits)
        )
    return x


def _key(seed: Expr, step: Expr, draw: Expr) -> Expr:
    """The constants are SplitMix64's."""
    rounds = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
    return _scrambled(
        _scrambled(_scrambled(seed, 64, rounds) + step, 64, rounds) + draw, 64, rounds
    )


def _uniform(position: Expr, key: Expr) -> Expr:
    """The constants are those of MurmurHash3's finalizer."""
    rounds = (16, 0x85EBCA6B), (13, 0xC2B2AE35)
    x = _scrambled(convert(position, "int32") + convert(key, "int32"), 32, rounds)
    x = _scrambled(x ^ convert(key >> 32, "int32"), 32, rounds)
    return convert((x >> 8) & (2**24 - 1), "float32") * 2.0**-24


_KEY, _UNIFORM = Formula("key", _key, promotion="common"), Formula("uniform", _uniform)


@dataclass(eq=False)
class Pass:
    """`values` has each parameter's traced value. A pass that trains has `clock`: the seed and the
    number of the step. One that builds lists in `built` the layers that it has built.
    """

    dtype: str
    values: Mapping[Any, Value]
    clock: tuple[int, Value] | None = None
    built: list[Any] | None = None
    draws: int = 0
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
        if parameter in self.updates:
            return self.updates[parameter]
        if self.built is not None:
            return placeholder(parameter.spec.shape, parameter.spec.dtype_name)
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
        seed, step = self.clock
        self.draws += 1
        trace = step.require_trace("uniform")
        key = primitives.apply(_KEY, trace.lift(seed, ""), step, trace.lift(self.draws, ""))
        positions = primitives.positions(shape, range(len(shape))).node
        return Value(Map((positions, key.node), positions.shape, self.dtype, _UNIFORM))
