"""The forms in which series come, and the errors for those that do not suit."""

import numpy as np
import pytest
import torch

import tensorkit as tk
from tensorkit import nn
from tests.nn.reference import assert_close, assert_holds, host, normal, tensors
from tests.nn.series import (
    LAYERS,
    LENGTHS,
    PADDED,
    SERIES,
    TARGETS,
    around,
    assert_alike,
    assert_each_close,
    each_layer,
    pad,
    some_series,
)

STEPS = some_series(LENGTHS, 2)


def objects(series):
    array = np.empty(len(series), object)
    array[:] = series
    return array


def frames(series):
    pandas = pytest.importorskip("pandas")
    return [pandas.DataFrame(x, columns=list("abc")[: x.shape[1]]) for x in series]


FORMS = {
    "tuple": tuple,
    "nested lists": lambda series: [x.tolist() for x in series],
    "objects": objects,
    "tensors": lambda series: list(map(torch.tensor, series)),
    "views": lambda series: list(map(tk.view, series)),
    "strided": lambda series: list(map(np.asfortranarray, series)),
    "frames": frames,
}
CALLS = {
    "predict": lambda trainer, x, y, **options: trainer.model.predict(x, **options),
    "step": nn.Trainer.step,
    "evaluate": nn.Trainer.evaluate,
    "explain": nn.Trainer.explain,
    "fit": nn.Trainer.fit,
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
each_training_call = pytest.mark.parametrize("call", list(CALLS.values())[1:], ids=list(CALLS)[1:])


def per_step():
    return nn.Trainer(around(nn.Conv1d(3, 2, padding="same")), "mse", nn.SGD(0.1), seed=0)


def pooling():
    return nn.Trainer(around(nn.MeanPool()), "mse", nn.SGD(0.1), seed=0)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_list_gives_what_an_array_with_lengths_does(form):
    listed, padded = per_step(), per_step()
    data, arrays = (form(SERIES), form(STEPS)), (PADDED, pad(STEPS))
    found = listed.model.predict(data[0])
    assert_close(pad(list(map(host, found)), 0), padded.model.predict(PADDED, lengths=LENGTHS))
    for call in nn.Trainer.evaluate, nn.Trainer.step:
        assert_close(call(listed, *data), call(padded, *arrays, lengths=LENGTHS))
    lengths = {"lengths": LENGTHS, "validation_lengths": LENGTHS}
    expected = padded.fit(*arrays, epochs=2, validation=arrays, **lengths).validation_loss
    assert_close(listed.fit(*data, epochs=2, validation=data).validation_loss, expected)
    assert_alike(listed.model, padded.model)
    assert "hold_last" in listed.explain(*data)


def test_a_list_of_tensors_gives_tensors():
    series = FORMS["tensors"](SERIES)
    assert isinstance(pooling().model.predict(series), torch.Tensor)
    assert {type(each) for each in per_step().model.predict(series)} == {torch.Tensor}


def test_the_columns_of_each_frame_go_by_name():
    model = nn.Sequential(nn.MeanPool(), nn.Dense(2))
    expected = model.predict(series := frames(SERIES))
    series[2] = series[2][list("cab")]
    assert_close(model.predict(series), expected, 0)


def test_series_and_lengths_may_be_on_the_device(device):
    layer, expected = nn.MeanPool().to(device), [each.mean(0) for each in SERIES]
    x, lengths, *series = (tk.view(each).to(device) for each in (PADDED, LENGTHS, *SERIES))
    for found in layer.predict(series), *(layer.predict(x, lengths=n) for n in (lengths, LENGTHS)):
        assert found.device == device
        assert_close(host(found), expected)


@pytest.mark.parametrize(
    "lengths",
    [LENGTHS.tolist(), LENGTHS.astype("uint8"), LENGTHS.astype("float64"), torch.tensor(LENGTHS)],
    ids=["list", "uint8", "floats", "tensor"],
)
def test_lengths_come_in_any_form(lengths):
    trainer = pooling()
    assert_close(trainer.model.predict(PADDED, lengths=lengths), trainer.model.predict(SERIES))
    expected = trainer.evaluate(SERIES, TARGETS)
    assert_close(trainer.step(PADDED, TARGETS, lengths=lengths), expected)


def test_a_warm_call_tells_a_list_from_lengths_and_from_neither():
    trainer, whole = pooling(), pad(SERIES, 0)
    trainer.optimizer = nn.SGD(0.0)
    for x, lengths in [(whole, None), (whole, LENGTHS), (SERIES, None), (whole, LENGTHS - 2)] * 2:
        series = x if lengths is None else [a[:n] for a, n in zip(x, lengths, strict=True)]
        expected = np.concatenate([trainer.model.predict(each[None]) for each in series])
        assert_each_close(trainer.model.predict(x, lengths=lengths), expected)
        assert_close(trainer.step(x, TARGETS, lengths=lengths), np.mean((expected - TARGETS) ** 2))


@each_call
@pytest.mark.parametrize(
    ("x", "lengths", "message"),
    [
        (PADDED, [7, 0, 9, 5, 4, 8], r"lengths\[1\] is 0, .* from 1 to the 9 steps"),
        (PADDED, [7, 4, 10, 5, 4, 8], r"lengths\[2\] is 10,"),
        (PADDED, [7, 4, 9, 5, -1, 8], r"lengths\[4\] is -1,"),
        (PADDED, [7, 4, 9, 4.5, 4, 8], r"lengths\[3\] is 4.5,"),
        (PADDED, [7, 4, 9, 5, 4, 2**32 + 8], r"lengths\[5\] is 4294967304,"),
        (PADDED, LENGTHS[:5], r"\(6, 9, 3\).*\(5,\)|\(5,\).*\(6, 9, 3\)"),
        (PADDED, [7, 5, 9, 5, 4, 8], "NaN at row 1, position 4, column 0"),
        (PADDED, None, "NaN at row 0, position 7, column 0"),
        (SERIES, LENGTHS, "needs no lengths"),
        ([*SERIES[:5], normal(0, 3)], None, "series 5 has shape .* at least one step"),
        (
            [*SERIES[:5], normal(4, 2)],
            None,
            r"series 5 has shape \(4, 2\) and the first has \(7, 3",
        ),
    ],
)
def test_bad_series_and_lengths_are_refused_and_change_nothing(call, x, lengths, message):
    trainer = pooling()
    trainer.step(PADDED, TARGETS, lengths=LENGTHS)
    before = tensors(trainer.model)
    with pytest.raises(ValueError, match=message):
        call(trainer, x, TARGETS, lengths=lengths)
    assert_holds(trainer.model, before)
    assert trainer.steps == 1


def test_a_nan_in_a_list_is_named_by_its_own_row_though_the_list_goes_in_groups():
    series = [normal(20_000, 3), *SERIES * 50, np.full((5, 3), np.nan, np.float32)]
    with pytest.raises(ValueError, match="NaN at row 301,"):
        pooling().model.predict(series)


@each_training_call
@pytest.mark.parametrize(
    ("x_lengths", "y_lengths", "message"),
    [
        (LENGTHS, [7, 4, 9, 6, 4, 8], "series 3 of y has 6 steps"),
        (LENGTHS, [7, 4, 9, 5, 3, 8], "series 4 of y has 3 steps"),
        (LENGTHS, [7, 4, 11, 5, 4, 8], r"series 2 of y has 11 steps|y has \(6, 11, 2\)"),
        ([9] * 6, LENGTHS, "series 0 of y has 7 steps"),
        (LENGTHS, LENGTHS[:5], "same number of rows"),
    ],
)
def test_targets_for_each_step_need_the_lengths_of_the_output(call, x_lengths, y_lengths, message):
    with pytest.raises(ValueError, match=message):
        call(per_step(), some_series(x_lengths), some_series(y_lengths, 2))


def test_a_loss_that_combines_steps_is_refused_or_leaves_out_the_padding():
    trainer = nn.Trainer(
        nn.Dense(2), lambda o, y: (o - tk.mean(o, 1, keepdims=True) - y) ** 2, seed=0
    )
    pairs = zip(SERIES, STEPS, strict=True)
    expected = np.mean([trainer.evaluate(x[None], y[None]) for x, y in pairs])
    try:
        assert_close(trainer.evaluate(SERIES, STEPS), expected)
    except ValueError as error:
        assert "padding" in str(error)


def test_a_loss_that_averages_over_the_padding_is_refused():
    trainer = nn.Trainer(nn.Dense(2), lambda output, y: tk.mean((output - y) ** 2))
    with pytest.raises(ValueError, match="cannot leave out the padding"):
        trainer.step(SERIES, STEPS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": (pad(SERIES, 0), TARGETS)}, "needs validation_lengths"),
        ({"validation": (pad(SERIES, 0).tolist(), TARGETS), "validation_lengths": [1]}, r"\(1,\)"),
        ({"validation": 0.3, "validation_lengths": LENGTHS}, r"needs validation=\(x, y\)"),
        ({"validation_lengths": LENGTHS}, r"needs validation=\(x, y\)"),
        (
            {"validation": (PADDED, TARGETS), "validation_lengths": LENGTHS + 1},
            r"validation data: lengths\[2\] is 10",
        ),
    ],
)
def test_validation_data_needs_its_own_lengths(options, message):
    with pytest.raises(ValueError, match=message):
        pooling().fit(PADDED, TARGETS, lengths=LENGTHS, **options)


