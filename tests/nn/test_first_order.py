"""SGD, Adam and their schedules, against PyTorch's from the same weights and batches."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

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
    perceptron,
    tensors,
)

BATCHES = [(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)] * 34
# An optimizer, and PyTorch's class and settings.
OPTIMIZERS = {
    "plain": (nn.SGD(0.05), "SGD", {}),
    "momentum": (nn.SGD(0.02, 0.9), "SGD", {"momentum": 0.9}),
    "nesterov, clipped, l2": (
        nn.SGD(0.02, 0.8, nesterov=True, clip_norm=1.0, l2=0.1),
        "SGD",
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    ),
    "adam": (nn.Adam(), "Adam", {}),
    "betas and epsilon": (
        nn.Adam(0.01, (0.5, 0.9), 0.01),
        "Adam",
        {"betas": (0.5, 0.9), "eps": 0.01},
    ),
    "adam with l2": (nn.Adam(0.01, l2=0.1), "Adam", {"weight_decay": 0.1}),
    "adamw, clipped": (
        nn.Adam(0.01, weight_decay=0.3, clip_norm=1),
        "AdamW",
        {"weight_decay": 0.3},
    ),
}


def assert_follows_pytorch(name, model, method, tolerance):
    optimizer, kind, settings = OPTIMIZERS[name]
    twin, expected = Twin(model), []
    peer = getattr(torch.optim, kind)(twin.parameters, optimizer.learning_rate, **settings)
    for x, y in BATCHES:
        peer.zero_grad()
        (loss := twin.mse(x, y)).backward()
        if optimizer.clip_norm:
            torch.nn.utils.clip_grad_norm_(twin.parameters, optimizer.clip_norm)
        peer.step()
        expected.append(loss.item())
    trainer = nn.Trainer(model, "mse", optimizer)
    if method == "step":
        assert_close([trainer.step(x, y) for x, y in BATCHES], expected, tolerance)
    else:
        found = fit(trainer, 34, shuffle=False).loss
        assert_close(found, np.reshape(expected, (34, 3)).mean(1), tolerance)
    assert trainer.steps == 102
    twin.assert_followed(tolerance)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("method", ["step", "fit"])
def test_a_hundred_steps_in_float64_follow_pytorchs(name, method):
    assert_follows_pytorch(name, perceptron(dtype="float64"), method, 1e-10)


@pytest.mark.parametrize("name", ["nesterov, clipped, l2", "adam", "adamw, clipped"])
@pytest.mark.parametrize("method", ["step", "fit"])
def test_a_hundred_steps_in_float32_follow_pytorchs(name, method, device):
    assert_follows_pytorch(name, perceptron(device), method, 5e-5)


def test_trainers_that_share_an_optimizer_keep_their_own_memories():
    optimizer = nn.Adam()
    first, second, alone = (
        nn.Trainer(perceptron(), "mse", x) for x in (optimizer, optimizer, None)
    )
    for x, y in BATCHES[:5]:
        assert first.step(x, y) == second.step(x, y) == alone.step(x, y)


def test_a_new_optimizer_starts_without_memory():
    fit(used := nn.Trainer(perceptron()))
    fresh = nn.Trainer(perceptron())
    for name, view in fresh.model.parameters().items():
        view.fill(used.model.parameters()[name])
    used.optimizer = nn.Adam()
    assert fit(used, shuffle=False).loss == fit(fresh, shuffle=False).loss


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda output, y: tk.Ops.exp(1e4 * abs(output)), "the loss is inf"),
        (lambda output, y: tk.Ops.sqrt(output - output), "the update is not finite"),
    ],
)
def test_a_step_that_is_not_finite_changes_neither_weights_nor_memory(loss, message):
    trainer, untouched = nn.Trainer(perceptron(), loss), nn.Trainer(perceptron())
    with pytest.raises(ValueError, match=message):
        trainer.step(*BATCHES[0])
    trainer.loss = "mse"
    for each in (trainer, untouched):
        each.step(*BATCHES[0])
    assert_holds(trainer.model, untouched.model)
    assert trainer.steps == 1


def test_a_warm_step_allocates_nothing(peak_bytes):
    x, y = np.ones((256, 100), np.float32), np.ones((256, 50), np.float32)
    trainer = nn.Trainer(nn.Sequential(nn.Dense(100, "relu"), nn.Dense(50)))
    trainer.step(x, y)
    assert peak_bytes(lambda: trainer.step(x, y)) < 1024


def pytorchs_rates(make, count):
    peer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.5)
    scheduler, found = make(peer), []
    for _ in range(count):
        found.append(peer.param_groups[0]["lr"])
        peer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        (nn.CosineDecay(0.5, 20, final=0.1), lambda x: lr_scheduler.CosineAnnealingLR(x, 20, 0.1)),
        (nn.ExponentialDecay(0.5, 0.81, 2), lambda x: lr_scheduler.ExponentialLR(x, 0.9)),
        (nn.ExponentialDecay(0.5, 0.1, 6, staircase=True), lambda x: lr_scheduler.StepLR(x, 6)),
    ],
)
def test_schedules_give_pytorchs_rates(schedule, make):
    assert_close(schedule(np.arange(21)), pytorchs_rates(make, 21), 1e-12)


def test_cosine_decay_rises_during_its_warmup_and_stays_at_its_final_rate():
    found = nn.CosineDecay(1.0, 6, warmup=4, final=0.2)(np.arange(9))
    assert_close(found, [0, 0.25, 0.5, 0.75, 1, 0.6, 0.2, 0.2, 0.2], 1e-12)


def sliding(rate, device="cpu"):
    """A trainer whose bias has gradient 1, so that it falls by each step's rate."""
    model = nn.Dense(1).to(device)
    return nn.Trainer(model, lambda output, y: output, nn.SGD(rate))


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (nn.ExponentialDecay(1, 0.5, 1), lambda step: 0.5**step),
        (nn.ExponentialDecay(1, 0.5, epochs=1), lambda step: 0.5 ** (step / 3)),
        (nn.ExponentialDecay(1, 0.5, epochs=2, staircase=True), lambda step: 0.5 ** (step // 6)),
        (lambda step: step % 5, lambda step: step % 5),
    ],
)
def test_a_schedule_goes_on_from_one_fit_to_the_next_and_compiles_nothing(rate, expected, device):
    trainer, counts = sliding(rate, device), []
    for steps in (6, 12, 18):
        trainer.fit(X, Y[:, 0], epochs=2, batch_size=4)
        assert_close(-host(trainer.model.bias), [sum(map(expected, range(steps)))])
        counts.append(tk.compilation_count())
    assert counts == counts[:1] * 3


