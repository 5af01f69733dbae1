"""L-BFGS and Levenberg-Marquardt. Programs go through the data; the host chooses the steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.shape import integer
from tensorkit.core.spec import TensorSpec
from tensorkit.graph.gradient import gradients
from tensorkit.graph.primitives import broadcast, convert, positions
from tensorkit.graph.trace import Value
from tensorkit.graph.vectorize import vectorized
from tensorkit.nn.batches import Rows
from tensorkit.nn.component import real
from tensorkit.nn.losses import Squared
from tensorkit.nn.objective import Objective, State
from tensorkit.nn.optimizer import Clock, Epoch, Optimizer, Stop
from tensorkit.nn.parameter import Store, read, write
from tensorkit.nn.passes import placeholder
from tensorkit.nn.prediction import piece_rows
from tensorkit.nn.solvers import damped_step, quasi_newton_step
from tensorkit.operators.movement import concatenate
from tensorkit.operators.ops import Ops

__all__ = ["LBFGS", "MAX_DAMPED_PARAMETERS", "LevenbergMarquardt"]

# Its normal matrix then takes 512 MiB.
MAX_DAMPED_PARAMETERS = 8192
_JACOBIAN_ELEMENTS = 1 << 22
_JACOBIAN_ROWS = 2048
_TRIALS = 40
# Wolfe's conditions: the least share of the promised fall, and the most that is left of the slope.
_FALL, _SLOPE = 1e-4, 0.9


def _dot(x: Array, y: Array) -> float:
    """Without BLAS, whose result depends on its number of threads."""
    return float(np.einsum("i,i", x, y))


class SecondOrder(Optimizer):
    """Has converged when no entry of the gradient is above `tolerance` times the loss's root."""

    is_on_host = True

    def __init__(self, tolerance: float, l2: float) -> None:
        super().__init__(l2)
        self.tolerance = real(tolerance, type(self).__name__, "the tolerance")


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


class LevenbergMarquardt(SecondOrder):
    """Gauss-Newton steps on the full batch for the loss "mse", damped with lambda times I.

    `damping` is the first lambda, as a share of the normal matrix's largest entry.
    """

    def __init__(self, damping: float = 1e-3, *, tolerance: float = 1e-7, l2: float = 0.0) -> None:
        super().__init__(tolerance, l2)
        self.damping = real(damping, "LevenbergMarquardt", "damping", "(0, inf)")

    def memory(self, objective: Objective) -> dict[str, TensorSpec]:
        if not isinstance(objective.loss, Squared):
            raise ValueError(
                f"LevenbergMarquardt: needs the loss 'mse', not {objective.loss.name}; use LBFGS"
            )
        count = sum(each.spec.size for each in objective.trained.values())
        if count > MAX_DAMPED_PARAMETERS:
            raise ValueError(
                f"LevenbergMarquardt: {count} parameters need a normal matrix of {count} x "
                f"{count}, or {8 * count**2} bytes; the limit is {MAX_DAMPED_PARAMETERS} "
                "parameters, so use LBFGS or Adam"
            )
        return {"damping": TensorSpec((), "float64")}

    def method(self, objective: Objective, memory: Store, clock: Clock) -> _GaussNewton:
        return _GaussNewton(self, objective, memory, clock)


class _FullBatch:
    """Works on the parameters as one float64 vector. The penalty is l2 / 2 times its square."""

    def __init__(self, optimizer: Any, objective: Objective, memory: Store, clock: Clock) -> None:
        self.optimizer, self.objective, self._clock = optimizer, objective, clock
        self.memory = {name: read(view) for name, view in memory.views.items()}

    def step(self, x: Any, y: Any, weights: Any) -> float:
        name = type(self.optimizer).__name__
        raise ValueError(f"step: {name} works on the full batch; call fit(x, y, epochs=1)")

    def epochs(self, rows: Rows, batch_size: int, shuffle: bool) -> Epoch:
        model, x = self.objective.model, rows.columns[0]
        run = model._trace(TensorSpec((2, *x.shape[1:]), x.dtype), True)
        if run.draws or run.updates:
            raise ValueError(
                f"fit: {type(self.optimizer).__name__} compares losses, so it cannot train a model "
                "that draws random numbers or keeps running statistics, as Dropout and BatchNorm do"
            )
        iterate = self.iterations(rows, math.prod(run.outputs[model].node.shape[1:]))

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
        return float(self.optimizer.l2 and self.optimizer.l2 / 2 * _dot(weights, weights))

    def stop_if_done(self, loss: float, gradient: Array) -> None:
        largest = abs(gradient).max(initial=0)
        if not math.isfinite(loss + largest):
            raise Stop("diverged")
        if largest <= self.optimizer.tolerance * math.sqrt(abs(loss)):
            raise Stop("converged")


class _QuasiNewton(_FullBatch):
    def __init__(self, optimizer: Any, objective: Objective, memory: Store, clock: Clock) -> None:
        super().__init__(optimizer, objective, memory, clock)
        specs = {f"grad.{name}": each.spec for name, each in objective.trained.items()}
        self._sums = Store(specs, objective.device)
        self._sweep = objective.sweep("fit", self._add_gradient, self._sums.views, "gradient")

    def _add_gradient(self, state: State, batch: Sequence[Value]) -> Any:
        total, _ = self.objective.total("fit", state, batch)
        grads = self.objective.slopes("fit", state, total, 1.0)
        return total, {key: state[key] + x for key, x in zip(self._sums.views, grads, strict=True)}

    def iterations(self, rows: Rows, outputs: int) -> Epoch:
        objective, l2 = self.objective, self.optimizer.l2
        run = self._sweep.over(rows, piece_rows(objective.model, rows.columns[0]))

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
        if _dot(step, change) > 1e-10 * math.sqrt(_dot(step, step) * _dot(change, change)):
            count = int(self.memory["count"])
            row = count % self.optimizer.history
            self.memory["steps"][row], self.memory["changes"][row] = step, change
            self.memory["count"][...] = count + 1

    def _direction(self, gradient: Array) -> Any:
        memory = self.memory
        if not (count := int(memory["count"])):
            return -gradient * min(1, 1 / abs(gradient).sum())
        return quasi_newton_step(gradient, memory["steps"], memory["changes"], count)


