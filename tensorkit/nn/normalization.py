"""The layers that centre and scale: by sample, by batch, and once by the data set."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkit.core.arguments import real
from tensorkit.core.arrays import Array
from tensorkit.core.dtypes import DTypeLike
from tensorkit.core.shape import Shape
from tensorkit.nn.layer import Layer
from tensorkit.nn.layers import channels, series_channels
from tensorkit.nn.parameter import read, write
from tensorkit.operators.lengths import masked
from tensorkit.operators.ops import Ops
from tensorkit.operators.reductions import mean
from tensorkit.operators.scalar import cast

__all__ = ["BatchNorm", "LayerNorm", "Rescale", "Standardize"]

# A deviation of this many roundings of the mean, or fewer, is noise.
_ROUNDINGS = 8


def _lengths(layer: Layer, x: Any) -> Any:
    """Those of series whose last axis is not their steps."""
    if (lengths := layer.lengths(x)) is not None and x.ndim < 3:
        series_channels(layer, x.shape)
    return lengths


class _Norm(Layer):
    def __init__(self, epsilon: float, dtype: DTypeLike) -> None:
        super().__init__(dtype=dtype)
        self.epsilon = real(epsilon, type(self).__name__, "epsilon", "(0, inf)")

    def setup(self, shape: Shape) -> None:
        self.weight = self.parameter(channels(self, shape), 1)
        self.bias = self.parameter(shape[-1], 0)

    def _scaled(self, centred: Any, variance: Any) -> Any:
        return centred * (1 / Ops.sqrt(variance + self.epsilon)) * self.weight + self.bias


class LayerNorm(_Norm):
    """(x - mean) / sqrt(variance + epsilon) * weight + bias over the channels of each position."""

    def __init__(self, epsilon: float = 1e-5, *, dtype: DTypeLike = None) -> None:
        super().__init__(epsilon, dtype)

    def forward(self, x: Any) -> Any:
        centred = x - mean(x, -1, keepdims=True)
        return self._scaled(centred, mean(Ops.sqr(centred), -1, keepdims=True))


class BatchNorm(_Norm):
    """As `LayerNorm`, over all axes but the channels. Outside training it uses running averages,
    which each step moves by `momentum` towards the batch's mean and its unbiased variance."""

    def __init__(
        self, momentum: float = 0.1, epsilon: float = 1e-5, *, dtype: DTypeLike = None
    ) -> None:
        super().__init__(epsilon, dtype)
        self.momentum = real(momentum, "BatchNorm", "momentum", "[0, 1]")

    def setup(self, shape: Shape) -> None:
        super().setup(shape)
        self.mean, self.variance = self.statistic(shape[-1], 0), self.statistic(shape[-1], 1)

    def forward(self, x: Any) -> Any:
        if self.training and (lengths := _lengths(self, x)) is not None:
            return self._of_series(x, lengths)
        if not self.training or (count := math.prod(x.shape[:-1])) < 2:
            # One row has no variance, so it too is scaled by the running averages.
            return self._scaled(x - self.mean, self.variance)
        axes = tuple(range(x.ndim - 1))
        centred = x - (centre := mean(x, axes))
        variance = mean(Ops.sqr(centred), axes)
        self._follow(centre, variance * (count / (count - 1)))
        return self._scaled(centred, variance)

    def _of_series(self, x: Any, lengths: Any) -> Any:
        """As in training without padding, but the count is known only when the program runs."""
        count = cast(Ops.sum_reduce(lengths) * math.prod(x.shape[2:-1]), x.dtype)
        axes, is_varied = tuple(range(x.ndim - 1)), count > 1

        def moment(values: Any, running: Any) -> Any:
            total = Ops.sum_reduce(masked(values, lengths), axes)
            return Ops.if_then_else(is_varied, total / count, running)

        centred = x - (centre := moment(x, self.mean))
        variance = moment(Ops.sqr(centred), self.variance)
        self._follow(centre, variance * (count / Ops.max(count - 1, 1)))
        return self._scaled(centred, variance)

    def _follow(self, centre: Any, variance: Any) -> None:
        self.mean += self.momentum * (centre - self.mean)
        self.variance += self.momentum * (variance - self.variance)


class Rescale(Layer):
    """x * scale + offset, which takes a model's outputs back to their own units, in float64.

    Both have a number for each channel. They are not trained: assign them once it is built.
    """

    def setup(self, shape: Shape) -> None:
        self.scale = self.statistic(channels(self, shape), 1, "float64")
        self.offset = self.statistic(shape[-1], 0, "float64")

    def forward(self, x: Any) -> Any:
        return x * self.scale + self.offset


class Standardize(Layer):
    """(x - mean) * scale, in float64, with one mean and one inverse deviation for each channel.

    The first `fit` sets them. A channel that is constant, or so but for rounding, gives zeros.
    """

    keeps_dtype = True
    # The values of `stage`: where the statistics came from.
    UNSET, FROM_STEP, FROM_FIT = range(3)

    def setup(self, shape: Shape) -> None:
        self.mean = self.statistic(channels(self, shape), 0, "float64")
        self.scale = self.statistic(shape[-1], 1, "float64")
        self.stage = self.statistic((), self.UNSET, "int32")

    def forward(self, x: Any) -> Any:
        _lengths(self, x)
        return cast((cast(x, "float64") - self.mean) * self.scale, self._dtype)

    def adopt(self, centre: Array, variance: Array, dtype: str, stage: int) -> None:
        """Takes the moments of inputs that came as `dtype`."""
        if (bad := np.flatnonzero(~np.isfinite(centre + variance))).size:
            raise ValueError(f"Standardize: channel {bad[0]} of its input has no finite variance")
        deviation = np.sqrt(np.maximum(variance, 0))
        epsilon = np.finfo(dtype if dtype == "float32" else "float64").eps
        is_varied = deviation > _ROUNDINGS * epsilon * abs(centre)
        # One batch does not show that a channel is constant.
        write(
            self.scale, (is_varied | (stage == self.FROM_STEP)) / np.where(is_varied, deviation, 1)
        )
        write(self.mean, centre)
        write(self.stage, stage)

    def awaits(self, stage: int) -> bool:
        return self._input is not None and int(read(self.stage)) < stage
