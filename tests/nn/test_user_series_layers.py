"""Cells and layers for series that users write, and the refusal of those that count padding."""

import numpy as np
import pytest
import torch

import tensorkit as tk
from tensorkit import Ops, nn
from tests.nn.reference import assert_close, built, normal
from tests.nn.series import (
    LENGTHS,
    PADDED,
    SERIES,
    TARGETS,
    alone,
    around,
    assert_alike,
    assert_each_close,
    assert_learns_as_pytorch,
    pad,
)


class Leaky(nn.Recurrent):
    def __init__(self, units, **options):
        super().__init__(units, **options)
        self.read, self.keep, self.norm = nn.Dense(units), nn.Dense(units), nn.LayerNorm()

    def initial_state(self, x):
        zeros = super().initial_state(x)
        return zeros, zeros + 1

    def cell(self, state, x):
        hidden = Ops.tanh(self.norm(self.read(x) + self.keep(state[1])))
        return hidden, 0.5 * state[1] + hidden

    def in_pytorch(self, twin, x):
        trace, steps = torch.ones(1, self.units, dtype=x.dtype), {}
        for t in sorted(range(x.shape[1]), reverse=self.reverse):
            sums = twin.of(self.read, x[:, t]) + twin.of(self.keep, trace)
            steps[t] = hidden = torch.tanh(twin.of(self.norm, sums))
            trace = 0.5 * trace + hidden
        return torch.stack([steps[t] for t in sorted(steps)], 1) if self.sequences else hidden


class Smoothed(nn.Layer):
    def setup(self, shape):
        self.rate = self.parameter(shape[-1], 0.5)

    def forward(self, x):
        def cell(level, step):
            return (level + self.rate * (step - level),) * 2

        lengths = self.lengths(x)
        return self.with_lengths(tk.scan(cell, x[:, 0], x, lengths=lengths)[1], lengths)

    def in_pytorch(self, twin, x):
        levels = [x[:, 0]]
        for step in x.unbind(1):
            levels.append(levels[-1] + twin.own(self)("rate") * (step - levels[-1]))
        return torch.stack(levels[1:], 1)


class Total(nn.Layer):
    def forward(self, x):
        if (lengths := self.lengths(x)) is not None:
            x = Ops.if_then_else(lengths[:, None, None] > np.arange(x.shape[1])[:, None], x, 0)
        return Ops.sum_reduce(x, 1)

    def in_pytorch(self, twin, x):
        return x.sum(1)


class Differences(nn.Layer):
    def forward(self, x):
        lengths = self.lengths(x)
        return self.with_lengths(x[:, 1:] - x[:, :-1], None if lengths is None else lengths - 1)

    def in_pytorch(self, twin, x):
        return x.diff(dim=1)


class Branches(nn.Layer):
    """They have different lengths, and one is spread over the steps of another."""

    def __init__(self):
        self.coarse = nn.Sequential(nn.Conv1d(4, 2, stride=2), nn.MeanPool())
        self.ahead, self.back = nn.GRU(4, sequences=True), nn.LSTM(4, sequences=True, reverse=True)

    def forward(self, x):
        return self.coarse(x)[:, None] * self.ahead(x) + self.back(x)

    def in_pytorch(self, twin, x):
        return twin.of(self.coarse, x)[:, None] * twin.of(self.ahead, x) + twin.of(self.back, x)


OWN = {
    "cell": lambda: [Leaky(4)],
    "cell back": lambda: [Leaky(4, sequences=True, reverse=True)],
    "scan": lambda: [Smoothed(), nn.MeanPool()],
    "lengths": lambda: [Total()],
    "new lengths": lambda: [Differences(), nn.LastStep()],
    "branches": lambda: [Branches(), nn.MaxPool()],
}


@pytest.mark.parametrize("make", OWN.values(), ids=OWN)
def test_a_users_layer_predicts_and_learns_as_in_pytorch(make):
    assert_learns_as_pytorch(around(*make()))


def test_a_users_cell_learns_on_each_device(device):
    assert_learns_as_pytorch(built(Leaky(4), SERIES, device))


def test_a_users_cell_comes_back_from_a_file(path):
    (model := around(Leaky(4, reverse=True))).save(path)
    assert_close(nn.load(path, custom=Leaky).predict(SERIES), model.predict(SERIES), 0)


class Unaware(nn.Layer):
    """It leaves one branch to a layer that knows of lengths, which does not excuse the other."""

    def __init__(self):
        self.pool = nn.MaxPool()

    def forward(self, x):
        return self.pool(x) + tk.mean(x, 1)


