"""Makes the nodes that every operator, and every gradient, is built from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorkit.core.dtypes import FLOATS, computing_dtype, fits
from tensorkit.core.errors import RangeError
from tensorkit.core.shape import Shape, broadcast_shapes
from tensorkit.core.spec import TensorSpec
from tensorkit.functional.formula import Formula
from tensorkit.functional.table import FORMULAS
from tensorkit.graph import node as nodes
from tensorkit.graph.trace import Value, windowed
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.operand import Operand

__all__ = [
    "aliased",
    "apply",
    "broadcast",
    "call",
    "convert",
    "copied",
    "dot",
    "filled",
    "fold",
    "multiply",
    "placeholder",
    "positions",
    "refuse_where",
    "spread",
    "stored",
    "swapped",
]

_COPY = dataclasses.replace(nodes.IDENTITY)


def convert(x: Value, dtype: str, operation: str = "cast") -> Value:
    """`x` as a tensor of `dtype`. A Python integer must fit it."""
    if isinstance(x.number, int) and dtype != "bool" and not fits(x.number, dtype):
        raise RangeError(f"{operation}: the integer {x.number} does not fit {dtype}")
    node = x.node
    if isinstance(node, nodes.Constant) and x.number is not None and fits(x.number, dtype):
        number = float(node.number) if dtype in FLOATS else int(node.number)
        return Value(nodes.Constant((), (), dtype, number, node.is_literal))
    if node.dtype == dtype:
        return Value(node)
    return Value(nodes.Map((node,), node.shape, dtype, nodes.IDENTITY))


def apply(formula: Formula, *operands: Value) -> Value:
    """`formula` of each element, with NumPy's broadcasting and promotion."""
    kinds = [each.node.dtype if each.number is None else each.number for each in operands]
    dtypes, result = formula.dtypes(kinds)
    shape = broadcast_shapes(formula.name, [each.node.shape for each in operands])
    inputs = tuple(convert(*pair, formula.name).node for pair in zip(operands, dtypes, strict=True))
    example: float | None = None
    if all(each.number is not None for each in operands):
        example = 0.0 if result in FLOATS else False if result == "bool" else 0
    return Value(nodes.Map(inputs, shape, result, formula), example)


def broadcast(x: Value, shape: Sequence[int], operation: str = "broadcast") -> Value:
    shape = tuple(shape)
    if broadcast_shapes(operation, [x.node.shape, shape]) != shape:
        raise ValueError(f"{operation}: cannot broadcast {x.node.shape} to {shape}")
    if shape == x.node.shape:
        return x
    return Value(nodes.Map((x.node,), shape, x.node.dtype, nodes.IDENTITY))


def fold(
    reducer: nodes.Reducer, x: Value, axes: Sequence[int], dtype: str, keepdims: bool
) -> Value:
    """`x` reduced over `axes`, which are distinct and counted from the front."""
    if not axes:
        return x if x.node.dtype == dtype else convert(x, dtype)
    extents = [1 if axis in axes else extent for axis, extent in enumerate(x.node.shape)]
    shape = tuple(extent for axis, extent in enumerate(extents) if keepdims or axis not in axes)
    return Value(nodes.Reduce((x.node,), shape, dtype, reducer, tuple(sorted(axes))))


def spread(reduced: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    """The result of a reduction over `axes` of `shape`, made ready to broadcast against it."""
    if reduced.ndim < len(shape) and tuple(axes) == tuple(range(len(axes))):
        return reduced
    kept: Value = reduced.reshape([1 if axis in axes else n for axis, n in enumerate(shape)])
    return kept


def stored(x: Value) -> Value:
    """`x`, computed once into memory rather than inside each kernel that uses it."""
    return windowed(x, lambda operand: operand)


def copied(x: Value) -> Value:
    """`x` as a node that can have a place of its own in memory."""
    return Value(nodes.Map((x.node,), x.node.shape, x.node.dtype, _COPY))


def aliased(x: Value) -> Value:
    """`x` as a node of its own, which costs nothing when the program runs."""
    return Value(nodes.Map((x.node,), x.node.shape, x.node.dtype, nodes.IDENTITY), x.number)


def filled(anchor: Value, number: int, shape: Sequence[int], dtype: str) -> Value:
    """A tensor of one number, in the trace of `anchor`."""
    return broadcast(convert(anchor.require_trace("filled").lift(number, "filled"), dtype), shape)


def placeholder(shape: Sequence[int], dtype: str) -> Value:
    """A tensor for a trace that is never run, or that puts another in its place first."""
    return Value(nodes.Argument((), tuple(shape), dtype, -1))


def swapped(x: Value) -> Value:
    """`x` with its last two axes swapped."""
    return windowed(x, Operand.swapped)


def _terms(a: Value, b: Value, dtype: str) -> Value:
    working = computing_dtype(dtype)
    return apply(FORMULAS["mul"], convert(a, working), convert(b, working))


def dot(
    a: Value, b: Value, axis: int, dtype: str, keepdims: bool, reducer: nodes.Reducer = nodes.SUM
) -> Value:
    """The sum of `a * b` along `axis`. One pass over a matrix is the best that a vector allows."""
    terms = _terms(a, b, dtype)
    return fold(reducer, terms, [axis % terms.ndim], dtype, keepdims)


def multiply(a: Value, b: Value, dtype: str) -> Value:
    """The product of two matrices, or stacks of them, whose inner sizes match."""
    left, right = a.node.shape, b.node.shape
    shape = Shape(*broadcast_shapes("matmul", [left[:-2], right[:-2]]), left[-2], right[-1])
    if left[-1] == 1:
        return convert(_terms(a, b, dtype), dtype)
    if right[-1] == 1:
        return dot(a, swapped(b), -1, dtype, keepdims=True)
    return Value(nodes.Product((a.node, b.node), tuple(shape), dtype))


def positions(shape: Sequence[int], axes: Sequence[int]) -> Value:
    """The index of each element among `axes`, in C order."""
    return Value(nodes.Positions((), tuple(Shape(shape)), "int64", tuple(axes)))


def call(
    name: str,
    inputs: Sequence[Value],
    specs: Sequence[TensorSpec],
    schedule: Callable[..., Iterable[Launch]],
    backward: Callable[..., Any] | None = None,
    *,
    is_lazy: bool = False,
) -> list[Value]:
    """The results of an operator that has its own kernels."""
    sources = tuple(each.node for each in inputs)
    node = nodes.Call(sources, (), "bool", name, tuple(specs), schedule, backward, is_lazy)
    return list(map(Value, node.with_results().results))


def refuse_where(
    condition: Value, witness: Value, error: Callable[[tuple[int, ...], Any], Exception]
) -> None:
    """Makes the program raise, before it writes any output, if `condition` is true anywhere.

    The exception is `error(index, value)`, for the first such index and `witness` there.
    """
    node = convert(condition, "bool").node
    check = nodes.Check((node,), node.shape, "bool", broadcast(witness, node.shape).node, error)
    condition.require_trace("refuse_where").checks.append(check)
