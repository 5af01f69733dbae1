"""Dropout and shuffling, whose random numbers are hashes of the seed and the time."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkit import nn
from tensorkit.nn.randomness import shuffled
from tests.nn.reference import X, Y, assert_close, fit, host, noisy, perceptron

ONES = np.ones((40, 100), np.float32)


class Recorder(nn.Layer):
    """Keeps the input of the last step."""

    def setup(self, shape):
        self.seen, self.gain = self.statistic(ONES.shape), self.parameter((), 1)

    def forward(self, x):
        if self.training:
            self.seen = x
        return self.gain * x


def dropped(*layers, seed=0, steps=1, device="cpu"):
    """What the layers make of ones at each step."""
    model = nn.Sequential(*layers, Recorder()).to(device)
    trainer, found = nn.Trainer(model, "mse", nn.SGD(0.0), seed=seed), []
    for _ in range(steps):
        trainer.step(ONES, ONES)
        found.append(host(model[-1].seen))
    return np.array(found)


def assert_share(is_so, share):
    """To within five standard errors."""
    assert abs(is_so.mean() - share) <= 5 * (share * (1 - share) / is_so.size) ** 0.5


@pytest.mark.parametrize("rate", [0, 0.25, 0.9])
def test_dropout_zeroes_its_share_and_scales_the_rest_up(rate):
    found = dropped(nn.Dropout(rate), steps=10)
    assert_share(found == 0, rate)
    assert set(found[found != 0]) == {np.float32(1 / (1 - rate))}


def test_masks_are_independent_between_steps_rows_columns_and_seeds():
    kept = dropped(nn.Dropout(), steps=10) > 0
    for axis in range(3):
        assert_share(np.diff(kept, axis=axis), 0.5)
    assert_share(kept != (dropped(nn.Dropout(), steps=10, seed=1) > 0), 0.5)


def test_each_use_of_a_dropout_draws_its_own_mask():
    layer = nn.Dropout()
    assert_share(dropped(layer, layer, nn.Dropout(), steps=10) > 0, 1 / 8)


def test_a_seed_gives_the_same_masks_on_every_device(device):
    found = dropped(nn.Dropout(0.25), steps=3, seed=2**63 - 1, device=device)
    assert_close(found, dropped(nn.Dropout(0.25), steps=3, seed=2**63 - 1), 0)


def test_the_gradient_passes_through_the_mask_of_the_forward_pass():
    model = nn.Sequential(nn.Dense(100), nn.Dropout(), Recorder()).build(ONES)
    model[0].weight, model[0].bias = 0, 1
    nn.Trainer(model, lambda output, y: output, nn.SGD(1.0)).step(ONES, ONES)
    assert_close(1 - host(model[0].bias), host(model[2].seen).sum(0) / ONES.size, 1e-6)


def test_dropout_is_off_in_predict_evaluate_and_validation():
    plain = perceptron()
    trainer = nn.Trainer(model := nn.Sequential(plain, nn.Dropout()), seed=0)
    history = fit(trainer, validation=(X, Y))
    assert_close(model.predict(X), plain.predict(X), 0)
    expected = np.mean((plain.predict(X) - Y) ** 2)
    assert_close([trainer.evaluate(X, Y), history.validation_loss[-1]], [expected] * 2)


def test_fit_draws_the_masks_that_step_draws():
    whole, single = (nn.Trainer(noisy(), seed=0) for _ in range(2))
    single.fit(X, Y, epochs=0)
    losses = [single.step(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8) * 3]
    assert_close(fit(whole, shuffle=False).loss, np.reshape(losses, (3, 3)).mean(1))


def test_a_new_optimizer_does_not_draw_the_same_masks_again():
    trainer, masks = nn.Trainer(nn.Sequential(nn.Dropout(), Recorder()), seed=0), []
    for _ in range(2):
        trainer.optimizer = nn.SGD(0.0)
        trainer.step(ONES, ONES)
        masks.append(host(trainer.model[1].seen))
    assert_share(masks[0] != masks[1], 0.5)


@settings(max_examples=30)
@given(
    count=st.sampled_from([1, 2, 4, 1000]),
    seed=st.integers(0, 2**63 - 1),
    epoch=st.integers(0, 10**9),
)
def test_shuffled_is_a_permutation_that_its_arguments_fix(count, seed, epoch):
    values = 3 * np.arange(count) + 1
    found = shuffled(values, seed, epoch)
    assert sorted(found) == values.tolist() == list(range(1, 3 * count, 3))
    assert found.tolist() == shuffled(values, seed, epoch).tolist()


@pytest.mark.parametrize("times", [lambda i: (0, i), lambda i: (i, 0)], ids=["epochs", "seeds"])
def test_every_order_of_four_is_about_as_likely(times):
    orders = collections.Counter(tuple(shuffled(np.arange(4), *times(i))) for i in range(4800))
    assert len(orders) == 24
    # Chi-squared with 23 degrees of freedom exceeds 57 once in 10,000 times.
    assert sum((count - 200) ** 2 / 200 for count in orders.values()) < 57


def test_long_orders_are_unrelated_to_each_other_and_to_the_input():
    values = np.arange(1000)
    orders = [values, *(shuffled(values, seed, epoch) for seed in (0, 1) for epoch in (0, 1))]
    assert abs(np.corrcoef(orders) - np.eye(5)).max() < 0.13
