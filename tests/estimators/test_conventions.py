"""The estimators keep scikit-learn's conventions, and cost nothing to those who do not use them."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier, StackingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.utils import estimator_checks

from tensorkit import nn
from tensorkit.estimators import Classifier, Regressor, SignatureFeatures
from tests.estimators.samples import (
    FRAME,
    LABEL,
    LABEL_NEW,
    TARGET,
    TARGET_NEW,
    WORDS,
    X_NEW,
    X,
    classifier,
    regressor,
    with_value,
)


@estimator_checks.parametrize_with_checks(
    [
        Classifier(),
        Regressor(),
        SignatureFeatures(),
        Classifier([nn.Dense(8, "tanh")], class_weight="balanced"),
        Regressor(8, loss="huber", optimizer=nn.Adam(0.02)),
        SignatureFeatures(3, log=True, dyadic=2, standardize=False),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_global_output_transform_pandas,
    ],
)
def test_scikit_learns_checks_of_names(check):
    """Not `check_dataframe_column_names_consistency`, which wants reordered columns refused."""
    check("SignatureFeatures", SignatureFeatures())


def test_importing_tensorkit_loads_no_peer(run_python):
    done = run_python("""
        import sys, tensorkit as tk
        tk.nn.Sequential(tk.nn.Dense(2)).predict([[1.0]])
        print({"sklearn", "torch", "jax", "dask", "pandas"} & set(sys.modules))
    """)
    assert done.stdout.strip() == "set()"


def test_a_missing_extra_names_the_command(run_python):
    done = run_python("""
        import sys
        sys.modules["sklearn"] = None
        try:
            import tensorkit.estimators
        except ImportError as error:
            print(error)
    """)
    assert "pip install" in done.stdout and "sklearn" in done.stdout


def test_a_seed_decides_the_model():
    first, again, other = (regressor(random_state=s).fit(X, TARGET).predict(X) for s in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_the_number_of_threads_does_not(threads):
    expected = regressor().fit(X, TARGET).predict(X)
    threads(3)
    assert np.array_equal(regressor().fit(X, TARGET).predict(X), expected)


def test_a_second_fit_starts_afresh():
    model = classifier().fit(FRAME[["a", "b"]], np.arange(len(X)) % 3).fit(X, WORDS[LABEL])
    assert not hasattr(model, "feature_names_in_") and model.n_features_in_ == 3
    assert np.array_equal(model.predict_proba(X), classifier().fit(X, LABEL).predict_proba(X))


@pytest.mark.parametrize(
    "x, y, settings",
    [
        (with_value(X, (5, 1), np.nan), LABEL, {}),
        (X[:, :2], LABEL[1:], {}),
        (X, np.zeros(len(X)), {}),
        (X, LABEL, {"epochs": 0}),
        (X, LABEL, {"layers": 2.5}),
    ],
)
def test_a_failed_refit_leaves_the_old_model_or_none(x, y, settings):
    model = classifier().fit(X, WORDS[LABEL])
    expected = model.predict(X)
    with pytest.raises(ValueError):
        model.set_params(**settings).fit(x, y)
    if hasattr(model, "model_"):
        assert np.array_equal(model.predict(X), expected)
    else:
        with pytest.raises(NotFittedError):
            model.predict(X)
    model.set_params(epochs=None, layers=None).fit(X, WORDS[LABEL])
    assert np.array_equal(model.predict(X), expected)


def test_inside_ensembles():
    for outer in BaggingClassifier(classifier(), 3), CalibratedClassifierCV(classifier(), cv=2):
        assert outer.fit(X, LABEL).score(X_NEW, LABEL_NEW) > 0.9
    stack = StackingRegressor([("a", regressor()), ("b", regressor(()))], cv=2)
    assert clone(stack).fit(X, TARGET).score(X_NEW, TARGET_NEW) > 0.99


def test_inspection_finds_the_coefficients():
    model = regressor().fit(FRAME, TARGET)
    found = permutation_importance(model, FRAME, TARGET, random_state=0)
    assert found.importances_mean.argsort().tolist() == [0, 1, 2]
    curve = partial_dependence(model, FRAME, ["b"], grid_resolution=5)
    assert np.polyfit(curve.grid_values[0], curve.average[0], 1)[0] == pytest.approx(2, abs=0.1)
