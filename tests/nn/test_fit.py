"""`fit`: its batches, its validation, its reasons for stopping, and what it reports."""

import sys

import numpy as np
import pytest

from tensorkit import Ops, nn
from tests.nn.reference import (
    Twin,
    X,
    Y,
    assert_close,
    assert_holds,
    fit,
    host,
    noisy,
    normal,
    perceptron,
    tensors,
)


class Visits(nn.Layer):
    """For rows of an identity matrix, adds up the numbers of the steps that trained on each."""

    def setup(self, shape):
        self.times, self.step = self.statistic(shape[-1]), self.statistic(())

    def forward(self, x):
        if self.training:
            self.step += 1
            self.times += self.step * Ops.sum_reduce(x, 0)
        return x


def visits(y, loss="mse", units=1, seed=0, fits=1, **options):
    """In each of some fits of one epoch, the batch from 1 that each row was in, or else 0."""
    model, found = nn.Sequential(Visits(), nn.Dense(units)), []
    trainer = nn.Trainer(model, loss, seed=seed)
    for _ in range(fits):
        trainer.fit(np.eye(len(y)), y, epochs=1, **options)
        found.append(host(model[0].times))
        model[0].times = model[0].step = 0
    return np.array(found)


def test_without_shuffling_the_batches_follow_the_rows():
    found = visits(np.zeros(40), batch_size=16, shuffle=False, fits=2)
    assert found.tolist() == [[1] * 16 + [2] * 16 + [3] * 8] * 2


def test_each_epoch_visits_every_row_once_in_an_order_of_its_own():
    found = np.vstack([visits(np.zeros(40), batch_size=16, fits=3, seed=seed) for seed in (0, 1)])
    assert np.sort(found).tolist() == [[1] * 16 + [2] * 16 + [3] * 8] * 6
    assert len(np.unique(found, axis=0)) == 6


def test_shuffling_keeps_inputs_targets_and_weights_together(device):
    model, weights = perceptron(device), np.arange(12.0)
    history = fit(nn.Trainer(model, "mse", nn.SGD(0.0)), sample_weight=weights)
    expected = np.average(((model.predict(X) - Y) ** 2).mean(1), weights=weights)
    assert_close(history.loss, [expected] * 3)


@pytest.mark.parametrize(("batch_size", "steps"), [(2, 2), (3, 1), (1000, 1), (None, 1)])
def test_an_epochs_loss_is_the_mean_over_its_rows_whatever_the_batches(batch_size, steps, device):
    trainer = nn.Trainer(nn.Dense(1).to(device), "mae", nn.SGD(0.0))
    history = trainer.fit(
        [[0], [0], [0]], [0, 0, 3], epochs=1, batch_size=batch_size, shuffle=False
    )
    assert (history.loss, trainer.steps) == ([1], steps)


def test_a_short_last_batch_takes_a_step_on_its_own_mean():
    twin = Twin(model := perceptron())
    nn.Trainer(model, "mse", nn.SGD(0.1)).fit(X, Y, epochs=2, batch_size=5, shuffle=False)
    for start in (0, 5, 10) * 2:
        twin.descend(twin.mse(X[start : start + 5], Y[start : start + 5]), 0.1)
    twin.assert_followed()


def test_validation_gives_the_loss_after_each_epoch_and_changes_no_weight(device):
    watched, plain = (nn.Trainer(noisy(device), seed=0) for _ in range(2))
    x, expected = normal(12, 3, seed=1), []
    for _ in range(3):
        fit(plain, 1)
        expected.append(np.mean((Twin(plain.model)(x).detach().numpy() - Y) ** 2))
    assert_close(fit(watched, validation=(x, Y)).validation_loss, expected)
    assert_holds(watched.model, plain.model)


def test_validation_data_may_have_weights_of_its_own():
    history = fit(nn.Trainer(model := perceptron()), validation=(X, Y, np.arange(12) == 3))
    assert_close(history.validation_loss[-1], np.mean((model.predict(X) - Y)[3] ** 2))


@pytest.mark.parametrize("seed", range(4))
def test_a_share_takes_as_much_of_each_class_but_never_its_only_row(seed):
    labels = np.random.default_rng(seed).permutation(np.repeat([0, 1, 2, 3], [24, 1, 12, 3]))
    found = visits(labels, "cross_entropy", 4, seed, fits=2, validation=0.25, batch_size=None)
    held = np.bincount(labels[found[0] == 0], minlength=4)
    assert held[:3].tolist() == [6, 0, 3]
    assert held[3] <= 1
    assert found[1].tolist() == found[0].tolist()


def test_a_share_spreads_over_the_range_of_a_real_target():
    y = normal(40)
    is_held = visits(y, validation=0.25, batch_size=None)[0] == 0
    assert is_held[np.argsort(y)].reshape(10, 4).sum(1).tolist() == [1] * 10


def test_a_share_may_be_taken_from_targets_that_are_probabilities():
    y = np.linspace(0, 1, 40)
    found = visits(y, "binary_cross_entropy", validation=0.25, batch_size=None)
    assert (found == 0).sum() == 10


