"""`SignatureFeatures` gives pysiglib's numbers, under names that say what they are."""

import re

import numpy as np
import pandas as pd
import pytest

from tensorkit.estimators import SignatureFeatures
from tests.estimators.samples import EVEN, RAGGED, RAGGED_NEW, X, frames

PLAIN = {"time_aug": False, "basepoint": False, "standardize": False}


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("time_aug, lead_lag", [(True, False), (False, True), (True, True)])
def test_against_pysiglib(log, time_aug, lead_lag):
    peer, flags = pytest.importorskip("pysiglib"), {"time_aug": time_aug, "lead_lag": lead_lag}
    steps = np.concatenate(RAGGED)
    paths = [np.r_[[[0, 0]], (x - steps.mean(0)) / steps.std(0)] for x in RAGGED_NEW]
    peer.prepare_log_sig(2, 3, method=1, device="cpu", **flags)
    expected = [
        peer.log_sig(x, 3, method=1, **flags) if log else peer.sig(x, 3, **flags) for x in paths
    ]
    features = SignatureFeatures(3, log=log, **flags).fit(RAGGED)
    np.testing.assert_allclose(features.transform(RAGGED_NEW), expected, atol=1e-10)
    assert len(set(features.get_feature_names_out())) == len(expected[0])


@pytest.mark.parametrize("series", [RAGGED, frames(RAGGED), EVEN, X], ids=range(4))
def test_fit_transform_is_fit_and_then_transform(series):
    expected = SignatureFeatures(dyadic=2).fit(series).transform(series)
    np.testing.assert_allclose(
        SignatureFeatures(dyadic=2).fit_transform(series), expected, atol=1e-12
    )


def word_of(path, letters):
    """The iterated integral along straight segments, by Chen's identity."""
    prefixes = np.r_[1.0, np.zeros(len(letters))]
    for step in np.diff(path[letters].to_numpy(), axis=0):
        for end in range(len(letters), 0, -1):
            for start in range(end):
                prefixes[end] += prefixes[start] * np.prod(
                    step[start:end] / np.arange(1, end - start + 1)
                )
    return prefixes[-1]


def named(series, degree, **options):
    features = SignatureFeatures(degree, **PLAIN | options).set_output(transform="pandas")
    return features.fit_transform([series]).iloc[0]


@pytest.mark.parametrize("lead_lag", [False, True])
def test_each_name_is_the_word_of_its_value(lead_lag):
    path = series = frames(EVEN)[0]
    if lead_lag:
        twice = series.loc[series.index.repeat(2)]
        lag, lead = twice[:-1].add_suffix(" lag"), twice[1:].add_suffix(" lead")
        path = lag.reset_index(drop=True).join(lead.reset_index(drop=True))
    path = path.assign(time=np.linspace(0, 1, len(path)))
    for name, value in named(series, 3, time_aug=True, lead_lag=lead_lag).items():
        assert value == pytest.approx(word_of(path, name[2:-1].split(", ")), abs=1e-10), name


def test_names_of_parts():
    series = frames(EVEN)[0]
    for name, value in named(series, 2, dyadic=3).items():
        word, part, parts = re.fullmatch(r"S\((.*)\) (\d)/(\d)", name).groups()
        size = (len(series) - 1) // int(parts)
        piece = series[(int(part) - 1) * size : int(part) * size + 1]
        assert value == pytest.approx(word_of(piece, word.split(", ")), abs=1e-10), name


def test_names_of_a_log_signature():
    series = frames(EVEN)[0]
    u, v, uv, vu = (word_of(series, list(word)) for word in ("u", "v", "uv", "vu"))
    expected = {"log S(u)": u, "log S(v)": v, "log S(u, v)": (uv - vu) / 2}
    assert named(series, 2, log=True).to_dict() == pytest.approx(expected)


def test_a_frame_comes_back_with_the_index_of_the_column():
    column = pd.Series(RAGGED, index=np.arange(len(RAGGED))[::-1] + 5)
    found = SignatureFeatures().set_output(transform="pandas").fit_transform(column)
    assert found.index.equals(column.index)


def test_channels_are_matched_by_name():
    features = SignatureFeatures().fit(frames(RAGGED))
    found = features.transform([each[["v", "u"]] for each in frames(RAGGED)])
    assert np.array_equal(found, SignatureFeatures().fit_transform(RAGGED))


def test_a_row_of_a_table_is_a_series_of_one_channel():
    found, expected = (SignatureFeatures().fit_transform(x) for x in (X, X[..., None]))
    assert np.array_equal(found, expected)


def test_units_do_not_matter():
    found = SignatureFeatures().fit_transform([x * [100, 1e-9] + [1.7e9, 0] for x in RAGGED])
    np.testing.assert_allclose(found, SignatureFeatures().fit_transform(RAGGED), atol=1e-6)


@pytest.mark.parametrize("given, expected", [("f4", "f4"), ("f8", "f8"), ("i4", "f8")])
def test_dtypes(given, expected):
    for series in EVEN.astype(given), [x.astype(given) for x in RAGGED]:
        assert SignatureFeatures().fit_transform(series).dtype == expected


@pytest.mark.parametrize(
    "settings, message",
    [({"degree": 0}, "degree"), ({"degree": 30}, "degree 30"), ({"dyadic": 0}, "dyadic")],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        SignatureFeatures(**settings).fit(RAGGED)
