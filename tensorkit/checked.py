"""Strided operators that are all or nothing: after a refusal the output is untouched.

Padding between rows is never read or written. A refusal is a `CheckedError` with a `status`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.dtypes import FLOATS
from tensorkit.functional.basic import is_finite
from tensorkit.functional.expression import Expr, select
from tensorkit.graph.function import Function
from tensorkit.graph.layout import overlaps_itself
from tensorkit.graph.operator import scalar_op
from tensorkit.graph.primitives import convert, refuse_where
from tensorkit.graph.trace import Value, current_trace
from tensorkit.operators.scalar import SCALAR_OPS

__all__ = [
    "ArgumentError",
    "CheckedError",
    "NotFiniteError",
    "SizeError",
    "leaky_relu",
    "tanh",
    "transpose",
]


class CheckedError(ValueError):
    """A refusal. Of several causes the first of -2, -1 and -3 is reported."""

    status: int


class SizeError(CheckedError):
    """No rows or no columns, a stride below the row width, or an output of another shape."""

    status = -2


class ArgumentError(CheckedError):
    """Missing, misaligned or overlapping memory, another dtype, or a bad slope."""

    status = -1


class NotFiniteError(CheckedError):
    """An input, or its product with the slope, is not finite."""

    status = -3


class _Checked(Function):
    """A function whose first input, and whose output, obey the rules on layout."""

    def __init__(self, build: Callable[..., Value], *, transposes: bool = False) -> None:
        super().__init__(f"checked.{build.__name__.lstrip('_')}", build)
        self._transposes = transposes

    def _call(
        self, given: tuple[Any, ...], out: Any, given_options: dict[str, Any], key: Hashable = None
    ) -> Any:
        if current_trace.get() is not None:
            return super()._call(given, out, given_options, key)
        try:
            return super()._call(given, out, given_options, key)
        except CheckedError:
            raise
        except ValueError as error:
            raise ArgumentError(str(error)) from error

    def _admit(self, arguments: Sequence[Any], outputs: Sequence[Array] | None) -> None:
        x = np.asanyarray(arguments[0])
        arrays = {"the input": x} | ({"out": outputs[0]} if outputs else {})
        _check_shape(self.name, x.shape, self._transposes)
        expected = x.shape[::-1] if self._transposes else x.shape
        if outputs and outputs[0].shape != expected:
            raise SizeError(f"{self.name}: out has shape {outputs[0].shape}, not {expected}")
        for role, array in arrays.items():
            if overlaps_itself(array):
                raise SizeError(
                    f"{self.name}: {role} has shape {array.shape} and strides {array.strides} in "
                    "bytes; a stride below the width of a row makes the rows overlap"
                )
        for role, array in arrays.items():
            if not array.flags.aligned:
                raise ArgumentError(f"{self.name}: {role} is misaligned for {array.dtype.name}")
        if outputs and np.may_share_memory(x, outputs[0]):
            raise ArgumentError(f"{self.name}: the spans of the input and of out overlap")


def _check_shape(operation: str, shape: tuple[int, ...], transposes: bool) -> None:
    if transposes and len(shape) != 2:
        raise SizeError(f"{operation}: needs a matrix, not shape {shape}")
    if 0 in shape:
        raise SizeError(f"{operation}: shape {shape} has zero rows or columns")


@scalar_op(promotion="predicate")
def _is_not_finite(x: Expr) -> Expr:
    return ~is_finite(x)


def _require_finite(operation: str, x: Value, result: Value | None = None) -> None:
    """Refuses unless `result`, by default `x` itself, is finite everywhere."""

    def error(index: tuple[int, ...], value: float) -> NotFiniteError:
        cause = (
            "overflows when multiplied by the slope" if math.isfinite(value) else "is not finite"
        )
        return NotFiniteError(f"{operation}: the input {value} at index {index} {cause}")

    refuse_where(_is_not_finite(x if result is None else result), x, error)


def _require_input(operation: str, x: Value, *, transposes: bool = False) -> None:
    """Inside a compiled function there is no `_admit`, so the shape is checked here too."""
    _check_shape(operation, x.shape, transposes)
    if x.dtype.name not in FLOATS:
        raise ArgumentError(f"{operation}: needs a float dtype, not {x.dtype.name}")


@scalar_op(derivative=lambda x, slope, result: (select(x > 0, 1, slope), select(x < 0, x, 0)))
def _leak(x: Expr, slope: Expr) -> Expr:
    return select(x < 0, x * slope, x)


@scalar_op(promotion="predicate")
def _is_bad_slope(slope: Expr) -> Expr:
    return ~(is_finite(slope) & (slope >= 0))


def _leaky_relu(x: Value, negative_slope: Value) -> Value:
    name = "checked.leaky_relu"
    _require_input(name, x)
    if negative_slope.ndim:
        raise ArgumentError(
            f"{name}: the slope must be a number, not of shape {negative_slope.shape}"
        )
    slope = convert(negative_slope, x.dtype.name)

    def error(_: tuple[int, ...], value: float) -> ArgumentError:
        rule = f"must be finite in {x.dtype.name} and not negative"
        return ArgumentError(f"{name}: the slope {value} {rule}")

    refuse_where(_is_bad_slope(slope) | (negative_slope < 0), negative_slope, error)
    _require_finite(name, x, _leak(x, slope))
    result: Value = _leak(x, slope)
    return result


def _tanh(x: Value) -> Value:
    _require_input("checked.tanh", x)
    _require_finite("checked.tanh", x)
    result: Value = SCALAR_OPS["tanh"](x)
    return result


def _transpose(x: Value) -> Value:
    _require_input("checked.transpose", x, transposes=True)
    _require_finite("checked.transpose", x)
    result: Value = x.T
    return result


LEAKY_RELU, TANH = _Checked(_leaky_relu), _Checked(_tanh)
TRANSPOSE = _Checked(_transpose, transposes=True)


def leaky_relu(x: Any, negative_slope: Any, out: Any = None) -> Any:
    """x where x >= 0, else x * `negative_slope`, for a float tensor of any rank.

    >>> leaky_relu(np.array([-2.0, 3.0]), 0.25)
    array([-0.5,  3. ])
    """
    return LEAKY_RELU(x, negative_slope, out=out)


def tanh(x: Any, out: Any = None) -> Any:
    """The hyperbolic tangent of a float tensor of any rank."""
    return TANH(x, out=out)


def transpose(x: Any, out: Any = None) -> Any:
    """A transposed copy of a float matrix."""
    return TRANSPOSE(x, out=out)
