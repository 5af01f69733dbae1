"""The native functions that take a warm call from its arguments to its result."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from tensorkit.core.alignment import ALIGN_BYTES
from tensorkit.functional.basic import at_most
from tensorkit.functional.expression import Expr, constant, convert, select
from tensorkit.kernels.cpu.host import HostBuilder
from tensorkit.kernels.cpu.objects import ArrayWord, Known, Objects

__all__ = ["FUNCTIONS", "Dispatch", "Warm"]

_C_ORDERED_AND_WRITABLE = 0x1 | 0x100 | 0x400


class Dispatch(NamedTuple):
    """What `dispatch` is bound to. A call whose key is not in `warm` goes to
    `cold(key, arguments, keywords)`, with `None` for a key or keywords that it does not have."""

    known: bytearray
    warm: dict[Hashable, Warm]
    cold: Callable[..., Any]
    most_inputs: int
    ints_by_value: bool
    # A context variable. While it is not `None`, no call is warm.
    diversion: Any


class Warm(NamedTuple):
    """All that a call does once its key is known."""

    # From the inputs and `out`, whether the call must take the cold way after all.
    is_stale: Callable[[Any, Any], bool] | None
    # What `run` reads after the inputs.
    captured: tuple[Any, ...]
    make: Callable[[], Any] | None
    run: Callable[[Any, Any], int]
    # Raises, given a status of `run` and what that read.
    refuse: Callable[[int, Any], None]
    # Is told of the `out` that was written.
    touch: Callable[[Any], None] | None
    # As `is_stale`, whatever the arguments.
    has_changed: Callable[[], bool] | None = None
    # The objects whose addresses are in the key.
    kept: Any = None


def _fields[Record: tuple[Any, ...]](h: HostBuilder, kind: type[Record], record: Expr) -> Any:
    names = kind._fields  # type: ignore[attr-defined]
    return kind(*(h.call("PyTuple_GetItem", record, i) for i in range(len(names))))


def dispatch(h: HostBuilder, self: Expr, given: Expr, keywords: Expr) -> None:
    """Follows CPython's convention of METH_VARARGS with METH_KEYWORDS."""
    own = _fields(h, Dispatch, self)
    objects = Objects(h, own.known)
    none = objects.known[Known.NONE]
    h.words(diversion := h.stack(1))[0] = 0
    h.return_if(h.call("PyContextVar_Get", own.diversion, 0, diversion, result="int32"))
    is_diverted = h.words(diversion)[0] != none
    objects.drop(h.words(diversion)[0])
    out, options = h.variable(none), h.variable(0)
    with h.when(keywords):
        found = h.call("PyDict_GetItem", keywords, objects.known[Known.OUT])
        out.value = select(found, found, none)
        options.value = select(h.call("PyDict_Size", keywords) > (found != 0), keywords, 0)
    count = at_most(h.call("PyTuple_Size", given), h.call("PyLong_AsLongLong", own.most_inputs))
    key, warm = h.variable(none), h.variable(0)
    with h.when(is_diverted):
        objects.own(none)
    with h.when(~is_diverted):
        by_value = h.call("PyLong_AsLongLong", own.ints_by_value)
        key.value = h.call("call_key", own.known, given, count, out.value, options.value, by_value)
        h.return_if(key.value == 0)
        warm.value = h.call("PyDict_GetItem", own.warm, key.value)
    with h.when(warm.value):
        # Another thread may drop the entry while this one runs it.
        held, inputs = objects.own(warm.value), h.call("PyTuple_GetSlice", given, 0, count)
        result = h.variable(0)
        with h.when(inputs):
            result.value = h.call("run_warm", own.known, held, inputs, out.value)
        objects.drop(held, inputs)
        with h.when(result.value != 1):
            objects.drop(key.value)
            h.return_if(True, result.value)
    returned = objects.apply(own.cold, key.value, given, select(keywords, keywords, none))
    objects.drop(key.value)
    h.return_if(True, returned)


def run_warm(h: HostBuilder, known: Expr, entry: Expr, inputs: Expr, out: Expr) -> None:
    """Gives a new reference to the result; or 0 with an error set; or 1 if the entry is stale."""
    objects, warm = Objects(h, known), _fields(h, Warm, entry)
    for check, *given in (warm.has_changed,), (warm.is_stale, inputs, out):
        with h.when(objects.is_given(check)):
            h.return_if((answer := objects.apply(check, *given)) == 0)
            is_stale = h.call("PyObject_IsTrue", answer, result="int32")
            objects.drop(answer)
            h.return_if(is_stale, 1)
    result = h.variable(out)
    with h.when(objects.is_given(out)):
        objects.own(out)
    with h.when(~objects.is_given(out)):
        result.value = objects.apply(warm.make)
        h.return_if(result.value == 0)
    arguments, status = h.call("PySequence_Concat", inputs, warm.captured), h.variable(0)
    with h.when(arguments):
        status.value = objects.apply(warm.run, arguments, result.value)
    # What the last step gave, which is null if it raised.
    last = h.variable(status.value)
    with h.when(status.value):
        is_refused = h.call("PyLong_AsLongLong", status.value) != 0
        with h.when(is_refused):
            last.value = objects.apply(warm.refuse, status.value, arguments)
            objects.drop(status.value)
        with h.when(~is_refused & objects.is_given(warm.touch)):
            last.value = objects.apply(warm.touch, out)
            objects.drop(status.value)
    objects.drop(arguments, last.value, select(last.value, 0, result.value))
    h.return_if(last.value, result.value)


def new_view(h: HostBuilder, known: Expr, parameters: Expr, count: Expr) -> None:
    """`new_view(allocate, dtype, shape)` is a C-ordered view that starts on the first aligned byte
    of the array `allocate()`. `shape` is bytes. It follows CPython's METH_FASTCALL convention."""
    objects, given = Objects(h, known), h.words(parameters)
    known_words, shape = objects.known, given[2]
    h.return_if((raw := objects.apply(given[0])) == 0)
    data = h.words(raw)[ArrayWord.DATA] + (ALIGN_BYTES - 1) & -ALIGN_BYTES
    axes = convert(h.call("PyBytes_Size", shape) >> 3, "int32"), h.call("PyBytes_AsString", shape)
    kinds = known_words[Known.NDARRAY], objects.own(given[1])
    flags = constant(_C_ORDERED_AND_WRITABLE, "int32")
    array = h.call(known_words[Known.NEW_ARRAY], *kinds, *axes, 0, data, flags, 0)
    with h.when(array == 0):
        objects.drop(raw)
        h.return_if(True)
    # This takes over the reference, and fails only for an array that has a base.
    h.call(known_words[Known.SET_BASE], array, raw, result="int32")
    view = h.call("PyType_GenericAlloc", known_words[Known.VIEW], 0)
    with h.when(view == 0):
        objects.drop(array)
        h.return_if(True)
    h.words(view)[known_words[Known.ARRAY_SLOT]] = array
    h.return_if(True, view)


FUNCTIONS = (dispatch, run_warm, new_view)
