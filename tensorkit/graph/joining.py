"""Tensors side by side along an axis, and the slices that such a tensor falls into."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tensorkit.core.spec import TensorSpec
from tensorkit.graph.node import Join, Map, View
from tensorkit.graph.primitives import copied
from tensorkit.graph.schedules.elementwise import copy
from tensorkit.graph.trace import Value
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.operand import Operand

__all__ = ["joined", "slices", "tiling"]


def slices(whole: Any, parts: Sequence[Any], axis: int) -> Iterator[Any]:
    """The slice of `whole` that each of `parts` takes."""
    edges = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return (whole[(*[slice(None)] * axis, slice(*span))] for span in itertools.pairwise(edges))


def joined(parts: Sequence[Value], axis: int, dtype: str) -> Value:
    """For parts whose other extents match."""

    def schedule(*operands: Operand) -> Iterator[Launch]:
        *sources, out = operands
        for source, window in zip(sources, slices(out, sources, axis), strict=True):
            if source.size and not source.is_same(window):
                yield copy(source, window)

    def backward(grad: Value, *inputs_and_result: Value) -> tuple[Value, ...]:
        return tuple(slices(grad, inputs_and_result[:-1], axis))

    shape = list(parts[0].node.shape)
    shape[axis] = sum(part.node.shape[axis] for part in parts)
    inputs = tuple((copied(x) if isinstance(x.node, Map) else x).node for x in parts)
    specs = (TensorSpec(shape, dtype),)
    join = Join(inputs, (), "bool", "concatenate", specs, schedule, backward, axis=axis)
    return Value(join.with_results().results[0])


def tiling(views: Sequence[View]) -> tuple[int, list[View]] | None:
    """If views of one tensor, joined in some order along some axis, are that tensor: those two."""
    whole, _ = views[0].example()
    seen = sorted(((view.example()[1], view) for view in views), key=lambda pair: pair[0].offset)
    parts = [part for part, _ in seen]
    for axis in range(whole.ndim) if all(part.ndim == whole.ndim for part in parts) else ():
        pairs = zip(parts, slices(whole, parts, axis), strict=True)
        if sum(part.shape[axis] for part in parts) == whole.shape[axis] and all(
            x.is_same(y) for x, y in pairs
        ):
            return axis, [view for _, view in seen]
    return None
