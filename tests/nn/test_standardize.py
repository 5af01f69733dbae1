"""`Standardize`: which statistics it takes, from which rows, and when."""

import numpy as np
import pytest

from tensorkit import nn
from tests.nn.reference import X, Y, assert_close, host, noisy, normal


def standardized(x):
    x = np.asarray(x, np.float64)
    axes = tuple(range(x.ndim - 1))
    return (x - x.mean(axes)) / x.std(axes)


def fitted(x, device="cpu", **options):
    """The layer, once a model that starts with it has seen `x`."""
    model = nn.Sequential(nn.Standardize(), nn.Flatten(), nn.Dense(1)).to(device)
    nn.Trainer(model, seed=0).fit(x, np.arange(len(x)), epochs=0, **options)
    return model[0]


@pytest.mark.parametrize("shape", [(12, 3), (4, 5, 3), (70_001, 3)])
def test_each_channel_gets_mean_0_and_deviation_1_over_samples_and_steps(shape):
    x = normal(*shape) * np.float32([1, 1e3, 1e-3]) + np.float32([5, -1e4, 0])
    assert_close(fitted(x).predict(x), standardized(x), 1e-6)


def test_constant_and_tiny_columns_give_zeros_and_ones(device):
    rounded = np.nextafter(np.float32(0.5), np.float32([0, 1]))
    pairs = np.array([[14.62, 14.62], [0, 0], rounded, [1e-20, 3e-20], [1e30, 3e30]], np.float32)
    x = np.tile(pairs.T, (500, 1))
    assert fitted(x, device).predict(x).tolist() == [[0, 0, 0, -1, -1], [0, 0, 0, 1, 1]] * 500


def test_a_column_that_was_constant_stays_silent_when_it_later_varies():
    x = np.where([True, False, True], X, np.float32(14.62))
    assert not fitted(x).predict(X)[:, 1].any()


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_differences_that_float32_would_lose_reach_a_float32_model(dtype):
    seconds = np.arange(1_700_000_000, 1_700_000_012).astype(dtype)[:, None]
    found = fitted(seconds).predict(seconds)
    assert found.dtype == np.float32
    assert_close(found, standardized(seconds), 1e-6)


def test_a_variance_beyond_float64_is_refused():
    with pytest.raises(ValueError, match="channel 1 of its input has no finite variance"):
        fitted(X * np.array([1, 1e200, 1]))


def test_the_statistics_come_from_the_first_fit_only(device):
    model = noisy(device)
    for x in (X, 3 * X + 1):
        nn.Trainer(model).fit(x, Y, epochs=1, batch_size=4)
        assert_close(host(model[0].mean), X.mean(0, np.float64), 1e-12)
        assert_close(host(model[0].scale), 1 / X.std(0, np.float64), 1e-12)


def test_the_first_step_sets_them_until_there_is_a_fit():
    trainer = nn.Trainer(model := noisy())
    trainer.evaluate(X + 9, Y)
    assert_close(model[0].predict(X), X, 0)
    for x in (X + 1, X + 2):
        trainer.step(x, Y)
        assert_close(model[0].predict(X + 1), standardized(X))
    trainer.fit(X, Y, epochs=0)
    trainer.step(X + 3, Y)
    assert_close(model[0].predict(X), standardized(X))


def test_steps_of_one_row_do_not_leave_the_model_blind_to_its_input():
    trainer = nn.Trainer(model := nn.Sequential(nn.Standardize(), nn.Dense(2)), seed=0)
    for x, y in zip(X, Y, strict=True):
        trainer.step(x[None], y[None])
    assert len(np.unique(model.predict(X), axis=0)) == 12


def test_a_fit_that_is_refused_sets_nothing():
    trainer = nn.Trainer(model := noisy())
    with pytest.raises(ValueError, match="validation"):
        trainer.fit(X + 1, Y, validation=(X, np.nan * Y))
    trainer.fit(X, Y, epochs=0)
    assert_close(model[0].predict(X), standardized(X))


def test_validation_rows_are_left_out():
    assert_close(fitted(X, validation=(X + 100, Y[:, 0])).predict(X), standardized(X))
    # Each row has a column of its own, whose mean is 0 if the row is left out.
    means = host(fitted(np.eye(12), validation=0.25).mean)
    assert_close(np.sort(means), [0] * 3 + [1 / 9] * 9)


def test_a_later_one_measures_what_the_earlier_ones_pass_on_outside_training():
    layers = nn.Standardize(), nn.Dense(3, "tanh"), nn.Dropout(), nn.Standardize(), nn.Dense(2)
    nn.Trainer(model := nn.Sequential(*layers), seed=0).fit(x := 50 * X + 100, Y, epochs=0)
    hidden = np.tanh(standardized(x) @ host(model[1].weight))
    assert_close(model[:4].predict(x), standardized(hidden))


def test_they_are_set_in_the_order_of_the_flow_and_not_of_their_making():
    class Backwards(nn.Layer):
        def __init__(self):
            self.second, self.first, self.last = nn.Standardize(), nn.Standardize(), nn.Dense(2)

        def forward(self, x):
            return self.last(self.second(self.first(x) ** 2))

    nn.Trainer(model := Backwards()).fit(50 * X + 100, Y, epochs=0)
    assert_close(host(model.second.mean), np.ones(3))


@pytest.mark.parametrize("before", [nn.Flatten, nn.TransformPath])
def test_layers_that_only_rearrange_keep_float64_for_it(before):
    x = 1.7e9 + np.arange(4.0).reshape(4, 1, 1)
    model = nn.Sequential(before(), nn.Standardize(), nn.Dense(1))
    nn.Trainer(model).fit(x, np.zeros(4), epochs=1)
    np.testing.assert_allclose(model[:2].predict(x).ravel(), np.arange(-1.5, 2) / 1.25**0.5, 1e-6)
