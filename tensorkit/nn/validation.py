"""The rows that `fit` trains on, and those that it validates on."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from tensorkit.core.arguments import real
from tensorkit.core.arrays import Array
from tensorkit.core.storage import moved
from tensorkit.nn.batches import Rows
from tensorkit.nn.data import Samples, as_samples
from tensorkit.nn.layer import Layer
from tensorkit.nn.objective import Objective
from tensorkit.nn.rehearsal import rehearse
from tensorkit.operators.ragged import is_listed

__all__ = ["divided"]


_VALIDATING = "fit, in the validation data"


def _as_validation(
    model: Layer, given: Any, lengths: Any, is_padded: bool
) -> Samples | float | None:
    if given is None or isinstance(given, numbers.Real):
        if lengths is not None:
            raise ValueError(f"fit: validation_lengths needs validation=(x, y), not {given}")
        return None if given is None else real(given, "fit", "a share for validation", "(0, 1)")
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise ValueError(
            "fit: validation must be (x, y), (x, y, sample_weight) or a share of the rows, "
            f"not a {type(given).__name__} of another form"
        )
    x, y, weights = (*given, None)[:3]
    held = as_samples(_VALIDATING, x, y, weights, lengths, model._columns)
    if is_padded and held.lengths is None and not is_listed(x):
        raise ValueError(
            "fit: x has unequal lengths, so the validation data needs validation_lengths; "
            "without them its padding would count"
        )
    return held


def divided(
    objective: Objective, samples: Samples, given: Any, lengths: Any, seed: int
) -> tuple[Rows, Rows | None]:
    """The rows to train on, and those to validate on, from these two arguments of `fit`."""
    validation = _as_validation(objective.model, given, lengths, samples.lengths is not None)
    checked = objective.checked("fit", samples)
    if validation is None:
        return objective.rows("fit", checked), None
    if isinstance(validation, Samples):
        held = objective.checked(_VALIDATING, validation)
        return objective.rows("fit", checked), objective.rows(_VALIDATING, held)
    y, random = samples.y, np.random.default_rng([seed, 2])
    if samples.lengths is not None and y.ndim > 1:
        y = y[:, 0] if rehearse(objective.model, samples.x, has_lengths=True).gives_series else y
    first, second = _split(y, validation, objective.loss.has_classes, random)
    return objective.rows("fit", checked, first), objective.rows("fit", checked, second)


def _split(
    y: Array, share: float, is_classes: bool, random: np.random.Generator
) -> tuple[Array, Array]:
    """The rows to train on and those to validate on, which are evenly spaced among sorted targets.

    So each class gives its share to within one row, though never its only one.
    """
    count = y.shape[0]
    held = min(max(round(share * count), 1), count - 1)
    table = moved(y, "cpu", "fit").reshape(count, -1).astype(np.float64)
    keys = table.argmax(1) if is_classes and table.shape[1] > 1 else table[:, 0]
    order = np.lexsort(np.stack([random.random(count), keys]))
    is_held = np.zeros(count, bool)
    is_held[order[(np.arange(held) * count + random.integers(count)) // max(held, 1)]] = True
    if is_classes and (keys == keys.round()).all():
        is_held[order[_first_of_lost_classes(keys[order], is_held[order])]] = False
    if not is_held.any():
        raise ValueError(f"fit: {count} rows are too few to set a share of {share} aside")
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def _first_of_lost_classes(labels: Array, is_held: Array) -> Array:
    starts = np.unique(labels, return_index=True)[1]
    lost: Array = starts[np.logical_and.reduceat(is_held, starts)]
    return lost
