"""What is changed after a model is made takes effect, and is saved; or else it is refused."""

from collections import namedtuple

import numpy as np
import pytest

from tensorkit import Ops, nn
from tests.nn.reference import X, Y, assert_close, fit, host, perceptron


class Block(nn.Layer):
    def __init__(self, sizes):
        self.body, self.head = [nn.Dense(units, "relu") for units in sizes], nn.Dense(2)
        self.inner = nn.Activation(lambda x: x * x)
        self.features, self._settings_of_mine = np.random.randn(X.shape[1]), {"gain": 1.0}
        self.tail = namedtuple("Tail", "shift")(0.5)
        self.random = None
        self.random = np.random.default_rng()

    def forward(self, x):
        x = self.inner(x) * (self.features / abs(self.features).sum())
        for layer in self.body:
            x = layer(x)
        self.last_shape = x.shape
        return self.head(x) * self._settings_of_mine["gain"] + self.tail.shift


CHANGES = {
    "head": lambda model: setattr(model, "head", nn.Dense(3)),
    "inner setting": lambda model: setattr(model.body[0], "activation", "tanh"),
    "array": lambda model: model.features.put(0, 9),
    "private item": lambda model: model._settings_of_mine.update(gain=2.0),
    "list": lambda model: model.body.append(nn.Dense(5, "tanh")),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_shows_in_predictions_and_in_the_file(change, path):
    model = Block(sizes := [5]).build(X, seed=0)
    before = model.predict(X)
    sizes.append(7)
    change(model)
    assert not np.array_equal(after := model.predict(X), before)
    model.save(path)
    assert np.array_equal(nn.load(path, custom=Block).predict(X), after)


def test_a_layer_that_assigns_in_forward_is_not_traced_at_every_step():
    trainer = nn.Trainer(Block([5]))
    trainer.step(X, Y)
    programs = trainer._programs
    trainer.step(X, Y)
    assert trainer._programs is programs


def test_a_layers_own_array_follows_it_to_the_device_and_stays_live(device):
    model = Block([5]).build(X, seed=0)
    expected = model.predict(X)
    assert_close(model.to(device).predict(X), expected)
    model.features[1:] = 0
    assert_close(model.predict(X), model.to("cpu").predict(X))


@pytest.mark.parametrize(
    ("part", "name", "value", "error", "message"),
    [
        (perceptron()[0], "units", 9, ValueError, "decided the parameters"),
        (nn.Dense(2), "weight", np.ones((2, 2)), ValueError, "call build"),
        (nn.Dropout(), "rate", 1.5, ValueError, "must be in"),
        (nn.Adam(), "weight_decay", -1, ValueError, "must be in"),
        (nn.Adam(), "lr", 0.1, AttributeError, "only learning_rate"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(part, name, value, error, message):
    with pytest.raises(error, match=message):
        setattr(part, name, value)


def test_a_file_that_would_not_load_is_not_written(path):
    class Growing(nn.Layer):
        width = 1

        def setup(self, shape):
            Growing.width += 1
            self.unused = self.parameter(Growing.width)

        def forward(self, x):
            return x

    path.write_bytes(b"earlier")
    with pytest.raises(ValueError, match="was not written"):
        Growing().build(X).save(path)
    assert path.read_bytes() == b"earlier"


def test_a_refused_call_leaves_the_model_unbuilt():
    holed = np.c_[X, np.full(len(X), np.nan)]
    model = nn.Sequential(nn.Standardize(), nn.Dense(2))
    trainer = nn.Trainer(model)
    for call in (trainer.fit, trainer.step, trainer.evaluate, lambda x, _: model.predict(x)):
        with pytest.raises(ValueError, match="NaN"):
            call(holed, Y)
    assert fit(trainer).reason == "epochs"
    assert model[1].weight.shape == (X.shape[1], 2)


def test_a_new_optimizer_starts_at_the_start_of_its_schedule(path):
    trainer = nn.Trainer(nn.Dense(1, use_bias=False), lambda output, y: output, nn.SGD(0.0))
    trainer.fit(one := np.ones((1, 1)), one, epochs=5)
    trainer.optimizer = nn.SGD(nn.ExponentialDecay(1.0, 0.5, epochs=1))
    trainer.save(path)
    trainer = nn.Trainer.load(path, custom=trainer.loss)
    assert_close(np.diff(trainer.fit(one, one, epochs=3).loss), [-1, -0.5])


def test_an_array_that_a_loss_computes_with_is_live():
    weights = np.ones(2)
    trainer = nn.Trainer(perceptron(), lambda o, y: Ops.sqr(o - y) * (weights / weights.sum()))
    trainer.evaluate(X, Y)
    weights[1] = 0
    errors = host(trainer.model.predict(X)) - Y
    assert_close(trainer.evaluate(X, Y), np.mean(errors[:, 0] ** 2) / 2)
