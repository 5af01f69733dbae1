"""`tk.compile`: a Python function of tensors, traced once and run as one program."""

from __future__ import annotations

import copy
import functools
import time
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from tensorkit.core.nesting import flatten, static_key, unflatten
from tensorkit.graph.function import Function
from tensorkit.graph.kinds import is_tensor
from tensorkit.graph.reach import Reach
from tensorkit.graph.tape import StaleError, Tape
from tensorkit.graph.trace import Value, active_trace, current_trace
from tensorkit.graph.watch import Watch

__all__ = ["Compiled", "compile"]

_MAX_TAPES = 64


class _Static:
    """An argument that is neither a tensor nor a number. An unhashable one counts by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._key: Hashable = hash(key := static_key(value)), key
        except TypeError:
            self._key = id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


@dataclass(eq=False)
class _Recording:
    signature: Hashable
    tape: Tape
    statics: list[Any]


class Compiled(Function):
    """What `tk.compile` gives. Call it as the function itself, or with `out=`."""

    _ints_by_value = True

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(getattr(function, "__name__", type(function).__name__), self._replay)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._recordings: list[_Recording] = []
        self._watch, self._traced_since = Watch(Reach(())), 0

    def _parts(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self._function,), {}

    def __deepcopy__(self, memo: Any) -> Compiled:
        """A compiled method belongs to the copy of its object."""
        if isinstance(self._function, types.FunctionType):
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._parts(), memo))
        return twin

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _refresh(self) -> bool:
        if has_changed := self._watch.has_changed():
            self._forget()
        return has_changed

    def _forget(self) -> None:
        self._recordings = []
        super()._forget()

    def _call(
        self, given: tuple[Any, ...], out: Any, given_options: dict[str, Any], key: Hashable = None
    ) -> Any:
        if current_trace.get() is not None and out is None:
            return self._function(*given, **given_options)
        return super()._call(given, out, given_options, key)

    def _bind(
        self, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Tensors and numbers, wherever they are nested, are inputs. All else is one option."""
        self._refresh()
        if not options and all(map(_is_input, arguments)):
            return arguments, options
        leaves, structure = flatten((arguments, options))
        statics = tuple(None if _is_input(leaf) else _Static(leaf) for leaf in leaves)
        return tuple(filter(_is_input, leaves)), {"layout": _Static((structure, statics))}

    def _replay(self, *values: Value, layout: _Static | None = None) -> Any:
        trace = active_trace()
        # The plan is for these very ints, so the trace may treat them as it does extents.
        values = tuple(
            trace.lift(each.number, self.name) if isinstance(each.number, int) else each
            for each in values
        )
        signature = layout, tuple(map(_kind, values))
        for recording in self._recordings[::-1]:
            if recording.signature == signature:
                mark = trace.mark()
                try:
                    return recording.tape.replay(values)
                except StaleError:
                    trace.rewind(mark)
        return self._record(values, layout, signature)

    def _record(
        self, values: tuple[Value, ...], layout: _Static | None, signature: Hashable
    ) -> Any:
        trace = active_trace()
        if not self._recordings:
            self._traced_since = time.monotonic_ns()
        tape, outer = Tape(values), trace.tape
        inputs = iter([_as_python(tape, each) for each in values])
        structure, statics = layout.value if layout else (None, ())
        leaves = [next(inputs) if each is None else each.value for each in statics]
        arguments, keywords = unflatten(structure, leaves) if layout else (inputs, {})
        trace.tape = tape
        try:
            returned = tape.finish(self._function(*arguments, **keywords))
        finally:
            trace.tape = outer
        results = flatten(returned)[0]
        if not results or any(each is None for each in results):
            raise ValueError(
                f"{self.name}: a compiled function must return tensors, not {returned!r}"
            )
        if len(self._recordings) >= _MAX_TAPES:
            self._forget()
        self._recordings.append(
            _Recording(signature, tape, [each.value for each in statics if each])
        )
        recordings = list(self._recordings)
        roots = [self._function, *(value for each in recordings for value in each.statics)]
        traces = [each.tape.constants() for each in recordings]
        self._watch = Watch(Reach(roots), traces, self._watch, self._traced_since)
        return returned


def _is_input(argument: Any) -> bool:
    return type(argument) in (bool, int, float) or is_tensor(argument)


def _kind(value: Value) -> Hashable:
    flag = value.number if isinstance(value.number, bool) else None
    return value.node.dtype, value.ndim, value.number is None, flag


def _number(value: Value) -> float | None:
    return value.number


def _as_python(tape: Tape, value: Value) -> Any:
    """What the function sees: a bool as itself, an int as an extent, and all else as traced."""
    if isinstance(value.number, bool):
        return value.number
    return tape.record(_number, value) if isinstance(value.number, int) else value


def compile(function: Callable[..., Any]) -> Compiled:
    """Traces a function of tensors, and fuses its elementwise work and reductions.

    Extents and int arguments are symbolic, and floats are run-time values, so new sizes and numbers
    do not compile anything. Arrays from outside the function are read at each call.

    >>> import numpy as np
    >>> from tensorkit import Ops
    >>> @compile
    ... def distance(x, y):
    ...     return Ops.sqrt(Ops.sum_reduce((x - y) ** 2))
    >>> distance(np.array([3.0, 0.0]), np.array([0.0, 4.0]))
    array(5.)
    """
    if not callable(function):
        raise TypeError(f"compile: expected a function, not {type(function).__name__}")
    return Compiled(function)
