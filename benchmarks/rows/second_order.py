"""Levenberg-Marquardt and L-BFGS: the time from the same weights to the same loss."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Run, Sizes
from benchmarks.models import library
from benchmarks.models.network import Network
from benchmarks.rows.training import GROUP

__all__ = ["cases", "least_count"]

_ROWS, _INPUTS, _UNITS = 1200, 5, 20
_RIDGES, _NOISE = 4, 0.1
# The noise has a variance of 0.01, and the targets one of about 1.
_LOSSES = 0.02, 0.011
# For each method: the iterations after which a contestant has failed, and SciPy's variants.
_METHODS = {"Levenberg-Marquardt": (256, ["lm", "trf"]), "L-BFGS": (4096, [""])}


def _data(rows: int, inputs: int) -> list[np.ndarray]:
    """A few noisy waves, the same for both methods, which the network has the units to follow."""
    random = np.random.default_rng(0)
    x, directions = random.normal(size=(rows, inputs)), random.normal(size=(inputs, _RIDGES))
    directions *= 1.5 / np.linalg.norm(directions, axis=0)
    y = np.sin(x @ directions + np.arange(_RIDGES)).sum(1, keepdims=True)
    y = (y - y.mean()) / y.std() + random.normal(0, _NOISE, y.shape)
    return [x.astype(np.float32), y.astype(np.float32)]


def least_count(is_enough: Callable[[int], bool], most: int) -> int:
    """The first count that `is_enough`, as all after it are, or `most` if there is none before."""
    high = 1
    while high < most and not is_enough(high):
        high *= 2
    high = min(high, most)
    return bisect.bisect_left(range(high), True, high // 2 + 1, key=is_enough)


def _case(method: str, network: Network, rows: int, goal: float) -> Case:
    most, in_scipy = _METHODS[method]

    def run(contestant: str, variant: str, x: np.ndarray, y: np.ndarray) -> Run:
        solve = library(contestant).solver(network, x, y, method, variant)
        count = least_count(lambda count: network.loss_at(solve(count), x, y) <= goal, most)
        loss = np.maximum(network.loss_at(solve(count), x, y), goal)
        return Run(partial(solve, count), variant, np.float32(loss))

    def entry(contestant: str, *data: np.ndarray, out: Any) -> Iterator[Run]:
        for variant in in_scipy if contestant == "SciPy" else [""]:
            yield run(contestant, variant, *data)

    return Case(
        group=GROUP,
        work=method,
        detail=f"{network} tanh, {rows:,} rows, to mse {goal}",
        inputs=lambda _: _data(rows, network.widths[0]),
        reference=lambda x, y: goal,
        entries={name: partial(entry, name) for name in (OURS, "SciPy", "PyTorch")},
        bytes_moved=0,
        target=2,
    )


def cases(sizes: Sizes) -> Iterator[Case]:
    rows, inputs, units = sizes.shape("second order", _ROWS, _INPUTS, _UNITS)
    for method, goal in itertools.product(_METHODS, _LOSSES):
        yield _case(method, Network((inputs, units, 1), "mse", "tanh"), rows, goal)
