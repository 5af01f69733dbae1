"""Every public operator and layer, in many layouts. It has no targets, and runs only when named."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.case import Case, Sizes
from benchmarks.rows.sweep import layers, operators
from benchmarks.rows.sweep.work import GROUP

__all__ = ["GROUP", "cases"]


def cases(sizes: Sizes) -> Iterator[Case]:
    yield from operators.cases(sizes)
    yield from layers.cases(sizes)
