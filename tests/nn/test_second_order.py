"""L-BFGS and Levenberg-Marquardt: where they arrive, and what they say when they stop."""

import numpy as np
import pytest
import torch

from tensorkit import Ops, nn
from tests.nn.reference import (
    Twin,
    X,
    Y,
    assert_close,
    assert_holds,
    built,
    double,
    host,
    normal,
    perceptron,
    tensors,
)

each_kind = pytest.mark.parametrize("kind", [nn.LBFGS, nn.LevenbergMarquardt])
WEIGHTS = np.arange(12.0) % 5


def linear(optimizer, device="cpu"):
    return nn.Trainer(nn.Dense(2, dtype="float64").to(device), "mse", optimizer, seed=0)


def least_squares(x, y, weights=None, l2=0.0):
    """Minimizes the weighted mean squared error plus l2 / 2 times the squared parameters."""
    weights = np.ones(len(x)) if weights is None else weights
    design = np.c_[x.astype(np.float64), np.ones(len(x))]
    weighted = design.T * (2 * weights / weights.sum() / y.shape[1])
    return np.linalg.solve(weighted @ design + l2 * np.eye(design.shape[1]), weighted @ y)


def solution(layer):
    return np.vstack([host(layer.weight), host(layer.bias)])


@each_kind
def test_several_outputs_reach_the_least_squares_solution(kind, device):
    trainer = linear(kind(), device)
    history = trainer.fit(X, Y)
    assert history.reason == "converged"
    assert history.epochs == trainer.epochs == trainer.steps < 30
    assert history.loss == sorted(history.loss, reverse=True)
    assert_close(solution(trainer.model), least_squares(X, Y), 1e-6)


@each_kind
@pytest.mark.parametrize(("weights", "l2"), [(WEIGHTS, 0), (None, 0.3), (WEIGHTS, 0.3)])
def test_weights_and_l2_move_the_optimum_and_the_loss_leaves_the_penalty_out(kind, weights, l2):
    trainer = linear(kind(l2=l2))
    history = trainer.fit(X, Y, sample_weight=weights)
    assert_close(solution(trainer.model), least_squares(X, Y, weights, l2), 1e-6)
    errors = ((trainer.model.predict(X) - Y) ** 2).mean(1)
    assert_close(history.loss[-1], np.average(errors, weights=weights), 1e-12)


@each_kind
def test_float32_data_of_many_pieces_reaches_it_too(kind):
    x = normal(50_001, 3)
    y = x[:, :2] + normal(50_001, 2) + 3
    history = nn.Trainer(model := nn.Dense(2), "mse", kind(), seed=0).fit(x, y)
    assert history.reason in ("converged", "stalled")
    assert_close(solution(model), least_squares(x, y), 1e-3)


class Curve(nn.Layer):
    """Its first steps from these values overshoot into the logarithm of a negative number."""

    def setup(self, shape):
        self.rate, self.level = self.parameter((), 1.0), self.parameter((), 0.5)

    def forward(self, x):
        return Ops.exp(-self.rate * x) + Ops.log(self.level)


@each_kind
def test_a_curve_reaches_scipys_optimum_past_trial_steps_that_give_nan(kind):
    optimize = pytest.importorskip("scipy.optimize")
    x = np.linspace(0, 3, 12)[:, None]
    y = np.exp(-1.7 * x) + np.log(0.02) + 0.01 * normal(12, 1)

    def residuals(p):
        return (np.exp(-p[0] * x) + np.log(p[1]) - y).ravel()

    expected = optimize.least_squares(residuals, [1.7, 0.02], xtol=1e-14, ftol=1e-14).x
    history = nn.Trainer(model := Curve(dtype="float64"), "mse", kind()).fit(x, y, epochs=300)
    assert history.reason in ("converged", "stalled")
    assert_close([model.rate.item(), model.level.item()], expected, 1e-5)


def test_lbfgs_with_a_short_history_reaches_scipys_logistic_regression():
    optimize, special = map(pytest.importorskip, ["scipy.optimize", "scipy.special"])
    labels, design = np.arange(12) % 3, np.c_[X, np.ones(12)]

    def objective(flat):
        logs = special.log_softmax(design @ flat.reshape(4, 3), 1)
        return -logs[np.arange(12), labels].mean() + 0.05 * flat @ flat

    expected = optimize.minimize(objective, np.zeros(12), tol=1e-10).x.reshape(4, 3)
    model = nn.Dense(3, dtype="float64")
    history = nn.Trainer(model, "cross_entropy", nn.LBFGS(2, l2=0.1), seed=0).fit(X, labels)
    assert history.reason == "converged"
    assert_close(solution(model), expected, 1e-5)


