"""What the estimators are made of: their training rows, smoothed labels and `Rescale`."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorkit import nn
from tensorkit.estimators import rows
from tests.nn.reference import assert_close, normal

_VALUES = st.sampled_from([0.0, 1.0, -2.5])
_WEIGHTS = st.sampled_from([0, 0.125, 1, 3, 1000])
TABLES = st.lists(st.tuples(_VALUES, _VALUES, _VALUES, _WEIGHTS), min_size=1, max_size=40).filter(
    lambda table: any(row[-1] for row in table)
)


def canonical(table):
    table = np.array(table)
    return rows.canonical([table[:, :2], table[:, 2]], table[:, 3])


def totals(table, indices, weights):
    found = Counter()
    for index, weight in zip(indices, weights, strict=True):
        found[table[index][:3]] += weight
    return dict(+found)


@given(TABLES, st.integers(1, 40), st.sampled_from([1, 5, 1 << 20]))
def test_each_distinct_row_keeps_its_weight(table, batch, piece):
    expected = pytest.approx(totals(table, range(len(table)), [row[-1] for row in table]))
    with mock.patch.object(rows, "_PIECE", piece):
        indices, weights = canonical(table)
    assert totals(table, indices, weights) == expected
    assert len(indices) <= 2 * len(set(indices)) and weights.min() > 0
    batch = min(batch, len(indices))
    whole = rows.in_whole_batches(indices, weights, batch)
    assert totals(table, *whole) == expected
    assert len(whole[0]) % batch == 0 and len(whole[0]) < len(indices) + batch


@given(TABLES, st.randoms())
def test_neither_order_nor_copies_change_the_rows(table, random):
    def described(table):
        return [(table[i][:3], weight) for i, weight in zip(*canonical(table), strict=True)]

    halves = [(*row[:3], row[3] / 2) for row in table] * 2
    random.shuffle(halves)
    assert described(halves) == described(table)


@pytest.mark.parametrize("smoothing", [0.1, 1])
@pytest.mark.parametrize("y", [np.arange(12) % 4, np.full((12, 4), [0, 0.5, 0.25, 0.25])])
def test_label_smoothing_against_pytorch(smoothing, y):
    x, model = normal(12, 3), nn.Dense(4).build(normal(12, 3), seed=0)
    weight = torch.tensor(model.weight.numpy(), requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(x) @ weight, torch.tensor(y), label_smoothing=smoothing
    )
    expected.backward()
    assert_close(nn.Trainer(model, nn.CrossEntropy(smoothing), nn.SGD(1.0)).step(x, y), expected)
    assert_close(model.weight.numpy(), weight - weight.grad)


def test_label_smoothing_is_saved(tmp_path):
    x, y = normal(12, 3), np.arange(12) % 4
    trainer = nn.Trainer(nn.Dense(4), nn.CrossEntropy(0.25), seed=0)
    trainer.fit(x, y, epochs=1)
    trainer.save(path := tmp_path / "trainer.safetensors")
    assert nn.Trainer.load(path).evaluate(x, y) == trainer.evaluate(x, y)


def test_rescale_is_in_float64_untrained_and_saved(tmp_path):
    x = normal(12, 3)
    model = nn.Sequential(nn.Dense(2), nn.Rescale()).build(x, seed=0)
    assert np.array_equal(model.predict(x), model[0].predict(x))
    scale, offset = [3, 1e-3], [1.7e9, -1]
    model[1].scale.numpy()[:], model[1].offset.numpy()[:] = scale, offset
    nn.Trainer(model, "mse", nn.SGD(1e-3)).step(x, model.predict(x) + 1)
    model.save(path := tmp_path / "model.safetensors")
    expected = model[0].predict(x).astype(np.float64) * scale + offset
    for each in model, nn.load(path):
        np.testing.assert_array_equal(each.predict(x), expected, strict=True)
