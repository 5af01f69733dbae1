"""What each layer computes, and its gradients, against PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkit as tk
from tensorkit import Ops, nn
from tests.nn.reference import (
    ACTIVATIONS,
    Twin,
    X,
    assert_close,
    assert_steps_as_pytorch,
    built,
    double,
    host,
    normal,
    perceptron,
)

PATHS = normal(4, 3, 2)
INDICES = np.array([[0, 6, 6], [2, 0, 6], [5, 5, 5], [1, 2, 0]])


def after_dense(layer, units=3):
    """The gradient of a layer's input shows in that of the weights before it."""
    return nn.Sequential(nn.Dense(units), layer)


def used_twice(layer):
    return nn.Sequential(layer, "tanh", layer)


EACH_KIND = {
    "Dense": (lambda: nn.Dense(3, "relu"), X),
    "PReLU": (lambda: after_dense(nn.PReLU()), X),
    "LayerNorm": (lambda: after_dense(nn.LayerNorm()), X),
    "BatchNorm": (lambda: after_dense(nn.BatchNorm()), X),
    "Embedding": (lambda: nn.Embedding(7, 2), INDICES),
    "Residual": (lambda: after_dense(nn.Residual(nn.Dense(3, "gelu"))), X),
    "TransformPath and Flatten": (
        lambda: nn.Sequential(
            nn.Dense(2), nn.TransformPath(time_aug=True, lead_lag=True, end_time=3), nn.Flatten()
        ),
        PATHS,
    ),
}
VARIANTS = {
    "no bias": (lambda: nn.Dense(2, use_bias=False), X),
    "two leading axes": (lambda: nn.Dense(3, "tanh"), PATHS),
    "four leading axes": (lambda: nn.Dense(3), normal(2, 1, 3, 2, 4)),
    "one row, channel and unit": (lambda: nn.Dense(1), normal(1, 1)),
    "a layer as the activation": (lambda: nn.Dense(3, nn.PReLU(-0.5, shared=True)), X),
    "LayerNorm of steps": (lambda: after_dense(nn.LayerNorm(0.1)), PATHS),
    "BatchNorm of steps": (lambda: after_dense(nn.BatchNorm(0.3, 0.1)), PATHS),
    "one index a row": (lambda: nn.Sequential(nn.Embedding(7, 3), nn.Dense(2)), INDICES[:, 0]),
    "a shared Dense": (lambda: used_twice(nn.Dense(3)), X),
    "a shared BatchNorm": (lambda: used_twice(nn.BatchNorm()), X),
    "nested": (lambda: nn.Sequential([nn.Residual(nn.Residual(nn.Dense(3)), "silu")]), X),
}


@pytest.mark.parametrize("name", EACH_KIND)
def test_each_kind_of_layer_predicts_and_learns_as_in_pytorch(name, device):
    make, x = EACH_KIND[name]
    assert_steps_as_pytorch(built(make(), x, device), x)


@pytest.mark.parametrize("name", VARIANTS)
def test_other_shapes_and_settings_predict_and_learn_as_in_pytorch(name):
    make, x = VARIANTS[name]
    assert_steps_as_pytorch(built(make(), x), x)


def test_a_float64_model_is_right_to_float64s_precision(device):
    layers = nn.Dense(3, "tanh"), nn.LayerNorm(), nn.PReLU(0.1), nn.BatchNorm()
    x = normal(12, 3, dtype=np.float64)
    model = built(nn.Sequential(*layers, dtype="float64"), x, device)
    assert model.predict(x).dtype == model.dtype == np.float64
    assert_steps_as_pytorch(model, x, normal(12, 3, seed=1, dtype=np.float64), 1e-12)


@settings(max_examples=8)
@given(
    rows=st.integers(1, 70),
    widths=st.lists(st.integers(1, 40), min_size=2, max_size=4),
    activation=st.sampled_from(["relu", "tanh", "gelu", None]),
)
def test_one_step_equals_pytorchs_for_any_widths_and_batch_size(rows, widths, activation):
    x = normal(rows, widths[0])
    model = nn.Sequential([nn.Dense(units, activation) for units in widths[1:]])
    assert_steps_as_pytorch(built(model, x), x, tolerance=2e-4)


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name])
def test_activations_by_name_have_pytorchs_values_and_gradients(name):
    layer, x = nn.Activation(name).build(X), double(3 * X).requires_grad_()
    (expected := ACTIVATIONS[name](x)).backward(double(X))
    assert_close(layer.predict(3 * X), expected)
    assert_close(tk.grad(lambda x: Ops.sum_reduce(layer(x) * X))(3 * X), x.grad)


