"""Small data and seeded estimators. The tests share these shapes, and so their machine code."""

import functools

import numpy as np
import pandas as pd

from tensorkit.estimators import Classifier, Regressor

classifier = functools.partial(Classifier, random_state=0)
regressor = functools.partial(Regressor, random_state=0)

_random = np.random.default_rng(0)
X, X_NEW = _random.normal(size=(2, 128, 3))
TARGET, TARGET_NEW = X @ [1.0, 2, 3], X_NEW @ [1.0, 2, 3]
LABEL, LABEL_NEW = (TARGET > 0).astype(int), (TARGET_NEW > 0).astype(int)
WORDS = np.array(["no", "yes"])
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


def _drifting(lengths):
    """Walks whose first channel goes up or down."""
    drifts = np.outer(2 * DIRECTION - 1, [1, 0])
    return [_random.normal(x, 0.5, (n, 2)).cumsum(0) for x, n in zip(drifts, lengths, strict=True)]


DIRECTION = np.arange(64) % 2
RAGGED, RAGGED_NEW = (_drifting(_random.integers(4, 10, 64)) for _ in range(2))
EVEN = np.stack(_drifting([9] * 64))


def frames(series):
    return [pd.DataFrame(each, columns=["u", "v"]) for each in series]


def objects(series):
    return np.fromiter(series, object, len(series))


def with_value(table, index, value):
    table = table.copy()
    getattr(table, "iloc", table)[index] = value
    return table
