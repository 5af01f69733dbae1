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

__all__ = ["CALL_FUNCTIONS", "FUNCTIONS", "MAX_ARGUMENTS"]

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
    """Words at `address`, of which the first counts the rest. For a call that can have no key, the
    function that is being built returns a new reference to `None`."""

    def __init__(self, h: HostBuilder, known: Expr, address: Expr | None = None) -> None:
        self._h, self._known = h, known
        self.address = h.stack(_KEY_WORDS + 2) if address is None else address
        self._words = h.words(self.address)
        if address is None:
            self._words[0] = 0

    def give_up_if(self, condition: Expr) -> None:
        with self._h.when(condition):
            self._h.return_if(True, self._h.call("no_key", self._known))

    def add_option(self, value: Expr, depth: Scalar) -> None:
        refusal = self._h.call("add_option", self._known, self.address, value, depth)
        self._h.return_if(refusal, refusal)

    def finish(self) -> None:
        size = 8 * self._words[0]
        self._h.return_if(True, self._h.call("PyBytes_FromStringAndSize", self.address + 8, size))

    def add(self, *words: Scalar) -> None:
        length = self._words[0]
        for number, word in enumerate(words, 1):
            self._words[length + number] = word
        self._words[0] = length + len(words)

    def require_room(self, count: Scalar) -> None:
        self.give_up_if(self._words[0] + count >= _KEY_WORDS)

    def integer(self, value: Expr) -> Expr:
        h = self._h
        number: Expr = h.call("PyLong_AsLongLongAndOverflow", value, overflow := h.stack(1))
        self.give_up_if(h.words(overflow, "int32")[0] != 0)
        return number


def _add_layouts(
    h: HostBuilder, known: Expr, key: _Key, call: tuple[Expr, ...], *, reads_torch: bool
) -> None:
    """`call` is a tuple, how many of it are inputs, `out`, and whether ints count by value."""
    objects, (given, inputs, out, by_value) = Objects(h, known), call
    first, low, high = (h.scratch(MAX_ARGUMENTS, "int64") for _ in range(3))
    count = objects.count(inputs, out)
    key.give_up_if(count > MAX_ARGUMENTS)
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
        is_torch = objects.is_a(value, Known.TORCH) & reads_torch
        key.give_up_if(~(is_array | is_number | is_torch))
        with h.when(objects.is_a(value, Known.INT, Known.BOOL)):
            number = key.integer(value)
            # Unless the value itself counts, only which dtypes hold it does, and its sign.
            kinds = convert(number < 0, "int64")
            for span in INTEGER_RANGE.values():
                kinds = 2 * kinds + ((number >= span[0]) & (number <= span[-1]))
            key.add(select(by_value, number, kinds))
        with h.when(is_array):
            array, ints = h.words(value), h.words(value, "int32")
            rank, dtype = ints[2 * ArrayWord.RANK], h.words(array[ArrayWord.DTYPE])
            flags = ints[2 * ArrayWord.FLAGS] & _ALIGNED_OR_WRITABLE
            flags |= select(objects.is_a(value, Known.DEVICE_ARRAY), _ON_GPU, 0)
            key.add(rank | flags, dtype[_DTYPE_IDENTITY])
            axes = [h.words(array[each]) for each in (ArrayWord.SHAPE, ArrayWord.STRIDES)]
            add_axes(array[ArrayWord.DATA], dtype[_DTYPE_ITEMSIZE], rank, axes, 1)
        if reads_torch:
            with h.when(is_torch):
                key.give_up_if(h.call("is_special", known, value))
                add_axes(*_tensor_layout(h, objects, key, value))

    # Where an output's span meets another's, their distance decides which elements they share.
    for output in h.range(inputs, count):
        for other in h.range(output):
            with h.when((low[other] < high[output]) & (low[output] < high[other])):
                key.require_room(3)
                key.add(-output - 1, other, first[other] - first[output])
    key.add(0)


