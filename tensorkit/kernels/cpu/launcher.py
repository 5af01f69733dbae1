"""The two native functions that Python calls, which make a warm call cost well under 1 µs.

`describe(inputs, out, ints_by_value)` gives bytes that two calls share only if the same program
serves both, or `None` if an argument is not an array, a view, a float or an int.
`run(table, workspace, inputs, out, times=1)` runs a `Program`. `out` is `None`, one tensor or a
tuple.

Both follow CPython's METH_FASTCALL convention, and read arrays through NumPy 2's C ABI.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum

from tensorkit.core.dtypes import INTEGER_RANGE
from tensorkit.functional.basic import at_least, at_most, bits
from tensorkit.functional.expression import Expr, convert, select
from tensorkit.kernels.cpu.frame import Frame
from tensorkit.kernels.cpu.host import HostBuilder
from tensorkit.kernels.language import Tensor

__all__ = ["FUNCTIONS", "MAX_ARGUMENTS", "MAX_BASES", "STACK_WORKSPACE", "Known"]

# The most tensors that `describe` takes, and that `run` does.
MAX_ARGUMENTS = 1024
MAX_BASES = 8192
# In bytes: the workspace of a call that brings none.
STACK_WORKSPACE = 32 * 1024
_KEY_WORDS = 16 * MAX_ARGUMENTS
_MAX_NUMPY_RANK = 64
_HEAD = object.__basicsize__ // 8


class Known(IntEnum):
    """The words of the bytes object that both functions get as `self`."""

    NDARRAY = 0
    DEVICE_ARRAY = 1
    VIEW = 2
    FLOAT = 3
    INT = 4
    BOOL = 5
    TUPLE = 6
    NONE = 7
    ARRAY_SLOT = 8  # Which word of a view holds its array.
    POOL = 9


class _Array(IntEnum):
    """Words of PyArrayObject. The rank and the flags are C ints."""

    DATA = _HEAD
    RANK = _HEAD + 1
    SHAPE = _HEAD + 2
    STRIDES = _HEAD + 3
    DTYPE = _HEAD + 5
    FLAGS = _HEAD + 6


# Words of PyArray_Descr: the kind, byte order and type number; and the item size.
_DTYPE_IDENTITY, _DTYPE_ITEMSIZE = _HEAD + 1, _HEAD + 3
_ALIGNED_OR_WRITABLE = 0x100 | 0x400
_ON_GPU = 0x800


def _type_of(h: HostBuilder, value: Expr) -> Expr:
    kind: Expr = h.words(value)[_HEAD - 1]
    return kind


class _Arguments:
    """The inputs of a call, then its outputs."""

    def __init__(self, h: HostBuilder, known: Tensor, inputs: Expr, out: Expr) -> None:
        self._h, self._known, self._inputs, self._out = h, known, inputs, out
        self.out_is_tuple = _type_of(h, out) == known[Known.TUPLE]
        self.inputs: Expr = h.call("PyTuple_Size", inputs)
        outputs = h.variable(out != known[Known.NONE], "int64")
        with h.when(self.out_is_tuple):
            outputs.value = h.call("PyTuple_Size", out)
        self.count = self.inputs + outputs.value

    def __iter__(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A loop over each one's position, type, and the object, or its array if it is a view."""
        h = self._h
        for position in h.range(self.count):
            value, is_input = h.variable(self._out), position < self.inputs
            with h.when(is_input | self.out_is_tuple):
                holder = select(is_input, self._inputs, self._out)
                value.value = h.call("PyTuple_GetItem", holder, position - ~is_input * self.inputs)
            kind = _type_of(h, value.value)
            with h.when(kind == self._known[Known.VIEW]):
                array = h.words(value.value)[self._known[Known.ARRAY_SLOT]]
                value.value = select(array, array, value.value)
            yield position, kind, value.value


def _is_integer(known: Tensor, kind: Expr) -> Expr:
    return (kind == known[Known.INT]) | (kind == known[Known.BOOL])  # type: ignore[no-any-return]


