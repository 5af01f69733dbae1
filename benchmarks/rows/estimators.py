"""The estimators on their defaults and on real data, against scikit-learn's and pySigLib."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Run, Sizes
from benchmarks.contestants import CONTESTANTS
from benchmarks.measure import Effort
from benchmarks.rows.startup import with_cache
from benchmarks.tensor_algebra import Algebra

__all__ = ["AIRFOIL", "GROUP", "cases"]

GROUP = "estimator"
# The variable by which `--airfoil` names its file to the contestants' processes.
AIRFOIL = "TENSORKIT_BENCHMARK_AIRFOIL"
_PEER = "scikit-learn"
# What a classifier must get right of its own training data, where no test score is reported.
_LEAST_ACCURACY = 0.9
_IMPORTS = {
    OURS: "from tensorkit.estimators import Classifier",
    _PEER: "from sklearn.neural_network import MLPClassifier as Classifier",
}
_FIRST_FIT = """
from sklearn.datasets import load_iris
x, y = load_iris(return_X_y=True)
model = Classifier(random_state=0).fit(x, y)
"""
_VOWELS = Path(__file__).resolve().parents[2] / "examples" / "japanese_vowels.npz"
_DEGREE = 2


@dataclass(frozen=True)
class _Task:
    name: str
    has_classes: bool
    seed: int | None = None

    def data(self, _: object = None) -> list[np.ndarray]:
        if self.name == "airfoil":
            table = np.loadtxt(os.environ[AIRFOIL], delimiter=";", skiprows=1)
            return [table[:, :-1], table[:, -1]]
        from sklearn import datasets

        return list(getattr(datasets, f"load_{self.name.replace(' ', '_')}")(return_X_y=True))

    def splits(self, count: int) -> Iterator[tuple[int, list[np.ndarray], list[np.ndarray]]]:
        """A `random_state`, the training data and the test data, the same for every contestant."""
        x, y = self.data()
        random = np.random.default_rng(0 if self.seed is None else self.seed % 2**32 + 1)
        for _ in range(count):
            test, train = np.split(random.permutation(len(x)), [len(x) // 5])
            yield int(random.integers(2**31)), [x[train], y[train]], [x[test], y[test]]

    def estimators(self, contestant: str, random_state: int) -> dict[str, Any]:
        """A new one for each variant."""
        if contestant == OURS:
            from tensorkit.estimators import Classifier, Regressor

            return {"": (Classifier if self.has_classes else Regressor)(random_state=random_state)}
        from sklearn.compose import TransformedTargetRegressor
        from sklearn.neural_network import MLPClassifier, MLPRegressor
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        bare = partial(
            MLPClassifier if self.has_classes else MLPRegressor, random_state=random_state
        )
        variants = {"bare": bare(), "scaled": make_pipeline(StandardScaler(), bare())}
        if not self.has_classes:
            scaled = make_pipeline(StandardScaler(), bare())
            variants["target scaled too"] = TransformedTargetRegressor(
                scaled, transformer=StandardScaler()
            )
        return variants

    def trials(self, contestant: str, count: int) -> dict[str, list[tuple[float, float]]]:
        """For each variant and split: the seconds of `fit`, and the test score."""
        trials: dict[str, list[tuple[float, float]]] = {}
        for random_state, train, test in self.splits(count):
            for variant, estimator in self.estimators(contestant, random_state).items():
                seconds = _timed_fit(estimator, *train)
                trials.setdefault(variant, []).append((seconds, float(estimator.score(*test))))
        return trials

    def times(self, contestant: str, effort: Effort) -> dict[str, list[float]]:
        """A fit is long, so there are fewer of them than batches. One before them warms up."""
        trials = self.trials(contestant, 1 + max(1, effort.batches // 2))
        return {variant: [x for x, _ in each[1:]] for variant, each in trials.items()}

    def scores(self, contestant: str, effort: Effort) -> dict[str, list[float]]:
        trials = self.trials(contestant, effort.splits)
        return {variant: [x for _, x in each] for variant, each in trials.items()}


def _timed_fit(estimator: Any, x: np.ndarray, y: np.ndarray) -> float:
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        start = time.perf_counter()
        estimator.fit(x, y)
        return time.perf_counter() - start


def _case(task: _Task, work: str, detail: str, **fields: Any) -> Case:
    fields.setdefault("entries", dict.fromkeys((OURS, _PEER)))
    return Case(
        group=GROUP,
        work=work,
        detail=detail,
        inputs=task.data,
        reference=lambda x, y: _LEAST_ACCURACY,
        bytes_moved=0,
        **fields,
    )


def _first_fit(contestant: str, effort: Effort) -> dict[str, list[float]]:
    """The first process is not timed. It fills the cache, and checks the model."""
    script, times = _IMPORTS[contestant] + _FIRST_FIT, []
    checked = f"{script}assert model.score(x, y) >= {_LEAST_ACCURACY}"
    with tempfile.TemporaryDirectory(prefix="tensorkit-benchmark-") as folder:
        for text in [checked] + [script] * max(1, effort.batches // 3):
            command = sys.executable, "-W", "ignore", "-c", text
            start = effort.clock()
            subprocess.run(command, env=with_cache(Path(folder)), check=True)
            times.append(effort.clock() - start)
    return {"": times[1:]}


def _prediction(task: _Task, rows: int | None) -> Case:
    def entry(contestant: str, x: np.ndarray, y: np.ndarray, *, out: Any) -> Iterator[Run]:
        # Scaling could only slow the peer's `predict`.
        variant, estimator = next(iter(task.estimators(contestant, 0).items()))
        _timed_fit(estimator, x, y)
        call = partial(estimator.predict, x[:rows])
        yield Run(call, variant, np.float32(min(np.mean(call() == y[:rows]), _LEAST_ACCURACY)))

    detail = f"{task.name}, {'one row' if rows == 1 else 'all rows'}"
    entries = {name: partial(entry, name) for name in (OURS, _PEER)}
    return _case(task, "predict", detail, entries=entries)


def _vowels(_: object) -> list[np.ndarray]:
    """Each series is an input."""
    with np.load(_VOWELS) as data:
        return [x[:length] for x, length in zip(data["x_train"], data["len_train"], strict=True)]


def _standardized(series: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The steps of them all, and their lengths."""
    steps = np.concatenate(series)
    steps -= steps.mean(0)
    steps /= np.sqrt(np.einsum("ij,ij->j", steps, steps) / len(steps))
    return steps, np.array([len(each) for each in series])


