"""Expressions in which arithmetic dominates, with and without a reduction."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from benchmarks.case import Case, Sizes, size_label, uniform
from benchmarks.formulas import Formula

__all__ = ["FORMULAS", "cases", "formula_case"]

FORMULAS = {
    "polynomial": (
        "(((((((0.1 * x - 0.2) * x + 0.3) * x - 0.4) * x + 0.5) * x - 0.6) * x + 0.7) * x - 0.8)"
        " * x + 0.9"
    ),
    "tanh gate": "0.5 * x * (1.0 + tanh(0.7978846 * (x + 0.044715 * x * x * x))) * y",
    "sum of Rosenbrock terms": "sum(100.0 * (y - x * x) * (y - x * x) + (1.0 - x) * (1.0 - x))",
    "sum of logistic losses": "sum(log1p(exp(x)) - x * y)",
}
# Peers may add in float32, where the error grows with the count.
_SUM_TOLERANCE = 512


def formula_case(work: str, nominal: int, sizes: Sizes) -> Case:
    formula, count = Formula(FORMULAS[work]), sizes.count("fused", nominal)
    arity = len(formula.inputs)
    return Case(
        group="fused",
        work=work,
        detail=f"{size_label(nominal, count)} float32",
        inputs=uniform("float32", *[(count,)] * arity, span=(-1.5, 1.5)),
        reference=formula.function(np),
        entries=formula.entries(),
        bytes_moved=4 * count * (arity + (not formula.is_summed)),
        flops=formula.flops * count,
        target=2,
        tolerance=_SUM_TOLERANCE if formula.is_summed else Case.tolerance,
        is_quick=nominal == 10**5 and "logistic" in work,
    )


def cases(sizes: Sizes) -> Iterator[Case]:
    for work in FORMULAS:
        yield from (formula_case(work, 10**power, sizes) for power in (3, 4, 5, 6))
