"""`Trainer`: a model, a loss and an optimizer, with how far their training has come."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterable
from typing import Any

from tensorkit.core import storage
from tensorkit.core.arguments import integer
from tensorkit.core.arrays import Array
from tensorkit.core.errors import DTypeError
from tensorkit.nn.building import tentatively
from tensorkit.nn.data import Samples, as_samples
from tensorkit.nn.epochs import run_epochs
from tensorkit.nn.first_order import Adam, Descent
from tensorkit.nn.history import History
from tensorkit.nn.layer import Layer
from tensorkit.nn.losses import as_loss
from tensorkit.nn.moments import awaiting, standardize
from tensorkit.nn.normalization import Standardize
from tensorkit.nn.objective import Objective
from tensorkit.nn.optimizer import Clock, Method, Optimizer
from tensorkit.nn.parameter import Snapshot, Store
from tensorkit.nn.precompute import precomputed, with_features
from tensorkit.nn.progress import progress_bar
from tensorkit.nn.validation import divided

__all__ = ["Trainer"]


class Trainer:
    """Trains `model` in place. `seed` fixes the initial weights, the shuffling and the dropout.

    >>> import numpy as np
    >>> from tensorkit import nn
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> trainer = nn.Trainer(nn.Dense(1), "mse", nn.SGD(0.5), seed=0)
    >>> trainer.fit(x, 3 * x + 1, epochs=30).loss[-1] < 1e-6
    True
    """

    def __init__(
        self,
        model: Layer,
        loss: Any = "mse",
        optimizer: Optimizer | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        if not isinstance(model, Layer):
            raise DTypeError(f"Trainer: the model must be a layer, not {model!r}")
        seed = None if seed is None else integer(seed, "Trainer", "the seed", minimum=0)
        if seed is not None and seed >= 2**63:
            raise ValueError(f"Trainer: the seed must be below 2**63, not {seed}")
        self._model, self._lock = model, threading.RLock()
        self._clock = Clock(int.from_bytes(os.urandom(7)) if seed is None else seed)
        self._programs: tuple[Objective, Method] | None = None
        self._memory: Store | None = None
        self.loss, self.optimizer = loss, Adam() if optimizer is None else optimizer
        # That of the last `fit`, even if it was interrupted.
        self.history: History | None = None
        model._seed = self._clock.seed

    @property
    def model(self) -> Layer:
        return self._model

    @property
    def loss(self) -> Any:
        return self._given_loss

    @loss.setter
    def loss(self, loss: Any) -> None:
        self._loss, self._given_loss, self._programs = as_loss(loss), loss, None

    @property
    def optimizer(self) -> Any:
        """Assigning another one starts it with no memory, at the start of its schedule."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"Trainer: expected an optimizer such as nn.Adam(), not {optimizer!r}")
        self._optimizer, self._programs, self._memory = optimizer, None, None
        self._clock.first_step, self._clock.first_epoch = self.steps, self.epochs

    @property
    def steps(self) -> int:
        """The number of updates so far."""
        return self._clock.steps

    @property
    def epochs(self) -> int:
        """The number of epochs so far."""
        return self._clock.epochs

    def _samples(self, operation: str, x: Any, y: Any, weights: Any, lengths: Any) -> Samples:
        return as_samples(operation, x, y, weights, lengths, self._model._columns)

    def _prepared(self, x: Array) -> tuple[Objective, Method]:
        if self._programs is None or self._programs[0].revision.is_stale():
            self._model.build(x, seed=self._clock.seed)
            objective = Objective(self._model, self._loss, self._optimizer)
            if not objective.trained:
                raise ValueError(f"Trainer: {self._model!r} has no parameter to train")
            specs, memory = self._optimizer.memory(objective), self._memory
            device = "cpu" if self._optimizer.is_on_host else objective.device
            if memory is None or specs != memory.specs:
                memory = Store(specs, device)
            self._memory = memory.on(device)
            self._programs = objective, self._optimizer.method(objective, self._memory, self._clock)
        return self._programs

    def step(self, x: Any, y: Any, sample_weight: Any = None, *, lengths: Any = None) -> float:
        """One update on this batch. Gives its loss before the update.

        If that or the update is not finite, it raises `ValueError` and changes nothing.
        """
        with self._lock:
            programs = self._programs
            if programs is None or programs[0].revision.is_stale():
                with tentatively(self._model, x):
                    method = self._prepared(self._samples("step", x, y, None, lengths).x)[1]
                    return method.step(x, y, sample_weight, lengths)
            return programs[1].step(x, y, sample_weight, lengths)

    def evaluate(self, x: Any, y: Any, sample_weight: Any = None, *, lengths: Any = None) -> float:
        """The mean loss on this data, outside training."""
        samples = self._samples("evaluate", x, y, sample_weight, lengths)
        with self._lock, tentatively(self._model, x):
            objective = self._prepared(samples.x)[0]
            rows = objective.rows("evaluate", objective.checked("evaluate", samples))
            return objective.evaluator(rows)()

    def explain(self, x: Any, y: Any, *, batch_size: int = 32, lengths: Any = None) -> str:
        """The kernels and the memory plan of one step of `fit` with SGD or Adam."""
        samples = self._samples("explain", x, y, None, lengths)
        with self._lock, tentatively(self._model, x):
            objective, method = self._prepared(samples.x)
            if not isinstance(method, Descent):
                raise ValueError(f"explain: an iteration of {self._optimizer!r} is not one program")
            rows = objective.rows(
                "explain", precomputed(self._model, objective.checked("explain", samples))
            )
            size = min(integer(batch_size, "explain", "batch_size", minimum=1), rows.count)
            table = storage.allocate([-(-rows.count // size)], "float64", objective.device)
            return method.sweep.variant(rows, size, size, table).plan.explain()

    def fit(
        self,
        x: Any,
        y: Any,
        *,
        epochs: int = 100,
        batch_size: int | None = 32,
        shuffle: bool = True,
        validation: Any = None,
        patience: int | None = None,
        sample_weight: Any = None,
        lengths: Any = None,
        validation_lengths: Any = None,
        progress: bool = True,
    ) -> History:
        """Trains for `epochs` more epochs. A `batch_size` of `None` is the full batch.

        `validation` is `(x, y)`, `(x, y, sample_weight)`, or the share of the rows to set aside.
        With `patience` it stops after that many epochs without a better validation loss, or
        training loss if there is none, and in any case ends with the best weights.

        Series of unequal lengths come padded and with their lengths, or in a list.
        """
        epochs = integer(epochs, "fit", "epochs", minimum=0)
        if patience is not None:
            patience = integer(patience, "fit", "patience", minimum=1)
        samples = self._samples("fit", x, y, sample_weight, lengths)
        size = len(samples.x) if batch_size is None else batch_size
        size = integer(size, "fit", "batch_size", minimum=1)
        with self._lock:
            with tentatively(self._model, x):
                objective, method = self._prepared(samples.x)
                rows, held = divided(
                    objective, samples, validation, validation_lengths, self._clock.seed
                )
                will_change = awaiting(objective, Standardize.FROM_FIT)
                before = Snapshot(objective.store) if will_change else Snapshot()
                try:
                    standardize(objective, rows, Standardize.FROM_FIT)
                    rows, held = with_features(self._model, rows, held)
                    epoch = method.epochs(rows, size, bool(shuffle))
                except BaseException:
                    before.restore()
                    raise
            self.history = history = History()
            with progress_bar(epochs, progress) as bar:
                assert self._memory is not None
                validate = objective.evaluator(held) if held else None
                history.reason = run_epochs(
                    objective,
                    self._memory,
                    self._clock,
                    history,
                    epoch=epoch,
                    validate=validate,
                    epochs=epochs,
                    patience=patience,
                    bar=bar,
                )
        if history.reason == "diverged":
            warnings.warn(
                f"fit: training diverged in epoch {history.epochs + 1}, which was undone; "
                "scale the data, lower the learning rate or set clip_norm",
                RuntimeWarning,
                stacklevel=2,
            )
        return history

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model and all that is needed to go on training it. See `load`."""
        from tensorkit.nn.saving import save

        with self._lock:
            save(path, self._model, self)

    @staticmethod
    def load(path: str | os.PathLike[str], *, custom: Iterable[Any] = ()) -> Trainer:
        """The trainer that `save` wrote, on the CPU. `custom` is as for `nn.load`."""
        from tensorkit.nn.saving import load_trainer

        return load_trainer(path, custom)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_programs": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __repr__(self) -> str:
        return f"Trainer({self._model!r}, {self._loss.name!r}, {self._optimizer!r})"