def _one_by_one(sig: Callable[..., np.ndarray], series: list[np.ndarray]) -> np.ndarray:
    steps, lengths = _standardized(series)
    origin, pieces = np.zeros_like(steps[:1]), np.split(steps, lengths.cumsum()[:-1])
    return np.array([sig(np.concatenate([origin, each]), time_aug=True) for each in pieces])


def _padded(sig: Callable[..., np.ndarray], series: list[np.ndarray]) -> np.ndarray:
    """A path that has ended stands still, and so does its time, which adds nothing."""
    steps, lengths = _standardized(series)
    taken = np.minimum(np.arange(1, lengths.max() + 1), lengths[:, None])
    paths = np.zeros((len(series), lengths.max() + 1, steps.shape[1] + 1), steps.dtype)
    paths[:, 1:, :-1] = steps.take((lengths.cumsum() - lengths - 1)[:, None] + taken, 0)
    paths[:, 1:, -1] = taken / lengths[:, None]
    return sig(paths)


def _features() -> Case:
    """Standardizing, a base point, time and the signature. The peer does the first in NumPy."""

    def ours(*series: np.ndarray, out: Any) -> Iterator[Run]:
        from tensorkit.estimators import SignatureFeatures

        yield Run(lambda: SignatureFeatures().fit_transform(list(series)))

    def in_pysiglib(*series: np.ndarray, out: Any) -> Iterator[Run]:
        import pysiglib

        sig = partial(pysiglib.sig, degree=_DEGREE)
        yield Run(partial(_one_by_one, sig, list(series)), "one by one")
        for jobs in (1, -1):
            call = partial(_padded, partial(sig, n_jobs=jobs), list(series))
            yield Run(call, f"padded, n_jobs={jobs}")

    return Case(
        group=GROUP,
        work="SignatureFeatures",
        detail="fit_transform of the vowels, as a list",
        inputs=_vowels,
        reference=lambda *x: _padded(Algebra(x[0].shape[1] + 1, _DEGREE).features, list(x)),
        entries={OURS: ours, "pySigLib": in_pysiglib},
        bytes_moved=0,
        # The peer's moments are summed in float32.
        tolerance=1024,
    )


def cases(sizes: Sizes) -> Iterator[Case]:
    """A seed draws other splits. Ours needs scikit-learn too, so without it there are none."""
    if not CONTESTANTS[_PEER].is_installed:
        return
    tasks = [_Task(name, True, sizes.seed) for name in ("iris", "digits", "breast cancer")]
    iris, digits, _ = tasks
    regressions = ["diabetes"] + ["airfoil"] * bool(os.environ.get(AIRFOIL))
    for task in tasks + [_Task(name, False, sizes.seed) for name in regressions]:
        fields = {"measure": task.times, "score": task.scores, "is_quick": task is iris}
        yield _case(task, "fit", task.name, target=5, **fields)
    yield _case(iris, "new process", "iris, warm cache", measure=_first_fit)
    yield _prediction(digits, 1)
    yield _prediction(digits, None)
    yield _features()
