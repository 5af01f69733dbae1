"""`layers=` takes any body."""

import pickle

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV

from tensorkit import Ops, nn
from tests.estimators.samples import (
    DIRECTION,
    EVEN,
    LABEL,
    LABEL_NEW,
    RAGGED,
    RAGGED_NEW,
    TARGET,
    TARGET_NEW,
    X_NEW,
    X,
    classifier,
    regressor,
)


class Gated(nn.Layer):
    def setup(self, shape):
        self.value, self.gate = (self.parameter((shape[-1], 8)) for _ in range(2))

    def forward(self, x):
        return x @ self.value * Ops.sigmoid(x @ self.gate)


OF_TABLES = {
    "units": 8,
    "NumPy's units": (np.int64(8), np.int32(4)),
    "a layer": nn.Dense(8, "tanh"),
    "a Sequential": nn.Sequential(nn.Dense(8), nn.BatchNorm(), Ops.tanh),
    "mixed": [8, nn.Dropout(0.1), "tanh", lambda x: 2 * x],
    "own": Gated(),
}
OF_SERIES = {
    "units": (8,),
    "LSTM": nn.LSTM(8),
    "Conv1d, which is pooled": nn.Conv1d(8, 3, "relu"),
    "signature": [nn.LogSignature(2), 8],
}


@pytest.mark.parametrize("layers", OF_TABLES.values(), ids=OF_TABLES)
def test_of_tables(layers):
    assert classifier(layers).fit(X, LABEL).score(X_NEW, LABEL_NEW) > 0.93


@pytest.mark.parametrize("layers", OF_SERIES.values(), ids=OF_SERIES)
def test_of_series(layers):
    assert classifier(layers).fit(RAGGED, DIRECTION).score(RAGGED_NEW, DIRECTION) > 0.93


def test_numbers_are_widths():
    weights = regressor((8, 4)).fit(X, TARGET).model_.parameters().values()
    assert [tuple(x.shape) for x in weights if len(x.shape) == 2] == [(3, 8), (8, 4), (4, 1)]


def test_no_body_is_linear_regression():
    y = TARGET + X_NEW[:, 0]
    found = regressor((), weight_decay=0).fit(X, y).predict(X_NEW)
    np.testing.assert_allclose(found, LinearRegression().fit(X, y).predict(X_NEW), atol=0.02)


def test_flatten_needs_even_series():
    model = classifier([nn.Flatten(), 8])
    assert model.fit(EVEN, DIRECTION).score(EVEN, DIRECTION) == 1
    with pytest.raises(ValueError, match=r"Flatten.*padding"):
        model.fit(RAGGED, DIRECTION)


@pytest.mark.parametrize("lengths", [(6, 7), (3, 9)], ids=["even", "ragged"])
def test_tokens(lengths):
    random = np.random.default_rng(0)
    texts = [random.integers(0, 8, n).tolist() for n in random.integers(*lengths, 300)]
    y = [0 in text for text in texts]
    model = classifier([nn.Embedding(8, 4), nn.MaxPool()]).fit(texts[:200], y[:200])
    assert model.score(texts[200:], y[200:]) > 0.95
    assert model.predict([[1, 2], [3, 0, 4]]).tolist() == [False, True]
    assert model.predict([[1, 2] * 10]).tolist() == [False]
    with pytest.raises(IndexError, match="8"):
        model.predict([[1, 8]])


def test_float64():
    model = classifier(nn.Dense(8, "tanh", dtype="float64")).fit(X, LABEL).model_
    assert model.predict(X).dtype == np.float64


def test_a_search_over_bodies():
    y = X[:, 0] * X[:, 1]
    grid = {"layers": [(), nn.Dense(8, "silu")]}
    search = GridSearchCV(regressor(weight_decay=0), grid, cv=2).fit(X, y)
    assert search.best_index_ == 1 and search.best_score_ > 0.9


@pytest.mark.parametrize("is_built", [False, True])
def test_fit_leaves_its_settings_alone(is_built):
    body = nn.Sequential(nn.Dense(8), nn.BatchNorm(), Ops.tanh)
    settings = [body.build(X, seed=0) if is_built else body], nn.Adam(0.02)
    before = pickle.dumps(settings)
    model = classifier(settings[0], optimizer=settings[1])
    first, second = (model.fit(X, LABEL).predict_proba(X) for _ in range(2))
    assert pickle.dumps(settings) == before and np.array_equal(first, second)


def test_a_built_body_starts_from_its_weights():
    body = nn.Dense(8, "tanh").build(X, seed=5)
    model = regressor(body, epochs=1, learning_rate=0, standardize=False).fit(X, TARGET)
    assert np.array_equal(model.model_[0].predict(X), body.predict(X))
    with pytest.raises(ValueError, match=r"built for.*3"):
        model.fit(X[:, :2], TARGET)


@pytest.mark.parametrize("standardize", [False, True])
def test_a_pretrained_body_that_scales_its_inputs(standardize):
    """As that of another estimator does. Scaled twice, all rows would look alike to it."""
    x, new = 100 * X + 5000, 100 * X_NEW + 5000
    body = classifier().fit(x, LABEL).model_[:-1]
    model = regressor(body, standardize=standardize).fit(x, TARGET)
    assert model.score(new, TARGET_NEW) > 0.95
