"""Losses. Each gives a value for every element or sample, of which training takes the mean."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkit.core.arguments import real
from tensorkit.core.dtypes import FLOATS
from tensorkit.core.errors import BoundsError, DTypeError
from tensorkit.graph.node import Map, ancestors
from tensorkit.graph.primitives import convert, positions, refuse_where
from tensorkit.graph.trace import Value
from tensorkit.nn.component import Component
from tensorkit.nn.data import place, require_finite
from tensorkit.operators.ops import Ops
from tensorkit.operators.reductions import log_softmax

__all__ = ["CrossEntropy", "Huber"]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [extent for extent in shape[1:] if extent != 1]


def _lines_up(y: Value, shape: tuple[int, ...]) -> bool:
    return _squeezed(y.shape) == _squeezed(shape)


class Loss(Component):
    """`target` checks `y` and lines it up with the output, and `values` compares the two."""

    name = "loss"
    has_classes = False

    def target(self, operation: str, output: Value, y: Value) -> Value:
        if not _lines_up(y, output.shape):
            raise ValueError(
                f"{operation}: {self.name} needs a target for each output, but the model gives "
                f"shape {tuple(output.shape)} and y has {tuple(y.shape)}"
            )
        require_finite(operation, "y", y, output.node.dtype)
        return convert(y.reshape(output.shape), output.node.dtype)

    def values(self, output: Value, target: Value) -> Any:
        raise NotImplementedError


class Squared(Loss):
    name = "mse"

    def values(self, output: Value, target: Value) -> Any:
        return Ops.sqr(output - target)


class Absolute(Loss):
    name = "mae"

    def values(self, output: Value, target: Value) -> Any:
        return abs(output - target)


class Huber(Loss):
    """Half the squared error up to `delta`, and linear beyond it."""

    name = "huber"

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = real(delta, "Huber", "delta", "(0, inf)")

    def values(self, output: Value, target: Value) -> Any:
        error = output - target
        clipped = Ops.clip(error, self.delta)
        return clipped * (error - 0.5 * clipped)


class _OfProbabilities(Loss):
    has_classes = True

    def target(self, operation: str, output: Value, y: Value) -> Value:
        def error(index: tuple[int, ...], value: Any) -> ValueError:
            return ValueError(
                f"{operation}: y has {value} at {place(index)}, but {self.name} needs targets "
                "from 0 to 1"
            )

        target = super().target(operation, output, y)
        refuse_where((y < 0) | (y > 1), y, error)
        return target


class BinaryCrossEntropy(_OfProbabilities):
    name = "binary_cross_entropy"

    def values(self, output: Value, target: Value) -> Any:
        return Ops.softplus(output) - output * target


class CrossEntropy(_OfProbabilities):
    """Of logits on the last axis, against class indices or against probabilities.

    `label_smoothing` is the share of each target that is spread evenly over all classes.
    """

    name = "cross_entropy"

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = real(label_smoothing, "CrossEntropy", "label_smoothing", "[0, 1]")

    def target(self, operation: str, output: Value, y: Value) -> Value:
        shape = tuple(output.shape)
        if len(shape) < 2 or shape[-1] < 2:
            raise ValueError(
                f"{operation}: cross_entropy needs a logit for each of two or more classes, but "
                f"the model gives shape {shape}; for one logit use binary_cross_entropy"
            )
        if not _lines_up(y, shape[:-1]):
            return super().target(operation, output, y)

        def error(index: tuple[int, ...], label: Any) -> BoundsError:
            return BoundsError(
                f"{operation}: y has the label {label} at {place(index)}, but the model has "
                f"{shape[-1]} outputs, so labels must be whole numbers from 0 to {shape[-1] - 1}"
            )

        is_valid = (y >= 0) & (y < shape[-1])
        refuse_where(
            ~(is_valid & (Ops.floor(y) == y) if y.node.dtype in FLOATS else is_valid), y, error
        )
        classes = convert(positions(shape[-1:], [0]), "int32")
        is_label: Value = classes == convert(y.reshape(*shape[:-1], 1), "int32")
        return is_label

    def values(self, output: Value, target: Value) -> Any:
        logs = log_softmax(output)
        terms = logs if target.node.dtype == "bool" else logs * target
        terms = Ops.if_then_else(target, terms, 0)
        if share := self.label_smoothing:
            terms = (1 - share) * terms + share / output.shape[-1] * logs
        return -Ops.sum_reduce(terms, -1, keepdims=True)


class Custom(Loss):
    """A user's function of (output, y). Integers that are not one for each output stay integers."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", "loss")

    def target(self, operation: str, output: Value, y: Value) -> Value:
        if _lines_up(y, output.shape):
            return super().target(operation, output, y)
        require_finite(operation, "y", y, output.node.dtype)
        return convert(y, output.node.dtype) if y.node.dtype in FLOATS else y

    def values(self, output: Value, target: Value) -> Any:
        found = self._compared(output, target)
        is_float = isinstance(found, Value) and found.node.dtype in FLOATS
        if not is_float or found.shape[:1] not in ((), output.shape[:1]):
            raise ValueError(
                f"{self.name}: a loss must give floats with the batch axis first, or their mean, "
                f"but for outputs of shape {tuple(output.shape)} it gave {found!r}"
            )
        return found

    def _compared(self, output: Value, target: Value) -> Any:
        """One target a row comes as (n, 1) or as (n,), whichever the function lines up with."""
        count, trace = output.shape[0], output.require_trace(self.name)
        forms, mark = [target], trace.mark()
        if target.shape in ((count,), (count, 1)):
            forms.append(target[:, None] if target.ndim == 1 else target[:, 0])
        for form in forms:
            found = self.function(output, form)
            if not (isinstance(found, Value) and _pairs_rows(found, output, target)):
                return found
            trace.rewind(mark)
        raise ValueError(
            f"{self.name}: combines shapes ({count}, 1) and ({count},), which pairs every sample "
            "with every other; give both the same shape, or write b[None, :] if that is meant"
        )


def _pairs_rows(result: Value, *data: Value) -> bool:
    """Whether a column and a vector that both come from `data` broadcast against each other."""
    count, derived = data[0].shape[0], {each.node for each in data}
    for node in ancestors([result.node]) if count > 1 else ():
        if shapes := {each.shape for each in node.inputs if each in derived}:
            derived.add(node)
        if isinstance(node, Map) and shapes >= {(count,), (count, 1)}:
            return True
    return False


_BY_NAME = {x.name: x for x in (Squared, Absolute, Huber, CrossEntropy, BinaryCrossEntropy)}


def as_loss(given: Any) -> Loss:
    if isinstance(given, Loss):
        return given
    if isinstance(given, type):
        raise DTypeError(f"Trainer: the loss is the class {given.__name__}; call it to make one")
    if callable(given):
        return Custom(given)
    if not isinstance(given, str) or given not in _BY_NAME:
        raise ValueError(
            f"Trainer: there is no loss {given!r}; use a function of (output, y) or one of "
            f"{', '.join(_BY_NAME)}"
        )
    return _BY_NAME[given]()