def test_step_follows_a_schedule_or_an_assigned_rate_and_compiles_nothing():
    trainer = sliding(nn.ExponentialDecay(1, 0.5, 1))
    trainer.step(X, Y[:, 0])
    count, biases = tk.compilation_count(), []
    for rate in (trainer.optimizer.learning_rate, 2, np.float32(0.25), lambda step: step, 0.0):
        trainer.optimizer.learning_rate = rate
        trainer.step(X, Y[:, 0])
        biases.append(trainer.model.bias.item())
    assert_close(biases, [-1.5, -3.5, -3.75, -7.75, -7.75])
    assert tk.compilation_count() == count


@pytest.mark.parametrize("rate", [-1.0, np.nan, lambda step: np.inf])
@pytest.mark.parametrize("method", ["step", "fit"])
def test_a_wrong_rate_is_refused_when_it_is_used(rate, method):
    trainer = nn.Trainer(perceptron())
    before, trainer.optimizer.learning_rate = tensors(trainer.model), rate
    with pytest.raises(ValueError, match=r"rate.* must be in \[0, inf\)"):
        getattr(trainer, method)(*BATCHES[0])
    assert_holds(trainer.model, before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.SGD(-1), "learning rate"),
        (lambda: nn.SGD(momentum=1), "momentum"),
        (lambda: nn.Adam(betas=0.9), "two numbers"),
        (lambda: nn.Adam(betas=(0.9, 1)), "each beta"),
        (lambda: nn.Adam(clip_norm=0), "clip_norm"),
        (lambda: nn.CosineDecay(1), "either steps= or epochs="),
        (lambda: nn.CosineDecay(1, 0), "its length"),
        (lambda: nn.CosineDecay(1, 5, warmup=5), "warmup"),
        (lambda: nn.ExponentialDecay(1, 2, 5), "factor"),
        (lambda: sliding(nn.CosineDecay(1, epochs=2)).step(X, Y[:, 0]), "knows no epochs"),
    ],
)
def test_a_wrong_setting_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
