"""`fit` computes the leading fixed layers once, and nothing but the time shows it."""

import re

import numpy as np
import pytest

import tensorkit as tk
from tensorkit import nn
from tensorkit.nn import precompute
from tests.nn.reference import assert_close, assert_holds, normal, tensors
from tests.nn.series import LENGTHS, PADDED, SERIES, TARGETS, assert_alike, pad, some_series

KERNEL = "sign_pieces"
# The float32 signatures of `SERIES` at degree 2.
BYTES = 6 * 12 * 4
HELD = some_series([12, 4, 6], seed=1), normal(3, 2)


def training(*front, optimizer=None, device="cpu"):
    model = nn.Sequential(*front or (nn.Signature(2),), nn.Dense(2)).to(device)
    return nn.Trainer(model, "mse", optimizer or nn.SGD(0.01), seed=0)


def scaled(optimizer=None):
    front = nn.Standardize(), nn.Signature(2), nn.Standardize(), nn.Dropout(0.2)
    return training(*front, optimizer=optimizer)


def fit(trainer, x=SERIES, y=TARGETS, epochs=3, **options):
    history = trainer.fit(x, y, epochs=epochs, batch_size=2, **options)
    assert history.epochs == epochs
    return history.loss + history.validation_loss


@pytest.fixture
def assert_as_without(monkeypatch):
    def check(make, *data, **options):
        once, always = make(), make()
        found = fit(once, *data, **options)
        monkeypatch.setattr(precompute, "MAX_PRECOMPUTED_BYTES", 0)
        assert_close(found, fit(always, *data, **options), 1e-4)
        assert_alike(once.model, always.model, 1e-4)

    return check


def centred_on_the_batch(x):
    return x - tk.mean(x, 0)


@pytest.mark.parametrize(
    ("front", "is_in_step"),
    [
        ([], False),
        ([nn.Standardize(), nn.TransformPath(time_aug=True), "tanh", nn.MeanPool(2)], False),
        ([lambda x: 2 * x], False),
        ([nn.Sequential(nn.Standardize(), "tanh")], False),
        ([nn.Dropout(0.1)], True),
        ([nn.Sequential(nn.Dropout(0.1))], True),
        ([nn.Dense(3)], True),
        ([nn.Standardize(), nn.BatchNorm()], True),
        ([centred_on_the_batch], True),
    ],
    ids=lambda x: re.sub(" at 0x[0-9a-f]+", "", repr(x)),
)
def test_the_step_has_no_signature_unless_that_may_change(front, is_in_step):
    plan = training(*front, nn.Signature(2)).explain(pad(SERIES, 0), TARGETS)
    assert (KERNEL in plan) == is_in_step


@pytest.mark.parametrize("cap", [BYTES, BYTES - 1])
def test_what_is_larger_than_the_cap_stays_in_the_step(cap, monkeypatch):
    monkeypatch.setattr(precompute, "MAX_PRECOMPUTED_BYTES", cap)
    assert (KERNEL in training().explain(PADDED, TARGETS, lengths=LENGTHS)) == (cap < BYTES)


def test_a_shorter_run_is_taken_if_only_that_fits(monkeypatch):
    monkeypatch.setattr(precompute, "MAX_PRECOMPUTED_BYTES", BYTES)
    trainer = training(nn.Signature(2), lambda x: x @ np.ones((12, 50), "float32"))
    assert KERNEL not in trainer.explain(SERIES, TARGETS)


def test_fit_gives_the_same_without_it_on_each_device(assert_as_without, device):
    assert_as_without(lambda: training(device=device))


@pytest.mark.parametrize("optimizer", [nn.Adam, nn.LBFGS, nn.LevenbergMarquardt])
@pytest.mark.parametrize("validation", [None, 1 / 3, HELD], ids=["none", "share", "tuple"])
def test_with_any_optimizer_and_validation(assert_as_without, optimizer, validation):
    def make():
        front = nn.Standardize(), nn.Signature(2), nn.Standardize()
        return training(*front, optimizer=optimizer(l2=0.1))

    assert_as_without(make, epochs=2, validation=validation, sample_weight=LENGTHS)


@pytest.mark.parametrize("validation", [None, 1 / 3])
def test_features_that_are_series_keep_their_lengths(assert_as_without, validation):
    def make():
        return training(nn.Signature(2, window=3), nn.Dropout(0.2), nn.GRU(4, sequences=True))

    assert_as_without(make, SERIES, some_series(LENGTHS - 2, 2), validation=validation)


def test_dropout_behind_the_features_drops_the_same(assert_as_without):
    assert_as_without(scaled)


def test_float64_data_keeps_its_digits_until_it_is_standardized(assert_as_without):
    def make():
        return training(nn.TransformPath(lead_lag=True), nn.Standardize(), nn.GRU(4))

    assert_as_without(make, [1e9 + x.astype("float64") for x in SERIES])


@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS - 1], ids=["the same", "others"])
def test_validation_on_the_same_array_has_its_own_targets_and_lengths(lengths):
    trainer, options = training(), {"lengths": LENGTHS, "validation_lengths": lengths}
    losses = fit(trainer, PADDED, validation=(PADDED, -TARGETS, LENGTHS), **options)
    assert_close(losses[-1], trainer.evaluate(PADDED, -TARGETS, LENGTHS, lengths=lengths))


def test_the_cap_may_admit_the_validation_data_alone(assert_as_without, monkeypatch):
    monkeypatch.setattr(precompute, "MAX_PRECOMPUTED_BYTES", BYTES - 1)
    assert_as_without(training, validation=HELD)


def test_a_second_fit_sees_new_data_in_the_same_array_and_a_new_setting():
    trainer, x = training(nn.Signature(2, time_aug=True), optimizer=nn.SGD(0.0)), PADDED.copy()
    first = fit(trainer, x, lengths=LENGTHS)[0]
    x *= 2
    trainer.model[0].end_time = 3.0
    assert_close(
        second := fit(trainer, x, lengths=LENGTHS)[0], trainer.evaluate(x, TARGETS, lengths=LENGTHS)
    )
    assert second > 2 * first


def test_three_and_three_epochs_equal_six_also_across_a_save(path):
    halves, whole = scaled(nn.Adam(0.01)), scaled(nn.Adam(0.01))
    fit(whole, epochs=6, validation=1 / 3)
    fit(halves, validation=1 / 3)
    halves.save(path)
    for trainer in halves, nn.Trainer.load(path):
        fit(trainer, validation=1 / 3)
        assert_holds(trainer.model, whole.model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1e30 * x for x in SERIES]}, "no finite variance"),
        ({"validation": (some_series([2, 5, 6]), HELD[1])}, "a window needs 3 steps"),
        ({"validation": (some_series([4, 5, 6], 2), HELD[1])}, "was built for"),
        ({"y": TARGETS * np.nan}, "y has NaN"),
    ],
)
def test_a_failed_fit_changes_nothing(change, message):
    def make():
        trainer = training(nn.Signature(2, window=3), nn.Standardize(), nn.MeanPool())
        trainer.model.build(SERIES)
        return trainer

    failed, fresh = make(), make()
    before = tensors(failed.model)
    with pytest.raises(ValueError, match=message):
        fit(failed, **change)
    assert_holds(failed.model, before)
    assert fit(failed) == fit(fresh)


def test_features_that_overflow_leave_finite_weights_and_say_so():
    trainer = training()
    before = tensors(trainer.model.build(SERIES))
    with pytest.warns(RuntimeWarning, match="diverged"):
        trainer.fit([1e30 * x for x in SERIES], TARGETS, epochs=1)
    assert_holds(trainer.model, before)
