"""Layers that users write, and the programs that go stale when something they read changes."""

import numpy as np
import pytest
import torch

import tensorkit as tk
from tensorkit import Ops, nn
from tests.nn.reference import Twin, X, Y, assert_close, double, host, perceptron

OFFSET = 0.0


class Gated(nn.Layer):
    def __init__(self, units, gain=1.0):
        self.units, self.gain, self.gate = units, gain, nn.Dense(units, "sigmoid")

    def setup(self, shape):
        self.weight = self.parameter((shape[-1], self.units))

    def forward(self, x):
        return self.gain * (x @ self.weight) * self.gate(x) + OFFSET


def gated(twin, gain=1.0, offset=0.0):
    x, own = double(X), twin.tensors
    gate = torch.sigmoid(x @ own["gate.weight"] + own["gate.bias"])
    return gain * (x @ own["weight"]) * gate + offset


def assert_computes(trainer, **settings):
    twin = Twin(trainer.model)
    assert_close(trainer.model.predict(X), expected := gated(twin, **settings))
    loss = (expected - double(Y)).square().mean()
    assert_close(trainer.evaluate(X, Y), loss)
    assert_close(trainer.step(X, Y), twin.descend(loss, 0.1))
    twin.assert_followed()


@pytest.fixture
def trainer():
    return nn.Trainer(Gated(2).build(X, seed=0), "mse", nn.SGD(0.1))


def test_a_layer_of_ten_lines_predicts_and_learns_as_in_pytorch(trainer, device):
    trainer.model.to(device)
    assert_computes(trainer)


def test_assigning_to_an_attribute_changes_warm_programs(trainer):
    assert_computes(trainer)
    trainer.model.gain = 2.0
    assert_computes(trainer, gain=2.0)


def test_rebinding_a_global_changes_warm_programs(trainer, monkeypatch):
    assert_computes(trainer)
    monkeypatch.setitem(globals(), "OFFSET", 3.0)
    assert_computes(trainer, offset=3.0)


class Scaled(nn.Layer):
    factor = 1.0

    def __init__(self):
        self.options, self.mask, self._private = {"factor": 1.0}, np.ones(3, np.float32), 1.0

    def forward(self, x):
        return x * self.options["factor"] * self.mask * self.factor * self._private


CHANGES = {
    "an entry of a dict": lambda layer, patch: layer.options.update(factor=2.0),
    "the contents of an array": lambda layer, patch: layer.mask.fill(2),
    "an attribute that hides the class's": lambda layer, patch: setattr(layer, "factor", 2.0),
    "an attribute of the class": lambda layer, patch: patch.setattr(Scaled, "factor", 2.0),
    "a private attribute": lambda layer, patch: setattr(layer, "_private", 2.0),
    "the method": lambda layer, patch: patch.setattr(Scaled, "forward", lambda self, x: 2 * x),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_warm_prediction_follows_whatever_else_forward_reads(what, monkeypatch):
    layer = Scaled()
    assert_close(layer.predict(X), X, 0)
    CHANGES[what](layer, monkeypatch)
    assert_close(layer.predict(X), 2 * X, 0)


def test_an_activation_follows_its_closure():
    factor = 1.0
    model = nn.Sequential(lambda x: factor * x)
    assert_close(model.predict(X), X, 0)
    factor = 2.0
    assert_close(model.predict(X), 2 * X, 0)


def test_a_compiled_function_follows_the_settings_of_a_model_that_it_calls():
    model = perceptron()
    call = tk.compile(lambda x: model(x))
    call(X)
    model[0].activation = "relu"
    assert_close(call(X), Twin(model)(X))
    assert_close(model.predict(X), Twin(model)(X))


def test_a_warm_user_layer_is_not_traced_again(trainer, monkeypatch):
    assert_computes(trainer)
    monkeypatch.setattr(nn.Layer, "__call__", lambda *_: pytest.fail("it was traced again"))
    assert_close(trainer.model.predict(X), gated(Twin(trainer.model)))
    assert trainer.step(X, Y) > trainer.step(X, Y)


def test_a_statistic_changes_only_while_training():
    class Counting(nn.Layer):
        def setup(self, shape):
            self.rows = self.statistic((), 0, "int64")

        def forward(self, x):
            if self.training:
                self.rows += x.shape[0]
            return x

    model = nn.Sequential(Counting(), nn.Dense(2))
    nn.Trainer(model).fit(X, Y, epochs=3, batch_size=5, validation=(X, Y))
    model.predict(X)
    assert model[0].rows.item() == 36


def test_a_parameter_starts_from_a_number_an_array_a_function_or_a_name():
    class Several(nn.Layer):
        def setup(self, shape):
            self.a, self.b = self.parameter(2, 0.5), self.parameter(2, np.array([1, 2]))
            self.c = self.parameter(2, lambda random, shape: random.integers(7, 8, shape))
            self.d = self.parameter(2, "ones")

        def forward(self, x):
            return x

    found = [host(view).tolist() for view in Several().build(X).parameters().values()]
    assert found == [[0.5, 0.5], [1, 2], [7, 7], [1, 1]]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: Ops.sum_reduce(x, 0), "a row for each sample"),
        (lambda self, x: (x, x), "one tensor"),
        (lambda self, x: nn.Dense(2)(x), "make layers in __init__ or setup"),
        (lambda self, x: x * self.uniform(x.shape), "only while it is training"),
        (lambda self, x: setattr(self, "weight", x[0]), "cannot assign to weight"),
    ],
)
def test_a_mistake_in_forward_is_explained(forward, message):
    def setup(self, shape):
        self.weight = self.parameter(shape[-1])

    with pytest.raises(ValueError, match=message):
        type("Mistaken", (nn.Layer,), {"setup": setup, "forward": forward})().predict(X)
