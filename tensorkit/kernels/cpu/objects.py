"""How native code reads Python's objects: arrays by NumPy 2's C ABI, and tensors by DLPack's."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from enum import IntEnum

from tensorkit.functional.expression import Expr, Scalar, select
from tensorkit.kernels.cpu.host import HostBuilder

__all__ = ["HEAD", "ArrayWord", "Known", "Objects", "TensorWord"]

# The words that every object starts with. The last is its type.
HEAD = object.__basicsize__ // 8


class Known(IntEnum):
    """The words of the bytearray that holds the addresses which native code needs."""

    NDARRAY, DEVICE_ARRAY, VIEW, FLOAT, INT, INT64, BOOL, STR, TUPLE, LIST, DICT = range(11)
    NONE, OUT = 11, 12
    ARRAY_SLOT, POOL = 13, 14  # Which word of a view holds its array; the pool's state.
    NEW_ARRAY, SET_BASE = 15, 16  # NumPy's PyArray_NewFromDescr and PyArray_SetBaseObject.
    # These are 0 until PyTorch has been met: its type, what fills a DLTensor from one, and what
    # gives whether it is more than its memory.
    TORCH, READ_TENSOR, IS_SPECIAL = 17, 18, 19


class ArrayWord(IntEnum):
    """Words of PyArrayObject. The rank and the flags are C ints."""

    DATA, RANK, SHAPE, STRIDES = range(HEAD, HEAD + 4)
    DTYPE, FLAGS = HEAD + 5, HEAD + 6


class TensorWord(IntEnum):
    """Words of DLTensor. `FORM` is the rank, a C int, and then the dtype's code, bits and lanes."""

    DATA, DEVICE, FORM, SHAPE, STRIDES, OFFSET = range(6)


class Objects:
    """Python's objects, as the function that `h` builds sees them. All references are borrowed."""

    def __init__(self, h: HostBuilder, known: Expr) -> None:
        self._h, self.known = h, h.words(h.call("PyByteArray_AsString", known))

    def type_of(self, value: Expr) -> Expr:
        kind: Expr = self._h.words(value)[HEAD - 1]
        return kind

    def is_a(self, value: Expr, *kinds: Known) -> Expr:
        matches: list[Expr] = [self.type_of(value) == self.known[each] for each in kinds]
        return functools.reduce(lambda a, b: a | b, matches)

    def is_given(self, value: Expr) -> Expr:
        return value != self.known[Known.NONE]  # type: ignore[no-any-return]

    def own(self, value: Expr) -> Expr:
        self._h.call("Py_IncRef", value, result=None)
        return value

    def drop(self, *values: Expr) -> None:
        """Gives up a reference to each that is not null."""
        for each in values:
            self._h.call("Py_DecRef", each, result=None)

    def apply(self, function: Expr, *arguments: Scalar) -> Expr:
        """A new reference to what a Python function returns, or null if it raised."""
        h = self._h
        address = h.stack(max(len(arguments), 1))
        for position, each in enumerate(arguments):
            h.words(address)[position] = each
        result: Expr = h.call("PyObject_Vectorcall", function, address, len(arguments), 0)
        return result

    def tensor(self, value: Expr) -> tuple[Expr, Expr]:
        """The address of the DLTensor of one of PyTorch's, and whether asking for it raised."""
        address = self._h.stack(len(TensorWord))
        status = self._h.call(self.known[Known.READ_TENSOR], value, address, result="int32")
        return address, status != 0

    def count(self, inputs: Expr, out: Expr) -> Expr:
        """How many arguments a call of so many `inputs` has with its outputs."""
        h = self._h
        outputs = h.variable(self.is_given(out), "int64")
        with h.when(self.is_a(out, Known.TUPLE)):
            outputs.value = h.call("PyTuple_Size", out)
        count: Expr = inputs + outputs.value
        return count

    def arguments(self, given: Expr, inputs: Expr, out: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A loop over the first `inputs` of the tuple `given` and then the outputs: each one's
        position, type, and the object, or its array if it is a view."""
        h = self._h
        for position in h.range(self.count(inputs, out)):
            value, is_input = h.variable(out), position < inputs
            with h.when(is_input | self.is_a(out, Known.TUPLE)):
                holder = select(is_input, given, out)
                value.value = h.call("PyTuple_GetItem", holder, position - ~is_input * inputs)
            kind = self.type_of(value.value)
            with h.when(kind == self.known[Known.VIEW]):
                array = h.words(value.value)[self.known[Known.ARRAY_SLOT]]
                value.value = select(array, array, value.value)
            yield position, kind, value.value
