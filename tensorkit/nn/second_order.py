"""What the full-batch optimizers share. Programs go through the data; the host chooses steps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkit.core.arguments import real
from tensorkit.core.arrays import Array
from tensorkit.core.spec import TensorSpec
from tensorkit.nn.batches import Rows
from tensorkit.nn.objective import Objective
from tensorkit.nn.optimizer import Clock, Epoch, Optimizer, Stop
from tensorkit.nn.parameter import Store, read, write
from tensorkit.nn.rehearsal import rehearse

__all__ = ["FullBatch", "SecondOrder", "dot"]


def dot(x: Array, y: Array) -> float:
    """Without BLAS, whose result depends on its number of threads."""
    return float(np.einsum("i,i", x, y))


class SecondOrder(Optimizer):
    """Has converged when no entry of the gradient is above `tolerance` times the loss's root."""

    is_on_host = True

    def __init__(self, tolerance: float, l2: float) -> None:
        super().__init__(l2)
        self.tolerance = real(tolerance, type(self).__name__, "the tolerance")


class FullBatch:
    """Works on the parameters as one float64 vector. The penalty is l2 / 2 times its square."""

    def __init__(self, optimizer: Any, objective: Objective, memory: Store, clock: Clock) -> None:
        self.optimizer, self.objective, self._clock = optimizer, objective, clock
        self.memory = {name: read(view) for name, view in memory.views.items()}

    def step(self, x: Any, y: Any, weights: Any, lengths: Any) -> float:
        name = type(self.optimizer).__name__
        raise ValueError(f"step: {name} works on the full batch; call fit(x, y, epochs=1)")

    def epochs(self, rows: Rows, batch_size: int, shuffle: bool) -> Epoch:
        if (found := self.objective.rehearsal(rows.samples)).reads_mode:
            model, x = self.objective.part(rows.samples.skipped), rows.samples.x
            found = rehearse(model, TensorSpec((2, *x.shape[1:]), x.dtype), is_training=True)
        if not found.is_repeatable:
            raise ValueError(
                f"fit: {type(self.optimizer).__name__} compares losses, so it cannot train a model "
                "that draws random numbers or keeps running statistics, as Dropout and BatchNorm do"
            )
        iterate = self.iterations(rows, found.output.size)

        def epoch(advance: Any) -> float:
            with np.errstate(all="ignore"):
                loss = iterate(advance)
            self._clock.steps += 1
            return loss

        return epoch

    def iterations(self, rows: Rows, outputs: int) -> Epoch:
        raise NotImplementedError

    def weights(self) -> Array:
        return read(self.objective.flat).astype(np.float64)

    def move_to(self, weights: Array) -> Array:
        """Sets the parameters, and gives them as they were rounded."""
        write(self.objective.flat, rounded := weights.astype(self.objective.dtype))
        return rounded.astype(np.float64)

    def penalty(self, weights: Array) -> float:
        return float(self.optimizer.l2 and self.optimizer.l2 / 2 * dot(weights, weights))

    def stop_if_done(self, loss: float, gradient: Array) -> None:
        largest = abs(gradient).max(initial=0)
        if not math.isfinite(loss + largest):
            raise Stop("diverged")
        if largest <= self.optimizer.tolerance * math.sqrt(abs(loss)):
            raise Stop("converged")
