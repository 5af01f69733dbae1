"""A fitted estimator leaves the process: as a pickle, a model file or C, or for the GPU."""

import pickle

import joblib
import numpy as np
import pytest
from scipy.special import softmax

import tensorkit as tk
from tensorkit import nn
from tensorkit.estimators import SignatureFeatures
from tests.estimators.samples import (
    DIRECTION,
    FRAME,
    LABEL,
    RAGGED,
    TARGET,
    WORDS,
    X,
    classifier,
    frames,
    regressor,
)
from tests.export.compiled import Exported

TABLE, SERIES = FRAME * 100 + 1.7e9, frames(RAGGED)
CASES = {
    "classifier": (classifier, TABLE, WORDS[LABEL]),
    "regressor": (regressor, TABLE, 30 * TARGET + 1.7e9),
    "series": (classifier, SERIES, WORDS[DIRECTION]),
    "features": (SignatureFeatures, SERIES, None),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    make, x, y = CASES[request.param]
    return make().fit(x, y), x


def result(estimator, x):
    method = next(n for n in ("predict_proba", "predict", "transform") if hasattr(estimator, n))
    return getattr(estimator, method)(x).reshape(len(x), -1)


def assert_gives(estimator, x, outputs, tolerance):
    """A classifier's model gives logits."""
    found = softmax(outputs, 1) if hasattr(estimator, "classes_") else outputs
    np.testing.assert_allclose(found, result(estimator, x), rtol=0, atol=tolerance)


def test_pickle_and_joblib(case, tmp_path):
    estimator, x = case
    joblib.dump(estimator, path := tmp_path / "estimator.joblib")
    for twin in pickle.loads(pickle.dumps(estimator)), joblib.load(path, mmap_mode="r"):
        assert np.array_equal(result(twin, x), result(estimator, x))


def test_a_pickle_holds_no_training_data():
    x = np.random.default_rng(0).normal(size=(20_000, 3))
    assert len(pickle.dumps(regressor(8, epochs=1).fit(x, x[:, 0]))) < 20_000


def test_the_model_file_has_the_scaling_and_the_columns(case, tmp_path):
    estimator, x = case
    estimator.model_.save(path := tmp_path / "model.safetensors")
    turned = x.iloc[:, ::-1] if x is TABLE else [each.iloc[:, ::-1] for each in x]
    assert_gives(estimator, x, nn.load(path).predict(turned), 1e-6)


def test_c(case, tmp_path):
    estimator, x = case
    exported = Exported(estimator, tmp_path)
    if x is TABLE:
        outputs = exported.predict(x)
    else:
        outputs = np.array([exported.predict_series(each)[0] for each in x])
    assert_gives(estimator, x, outputs, 1e-3)
    for role, name in ("columns", "feature_names_in_"), ("classes", "classes_"):
        if names := list(getattr(estimator, name, ())):
            assert exported.strings(role, len(names)) == names


def test_c_needs_a_fitted_estimator(tmp_path):
    with pytest.raises(TypeError, match="fitted estimator"):
        tk.export_c(classifier(), tmp_path / "model.c")


@pytest.mark.parametrize("make, y", [(classifier, LABEL), (regressor, TARGET)])
def test_on_a_gpu(cuda, make, y):
    there, here = (make(4, epochs=2, device=device).fit(X, y) for device in (cuda, "cpu"))
    assert there.model_.device == "cuda"
    for each in there, pickle.loads(pickle.dumps(there)):
        found = result(each, X)
        assert type(found) is np.ndarray
        np.testing.assert_allclose(found, result(here, X), atol=1e-3)
