"""A series gives what it gives alone, and padding decides nothing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkit as tk
from tensorkit import Ops, nn
from tensorkit.nn import rehearsal
from tests.nn.reference import assert_close, assert_holds, host, normal, tensors
from tests.nn.series import (
    LAYERS,
    LENGTHS,
    PADDED,
    SERIES,
    TARGETS,
    alone,
    around,
    assert_alike,
    assert_each_close,
    each_layer,
    pad,
    some_series,
    targets_for,
)

FILLS = st.sampled_from([np.nan, 0, np.inf, -1e30])
OPTIMIZERS = {
    "sgd": lambda: nn.SGD(0.05, 0.9),
    "adam": lambda: nn.Adam(0.01, epsilon=1e-4),
    "lbfgs": nn.LBFGS,
    "levenberg": lambda: nn.LevenbergMarquardt(1.0),
}


def padded_targets(y, extra, model):
    """As many as the model gives for series with that much more padding."""
    if y[0].ndim < 2:
        return np.stack(y)
    steps = model.predict(pad(SERIES, 0, extra), lengths=LENGTHS).shape[1]
    return pad(y, np.nan, steps - max(map(len, y)))


@each_layer
@settings(max_examples=5)
@given(st.lists(st.integers(4, 20), min_size=6, max_size=6), FILLS, st.integers(0, 9))
def test_a_series_gives_what_it_gives_alone(make, lengths, fill, extra):
    model, series = around(make()), some_series(lengths)
    expected = alone(model, series)
    assert_each_close(model.predict(series), expected)
    found = model.predict(pad(series, fill, extra), lengths=lengths)
    if found.ndim == 3:
        expected = pad(expected, 0, found.shape[1] - max(map(len, expected)))
    assert_close(found, expected)


@each_layer
@settings(max_examples=2)
@given(FILLS, st.integers(1, 9))
def test_padding_changes_no_loss_statistic_or_gradient(make, fill, extra):
    models = [around(nn.BatchNorm(), nn.Dropout(0.3), make(), nn.Standardize()) for _ in range(2)]
    listed, padded = (nn.Trainer(each, "mse", nn.SGD(0.25), seed=0) for each in models)
    y = targets_for(models[0].predict(SERIES))
    data = pad(SERIES, fill, extra), padded_targets(y, extra, models[1])
    assert_close(padded.step(*data, lengths=LENGTHS), listed.step(SERIES, y))
    assert_alike(*models, 1e-4)


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("name", ["gru", "max"])
def test_padding_changes_no_trained_weight(name, optimizer):
    def fitted(x, y, held, **lengths):
        layers = nn.Standardize(), nn.Conv1d(3, 2, "tanh"), LAYERS[name](), nn.Dense(2)
        trainer = nn.Trainer(nn.Sequential(*layers), "mse", optimizer(), seed=0)
        options = {"epochs": 2, "batch_size": 3, "sample_weight": LENGTHS, **lengths}
        history = trainer.fit(x, y, validation=held, **options)
        assert history.epochs == 2
        assert_close(trainer.evaluate(SERIES, targets), history.validation_loss[-1], 1e-4)
        return trainer.model, history.loss + history.validation_loss

    targets = some_series(LENGTHS - 1, 2) if name == "gru" else TARGETS
    expected = fitted(SERIES, targets, (SERIES, targets))
    for fill, extra in (0, 0), (np.nan, 5):
        x, y = pad(SERIES, fill, extra), pad(targets, fill, extra) if name == "gru" else targets
        found = fitted(x, y, (x.copy(), y), lengths=LENGTHS, validation_lengths=LENGTHS)
        assert_close(found[1], expected[1], 1e-4)
        assert_alike(found[0], expected[0], 1e-4)


def test_a_model_with_every_kind_of_state_trains_alike_on_each_device_with_any_padding(device):
    def fitted(device, x, **lengths):
        front = nn.Standardize(), nn.Dense(3), nn.BatchNorm(), nn.Dropout(0.25)
        model = nn.Sequential(*front, nn.MeanPool()).to(device)
        trainer = nn.Trainer(model, "cross_entropy", nn.SGD(0.1), seed=0)
        trainer.fit(x, LENGTHS % 3, epochs=2, batch_size=2, validation=1 / 3, **lengths)
        return model

    assert_alike(fitted(device, pad(SERIES, np.nan, 2), lengths=LENGTHS), fitted("cpu", SERIES))


def test_dropout_drops_the_same_in_series_of_one_length_with_or_without_padding():
    series = some_series([9] * 6)
    listed, padded = (nn.Trainer(around(nn.Dropout(), nn.MeanPool()), seed=0) for _ in range(2))
    found = padded.step(pad(series, 0, 2), TARGETS, lengths=[9] * 6)
    assert_close(found, listed.step(series, TARGETS))


def test_levenberg_marquardt_weighs_series_as_the_loss_does():
    y = some_series(LENGTHS, 2)
    trainer = nn.Trainer(nn.Dense(2, use_bias=False), "mse", nn.LevenbergMarquardt(), seed=0)
    trainer.fit(SERIES, y, epochs=10)
    scale = np.repeat(LENGTHS**-0.5, LENGTHS)[:, None]
    expected = np.linalg.lstsq(np.concatenate(SERIES) * scale, np.concatenate(y) * scale)[0]
    assert_close(host(trainer.model.weight), expected, 1e-3)


@pytest.mark.parametrize("validation", [None, 1 / 3])
def test_tokens_and_labels_may_be_padded_with_minus_one(validation):
    tokens, labels = ([np.arange(n, 2 * n) % count for n in LENGTHS] for count in (5, 4))

    def fitted(x, y, **lengths):
        model = nn.Sequential(nn.Embedding(5, 3), nn.Dropout(0.2), nn.GRU(4, sequences=True))
        trainer = nn.Trainer(model, "cross_entropy", nn.SGD(0.5), seed=0)
        trainer.fit(x, y, epochs=2, batch_size=2, validation=validation, **lengths)
        return model

    padded = fitted(pad(tokens, -1, 3), pad(labels, -1, 3), lengths=LENGTHS)
    assert_alike(padded, fitted(tokens, labels))


def test_work_on_each_step_is_not_spoiled_where_it_has_no_value_at_zero():
    series = [1 + abs(each) for each in SERIES]
    layers = nn.Dense(3, Ops.sqr, use_bias=False), Ops.log, nn.MeanPool(), nn.Dense(2)
    trainer = nn.Trainer(nn.Sequential(*layers), seed=0)
    assert trainer.fit(pad(series, 0), TARGETS, lengths=LENGTHS, epochs=2).reason == "epochs"


@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_stays_finite_behind_any_layer_where_the_padding_would_be_zero(name):
    def length(x):
        return Ops.sqrt(Ops.sum_reduce(Ops.sqr(x), -1, keepdims=True))

    # The first prefix has the signature zero in any case.
    layer = nn.Signature(2, prefixes=True, basepoint=True) if name == "prefixes" else LAYERS[name]()
    model = nn.Sequential(nn.Dense(3), layer, length).build(SERIES, seed=0)
    y = targets_for(alone(model, SERIES))
    trainer = nn.Trainer(model, "mse", nn.SGD(0.0))
    expected = np.mean([trainer.evaluate(a[None], b[None]) for a, b in zip(SERIES, y, strict=True)])
    assert_close(
        trainer.step(pad(SERIES, 0, 4), padded_targets(y, 4, model), lengths=LENGTHS), expected
    )


def test_standardize_counts_real_steps_only():
    model = nn.Sequential(nn.Standardize(), nn.MeanPool(), nn.Dense(2))
    nn.Trainer(model).fit(pad(SERIES, np.nan, 1000), TARGETS, lengths=LENGTHS, epochs=1)
    steps = np.concatenate(SERIES).astype(np.float64)
    assert_close(host(model[0].mean), steps.mean(0), 1e-10)
    assert_close(host(model[0].scale), 1 / steps.std(0), 1e-10)


@pytest.mark.parametrize("longest", [30, 3000])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Signature(3, time_aug=True, basepoint=True),
        nn.Signature(4, time_aug=True, end_time=0.7),
        nn.Signature(3, time_aug=True, lead_lag=True),
    ],
    ids=repr,
)
def test_the_terms_of_time_alone_are_standardized_to_zero(layer, longest):
    series = some_series(np.random.default_rng(0).integers(2, longest, 60), 1)
    model = nn.Sequential(layer, nn.Standardize(), nn.Dense(1))
    nn.Trainer(model).fit(series, np.zeros(60), epochs=1)
    # Time is the last letter, so its word ends each level.
    of_time = np.cumsum((2 + layer.lead_lag) ** np.arange(1, layer.degree + 1)) - 1
    is_zero = ~model[:2].predict(series).any(0)
    assert np.flatnonzero(is_zero).tolist() == of_time.tolist()


@each_layer
def test_a_series_longer_than_any_in_training_gives_what_it_gives_alone(make):
    model = around(make())
    nn.Trainer(model).step(SERIES, targets_for(model.predict(SERIES)))
    series = some_series([4, 300, 5, 257, 9, 40])
    assert_each_close(model.predict(series), alone(model, series), 2e-4)


@pytest.mark.parametrize("name", ["lstm", "conv valid", "windows"])
def test_many_rows_go_in_pieces_with_their_own_lengths(name):
    model, rows = around(LAYERS[name]()), np.random.default_rng(0).integers(6, size=12_001)
    assert rehearsal.rehearse(model, PADDED).piece_rows("cpu") < len(rows) / 2
    expected = model.predict(PADDED, lengths=LENGTHS)
    assert_close(model.predict(PADDED[rows], lengths=LENGTHS[rows]), expected[rows])
    listed, expected = model.predict([SERIES[i] for i in rows]), model.predict(SERIES)
    assert_close(np.concatenate(listed), np.concatenate([expected[i] for i in rows]))
    (lengths := LENGTHS[rows])[12_000] = 10
    with pytest.raises(ValueError, match=r"lengths\[12000\] is 10"):
        model.predict(PADDED[rows], lengths=lengths)


@pytest.mark.parametrize("name", ["lstm", "conv same"])
def test_one_very_long_series_does_not_pad_the_others(name, peak_bytes):
    model, long = around(LAYERS[name]()), normal(20_000, 3)
    series, short = [*SERIES * 25, long, *SERIES * 25], alone(model, SERIES) * 25
    assert_each_close(model.predict(series), [*short, *alone(model, [long]), *short])
    assert peak_bytes(lambda: model.predict(series)) < len(series) * long.nbytes / 10


@pytest.mark.parametrize("name", ["lstm", "conv same", "attention", "signature"])
def test_new_batch_sizes_and_lengths_compile_only_a_few_kernels(name):
    model, random = around(LAYERS[name]()), np.random.default_rng(0)
    trainer, counts = nn.Trainer(model), []
    for size in range(0, 60, 3):
        series = some_series(random.integers(4, 20 + 2 * size, 2 + size))
        trainer.step(series, targets_for(model.predict(series)))
        counts.append(tk.compilation_count())
    assert counts[-1] - counts[0] <= 12


def test_any_number_of_threads_gives_the_same_bits(threads):
    series, found = some_series(np.random.default_rng(0).integers(4, 60, 256), 8), []
    for count in (1, 3):
        threads(count)
        model = nn.Sequential(
            nn.Standardize(),
            nn.Conv1d(16, 3, padding="same"),
            nn.BatchNorm(),
            nn.MultiHeadAttention(2),
            nn.MaxPool(2),
            nn.GRU(16, sequences=True),
            nn.LSTM(8, sequences=True),
            nn.Signature(2),
            nn.Dense(1),
        )
        history = nn.Trainer(model, seed=0).fit(series, normal(256, 1), epochs=2, batch_size=128)
        found.append((model, (history.loss, model.predict(series).tobytes())))
    assert found[0][1] == found[1][1]
    assert_holds(found[0][0], tensors(found[1][0]))