SHARED = nn.Dense(3, "tanh")
MODELS = {
    "normalized": ([nn.Dense(3), nn.LayerNorm(), nn.PReLU(), nn.Dense(2, "softmax")], X),
    "shared": ([nn.Residual(SHARED), SHARED], X),
    "paths": ([nn.Dense(2), nn.TransformPath(lead_lag=True), nn.Dense(2)], normal(4, 3, 2)),
    "embedded": ([nn.Embedding(4, 2), nn.Flatten(), nn.Dense(2)], np.arange(12).reshape(6, 2) % 4),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_damped_step_is_the_one_that_pytorchs_jacobian_gives(name):
    layers, x = MODELS[name]
    twin = Twin(model := built(nn.Sequential(layers, dtype="float64"), x))
    y = normal(*twin(x).shape)
    residuals = (twin(x) - double(y)).ravel()
    rows = [torch.autograd.grad(each, twin.parameters, retain_graph=True) for each in residuals]
    jacobian = torch.stack([torch.cat([each.ravel() for each in row]) for row in rows])
    matrix = jacobian.T @ jacobian
    matrix += matrix.max() * torch.eye(len(matrix)).double()
    start = torch.cat([each.ravel() for each in twin.parameters])
    expected = start - torch.linalg.solve(matrix, jacobian.T @ residuals)
    nn.Trainer(model, "mse", nn.LevenbergMarquardt(1.0)).fit(x, y, epochs=1)
    assert_close(np.concatenate([x.ravel() for x in tensors(model).values()]), expected, 1e-10)


@each_kind
def test_a_network_with_more_parameters_than_targets_fits_them(kind):
    trainer = nn.Trainer(perceptron(), "mse", kind())
    assert trainer.fit(X[:8], Y[:8], epochs=300).loss[-1] < 1e-8


@each_kind
def test_the_reason_for_stopping_is_the_true_one(kind):
    trainer = linear(kind())
    assert trainer.fit(X, Y, epochs=1).reason == "epochs"
    assert trainer.fit(X, Y).reason == "converged"
    before, history = tensors(trainer.model), trainer.fit(X, Y)
    assert (history.reason, history.epochs) == ("converged", 0)
    assert_holds(trainer.model, before)
    trainer.optimizer = kind(tolerance=0)
    assert trainer.fit(X, Y, epochs=500).reason == "stalled"
    assert_close(solution(trainer.model), least_squares(X, Y), 1e-7)


@each_kind
def test_a_fit_on_data_of_another_scale_is_not_stalled_by_the_memory_of_the_last(kind):
    trainer = linear(kind())
    trainer.fit(1e10 * X, Y, epochs=1)
    assert trainer.fit(X, Y).reason == "converged"
    assert_close(solution(trainer.model), least_squares(X, Y), 1e-6)


@each_kind
def test_a_loss_that_starts_as_nan_has_diverged(kind):
    model = Curve(dtype="float64").build(x := np.linspace(0, 3, 12)[:, None])
    model.level = -1
    with pytest.warns(RuntimeWarning, match="diverged in epoch 1"):
        assert nn.Trainer(model, "mse", kind()).fit(x, x).reason == "diverged"
    assert (model.rate.item(), model.level.item()) == (1, -1)


def test_a_normal_matrix_that_is_too_large_is_refused_before_it_is_allocated(peak_bytes):
    x, y = np.zeros((2, 999), np.float32), np.zeros((2, 100), np.float32)
    trainer = nn.Trainer(nn.Dense(100).build(x), "mse", nn.LevenbergMarquardt())

    def attempt():
        with pytest.raises(ValueError, match="100000 x 100000, or 80000000000 bytes"):
            trainer.fit(x, y)

    assert peak_bytes(attempt) < 1 << 20


@each_kind
@pytest.mark.parametrize("layer", [nn.Dropout, nn.BatchNorm])
def test_a_model_whose_loss_is_not_a_function_of_its_weights_is_refused(kind, layer):
    with pytest.raises(ValueError, match="as Dropout and BatchNorm do"):
        nn.Trainer(nn.Sequential(nn.Dense(2), layer()), "mse", kind()).fit(X, Y)


@each_kind
def test_step_is_refused_and_points_to_fit(kind):
    with pytest.raises(ValueError, match=r"call fit\(x, y, epochs=1\)"):
        linear(kind()).step(X, Y)


def test_levenberg_marquardt_needs_squared_errors():
    with pytest.raises(ValueError, match="needs the loss 'mse', not mae"):
        nn.Trainer(nn.Dense(2), "mae", nn.LevenbergMarquardt()).fit(X, Y)
