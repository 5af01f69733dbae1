"""The layers that look at windows of a series, or at all of it: convolution and pooling."""

from __future__ import annotations

from typing import Any

from tensorkit.core.arguments import integer
from tensorkit.core.dtypes import DTypeLike
from tensorkit.core.shape import Shape
from tensorkit.nn.layer import Layer
from tensorkit.nn.layers import activated, as_activation, require_steps, series_channels
from tensorkit.nn.passes import declared
from tensorkit.operators.lengths import masked, real_steps
from tensorkit.operators.ops import Ops
from tensorkit.operators.patches import Field, patches
from tensorkit.operators.reductions import mean
from tensorkit.operators.scalar import cast

__all__ = ["Conv1d", "LastStep", "MaxPool", "MeanPool"]

# Lengths are counted in int32.
_MOST_STEPS = 2**31 - 1


def _steps(value: Any, layer: str, what: str) -> int:
    if (steps := integer(value, layer, what, minimum=1)) > _MOST_STEPS:
        raise ValueError(f"{layer}: {what} must be at most {_MOST_STEPS:,} steps")
    return steps


def _windows(layer: Layer, x: Any, field: Field) -> tuple[Any, Any]:
    """Of shape (batch, windows, size, channels), and their lengths."""
    series_channels(layer, x.shape)
    require_steps(layer, x, field.shortest)
    if (lengths := layer.lengths(x)) is None:
        return patches(x, field=field), None
    return patches(x, lengths, field=field), field.count(lengths)


class Conv1d(Layer):
    """`filters` for each window of `size` steps, from a `weight` of (size, channels, filters).

    `padding` is "valid" for none, "same" for zeros on both sides, or "causal" for zeros in front.
    With either of those, n steps give n / stride, rounded up.
    """

    _structural = "filters", "size", "use_bias"

    def __init__(
        self,
        filters: int,
        size: int,
        activation: Any = None,
        *,
        stride: int = 1,
        dilation: int = 1,
        padding: str = "valid",
        use_bias: bool = True,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(dtype=dtype)
        if activation is not None:
            as_activation("Conv1d", activation)
        if padding not in ("valid", "same", "causal"):
            raise ValueError(f"Conv1d: padding is 'valid', 'same' or 'causal', not {padding!r}")
        self.filters = integer(filters, "Conv1d", "filters", minimum=1)
        self.size = _steps(size, "Conv1d", "the size")
        self.stride = _steps(stride, "Conv1d", "the stride")
        self.dilation = _steps(dilation, "Conv1d", "the dilation")
        self.activation, self.padding, self.use_bias = activation, padding, bool(use_bias)

    def setup(self, shape: Shape) -> None:
        self.weight = self.parameter((self.size, series_channels(self, shape), self.filters))
        if self.use_bias:
            self.bias = self.parameter(self.filters, 0)

    def forward(self, x: Any) -> Any:
        zeros = 0 if self.padding == "valid" else (self.size - 1) * self.dilation
        before = zeros // 2 if self.padding == "same" else zeros
        field = Field(self.size, self.stride, self.dilation, before, zeros - before)
        windows, lengths = _windows(self, x, field)
        y = (
            windows.reshape(*windows.shape[:2], self.size * x.shape[2])
            @ self.weight.as_flat_matrix()
        )
        y = declared(y + self.bias if self.use_bias else y, lengths)
        return activated("Conv1d", self.activation, y)


class _Pool(Layer):
    def __init__(
        self, size: int | None = None, stride: int | None = None, *, dtype: DTypeLike = None
    ) -> None:
        super().__init__(dtype=dtype)
        name = type(self).__name__
        if size is None and stride is not None:
            raise ValueError(f"{name}: a stride of {stride} needs a size")
        self.size = None if size is None else _steps(size, name, "the size")
        self.stride = None if stride is None else _steps(stride, name, "the stride")

    def _pooled(self, x: Any, axis: int, lengths: Any) -> Any:
        raise NotImplementedError

    def forward(self, x: Any) -> Any:
        if self.size is None:
            series_channels(self, x.shape)
            return self._pooled(x, 1, self.lengths(x))
        windows, lengths = _windows(self, x, Field(self.size, self.stride or self.size))
        return declared(self._pooled(windows, 2, None), lengths)


class MeanPool(_Pool):
    """The mean of all real steps, or of each whole window of `size`. Windows are `stride` apart,
    which is by default their size."""

    def _pooled(self, x: Any, axis: int, lengths: Any) -> Any:
        if lengths is None:
            return mean(x, axis)
        return Ops.sum_reduce(masked(x, lengths), axis) / cast(lengths, x.dtype)[:, None]


class MaxPool(_Pool):
    """As `MeanPool`, for the largest value of each channel."""

    def _pooled(self, x: Any, axis: int, lengths: Any) -> Any:
        return Ops.max_reduce(x if lengths is None else masked(x, lengths, -float("inf")), axis)


class LastStep(Layer):
    """The last real step of each series."""

    def forward(self, x: Any) -> Any:
        series_channels(self, x.shape)
        if (lengths := self.lengths(x)) is None:
            return x[:, -1]
        is_earlier = real_steps(lengths - 1, steps=x.shape[1], rank=3)
        return Ops.sum_reduce(Ops.if_then_else(is_earlier, 0, masked(x, lengths)), 1)
