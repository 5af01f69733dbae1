"""`Value`, the tensor that stands in while a program is built, and the `Trace` that holds it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from tensorkit.core.arithmetic import Arithmetic
from tensorkit.core.arrays import check_array, detached
from tensorkit.core.cuda.memory import DeviceArray
from tensorkit.core.dtypes import dtype_name, number_dtype, numpy_dtype
from tensorkit.core.indexing import resolve_shape
from tensorkit.core.reshaping import Reshaping
from tensorkit.core.shape import Shape
from tensorkit.core.spec import TensorSpec
from tensorkit.core.views import unwrap
from tensorkit.graph.kinds import as_argument
from tensorkit.graph.node import Argument, Check, Constant, Node, View
from tensorkit.graph.tape import Extent, Recorded, Tape
from tensorkit.kernels.operand import Operand

__all__ = ["Trace", "Value", "active_trace", "current_trace", "windowed"]

current_trace: ContextVar[Trace | None] = ContextVar("current_trace", default=None)


class Trace:
    """The program being built: its arguments, the tensors that it captured, and its checks."""

    def __init__(self) -> None:
        self.arguments: list[Argument] = []
        self.captured: dict[int, tuple[Any, Value]] = {}
        # By `id`, the values that stand for tensors which are arguments already.
        self.aliases: dict[int, Value] = {}
        self.checks: list[Check] = []
        self.tape: Tape | None = None
        self.is_on_gpu = False

    @contextmanager
    def active(self) -> Iterator[None]:
        token = current_trace.set(self)
        try:
            yield
        finally:
            current_trace.reset(token)

    def mark(self) -> tuple[int, int]:
        return len(self.arguments), len(self.checks)

    def rewind(self, mark: tuple[int, int]) -> None:
        """Forgets the captures and the checks made since `mark`."""
        for _ in self.arguments[mark[0] :]:
            self.captured.popitem()
        del self.arguments[mark[0] :], self.checks[mark[1] :]

    def step(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function`, through the tape if one is recording."""
        if self.tape is not None and self.tape.is_recording:
            return self.tape.record(function, *arguments)
        return function(*arguments)

    def argument(self, example: Any) -> Value:
        """The next argument of the program, like `example`, which `as_argument` has given."""
        is_number = isinstance(example, int | float)
        dtype = number_dtype(example) if is_number else dtype_name(example.dtype)
        node = Argument((), () if is_number else tuple(example.shape), dtype, len(self.arguments))
        self.arguments.append(node)
        self.is_on_gpu |= type(unwrap(example)) is DeviceArray
        return Value(node, example if is_number else None)

    def lift(self, operand: Any, operation: str) -> Value:
        """`operand` as a value: a number becomes a constant, and a tensor is read at each call."""
        if isinstance(operand, Value):
            operand.require_trace(operation)
            return operand
        if isinstance(operand, np.generic):
            return Value(Constant((), (), dtype_name(operand.dtype, operation), operand.item()))
        if isinstance(operand, int | float):
            return Value(Constant((), (), number_dtype(operand), operand), operand)
        if id(operand) in self.aliases:
            return self.aliases[id(operand)]
        if id(operand) not in self.captured:
            array = as_argument(detached(operand), operation)
            check_array(unwrap(array), operation)
            self.captured[id(operand)] = operand, self.argument(array)
        return self.captured[id(operand)][1]


class Value(Arithmetic, Reshaping, Recorded):
    """A tensor inside `tk.compile` or a backward rule. It has a shape and a dtype, but no data.

    `number` is not `None` for what Python would hold as a number, which promotes by kind alone.
    It is then an example, true in its kind and, if an integer, in its sign and what holds it.
    """

    __slots__ = ("_trace", "node", "number")
    __array_ufunc__ = None
    __hash__ = object.__hash__

    def __init__(self, node: Node, number: float | None = None) -> None:
        self.node, self.number = node, number
        self._trace = current_trace.get()

    def require_trace(self, operation: str) -> Trace:
        trace = current_trace.get()
        if trace is None or trace is not self._trace:
            raise ValueError(
                f"{operation}: a traced value was kept after its function was traced; "
                "return it from the compiled function instead"
            )
        return trace

    def _step(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.require_trace(function.__name__.strip("_")).step(function, self, *arguments)

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents. In a compiled function they are symbolic, and usable in arithmetic."""
        shape: tuple[Any, ...] = self._step(_shape)
        return tuple.__new__(Shape, shape) if shape and type(shape[0]) is Extent else shape

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.node.dtype)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.node.dtype)

    @property
    def T(self) -> Any:
        return self._step(_reverse_axes)

    def reshape(self, *shape: Any) -> Any:
        return self._step(_reshape, shape)

    def __getitem__(self, index: Any) -> Any:
        return self._step(_index, index)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a traced value has no attribute {name!r}; use tensorkit's functions, such as "
            "Ops.sum_reduce, tk.mean and tk.cast"
        )

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "a traced value has no data until the compiled function runs, so it cannot become a "
            "bool, a number or a NumPy array; use tensorkit's operators, and Ops.if_then_else "
            "to choose"
        )

    __bool__ = __float__ = __int__ = __array__ = _refuse

    def __repr__(self) -> str:
        return f"<traced {self.node.dtype} tensor of shape {self.node.shape}>"


def active_trace() -> Trace:
    """For code that runs only while a program is built."""
    trace = current_trace.get()
    assert trace is not None
    return trace


def windowed(x: Value, window: Callable[[Operand], Operand | None]) -> Value:
    """The view of `x` that `window` takes of an operand."""
    example = window(x.node.in_c_order())
    assert example is not None
    return Value(View((x.node,), example.shape, x.node.dtype, window))


def _shape(x: Value) -> tuple[int, ...]:
    return x.node.shape


def _reverse_axes(x: Value) -> Value:
    return windowed(x, lambda operand: operand.permute(range(operand.ndim)[::-1]))


def _reshape(x: Value, arguments: Sequence[Any]) -> Value:
    shape = resolve_shape(arguments, x.node.shape)
    return x if shape == x.node.shape else windowed(x, lambda operand: operand.reshaped(shape))


def _index(x: Value, index: Any) -> Value:
    return windowed(x, lambda operand: operand[index])
