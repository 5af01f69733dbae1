"""Series, in the forms that users hold them, and through scikit-learn's tools."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tensorkit.estimators import SignatureFeatures
from tests.estimators.samples import (
    DIRECTION,
    EVEN,
    RAGGED,
    RAGGED_NEW,
    classifier,
    frames,
    objects,
    regressor,
    with_value,
)

FORMS = {
    "list": list,
    "tuple": tuple,
    "nested lists": lambda series: [each.tolist() for each in series],
    "frames": frames,
    "objects": objects,
    "column": lambda series: pd.Series(list(series), index=np.arange(len(series))[::-1] + 5),
    "column of frames": lambda series: pd.Series(objects(frames(series))),
}


@pytest.fixture(scope="module")
def fitted():
    return classifier().fit(RAGGED, DIRECTION)


def test_japanese_vowels():
    with np.load(Path(__file__).parents[2] / "examples/japanese_vowels.npz") as data:
        train, test = (
            (
                [x[:n] for x, n in zip(data[f"x_{part}"], data[f"len_{part}"], strict=True)],
                data["classes"][data[f"y_{part}"]],
            )
            for part in ("train", "test")
        )
    assert classifier().fit(*train).score(*test) > 0.95


@pytest.mark.parametrize("series", [RAGGED, EVEN], ids=["ragged", "even"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_form_does_not_matter(form, series):
    found, expected = (
        classifier(epochs=5).fit(x, DIRECTION).predict_proba(x) for x in (form(series), series)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_nor_does_the_order(fitted):
    found = classifier().fit(RAGGED[::-1], DIRECTION[::-1]).predict_proba(RAGGED)
    assert np.array_equal(found, fitted.predict_proba(RAGGED))


def test_nor_do_the_units():
    train, new = ([x * [100, 1e-9] + [1.7e9, 0] for x in each] for each in (RAGGED, RAGGED_NEW))
    assert classifier().fit(train, DIRECTION).score(new, DIRECTION) > 0.95


def test_a_series_gives_what_it_would_alone(fitted):
    series = [*RAGGED[:3], EVEN[0, :1], np.concatenate(EVEN[:5])]
    alone = [fitted.predict_proba([each])[0] for each in series]
    np.testing.assert_allclose(fitted.predict_proba(series), alone, atol=1e-5)


def test_even_series_after_ragged_ones_and_the_reverse(fitted):
    assert fitted.score(EVEN, DIRECTION) == fitted.score(list(EVEN), DIRECTION) > 0.95
    assert classifier().fit(list(EVEN), DIRECTION).score(RAGGED, DIRECTION) > 0.9


def test_series_that_differ_only_by_zeros_at_the_end():
    """Padded, they are the same."""
    series = [np.array([[1.0, 1], [0, 0], [0, 0], [0, 0]])[:n] for n in (2, 4)]
    assert classifier().fit(series, ["a", "b"]).predict(series).tolist() == ["a", "b"]


def test_a_regressor_finds_the_change():
    train, new = ([x[-1] - x[0] for x in each] for each in (RAGGED, RAGGED_NEW))
    assert regressor().fit(RAGGED, train).score(RAGGED_NEW, new) > 0.9


def test_channels_are_matched_by_name_in_each_frame(fitted):
    mixed = [x[["v", "u"]] if i % 3 == 1 else x for i, x in enumerate(frames(RAGGED))]
    model = classifier().fit(mixed, DIRECTION)
    assert model.feature_names_in_.tolist() == ["u", "v"] and model.n_features_in_ == 2
    assert np.array_equal(model.predict_proba(mixed[1:]), fitted.predict_proba(RAGGED[1:]))
    with pytest.raises(ValueError, match=r"lacks the columns \['v'\]"):
        model.predict([mixed[0], mixed[1][["u"]]])


@pytest.mark.parametrize(
    "last, message",
    [
        (with_value(EVEN[0], (2, 1), np.nan), "NaN at row 63, position 2, column 1"),
        (np.ones((4, 3)), r"series 63 has shape \(4, 3\)"),
        (np.ones((0, 2)), r"series 63 has shape \(0, 2\)"),
    ],
)
def test_a_bad_series_is_named(fitted, last, message):
    for call in fitted.predict, lambda x: classifier().fit(x, DIRECTION):
        with pytest.raises(ValueError, match=message):
            call([*RAGGED[:-1], last])


@pytest.mark.parametrize(
    "x, message",
    [
        (RAGGED[0], "fitted on series"),
        ([np.ones((4, 3))], "3 features.*expecting 2"),
        ([np.ones(4), np.ones(5)], r"x\[:, None\]"),
        (EVEN[None], r"shape \(64, 9, 2\)"),
    ],
)
def test_what_is_no_batch_of_such_series(fitted, x, message):
    with pytest.raises(ValueError, match=message):
        fitted.predict(x)


@pytest.mark.parametrize(
    "series", [EVEN, *(FORMS[x](RAGGED) for x in ("list", "frames", "objects", "column"))]
)
def test_cross_validation(series):
    linear = make_pipeline(SignatureFeatures(), StandardScaler(), LogisticRegression())
    for model in classifier(), linear:
        assert cross_val_score(model, series, DIRECTION, cv=2, error_score="raise").min() > 0.9


def test_a_search_through_a_pipeline():
    """Only the area that a loop encloses tells which way it turns, and that needs degree 2."""
    loops = []
    for way, length in zip(2 * DIRECTION - 1, map(len, RAGGED), strict=True):
        angles = np.linspace(0, 2 * np.pi * way, length + 2)
        loops.append(np.c_[np.cos(angles), np.sin(angles)].round(9))
    pipeline = make_pipeline(SignatureFeatures(), classifier())
    search = GridSearchCV(pipeline, {"signaturefeatures__degree": [1, 2]}, cv=2)
    search.fit(loops, DIRECTION)
    assert search.cv_results_["mean_test_score"].tolist() == [0.5, 1]
