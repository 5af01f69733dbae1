"""`tk.grad` and `tk.value_and_grad`: compiled functions that give another's gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorkit.core.arguments import integer
from tensorkit.core.dtypes import FLOATS
from tensorkit.core.errors import DTypeError
from tensorkit.core.nesting import flatten, map_nested, unflatten
from tensorkit.graph.compiled import Compiled
from tensorkit.graph.gradient import gradients
from tensorkit.graph.kinds import is_tensor
from tensorkit.graph.primitives import aliased
from tensorkit.graph.trace import Value, active_trace

__all__ = ["grad", "value_and_grad"]


def _variable(operation: str, position: int, leaf: Any) -> Value:
    """A node of its own, so that other uses of the same tensor add nothing to its gradient."""
    trace = active_trace()
    x = trace.lift(leaf, operation) if is_tensor(leaf) or isinstance(leaf, float) else None
    if x is None or x.node.dtype not in FLOATS:
        found = type(leaf).__name__ if x is None else x.node.dtype
        raise DTypeError(f"{operation}: argument {position} must hold only floats, not {found}")
    return aliased(x)


def _slopes(operation: str, result: Any, variables: Sequence[Value]) -> list[Value]:
    trace = active_trace()
    if not (is_tensor(result) or isinstance(result, float)):
        raise ValueError(
            f"{operation}: the function must return one float, not a {type(result).__name__}; "
            "pass has_aux=True if it returns (value, anything else)"
        )
    result = trace.lift(result, operation)
    if result.node.shape or result.node.dtype not in FLOATS:
        raise ValueError(
            f"{operation}: the function must return a float of rank 0, not {result.node.dtype} of "
            f"shape {result.node.shape}; reduce it, or use backward"
        )
    found = gradients(operation, [result], [trace.lift(1.0, operation)], variables)
    return [Value(slope.node, x.number) for slope, x in zip(found, variables, strict=True)]


def _differentiate(
    operation: str,
    function: Callable[..., Any],
    argnums: int | tuple[int, ...],
    has_aux: bool,
    /,
    *given: Any,
    **keywords: Any,
) -> Any:
    trace, arguments = active_trace(), list(given)
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not all(-len(given) <= number < len(given) for number in numbers):
        raise ValueError(
            f"{operation}: argnums is {argnums}, but {len(given)} arguments came by position"
        )
    for position in {number % len(given) for number in numbers}:
        make = functools.partial(trace.step, _variable, operation, position)
        arguments[position] = map_nested(make, given[position])
    returned = function(*arguments, **keywords)
    if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise ValueError(f"{operation}: with has_aux the function must return a pair")
    variables, structure = flatten(map_nested(arguments.__getitem__, argnums))
    slopes = trace.step(_slopes, operation, returned[0] if has_aux else returned, variables)
    found = unflatten(structure, slopes)
    if operation == "value_and_grad":
        return returned, found
    return (found, returned[1]) if has_aux else found


def _compiled(operation: str, function: Any, argnums: Any, has_aux: bool) -> Compiled:
    if not callable(function):
        raise TypeError(f"{operation}: expected a function, not {type(function).__name__}")
    whole = functools.partial(integer, operation=operation, what="argnums")
    argnums = tuple(map(whole, argnums)) if isinstance(argnums, tuple | list) else whole(argnums)
    bound = functools.partial(_differentiate, operation, function, argnums, bool(has_aux))
    vars(bound)["__name__"] = f"{operation}({getattr(function, '__name__', 'function')})"
    vars(bound)["__module__"] = getattr(function, "__module__", __name__)
    return Compiled(bound)


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Compiled:
    """The compiled gradient of a function that returns one float, in reverse mode.

    It is with respect to the argument at `argnums`, or to each of several, and is nested as that
    argument is. With `has_aux` the function returns `(value, aux)`, and this `(gradient, aux)`.

    >>> import numpy as np
    >>> from tensorkit import Ops
    >>> grad(lambda x: Ops.sum_reduce(x * x))(np.array([1.0, 2.0]))
    array([2., 4.])
    """
    return _compiled("grad", function, argnums, has_aux)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Compiled:
    """As `grad`, but gives what the function returns and then the gradient, from one program."""
    return _compiled("value_and_grad", function, argnums, has_aux)
