"""Reverse-mode gradients of a traced graph, from each node's own rule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorkit.core.dtypes import FLOATS, computing_dtype
from tensorkit.functional.expression import select
from tensorkit.functional.formula import Formula
from tensorkit.functional.table import ATTAINS, FORMULAS
from tensorkit.graph import primitives
from tensorkit.graph.joining import joined, tiling
from tensorkit.graph.node import (
    IDENTITY,
    SUM,
    Call,
    Map,
    Node,
    Product,
    Reduce,
    Result,
    View,
    ancestors,
)
from tensorkit.graph.schedules.elementwise import copy
from tensorkit.graph.trace import Value, windowed
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.operand import Operand

__all__ = ["gradients", "zeros_like"]

_ADD = FORMULAS["add"]
_SHARE = Formula("share", lambda ties, grad, count: select(ties, grad / count, 0))


def gradients(
    operation: str, results: Sequence[Value], grads: Sequence[Value], inputs: Sequence[Value]
) -> list[Value]:
    """The gradient of each of `inputs`, which are floats, given `grads` of the `results`.

    The inputs count as independent, even where one is computed from another. Every use of an
    input adds to its gradient, so one that may also serve as something else must be `aliased`.
    """
    wanted = [each.node for each in inputs]
    if len(grads) != len(results):
        raise ValueError(f"{operation}: got {len(grads)} gradients for {len(results)} results")
    ends, active = set(wanted), set(wanted)
    order = ancestors((each.node for each in results), ends)
    for node in order:
        if (node.dtype in FLOATS or isinstance(node, Call)) and active.intersection(node.inputs):
            active.add(node)
    totals: dict[Node, Value] = {}
    slopes: dict[Node, Value] = {}
    viewed: defaultdict[Node, list[View]] = defaultdict(list)

    def add(node: Node, grad: Value | None) -> None:
        if node in active and grad is not None:
            grad = _fitted(grad, node)
            totals[node] = primitives.apply(_ADD, totals[node], grad) if node in totals else grad

    for result, grad in zip(results, grads, strict=True):
        add(result.node, primitives.broadcast(grad, result.node.shape, operation))
    for node in reversed(order):
        for part in _of_views(viewed.pop(node, []), totals):
            add(node, part)
        if node in ends and node in totals:
            slopes[node] = totals.pop(node)
        elif isinstance(node, Call) and any(each in totals for each in node.results):
            for source, share in zip(node.inputs, _of_call(node, totals), strict=True):
                add(source, share)
        elif node in totals and not isinstance(node, Result):
            for index, source in enumerate(node.inputs):
                if source in active and isinstance(node, View):
                    viewed[source].append(node)
                elif source in active:
                    add(source, _of_input(node, index, totals[node]))
    return [slopes[node] if node in slopes else zeros_like(node, results[0]) for node in wanted]


def zeros_like(like: Node, anchor: Value) -> Value:
    return primitives.filled(anchor, 0, like.shape, like.dtype)


def _fitted(grad: Value, node: Node) -> Value:
    """`grad` summed over the axes along which `node` was broadcast, in the dtype of `node`."""
    extra = grad.ndim - len(node.shape)
    padded = (1,) * extra + node.shape
    axes = [a for a, extent in enumerate(grad.node.shape) if a < extra or extent != padded[a]]
    total = primitives.fold(SUM, grad, axes, node.dtype, keepdims=len(axes) != extra)
    fitted: Value = primitives.convert(total, node.dtype).reshape(node.shape)
    return fitted


def _of_input(node: Node, index: int, grad: Value) -> Value | None:
    source = node.inputs[index]
    if isinstance(node, Map):
        if node.formula is IDENTITY:
            return grad
        known = (*node.inputs, node)
        rule = node.formula.gradient(index, tuple(each.dtype for each in known))
        if isinstance(rule, bool):
            return grad if rule else None
        operands = (grad.node, *(known[position] for position in rule[1]))
        return Value(Map(operands, node.shape, node.dtype, rule[0]))
    if isinstance(node, Product):
        return _of_factor(node, index, grad)
    assert isinstance(node, Reduce)
    grad = primitives.spread(grad, source.shape, node.axes)
    if node.reducer.adds:
        return primitives.broadcast(grad, source.shape)
    # The largest or smallest elements share the gradient equally.
    extreme = primitives.spread(Value(node), source.shape, node.axes)
    ties = primitives.apply(ATTAINS, Value(source), extreme)
    count = primitives.fold(SUM, ties, node.axes, computing_dtype(node.dtype), keepdims=True)
    return primitives.apply(_SHARE, ties, grad, count)


def _of_factor(node: Product, index: int, grad: Value) -> Value:
    a, b = map(Value, node.inputs)
    if index == 0:
        return primitives.multiply(grad, primitives.swapped(b), node.dtype)
    if b.ndim == 2:
        # One product over all the rows of a stack, rather than a stack of products to add up.
        a, grad = a.as_flat_matrix(), grad.as_flat_matrix()
    return primitives.multiply(primitives.swapped(a), grad, node.dtype)


def _of_views(views: Sequence[View], totals: dict[Node, Value]) -> list[Value]:
    """The shares that one tensor gets from its views."""
    if len(views) > 1 and (found := tiling(views)):
        return [joined([totals[view] for view in found[1]], found[0], views[0].dtype)]
    return [_of_view(view, totals[view]) for view in views]


def _of_view(node: View, grad: Value) -> Value:
    source, seen = node.example()
    if seen.size == source.size and min(seen.strides, default=0) >= 0:
        # It only rearranges, so another view undoes it.
        order = sorted(range(seen.ndim), key=lambda axis: -seen.strides[axis])
        restored: Value = windowed(grad, lambda operand: operand.permute(order)).reshape(
            source.shape
        )
        return restored

    def schedule(grad: Operand, out: Operand) -> Iterator[Launch]:
        whole = out if node.window(out) else Operand.temporary(out.shape, out.dtype)
        window = node.window(whole)
        assert window is not None
        if window.size < whole.size:
            yield copy(0, whole)
        yield copy(grad, window)
        if whole is not out:
            yield copy(whole, out)

    return primitives.call("view_gradient", [grad], [Value(node.inputs[0]).spec], schedule)[0]


def _of_call(node: Call, totals: dict[Node, Value]) -> Sequence[Value | None]:
    if node.backward is None:
        raise ValueError(
            f"{node.name}: has no backward rule; gradients are of first order, and an operator "
            "of your own needs backward="
        )
    inputs, results = [list(map(Value, nodes)) for nodes in (node.inputs, node.results)]
    grads = [
        totals.get(each) if node.is_lazy or each in totals else zeros_like(each, results[0])
        for each in node.results
    ]
    grad, result = (each[0] if len(each) == 1 else tuple(each) for each in (grads, results))
    found = node.backward(grad, *inputs, result)
    found = found if isinstance(found, tuple | list) else (found,)
    if len(found) != len(inputs):
        raise ValueError(
            f"{node.name}: its backward rule gave {len(found)} gradients for {len(inputs)} inputs"
        )
    for source, each in zip(node.inputs, found, strict=True):
        if each is not None and not (
            isinstance(each, Value) and _covers(each.node.shape, source.shape)
        ):
            raise ValueError(
                f"{node.name}: its backward rule gave {each!r} for an input of shape "
                f"{source.shape}; it must give None, or compute that shape with operators"
            )
    return found


def _covers(shape: tuple[int, ...], own: tuple[int, ...]) -> bool:
    """Whether a tensor of shape `own` broadcasts to `shape`."""
    pairs = zip(reversed(shape), reversed(own), strict=False)
    return len(shape) >= len(own) and all(mine in (1, extent) for extent, mine in pairs)
