"""Models that are alike share their plans. Those that differ in anything must not."""

import gc
import weakref

import numpy as np
import pytest

from tensorkit import nn
from tensorkit.graph import routine
from tests.nn.reference import X, Y, assert_close, built, fit, noisy, normal, perceptron

PATHS = normal(4, 3, 2)


def around(*layers, **options):
    return nn.Sequential(nn.Dense(3, "tanh"), *layers, **options)


def reused(pattern):
    layers = {letter: nn.Dense(3) for letter in pattern}
    return nn.Sequential(*map(layers.get, pattern))


class Shifted(nn.Dense):
    def __init__(self, shift):
        super().__init__(3)
        self._shift = shift

    def forward(self, x):
        return super().forward(x) + self._shift


def assigned(component, **settings):
    for name, value in settings.items():
        setattr(component, name, value)
    return component


# From a setting to a trainer's arguments, and the values of that setting.
DIFFERENCES = {
    "activation": (lambda x: {"model": nn.Dense(3, x)}, ["tanh", "relu", None]),
    "activation function": (lambda x: {"model": nn.Dense(3, lambda y: x * y)}, [1, 2]),
    "assigned": (lambda x: {"model": assigned(nn.Dense(3), activation=x)}, ["tanh", "relu"]),
    "subclass": (lambda x: {"model": Shifted(x)}, [1, 2]),
    "dtype": (lambda x: {"model": around(dtype=x)}, ["float32", "float64"]),
    "container": (lambda x: {"model": x(nn.Dense(3))}, [nn.Sequential, nn.Residual]),
    "sharing": (lambda x: {"model": reused(x)}, ["aba", "abb", "abc"]),
    "dropout rate": (lambda x: {"model": around(nn.Dropout(x))}, [0.25, 0.5]),
    "seed": (lambda x: {"model": around(nn.Dropout(0.25)), "seed": x}, [0, 1]),
    "norm's epsilon": (lambda x: {"model": nn.LayerNorm(x)}, [1e-5, 0.1]),
    "norm's momentum": (lambda x: {"model": nn.BatchNorm(x)}, [0.1, 0.5]),
    "loss": (lambda x: {"loss": x}, ["mse", "mae", nn.Huber(0.2), nn.Huber(0.3)]),
    "rate": (lambda x: {"optimizer": nn.SGD(x)}, [0.1, 0.2, nn.CosineDecay(0.1, 2)]),
    "momentum": (lambda x: {"optimizer": nn.SGD(0.1, x)}, [0, 0.5, 0.9]),
    "nesterov": (lambda x: {"optimizer": nn.SGD(0.1, 0.9, nesterov=x)}, [False, True]),
    "betas": (lambda x: {"optimizer": nn.Adam(0.1, x)}, [(0.9, 0.5), (0.5, 0.9)]),
    "adam's settings": (
        lambda x: {"optimizer": nn.Adam(0.1, **{x: 0.1})},
        ["epsilon", "weight_decay", "l2", "clip_norm"],
    ),
}


def outcome(model=None, loss="mse", optimizer=None, seed=0):
    model = built(nn.Dense(3) if model is None else model, X)
    trainer = nn.Trainer(model, loss, optimizer or nn.SGD(0.1), seed=seed)
    losses = trainer.fit(X, -X, epochs=3, shuffle=False).loss
    return *losses, *model.predict(X).ravel().tolist()


@pytest.mark.parametrize("name", DIFFERENCES)
def test_models_that_differ_in_one_setting_get_what_each_would_alone(name):
    make, values = DIFFERENCES[name]
    together = [outcome(**make(value)) for value in values]
    assert len(set(together)) == len(values)
    for value, found in zip(values[1:], together[1:], strict=True):
        routine._shared.clear()
        assert outcome(**make(value)) == found


def test_step_and_evaluate_tell_such_models_apart_too():
    for delta in (0.2, 0.3):
        trainer = nn.Trainer(built(nn.Dense(3), X), nn.Huber(delta), nn.SGD(0.1))
        errors = abs(trainer.model.predict(X) + X)
        expected = np.where(errors < delta, errors**2 / 2, delta * (errors - delta / 2)).mean()
        assert_close([trainer.evaluate(X, -X), trainer.step(X, -X)], [expected] * 2)


def test_layers_without_parameters_are_told_apart_by_their_settings():
    for end in (1.0, 2.0, -2.0):
        found = nn.TransformPath(time_aug=True, end_time=end).predict(PATHS)
        assert found[0, :, -1].tolist() == [0, end / 2, end]


def test_a_second_model_that_is_alike_trains_without_planning(monkeypatch):
    expected = fit(nn.Trainer(noisy(), seed=0)).loss
    monkeypatch.setattr(routine, "Plan", lambda name, *_: pytest.fail(f"{name} was planned again"))
    assert fit(nn.Trainer(noisy(), seed=0)).loss == expected


def test_models_that_take_turns_on_one_plan_keep_their_own_state(device):
    def trainers():
        return [nn.Trainer(noisy(device), seed=seed) for seed in range(3)]

    alone, taking_turns = [fit(each, 4).loss for each in trainers()], trainers()
    turns = [[fit(each, 1).loss[0] for each in taking_turns] for _ in range(4)]
    assert np.transpose(turns).tolist() == alone


@pytest.mark.parametrize("make", [nn.Adam, nn.LBFGS, nn.LevenbergMarquardt])
def test_a_shared_plan_keeps_no_model_buffer_or_data_alive(make):
    routine._shared.clear()
    model, x = nn.Sequential(nn.Standardize(), perceptron()), X.copy()
    trainer = nn.Trainer(model, "mse", make())
    trainer.fit(x, Y, epochs=2, validation=(x, Y))
    model.predict(x)
    memory = model[1][0].weight.numpy()
    while isinstance(memory.base, np.ndarray):
        memory = memory.base
    references = [weakref.ref(each) for each in (trainer, model, model[1][0], memory, x)]
    del trainer, model, memory, x
    gc.collect()
    assert routine._shared
    assert [each() is None for each in references] == [True] * 5


def test_a_model_like_an_earlier_one_is_built_and_trained_without_a_trace(monkeypatch):
    def trained():
        model = nn.Sequential(nn.Standardize(), nn.Signature(2), nn.Dense(3), reused("aa"))
        nn.Trainer(model, seed=0).fit(PATHS, PATHS[..., 0], epochs=2)
        return model

    first = trained()
    expected = first.predict(PATHS), first.summary()
    monkeypatch.setattr(nn.Standardize, "forward", None)
    second = trained()
    assert (second.predict(PATHS) == expected[0]).all() and second.summary() == expected[1]


def test_a_model_like_an_earlier_one_is_built_for_its_own_data():
    for width, dtype in (2, "f4"), (5, "f4"), (5, "f8"):
        model = nn.Sequential(nn.Standardize(), nn.Dense(3)).build(np.ones((4, width), dtype))
        assert model[1].weight.shape == (width, 3) and model[0]._input.dtype == dtype
