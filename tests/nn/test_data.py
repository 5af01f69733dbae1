"""Data as users hold it, in `fit`, `step` and `predict`."""

import numpy as np
import pytest
import torch

import tensorkit as tk
from tensorkit import nn
from tests.nn.reference import (
    Twin,
    X,
    Y,
    assert_close,
    assert_holds,
    host,
    normal,
    perceptron,
    tensors,
)


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


# Small whole numbers, which every dtype holds exactly.
WHOLE = np.round(3 * abs(X)), np.round(3 * abs(Y))
FORMS = {
    "float64": lambda x: x.astype(np.float64),
    "int64": lambda x: x.astype(np.int64),
    "uint16": lambda x: x.astype(np.uint16),
    "objects": lambda x: x.astype(object),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "misaligned and read-only": misaligned,
    "transposed": np.asfortranarray,
    "reversed with gaps": lambda x: np.repeat(x[::-1], 2, 1)[::-1, ::2],
    "lists": lambda x: x.tolist(),
    "torch": torch.tensor,
    "views": tk.view,
}


def outcome(x, y, device="cpu"):
    """Plain arrays go first, so that a program for them is at hand and could be mistaken."""
    trainer, found = nn.Trainer(nn.Dense(2).to(device), "mse", nn.SGD(0.01), seed=0), []
    for data in (WHOLE, (x, y)):
        found += trainer.fit(*data, epochs=2, batch_size=4).loss
        found += [trainer.step(*data), *host(trainer.model.predict(data[0])).ravel()]
    return found


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_trains_and_predicts_alike(form):
    assert_close(outcome(*map(FORMS[form], WHOLE)), outcome(*WHOLE))


@pytest.mark.parametrize("form", ["byte-swapped", "reversed with gaps"])
def test_host_data_of_any_layout_reaches_a_model_on_the_gpu(form, cuda):
    assert_close(outcome(*map(FORMS[form], WHOLE), cuda), outcome(*WHOLE))


def test_data_may_be_on_the_gpu_wherever_the_model_is(device, cuda):
    x, y = (tk.view(each).to(cuda) for each in WHOLE)
    assert_close(outcome(x, y, device), outcome(*WHOLE))


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor, tk.view])
def test_a_prediction_is_of_the_kind_and_on_the_device_of_its_input(wrap, device):
    found = perceptron(device).predict(wrap(X))
    assert type(found) is type(wrap(X))
    assert (tk.view(found).device, tk.view(found).dtype) == ("cpu", np.float32)


def test_a_prediction_for_data_on_the_gpu_stays_there(cuda):
    found = perceptron(cuda).predict(tk.view(X).to(cuda))
    assert found.device == cuda
    assert_close(host(found), Twin(perceptron())(X))


def test_no_rows_give_no_predictions(device):
    assert perceptron(device).predict(X[:0]).shape == (0, 2)


def test_predictions_never_change_afterwards(device):
    model = perceptron(device)
    results = [model.predict(x) for x in (X, X, tk.view(X).to(device))]
    expected = results[0].copy()
    nn.Trainer(model).fit(X, Y, epochs=1, batch_size=4)
    model.predict(-X), model.predict(tk.view(-X).to(device))
    assert [host(each).tolist() for each in results] == [expected.tolist()] * 3


@pytest.mark.parametrize("make", [nn.Sequential, nn.Dropout, nn.Flatten])
def test_a_model_that_changes_nothing_still_gives_a_copy(make):
    found = make().predict(X)
    assert found.tolist() == X.tolist()
    assert not np.shares_memory(found, X)


def test_fit_leaves_its_data_alone_and_sees_later_changes_to_it(device):
    trainer = nn.Trainer(perceptron(device), "mse", nn.SGD(0.0))
    x, y, weights = X.copy(), Y.copy(), np.full(12, 3.0)
    trainer.fit(x, y, epochs=1, batch_size=4, sample_weight=weights)
    assert (x.tolist(), y.tolist(), set(weights)) == (X.tolist(), Y.tolist(), {3})
    y[...] = trainer.model.predict(x) + 2
    assert_close(trainer.fit(x, y, epochs=1, batch_size=4, sample_weight=weights).loss, [4])


@pytest.fixture
def small_pieces(monkeypatch):
    """Pieces of five rows, for a model five units wide."""
    monkeypatch.setattr("tensorkit.nn.rehearsal._PIECE", {"cpu": 25, "cuda": 25})
    monkeypatch.setattr("tensorkit.nn.rehearsal._FEWEST_ROWS", 1)


