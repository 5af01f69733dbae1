"""Weights, optimizers and validation, and what bad settings say."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

from tensorkit import Ops, nn
from tests.estimators.samples import (
    DIRECTION,
    LABEL,
    LABEL_NEW,
    RAGGED,
    TARGET,
    TARGET_NEW,
    WORDS,
    X_NEW,
    X,
    classifier,
    regressor,
    with_value,
)

COUNTS = np.arange(len(X)) % 4
NOISY = TARGET + 3 * X_NEW[:, 0]


def test_a_weight_is_a_number_of_copies():
    weighted = regressor().fit(X, NOISY, sample_weight=COUNTS)
    repeated = regressor().fit(X.repeat(COUNTS, 0), NOISY.repeat(COUNTS))
    assert np.array_equal(weighted.predict(X_NEW), repeated.predict(X_NEW))


def test_a_row_of_no_weight_does_not_even_count_in_the_scaling():
    x, y = with_value(X, 0, 1e12), with_value(TARGET, 0, 1e12)
    assert regressor().fit(x, y, sample_weight=COUNTS).score(X_NEW, TARGET_NEW) > 0.99


def test_weights_that_sum_to_one():
    weights = COUNTS / COUNTS.sum()
    assert regressor().fit(X, TARGET, sample_weight=weights).score(X_NEW, TARGET_NEW) > 0.99


@pytest.mark.parametrize("optimizer", [nn.LBFGS(), nn.LevenbergMarquardt()], ids=repr)
def test_weighted_least_squares(optimizer):
    weights = np.exp(X_NEW[:, 1])
    found, expected = (
        each.fit(X, NOISY, sample_weight=weights).predict(X_NEW)
        for each in (regressor((), optimizer=optimizer), LinearRegression())
    )
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("class_weight", [None, "balanced", {"no": 1, "yes": 5}], ids=str)
def test_weighted_logistic_regression(class_weight):
    y = WORDS[1 * (NOISY > 3)]
    ours = classifier((), optimizer=nn.LBFGS(), label_smoothing=0, class_weight=class_weight)
    peer = LogisticRegression(alpha=0, tol=1e-8, class_weight=class_weight)
    found, expected = (each.fit(X, y).predict_proba(X_NEW) for each in (ours, peer))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_balanced_classes_count_the_sample_weights():
    """As in scikit-learn, where a weight of 9 is nine copies here too."""
    model = classifier(class_weight="balanced").fit([[0], [0]], [0, 1], sample_weight=[9, 1])
    assert model.predict_proba([[0]])[0] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_bad_sample_weights(weight):
    with pytest.raises(ValueError, match=r"sample_weight.*row 5"):
        classifier().fit(X, LABEL, sample_weight=with_value(np.ones(len(X)), 5, weight))


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_bad_class_weights(weight):
    with pytest.raises(ValueError, match="class_weight"):
        classifier(class_weight={0: weight, 1: 1}).fit(X, LABEL)


@pytest.mark.parametrize("optimizer", [nn.LBFGS(), nn.LevenbergMarquardt()], ids=repr)
def test_second_order_optimizers_fit_a_curve_closely(optimizer):
    x = np.linspace(0, 6, 100)[:, None]
    y = 1000 + np.sin(x[:, 0])
    assert regressor(8, optimizer=optimizer).fit(x, y).score(x, y) > 0.9999


@pytest.mark.parametrize("loss", ["mae", lambda output, y: Ops.abs(output - y)])
def test_a_robust_loss_ignores_outliers(loss):
    y = with_value(TARGET, slice(0, None, 16), 30)
    assert regressor(loss=loss).fit(X, y).score(X_NEW, TARGET_NEW) > 0.95


def test_patience_stops_early():
    model = regressor(epochs=500, validation=0.25, patience=5, weight_decay=0).fit(X, NOISY)
    history = model.history_
    assert history.reason == "patience" and len(history.validation_loss) == history.epochs < 100
    assert model.score(X_NEW, TARGET_NEW) > 0.8


def test_a_share_of_series_for_validation():
    history = classifier(epochs=20, validation=0.25).fit(RAGGED, DIRECTION).history_
    assert history.epochs == 20 and history.validation_loss[-1] < 0.4


@pytest.mark.parametrize(
    "make, y, new",
    [(regressor, TARGET + 1000, TARGET_NEW + 1000), (classifier, WORDS[LABEL], WORDS[LABEL_NEW])],
    ids=["targets", "labels"],
)
def test_validation_data_is_read_as_training_data_is_or_refused(make, y, new):
    try:
        history = make(validation=(X_NEW, new)).fit(X, y).history_
    except (ValueError, TypeError) as error:
        assert "validation must be" in str(error)
    else:
        assert history.validation_loss[-1] < 0.5


def test_fit_is_silent(capsys):
    regressor().fit(X, TARGET)
    assert capsys.readouterr() == ("", "")


def test_divergence_warns():
    with pytest.warns(RuntimeWarning, match="diverged"):
        model = classifier(learning_rate=1e6).fit(X, LABEL)
    assert model.history_.reason == "diverged"


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("layers", 8.0, "layers must be"),
        ("layers", [[8, 8]], "layers must be"),
        ("layers", 0, "units must be at least 1"),
        ("layers", nn.Dense, "call it"),
        ("layers", nn.LSTM(4), r"\(batch, steps, channels\)"),
        ("epochs", 0, "epochs"),
        ("epochs", 1.5, "epochs"),
        ("batch_size", "auto", "batch_size"),
        ("learning_rate", -1, "rate"),
        ("learning_rate", "adaptive", "rate"),
        ("weight_decay", -1, "weight_decay"),
        ("optimizer", "lbfgs", r"nn\.Adam\(\)"),
        ("optimizer", nn.LevenbergMarquardt(), "use LBFGS"),
        ("validation", 1.5, "validation"),
        ("patience", 0, "patience"),
        ("device", "gpu", "'cuda'"),
        ("label_smoothing", 2, "label_smoothing"),
        ("class_weight", "auto", "class_weight"),
        ("class_weight", {7: 1}, "class_weight"),
    ],
)
def test_a_bad_setting_is_named(name, value, message):
    with pytest.raises((ValueError, TypeError), match=message):
        classifier(**{name: value}).fit(X, LABEL)
