"""Each loss and its gradient against PyTorch, with weights and with targets of every form."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tensorkit as tk
from tensorkit import Ops, nn
from tests.nn.reference import (
    Twin,
    X,
    Y,
    assert_close,
    assert_holds,
    built,
    double,
    normal,
    tensors,
)

LABELS, WEIGHTS = np.arange(12) ** 2 % 3 % 2, np.arange(12.0) % 5
SHARES = torch.softmax(double(Y), -1).float().numpy()


def cross_entropy(output, y, reduction):
    classes_second = output.movedim(-1, 1)
    y = y.movedim(-1, 1) if y.shape == output.shape else y.long()
    return functional.cross_entropy(classes_second, y, reduction=reduction)


# What a trainer is given, PyTorch's function, and targets for two outputs.
LOSSES = {
    "mse": ("mse", functional.mse_loss, Y),
    "mae": ("mae", functional.l1_loss, Y),
    "huber": ("huber", functional.huber_loss, Y),
    "huber 0.3": (nn.Huber(0.3), lambda *x, **k: functional.huber_loss(*x, **k, delta=0.3), Y),
    "binary": ("binary_cross_entropy", functional.binary_cross_entropy_with_logits, SHARES),
    "labels": ("cross_entropy", cross_entropy, LABELS),
    "probabilities": ("cross_entropy", cross_entropy, SHARES),
    "a user's": (lambda o, y: Ops.sqr(o - y) ** 2, lambda o, y, reduction: (o - y) ** 4, Y),
}


def descent(loss, units=2, x=X, device="cpu"):
    trainer = nn.Trainer(built(nn.Dense(units), x, device), loss, nn.SGD(0.1))
    return trainer, Twin(trainer.model)


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_has_pytorchs_value_and_gradient(name, device):
    loss, reference, y = LOSSES[name]
    trainer, twin = descent(loss, device=device)
    expected = reference(twin(X), double(y), reduction="none").mean()
    assert_close(trainer.step(X, y), twin.descend(expected, 0.1))
    twin.assert_followed()


@pytest.mark.parametrize("name", ["mse", "labels", "a user's"])
@pytest.mark.parametrize("scale", [1, 1e300])
def test_sample_weights_give_a_weighted_mean_whatever_their_scale(name, scale):
    loss, reference, y = LOSSES[name]
    trainer, twin = descent(loss)
    values = reference(twin(X), double(y), reduction="none").reshape(12, -1).mean(1)
    expected = values @ double(WEIGHTS / WEIGHTS.sum())
    assert_close(trainer.evaluate(X, y, scale * WEIGHTS), expected)
    assert_close(trainer.step(X, y, scale * WEIGHTS[:, None]), twin.descend(expected, 0.1))
    twin.assert_followed()


def test_fit_weighs_each_row_against_the_whole_data_and_not_its_batch(device):
    trainer, twin = descent("mse", device=device)
    losses = []
    for rows in np.split(np.arange(12), 3):
        values = (twin(X[rows]) - double(Y[rows])).square().mean(1)
        losses.append(twin.descend((values * double(WEIGHTS[rows] / WEIGHTS.mean())).mean(), 0.1))
    history = trainer.fit(X, Y, epochs=1, batch_size=4, shuffle=False, sample_weight=WEIGHTS)
    assert_close(history.loss, [np.mean(losses)])
    twin.assert_followed()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (WEIGHTS - 1, "-1.0 at row 0"),
        (np.where(WEIGHTS == 2, np.nan, 1), "nan at row 2"),
        (0 * WEIGHTS, "every sample_weight .* is zero"),
        (WEIGHTS[1:], r"shape \(11,\).* 12 rows"),
    ],
)
def test_wrong_sample_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=message):
        descent("mse")[0].fit(X, Y, sample_weight=weights)


def test_cross_entropy_takes_a_label_for_each_step_of_a_sequence():
    x, y = normal(4, 5, 3), np.arange(20).reshape(4, 5) % 5
    trainer, twin = descent("cross_entropy", 5, x)
    assert_close(trainer.step(x, y), twin.descend(cross_entropy(twin(x), double(y), "mean"), 0.1))
    twin.assert_followed()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float16", "float32"])
def test_labels_may_be_of_any_dtype_even_one_that_cannot_hold_the_number_of_classes(dtype):
    trainer, twin = descent("cross_entropy", 256)
    expected = cross_entropy(twin(X), double(LABELS), "mean")
    assert_close(trainer.evaluate(X, LABELS.astype(dtype)), expected)


@pytest.mark.parametrize("name", ["binary", "labels", "probabilities"])
def test_huge_logits_give_finite_losses_and_gradients(name):
    loss, reference, y = LOSSES[name]
    trainer, twin = descent(loss)
    expected = reference(twin(1e4 * X), double(y), reduction="mean")
    assert_close(trainer.step(1e4 * X, y), twin.descend(expected, 0.1))
    twin.assert_followed(1e-4)


@pytest.mark.parametrize("name", ["mse", "binary", "a user's"])
def test_a_column_and_a_vector_line_up_and_are_never_broadcast(name):
    loss, reference, _ = LOSSES[name]
    trainer, twin = descent(loss, 1)
    expected = reference(twin(X)[:, 0], double(LABELS), reduction="none").mean()
    flat = nn.Trainer(nn.Sequential(trainer.model, lambda x: x[:, 0]), loss)
    assert_close(trainer.evaluate(X, LABELS == 1), expected)
    assert_close(flat.evaluate(X, LABELS[:, None]), expected)


def test_labels_may_come_as_a_column():
    trainer, twin = descent("cross_entropy")
    expected = cross_entropy(twin(X), double(LABELS), "mean")
    assert_close(trainer.evaluate(X, LABELS[:, None]), expected)


@pytest.mark.parametrize("label", [2, -1, 2**32, 0.5])
@pytest.mark.parametrize("method", ["step", "fit", "evaluate"])
def test_a_label_out_of_range_is_named_and_changes_nothing(label, method):
    trainer = descent("cross_entropy")[0]
    before, y = tensors(trainer.model), np.where(np.arange(12) == 7, label, LABELS)
    with pytest.raises(
        tk.BoundsError, match=f"{method}: y has the label {label} at row 7.* 0 to 1"
    ):
        getattr(trainer, method)(X, y)
    assert_holds(trainer.model, before)


def test_a_warm_step_still_checks_its_labels(device):
    trainer = descent("cross_entropy", device=device)[0]
    trainer.step(X, LABELS)
    before = tensors(trainer.model)
    with pytest.raises(tk.BoundsError, match="the label 5 at row 1"):
        trainer.step(X, 5 * LABELS)
    assert_holds(trainer.model, before)
    assert trainer.steps == 1


def test_a_users_loss_may_give_the_mean_but_then_takes_no_weights():
    trainer, twin = descent(lambda output, y: tk.mean(Ops.sqr(output - y)))
    assert_close(trainer.step(X, Y), twin.descend(twin.mse(X, Y), 0.1))
    twin.assert_followed()
    with pytest.raises(ValueError, match="cannot weight the samples"):
        trainer.step(X, Y, WEIGHTS)


def test_a_users_loss_gets_labels_as_integers():
    trainer, twin = descent(lambda output, y: tk.take(output, y, axis=1))
    assert_close(trainer.evaluate(X, LABELS), twin(X)[:, LABELS].mean())


def test_changing_the_loss_or_its_setting_takes_effect():
    trainer, twin = descent("mse")
    trainer.evaluate(X, Y)
    trainer.loss = nn.Huber()
    assert_close(trainer.evaluate(X, Y), functional.huber_loss(twin(X), double(Y)))
    trainer.loss.delta = 0.3
    assert_close(trainer.evaluate(X, Y), functional.huber_loss(twin(X), double(Y), delta=0.3))


@pytest.mark.parametrize(
    ("loss", "units", "y", "message"),
    [
        ("mse", 2, Y[:, 0], r"gives shape \(12, 2\) and y has \(12,\)"),
        ("mse", 1, Y, r"gives shape \(12, 1\) and y has \(12, 2\)"),
        ("cross_entropy", 1, LABELS, "use binary_cross_entropy"),
        ("binary_cross_entropy", 1, 2 * LABELS - 1, "-1 at row 0.* from 0 to 1"),
        (lambda output, y: output > y, 2, Y, "must give floats"),
        (lambda output, y: tk.mean(output, 0), 2, Y, "batch axis first"),
        ("l2", 2, Y, "no loss 'l2'.*mse"),
    ],
)
def test_a_loss_that_does_not_suit_the_data_is_explained(loss, units, y, message):
    with pytest.raises(ValueError, match=message):
        descent(loss, units)[0].fit(X, y)


@pytest.mark.parametrize("shape", [(12,), (12, 1)])
@pytest.mark.parametrize("units", [1, 2])
@pytest.mark.parametrize("column", [0, slice(1)])
def test_a_users_loss_gets_the_form_of_target_that_it_lines_up_with(shape, units, column):
    trainer = nn.Trainer(nn.Dense(units), lambda output, y: Ops.sqr(output[:, column] - y))
    found = trainer.evaluate(X, Y[:, 0].reshape(shape))
    assert_close(found, np.mean((trainer.model.predict(X)[:, 0] - Y[:, 0]) ** 2))


def test_a_users_loss_pairs_samples_only_if_it_says_so():
    with pytest.raises(ValueError, match="pairs every sample"):
        nn.Trainer(nn.Dense(1), lambda output, y: output - output[:, 0]).evaluate(X, Y[:, 0])
    trainer = nn.Trainer(nn.Dense(1), lambda output, y: abs(output - output[None, :, 0]))
    found, output = trainer.evaluate(X, Y[:, 0]), trainer.model.predict(X)
    assert_close(found, abs(output - output.T).mean())


@pytest.mark.parametrize("way", ["attribute", "view"])
def test_a_penalty_on_weights_in_a_users_loss_has_its_gradient(way):
    model = nn.Dense(2).build(X, seed=0)
    before = (view := model.weight).numpy().copy()

    def loss(output, y):
        return Ops.sum_reduce(abs(model.weight if way == "attribute" else view))

    nn.Trainer(model, loss, nn.SGD(0.5)).step(X, Y)
    assert_close(view.numpy(), before - 0.5 * np.sign(before))


def test_a_weight_that_would_be_hidden_from_the_gradient_is_refused():
    row = (model := nn.Dense(2).build(X)).weight[0]
    with pytest.raises(ValueError, match="hide it from the gradient"):
        nn.Trainer(model, lambda output, y: output * row).step(X, Y)
