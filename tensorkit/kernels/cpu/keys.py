"""The native functions that sum a call up as bytes, which two calls share only if the same program
serves both.

`describe(inputs, out, ints_by_value)` gives them to Python, or `None` if an argument is not an
array, a view, a float or an int. `call_key` also reads options and PyTorch's tensors.
"""

from __future__ import annotations

from tensorkit.core.dtypes import INTEGER_RANGE
from tensorkit.functional.basic import at_least, at_most, bits
from tensorkit.functional.expression import Expr, Scalar, convert, select
from tensorkit.kernels.cpu.host import HostBuilder
from tensorkit.kernels.cpu.objects import HEAD, ArrayWord, Known, Objects, TensorWord
from tensorkit.kernels.language import Tensor

__all__ = ["FUNCTIONS", "MAX_ARGUMENTS"]

MAX_ARGUMENTS = 1024
_KEY_WORDS = 16 * MAX_ARGUMENTS
_MAX_NUMPY_RANK = 64
_MAX_NESTING = 4
# Words of PyArray_Descr: the kind, byte order and type number; and the item size.
_DTYPE_IDENTITY, _DTYPE_ITEMSIZE = HEAD + 1, HEAD + 3
_ALIGNED_OR_WRITABLE = 0x100 | 0x400
_ON_GPU = 0x800
_DLPACK_CPU = 1


class _Key:
    """Words at `address`, of which the first counts the rest. A function that adds to them returns
    1 if the call can have no key."""

    def __init__(self, h: HostBuilder, address: Expr) -> None:
        self._h, self._words = h, h.words(address)

    def add(self, *words: Scalar) -> None:
        length = self._words[0]
        for number, word in enumerate(words, 1):
            self._words[length + number] = word
        self._words[0] = length + len(words)

    def require_room(self, count: Scalar) -> None:
        self._h.return_if(self._words[0] + count >= _KEY_WORDS, 1)

    def integer(self, value: Expr) -> Expr:
        h = self._h
        number: Expr = h.call("PyLong_AsLongLongAndOverflow", value, overflow := h.stack(1))
        h.return_if(h.words(overflow, "int32")[0] != 0, 1)
        return number


def add_layouts(
    h: HostBuilder, known: Expr, address: Expr, given: Expr, inputs: Expr, out: Expr, by_value: Expr
) -> None:
    objects, key = Objects(h, known), _Key(h, address)
    first, low, high = (h.scratch(MAX_ARGUMENTS, "int64") for _ in range(3))
    count = objects.count(inputs, out)
    h.return_if(count > MAX_ARGUMENTS, 1)
    key.add(inputs * 2 + objects.is_a(out, Known.TUPLE), count)

    def add_axes(data: Expr, size: Expr, rank: Expr, axes: list[Tensor], unit: Scalar) -> None:
        """`axes` are the extents and the strides, and a stride is in `unit` bytes."""
        first[position] = data
        start, end, is_empty = h.variable(data), h.variable(data + size), h.variable(False)
        for axis in h.range(rank):
            extent, stride = axes[0][axis], axes[1][axis] * unit
            key.add(extent, stride)
            start.value += at_most((extent - 1) * stride, 0)
            end.value += at_least((extent - 1) * stride, 0)
            is_empty.value |= extent == 0
        with h.when(~is_empty.value):
            low[position], high[position] = start.value, end.value

    for position, kind, value in objects.arguments(given, inputs, out):
        key.require_room(2 * _MAX_NUMPY_RANK + 8)
        key.add(kind)
        low[position] = high[position] = 0
        is_array = objects.is_a(value, Known.NDARRAY, Known.DEVICE_ARRAY)
        is_number = objects.is_a(value, Known.INT, Known.BOOL, Known.FLOAT) & (position < inputs)
        # Only the caller that reads options takes PyTorch's tensors.
        is_torch = objects.is_a(value, Known.TORCH) & (by_value > 1)
        h.return_if(~(is_array | is_number | is_torch), 1)
        with h.when(objects.is_a(value, Known.INT, Known.BOOL)):
            number = key.integer(value)
            # Unless the value itself counts, only which dtypes hold it does, and its sign.
            kinds = convert(number < 0, "int64")
            for span in INTEGER_RANGE.values():
                kinds = 2 * kinds + ((number >= span[0]) & (number <= span[-1]))
            key.add(select(by_value & 1, number, kinds))
        with h.when(is_array):
            array, ints = h.words(value), h.words(value, "int32")
            rank, dtype = ints[2 * ArrayWord.RANK], h.words(array[ArrayWord.DTYPE])
            flags = ints[2 * ArrayWord.FLAGS] & _ALIGNED_OR_WRITABLE
            flags |= select(objects.is_a(value, Known.DEVICE_ARRAY), _ON_GPU, 0)
            key.add(rank | flags, dtype[_DTYPE_IDENTITY])
            axes = [h.words(array[each]) for each in (ArrayWord.SHAPE, ArrayWord.STRIDES)]
            add_axes(array[ArrayWord.DATA], dtype[_DTYPE_ITEMSIZE], rank, axes, 1)
        with h.when(is_torch):
            h.return_if(h.call("is_special", known, value), 1)
            place, has_failed = objects.tensor(value)
            h.return_if(has_failed, 1)
            tensor = h.words(place)
            data, form = (
                tensor[TensorWord.DATA] + tensor[TensorWord.OFFSET],
                tensor[TensorWord.FORM],
            )
            rank, size = form & 0xFFFFFFFF, form >> 43 & 0x1F
            is_usable = (tensor[TensorWord.DEVICE] & 0xFF == _DLPACK_CPU) & (data != 0)
            h.return_if(~is_usable | (rank > _MAX_NUMPY_RANK) | (data & (size - 1) != 0), 1)
            key.add(form)
            axes = [h.words(tensor[each]) for each in (TensorWord.SHAPE, TensorWord.STRIDES)]
            add_axes(data, size, rank, axes, size)

    # Where an output's span meets another's, their distance decides which elements they share.
    for output in h.range(inputs, count):
        for other in h.range(output):
            with h.when((low[other] < high[output]) & (low[output] < high[other])):
                key.require_room(3)
                key.add(-output - 1, other, first[other] - first[output])
    key.add(0)


