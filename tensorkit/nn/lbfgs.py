"""L-BFGS and its line search."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkit.core.arguments import integer
from tensorkit.core.arrays import Array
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


class _Point:
    """`vectors` are the weights, and the gradient of the penalized `loss` there."""

    __slots__ = ("gradient", "loss", "vectors", "weights")

    def __init__(self, size: int) -> None:
        self.weights, self.gradient = self.vectors = np.empty((2, size))
        self.loss = math.nan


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
        sums = self._sums.bytes.view(objective.dtype)

        def visit(weights: Array) -> _Point:
            point = _Point(len(weights))
            point.weights[:] = self.move_to(weights)
            self._sums.set_zero()
            point.loss = run() / rows.count + self.penalty(point.weights)
            np.divide(read(sums), rows.count, out=point.gradient, dtype=float)
            if l2:
                point.gradient += l2 * point.weights
            return point

        here: _Point | None = None

        def iterate(advance: Any) -> float:
            nonlocal here
            start = here or visit(self.weights())
            self.stop_if_done(start.loss, start.gradient)
            here = _line_search(visit, start, self._direction(start.gradient))
            if here is None and self.memory["count"]:
                self.memory["count"][...] = 0
                here = _line_search(visit, start, self._direction(start.gradient))
            if here is None:
                raise Stop("stalled")
            self._remember(here.vectors - start.vectors)
            return here.loss - self.penalty(here.weights)

        return iterate

    def _remember(self, pair: Array) -> None:
        """Keeps a step and the gradient's change over it, if they show a positive curvature."""
        (steps, both), (_, changes) = np.einsum("ij,kj", pair, pair).tolist()
        if both > 1e-10 * math.sqrt(steps * changes):
            count = int(self.memory["count"])
            row = count % self.optimizer.history
            self.memory["steps"][row], self.memory["changes"][row] = pair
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
    slope = dot(start.gradient, direction)
    low, high, length, best = 0.0, math.inf, 1.0, None
    for _ in range(_TRIALS if slope < 0 else 0):
        trial = visit(start.weights + length * direction)
        rise, there = trial.loss - start.loss, dot(trial.gradient, direction)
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
    return best and visit(best.weights)