def test_a_function_may_be_an_activation_or_stand_for_a_layer():
    model = built(nn.Sequential(nn.Dense(3, Ops.tanh), lambda x: x * x + 1), X)
    assert_close(
        model.predict(X), np.tanh(X @ host(model[0].weight) + host(model[0].bias)) ** 2 + 1
    )


def test_apply_gives_gradients_in_the_parameters_and_the_input(device):
    model, x = perceptron(device), double(X).requires_grad_()
    twin = Twin(model)
    twin(x).square().sum().backward()

    def loss(parameters, x):
        return Ops.sum_reduce(model.apply(parameters, x) ** 2)

    grads, slope = tk.grad(loss, argnums=(0, 1))(model.parameters(), tk.view(X).to(device))
    assert_close(host(slope), x.grad)
    for name, grad in grads.items():
        assert_close(host(grad), twin.tensors[name].grad)


def test_apply_replaces_only_the_parameters_that_it_is_given():
    model = perceptron()
    before, bias = model.predict(X), host(model[1].bias)
    shifted = tk.compile(lambda b, x: model.apply({"1.bias": b}, x))
    assert_close(shifted(bias + 1, X), before + 1)
    assert_close(model.predict(X), before, 0)
    with pytest.raises(ValueError, match=r"no '1.bias' of shape \(3,\)"):
        shifted(np.ones(3, np.float32), X)


def test_dense_starts_from_glorot_uniform_weights_and_zero_biases():
    layer = nn.Dense(200).build(np.zeros((1, 100)), seed=0)
    weight, limit = np.sort(host(layer.weight).ravel()), (6 / 300) ** 0.5
    assert abs(weight - np.linspace(-limit, limit, weight.size)).max() < 0.03 * limit
    assert abs(weight).max() <= np.float32(limit)
    assert not host(layer.bias).any()


def test_layer_norm_keeps_small_differences_between_large_numbers(device):
    x = np.array([[40000, 40001, 40002, 40003]], np.float32)
    expected = torch.nn.functional.layer_norm(double(x), [4])
    assert_close(nn.LayerNorm().to(device).predict(x), expected, 1e-6)


def test_batch_norm_predicts_with_the_running_statistics_of_many_steps(device):
    twin = Twin(model := built(after_dense(nn.BatchNorm()), X, device))
    trainer = nn.Trainer(model, "mse", nn.SGD(0.1))
    for seed in range(10):
        x = 2 * normal(12, 3, seed=seed) + 5
        assert_close(trainer.step(x, X), twin.descend(twin.mse(x, X), 0.1))
    assert_close(model.predict(X), twin(X), 1e-4)
    twin.assert_followed()


def test_batch_norm_takes_no_statistics_from_a_single_row():
    trainer = nn.Trainer(layer := nn.BatchNorm(), "mse", nn.SGD(0.1))
    assert_close(trainer.step(X[:1], 0 * X[:1]), np.mean(X[0] ** 2))
    assert (layer.mean.tolist(), layer.variance.tolist()) == ([0, 0, 0], [1, 1, 1])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64", "float32", "float64"])
def test_an_embedding_takes_indices_of_any_dtype_even_one_that_cannot_hold_its_count(dtype):
    layer = nn.Embedding(256, 2)
    assert_close(layer.predict(INDICES.astype(dtype)), host(layer.weight)[INDICES], 0)


@pytest.mark.parametrize("index", [7, -1, 2**32, 1.5])
def test_an_index_outside_the_embedding_is_named(index, device):
    x = np.where(INDICES == 1, index, INDICES)
    layer = built(nn.Embedding(7, 2), INDICES, device)
    with pytest.raises(tk.BoundsError, match=f"index {index} is not a whole number from 0 to 6"):
        layer.predict(x)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Dense(0), ValueError, "units"),
        (lambda: nn.Dense(2.5), TypeError, "units"),
        (lambda: nn.Dense(2, "rleu"), ValueError, "no activation 'rleu'.*relu"),
        (lambda: nn.Dense(2, dtype="float16"), ValueError, "float32 or float64, not float16"),
        (lambda: nn.Sequential(nn.Flatten), TypeError, "the class Flatten"),
        (lambda: nn.Dropout(1), ValueError, r"\[0, 1\), not 1"),
        (lambda: nn.LayerNorm(0), ValueError, "epsilon"),
        (lambda: nn.BatchNorm(1.5), ValueError, "momentum"),
        (lambda: nn.Dense(2).predict(X[0]), ValueError, r"x\[None\] for one row"),
        (lambda: nn.TransformPath().predict(X), ValueError, r"not \(12, 3\)"),
        (lambda: nn.Residual(nn.Dense(1)).predict(X), ValueError, r"\(12, 3\) into \(12, 1\)"),
        (lambda: perceptron().predict(X[:, :2]), ValueError, r"\(batch, 3\), but got \(12, 2\)"),
    ],
)
def test_a_wrong_setting_or_shape_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
