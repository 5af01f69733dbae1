"""What a trainer asks of an optimizer."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tensorkit.core.arguments import real
from tensorkit.core.spec import TensorSpec
from tensorkit.nn.batches import Rows
from tensorkit.nn.component import Component
from tensorkit.nn.objective import Objective
from tensorkit.nn.parameter import Store

__all__ = ["Clock", "Epoch", "Method", "Optimizer", "Stop"]

# Runs one epoch and gives its loss. It may take a function to tell of the share that it has done.
Epoch = Callable[[Callable[[float], None] | None], float]


@dataclass
class Clock:
    """How far a trainer has come. With the seed, that decides all that is random."""

    seed: int
    steps: int = 0
    epochs: int = 0
    # The counts at which the optimizer took over, from which its schedule runs.
    first_step: int = 0
    first_epoch: int = 0


class Stop(Exception):
    """An epoch could not be made, for the reason given, and has changed no weight."""


class Method(Protocol):
    """An optimizer's programs for one objective and one memory."""

    def epochs(self, rows: Rows, batch_size: int, shuffle: bool) -> Epoch: ...

    def step(self, x: Any, y: Any, weights: Any, lengths: Any) -> float: ...


class Optimizer(Component):
    """Only settings. Its memory belongs to the trainer, so several trainers may share one."""

    # Whether its memory stays on the host.
    is_on_host = False

    def __init__(self, l2: float) -> None:
        self.l2 = real(l2, type(self).__name__, "l2")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built_in() and name not in self._records and name not in self._names():
            raise AttributeError(
                f"{type(self).__name__}: has no setting {name!r}, only {', '.join(self._names())}"
            )
        super().__setattr__(name, value)

    @classmethod
    @functools.cache
    def _names(cls) -> list[str]:
        return list(inspect.signature(cls.__init__).parameters)[1:]

    def memory(self, objective: Objective) -> dict[str, TensorSpec]:
        """What it keeps between updates, which starts as zeros."""
        raise NotImplementedError

    def method(self, objective: Objective, memory: Store, clock: Clock) -> Method:
        raise NotImplementedError
