"""The attention layer."""

from __future__ import annotations

from typing import Any

from tensorkit.core.arguments import integer
from tensorkit.core.dtypes import DTypeLike
from tensorkit.core.shape import Shape
from tensorkit.nn.layer import Layer
from tensorkit.nn.layers import series_channels
from tensorkit.operators.attention import attention
from tensorkit.operators.lengths import held
from tensorkit.operators.scalar import cast

__all__ = ["MultiHeadAttention"]


class MultiHeadAttention(Layer):
    """Each step looks at the real steps of its series or, if `causal`, at those up to itself.

    The `heads` share `units` channels, by default as many as the input has. `weight` makes the
    queries, keys and values side by side; it and `output_weight` are the transposes of PyTorch's.
    A layer of your own may call it with another series to look at, and with a `mask` as for
    `tk.attention`.
    """

    _structural = "heads", "units"

    def __init__(
        self, heads: int, units: int | None = None, *, causal: bool = False, dtype: DTypeLike = None
    ) -> None:
        super().__init__(dtype=dtype)
        name = "MultiHeadAttention"
        self.heads, self.causal = integer(heads, name, "heads", minimum=1), bool(causal)
        self.units = None if units is None else integer(units, name, "units", minimum=1)

    def setup(self, shape: Shape) -> None:
        channels = series_channels(self, shape)
        if (units := self.units or channels) % self.heads:
            raise ValueError(
                f"MultiHeadAttention: {self.heads} heads cannot share {units} channels evenly; "
                "set units to a multiple of the heads"
            )
        self.weight = self.parameter((channels, 3 * units))
        self.bias = self.parameter(3 * units, 0)
        self.output_weight = self.parameter((units, units))
        self.output_bias = self.parameter(units, 0)

    def _by_head(self, x: Any, weight: Any, bias: Any, count: int) -> list[Any]:
        heads, width = self.heads, self.output_bias.shape[0] // self.heads
        parts = (x @ weight + bias).reshape(*x.shape[:2], count * heads, width)
        return [parts[:, :, i * heads : (i + 1) * heads] for i in range(count)]

    def forward(self, x: Any, other: Any = None, *, mask: Any = None) -> Any:
        series_channels(self, x.shape)
        units, lengths = self.output_bias.shape[0], self.lengths(x)
        if other is None:
            parts, seen = self._by_head(x, self.weight, self.bias, 3), lengths
        else:
            if other.ndim != 3 or other.shape[::2] != x.shape[::2]:
                raise ValueError(
                    f"MultiHeadAttention: series of shape {tuple(x.shape)} cannot look at "
                    f"{tuple(other.shape)}; only their steps may differ"
                )
            other, seen = cast(other, x.dtype), self.lengths(other)
            parts = self._by_head(x, self.weight[:, :units], self.bias[:units], 1)
            parts += self._by_head(other, self.weight[:, units:], self.bias[units:], 2)
        if lengths is not None and seen is None:
            seen = 0 * lengths + parts[1].shape[1]
        mixed = attention(*parts, causal=self.causal, lengths=lengths, key_lengths=seen, mask=mask)
        y = mixed.reshape(*x.shape[:2], units) @ self.output_weight + self.output_bias
        return self.with_lengths(y if lengths is None else held(y, lengths), lengths)