def _tensor_layout(
    h: HostBuilder, objects: Objects, key: _Key, value: Expr
) -> tuple[Expr, Expr, Expr, list[Tensor], Expr]:
    """Adds the dtype and rank of one of PyTorch's tensors, and gives what its axes need."""
    place, has_failed = objects.tensor(value)
    key.give_up_if(has_failed)
    tensor = h.words(place)
    data, form = tensor[TensorWord.DATA] + tensor[TensorWord.OFFSET], tensor[TensorWord.FORM]
    rank, size = form & 0xFFFFFFFF, form >> 43 & 0x1F
    is_usable = (tensor[TensorWord.DEVICE] & 0xFF == _DLPACK_CPU) & (data != 0)
    key.give_up_if(~is_usable | (rank > _MAX_NUMPY_RANK) | (data & (size - 1) != 0))
    key.add(form)
    axes = [h.words(tensor[each]) for each in (TensorWord.SHAPE, TensorWord.STRIDES)]
    return data, size, rank, axes, size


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
    """Numbers and containers count by their contents, and text by its 64-bit hash. All else counts
    by identity, so whoever keeps the key must keep it. At depth 0 a dict's "out" is left out."""
    objects, key = Objects(h, known), _Key(h, known, address)
    key.give_up_if(depth > _MAX_NESTING)
    key.require_room(3)
    key.add(objects.type_of(value))
    with h.when(objects.is_a(value, Known.INT, Known.INT64)):
        key.add(key.integer(value))
        h.return_if(True)
    with h.when(objects.is_a(value, Known.FLOAT)):
        key.add(bits(h.call("PyFloat_AsDouble", value, result="float64")))
        h.return_if(True)
    for kind, name in (Known.TUPLE, "PyTuple"), (Known.LIST, "PyList"):
        with h.when(objects.is_a(value, kind)):
            key.add(size := h.call(f"{name}_Size", value))
            for position in h.range(size):
                key.give_up_if((member := h.call(f"{name}_GetItem", value, position)) == 0)
                key.add_option(member, depth + 1)
            h.return_if(True)
    with h.when(objects.is_a(value, Known.DICT)):
        words = h.words(cursor := h.stack(3))
        words[0] = 0
        with h.repeat():
            more = h.call("PyDict_Next", value, cursor, cursor + 8, cursor + 16, result="int32")
            h.leave_if(more == 0)
            with h.when((depth > 0) | (words[1] != objects.known[Known.OUT])):
                key.add_option(words[1], depth + 1)
                key.add_option(words[2], depth + 1)
        key.add(0)
        h.return_if(True)
    key.give_up_if((digest := h.call("PyObject_Hash", value)) == -1)
    with h.when(objects.is_a(value, Known.STR)):
        key.add(h.call("PyUnicode_GetLength", value), digest)
        h.return_if(True)
    key.add(value, digest)


def no_key(h: HostBuilder, known: Expr) -> None:
    objects = Objects(h, known)
    h.call("PyErr_Clear", result=None)
    h.return_if(True, objects.own(objects.known[Known.NONE]))


def describe(h: HostBuilder, known: Expr, parameters: Expr, count: Expr) -> None:
    """Follows CPython's METH_FASTCALL convention."""
    key, given = _Key(h, known), h.words(parameters)
    call = (
        given[0],
        h.call("PyTuple_Size", given[0]),
        given[1],
        Objects(h, known).is_given(given[2]),
    )
    _add_layouts(h, known, key, call, reads_torch=False)
    key.finish()


def call_key(
    h: HostBuilder, known: Expr, given: Expr, inputs: Expr, out: Expr, options: Expr, by_value: Expr
) -> None:
    """Those of `given` after the first `inputs` are options, as are the dict `options`, if any."""
    key = _Key(h, known)
    _add_layouts(h, known, key, (given, inputs, out, by_value), reads_torch=True)
    for position in h.range(inputs, h.call("PyTuple_Size", given)):
        key.add_option(h.call("PyTuple_GetItem", given, position), 1)
    with h.when(options):
        key.add(0)
        key.add_option(options, 0)
    key.finish()


FUNCTIONS = (no_key, describe)
CALL_FUNCTIONS = (no_key, is_special, add_option, call_key)
