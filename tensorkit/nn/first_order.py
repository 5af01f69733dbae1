"""SGD and Adam. A whole step, from gathering the batch to the update, is one program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkit.core import storage
from tensorkit.core.arguments import real
from tensorkit.core.spec import TensorSpec
from tensorkit.core.views import unwrap
from tensorkit.graph.primitives import convert, refuse_where, stored
from tensorkit.graph.routine import Routine
from tensorkit.graph.trace import Value
from tensorkit.nn.batches import Rows
from tensorkit.nn.data import Samples, as_samples
from tensorkit.nn.moments import awaiting, standardize
from tensorkit.nn.normalization import Standardize
from tensorkit.nn.objective import Objective, State
from tensorkit.nn.optimizer import Clock, Epoch, Optimizer
from tensorkit.nn.parameter import Store, read, write
from tensorkit.nn.randomness import shuffled
from tensorkit.nn.schedules import check_rate, epoch_rates, rate_at
from tensorkit.operators.ops import Ops

__all__ = ["SGD", "Adam"]

# From a parameter, its gradient and its averages to the new parameter and averages.
Update = Callable[..., Sequence[Value]]


def _flushed(average: Any, smallest: float) -> Any:
    """Where the gradient stays zero, an average would decay into subnormals, which are slow."""
    return Ops.if_then_else(abs(average) < smallest, 0, average)


class FirstOrder(Optimizer):
    """`clip_norm` scales all gradients down together to that norm. Then `l2` times each parameter
    is added. `learning_rate` is a number, a schedule, or a function of the step's number."""

    # The names of its tensors for each parameter, and of its float64 numbers.
    averages: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    _live = ("learning_rate",)

    def __init__(self, learning_rate: Any, clip_norm: float | None, l2: float) -> None:
        super().__init__(l2)
        name = type(self).__name__
        self.learning_rate = check_rate(name, learning_rate)
        self.clip_norm = (
            None if clip_norm is None else real(clip_norm, name, "clip_norm", "(0, inf)")
        )

    def rule(self, rate: Value, numbers: list[Value], dtype: str) -> tuple[Update, list[Value]]:
        """This step's update, and the new numbers."""
        raise NotImplementedError

    def memory(self, objective: Objective) -> dict[str, TensorSpec]:
        return {
            "step": TensorSpec((), "int64"),
            **dict.fromkeys(self.numbers, TensorSpec((), "float64")),
            **{
                f"{a}.{name}": x.spec
                for a in self.averages
                for name, x in objective.trained.items()
            },
        }

    def method(self, objective: Objective, memory: Store, clock: Clock) -> Descent:
        return Descent(self, objective, memory, clock)


class SGD(FirstOrder):
    """velocity = momentum * velocity + gradient, and a step of -rate * velocity, as in PyTorch."""

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        clip_norm: float | None = None,
        l2: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, clip_norm, l2)
        self.momentum, self.nesterov = real(momentum, "SGD", "momentum", "[0, 1)"), bool(nesterov)

    @property
    def averages(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("velocity",) if self.momentum else ()

    def rule(self, rate: Value, numbers: list[Value], dtype: str) -> tuple[Update, list[Value]]:
        rate = convert(rate, dtype)

        def update(weight: Value, grad: Value, *velocity: Value) -> Sequence[Value]:
            if not velocity:
                return [weight - rate * grad]
            moved = _flushed(
                self.momentum * velocity[0] + grad, 2**20 * float(np.finfo(dtype).tiny)
            )
            return weight - rate * (grad + self.momentum * moved if self.nesterov else moved), moved

        return update, []


class Adam(FirstOrder):
    """Adam. `weight_decay` is decoupled, as in AdamW: each step shrinks by rate * weight_decay."""

    averages = ("mean", "square")
    # 1 - beta**step for each average: the share of it that has come from gradients.
    numbers = ("mean_share", "square_share")

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        l2: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, clip_norm, l2)
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ValueError(f"Adam: betas must be two numbers, not {betas!r}")
        self.betas = tuple(real(beta, "Adam", "each beta", "[0, 1)") for beta in betas)
        self.epsilon = real(epsilon, "Adam", "epsilon", "(0, inf)")
        self.weight_decay = real(weight_decay, "Adam", "weight_decay")

    def rule(self, rate: Value, numbers: list[Value], dtype: str) -> tuple[Update, list[Value]]:
        (first, second), tiny = self.betas, float(np.finfo(dtype).tiny)
        shares = [x + (1 - beta) * (1 - x) for x, beta in zip(numbers, self.betas, strict=True)]
        root = Ops.sqrt(shares[1])
        # The corrections go into these two, so that an element needs one root and one division.
        stride, floor, kept = (
            stored(convert(each, dtype))
            for each in (rate * root / shares[0], self.epsilon * root, 1 - rate * self.weight_decay)
        )

        def update(weight: Value, grad: Value, mean: Value, square: Value) -> Sequence[Value]:
            mean = _flushed(first * mean + (1 - first) * grad, 2**20 * tiny)
            square = _flushed(second * square + (1 - second) * grad * grad, 2 * tiny)
            weight = weight * kept if self.weight_decay else weight
            return weight - stride * mean / (Ops.sqrt(square) + floor), mean, square

        return update, shares


