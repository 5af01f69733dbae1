"""The benchmark's rows of signatures and of networks for series. No test here asserts a time."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import measure
from benchmarks.case import OURS, Sizes
from benchmarks.contestants import CONTESTANTS
from benchmarks.models.series import Series
from benchmarks.rows import series, signatures
from benchmarks.tensor_algebra import Algebra

BRIEF = measure.Effort(1, 1e-9)


class FewSizes(Sizes):
    def shape(self, key, *extents):
        limits = {signatures.GROUP: (2, 6, 2), series.GROUP: (10, 3, 2, 5), "batch": (4,)}
        return tuple(map(min, extents, limits[key]))


def chosen(group, *parts):
    """The first row whose name holds each of the `parts`. With a seed, the last batch is short."""
    cases = list(group.cases(FewSizes(seed=0)))
    return [next(case for case in cases if part in case.name) for part in parts]


SIGNATURES = chosen(
    signatures,
    ": signature, 2x6x2 float32, degree 2",
    ": signature_backprop, 2x6x2 float32, degree 3, lead-lag",
    "log_signature, 2x6x2 float32, degree 5, brackets",
    "log_signature_backprop, 2x6x2 float64",
    "combine",
)
NETWORKS = chosen(series, "unequal", "GRU", "size 5", "causal")


@pytest.mark.parametrize("contestant", [OURS, "pySigLib"])
@pytest.mark.parametrize("case", SIGNATURES, ids=lambda case: case.name)
def test_each_contestant_gives_the_reference_of_a_signature(case, contestant):
    pytest.importorskip(CONTESTANTS[contestant].package)
    assert measure.measure(case, contestant, BRIEF)


@pytest.mark.parametrize("contestant", [OURS, "PyTorch", "JAX"])
@pytest.mark.parametrize("case", NETWORKS, ids=lambda case: case.name)
def test_each_contestant_trains_as_the_reference_does(case, contestant):
    pytest.importorskip(CONTESTANTS[contestant].package)
    assert measure.measure(replace(case, tolerance=256), contestant, BRIEF)


def test_a_contestant_that_ignores_the_lengths_is_refused():
    pytest.importorskip("torch")
    case = NETWORKS[0]
    whole = replace(case, reference=lambda x, y, lengths: case.reference(x, y))
    with pytest.raises(measure.MismatchError, match="PyTorch on series"):
        measure.measure(whole, "PyTorch", BRIEF)


def test_the_reference_gives_a_known_signature_and_its_logarithm():
    path = np.array([[[0.0, 0], [1, 0], [1, 2], [4, 3]]])
    assert Algebra(2, 2).features(path).tolist() == [[4, 3, 8, 4.5, 7.5, 4.5]]
    assert Algebra(2, 2, "words").features(path).tolist() == [[4, 3, -1.5]]


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "Conv1d", "attention"])
def test_the_reference_has_the_gradient_of_its_loss(kind):
    """Adam would hide a gradient that is wrong by a factor."""
    network, random = Series(kind, 8, 6, size=2, is_causal=True), np.random.default_rng(0)
    data, weights = network.data(3, random), network.initial_weights()
    for index, grad in enumerate(network.loss_and_gradient(weights, *data)[1]):
        change = 1e-6 * random.standard_normal(grad.shape)
        above, below = (
            network.loss_at([*weights[:index], moved, *weights[index + 1 :]], *data)
            for moved in (weights[index] + change, weights[index] - change)
        )
        assert (above - below) / 2 == pytest.approx(np.sum(grad * change), rel=1e-5, abs=1e-14)


@pytest.mark.parametrize("group", [signatures, series], ids=lambda group: group.GROUP)
def test_every_seed_draws_rows_with_distinct_names(group):
    for seed in range(200):
        names = [case.name for case in group.cases(Sizes(seed))]
        assert len(set(names)) == len(names)
