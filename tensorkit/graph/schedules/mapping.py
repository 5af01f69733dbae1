"""The parts that every kernel of a fused group is made of: evaluating its recipe along a row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorkit.functional.basic import operation_count
from tensorkit.functional.expression import Expr, Scalar
from tensorkit.graph.schedules.recipe import Evaluator, Loader, Recipe
from tensorkit.kernels.language import Builder, Tensor

__all__ = ["choose_unroll", "lanes_for", "row_loader", "store_results", "sweep"]


def choose_unroll(k: Builder, recipe: Recipe) -> int:
    """Enough independent vectors to hide latency, but not so many that compiling takes long."""
    if not k.target.is_native:
        return 1
    count = operation_count(recipe.outline())
    return 4 if count <= 200 else 2 if count <= 400 else 1


def row_loader(sources: Sequence[Tensor]) -> Callable[[Expr], Loader]:
    """For vectors `sources`: from an index to a loader. What is broadcast is read once, here."""
    shared = {i: each[0] for i, each in enumerate(sources) if each.strides[-1].is_constant(0)}
    return lambda index: lambda i: shared[i] if i in shared else sources[i][index]


def store_results(
    k: Builder, recipe: Recipe, evaluate: Evaluator, results: Sequence[Tensor], index: Any
) -> None:
    """Computes all before storing any, so that a result may take the place of a source."""
    for condition in evaluate(recipe.checks):
        k.refuse(condition)
    for result, value in zip(results, evaluate(recipe.results), strict=True):
        result[index] = value


def sweep(
    k: Builder,
    recipe: Recipe,
    sources: Sequence[Tensor],
    results: Sequence[Tensor],
    numbers: Sequence[Expr],
    span: tuple[Scalar, Scalar],
) -> None:
    loader = row_loader(sources)
    for i in k.lanes(*span):
        store_results(k, recipe, Evaluator(recipe, numbers, loader(i)), results, i)


def lanes_for(k: Builder, recipe: Recipe, tensors: Sequence[Tensor]) -> int:
    """Python numbers arrive in 64 bits but are converted once, so they do not set the width."""
    moving = [each.dtype for each in tensors if not each.strides[-1].is_constant(0)]
    return k.target.lanes(*moving, *(each.dtype for each in recipe.instructions[-1:]))