def _not_finite(_: tuple[int, ...], loss: float) -> ValueError:
    found = "the update is not finite" if math.isfinite(loss) else f"the loss is {loss}"
    return ValueError(
        f"step: {found}, so no weight was changed; scale the data or lower the learning rate"
    )


class Descent:
    """The programs of a first-order optimizer."""

    def __init__(
        self, optimizer: FirstOrder, objective: Objective, memory: Store, clock: Clock
    ) -> None:
        self._optimizer, self._objective, self._clock = optimizer, objective, clock
        write(seed := storage.allocate((), "int64", objective.device), clock.seed)
        write(memory.views["step"], clock.steps)
        state = {**memory.views, "seed": seed}
        self.sweep = objective.sweep("fit", self._update, state, "update")
        self._loss = storage.allocate((), "float64", objective.device)
        self._state = {**objective.store.views, **state}
        self._routine = functools.cache(self._new_routine)
        self.routine = self._routine((("x", "y"), 0))
        self._results, self._is_scaled = (self._loss,), False

    def _update(
        self, state: State, batch: Samples, rate: Value, *, is_checked: bool = False
    ) -> tuple[Value, dict[Any, Value]]:
        optimizer, objective = self._optimizer, self._objective
        operation, count = "step" if is_checked else "fit", batch.x.shape[0]
        # The numbers come first, so that each update can join the product that makes its gradient.
        updates: dict[Any, Value] = {"step": state["step"] + 1}
        numbers = [state[name] for name in optimizer.numbers]
        update, numbers = optimizer.rule(convert(rate, "float64"), numbers, objective.dtype)
        updates.update(zip(optimizer.numbers, numbers, strict=True))
        total, run = objective.total(operation, state, batch, (state["seed"], updates["step"]))
        grads = objective.slopes(operation, state, total, 1 / count)
        if is_checked or optimizer.clip_norm:
            square = sum((Ops.sum_reduce(Ops.sqr(convert(x, "float64"))) for x in grads), 0.0)
        if is_checked:
            length = convert(rate * Ops.sqrt(square), objective.dtype)
            kept = sum(Ops.sum_reduce(each) for each in run.updates.values())
            refuse_where(~(abs(total + length + kept) < math.inf), total, _not_finite)
        if optimizer.clip_norm:
            factor = Ops.min(optimizer.clip_norm / (Ops.sqrt(square) + 1e-6), 1)
            grads = [grad * convert(factor, objective.dtype) for grad in grads]
        for (name, parameter), grad in zip(objective.trained.items(), grads, strict=True):
            keys = [parameter, *(f"{average}.{name}" for average in optimizer.averages)]
            weight, *averages = (state[key] for key in keys)
            grad = grad + optimizer.l2 * weight if optimizer.l2 else grad
            updates.update(zip(keys, update(weight, grad, *averages), strict=True))
        return total, updates | run.updates

    def _new_routine(self, form: Any) -> Routine:
        def build(state: State, rate: Value, *columns: Value) -> Any:
            total, updates = self._update(state, Samples.of(form, columns), rate, is_checked=True)
            return [total / columns[0].shape[0]], updates

        return Routine("step", build, self._state, self._objective.identity(("update", form)))

    def step(self, x: Any, y: Any, weights: Any, lengths: Any) -> float:
        rate, clock = self._optimizer.learning_rate, self._clock
        if type(rate) is not float or not 0 <= rate < math.inf:
            rate = rate_at(rate, clock.steps - clock.first_step)
        inputs: tuple[Any, ...] = rate, unwrap(x), unwrap(y)
        is_plain = weights is None and lengths is None
        if not is_plain or (variant := self.routine.known(inputs)) is None:
            batch = self._batch(x, y, weights, lengths)
            variant = self._routine(batch.form).variant(inputs := (rate, *batch.columns))
        variant.run(inputs, self._results)
        clock.steps += 1
        return float(self._loss if type(self._loss) is np.ndarray else read(self._loss))

    def _batch(self, x: Any, y: Any, weights: Any, lengths: Any) -> Samples:
        """The arrays of a step, on the device."""
        objective = self._objective
        given = as_samples("step", x, y, weights, lengths, objective.model._columns)
        batch = objective.placed("step", replace(given, weights=None))
        if not self._is_scaled:
            if awaiting(objective, Standardize.FROM_STEP):
                objective.checked("step", batch)
                standardize(objective, Rows(batch, np.arange(len(given.x))), Standardize.FROM_STEP)
            self._is_scaled = True
        return (
            batch
            if weights is None
            else replace(batch, weights=objective.weights("step", given.weights))
        )

    def epochs(self, rows: Rows, batch_size: int, shuffle: bool) -> Epoch:
        clock, count = self._clock, -(-rows.count // batch_size)
        table = storage.allocate([count], "float64", self._objective.device)
        run = self.sweep.over(rows, batch_size, table)
        steps, epochs = clock.steps - clock.first_step, clock.epochs - clock.first_epoch
        rates, written = epoch_rates(self._optimizer.learning_rate, steps, epochs, count), None

        def epoch(advance: Callable[[float], None] | None) -> float:
            nonlocal written
            if (found := next(rates)) is not written:
                write(table, written := found)
            if shuffle:
                write(rows.order, shuffled(rows.indices, clock.seed, clock.epochs))
            loss = run(advance) / rows.count
            clock.steps += count
            return loss

        return epoch