def test_a_list_of_validation_series_needs_no_lengths_even_if_they_are_equal():
    trainer, held = pooling(), some_series([5] * 6)
    for form in list, objects:
        history = trainer.fit(
            PADDED, TARGETS, lengths=LENGTHS, epochs=1, validation=(form(held), TARGETS)
        )
        assert_close(history.validation_loss, [trainer.evaluate(held, TARGETS)])


@each_layer
@pytest.mark.parametrize("channels", [1, 4])
def test_a_wrong_number_of_channels_is_refused_with_both_shapes(make, channels):
    model = nn.Sequential(make(), nn.Dense(2)).build(SERIES)
    x = normal(6, 8, channels)
    for lengths in None, LENGTHS.clip(0, 8):
        with pytest.raises(ValueError, match=rf"\(batch, 9, 3\), but got \(6, 8, {channels}\)"):
            model.predict(x, lengths=lengths)


@each_training_call
@pytest.mark.parametrize("name", ["signature", "mean", "lstm"])
def test_training_refuses_a_wrong_number_of_channels_too(name, call):
    model = nn.Sequential(LAYERS[name](), nn.Standardize(), nn.Dense(2)).build(SERIES)
    with pytest.raises(ValueError, match=r"\(batch, 9, 3\), but got \(\d, 9, 4\)"):
        call(nn.Trainer(model), some_series(LENGTHS, 4), TARGETS)


