"""Tables and labels, in the forms that users hold them."""

import numpy as np
import pandas as pd
import pytest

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

WHOLE = np.rint(10 * X + 100)


def read_only(x):
    return np.broadcast_to(x, x.shape)


@pytest.fixture(scope="module")
def of_frame():
    return regressor().fit(FRAME, TARGET)


@pytest.mark.parametrize(
    "scale, offset", [(100, 1.7e9), (1e-30, 0), (1e45, 0), ([1e-8, -1, 1e8], [1, 1e6, 0])]
)
def test_the_units_of_the_inputs_do_not_matter(scale, offset):
    x, new = X * scale + offset, X_NEW * scale + offset
    assert regressor().fit(x, TARGET).score(new, TARGET_NEW) > 0.995
    assert classifier().fit(x, LABEL).score(new, LABEL_NEW) > 0.94


@pytest.mark.parametrize("scale, offset", [(30, 1.7e9), (1e-45, 0), (-1e45, 0)])
def test_nor_do_those_of_the_targets(scale, offset):
    model = regressor().fit(X, TARGET * scale + offset)
    assert model.score(X_NEW, TARGET_NEW * scale + offset) > 0.995


@pytest.mark.parametrize(
    "x",
    [X, np.sign(X), np.c_[X[:, :2], 1.7e18 + 864e11 * (X[:, 2] > 0)]],
    ids=["distinct", "repeated", "dates in nanoseconds"],
)
def test_nor_does_the_order_of_the_rows(x):
    expected = classifier().fit(x, LABEL).predict_proba(x)
    assert np.array_equal(classifier().fit(x[::-1], LABEL[::-1]).predict_proba(x), expected)


FORMS = {
    **{x: lambda table, x=x: table.astype(x) for x in ("f4", "f2", "i8", "u1", ">f8", "O")},
    "Fortran": np.asfortranarray,
    "strided": lambda x: x.repeat(2, 1)[:, ::2],
    "read-only": read_only,
    "list": np.ndarray.tolist,
    "list of rows": list,
    "unnamed frame": pd.DataFrame,
    "nullable frame": lambda x: pd.DataFrame(x).astype({0: "Int64", 1: "Float32", 2: "category"}),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_nor_does_the_form(form):
    expected = regressor().fit(WHOLE, TARGET).predict(WHOLE)
    found = regressor().fit(form(WHOLE), read_only(TARGET)).predict(form(WHOLE))
    assert type(found) is np.ndarray and found.dtype == np.float64
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_bools_are_zeros_and_ones():
    found, expected = (regressor().fit(x, LABEL > 0).predict(x) for x in (X > 0, 1.0 * (X > 0)))
    assert np.array_equal(found, expected)


LABELS = {
    "strings": WORDS[LABEL],
    "list": WORDS[LABEL].tolist(),
    "objects": WORDS.astype(object)[LABEL],
    "bools": LABEL > 0,
    "with gaps": 1000 * LABEL - 7,
    "whole floats": LABEL + 1.0,
    "str": pd.Series(WORDS[LABEL], index=np.arange(len(X))[::-1]),
    "string": pd.Series(WORDS[LABEL], dtype="string"),
    "category": pd.Series(pd.Categorical(WORDS[LABEL], ["yes", "unused", "no"])),
    "Int64": pd.Series(LABEL + 5, dtype="Int64"),
    "boolean": pd.Series(LABEL > 0, dtype="boolean"),
}


@pytest.mark.parametrize("y", LABELS.values(), ids=LABELS)
def test_labels_of_any_kind(y):
    model, expected = classifier().fit(X, y), classifier().fit(X, LABEL)
    assert model.classes_.tolist() == sorted(set(y))
    assert np.array_equal(model.predict_proba(X), expected.predict_proba(X))
    assert np.array_equal(model.predict(X), model.classes_[expected.predict(X)])
    assert model.score(X, y) > 0.95


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_a_missing_label_is_named(dtype):
    y = with_value(pd.Series(WORDS[LABEL], dtype=dtype), 5, None)
    with pytest.raises(ValueError, match="row 5"):
        classifier().fit(X, y)


@pytest.mark.parametrize(
    "make, y, message",
    [
        (classifier, TARGET, "continuous"),
        (classifier, np.eye(2)[LABEL], "1d array"),
        (classifier, ["same"] * len(X), r"1 class, \['same'\]"),
        (classifier, LABEL[1:], "128 samples and y has 127"),
        (regressor, with_value(TARGET, 5, np.nan), "y .*NaN"),
        (regressor, WORDS[LABEL], "string|text"),
    ],
)
def test_bad_targets(make, y, message):
    with pytest.raises(ValueError, match=message):
        make().fit(X, y)


def test_columns_are_matched_by_name(of_frame):
    assert of_frame.feature_names_in_.tolist() == ["a", "b", "c"]
    expected = regressor().fit(X, TARGET).predict(X)
    assert np.array_equal(of_frame.predict(FRAME), expected)
    assert np.array_equal(of_frame.predict(FRAME[["c", "a", "b"]]), expected)


def test_an_array_goes_by_position_with_a_warning(of_frame):
    with pytest.warns(UserWarning, match="feature names"):
        assert np.array_equal(of_frame.predict(X), of_frame.predict(FRAME))


@pytest.mark.parametrize(
    "frame, message",
    [
        (FRAME[["a", "c"]], r"lacks the columns \['b'\]"),
        (FRAME.assign(d=1), r"new ones \['d'\]"),
        (FRAME.rename(columns={"b": "B"}), r"\['b'\].*\['B'\]"),
        (FRAME[["a", "b", "b"]], "'b'"),
        (FRAME[["a", "b", "c", "c"]], "'c'"),
    ],
)
def test_other_columns_are_refused(of_frame, frame, message):
    with pytest.raises(ValueError, match=message):
        of_frame.predict(frame)


@pytest.mark.parametrize("dtype, value", [(float, np.nan), (float, np.inf), ("Float64", pd.NA)])
def test_a_missing_value_is_named(of_frame, dtype, value):
    frame = with_value(FRAME.astype(dtype), (5, 1), value)
    for call in of_frame.predict, lambda x: regressor().fit(x, TARGET):
        with pytest.raises(ValueError, match=r"(NaN|inf) at row 5, column (1|'b')"):
            call(frame)


def test_a_missing_value_is_named_in_the_users_order_of_columns(of_frame):
    with pytest.raises(ValueError, match=r"row 5, column (0|'c')"):
        of_frame.predict(with_value(FRAME[["c", "b", "a"]], (5, 0), np.nan))


@pytest.mark.parametrize("column", ["Oslo", pd.Timestamp("2020-01-01")], ids=["text", "dates"])
def test_a_column_that_is_not_numbers_is_named(column):
    with pytest.raises((ValueError, TypeError), match=r"column 3|'where'"):
        regressor().fit(FRAME.assign(where=column), TARGET)


def test_a_value_that_overflows_the_network_is_refused():
    """Exporters write the largest double for a missing one. It must not become the first class."""
    model = classifier().fit(X, LABEL)
    with pytest.raises(ValueError, match="row 5"):
        model.predict(with_value(X, (5, 1), np.finfo(float).max))
