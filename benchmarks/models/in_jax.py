"""The network in JAX, under `jit` and with the weights and Adam's state donated."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from benchmarks.case import Run
from benchmarks.entries import dispatch_in_place, jax_entry
from benchmarks.models import series_in_jax
from benchmarks.models.network import DECAYS, EPSILON, RATE, Model, Network, Weights
from benchmarks.models.series import Series

__all__ = ["Learner", "predictors"]


@contextlib.contextmanager
def _in_float32() -> Iterator[None]:
    """Other rows enable 64 bits, which slow shuffling, and a GPU would round products to tf32."""
    with jax.enable_x64(False), jax.default_matmul_precision("highest"):
        yield


def _forward(network: Network, weights: list[Any], x: Any) -> Any:
    *hidden, (matrix, bias) = zip(weights[::2], weights[1::2], strict=True)
    for layer in hidden:
        x = getattr(jax.nn, network.activation)(x @ layer[0] + layer[1])
    return x @ matrix + bias


def _objective(
    network: Model, variant: str, weights: list[Any], x: Any, y: Any, *lengths: Any
) -> Any:
    if isinstance(network, Series):
        z = series_in_jax.forward(network, variant, weights, x, *lengths)
    else:
        z = _forward(network, weights, x)
    if network.loss == "mse":
        return jnp.mean((z - y) ** 2)
    if network.loss == "binary_cross_entropy":
        return jnp.mean(jax.nn.softplus(z) - y * z)
    return -jnp.sum(jax.nn.log_softmax(z) * jax.nn.one_hot(y, z.shape[1], dtype=z.dtype)) / len(z)


def _step(objective: Callable[..., Any], state: Any, batch: Any) -> tuple[Any, Any]:
    weights, means, squares, count = state
    loss, grads = jax.value_and_grad(objective)(weights, *batch)
    (first, second), count = DECAYS, count + 1
    rate, scale = RATE / (1 - first**count), 1 / (1 - second**count)
    means = jax.tree.map(lambda mean, grad: first * mean + (1 - first) * grad, means, grads)
    squares = jax.tree.map(lambda old, grad: second * old + (1 - second) * grad**2, squares, grads)
    weights = [
        weight - rate * mean / (jnp.sqrt(square * scale) + EPSILON)
        for weight, mean, square in zip(weights, means, squares, strict=True)
    ]
    return (weights, means, squares, count), loss


def _scan(
    objective: Callable[..., Any], batch: int, state: Any, data: Any, order: Any
) -> tuple[Any, Any]:
    def step(state: Any, rows: Any) -> tuple[Any, Any]:
        return _step(objective, state, [each[rows] for each in data])

    whole = len(order) // batch * batch
    state, losses = jax.lax.scan(step, state, order[:whole].reshape(-1, batch))
    if whole < len(order):
        state, last = step(state, order[whole:])
        losses = jnp.append(losses, last)
    return state, losses.mean()


class Learner:
    """An epoch is a "scan", a "scan, shuffled by NumPy", or with neither a call a step."""

    @_in_float32()
    def __init__(
        self, network: Model, data: list[Any], batch: int, device: str, variant: str
    ) -> None:
        if device == "cpu":
            dispatch_in_place(jax)
        weights = network.initial_weights()
        zeros = [[np.zeros_like(each) for each in weights] for _ in DECAYS]
        self._state = jax.device_put((weights, *zeros, np.zeros((), np.float32)), may_alias=False)
        self._host, self._data = data, jax.device_put(data)
        self._batch, self._variant, self._random = batch, variant, np.random.default_rng(0)
        objective = partial(_objective, network, variant)
        scan = partial(_scan, objective, batch)

        def shuffled_scan(state: Any, data: Any, seed: Any, shuffle: Any) -> tuple[Any, Any]:
            """`shuffle` is traced, so that the program that is checked is the one timed."""
            rows = jnp.arange(len(data[0]))
            shuffled = jax.random.permutation(jax.random.key(seed), rows)
            return scan(state, data, jnp.where(shuffle, shuffled, rows))

        self._step, self._scan, self._shuffled_scan = (
            jax.jit(function, donate_argnums=0)
            for function in (partial(_step, objective), scan, shuffled_scan)
        )

    def _batches(self, order: np.ndarray) -> Iterator[list[np.ndarray]]:
        for start in range(0, len(order), self._batch):
            yield [each[order[start : start + self._batch]] for each in self._host]

    def _update(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._state, loss = function(self._state, *arguments)
        return loss

    def _epoch(self, shuffle: bool) -> Any:
        if "scan" in self._variant and "NumPy" not in self._variant:
            seed = self._random.integers(1 << 30, dtype=np.int32)
            return self._update(self._shuffled_scan, self._data, seed, shuffle)
        order = np.arange(len(self._host[0]), dtype=np.int32)
        if shuffle:
            self._random.shuffle(order)
        if "scan" in self._variant:
            return self._update(self._scan, self._data, order)
        return np.mean([float(self._update(self._step, each)) for each in self._batches(order)])

    @_in_float32()
    def fit(self, epochs: int, shuffle: bool) -> list[float]:
        losses = [self._epoch(shuffle) for _ in range(epochs)]
        return [float(loss) for loss in losses]

    @_in_float32()
    def stepper(self) -> Callable[[], list[float]]:
        batches = jax.device_put(list(self._batches(np.arange(len(self._host[0])))))
        return _in_float32()(lambda: [float(self._update(self._step, each)) for each in batches])

    def weights(self) -> Weights:
        return [np.array(each) for each in self._state[0]]


def predictors(network: Network, x: np.ndarray, _: str) -> Iterator[Run]:
    """The weights are constants of the program, so a call has one argument to dispatch."""
    entry = jax_entry(lambda _: partial(_forward, network, network.initial_weights()))
    yield from entry(x, out=np.empty((len(x), network.widths[-1]), np.float32))
