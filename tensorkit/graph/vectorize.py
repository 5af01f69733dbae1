"""Turns the graph of one case into that of many, which lie along a new first axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from tensorkit.core.spec import TensorSpec
from tensorkit.graph import primitives
from tensorkit.graph.joining import joined
from tensorkit.graph.node import Call, Join, Map, Node, Product, Reduce, Result, View, ancestors
from tensorkit.graph.trace import Value
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.loop import Loop, Window, add_window
from tensorkit.kernels.operand import Operand

__all__ = ["stacked_view", "vectorized"]

_CASE_NANOSECONDS = 1000


def vectorized(results: Sequence[Value], stacks: Mapping[Value, Value]) -> list[Value]:
    """The `results` for each entry of the `stacks`, which take the place of their keys."""
    made = {one.node: many.node for one, many in stacks.items()}
    count = next(iter(made.values())).shape[0]
    for node in ancestors(each.node for each in results):
        if node in made or isinstance(node, Result) or made.keys().isdisjoint(node.inputs):
            continue
        if isinstance(node, Call):
            made.update(zip(node.results, _stacked_call(node, made, count), strict=True))
        else:
            made[node] = _stacked(node, made, (count, *node.shape))
    return [
        primitives.broadcast(Value(made.get(each.node, each.node)), (count, *each.node.shape))
        for each in results
    ]


def stacked_view(view: View, stack: Node) -> View:
    """`view` of each entry of `stack`."""
    shape = stack.shape[0], *view.shape

    def window(many: Operand) -> Operand | None:
        one = view.window(many.with_layout(many.shape[1:], many.strides[1:]))
        return one and one.with_layout(shape, (many.strides[0], *one.strides))

    return View((stack,), shape, view.dtype, window)


def _stacked(node: Node, made: Mapping[Node, Node], shape: tuple[int, ...]) -> Node:
    if isinstance(node, Reduce):
        axes = tuple(axis + 1 for axis in node.axes)
        return dataclasses.replace(node, inputs=(made[node.inputs[0]],), shape=shape, axes=axes)
    if isinstance(node, View):
        return stacked_view(node, made[node.inputs[0]])
    assert isinstance(node, Map | Product)

    def aligned(source: Node) -> Node:
        padding = (1,) * (len(node.shape) - len(source.shape))
        padded: Node = Value(made[source]).reshape(shape[0], *padding, *source.shape).node
        return padded

    inputs = tuple(aligned(each) if each in made else each for each in node.inputs)
    return dataclasses.replace(node, inputs=inputs, shape=shape)


def _stacked_call(call: Call, made: Mapping[Node, Node], count: int) -> list[Node]:
    """Nothing is known of an operator's axes, so its kernels run once for each case."""
    inputs = [Value(made.get(each, each)) for each in call.inputs]
    if isinstance(call, Join):
        shapes = [(count, *each.shape) for each in call.inputs]
        parts = list(map(primitives.broadcast, inputs, shapes))
        return [joined(parts, call.axis + 1, call.specs[0].dtype_name).node]
    is_stacked = [each in made for each in call.inputs] + [True] * len(call.specs)

    def schedule(*operands: Operand | None) -> Iterator[Launch]:
        windows: list[Window] = []
        inside = [
            x and add_window(windows, Window(x[0], x.strides[0]) if stacked else Window(x))
            for x, stacked in zip(operands, is_stacked, strict=True)
        ]
        yield Loop([list(call.schedule(*inside))], windows, count, 1, _CASE_NANOSECONDS * count)

    specs = [TensorSpec((count, *spec.shape), spec.dtype_name) for spec in call.specs]
    results = primitives.call(call.name, inputs, specs, schedule, is_lazy=call.is_lazy)
    return [each.node for each in results]
