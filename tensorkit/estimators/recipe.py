"""The network and the training that an estimator chooses from the shape of its data."""

from __future__ import annotations

import copy
import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkit import nn
from tensorkit.core.arrays import Array
from tensorkit.core.nesting import flatten
from tensorkit.operators.signatures.public import signature_length

__all__ = [
    "Task",
    "as_body",
    "batch_size",
    "classifying",
    "decay_for_noise",
    "epochs",
    "has_only_units",
    "observations",
    "series_features",
    "weight_decay",
]

_HIDDEN = 64, 32
# A signature's degree and its windows are raised while it has no more features than this.
_FEATURES = 500
_MOST_AT_DEGREE_2 = 10_000
# The share of the variation that the first choice of decay allows for.
_LITTLE_NOISE = 0.2


def as_body(operation: str, layers: Any) -> list[nn.Layer]:
    """Copies, so that fitting leaves an estimator's parameters as they were."""
    layers = _HIDDEN if layers is None else copy.deepcopy(layers)
    parts = layers if isinstance(layers, list | tuple) else [layers]
    if not all(isinstance(each, numbers.Integral | str) or callable(each) for each in parts):
        raise ValueError(
            f"{operation}: layers must be a layer, or a list of layers, functions and numbers of "
            f"units, not {layers!r}"
        )
    made = [nn.Dense(x, "silu") if isinstance(x, numbers.Integral) else x for x in parts]  # type: ignore[arg-type]
    return list(nn.Sequential(made).layers)


def has_only_units(layers: Any) -> bool:
    """Whether it leaves open what to do with the steps of a series."""
    return layers is None or all(isinstance(x, numbers.Integral) for x in flatten(layers)[0])


def series_features(channels: int) -> list[nn.Layer]:
    """Signatures. With few channels there is room for lead-lag, which sees how rough a series is,
    and for its parts."""
    flags = {"time_aug": True, "lead_lag": channels <= 3}
    sizes = {degree: signature_length(channels, degree, **flags) for degree in (1, 2, 3)}
    degree = 3 if sizes[3] <= _FEATURES else 2 if sizes[2] <= _MOST_AT_DEGREE_2 else 1
    levels = min(4, max(1, (_FEATURES // sizes[degree] + 1).bit_length() - 1))
    options: Any = {"basepoint": True, "dyadic": levels if levels > 1 else None, **flags}
    return [nn.Signature(degree, **options), nn.Standardize()]


def batch_size(rows: int) -> int:
    """Near the root of the number of rows."""
    return min(max(1 << round(math.log2(rows) / 2), 32), 256)


def observations(weights: Array) -> int:
    """How many rows the weights stand for. Whole numbers are counts."""
    are_counts = (weights == weights.round()).all()
    return max(1, int(min(weights.sum(), 2**62) if are_counts else np.count_nonzero(weights)))


def epochs(rows: int, batches: int) -> int:
    return max(round(max(45 * math.sqrt(rows), 400) / batches), 5)


def weight_decay(rows: int, features: int, outputs: int, batch: int) -> float:
    """Adam divides by the size of its gradients, so a decay that is decoupled from them weighs
    more the noisier the targets are. It need only grow with the features for each target."""
    return _rounded(min(3, 6 * features / rows * math.sqrt(max(batch, 32) / outputs)))


def decay_for_noise(decay: float, features: int, unexplained: float) -> float:
    """The decay for a second run, after one that left this share of the targets' variation. The
    fewer the features, the likelier that this is detail still to learn rather than noise."""
    factor = min(unexplained / _LITTLE_NOISE, features / 2, 4)
    return _rounded(min(decay * max(factor, 1), 4))


@dataclass(frozen=True)
class Task:
    """A loss, with its values for a `perfect` model and for a `constant` one, and how many
    independent `outputs` each of the `observations` tells of."""

    loss: Any
    observations: int
    perfect: float = 0
    constant: float = 1
    outputs: int = 1

    def unexplained(self, loss: float) -> float:
        spread = self.constant - self.perfect
        return (loss - self.perfect) / spread if spread > 0 else 0


def classifying(weights: Array, totals: Array, factors: Array, smoothing: float | None) -> Task:
    """For classes whose rows have these total weights, which the loss multiplies by `factors`.

    By default the labels are smoothed as if each class had four more rows, spread over all. That
    evens out the scores of the clear cases, by which a rare class would have to be ranked.
    """
    count, rows = len(totals), observations(weights)
    if smoothing is None:
        smoothing = _rounded(min(0.1, 4 * count / rows))
        smoothing *= bool(smoothing > 0.01 and 2 * totals.min() >= totals.mean())
    loss, weighted = nn.CrossEntropy(smoothing), totals * factors

    def entropy(shares: Array) -> float:
        smooth = (1 - smoothing) * shares + smoothing / count
        return float(-smooth @ np.log(np.where(smooth, smooth, 1)))

    bounds = entropy(np.arange(count) == 0), entropy(weighted / (weighted.sum() or 1))
    return Task(loss, rows, *bounds, count - 1)


def _rounded(setting: float) -> float:
    """To a power of the root of 2, so that data sets of like sizes share their programs."""
    return float(2 ** (round(2 * math.log2(setting)) / 2))
