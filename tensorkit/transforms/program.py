"""Runs a chain of formulas as one program, which all chains of the same form share."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.dtypes import FLOATS, computing_dtype, float_dtype, promote
from tensorkit.core.errors import DTypeError
from tensorkit.core.shape import Shape
from tensorkit.core.views import unwrap
from tensorkit.graph.entry import touch
from tensorkit.graph.function import Function
from tensorkit.graph.kinds import Deviceless, as_arguments, as_output
from tensorkit.graph.primitives import broadcast, convert
from tensorkit.graph.trace import Value, active_trace

__all__ = ["Stage", "program", "run"]

# A formula, the number of operands that it takes after the data, and its options.
type Stage = tuple[Callable[..., Any], int, tuple[Hashable, ...]]


class _Chain(Function):
    """Each stage rounds to the dtype of the result, so fusing stages changes no bit."""

    def __init__(self, name: str, stages: tuple[Stage, ...], out_dtype: str) -> None:
        def build(data: Value, *operands: Value) -> Value:
            dtype = float_dtype(data.dtype.name)
            if data.dtype.name not in FLOATS and out_dtype in FLOATS:
                dtype = out_dtype
            x, rest = data, iter(operands)
            for formula, count, options in stages:
                # float32 cannot hold every int32.
                wide = computing_dtype(promote([x.dtype.name, dtype]))
                own = [convert(each, wide) for each in itertools.islice(rest, count)]
                x = formula(convert(x, wide), *own, *options)
                x = broadcast(convert(x, dtype), data.shape, name)
            return convert(x, dtype)

        super().__init__(name, build)

    def _arguments(self, inputs: Sequence[Any], outputs: Any, others: Any = ()) -> tuple[Any, ...]:
        return super()._arguments(inputs if others else _following(inputs), outputs, others)

    def _traced(self, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        trace = active_trace()
        inputs = trace.lift(inputs[0], self.name), *inputs[1:]
        # On the CPU they stay plain arrays, which a warm call reads faster.
        return super()._traced(_following(inputs) if trace.is_on_gpu else inputs, options)

    def _admit(self, arguments: Sequence[Any], outputs: Sequence[Array] | None) -> None:
        for out in outputs or ():
            if out.dtype.name not in FLOATS:
                raise DTypeError(
                    f"{self.name}: cannot write its result over {out.dtype.name} data; "
                    "pass an out= of a float dtype"
                )
            if not out.flags.writeable:
                raise ValueError(
                    f"{self.name}: cannot write its result over read-only data; "
                    "pass an out= that is writable"
                )


def _following(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """A transform has no device, so its operands follow the data, which comes first."""
    operands = (x.view(Deviceless) if type(x) is np.ndarray and x.ndim else x for x in inputs[1:])
    return *inputs[:1], *operands


@functools.lru_cache(maxsize=256)
def program(name: str, stages: tuple[Stage, ...], out_dtype: Hashable = None) -> Function:
    """The function of the data and all operands. Integer data takes `out_dtype`, of any library."""
    return _Chain(name, stages, str(out_dtype).rpartition(".")[2])


def run(
    name: str,
    stages: tuple[Stage, ...],
    operands: Sequence[Any],
    data: Any,
    dims: Sequence[int] | None,
    out: Any,
) -> Any:
    """`Transform.apply` for a chain of stages."""
    if data is None or (out is None and isinstance(data, (list, tuple))):
        raise DTypeError(f"{name}: a {type(data).__name__} has no memory to transform in place")
    if out is None:
        function, out = program(name, stages), data
    else:
        function = program(name, stages, getattr(out, "dtype", None))
    if dims is None:
        return function(data, *operands, out=out)
    target = unwrap(as_output(out, name))
    source = target if out is data else np.asanyarray(unwrap(*as_arguments([data], name, target)))
    shape = Shape(dims)
    if source.size != shape.size:
        raise ValueError(
            f"{name}: dims {tuple(shape)} hold {shape.size} elements, but the data has shape "
            f"{source.shape}"
        )
    if target.shape not in (source.shape, shape):
        raise ValueError(
            f"{name}: out has shape {target.shape}; it must have that of the data, {source.shape}, "
            f"or dims, {tuple(shape)}"
        )
    shaped = _shaped(name, target, shape)
    function(shaped if source is target else _shaped(name, source, shape), *operands, out=shaped)
    touch(out)
    return out


def _shaped(name: str, array: Array, shape: Shape) -> Array:
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        raise ValueError(
            f"{name}: shape {array.shape} with strides {array.strides} cannot be viewed as dims "
            f"{tuple(shape)}; pass flat or contiguous data"
        ) from None