def test_the_validation_loss_of_a_share_is_that_of_the_rows_left_out():
    y, model = normal(40), nn.Sequential(Visits(), nn.Dense(1))
    history = nn.Trainer(model).fit(np.eye(40), y, epochs=2, validation=0.25, batch_size=None)
    errors = (model.predict(np.eye(40))[:, 0] - y) ** 2
    assert_close(history.validation_loss[-1], errors[host(model[0].times) == 0].mean())


def test_patience_stops_and_restores_the_best_epochs_weights_and_statistics(device):
    stopped, short = (nn.Trainer(noisy(device), "mse", nn.Adam(0.02), seed=0) for _ in range(2))
    history = fit(stopped, 200, validation=(X, Y / 3), patience=3)
    assert history.reason == "patience"
    assert 0 < history.best_epoch == np.argmin(history.validation_loss) == history.epochs - 4
    fit(short, history.best_epoch + 1)
    assert_holds(stopped.model, short.model)


def test_patience_restores_the_best_weights_even_if_the_epochs_run_out():
    trainer = nn.Trainer(noisy(), "mse", nn.Adam(0.02), seed=0)
    history = fit(trainer, 30, validation=(X, -Y), patience=100)
    assert (history.reason, history.epochs) == ("epochs", 30)
    assert trainer.evaluate(X, -Y) == min(history.validation_loss) < history.validation_loss[-1]


def test_without_validation_patience_watches_the_training_loss():
    history = fit(nn.Trainer(perceptron(), "mse", nn.SGD(0.0)), 50, patience=2, shuffle=False)
    assert (history.reason, history.epochs, history.best_epoch) == ("patience", 3, 0)


def test_a_run_that_diverges_stops_at_its_last_finite_epoch(device):
    wild, short = (nn.Trainer(perceptron(device), "mse", nn.SGD(30.0), seed=0) for _ in range(2))
    with pytest.warns(RuntimeWarning, match="diverged in epoch"):
        history = fit(wild, 100)
    assert history.reason == "diverged"
    assert 0 < history.epochs == wild.epochs == wild.steps / 3
    assert np.isfinite(history.loss).all()
    assert all(np.isfinite(each).all() for each in tensors(wild.model).values())
    fit(short, history.epochs)
    assert_holds(wild.model, short.model)


@pytest.mark.filterwarnings("ignore:fit. training diverged")
def test_running_statistics_that_overflow_are_never_kept():
    model = nn.Sequential(nn.BatchNorm(), nn.Dense(2))
    nn.Trainer(model, seed=0).fit(1e20 * X, Y, epochs=2, batch_size=4)
    assert all(np.isfinite(each).all() for each in tensors(model).values())


def test_a_seed_fixes_the_result_and_no_seed_does_not(device):
    losses = [fit(nn.Trainer(noisy(device), seed=seed)).loss for seed in (5, 5, 6, None, None)]
    assert losses[0] == losses[1]
    assert len(set(map(tuple, losses))) == 4


def test_a_seed_fixes_the_weights_even_if_predict_comes_before_fit():
    first, second = (nn.Trainer(noisy(), seed=5) for _ in range(2))
    first.model.predict(X)
    assert fit(first).loss == fit(second).loss


def test_each_fit_has_its_own_history_and_the_trainer_counts_them_all():
    trainer = nn.Trainer(perceptron())
    first, second = fit(trainer, 2), fit(trainer, 3, validation=(X, Y))
    assert (first.epochs, first.validation_loss, first.best_epoch) == (2, [], None)
    assert (trainer.history, trainer.epochs, trainer.steps) == (second, 5, 15)
    assert repr(nn.History([2, 0.5], [3, 1 / 3], "epochs")) == (
        "History(epochs=2, loss=0.5, validation_loss=0.3333, reason='epochs')"
    )


def test_plot_draws_both_losses_and_marks_the_epoch_that_was_kept():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes = nn.History([100, 2, 1], [90, 3, 4], "patience", 1).plot(figure.subplots())
    lines = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert lines["training"] == [[1, 100], [2, 2], [3, 1]]
    assert lines["validation"] == [[1, 90], [2, 3], [3, 4]]
    assert (lines["kept"][0][0], axes.get_yscale()) == (2, "log")
    assert nn.History([1, -1]).plot(figure.subplots()).get_yscale() == "linear"
    assert not nn.History().plot(figure.subplots()).lines


def test_plot_without_matplotlib_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        nn.History([1.0]).plot()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": -1}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"patience": 0}, "patience"),
        ({"validation": 1.0}, r"\(0, 1\), not 1.0"),
        ({"validation": X}, r"must be \(x, y\)"),
        ({"validation": (X[:, :2], Y)}, r"\(batch, 3\), but got \(12, 2\)"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        nn.Trainer(perceptron()).fit(X, Y, **options)


def test_digits_reach_97_percent():
    x, y = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    scores = []
    for seed in range(3):
        train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [len(x) * 4 // 5])
        model = nn.Sequential(nn.Standardize(), nn.Dense(64, "relu"), nn.Dense(10))
        trainer = nn.Trainer(model, "cross_entropy", nn.Adam(3e-3), seed=seed)
        trainer.fit(x[train], y[train], epochs=40)
        scores.append(np.mean(model.predict(x[test]).argmax(1) == y[test]))
    assert np.mean(scores) >= 0.97
