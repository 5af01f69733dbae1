"""`Network`: a stack of dense layers, with its data and the NumPy reference for training it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

__all__ = ["DECAYS", "EPSILON", "RATE", "Model", "Network", "Weights"]

# Adam's settings, which are the defaults of every contestant.
RATE, DECAYS, EPSILON = 1e-3, (0.9, 0.999), 1e-8

# Each layer's (inputs, outputs) matrix followed by its bias.
Weights = list[np.ndarray]


class Model:
    """What the networks share. `data` gives the inputs, the targets and any more that a row has.

    Each defines that, `flops`, `initial_weights`, `outputs`, `loss_at` and `loss_and_gradient`.
    """

    loss: str
    initial_weights: Callable[[], Weights]
    loss_and_gradient: Callable[..., tuple[float, Weights]]

    def _loss_and_slope(self, z: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
        if self.loss == "mse":
            return np.mean((z - y) ** 2), 2 * (z - y) / z.size
        if self.loss == "binary_cross_entropy":
            softplus = np.logaddexp(0, z)
            return np.mean(softplus - y * z), (np.exp(z - softplus) - y) / z.size
        logs = z - np.logaddexp.reduce(z, 1, keepdims=True)
        is_label = y[:, None] == np.arange(z.shape[1])
        return -np.mean(logs[is_label]), (np.exp(logs) - is_label) / len(z)

    def trained(self, data: Sequence[np.ndarray], batch: int, epochs: int) -> Weights:
        """The weights after Adam has run in float64 over unshuffled batches."""
        weights = [each.astype(np.float64) for each in self.initial_weights()]
        moments = [np.zeros((2, *each.shape)) for each in weights]
        for count, start in enumerate(list(range(0, len(data[0]), batch)) * epochs, 1):
            rows = slice(start, start + batch)
            _, grads = self.loss_and_gradient(weights, *(each[rows] for each in data))
            first, second = (1 - decay**count for decay in DECAYS)
            for weight, (mean, square), grad in zip(weights, moments, grads, strict=True):
                mean += (1 - DECAYS[0]) * (grad - mean)
                square += (1 - DECAYS[1]) * (grad * grad - square)
                weight -= RATE / first * mean / (np.sqrt(square / second) + EPSILON)
        return weights


@dataclass(frozen=True)
class Network(Model):
    """`widths` starts with that of the input. The last layer has no activation."""

    widths: Sequence[int]
    loss: str = "cross_entropy"
    activation: str = "relu"

    def __str__(self) -> str:
        return "-".join(map(str, self.widths))

    def flops(self, rows: int, *, trains: bool) -> int:
        """Of the products. Training adds two a layer, less the gradient of the network's input."""
        sizes = [inputs * outputs for inputs, outputs in pairwise(self.widths)]
        return 2 * rows * (3 * sum(sizes) - sizes[0] if trains else sum(sizes))

    def initial_weights(self) -> Weights:
        """Glorot-uniform and the same in every process. So are the biases, lest one be ignored."""
        random, weights = np.random.default_rng(0), []
        for shape in pairwise(self.widths):
            limit = np.sqrt(6 / sum(shape))
            weights += [random.uniform(-limit, limit, size) for size in (shape, shape[1])]
        return [each.astype(np.float32) for each in weights]

    def data(self, rows: int, random: np.random.Generator) -> list[np.ndarray]:
        """Noisy targets, so that no amount of training makes the gradients vanish."""
        inputs, outputs = self.widths[0], self.widths[-1]
        x = random.standard_normal((rows, inputs), np.float32)
        scores = np.einsum("ij,jk->ik", x, random.normal(0, inputs**-0.5, (inputs, outputs)))
        scores += random.normal(0, 0.5, scores.shape)
        if self.loss == "cross_entropy":
            return [x, scores.argmax(1)]
        return [x, (scores if self.loss == "mse" else scores > 0).astype(np.float32)]

    def layers(self, weights: Weights, x: np.ndarray) -> list[np.ndarray]:
        """The input and the output of every layer, in float64."""
        values = [x.astype(np.float64, copy=False)]
        for index in range(0, len(weights), 2):
            z = values[-1] @ weights[index] + weights[index + 1]
            if index + 2 < len(weights):
                z = np.maximum(z, 0) if self.activation == "relu" else np.tanh(z)
            values.append(z)
        return values

    def outputs(self, weights: Weights, x: np.ndarray) -> np.ndarray:
        return self.layers(weights, x)[-1]

    def loss_at(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> float:
        return self._loss_and_slope(self.outputs(weights, x), y)[0]

    def loss_and_gradient(
        self, weights: Weights, x: np.ndarray, y: np.ndarray
    ) -> tuple[float, Weights]:
        *inputs, z = self.layers(weights, x)
        (loss, grad), grads = self._loss_and_slope(z, y), []
        for layer, value in reversed(list(enumerate(inputs))):
            grads[:0] = value.T @ grad, grad.sum(0)
            if layer:
                grad = np.dot(grad, weights[2 * layer].T)
                grad *= value > 0 if self.activation == "relu" else 1 - value * value
        return loss, grads
