"""The groups of the table. Each is a module with `cases(sizes)`, listed in `_GROUPS`."""

from __future__ import annotations

from benchmarks.case import Case, Sizes
from benchmarks.rows import (
    autograd,
    checked,
    eager,
    estimators,
    exported,
    first_call,
    fused,
    growth,
    memory,
    paths,
    second_order,
    series,
    signatures,
    startup,
    stress,
    sweep,
    training,
    transcendental,
)

__all__ = ["ON_REQUEST", "all_cases"]

_GROUPS = (
    eager,
    transcendental,
    fused,
    checked,
    paths,
    signatures,
    memory,
    training,
    second_order,
    startup,
    series,
    estimators,
    autograd,
    exported,
    sweep,
    stress,
    first_call,
    growth,
)
# These run only if a filter names them.
ON_REQUEST = sweep.GROUP, stress.GROUP, first_call.GROUP, growth.GROUP


def all_cases(seed: int | None) -> list[Case]:
    """Making a case allocates no data and imports no contestant."""
    return [case for group in _GROUPS for case in group.cases(Sizes(seed))]
