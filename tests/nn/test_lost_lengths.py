"""Ways in which lengths or the names of columns could be lost without a word."""

import numpy as np
import pytest

import tensorkit as tk
from tensorkit import nn

RANDOM = np.random.default_rng(0)
LENGTHS = np.array([4, 7, 5, 6])
SERIES = [RANDOM.normal(size=(n, 2)) for n in LENGTHS]
LABELS = [0, 1, 1, 0]


def padded(steps):
    return np.stack([np.pad(each, [(0, steps - len(each)), (0, 0)]) for each in SERIES])


class Made(nn.Layer):
    def __init__(self, make, *, declares=False):
        super().__init__()
        self.make, self.declares = make, declares

    def forward(self, x):
        lengths = self.lengths(x)
        y = self.make(x, lengths)
        return self.with_lengths(y, lengths) if self.declares else y


def attended(x, lengths):
    return tk.attention(*[x[:, :, None]] * 3, lengths=lengths)[:, :, 0]


def summed(x, lengths):
    return tk.scan(lambda h, x: (h + x, h + x), 0 * x[:, 0], x, lengths=lengths)[1]


def timed(x, lengths):
    return tk.transform_path(x, time_aug=True, lengths=lengths)


def assert_each_as_alone(model):
    alone = [model.predict(each[None])[0] for each in SERIES]
    np.testing.assert_allclose(model.predict(SERIES), alone, atol=1e-5)


@pytest.mark.parametrize("make", [attended, summed, timed])
def test_what_an_operator_makes_of_series_needs_its_lengths_again(make):
    assert_each_as_alone(nn.Sequential(Made(make, declares=True), nn.MeanPool()))
    with pytest.raises(ValueError, match=r"Made: has lost the lengths .* self\.with_lengths"):
        nn.Sequential(Made(make), nn.MeanPool()).predict(SERIES)


def test_an_inner_layer_gets_lengths_or_is_refused():
    def model(**options):
        pool = nn.MeanPool()
        made = Made(lambda x, n: pool(timed(x, n), **dict.fromkeys(options, n)))
        made.pool = pool
        return made

    assert_each_as_alone(model(lengths=True))
    with pytest.raises(ValueError, match="Made: has lost the lengths"):
        model().predict(SERIES)


def test_the_first_step_is_never_padding():
    assert_each_as_alone(nn.Sequential(lambda x: x - x[:, :1], nn.MeanPool()))
    assert_each_as_alone(nn.Sequential(nn.MultiHeadAttention(1), lambda x: x[:, 0]))
    with pytest.raises(ValueError, match="would count padding"):
        nn.Sequential(lambda x: x[:, 4]).predict(SERIES)


def test_an_initial_state_cannot_count_padding():
    class Centred(nn.Recurrent):
        def initial_state(self, x):
            return tk.mean(x, 1)

        def cell(self, state, x):
            return state + x

    with pytest.raises(ValueError, match=r"Centred: .* would count padding"):
        Centred(2).predict(SERIES)


@pytest.mark.parametrize("change", [lambda n: n - 4, lambda n: n + 1, lambda n: n / 2])
def test_declared_lengths_are_checked(change):
    class Wrong(nn.Layer):
        def forward(self, x):
            lengths = self.lengths(x)
            return x if lengths is None else self.with_lengths(x, change(lengths))

    with pytest.raises(ValueError, match=r"Wrong\.with_lengths: .* from 1 to the 7 steps"):
        Wrong().predict(SERIES)


def test_a_layer_of_tokens_with_parameters_takes_any_number_of_them():
    class Placed(nn.Layer):
        keeps_dtype = True

        def setup(self, shape):
            self.words, self.places = nn.Embedding(5, 3), self.parameter((9, 3))

        def forward(self, x):
            return self.words(x) + self.places[: x.shape[1]]

    model = Placed().build([[1, 2]])
    first, second = model.predict([[1, 2, 3], [1, 2]])
    assert np.array_equal(first[:2], second)


def test_the_first_fit_matches_the_columns_of_validation_frames_by_name():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(padded(7)[:, 0], columns=["a", "b"])
    losses = [
        nn.Trainer(nn.Dense(2), "cross_entropy", seed=0)
        .fit(frame, LABELS, epochs=1, validation=(held, LABELS))
        .validation_loss
        for held in (frame, frame[["b", "a"]])
    ]
    assert losses[0] == losses[1]


def test_frames_in_a_column_keep_their_names():
    pd = pytest.importorskip("pandas")
    frames = [pd.DataFrame(each, columns=["a", "b"]) for each in SERIES]
    column = pd.Series(frames, dtype=object)
    model = nn.GRU(3).build(column)
    assert np.array_equal(model.predict([x[["b", "a"]] for x in frames]), model.predict(column))
    with pytest.raises(ValueError, match="the same columns in one order"):
        tk.signature([frames[0], frames[1][["b", "a"]]], 2)


def test_padded_validation_data_needs_lengths_beside_a_list_too():
    trainer = nn.Trainer(nn.GRU(2), "cross_entropy")
    with pytest.raises(ValueError, match="needs validation_lengths"):
        trainer.fit(SERIES, LABELS, validation=(padded(7), LABELS))


def test_listed_targets_go_with_inputs_that_are_padded_further():
    trainer, targets = nn.Trainer(nn.Dense(2), seed=0), [-each for each in SERIES]
    expected = trainer.evaluate(SERIES, targets)
    assert trainer.evaluate(padded(12), targets, lengths=LENGTHS) == pytest.approx(expected)


def test_lists_of_another_form_are_explained():
    with pytest.raises(ValueError, match=r"use x\[:, None\] for one channel"):
        tk.signature([each[:, 0] for each in SERIES], 2)
    with pytest.raises(ValueError, match="the same channels last"):
        nn.MeanPool().predict([each.T for each in SERIES])
    model = nn.GRU(2).build(SERIES)
    with pytest.raises(ValueError, match="apply: takes one array"):
        tk.compile(lambda p: model.apply(p, SERIES))(model.parameters())


def test_a_step_beyond_any_series_gives_the_first_window():
    found = tk.signature(SERIES, 2, window=3, step=10**20)
    np.testing.assert_allclose(found, [tk.signature(each[None, :3], 2) for each in SERIES])
