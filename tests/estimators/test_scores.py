"""With no arguments, against scikit-learn's own models and against known answers."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.base import is_classifier
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import get_scorer
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.estimators.samples import TARGET, TARGET_NEW, X_NEW, X, classifier, regressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
XOR = np.array([0, 1, 1, 0])
DATA = {
    "iris": lambda: datasets.load_iris(return_X_y=True),
    "digits": lambda: datasets.load_digits(return_X_y=True),
    "breast cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
    "diabetes": lambda: datasets.load_diabetes(return_X_y=True),
    "friedman": lambda: datasets.make_friedman1(600, noise=1, random_state=0),
}


@pytest.mark.parametrize("name", DATA)
def test_matches_an_mlp_even_if_that_is_given_scaled_inputs(name):
    x, y = DATA[name]()
    ours, peer = (
        (classifier(), MLPClassifier) if y.dtype.kind == "i" else (regressor(), MLPRegressor)
    )
    y = y if is_classifier(ours) else (y - y.mean()) / y.std()
    peer = make_pipeline(StandardScaler(), peer(random_state=0))
    folds = KFold(3, shuffle=True, random_state=0)
    found, expected = (cross_val_score(each, x, y, cv=folds).mean() for each in (ours, peer))
    # One iris is 0.007.
    assert found > expected - 0.01


def shortfall(ours, linear, features, targets, scoring):
    """On new rows, after 300 noisy ones. The truth is linear, so `linear` is about the best."""
    gaps = []
    for random in map(np.random.default_rng, range(4)):
        x = random.normal(size=(3000, features))
        y = targets(x[:, :3].sum(1), random.logistic(size=len(x)))
        best, found = (
            get_scorer(scoring)(each.fit(x[:300], y[:300]), x[300:], y[300:])
            for each in (linear, ours)
        )
        gaps.append(best - found)
    return np.mean(gaps)


@pytest.mark.parametrize("features", [5, 10, 30])
class TestNoiseIsNotLearnedByHeart:
    def test_in_targets(self, features):
        assert shortfall(regressor(), RidgeCV(), features, np.add, "r2") < 0.06

    def test_in_labels(self, features):
        def labels(signal, noise):
            return signal + 1.5 * noise > 0

        assert (
            shortfall(classifier(), LogisticRegression(), features, labels, "neg_log_loss") < 0.06
        )

    def test_alone(self, features):
        assert shortfall(regressor(), RidgeCV(), features, lambda _, noise: noise, "r2") < 0.1


@pytest.mark.parametrize("copies", [1, 100])
def test_xor(copies):
    x, y = np.tile(CORNERS, (copies, 1)), np.tile(XOR, copies)
    assert np.array_equal(classifier().fit(x, y).predict(CORNERS), XOR)
    assert regressor().fit(x, y).predict(CORNERS) == pytest.approx(XOR, abs=0.05)


@pytest.mark.parametrize("settings", [{}, {"label_smoothing": 0}], ids=["default", "unsmoothed"])
def test_probabilities_match_the_frequencies_of_repeated_rows(settings):
    shares = np.array([0.01, 0.3, 0.8, 0.99])
    y = (np.arange(2000) < 2000 * shares[:, None]).ravel()
    model = classifier(**settings).fit(CORNERS.repeat(2000, 0), y)
    assert model.predict_proba(CORNERS)[:, 1] == pytest.approx(shares, abs=0.015)


def test_repeats_of_a_few_points_count_as_evidence():
    random = np.random.default_rng(0)
    x = random.integers(0, 4, (20000, 3))
    y = random.normal(size=(4, 4, 4))[*x.T]
    assert regressor().fit(x, y).score(x, y) > 0.98
    bits = random.integers(0, 2, (10000, 6))
    assert classifier().fit(bits, bits.sum(1) % 2).score(bits, bits.sum(1) % 2) == 1


def test_a_rare_class_is_ranked():
    random = np.random.default_rng(0)
    x = random.normal(size=(40000, 20))
    y = x[:, 0] + 0.5 * random.normal(size=len(x)) > 2.9
    model = classifier().fit(x[::2], y[::2])
    assert get_scorer("roc_auc")(model, x[1::2], y[1::2]) > 0.95


def test_half_the_rows_are_the_same():
    """Their targets lie around one that the other rows do not suggest."""
    x = np.concatenate([X, np.zeros_like(X)])
    model = regressor().fit(x, np.concatenate([TARGET, np.tile([0, 0, 0, 2], len(X) // 4)]))
    assert model.predict(x[-1:]) == pytest.approx(0.5, abs=0.15)
    assert model.score(X_NEW, TARGET_NEW) > 0.95


def test_each_target_has_its_own_scale():
    def targets(x):
        return x * [1e-6, 1, 1e6] + [0, 1e9, 0]

    found = regressor().fit(X, targets(X)).predict(X_NEW)
    assert (abs(found - targets(X_NEW)).mean(0) < [1e-7, 0.1, 1e5]).all()


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_predictions_have_the_shape_of_the_targets(shape):
    y = TARGET.reshape(shape)
    model = regressor().fit(X, y)
    assert model.predict(X).shape == y.shape and model.predict(X[:1]).shape == y[:1].shape


@pytest.mark.parametrize("value", [0, 0.1, 1.7e9 + 0.1])
def test_a_constant_target(value):
    found = regressor().fit(X, np.c_[np.full(len(X), value), TARGET]).predict(X_NEW)
    assert found[:, 0] == pytest.approx(value, rel=1e-12, abs=0)
    assert abs(found[:, 1] - TARGET_NEW).mean() < 0.2


def test_a_column_that_was_constant_is_ignored():
    model = regressor().fit(np.c_[X, np.full(len(X), 0.1)], TARGET)
    same, other = (model.predict(np.c_[X_NEW, np.full(len(X), value)]) for value in (0.1, 1e6))
    assert np.array_equal(same, other) and abs(same - TARGET_NEW).mean() < 0.2


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_very_few_rows(rows):
    x, y = X[:rows], TARGET[:rows]
    assert regressor().fit(x, y).predict(x) == pytest.approx(y, abs=0.1)
    if rows > 1:
        assert classifier().fit(x, range(rows)).predict(x).tolist() == list(range(rows))