def test_pieces_add_up_to_the_whole_and_an_error_counts_rows_from_the_start(small_pieces, device):
    expected = Twin(model := perceptron(device))(X).detach().numpy()
    assert_close(model.predict(X), expected)
    assert_close(host(model.predict(tk.view(X).to(device))), expected)
    assert_close(nn.Trainer(model).evaluate(X, Y), np.mean((expected - Y) ** 2))
    with pytest.raises(ValueError, match="NaN at row 11, column 2"):
        model.predict(spoiled(X, (11, 2)))


def test_a_long_input_is_predicted_in_pieces():
    x = normal(20_001, 3)
    model = nn.Sequential(nn.Dense(500, "tanh"), nn.Dense(1)).build(x, seed=0)
    assert_close(model.predict(x)[::100], Twin(model)(x[::100]))
    rows_seen = nn.Sequential(model, lambda y: 0 * y + y.shape[0]).predict(x)
    assert 1 <= rows_seen.min() < rows_seen.max() < 2000


def spoiled(x, index, value=np.nan):
    x = x.copy()
    x[index] = value
    return x


@pytest.mark.parametrize("method", ["fit", "step", "evaluate"])
def test_nan_or_infinity_is_refused_with_its_row_and_column(method, device):
    trainer = nn.Trainer(perceptron(device))
    before, call = tensors(trainer.model), getattr(trainer, method)
    with pytest.raises(ValueError, match=f"{method}: x has NaN at row 3, column 1"):
        call(spoiled(X[:4], (3, 1)), Y[:4])
    with pytest.raises(ValueError, match=f"{method}: y has -inf at row 2, column 0"):
        call(X[:4], spoiled(Y[:4], (2, 0), -np.inf))
    assert_holds(trainer.model, before)
    assert trainer.steps == 0


def test_nan_in_validation_data_or_in_a_sequence_is_placed_too():
    with pytest.raises(ValueError, match="validation data: x has NaN at row 7, column 0"):
        nn.Trainer(perceptron()).fit(X, Y, validation=(spoiled(X, (7, 0)), Y))
    with pytest.raises(ValueError, match="predict: x has NaN at row 1, position 2, column 0"):
        perceptron().predict(spoiled(normal(2, 4, 3), (1, 2, 0)))


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (X, Y[1:], ValueError, r"\(12, 3\) and y has \(11, 2\)"),
        (X[:0], Y[:0], ValueError, "at least one"),
        (3.0, Y, ValueError, "an axis of samples"),
        (spoiled(X.astype(float), (4, 1), 1e39), Y, ValueError, "row 4, column 1.* beyond float32"),
        (spoiled(X.astype(object), (4, 1), None), Y, TypeError, "None at row 4, column 1"),
        (X, np.array(["cat"] * 12), TypeError, "'cat'.* at row 0"),
        (X + 1j, Y, TypeError, "real numbers, not complex64"),
    ],
)
def test_data_that_cannot_be_used_is_explained(x, y, error, message):
    with pytest.raises(error, match=message):
        nn.Trainer(perceptron()).fit(x, y)


class Frame:
    """As much of a data frame as tensorkit uses."""

    def __init__(self, **columns):
        self.columns = columns

    def __getitem__(self, names):
        return Frame(**{name: self.columns[name] for name in names})

    def __array__(self, dtype=None, copy=None):
        return np.column_stack(list(self.columns.values()))


def test_the_columns_of_a_frame_go_by_name_also_after_loading(path):
    frame = Frame(a=X[:, 0], b=X[:, 1], c=X[:, 2])
    trainer, turned = nn.Trainer(nn.Dense(2)), frame[["c", "a", "b"]]
    trainer.fit(frame, Y, epochs=1)
    assert trainer.evaluate(turned, Y) == trainer.evaluate(X[:, :3], Y)
    trainer.save(path)
    model = nn.load(path)
    assert np.array_equal(model.predict(turned), model.predict(X[:, :3]))
    with pytest.raises(ValueError, match=r"lacks the columns \['c'\] and has the new ones \['d'\]"):
        model.predict(Frame(a=X[:, 0], b=X[:, 1], d=X[:, 2]))


def test_a_repeated_prediction_keeps_the_kind_and_the_gradient_of_its_input():
    torch = pytest.importorskip("torch")
    model, x = nn.Dense(2), np.float32([[1, 2, 3]])
    expected = model.predict(x)
    for given in tk.view(x), torch.from_numpy(x):
        assert type(found := model.predict(given)) is type(given)
        assert (found.numpy() == expected).all()
    assert model.predict(torch.from_numpy(x).requires_grad_()).requires_grad
    with pytest.raises(ValueError, match="x has NaN at row 0, column 0"):
        model.predict(tk.view(x * np.nan))
