"""The layers that carry a state along a series."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkit.core.arguments import integer
from tensorkit.core.dtypes import DTypeLike
from tensorkit.core.nesting import flatten
from tensorkit.core.shape import Shape
from tensorkit.graph.function import function
from tensorkit.graph.primitives import filled
from tensorkit.graph.trace import Value
from tensorkit.nn.layer import Layer
from tensorkit.nn.layers import series_channels
from tensorkit.nn.passes import watched
from tensorkit.operators.ops import Ops
from tensorkit.operators.scan import recur

__all__ = ["GRU", "LSTM", "Recurrent"]


@function
def _zeros(x: Value, *, units: int, dtype: str) -> Value:
    return filled(x, 0, (x.shape[0], units), dtype)


class Recurrent(Layer):
    """Define `cell`. Gives the state after the last real step, or with `sequences` after each.

    With `reverse` it goes from the last real step to the first.

    >>> class Sum(Recurrent):
    ...     def cell(self, state, x):
    ...         return state + x
    >>> Sum(1).predict([[[1], [2]], [[5]]])
    array([[3.],
           [5.]], dtype=float32)
    """

    _structural = ("units",)

    def __init__(
        self, units: int, *, sequences: bool = False, reverse: bool = False, dtype: DTypeLike = None
    ) -> None:
        super().__init__(dtype=dtype)
        self.units = integer(units, type(self).__name__, "units", minimum=1)
        self.sequences, self.reverse = bool(sequences), bool(reverse)

    def initial_state(self, x: Any) -> Any:
        """Zeros of shape (batch, units). Of a tuple of tensors, the first is the layer's output."""
        return _zeros(x, units=self.units, dtype=self._dtype)

    def cell(self, state: Any, x: Any) -> Any:
        """The state after a step `x`, of shape (batch, channels)."""
        raise NotImplementedError(f"{type(self).__name__}: a recurrent layer must define cell")

    def forward(self, x: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            state = self.cell(state, x)
            return state, flatten(state)[0][0] if self.sequences else None

        series_channels(self, x.shape)
        lengths = self.lengths(x)
        first, is_total = watched(type(self).__name__, self.initial_state, x), self._is_built_in()
        state, outputs = recur(step, first, x, lengths, self.reverse, is_total=is_total)
        if self.sequences:
            return self.with_lengths(outputs, lengths)
        return self.with_lengths(flatten(state)[0][0], None)


class _Gated(Recurrent):
    def _set_up_gates(self, shape: Shape, gates: int) -> None:
        width = gates * self.units
        self.weight = self.parameter((series_channels(self, shape), width), self._uniform())
        self.recurrent_weight = self.parameter((self.units, width), self._uniform())
        self.bias = self.parameter(width, self._uniform())

    def _uniform(self) -> Callable[..., Any]:
        bound = self.units**-0.5
        return lambda random, shape: random.uniform(-bound, bound, shape)

    def _gates(self, x: Any, count: int) -> list[Any]:
        return [x[:, gate * self.units : (gate + 1) * self.units] for gate in range(count)]


class LSTM(_Gated):
    """With PyTorch's gates: `weight` and `recurrent_weight` are the transposes of its two, and
    `bias` is the sum of its biases."""

    def setup(self, shape: Shape) -> None:
        self._set_up_gates(shape, 4)

    def initial_state(self, x: Any) -> Any:
        return (super().initial_state(x),) * 2

    def cell(self, state: Any, x: Any) -> Any:
        hidden, memory = state
        sums = x @ self.weight + self.bias + hidden @ self.recurrent_weight
        admit, keep, candidate, show = self._gates(sums, 4)
        memory = Ops.sigmoid(keep) * memory + Ops.sigmoid(admit) * Ops.tanh(candidate)
        return Ops.sigmoid(show) * Ops.tanh(memory), memory


class GRU(_Gated):
    """With PyTorch's gates: `weight` and `recurrent_weight` are the transposes of its two, and
    `bias` and `recurrent_bias` are its biases."""

    def setup(self, shape: Shape) -> None:
        self._set_up_gates(shape, 3)
        self.recurrent_bias = self.parameter(3 * self.units, self._uniform())

    def cell(self, state: Any, x: Any) -> Any:
        new = self._gates(x @ self.weight + self.bias, 3)
        old = self._gates(state @ self.recurrent_weight + self.recurrent_bias, 3)
        reset, keep = (Ops.sigmoid(new[gate] + old[gate]) for gate in (0, 1))
        candidate = Ops.tanh(new[2] + reset * old[2])
        return candidate + keep * (state - candidate)
