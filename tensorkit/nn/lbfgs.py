"""L-BFGS and its line search."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.shape import integer
from tensorkit.core.spec import TensorSpec
from tensorkit.nn.batches import Rows
from tensorkit.nn.data import Samples
from tensorkit.nn.objective import Objective, State
from tensorkit.nn.optimizer import Clock, Epoch, Stop
from tensorkit.nn.parameter import Store, read
from tensorkit.nn.second_order import FullBatch, SecondOrder, dot
from tensorkit.nn.solvers import quasi_newton_step

__all__ = ["LBFGS"]

_TRIALS = 40
# Wolfe's conditions: the least share of the promised fall, and the most that is left of the slope.
_FALL, _SLOPE = 1e-4, 0.9

# Weights, with the penalized loss and its gradient there.
_Point = tuple[Array, float, Array]


class LBFGS(SecondOrder):
    """Limited-memory BFGS on the full batch, which remembers `history` steps."""

    def __init__(self, history: int = 30, *, tolerance: float = 1e-7, l2: float = 0.0) -> None:
        super().__init__(tolerance, l2)
        self.history = integer(history, "LBFGS", "history", minimum=1)

    def memory(self, objective: Objective) -> dict[str, TensorSpec]:
        pairs = TensorSpec((self.history, objective.flat.size), "float64")
        return {"count": TensorSpec((), "int64"), "steps": pairs, "changes": pairs}

    def method(self, objective: Objective, memory: Store, clock: Clock) -> _QuasiNewton:
        return _QuasiNewton(self, objective, memory, clock)


class _QuasiNewton(FullBatch):
    def __init__(self, optimizer: Any, objective: Objective, memory: Store, clock: Clock) -> None:
        super().__init__(optimizer, objective, memory, clock)
        specs = {f"grad.{name}": each.spec for name, each in objective.trained.items()}
        self._sums = Store(specs, objective.device)
        self._sweep = objective.sweep("fit", self._add_gradient, self._sums.views, "gradient")

    def _add_gradient(self, state: State, batch: Samples) -> Any:
        total, _ = self.objective.total("fit", state, batch)
        grads = self.objective.slopes("fit", state, total, 1.0)
        return total, {key: state[key] + x for key, x in zip(self._sums.views, grads, strict=True)}

    def iterations(self, rows: Rows, outputs: int) -> Epoch:
        objective, l2 = self.objective, self.optimizer.l2
        run = self._sweep.over(rows, objective.piece_rows(rows))

        def visit(weights: Array) -> _Point:
            weights = self.move_to(weights)
            self._sums.set_zero()
            loss = run() / rows.count
            grad = np.divide(read(self._sums.bytes).view(objective.dtype), rows.count, dtype=float)
            return weights, loss + self.penalty(weights), grad + l2 * weights if l2 else grad

        here: _Point | None = None

        def iterate(advance: Any) -> float:
            nonlocal here
            start = here or visit(self.weights())
            self.stop_if_done(*start[1:])
            here = _line_search(visit, start, self._direction(start[2]))
            if here is None and self.memory["count"]:
                self.memory["count"][...] = 0
                here = _line_search(visit, start, self._direction(start[2]))
            if here is None:
                raise Stop("stalled")
            self._remember(here[0] - start[0], here[2] - start[2])
            return here[1] - self.penalty(here[0])

        return iterate

    def _remember(self, step: Array, change: Array) -> None:
        if dot(step, change) > 1e-10 * math.sqrt(dot(step, step) * dot(change, change)):
            count = int(self.memory["count"])
            row = count % self.optimizer.history
            self.memory["steps"][row], self.memory["changes"][row] = step, change
            self.memory["count"][...] = count + 1

    def _direction(self, gradient: Array) -> Any:
        memory = self.memory
        if not (count := int(memory["count"])):
            return -gradient * min(1, 1 / abs(gradient).sum())
        return quasi_newton_step(gradient, memory["steps"], memory["changes"], count)


def _line_search(
    visit: Callable[[Array], _Point], start: _Point, direction: Array
) -> _Point | None:
    """A point that meets Wolfe's weak conditions, or else a lower one. The model is left there."""
    weights, loss, gradient = start
    slope = dot(gradient, direction)
    low, high, length, best = 0.0, math.inf, 1.0, None
    for _ in range(_TRIALS if slope < 0 else 0):
        trial = visit(weights + length * direction)
        rise, there = trial[1] - loss, dot(trial[2], direction)
        if rise <= _FALL * length * slope and math.isfinite(rise + there):
            if there >= _SLOPE * slope:
                return trial
            low, best = length, trial
        else:
            high = length
        if low:
            length = (low + high) / 2 if high < math.inf else 4 * length
        else:
            # The lowest point of a parabola, within bounds. NaN takes the shortest step.
            share = -slope * length / (2 * (rise - slope * length))
            length *= min(share, 0.5) if share > 0.1 else 0.1
    return best and visit(best[0])