# Weights, with the penalized loss and its gradient there.
_Point = tuple[Array, float, Array]


def _line_search(
    visit: Callable[[Array], _Point], start: _Point, direction: Array
) -> _Point | None:
    """A point that meets Wolfe's weak conditions, or else a lower one. The model is left there."""
    weights, loss, gradient = start
    slope = _dot(gradient, direction)
    low, high, length, best = 0.0, math.inf, 1.0, None
    for _ in range(_TRIALS if slope < 0 else 0):
        trial = visit(weights + length * direction)
        rise, there = trial[1] - loss, _dot(trial[2], direction)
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


class _GaussNewton(_FullBatch):
    def __init__(self, optimizer: Any, objective: Objective, memory: Store, clock: Clock) -> None:
        super().__init__(optimizer, objective, memory, clock)
        views, itemsize = objective.store.views, objective.flat.itemsize
        starts = {x: (views[x].ptr - objective.store.buffer.ptr) // itemsize for x in views}
        trained = objective.trained.values()
        self._places = np.concatenate([starts[x] + np.arange(x.spec.size) for x in trained])
        side = len(self._places) + 1
        self._sums = Store({"gram": TensorSpec((side, side), "float64")}, objective.device)
        self._sweep = objective.sweep("fit", self._add_gram, self._sums.views, "gram")

    def _add_gram(self, state: State, batch: Sequence[Value]) -> Any:
        """The products of the Jacobian's columns, with the residuals as one more column."""
        trace = batch[0].require_trace("fit")
        known = len(trace.checks)
        x, y = (placeholder((1, *each.shape[1:]), each.node.dtype) for each in batch[:2])
        output, target, _ = self.objective.forward("fit", state, (x, y))
        # The loss, which is evaluated at every point that this is, makes the same checks.
        del trace.checks[known:]
        seed, count = placeholder(output.shape, output.node.dtype), output.size
        weights = [state[each] for each in self.objective.trained.values()]
        identity = broadcast(positions((count, 1), [0]) == positions((count,), [0]), (count, count))
        seeds = convert(identity, output.node.dtype).reshape(count, *output.shape)
        columns = vectorized(gradients("fit", [output], [seed], weights), {seed: seeds})
        samples = {x: batch[0][:, None], y: batch[1][:, None]}
        columns = vectorized([*columns, output - target], samples)
        size = batch[0].shape[0]
        parts = [convert(each, "float64") for each in columns]
        if batch[2:]:
            root = Ops.sqrt(convert(batch[2], "float64"))
            parts = [each * root.reshape(size, *[1] * (each.ndim - 1)) for each in parts]
        jacobian = concatenate([each.reshape(size * count, -1) for each in parts], 1)
        return None, {"gram": state["gram"] + jacobian.T @ jacobian}

    def iterations(self, rows: Rows, outputs: int) -> Epoch:
        size = _JACOBIAN_ELEMENTS // (outputs * (len(self._places) + 1))
        run = self._sweep.over(rows, max(1, min(size, _JACOBIAN_ROWS)))
        evaluate, l2 = self.objective.evaluator(rows), self.optimizer.l2
        loss: float | None = None

        def iterate(advance: Any) -> float:
            nonlocal loss
            weights = self.weights()
            before = (evaluate() if loss is None else loss) + self.penalty(weights)
            self._sums.set_zero()
            run(advance)
            system = read(self._sums.views["gram"])[:-1]
            system *= 2 / (rows.count * outputs)
            system[:, -1] += l2 * weights[self._places]
            self.stop_if_done(before, system[:, -1])
            loss = self._descend(evaluate, weights, before, system)
            if loss is None and self.memory["damping"]:
                # It may have been fitted to data of another scale.
                self.memory["damping"][...] = 0
                loss = self._descend(evaluate, weights, before, system)
            if loss is None:
                raise Stop("stalled")
            return loss

        return iterate

    def _descend(
        self, evaluate: Callable[[], float], weights: Array, before: float, system: Array
    ) -> float | None:
        """Raises the damping until a step lowers the loss, then sets it by Nielsen's rule.

        `system` is the normal matrix, with the gradient as one more column.
        """
        largest = float(system.diagonal().max()) + self.optimizer.l2
        damping, growth = float(self.memory["damping"]) or self.optimizer.damping * largest, 2.0
        while 0 < damping < 1e16 * largest:
            step, trial = damped_step(system, damping + self.optimizer.l2), weights.copy()
            trial[self._places] += step
            trial = self.move_to(trial)
            loss = evaluate()
            if (fall := before - loss - self.penalty(trial)) > 0 and np.isfinite(trial).all():
                gain = min(2 * fall / max(_dot(step, damping * step - system[:, -1]), fall), 1.0)
                self.memory["damping"][...] = max(
                    damping * max(1 / 3, 1 - (2 * gain - 1) ** 3), 1e-14 * largest
                )
                return loss
            damping, growth = damping * growth, 2 * growth
        return None
