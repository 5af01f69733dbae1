"""The GPU's table. Each group of it is in a module with `cases(sizes)`."""

from __future__ import annotations

from benchmarks.case import Case, Sizes
from benchmarks.gpu import bandwidth, launches, products
from benchmarks.rows import series, training

__all__ = ["all_cases"]


def all_cases(seed: int | None) -> list[Case]:
    groups = bandwidth.cases, products.cases, launches.cases, training.gpu_cases, series.gpu_cases
    return [case for cases in groups for case in cases(Sizes(seed))]
