"""Levenberg-Marquardt, on a Jacobian that is traced from the gradient of one sample."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkit.core.arguments import real
from tensorkit.core.arrays import Array
from tensorkit.core.spec import TensorSpec
from tensorkit.graph.gradient import gradients
from tensorkit.graph.primitives import broadcast, convert, placeholder, positions
from tensorkit.graph.vectorize import vectorized
from tensorkit.nn.batches import Rows
from tensorkit.nn.data import Samples
from tensorkit.nn.losses import Squared
from tensorkit.nn.objective import Objective, State, step_weights
from tensorkit.nn.optimizer import Clock, Epoch, Stop
from tensorkit.nn.parameter import Store, read
from tensorkit.nn.second_order import FullBatch, SecondOrder, dot
from tensorkit.nn.solvers import damped_step
from tensorkit.operators.lengths import masked
from tensorkit.operators.movement import concatenate
from tensorkit.operators.ops import Ops

__all__ = ["LevenbergMarquardt"]

# Its normal matrix then takes 512 MiB.
MAX_DAMPED_PARAMETERS = 8192
_JACOBIAN_ELEMENTS = 1 << 22
_JACOBIAN_ROWS = 2048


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


class _GaussNewton(FullBatch):
    def __init__(self, optimizer: Any, objective: Objective, memory: Store, clock: Clock) -> None:
        super().__init__(optimizer, objective, memory, clock)
        views, itemsize = objective.store.views, objective.flat.itemsize
        starts = {x: (views[x].ptr - objective.store.buffer.ptr) // itemsize for x in views}
        trained = objective.trained.values()
        self._places = np.concatenate([starts[x] + np.arange(x.spec.size) for x in trained])
        side = len(self._places) + 1
        self._sums = Store({"gram": TensorSpec((side, side), "float64")}, objective.device)
        self._sweep = objective.sweep("fit", self._add_gram, self._sums.views, "gram")

    def _add_gram(self, state: State, batch: Samples) -> Any:
        """The products of the Jacobian's columns, with the residuals as one more column."""
        trace = batch.x.require_trace("fit")
        known = len(trace.checks)
        one = [placeholder((1, *each.shape[1:]), each.node.dtype) for each in batch.columns]
        output, target, run = self.objective.forward("fit", state, Samples.of(batch.form, one))
        # The loss, which is evaluated at every point that this is, makes the same checks.
        del trace.checks[known:]
        seed, count = placeholder(output.shape, output.node.dtype), output.size
        weights = [state[each] for each in self.objective.trained.values()]
        identity = broadcast(positions((count, 1), [0]) == positions((count,), [0]), (count, count))
        seeds = convert(identity, output.node.dtype).reshape(count, *output.shape)
        columns = vectorized(gradients("fit", [output], [seed], weights), {seed: seeds})
        columns.append(output - target)
        if (lengths := run.padding.lengths(output)) is not None:
            shares = masked(broadcast(step_weights(output, lengths), output.shape), lengths)
            root = Ops.sqrt(shares).reshape(count, 1)
            columns = [each.reshape(count, -1) * root for each in columns]
        samples = {x: many[:, None] for x, many in zip(one, batch.columns, strict=True)}
        columns, size = vectorized(columns, samples), batch.x.shape[0]
        parts = [convert(each, "float64") for each in columns]
        if batch.weights is not None:
            root = Ops.sqrt(convert(batch.weights, "float64"))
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
                gain = min(2 * fall / max(dot(step, damping * step - system[:, -1]), fall), 1.0)
                self.memory["damping"][...] = max(
                    damping * max(1 / 3, 1 - (2 * gain - 1) ** 3), 1e-14 * largest
                )
                return loss
            damping, growth = damping * growth, 2 * growth
        return None