COMBINING = {
    "Flatten": nn.Flatten,
    "mean": lambda: lambda x: tk.mean(x, 1),
    "last": lambda: lambda x: x[:, -1],
    "centred": lambda: lambda x: (x - tk.mean(x, 1, keepdims=True))[:, 0],
    "reversed": lambda: nn.Sequential(lambda x: x[:, ::-1], nn.LSTM(2)),
    "softmax": lambda: nn.Sequential(lambda x: tk.softmax(x, axis=1), nn.MeanPool()),
    "product": lambda: lambda x: (x @ np.ones((3, 1), "float32"))[..., 0] @ normal(9, 2),
    "signature": lambda: lambda x: tk.signature(x, 2, time_aug=True),
    "scan": lambda: lambda x: tk.scan(lambda total, step: (total + step, None), x[:, 0], x)[0],
    "branch": Unaware,
    "activation of Dense": lambda: nn.Dense(3, lambda x: tk.mean(x, 1)),
    "activation of Conv1d": lambda: nn.Conv1d(3, 1, lambda x: tk.mean(x, 1)),
}


@pytest.mark.parametrize("make", COMBINING.values(), ids=COMBINING)
def test_what_combines_steps_without_asking_is_refused_only_if_there_is_padding(make):
    trainer, plain = (nn.Trainer(around(make()), "mse", nn.SGD(0.1)) for _ in range(2))
    model, x, full = trainer.model, pad(SERIES, 0), np.full(6, 9)
    for call in trainer.fit, trainer.step, trainer.evaluate, lambda x, _: model.predict(x):
        with pytest.raises(ValueError, match=r"would count padding: one has 7 of 9 steps"):
            call(SERIES, TARGETS)
    assert_close(model.predict(x, lengths=full), plain.model.predict(x))
    assert_close(trainer.step(x, TARGETS, lengths=full), plain.step(x, TARGETS))
    assert_alike(model, plain.model)


def test_apply_refuses_to_count_padding_too():
    model = around(nn.Flatten())
    with pytest.raises(ValueError, match="Flatten: may combine the steps"):
        tk.compile(lambda x, n: model.apply({}, x, lengths=n))(PADDED, LENGTHS)


@pytest.mark.parametrize(
    "function",
    [
        tk.softmax,
        lambda x: x[..., 1:] * x[..., :1],
        lambda x: x - tk.mean(x, -1, keepdims=True),
        lambda x: (x[..., None] * x[..., None, :]).reshape(*x.shape[:2], 9),
    ],
    ids=["softmax", "slices", "centred", "outer"],
)
def test_work_on_each_step_keeps_the_lengths(function):
    model = around(function, nn.MeanPool())
    assert_each_close(model.predict(SERIES), alone(model, SERIES))


def test_a_branch_that_is_shorter_for_some_series_is_not_taken_for_its_sibling():
    class Sum(nn.Layer):
        def __init__(self):
            self.up, self.down = nn.Conv1d(3, 1, stride=2), nn.MeanPool(2)

        def forward(self, x):
            return self.down(x) + self.up(x)

    # 7 steps give 4 and 3, so the first series cannot go through alone; 8 give 4 and 4.
    x = normal(2, 8, 3)
    model = built(nn.Sequential(Sum(), nn.MeanPool()), x)
    with pytest.raises(ValueError, match=r"\(1, 3, 3\)"):
        model.predict(x[:1, :7])
    with pytest.raises(ValueError, match=r"lengths|steps"):
        model.predict(x, lengths=[7, 8])


class Within(nn.Recurrent):
    def __init__(self, layer):
        super().__init__(3, sequences=True)
        self.layer = layer

    def cell(self, state, x):
        return self.layer(state + x)


def test_batch_norm_in_a_cell_is_refused_in_words_that_say_so():
    with pytest.raises(ValueError, match="the cell is used outside it, as a running statistic of"):
        nn.Trainer(Within(nn.BatchNorm())).step(SERIES, SERIES)


def test_a_cell_that_changes_the_shape_of_its_state_is_refused():
    with pytest.raises(ValueError, match="must keep the shape"):
        Within(nn.Dense(3, lambda x: x[:, :2])).predict(SERIES)


def test_a_recurrent_layer_needs_a_cell():
    with pytest.raises(NotImplementedError, match="must define cell"):
        nn.Recurrent(3).predict(SERIES)


def test_a_layer_may_give_lengths_to_an_input_that_had_none():
    class UntilZero(nn.Layer):
        def forward(self, x):
            return self.with_lengths(x + 1, Ops.sum_reduce(tk.cast(x[..., 0] != 0, "int32"), 1))

    model, x = UntilZero(), np.float32([[[1], [2], [0]], [[3], [0], [0]]])
    for _ in range(3):
        assert model.predict(x)[..., 0].tolist() == [[2, 3, 0], [4, 0, 0]]
