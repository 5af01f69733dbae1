"""Whether a node keeps the leading axes of an input apart: the samples, or also their steps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Set

from tensorkit.graph.node import Join, Map, Node, Product, Reduce, Result, View, dependents

__all__ = ["keeps_apart", "rows_stay_apart", "sees_first_step"]


def _stays_within(view: View, count: int, size: int) -> bool:
    """Whether each index of the first `count` axes sees only its first `size` elements."""
    whole, seen = view.example()
    axes = list(zip(seen.shape, seen.strides, strict=True))
    reach = [(extent - 1) * stride for extent, stride in axes[count:]]
    first, last = (seen.offset + sum(end(x, 0) for x in reach) for end in (min, max))
    pairs = zip(axes[:count], whole.strides, strict=False)
    is_even = all(extent == 1 or stride == own for (extent, stride), own in pairs)
    return is_even and 0 <= first <= last < size


def sees_first_step(node: Node) -> bool:
    """Whether it is a view of no more than the first step of each sample."""
    shape = node.inputs[0].shape
    if not isinstance(node, View) or node.shape[:1] != shape[:1]:
        return False
    return _stays_within(node, 1, math.prod(shape[2:]))


def keeps_apart(node: Node, index: int, count: int) -> bool:
    """Whether what `node` has at an index of its first `count` axes needs, of input number `index`,
    only what that has at the same index. Of an operator with its own kernels nothing is known."""
    source = node.inputs[index]
    if isinstance(node, Result):
        return True
    if isinstance(node, Join):
        return node.axis >= count
    if len(source.shape) < count or source.shape[:count] != node.shape[:count]:
        return False
    if isinstance(node, Reduce):
        return min(node.axes) >= count
    if isinstance(node, View):
        return _stays_within(node, count, math.prod(source.shape[count:]))
    if len(source.shape) != len(node.shape):
        return False
    return isinstance(node, Map) or (isinstance(node, Product) and count + index < len(node.shape))


def rows_stay_apart(sources: Set[Node], roots: Iterable[Node]) -> bool:
    """Whether all that lies between the two keeps the rows of the sources apart."""
    between = dependents(sources, roots)
    return all(
        keeps_apart(node, index, 1)
        for node in between
        for index, source in enumerate(node.inputs)
        if source in between or source in sources
    )