def is_special(h: HostBuilder, known: Expr, tensor: Expr) -> None:
    """Whether autograd may follow one of PyTorch's tensors, or its sign is yet to be applied.

    `Known.IS_SPECIAL` holds the module of forward mode with the name of its level, which is -1 if
    that is off, and the names of a flag and of a method of the tensor.
    """
    objects = Objects(h, known)
    names = objects.known[Known.IS_SPECIAL]
    module, level, flag, method = (h.call("PyTuple_GetItem", names, i) for i in range(4))
    h.words(receiver := h.stack(1))[0] = tensor
    questions = (
        (-1, "PyObject_GetAttr", module, level),
        (0, "PyObject_GetAttr", tensor, flag),
        (0, "PyObject_VectorcallMethod", method, receiver, 1, 0),
    )
    for usual, function, *arguments in questions:
        answer = h.call(function, *arguments)
        h.return_if(answer == 0, 1)
        number = h.call("PyLong_AsLongLong", answer)
        objects.drop(answer)
        h.return_if(number != usual, 1)


def add_option(h: HostBuilder, known: Expr, address: Expr, value: Expr, depth: Expr) -> None:
    """Numbers and containers count by their contents. All else counts by its identity, so whoever
    keeps the key must keep that object. At depth 0 a dict's "out" is left out."""
    objects, key = Objects(h, known), _Key(h, address)
    h.return_if(depth > _MAX_NESTING, 1)
    key.require_room(3)
    key.add(objects.type_of(value))

    def add_member(member: Expr) -> None:
        h.return_if(h.call("add_option", known, address, member, depth + 1), 1)

    with h.when(objects.is_a(value, Known.INT)):
        key.add(key.integer(value))
        h.return_if(True)
    with h.when(objects.is_a(value, Known.FLOAT)):
        key.add(bits(h.call("PyFloat_AsDouble", value, result="float64")))
        h.return_if(True)
    for kind, name in (Known.TUPLE, "PyTuple"), (Known.LIST, "PyList"):
        with h.when(objects.is_a(value, kind)):
            key.add(size := h.call(f"{name}_Size", value))
            for position in h.range(size):
                h.return_if((member := h.call(f"{name}_GetItem", value, position)) == 0, 1)
                add_member(member)
            h.return_if(True)
    with h.when(objects.is_a(value, Known.DICT)):
        words = h.words(cursor := h.stack(3))
        words[0] = 0
        with h.repeat():
            more = h.call("PyDict_Next", value, cursor, cursor + 8, cursor + 16, result="int32")
            h.leave_if(more == 0)
            with h.when((depth > 0) | (words[1] != objects.known[Known.OUT])):
                add_member(words[1])
                add_member(words[2])
        key.add(0)
        h.return_if(True)
    h.return_if((digest := h.call("PyObject_Hash", value)) == -1, 1)
    key.add(value, digest)


def _new_key(h: HostBuilder) -> Expr:
    h.words(address := h.stack(_KEY_WORDS + 2))[0] = 0
    return address


def _give_up_if(h: HostBuilder, objects: Objects, condition: Expr) -> None:
    with h.when(condition):
        h.call("PyErr_Clear", result=None)
        h.return_if(True, objects.own(objects.known[Known.NONE]))


def _finish(h: HostBuilder, key: Expr) -> None:
    h.return_if(True, h.call("PyBytes_FromStringAndSize", key + 8, 8 * h.words(key)[0]))


def describe(h: HostBuilder, known: Expr, parameters: Expr, count: Expr) -> None:
    """Follows CPython's METH_FASTCALL convention."""
    objects, key, given = Objects(h, known), _new_key(h), h.words(parameters)
    inputs, by_value = h.call("PyTuple_Size", given[0]), objects.is_given(given[2])
    arguments = given[0], inputs, given[1], convert(by_value, "int64")
    _give_up_if(h, objects, h.call("add_layouts", known, key, *arguments))
    _finish(h, key)


def call_key(
    h: HostBuilder, known: Expr, given: Expr, inputs: Expr, out: Expr, options: Expr, by_value: Expr
) -> None:
    """Those of `given` after the first `inputs` are options, as are the dict `options`, if any."""
    objects, key = Objects(h, known), _new_key(h)
    _give_up_if(h, objects, h.call("add_layouts", known, key, given, inputs, out, by_value + 2))
    for position in h.range(inputs, h.call("PyTuple_Size", given)):
        option = h.call("PyTuple_GetItem", given, position)
        _give_up_if(h, objects, h.call("add_option", known, key, option, 1))
    with h.when(options):
        _Key(h, key).add(0)
        _give_up_if(h, objects, h.call("add_option", known, key, options, 0))
    _finish(h, key)


FUNCTIONS = (add_layouts, is_special, add_option, describe, call_key)
