"""The benchmark's rows of stress, first calls and growth, and what it saves between turns."""

import time
from dataclasses import replace

import numpy as np
import pytest

import tensorkit as tk
from benchmarks import measure, runner, shared
from benchmarks.case import OURS, Run, Sizes
from benchmarks.contestants import ONE_THREAD, SCALED, core_count
from benchmarks.devices import DEVICES
from benchmarks.rows import first_call, growth, stress

CPU, BRIEF = DEVICES["cpu"], measure.Effort(1, 1e-9)


def named(module, part):
    return next(case for case in module.cases(Sizes()) if part in case.name)


def test_the_cores_are_kept_busy_until_the_end_even_after_an_error():
    with pytest.raises(ZeroDivisionError), stress.busy_cores() as children:
        assert [child.poll() for child in children] == [None] * core_count()
        raise ZeroDivisionError
    assert None not in [child.poll() for child in children]


def test_only_the_peer_under_stress_has_one_thread(monkeypatch):
    backend, case = tk.Backend.instance(), named(stress, "16-32-32-4")
    threads = backend.threads_number
    monkeypatch.setattr(measure, "time_call", lambda *_: [backend.threads_number * case.steps])
    assert measure.measure(case, ONE_THREAD, BRIEF) == {"": [1]}
    assert measure.measure(case, OURS, BRIEF) == {"": [threads]}


@pytest.mark.parametrize(("work", "contestant"), [("fit", OURS), ("signature", "JAX")])
def test_a_first_call_gives_the_reference(work, contestant):
    pytest.importorskip(CPU.contestants[contestant].package)
    assert len(measure.measure(named(first_call, work), contestant, BRIEF)[""]) == 1


def test_a_wrong_first_call_is_refused():
    case = replace(CPU.cases(None)[0], entries={"peer": lambda x, y, out: [Run(lambda: x - y)]})
    with pytest.raises(measure.MismatchError, match="peer on eager: add"):
        measure.watch_first_call(case, "peer", lambda call: call())


def test_the_usual_time_is_scaled_by_the_growth_of_the_work(monkeypatch):
    monkeypatch.setattr(measure, "time_call", lambda *_: [1.0])
    for work, factor in (("time of tanh", 10), ("time of attention", 100)):
        assert measure.measure(named(growth, work), SCALED, BRIEF) == {"": [factor]}


def test_memory_counts_the_arrays_that_a_call_keeps_and_those_that_it_drops():
    kept = {}

    def call():
        if not kept:
            kept.update(array=np.empty(3_000_000, np.uint8), code=bytes(9_000_000))
        np.empty(1_000_000, np.uint8)

    assert growth._held_at_most(call) == pytest.approx(4e6, rel=0.01)
    (scaled,) = measure.measure(named(growth, "memory of tanh"), SCALED, BRIEF)[""]
    assert scaled == pytest.approx(10 * 8e6, rel=0.05)


def test_a_slow_reference_is_computed_once_for_each_key(monkeypatch, tmp_path):
    for name, value in shared.sharing(str(tmp_path), 1).items():
        monkeypatch.setenv(name, value)
    ticks = iter(range(100))
    monkeypatch.setattr(time, "process_time", lambda: next(ticks))
    assert shared.remembered("a", lambda: 1.5) == 1.5
    assert shared.remembered("a", lambda: 1 / 0) == 1.5
    assert shared.remembered("b", lambda: 2.5) == 2.5


def test_only_a_peer_whose_every_batch_is_far_behind_sits_out_later_rounds():
    batches = {
        OURS: [9.0],
        "JAX [1]": [5.0],
        "JAX [1] scan": [1.0],
        "JAX [16]": [3.0],
        "PyTorch [1]": [1.9, 8.0, 8.0],
    }
    outcome = runner.Outcome(CPU.cases(None)[0], batches)
    labels = OURS, "JAX [1]", "JAX [16]", "PyTorch [1]", "NumPy"
    assert [label for label in labels if outcome.is_out_of_reach(label)] == ["JAX [16]"]


@pytest.mark.parametrize(("seconds", "batches"), [(0.25, 7), (7, 7), (8, 3)])
def test_a_long_call_is_timed_fewer_times(seconds, batches):
    calls = []
    effort = measure.Effort(batches=7, batch_seconds=1)
    times = measure.time_call(lambda: calls.append(seconds), effort, lambda: sum(calls))
    assert times == [seconds] * batches
