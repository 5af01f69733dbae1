"""A file of format version 1 must go on loading, so it is never written again.

It holds a trainer, with `Adam(CosineDecay(0.05, epochs=20))` and "cross_entropy", after 5 epochs on
`INDICES` and `LABELS` in batches of 4.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from tensorkit import nn
from tests.nn.reference import assert_close, double, host

FILE = Path(__file__).with_name("version1.safetensors")
INDICES, LABELS = np.arange(24).reshape(8, 3) ** 2 % 11 % 7, np.arange(8) % 3
# What it predicted for the first two rows when it was written.
PREDICTIONS = [[2.421291, -1.161598, -1.026337], [-2.38985, 1.291556, 0.470863]]


@pytest.fixture
def stored():
    """The file's tensors, read without tensorkit."""
    arrays = pytest.importorskip("safetensors.numpy").load_file(FILE)
    return {name: double(x) for name, x in arrays.items()}


def logits(stored, training=False):
    def affine(prefix):
        return stored[f"{prefix}.weight"], stored[f"{prefix}.bias"]

    def dense(prefix, x):
        return x @ stored[f"{prefix}.weight"] + stored[f"{prefix}.bias"]

    x = stored["0.weight"][torch.tensor(INDICES)]
    x = torch.cat([x, double([0, 1, 2]).expand(8, 3)[..., None]], -1).flatten(1)
    x = functional.prelu(dense(4, (x - stored["3.mean"]) * stored["3.scale"]), stored["5.slope"])
    x = x + dense("6.1", functional.layer_norm(x, [4], *affine("6.0"), 0.01)).tanh()
    x = functional.batch_norm(x, stored["7.mean"], stored["7.variance"], *affine(7), training)
    return dense(9, x)


def test_it_predicts_what_it_did_and_what_pytorch_makes_of_its_tensors(stored):
    found = nn.load(FILE).predict(INDICES)
    assert_close(found[:2], PREDICTIONS)
    assert_close(found, logits(stored))


def test_its_next_step_is_that_of_pytorchs_adam_from_the_stored_averages(stored):
    trainer = nn.Trainer.load(FILE)
    assert (trainer.steps, trainer.epochs, trainer.model[8].rate) == (10, 5, 0.1)
    trainer.model[8].rate = 0.0
    views = trainer.model.parameters()
    rate = 0.05 * (1 + np.cos(np.pi * 5 / 20)) / 2
    peer = torch.optim.Adam([stored[name].requires_grad_() for name in views], rate)
    for name in views:
        averages = stored[f"optimizer/mean.{name}"], stored[f"optimizer/square.{name}"]
        peer.state[stored[name]] = {"step": torch.tensor(10.0)}
        peer.state[stored[name]].update(exp_avg=averages[0], exp_avg_sq=averages[1])
    (loss := functional.cross_entropy(logits(stored, True), torch.tensor(LABELS))).backward()
    peer.step()
    assert_close(trainer.fit(INDICES, LABELS, epochs=1).loss, [loss.item()])
    for name, view in (views | trainer.model.statistics()).items():
        assert_close(host(view), stored[name])
