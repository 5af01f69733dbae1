"""The benchmark's rows of models do the same work in each library. No test here asserts a time."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import measure, report, runner
from benchmarks.case import OURS, Run, Sizes
from benchmarks.contestants import CONTESTANTS
from benchmarks.devices import DEVICES
from benchmarks.models import library
from benchmarks.models.network import Network
from benchmarks.rows import second_order, startup, training

BRIEF = measure.Effort(1, 1e-9)


class FewSizes(Sizes):
    def shape(self, key, *extents):
        return tuple(min(extent, 7 - axis) for axis, extent in enumerate(extents))


# With a seed, the last batch is short.
SIZES = FewSizes(seed=0)
STEP, FIT_MSE, FIT, _, _, FIT_BINARY, PREDICT, _, PREDICT_MANY = training.cases(SIZES)
GPU_FIT = next(training.gpu_cases(SIZES))
SECOND_ORDER = list(second_order.cases(SimpleNamespace(shape=lambda *_: (200, 3, 12))))


@pytest.fixture
def load(monkeypatch):
    """Gives a contestant's module. PyTorch's compiler traces there, but generates no code."""

    def load(contestant):
        package = pytest.importorskip(CONTESTANTS[contestant].package)
        if contestant == "torch.compile":
            compile_ = package.compile
            monkeypatch.setattr(
                package, "compile", lambda f, **k: compile_(f, backend="eager", **k)
            )
        return library(contestant)

    return load


@pytest.mark.parametrize(
    ("case", "contestant"),
    [
        pytest.param(case, name, id=f"{name} on {case.name}")
        for case in (STEP, FIT_MSE, FIT, FIT_BINARY, PREDICT, PREDICT_MANY, *SECOND_ORDER)
        for name in case.entries
        if name != "torch.compile" or case in (STEP, PREDICT)
    ],
)
def test_each_contestant_gives_the_reference(load, case, contestant):
    load(contestant)
    assert measure.measure(replace(case, tolerance=min(case.tolerance, 4096)), contestant, BRIEF)


def test_our_fit_on_the_gpu_gives_the_reference(cuda):
    assert measure.measure(GPU_FIT, OURS, BRIEF)


def test_pytorch_replays_its_graphs_from_the_initial_state(load, monkeypatch):
    """On the CPU, where a graph is the work itself after the same warming up."""
    module = load("PyTorch")
    monkeypatch.setattr(module, "_capture", lambda work, prepare: (prepare(), work(), work)[-1])
    network = Network((3, 5, 2))
    data = network.data(11, np.random.default_rng(0))
    learner = module.Learner(network, data, 4, "cpu", "graph")
    learner.fit(2, shuffle=False)
    for result, expected in zip(learner.weights(), network.trained(data, 4, 2), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize("case", list(training.cases(Sizes()))[:3], ids=lambda case: case.name)
def test_a_contestant_that_trains_half_as_long_is_refused(load, monkeypatch, case):
    load("PyTorch")
    trained = Network.trained
    monkeypatch.setattr(Network, "trained", lambda *given: trained(*given[:-1], 2 * given[-1]))
    with pytest.raises(measure.MismatchError, match="PyTorch on model"):
        measure.measure(case, "PyTorch", BRIEF)


def test_an_optimizer_that_never_reaches_the_loss_is_refused(load, monkeypatch):
    def stuck(network, *_):
        return lambda count: network.initial_weights()

    monkeypatch.setattr(load("SciPy"), "solver", stuck)
    with pytest.raises(measure.MismatchError, match=r"not 0\.02"):
        measure.measure(SECOND_ORDER[0], "SciPy", BRIEF)


@pytest.mark.parametrize("needed", [1, 2, 3, 8, 9, 19, 20, 21, 100])
def test_the_search_finds_the_least_count(needed):
    assert second_order.least_count(lambda count: count >= needed, 20) == min(needed, 20)


def test_a_time_is_that_of_one_step(monkeypatch):
    monkeypatch.setattr(measure, "time_call", lambda call, effort: [800.0])
    entries = {"peer": lambda x, y, out: [Run(lambda: np.float32(1))]}
    case = replace(FIT, entries=entries, reference=lambda x, y: 1.0)
    assert measure.measure(case, "peer", BRIEF) == {"": [2.0]}


def test_one_new_process_gives_its_time_and_its_memory():
    _, seconds, _, memory = startup.cases(Sizes())
    assert len(measure.measure(seconds, OURS, BRIEF)[""]) == 1
    (peak,) = measure.measure(memory, OURS, BRIEF)[""]
    assert 1e7 < peak < 1e10


def test_memory_is_printed_in_bytes_and_with_no_limit():
    *_, memory = startup.cases(Sizes())
    outcome = runner.Outcome(memory, {OURS: [1e8], "JAX": [3e8]}, fma_rates=[1e11])
    row = report.as_markdown(DEVICES["cpu"], [outcome], {}, all_peers=False).splitlines()[-1]
    cells = [cell.strip() for cell in row.split("|")[3:-1]]
    assert cells == ["100 MB", "JAX", "300 MB", "3.00x", "2x", "met", ""]
