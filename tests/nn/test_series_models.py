"""Models of series as wholes: saving, showing and changing them, and what they learn."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tensorkit import nn
from tests.nn.reference import assert_holds, built
from tests.nn.series import LAYERS, SERIES, around, assert_each_close, each_layer


@each_layer
def test_a_layer_comes_back_from_a_file_and_from_a_pickle(make, path):
    (model := around(make())).save(path)
    for restored in nn.load(path), pickle.loads(pickle.dumps(model)):
        assert_holds(restored, model)
        assert_each_close(restored.predict(SERIES), model.predict(SERIES), 0)


@each_layer
def test_the_repr_makes_the_same_layer(make):
    model = around(make())
    assert_each_close(
        around(eval(repr(model[1]), {name: getattr(nn, name) for name in nn.__all__})).predict(
            SERIES
        ),
        model.predict(SERIES),
    )


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [
        ("lstm", "4", 128),
        ("gru", "9, 4", 108),
        ("conv valid", "4, 4", 40),
        ("mean windows", "4, 3", 0),
        ("max", "3", 0),
        ("last", "3", 0),
        ("attention", "9, 4", 68),
        ("transform", "17, 7", 0),
        ("signature", "20", 0),
        ("dyadic", "36", 0),
        ("log signature", "14", 0),
    ],
)
def test_the_summary_has_the_output_shape_and_the_count(name, shape, count):
    model = around(LAYERS[name]())
    row = " ".join(model.summary().splitlines()[2].split())
    assert row == f"1 {model[1]!r} (batch, {shape}) {count}"


@pytest.mark.parametrize(
    ("kind", "arguments", "name", "value"),
    [
        (nn.LSTM, [4], "reverse", True),
        (nn.GRU, [4], "sequences", True),
        (nn.Conv1d, [4, 2], "stride", 2),
        (nn.Conv1d, [4, 2], "dilation", 3),
        (nn.Conv1d, [4, 2], "padding", "causal"),
        (nn.Conv1d, [4, 2], "activation", "tanh"),
        (nn.MeanPool, [], "size", 2),
        (nn.MaxPool, [2], "stride", 1),
        (nn.MultiHeadAttention, [3], "causal", True),
        (nn.TransformPath, [], "lead_lag", True),
        (nn.Signature, [2], "basepoint", True),
        (nn.Signature, [2], "window", 3),
        (nn.LogSignature, [2], "degree", 3),
        (nn.LogSignature, [2], "time_aug", True),
        (nn.LogSignature, [3], "basis", "brackets"),
    ],
)
def test_a_changed_setting_shows_in_predictions_and_in_the_file(kind, arguments, name, value, path):
    layer = built(kind(*arguments), SERIES)
    layer.predict(SERIES)
    setattr(layer, name, value)
    layer.save(path)
    fresh = kind(value) if name == "degree" else kind(*arguments, **{name: value})
    expected = built(fresh, SERIES).predict(SERIES)
    for each in layer, nn.load(path):
        assert_each_close(each.predict(SERIES), expected, 0)


@pytest.mark.parametrize(
    ("layer", "name", "value", "message"),
    [
        ("lstm", "units", 5, "decided the parameters"),
        ("gru", "units", 5, "decided the parameters"),
        ("conv same", "size", 5, "decided the parameters"),
        ("conv same", "filters", 5, "decided the parameters"),
        ("attention", "heads", 1, "decided the parameters"),
        ("conv same", "padding", "full", "not 'full'"),
        ("max", "stride", 2, "needs a size"),
        ("prefixes", "window", 3, "takes one of"),
        ("log signature", "basis", "hall", "not 'hall'"),
    ],
)
def test_a_change_that_cannot_hold_is_refused(layer, name, value, message):
    with pytest.raises(ValueError, match=message):
        setattr(LAYERS[layer]().build(SERIES), name, value)


def test_a_degree_that_no_longer_suits_the_next_layer_is_refused():
    model = around(nn.Signature(2))
    model[1].degree = 3
    with pytest.raises(ValueError, match=r"\(batch, 12\), but got \(\d, 39\)"):
        model.predict(SERIES)


def signature():
    return nn.Signature(2, time_aug=True, basepoint=True)


@pytest.mark.parametrize(
    ("make", "optimizer", "epochs", "mark"),
    [
        (lambda: [signature(), nn.Standardize(), nn.Dense(64, "relu")], nn.Adam(3e-3), 100, 0.97),
        (lambda: [nn.LSTM(32)], nn.Adam(1e-2, clip_norm=1), 40, 0.96),
        (lambda: [nn.Dense(8), signature()], nn.Adam(1e-2), 60, 0.96),
    ],
    ids=["signature", "lstm", "learned signature"],
)
def test_a_recipe_tells_the_speakers_apart(make, optimizer, epochs, mark):
    with np.load(Path(__file__).parents[2] / "examples" / "japanese_vowels.npz") as file:
        data, scores = dict(file), []
    # With only three, another processor's rounding could decide the last recipe by one utterance.
    for seed in range(6):
        model = nn.Sequential(nn.Standardize(), *make(), nn.Dense(9))
        trainer = nn.Trainer(model, "cross_entropy", optimizer, seed=seed)
        trainer.fit(data["x_train"], data["y_train"], epochs=epochs, lengths=data["len_train"])
        found = model.predict(data["x_test"], lengths=data["len_test"])
        scores.append(np.mean(found.argmax(1) == data["y_test"]))
    assert np.mean(scores) >= mark
