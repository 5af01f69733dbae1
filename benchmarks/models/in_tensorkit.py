"""The network in tensorkit, on its defaults and through its public calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tensorkit as tk
from benchmarks.case import Run
from benchmarks.models.network import RATE, Model, Network, Weights
from benchmarks.models.series import Series
from tensorkit import nn

__all__ = ["Learner", "built", "predictors", "solver"]


def _fill(model: Any, weights: Weights) -> None:
    for view, array in zip(model.parameters().values(), weights, strict=True):
        view.fill(array)


def _weights(model: Any) -> Weights:
    return [np.array(view.numpy()) for view in model.parameters().values()]


def _series_body(network: Series) -> list[Any]:
    units = network.units
    if network.kind == "Conv1d":
        return [*(nn.Conv1d(units, network.size, "relu") for _ in range(2)), nn.MeanPool()]
    if network.kind != "attention":
        return [getattr(nn, network.kind)(units)]
    return [
        nn.Dense(units),
        nn.Residual(nn.MultiHeadAttention(network.heads, causal=network.is_causal)),
        nn.LayerNorm(),
        nn.Residual(nn.Dense(2 * units, "relu"), nn.Dense(units)),
        nn.LayerNorm(),
        nn.MeanPool(),
    ]


def built(network: Model, x: np.ndarray, *front: Any) -> Any:
    """With its initial weights, after the layers in `front`, which have none."""
    if isinstance(network, Series):
        layers, outputs = _series_body(network), network.classes
    else:
        _, *hidden, outputs = network.widths
        layers = [nn.Dense(units, network.activation) for units in hidden]
    model = nn.Sequential(*front, *layers, nn.Dense(outputs))
    model.build(x, seed=0)
    _fill(model, network.initial_weights())
    return model


class Learner:
    def __init__(self, network: Model, data: list[Any], batch: int, device: str, _: str) -> None:
        self._model, self._data, self._batch = built(network, data[0]), data, batch
        if device != "cpu":
            self._model.to(device)
            self._data = [tk.view(each).to(device) for each in data]
        self._trainer = nn.Trainer(self._model, loss=network.loss, optimizer=nn.Adam(RATE), seed=0)

    def fit(self, epochs: int, shuffle: bool) -> list[float]:
        options = {"batch_size": self._batch, "shuffle": shuffle, "progress": False}
        x, y, lengths = (*self._data, None)[:3]
        return self._trainer.fit(x, y, lengths=lengths, epochs=epochs, **options).loss

    def stepper(self) -> Callable[[], list[float]]:
        cuts = range(self._batch, len(self._data[0]), self._batch)
        batches = list(zip(*(np.split(each, cuts) for each in self._data), strict=True))
        return lambda: [self._trainer.step(x, y) for x, y in batches]

    def weights(self) -> Weights:
        return _weights(self._model)


def predictors(network: Network, x: np.ndarray, _: str) -> Iterator[Run]:
    model = built(network, x)
    yield Run(lambda: model.predict(x))


def solver(network: Network, x: Any, y: Any, method: str, _: str) -> Callable[[int], Weights]:
    """Each call makes a new model and a new trainer."""
    optimizer = nn.LBFGS if method == "L-BFGS" else nn.LevenbergMarquardt

    def solve(iterations: int) -> Weights:
        model = built(network, x)
        trainer = nn.Trainer(model, loss=network.loss, optimizer=optimizer(), seed=0)
        trainer.fit(x, y, epochs=iterations, progress=False)
        return _weights(model)

    return solve
