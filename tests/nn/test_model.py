"""What a model offers: its parameters, its parts, its summary and its device."""

import numpy as np
import pytest

import tensorkit as tk
from tensorkit import nn
from tests.nn.reference import (
    Twin,
    X,
    Y,
    assert_close,
    assert_holds,
    fit,
    host,
    noisy,
    perceptron,
    tensors,
)


def addresses(model):
    return {name: view.ptr for name, view in model.parameters().items()}


def assert_in_one_buffer(model):
    views = list(model.parameters().values())
    sizes = [tk.get_aligned_bytes([view.spec]) for view in views]
    assert np.diff([view.ptr for view in views]).tolist() == sizes[:-1]


def test_parameters_are_named_views_that_follow_each_other_in_one_buffer(device):
    model = noisy(device).build(X)
    assert {name: tuple(view.shape) for name, view in model.parameters().items()} == {
        "1.weight": (3, 5),
        "1.bias": (5,),
        "2.weight": (5,),
        "2.bias": (5,),
        "4.weight": (5, 2),
        "4.bias": (2,),
    }
    assert set(model.statistics()) == {"0.mean", "0.scale", "0.stage", "2.mean", "2.variance"}
    assert {view.device for view in model.parameters().values()} == {device}
    assert_in_one_buffer(model)


def test_a_view_shows_training_and_writing_to_it_changes_predictions(device):
    model = perceptron(device)
    views, before = model.parameters(), tensors(model)
    fit(nn.Trainer(model))
    assert all((host(views[name]) != values).all() for name, values in before.items())
    model.predict(X)
    views["1.weight"].set_zero()
    assert_close(model.predict(X), np.tile(host(views["1.bias"]), (12, 1)), 0)


def test_assigning_an_array_to_a_parameter_writes_into_its_view(device):
    model = perceptron(device)
    before = addresses(model)
    model[1].weight, model[1].bias = 0, np.array([1, 2], np.float32)
    assert model.predict(X).tolist() == [[1, 2]] * 12
    assert addresses(model) == before


def test_a_layer_used_twice_has_its_parameters_once():
    layer = nn.Dense(3)
    assert list(nn.Sequential(layer, layer).build(X).parameters()) == ["0.weight", "0.bias"]


def test_a_slice_shares_its_layers_with_the_model_as_that_is_trained():
    model = perceptron()
    trainer, first = nn.Trainer(model), model[:1]
    for _ in range(2):
        fit(trainer)
        assert_close(first.predict(X), np.tanh(X @ host(model[0].weight) + host(model[0].bias)))
        assert_close(model.predict(X), Twin(model)(X))


def test_predicting_with_a_slice_leaves_the_parameters_where_they_are():
    model = perceptron()
    before = addresses(model)
    model[:1].predict(X)
    assert addresses(model) == before


def test_two_trainers_may_take_turns_on_models_that_share_a_layer():
    trunk = nn.Dense(5, "tanh")
    models = [nn.Sequential(trunk, nn.Dense(2)).build(X, seed=seed) for seed in (0, 1)]
    for trainer in [nn.Trainer(each, "mse", nn.SGD(0.1)) for each in models] * 2:
        twin = Twin(trainer.model)
        assert_close(trainer.step(X, Y), twin.descend(twin.mse(X, Y), 0.1))
        twin.assert_followed()


def test_a_compiled_function_sees_the_models_present_weights():
    model = perceptron()
    doubled = tk.compile(lambda x: 2 * model(x))
    doubled(X)
    for trained in (model, nn.Sequential(model, nn.Dense(2))):
        fit(nn.Trainer(trained, "mse", nn.SGD(0.1)))
        assert_close(doubled(X), 2 * Twin(model)(X))


def test_moving_a_model_keeps_its_bits_and_its_trainer_goes_on(cuda):
    moved, still = (nn.Trainer(perceptron(), seed=0) for _ in range(2))
    for device in ("cuda", "cpu", "cuda"):
        before = tensors(moved.model)
        assert moved.model.to(device) is moved.model
        assert moved.model.device == device
        assert_holds(moved.model, before)
        assert_in_one_buffer(moved.model)
        assert_close(fit(moved).loss, fit(still).loss)
        assert_close(moved.model.predict(X), still.model.predict(X))


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="tpu"):
        perceptron().to("tpu")


def test_one_layers_dtype_is_the_whole_models_and_two_must_agree():
    model = nn.Sequential(nn.Dense(2), nn.Dense(2, dtype=np.float64)).build(X)
    assert {view.dtype.name for view in model.parameters().values()} == {"float64"}
    with pytest.raises(ValueError, match="both float32 and float64"):
        nn.Sequential(model, nn.Dense(2, dtype="float32")).build(X)


def test_the_summary_has_each_layers_output_and_number_of_parameters():
    model = nn.Sequential(nn.Dense(400, "relu"), nn.Residual(nn.LayerNorm()), nn.Dense(2))
    assert model.summary().endswith("Not built yet: the sizes come from the first data.")
    assert model.build(X).summary().splitlines() == [
        "Name  Layer               Output        Parameters",
        "0     Dense(400, 'relu')  (batch, 400)       1,600",
        "1     Residual            (batch, 400)           0",
        "1.0   LayerNorm()         (batch, 400)         800",
        "2     Dense(2)            (batch, 2)           802",
        "3,202 parameters of float32; 12,808 bytes on cpu",
    ]


def test_a_model_that_has_seen_no_data_says_so():
    with pytest.raises(ValueError, match="has seen no data"):
        nn.Dense(2).parameters()
    with pytest.raises(AttributeError, match="not built yet"):
        _ = nn.Dense(2).weight


def test_a_build_that_fails_leaves_the_model_free_to_take_other_data():
    model = nn.Sequential(nn.LayerNorm(), nn.Residual(nn.Dense(3)))
    with pytest.raises(ValueError, match="must keep it"):
        model.build(Y)
    assert model.predict(X).shape == X.shape
