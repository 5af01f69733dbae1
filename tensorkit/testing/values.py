"""The values that inputs are given: ordinary ones from a domain, and special ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.dtypes import FLOATS, INTEGER_RANGE, fits, numpy_dtype

__all__ = ["Domain", "Source"]

type Domain = tuple[float, float] | Callable[[np.random.Generator, tuple[int, ...]], Any] | None

# How far ordinary values go where the domain sets no limit.
_FLOAT_REACH = 4
_INTEGER_REACH = 100


def _special_values(dtype: str) -> list[float]:
    if dtype not in FLOATS:
        span = INTEGER_RANGE[dtype]
        return [each for each in dict.fromkeys([0, 1, -1, 2, span[0], span[-1]]) if each in span]
    info = ml_dtypes.finfo(dtype)
    sizes = [0, math.inf, 1, 0.5, 2, info.smallest_subnormal, info.smallest_normal, info.max]
    return [math.nan, *(sign * float(size) for size in sizes for sign in (1, -1))]


@dataclass(frozen=True)
class Source:
    """The values of one input."""

    dtype: str
    domain: Domain
    special: bool | Sequence[float]

    def __post_init__(self) -> None:
        if self.domain is None or callable(self.domain):
            return
        low, high = self.domain
        if self.dtype not in FLOATS:
            low, high = self._integer_bounds(low, high)
        if not low <= high:
            raise ValueError(f"check_operator: the domain {self.domain} holds no {self.dtype}")

    def _integer_bounds(self, low: float, high: float) -> tuple[int, int]:
        span = INTEGER_RANGE[self.dtype]
        return math.ceil(max(low, span[0])), math.floor(min(high, span[-1]))

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        if callable(self.domain):
            values = np.broadcast_to(self.domain(random, shape), shape)
            return values.astype(numpy_dtype(self.dtype))
        reach = _FLOAT_REACH if self.dtype in FLOATS else _INTEGER_REACH
        low, high = self.domain or (-math.inf, math.inf)
        if low == -math.inf:
            low = min(high, 0) - reach
        if high == math.inf:
            high = max(low, 0) + reach
        if self.dtype not in FLOATS:
            values = random.integers(*self._integer_bounds(low, high), shape, endpoint=True)
        else:
            largest, share = float(ml_dtypes.finfo(self.dtype).max), random.random(shape)
            values = np.asarray(max(low, -largest) * (1 - share) + min(high, largest) * share)
        return values.astype(numpy_dtype(self.dtype))

    def specials(self) -> Array:
        """Those that the dtype holds and the domain does not rule out. It never rules out NaN."""
        if self.special is False or callable(self.domain):
            listed: Sequence[float] = []
        else:
            listed = _special_values(self.dtype) if self.special is True else self.special
        low, high = (
            (-math.inf, math.inf) if callable(self.domain) or not self.domain else self.domain
        )
        kept = [x for x in listed if fits(x, self.dtype) and not (x < low or x > high)]
        return np.array(kept, numpy_dtype(self.dtype))