def describe(h: HostBuilder, self: Expr, parameters: Expr, count: Expr) -> None:
    known, given = h.words(h.call("PyBytes_AsString", self)), h.words(parameters)
    arguments = _Arguments(h, known, given[0], given[1])
    key, length = h.stack(_KEY_WORDS), h.variable(0)
    first, low, high = (h.scratch(MAX_ARGUMENTS, "int64") for _ in range(3))
    overflow = h.stack(1)

    def add(*words: Expr) -> None:
        for word in words:
            h.words(key)[length.value] = word
            length.value += 1

    def give_up_if(condition: Expr) -> None:
        with h.when(condition):
            h.call("Py_IncRef", known[Known.NONE], result=None)
            h.return_if(True, known[Known.NONE])

    give_up_if(arguments.count > MAX_ARGUMENTS)
    add(arguments.inputs * 2 + arguments.out_is_tuple)
    for position, kind, value in arguments:
        give_up_if(length.value > _KEY_WORDS - 2 * _MAX_NUMPY_RANK - 8)
        add(kind)
        low[position] = high[position] = 0
        is_on_gpu = _type_of(h, value) == known[Known.DEVICE_ARRAY]
        is_array = is_on_gpu | (_type_of(h, value) == known[Known.NDARRAY])
        is_number = _is_integer(known, kind) | (kind == known[Known.FLOAT])
        give_up_if(~(is_array | (is_number & (position < arguments.inputs))))
        with h.when(_is_integer(known, kind)):
            number = h.call("PyLong_AsLongLongAndOverflow", value, overflow)
            give_up_if(h.words(overflow, "int32")[0] != 0)
            # Unless the value itself counts, only which dtypes hold it does, and its sign.
            kinds = convert(number < 0, "int64")
            for span in INTEGER_RANGE.values():
                kinds = 2 * kinds + ((number >= span[0]) & (number <= span[-1]))
            add(select(given[2] == known[Known.NONE], kinds, number))
        with h.when(is_array):
            array, ints = h.words(value), h.words(value, "int32")
            rank, dtype = ints[2 * _Array.RANK], h.words(array[_Array.DTYPE])
            flags = ints[2 * _Array.FLAGS] & _ALIGNED_OR_WRITABLE | select(is_on_gpu, _ON_GPU, 0)
            add(rank | flags, dtype[_DTYPE_IDENTITY])
            first[position] = data = array[_Array.DATA]
            start, end = h.variable(data), h.variable(data + dtype[_DTYPE_ITEMSIZE])
            is_empty = h.variable(False)
            for axis in h.range(rank):
                extent = h.words(array[_Array.SHAPE])[axis]
                stride = h.words(array[_Array.STRIDES])[axis]
                add(extent, stride)
                start.value += at_most((extent - 1) * stride, 0)
                end.value += at_least((extent - 1) * stride, 0)
                is_empty.value |= extent == 0
            with h.when(~is_empty.value):
                low[position], high[position] = start.value, end.value

    # Where an output's span meets another's, their distance decides which elements they share.
    for output in h.range(arguments.inputs, arguments.count):
        for other in h.range(output):
            with h.when((low[other] < high[output]) & (low[output] < high[other])):
                give_up_if(length.value > _KEY_WORDS - 3)
                add(-output - 1, other, first[other] - first[output])
    h.return_if(True, h.call("PyBytes_FromStringAndSize", key, 8 * length.value))


def run(h: HostBuilder, self: Expr, parameters: Expr, count: Expr) -> None:
    known, given = h.words(h.call("PyBytes_AsString", self)), h.words(parameters)
    frame, numbers = h.stack(Frame.BASES + 1 + MAX_BASES), h.stack(MAX_BASES + 1)
    words = h.words(frame)
    words[Frame.STOP] = words[Frame.INTERRUPTED] = words[Frame.THREAD_STATE] = 0
    words[Frame.TRIAL] = words[Frame.THREAD] = 0
    words[Frame.ROOT], words[Frame.BASES] = frame, h.stack(STACK_WORKSPACE // 8)
    words[Frame.SHOULD_STOP] = h.address_of("should_stop")
    words[Frame.SPREAD], words[Frame.POOL] = h.address_of("spread"), known[Known.POOL]
    with h.when(given[1] != known[Known.NONE]):
        words[Frame.BASES] = h.words(given[1])[_Array.DATA]

    # A number is passed as a tensor of rank 0 that lives on the stack.
    for position, kind, value in _Arguments(h, known, given[2], given[3]):
        base = h.variable(numbers + 8 * position)
        with h.when(_type_of(h, value) == known[Known.NDARRAY]):
            base.value = h.words(value)[_Array.DATA]
        with h.when(kind == known[Known.FLOAT]):
            h.words(numbers)[position] = bits(h.call("PyFloat_AsDouble", value, result="float64"))
        with h.when(_is_integer(known, kind)):
            h.words(numbers)[position] = h.call("PyLong_AsLongLong", value)
        words[Frame.BASES + 1 + position] = base.value

    table = h.call("PyBytes_AsString", given[0])
    times, status = h.variable(1), h.variable(0)
    with h.when(count > 4):
        times.value = h.call("PyLong_AsLongLong", given[4])
    began = h.variable(0)
    with h.when(times.value > 1):
        h.call("leave_python", frame)
        began.value = h.ticks()
    with h.repeat():
        h.leave_if((times.value < 1) | (status.value != 0))
        times.value -= 1
        status.value = h.call("run_table", frame, table)
        with h.when(times.value > 0):
            h.call("try_alone", frame, began.value)
            began.value = h.ticks()
    with h.when(words[Frame.THREAD_STATE]):
        h.call("PyEval_RestoreThread", words[Frame.THREAD_STATE], result=None)
    h.return_if(words[Frame.INTERRUPTED])
    h.return_if(True, h.call("PyLong_FromLongLong", status.value))


FUNCTIONS = (describe, run)
