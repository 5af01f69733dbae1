"""The containers and the layers for rows of features, with the checks that all layers share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorkit.core.arguments import integer, real
from tensorkit.core.dtypes import FLOATS, DTypeLike
from tensorkit.core.errors import BoundsError, DTypeError
from tensorkit.core.shape import Shape
from tensorkit.graph.function import function
from tensorkit.graph.primitives import convert, refuse_where
from tensorkit.graph.trace import Value
from tensorkit.nn.layer import Layer
from tensorkit.nn.passes import watched
from tensorkit.operators.movement import gather
from tensorkit.operators.ops import Ops
from tensorkit.operators.reductions import log_softmax, softmax
from tensorkit.operators.scalar import SCALAR_OPS

__all__ = [
    "Activation",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "PReLU",
    "Residual",
    "Sequential",
]

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    **{n: op for n, op in SCALAR_OPS.items() if op.formula.arity == 1 and hasattr(Ops, n)},
    "softmax": softmax,
    "log_softmax": log_softmax,
}


def as_activation(operation: str, given: Any) -> Callable[[Any], Any]:
    if isinstance(given, type):
        raise DTypeError(f"{operation}: got the class {given.__name__}; call it to make a layer")
    if callable(given):
        return given  # type: ignore[no-any-return]
    if not isinstance(given, str) or given not in ACTIVATIONS:
        raise ValueError(
            f"{operation}: there is no activation {given!r}; use a function, a layer or one of "
            f"{', '.join(ACTIVATIONS)}"
        )
    return ACTIVATIONS[given]


def activated(layer: str, activation: Any, x: Any) -> Any:
    """`x` after any activation, which knows no lengths even if its layer does."""
    return x if activation is None else watched(layer, as_activation(layer, activation), x)


def channels(layer: Layer, shape: Shape) -> int:
    if len(shape) < 2 or not shape[-1]:
        raise ValueError(
            f"{type(layer).__name__}: needs inputs of shape (batch, ..., channels), but a sample "
            f"has shape {tuple(shape[1:])}; use x[:, None] for one channel, or x[None] for one row"
        )
    return shape[-1]


def series_channels(layer: Layer, shape: Sequence[int]) -> int:
    if len(shape) != 3 or not (shape[1] and shape[2]):
        raise ValueError(
            f"{type(layer).__name__}: needs inputs of shape (batch, steps, channels), but a sample "
            f"has shape {tuple(shape[1:])}; use x[..., None] for one channel, x[None] for one "
            "series, or sequences=True in a recurrent layer before it"
        )
    return shape[2]


@function
def _refuse_short(lengths: Value, *, message: str, shortest: int) -> tuple[()]:
    refuse_where(lengths < shortest, lengths, lambda _, n: ValueError(f"{message} {n}"))
    return ()


def require_steps(layer: Layer, x: Any, shortest: int) -> None:
    message = f"{type(layer).__name__}: a window needs {shortest} steps, but a series there has"
    if x.shape[1] < shortest:
        raise ValueError(f"{message} {x.shape[1]}")
    if shortest > 1 and (lengths := layer.lengths(x)) is not None:
        _refuse_short(lengths, message=message, shortest=shortest)


class Sequential(Layer):
    """Its layers, one after the other. A function of one tensor may stand for a layer."""

    def __init__(self, *layers: Any, dtype: DTypeLike = None) -> None:
        super().__init__(dtype=dtype)
        if len(layers) == 1 and isinstance(layers[0], list | tuple):
            layers = tuple(layers[0])
        self.layers = tuple(x if isinstance(x, Layer) else Activation(x) for x in layers)

    @property
    def keeps_dtype(self) -> bool:  # type: ignore[override]
        return next((each.keeps_dtype for each in self.layers if not each._only_rearranges), False)

    def _members(self) -> list[tuple[Any, Any]]:
        others = [each for each in super()._members() if each[0] != "layers"]
        return [*enumerate(self.layers), *others]

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: Any) -> Any:
        """One layer, or a model that shares a slice of them."""
        if not isinstance(index, slice):
            return self.layers[index]
        part = Sequential(*self.layers[index], dtype=self._dtype)
        part._input = part.layers[0]._input if part.layers else None
        return part


class Residual(Sequential):
    """x plus what its layers make of x."""

    keeps_dtype = False

    def forward(self, x: Any) -> Any:
        change = super().forward(x)
        if change.shape != x.shape:
            raise ValueError(
                f"Residual: its layers turn shape {tuple(x.shape)} into {tuple(change.shape)}; "
                "they must keep it"
            )
        return x + change


class Activation(Layer):
    """A function of one tensor, or the name of one of `Ops`, "softmax" or "log_softmax"."""

    def __init__(self, activation: Any, *, dtype: DTypeLike = None) -> None:
        super().__init__(dtype=dtype)
        as_activation("Activation", activation)
        self.activation = activation

    def forward(self, x: Any) -> Any:
        return as_activation("Activation", self.activation)(x)


class Dense(Layer):
    """activation(x @ weight + bias) over the last axis, from Glorot-uniform weights and zeros."""

    _structural = "units", "use_bias"

    def __init__(
        self, units: int, activation: Any = None, *, use_bias: bool = True, dtype: DTypeLike = None
    ) -> None:
        super().__init__(dtype=dtype)
        if activation is not None:
            as_activation("Dense", activation)
        self.units = integer(units, "Dense", "units", minimum=1)
        self.activation, self.use_bias = activation, bool(use_bias)

    def setup(self, shape: Shape) -> None:
        self.weight = self.parameter((channels(self, shape), self.units))
        if self.use_bias:
            self.bias = self.parameter(self.units, 0)

    def forward(self, x: Any) -> Any:
        y = x @ self.weight + self.bias if self.use_bias else x @ self.weight
        return activated("Dense", self.activation, y)


class PReLU(Layer):
    """x where it is positive, else slope * x, with a learned slope for each channel or for all."""

    _structural = ("shared",)

    def __init__(
        self, initial: float = 0.25, *, shared: bool = False, dtype: DTypeLike = None
    ) -> None:
        super().__init__(dtype=dtype)
        self.initial = real(initial, "PReLU", "the initial slope", "(-inf, inf)")
        self.shared = bool(shared)

    def setup(self, shape: Shape) -> None:
        self.slope = self.parameter(1 if self.shared else channels(self, shape), self.initial)

    def forward(self, x: Any) -> Any:
        return Ops.prelu(x, self.slope)


class Dropout(Layer):
    """While training, zeroes each element with probability `rate` and scales the rest up."""

    def __init__(self, rate: float = 0.5, *, dtype: DTypeLike = None) -> None:
        super().__init__(dtype=dtype)
        self.rate = real(rate, "Dropout", "the rate", "[0, 1)")

    def forward(self, x: Any) -> Any:
        if not (self.training and real(self.rate, "Dropout", "the rate", "[0, 1)")):
            return x
        return Ops.if_then_else(self.uniform(x.shape) >= self.rate, x * (1 / (1 - self.rate)), 0)


@function
def _look_up(table: Value, indices: Value) -> Any:
    count = table.shape[0]

    def error(_: tuple[int, ...], index: Any) -> BoundsError:
        return BoundsError(f"Embedding: index {index} is not a whole number from 0 to {count - 1}")

    if indices.node.dtype == "float32" and count > 2**24:
        raise DTypeError(f"Embedding: float32 cannot tell {count} indices apart; pass integers")
    whole = convert(indices, "int64") if indices.node.dtype in (*FLOATS, "bool") else indices
    refuse_where((whole < 0) | (whole >= count) | (whole != indices), indices, error)
    return gather(table, whole, 0)


class Embedding(Layer):
    """A learned vector of `units` for each index below `count`, as a new last axis."""

    keeps_dtype = True
    _structural = "count", "units"

    def __init__(self, count: int, units: int, *, dtype: DTypeLike = None) -> None:
        super().__init__(dtype=dtype)
        self.count = integer(count, "Embedding", "the count", minimum=1)
        self.units = integer(units, "Embedding", "units", minimum=1)

    def setup(self, shape: Shape) -> None:
        self.weight = self.parameter((self.count, self.units), "normal")

    def accepts(self, shape: tuple[int, ...], built_for: tuple[int, ...]) -> bool:
        return True

    def forward(self, x: Any) -> Any:
        return self.with_lengths(_look_up(self.weight, x), self.lengths(x))


class Flatten(Layer):
    """Each sample as one row."""

    keeps_dtype = _only_rearranges = True

    def forward(self, x: Any) -> Any:
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))
