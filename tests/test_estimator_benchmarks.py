"""The benchmark's rows of estimators, autograd and exported C. No test here asserts a time."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import measure, report, runner
from benchmarks.case import OURS, Sizes
from benchmarks.contestants import CONTESTANTS, Contestant
from benchmarks.devices import DEVICES
from benchmarks.rows import autograd, estimators, exported

pytest.importorskip("sklearn")

CPU, BRIEF = DEVICES["cpu"], measure.Effort(1, 1e-9)


class FewSizes(Sizes):
    def shape(self, key, *extents):
        return tuple(min(extent, 7 - axis) for axis, extent in enumerate(extents))


def named(part, seed=None):
    return next(case for case in estimators.cases(Sizes(seed)) if part in case.name)


@pytest.mark.parametrize(
    ("case", "contestant"),
    [
        pytest.param(case, name, id=f"{name} on {case.name}")
        for case in (
            *list(autograd.cases(FewSizes()))[::2],
            *exported.cases(FewSizes()),
            *map(named, ("one row", "all rows", "SignatureFeatures")),
        )
        for name in case.entries
    ],
)
def test_each_contestant_gives_the_reference(monkeypatch, case, contestant):
    package = pytest.importorskip(CONTESTANTS[contestant].package)
    if contestant == "torch.compile":
        monkeypatch.setattr(package, "compile", lambda function, **_: function)
    assert measure.measure(case, contestant, BRIEF)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_only_the_time_of_the_exported_c_is_divided(monkeypatch):
    monkeypatch.setattr(measure, "time_call", lambda call, effort: [512.0])
    case = next(exported.cases(FewSizes()))
    assert measure.measure(case, OURS, BRIEF) == {"": [2.0]}
    assert measure.measure(case, "model.predict", BRIEF) == {"": [512.0]}
    monkeypatch.setattr(exported, "_compiled", lambda model: lambda *_: 0)
    with pytest.raises(measure.MismatchError, match="tensorkit on export_c"):
        measure.measure(case, OURS, BRIEF)


def test_there_are_no_rows_of_exported_c_without_gcc(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert not list(exported.cases(Sizes()))


def test_a_run_times_and_scores_each_variant(capsys):
    peer = Contestant("sklearn", has_threads_to_choose=False)
    table = replace(CPU, contestants={OURS: CONTESTANTS[OURS], "scikit-learn": peer})
    cases, effort = [named("fit, iris")], replace(BRIEF, splits=3)
    (outcome,) = runner.run(table, cases, ["scikit-learn"], seed=None, effort=effort, rounds=1)
    labels = [OURS, "scikit-learn bare", "scikit-learn scaled"]
    assert list(outcome.batches) == labels and set(outcome.scores) == set(labels)
    assert all(len(each) == 3 and 0.8 < np.mean(each) <= 1 for each in outcome.scores.values())
    assert capsys.readouterr().err.count("scores: ") == 2


def test_the_splits_are_the_same_each_time_until_a_seed_draws_others():
    scores = [named("diabetes", seed).score(OURS, BRIEF)[""] for seed in (None, None, 0, -1)]
    assert scores[0] == scores[1]
    assert len({score for each in scores for score in each}) == 6


def test_airfoil_is_a_row_only_when_its_file_is_named(monkeypatch, tmp_path):
    monkeypatch.delenv(estimators.AIRFOIL, raising=False)
    assert not any("airfoil" in case.name for case in CPU.cases(None))
    x = np.random.default_rng(0).normal(size=(100, 2))
    table = np.column_stack([x, 120 + 5 * x[:, 0]])
    np.savetxt(file := tmp_path / "table.csv", table, delimiter=";", header="a;b;y", comments="")
    monkeypatch.setenv(estimators.AIRFOIL, str(file))
    assert min(named("airfoil").score(OURS, BRIEF)[""]) > 0.9
    theirs = named("airfoil").score("scikit-learn", BRIEF)
    assert max(theirs["bare"] + theirs["scaled"]) < 0.9 < min(theirs["target scaled too"])


@pytest.mark.parametrize("contestant", [OURS, "scikit-learn"])
def test_the_process_that_fills_the_cache_is_not_timed(contestant):
    assert len(measure.measure(named("new process"), contestant, BRIEF)[""]) == 1


@pytest.mark.parametrize(
    ("ours", "lead", "verdict"),
    [
        ([0.51, 0.93], "+0.0200 ± 0.0100", "yes"),
        ([0.495, 0.875], "-0.0150 ± 0.0100", "yes"),
        ([0.485, 0.865], "-0.0250 ± 0.0100", "**no**"),
    ],
)
def test_a_score_is_judged_by_its_paired_difference_from_the_best_peer(ours, lead, verdict):
    scores = {OURS: ours, "worse": [0.6, 0.1], "best": [0.5, 0.9]}
    outcome = runner.Outcome(named("fit, iris"), {OURS: [1.0], "worse": [9.0]}, scores=scores)
    row = report.as_markdown(CPU, [outcome], {}, all_peers=False).splitlines()[-1]
    cells = [cell.strip() for cell in row.split("|")[1:-1]]
    assert cells == [
        "iris",
        "2",
        f"{np.mean(ours):.4f}",
        "worse 0.3500; best 0.7000",
        lead,
        verdict,
    ]
    assert replace(outcome, scores={OURS: ours}).scores_as_well is None
