"""`Series`: a classifier of series, with its data and the NumPy reference for training it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.models import layers
from benchmarks.models.network import Model, Weights

__all__ = ["Series"]

_GATES = {"LSTM": 4, "GRU": 3}
_PIECE = 32


@dataclass(frozen=True)
class Series(Model):
    """A body of one `kind`, and then a dense layer. The weights are laid out as in tensorkit.

    "LSTM" and "GRU" give their last state. "Conv1d" is two layers of `units` filters with ReLU, and
    a mean over the steps. "attention" is a dense layer to `units` channels, one transformer block
    that normalizes after each residual, and that mean. If it `is_ragged`, its data ends with the
    lengths of the series, which only the recurrent kinds take.
    """

    kind: str
    units: int
    steps: int
    size: int = 5
    heads: int = 4
    is_causal: bool = False
    is_ragged: bool = False
    channels: int = 12
    classes: int = 9
    loss: str = "cross_entropy"

    def __str__(self) -> str:
        bodies = {
            "Conv1d": f"Conv1d of {self.units} filters of size {self.size}",
            "attention": f"{'causal ' * self.is_causal}attention of width {self.units}",
        }
        body = bodies.get(self.kind, f"{self.kind} of {self.units} units")
        steps = f"{self._shortest} to {self.steps} unequal" if self.is_ragged else self.steps
        return f"{body}, {steps} steps"

    @property
    def _shortest(self) -> int:
        return max(1, self.steps // 4) if self.is_ragged else self.steps

    def _shapes(self) -> list[tuple[int, ...]]:
        def affine(*shape: int) -> list[tuple[int, ...]]:
            return [shape, shape[-1:]]

        channels, units = self.channels, self.units
        if self.kind == "Conv1d":
            body = affine(self.size, channels, units) + affine(self.size, units, units)
        elif self.kind == "attention":
            body = affine(channels, units) + affine(units, 3 * units) + affine(units, units)
            body += affine(units) + affine(units, 2 * units) + affine(2 * units, units)
            body += affine(units)
        else:
            width = _GATES[self.kind] * units
            body = [(channels, width), *affine(units, width), *[(width,)] * (self.kind == "GRU")]
        return body + affine(units, self.classes)

    def flops(self, rows: int, *, trains: bool) -> int:
        """Of the products, without those of padding or of scores that a causal mask hides."""
        *sizes, last = (math.prod(shape) for shape in self._shapes() if len(shape) > 1)
        steps = [(self._shortest + self.steps) / 2] * len(sizes)
        if self.kind == "Conv1d":
            steps = [self.steps - layer * (self.size - 1) for layer in (1, 2)]
        products = [size * count for size, count in zip(sizes, steps, strict=True)] + [last]
        if self.kind == "attention":
            seen = (self.steps + 1) / 2 if self.is_causal else self.steps
            products.append(2 * self.units * self.steps * seen)
        return round(2 * rows * (3 * sum(products) - products[0] if trains else sum(products)))

    def initial_weights(self) -> Weights:
        """Within 1 / sqrt(inputs), and near one for the scales of the two normalizations."""
        random, weights = np.random.default_rng(0), []
        for shape in self._shapes():
            limit = (math.prod(shape[:-1]) if len(shape) > 1 else self.units) ** -0.5
            weights.append(random.uniform(-limit, limit, shape).astype(np.float32))
        for scale in (6, 12) if self.kind == "attention" else ():
            weights[scale] += 1
        return weights

    def data(self, rows: int, random: np.random.Generator) -> list[np.ndarray]:
        """Noise about a level that is the series' own, and from which its noisy label follows."""
        levels = random.standard_normal((rows, 1, self.channels), np.float32)
        x = levels + random.standard_normal((rows, self.steps, self.channels), np.float32)
        directions = random.normal(0, self.channels**-0.5, (self.channels, self.classes))
        scores = np.einsum("ij,jk->ik", levels[:, 0], directions)
        y = (scores + random.normal(0, 0.5, scores.shape)).argmax(1)
        lengths = random.integers(self._shortest, self.steps + 1, rows)
        return [x, y, lengths] if self.is_ragged else [x, y]

    def _pass(self, weights: Weights, x: np.ndarray, lengths: Any = None) -> layers.Pass:
        if self.kind == "Conv1d":
            body = [*[layers.convolution, layers.relu] * 2, layers.mean]
        elif self.kind == "attention":
            mixing = layers.residual(
                layers.dense, layers.attention(self.heads, self.is_causal), layers.dense
            )
            widening = layers.residual(layers.dense, layers.relu, layers.dense)
            body = [layers.dense, mixing, layers.norm, widening, layers.norm, layers.mean]
        else:
            ends = np.full(len(x), self.steps) if lengths is None else lengths.astype(int)
            body = [layers.lstm if self.kind == "LSTM" else layers.gru, layers.step(ends - 1)]
        return layers.chain(*body, layers.dense)(iter(weights), x.astype(np.float64, copy=False))

    def outputs(self, weights: Weights, x: np.ndarray, *lengths: Any) -> np.ndarray:
        """In pieces, since a pass keeps all that its gradient would need."""
        cuts = range(_PIECE, len(x), _PIECE)
        pieces = zip(*(np.split(each, cuts) for each in (x, *lengths)), strict=True)
        return np.concatenate([self._pass(weights, *piece)[0] for piece in pieces])

    def loss_at(self, weights: Weights, x: np.ndarray, y: np.ndarray, *lengths: Any) -> float:
        return self._loss_and_slope(self.outputs(weights, x, *lengths), y)[0]

    def loss_and_gradient(
        self, weights: Weights, x: np.ndarray, y: np.ndarray, *lengths: Any
    ) -> tuple[float, Weights]:
        z, backward = self._pass(weights, x, *lengths)
        loss, grad = self._loss_and_slope(z, y)
        return loss, backward(grad)[1:]
