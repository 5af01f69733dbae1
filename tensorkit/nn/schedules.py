"""Learning rates that change from step to step. The host computes them, so nothing is compiled."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorkit.core.arguments import real
from tensorkit.core.arrays import Array
from tensorkit.nn.component import Component

__all__ = ["CosineDecay", "ExponentialDecay"]

# A schedule costs about the same for so many steps as for one.
_STEPS_AHEAD = 512


class Schedule(Component):
    """A rate as a function of time, whose `span` is given in either `steps` or `epochs`."""

    def __init__(self, rate: float, steps: float | None, epochs: float | None) -> None:
        name = type(self).__name__
        if (steps is None) == (epochs is None):
            raise ValueError(f"{name}: needs either steps= or epochs=, and not both")
        self.rate = real(rate, name, "the rate")
        self.steps = steps and real(steps, name, "steps", "(0, inf)")
        self.epochs = epochs and real(epochs, name, "epochs", "(0, inf)")
        real(self.span, name, "its length", "(0, inf)")

    @property
    def span(self) -> float:
        return self.steps or self.epochs or 0

    def __call__(self, time: Any) -> Any:
        raise NotImplementedError


class CosineDecay(Schedule):
    """Rises from 0 to `rate` during `warmup`, falls along half a cosine to `final`, and stays.

    >>> CosineDecay(1.0, steps=4)(np.arange(6)).round(2)
    array([1.  , 0.85, 0.5 , 0.15, 0.  , 0.  ])
    """

    def __init__(
        self,
        rate: float,
        steps: float | None = None,
        *,
        epochs: float | None = None,
        final: float = 0.0,
        warmup: float = 0,
    ) -> None:
        super().__init__(rate, steps, epochs)
        self.final = real(final, "CosineDecay", "the final rate")
        self.warmup = real(warmup, "CosineDecay", "warmup", f"[0, {self.span})")

    def __call__(self, time: Any) -> Any:
        share = np.minimum((time - self.warmup) / (self.span - self.warmup), 1)
        falling = self.final + (self.rate - self.final) * (1 + np.cos(np.pi * share)) / 2
        return (
            np.where(share < 0, self.rate * time / self.warmup, falling) if self.warmup else falling
        )


class ExponentialDecay(Schedule):
    """Multiplies `rate` by `factor` over each span: smoothly, or at its end if `staircase`."""

    def __init__(
        self,
        rate: float,
        factor: float,
        steps: float | None = None,
        *,
        epochs: float | None = None,
        staircase: bool = False,
    ) -> None:
        super().__init__(rate, steps, epochs)
        self.factor = real(factor, "ExponentialDecay", "the factor", "(0, 1]")
        self.staircase = bool(staircase)

    def __call__(self, time: Any) -> Any:
        return self.rate * self.factor ** (
            time // self.span if self.staircase else time / self.span
        )


def check_rate(operation: str, rate: Any) -> Any:
    return rate if callable(rate) else real(rate, operation, "the learning rate")


def rate_at(rate: Any, step: int) -> float:
    """That of one step, outside any epoch."""
    if not callable(rate):
        return real(rate, "optimizer", "the learning rate")
    if not isinstance(rate, Schedule):
        return real(rate(step), "schedule", f"the rate of step {step}")
    if rate.epochs:
        raise ValueError(f"step: knows no epochs, so {rate!r} must be given steps= instead")
    return float(np.ravel(rate(np.array([step])))[0])


def epoch_rates(rate: Any, step: int, epoch: int, count: int) -> Iterator[Array | float]:
    """For each epoch from this one, which starts at `step`, the rates of its `count` steps."""
    if not callable(rate):
        yield from itertools.repeat(rate_at(rate, step))
    if not isinstance(rate, Schedule):
        for first in itertools.count(step, count):
            yield np.array([rate_at(rate, i) for i in range(first, first + count)])
    offsets, ahead = np.arange(count), max(1, rate._is_built_in() * _STEPS_AHEAD // count)
    for done in itertools.count(0, ahead):
        turns = np.arange(done, done + ahead)[:, None]
        times = epoch + turns + offsets / count if rate.epochs else step + turns * count + offsets
        yield from np.broadcast_to(rate(times.ravel()), times.size).reshape(ahead, count)