@each_layer
def test_a_table_is_not_taken_for_series(make):
    with pytest.raises(ValueError, match=r"needs inputs of shape \(batch, .*(steps|length), chan"):
        make().predict(normal(6, 3))


@each_call
@pytest.mark.parametrize("lengths", [LENGTHS, [4] * 6], ids=["one", "all"])
@pytest.mark.parametrize(
    "make",
    [lambda: nn.Conv1d(2, 3, dilation=2), lambda: nn.MaxPool(5), lambda: nn.Signature(2, window=5)],
    ids=["conv", "pool", "signature"],
)
def test_a_series_shorter_than_a_window_is_refused(make, lengths, call):
    trainer = nn.Trainer(around(layer := make(), nn.MeanPool()))
    with pytest.raises(ValueError, match=f"{type(layer).__name__}: a window needs 5 steps.* has 4"):
        call(trainer, some_series(lengths), TARGETS)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LSTM(0), "LSTM: units"),
        (lambda: nn.Conv1d(2, 0), "Conv1d: the size"),
        (lambda: nn.Conv1d(2, 3, padding="full"), "'valid', 'same' or 'causal', not 'full'"),
        (lambda: nn.MaxPool(stride=2), "a stride of 2 needs a size"),
        (lambda: nn.MultiHeadAttention(2).build(SERIES), "2 heads cannot share 3 channels"),
        (lambda: nn.Signature(2, prefixes=True, window=3), "Signature: takes one of"),
        (lambda: nn.LogSignature(2, basis="hall"), "'words' or 'brackets', not 'hall'"),
        (lambda: nn.Signature(20).build(normal(1, 2, 100)), "100 channels at degree 20"),
    ],
)
def test_settings_that_cannot_hold_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
