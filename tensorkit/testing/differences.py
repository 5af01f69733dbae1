"""Finite differences that estimate their own error, and what they say about a gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tensorkit.core.arrays import Array

__all__ = ["Differences", "Finding", "Slope"]

# Steps are these powers of the results' precision. The first balances rounding against curvature;
# smaller ones stay clear of a kink, and larger ones rise above rounding.
_STEP_POWERS = (0.33, 0.45, 0.21, 0.56, 0.1)
# A step keeps this share of its element, so that adding it is exact.
_SMALLEST_STEP = 2.0**-42
# A rule is blamed only for a gap of this many times the error of the differences.
_MARGIN = 4
# What rounding may leave in an element that cancels, as a share of the largest element.
_CANCELLATION = 1e-13


@dataclass(frozen=True)
class Slope:
    """A slope by differences, which may be off by `error`, of which `rounding` is the floor.

    `left` and `right` are one-sided. `claimed` is the rule's slope, and `size` that of its terms.
    """

    value: float
    error: float
    rounding: float
    left: float
    right: float
    claimed: float
    size: float
    step: float

    @property
    def gap(self) -> float:
        return abs(self.value - self.claimed)

    @property
    def is_rounding(self) -> bool:
        """Whether rounding explains the error, allowing for that of a neighbouring step."""
        return self.error < 256 * self.rounding


@dataclass(frozen=True)
class Finding:
    verdict: Literal["right", "wrong", "undecided"]
    slope: Slope


def _power_of_two(x: Array) -> Array:
    return np.asarray(np.exp2(np.floor(np.log2(x))))


def _corroborated(slope: Slope, ladder: list[Slope]) -> Slope:
    """Rounding inside a function can make one step look exact, so a second must agree with it."""
    others = [each for each in ladder if each is not slope and each.error < math.inf]
    spread = min((abs(each.value - slope.value) for each in others), default=math.inf)
    return replace(slope, error=max(slope.error, spread))


@dataclass(eq=False)
class Differences:
    """Judges `gradient`, said to be that of `weights @ evaluate(x)`. All arrays are flat float64.

    `centre` is `evaluate(x)`, and `precision` the epsilon of the results' dtype.
    """

    evaluate: Callable[[Array], Array]
    x: Array
    centre: Array
    weights: Array
    gradient: Array
    precision: float
    rtol: float
    atol: float
    random: np.random.Generator

    def __post_init__(self) -> None:
        self._largest = float(abs(self.gradient).max())
        self._terms = abs(self.weights * self.centre)
        is_sized = np.isfinite(self.x) & (self.x != 0)
        usual = np.median(abs(self.x[is_sized])) if is_sized.any() else 1.0
        self._sizes = np.where(is_sized, abs(self.x), usual)

    def judge(self, indices: Array) -> Finding:
        """Compares along one direction, in which only the elements at `indices` move."""
        slopes: list[Slope] = []
        for direction in self._directions(indices):
            ladder = []
            for power in _STEP_POWERS:
                step = 2.0 ** round(power * math.log2(self.precision))
                slope = self._slope(indices, direction, step)
                if self._confirms(slope):
                    return Finding("right", slope)
                ladder.append(self._with_lost_step(slope))
            slopes += (_corroborated(each, ladder) for each in ladder)
        clear = [each for each in slopes if each.error < abs(each.value) / _MARGIN]
        return self._weigh(min(clear or slopes, key=lambda each: each.error))

    def _directions(self, indices: Array) -> Iterator[Array]:
        """A function may vary on the scale of its input or on that of 1, so both are tried."""
        sizes, count = self._sizes[indices], len(indices)
        mix = self.random.integers(128, 256, count) / 128 * self.random.choice([-1, 1], count)
        coarse, fine = (_power_of_two(pick(sizes, 1)) for pick in (np.maximum, np.minimum))
        yield coarse * (mix if count > 1 else 1)
        if (fine != coarse).any():
            yield fine * (mix if count > 1 else 1)

    def _slope(self, indices: Array, direction: Array, step: float) -> Slope:
        """By five points. The third and fourth differences measure curvature, kinks and noise."""
        move = direction * step
        least = _power_of_two(self._sizes[indices]) * _SMALLEST_STEP
        move = np.where(abs(move) < least, least, move)
        length = abs(move).max()
        terms = self.gradient[indices] * (move / length)
        size = float(np.hypot.reduce(abs(terms)))

        def rise(multiple: int) -> Array:
            x = self.x.copy()
            x[indices] += multiple * move
            return np.asarray(self.weights * (self.evaluate(x) - self.centre) / length)

        far_left, left, right, far_right = rises = [rise(each) for each in (-2, -1, 1, 2)]
        value = float(np.sum(8 * (right - left) - (far_right - far_left)) / 12)
        third = (far_right - far_left) / 2 - (right - left)
        fourth = (far_right + far_left) - 4 * (right + left)
        has_moved = np.any(rises, axis=0)
        # Where nothing moves, the step may have been lost in any result, or in a term near 1.
        reach = self._terms[has_moved].sum() if has_moved.any() else self._terms.max(initial=1)
        rounding = float(self.precision * reach / length)
        error = float(abs(third).sum() + abs(fourth).sum()) + rounding
        error = error if math.isfinite(error + value) else math.inf
        return Slope(value, error, rounding, -left.sum(), right.sum(), terms.sum(), size, length)

    def _with_lost_step(self, slope: Slope) -> Slope:
        """A large result that stayed put may hide as much as small ones show, as in a softmax."""
        lost = float(self.precision * self._terms.max() / slope.step)
        return replace(slope, error=slope.error + lost, rounding=slope.rounding + lost)

    def _confirms(self, slope: Slope) -> bool:
        """Whether this step alone shows the rule to be right."""
        if slope.value == slope.size == 0:
            return slope.error == slope.rounding <= self.rtol
        return slope.gap + slope.error <= self.rtol * slope.size + self.atol

    def _weigh(self, slope: Slope) -> Finding:
        allowed = self.rtol * slope.size + self.atol + _CANCELLATION * self._largest
        if slope.gap > allowed + _MARGIN * slope.error:
            return Finding("wrong", slope)
        resolution = min(100 * self.rtol, 1 / _MARGIN)
        is_sharp = slope.error <= resolution * slope.size + self.atol + self.rtol * self._largest
        # A slope of zero has no size of its own, so it is right if only rounding is seen.
        is_zero = slope.size <= slope.rounding and slope.is_rounding and slope.error <= resolution
        return Finding("right" if is_sharp or is_zero else "undecided", slope)
