"""The built-in transforms: each scales and shifts its data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkit.core.arguments import integer
from tensorkit.core.arrays import Array
from tensorkit.core.errors import DTypeError
from tensorkit.core.shape import normalize_axis
from tensorkit.core.storage import moved
from tensorkit.core.views import unwrap
from tensorkit.graph.kinds import as_argument
from tensorkit.graph.primitives import convert
from tensorkit.graph.trace import Value
from tensorkit.operators.ops import Ops
from tensorkit.operators.reductions import mean
from tensorkit.transforms.fused import FusedTransform

__all__ = ["Normalize", "SampleNormalize", "Scale", "ScaleAndTranslate"]

# Beyond this magnitude, or below its inverse, squared deviations could leave the range of float64.
_EXTREME = 2.0**300


def _parameter(operation: str, role: str, value: Any, largest_rank: int) -> Array:
    """A float64 copy, so that later changes to `value` do not reach the transform."""
    rule = f"{operation}: {role} must be a number" + " or a vector" * largest_rank
    try:
        array = np.array(moved(unwrap(as_argument(value, operation)), "cpu", operation), np.float64)
    except (ValueError, OverflowError) as error:
        raise DTypeError(f"{rule}, not {value!r}") from error
    if array.ndim > largest_rank:
        raise ValueError(f"{rule}, not of shape {array.shape}")
    return array


class Scale(FusedTransform):
    """x * scale.

    >>> Scale(0.5).apply(np.float32([1, 4]))
    array([0.5, 2. ], dtype=float32)
    """

    def __init__(self, scale: float) -> None:
        self.scale = float(_parameter("Scale", "the scale", scale, 0))

    @staticmethod
    def formula(x: Value, scale: Value) -> Any:
        return x * scale

    def operands(self) -> tuple[float]:
        return (self.scale,)

    def _details(self) -> str:
        return repr(self.scale)


class ScaleAndTranslate(FusedTransform):
    """x * scale + translate, rounded after each of the two."""

    def __init__(self, scale: float, translate: float) -> None:
        self.scale = float(_parameter("ScaleAndTranslate", "the scale", scale, 0))
        self.translate = float(_parameter("ScaleAndTranslate", "the translation", translate, 0))

    @staticmethod
    def formula(x: Value, scale: Value, translate: Value) -> Any:
        return x * scale + translate

    def operands(self) -> tuple[float, float]:
        return self.scale, self.translate

    def _details(self) -> str:
        return f"{self.scale!r}, {self.translate!r}"


class Normalize(FusedTransform):
    """(x - means[c]) / stds[c] for each channel c along `axis`. A number serves every channel.

    >>> Normalize([1, 10], [2, 5], axis=0).apply(np.array([3.0, 5.0, 20.0, 0.0]), dims=(2, 2))
    array([ 1.,  2.,  2., -2.])
    """

    def __init__(self, means: Any, stds: Any, *, axis: int = -1) -> None:
        self.means = _parameter("Normalize", "means", means, 1)
        self.stds = _parameter("Normalize", "stds", stds, 1)
        self.axis = integer(axis, "Normalize", "the axis")
        if self.means.ndim and self.stds.ndim and self.means.size != self.stds.size:
            raise ValueError(
                f"Normalize: has {self.means.size} means and {self.stds.size} stds; "
                "each channel needs one of each"
            )
        if not all(map(math.isfinite, self.means.flat)):
            raise ValueError(f"Normalize: means must be finite, not {self.means}")
        if not all(0 < each < math.inf for each in self.stds.flat):
            raise ValueError(f"Normalize: stds must be positive and finite, not {self.stds}")

    @staticmethod
    def formula(x: Value, means: Value, stds: Value, axis: int) -> Any:
        return (x - _along(means, x, axis)) / _along(stds, x, axis)

    def operands(self) -> tuple[Array, Array]:
        return self.means, self.stds

    def options(self) -> tuple[int]:
        return (self.axis,)

    def _details(self) -> str:
        return f"{self.means.tolist()}, {self.stds.tolist()}, axis={self.axis}"


def _along(channels: Value, x: Value, axis: int) -> Any:
    """`channels`, shaped to broadcast along `axis` of `x`."""
    if not channels.ndim:
        return channels
    position = normalize_axis("Normalize", axis, x.ndim)
    if channels.size != x.shape[position]:
        raise ValueError(
            f"Normalize: has {channels.size} channels, but axis {axis} of shape {x.shape} has "
            f"{x.shape[position]}; flat data needs dims"
        )
    return channels.reshape(-1, *[1] * (x.ndim - 1 - position))


class SampleNormalize(FusedTransform):
    """(x - mean) / deviation over the whole of the data, dividing the variance by n.

    It computes in float64. A constant sample gives zeros.

    >>> SampleNormalize().apply(np.array([1e-200, 3e-200]))
    array([-1.,  1.])
    """

    @staticmethod
    def formula(x: Value) -> Any:
        if not x.size:
            return x
        # Summed as one vector, so that neither the layout nor the steps before decide the order.
        sample, wide = convert(x.reshape(-1), "float64"), convert(x, "float64")
        high, low = Ops.max_reduce(sample), Ops.min_reduce(sample)
        # As a difference, so that an infinity gives NaN, which is not constant.
        is_constant = high - low == 0
        if x.dtype.name == "float64":
            # With no wider type to hand, an exact rescaling keeps the squares in range, and a
            # shift keeps the rounding of the mean small beside the deviations.
            magnitude = Ops.max(high, -low)
            factor = Ops.if_then_else(magnitude > _EXTREME, _EXTREME**-2, 1.0)
            factor = Ops.if_then_else(magnitude < 1 / _EXTREME, _EXTREME**2, factor)
            sample, wide = (each * factor - low * factor for each in (sample, wide))
        centre = mean(sample)
        deviation = Ops.sqrt(mean(Ops.sqr(sample - centre)))
        return Ops.if_then_else(is_constant, 0.0, (wide - centre) / deviation)
