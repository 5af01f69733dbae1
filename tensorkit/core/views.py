"""`TensorView`: a shape, a dtype and strides over memory that something else owns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkit.core import dlpack, storage
from tensorkit.core.arguments import integer
from tensorkit.core.arithmetic import Arithmetic, method
from tensorkit.core.arrays import Array, check_array, shared_array
from tensorkit.core.backend import cuda_context
from tensorkit.core.cuda import exchange
from tensorkit.core.cuda.context import recording
from tensorkit.core.cuda.memory import DeviceArray
from tensorkit.core.devices import check_device
from tensorkit.core.dtypes import DTypeLike, dtype_name
from tensorkit.core.errors import BoundsError, DTypeError
from tensorkit.core.indexing import basic_index, resolve_shape
from tensorkit.core.reshaping import Reshaping
from tensorkit.core.shape import Shape, ShapeLike
from tensorkit.core.spec import TensorSpec
from tensorkit.core.upward import upward

__all__ = ["TensorView", "empty", "unwrap", "view", "view_at_slot_or", "wrap", "zeros"]


def _in_place(name: str) -> Callable[[TensorView, Any], Any]:
    def update(self: TensorView, other: Any) -> Any:
        return upward()[f"{name}_in_place"](self, other, out=self)

    return update


class TensorView(Arithmetic, Reshaping):
    """A window on memory, which it keeps alive. Reshaping and slicing never copy.

    >>> x = zeros((2, 3))
    >>> x[0].fill(1.5)
    TensorView([1.5, 1.5, 1.5], dtype=float32, device='cpu')
    >>> (x.T + 1).numpy()[0]
    array([2.5, 1. ], dtype=float32)
    """

    # The native launcher reads `_array` straight from its slot.
    __slots__ = ("__weakref__", "_array")
    # Above NumPy's scalars, so that `scalar * view` is a view, and below its arrays, so that
    # `array += view` stays in place.
    __array_priority__ = -1.0

    _array: Array

    def __init__(self, tensor: Any) -> None:
        array = tensor._array if isinstance(tensor, TensorView) else shared_array(tensor, "view")
        check_array(array, "view")
        self._array = array.view()

    @property
    def shape(self) -> Shape:
        return tuple.__new__(Shape, self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype)

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in bytes."""
        return self._array.strides

    @property
    def device(self) -> str:
        return storage.device_of(self._array)

    @property
    def ptr(self) -> int:
        """The address of the first element."""
        return self._array.ctypes.data

    @property
    def size(self) -> int:
        return self._array.size

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    @property
    def T(self) -> TensorView:
        """The view with its axes reversed."""
        return wrap(self._array.T)

    def reshape(self, *shape: Any) -> TensorView:
        """The same elements in C order under another shape, in which one extent may be -1."""
        extents = resolve_shape(shape, self._array.shape)
        try:
            return wrap(self._array.reshape(extents, copy=False))
        except ValueError:
            raise ValueError(
                f"reshape: shape {self._array.shape} with strides {self.strides} cannot be viewed "
                f"as {extents}; call .copy() first"
            ) from None

    def fill(self, value: Any) -> TensorView:
        """Set every element to `value`, a number or a tensor that broadcasts. Returns the view."""
        upward()["fill"](self, value)
        return self

    def set_zero(self) -> TensorView:
        return self.fill(0)

    copy = method("copy")

    def to(self, device: str) -> TensorView:
        """The view itself if it is on `device`, or else a C-ordered copy there."""
        array = storage.moved(self._array, check_device(device, "to"), "to")
        return self if array is self._array else wrap(array)

    def _on_host(self, operation: str) -> Array:
        return storage.moved(self._array, "cpu", operation)

    def numpy(self) -> Array:
        """A NumPy array on the same memory. From a GPU it is a copy, and therefore read-only."""
        if type(self._array) is np.ndarray:
            return self._array.view()
        array = self._on_host("numpy")
        array.flags.writeable = False
        return array

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"item: shape {self._array.shape} does not hold exactly one element")
        return self._on_host("item").item()

    def tolist(self) -> Any:
        return self._on_host("tolist").tolist()

    def __contains__(self, value: Any) -> bool:
        return value in self._on_host("in")

    def __getitem__(self, index: Any) -> TensorView:
        return wrap(self._array[basic_index(index, self.ndim)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index].fill(value)

    def __bool__(self) -> bool:
        return bool(self._on_host("bool"))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    __iadd__ = _in_place("add")
    __isub__ = _in_place("sub")
    __imul__ = _in_place("mul")
    __itruediv__ = _in_place("div")
    __ifloordiv__ = _in_place("floor_divide")
    __imod__ = _in_place("remainder")
    __ipow__ = _in_place("pow")
    __imatmul__ = _in_place("matmul")
    __iand__ = _in_place("bitwise_and")
    __ior__ = _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.device != "cpu":
            raise DTypeError("a view on the GPU is not copied to NumPy silently; call .numpy()")
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self.dtype.kind == "V" or self.device != "cpu":
            raise AttributeError("the array interface has neither bfloat16 nor GPU memory")
        return self._array.__array_interface__

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.dtype.kind == "V" or not isinstance(self._array, DeviceArray):
            raise AttributeError("the CUDA array interface has neither bfloat16 nor host memory")
        return exchange.to_interface(self._array)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if self.device == "cpu":
            options: dict[str, Any] = {"stream": stream, "dl_device": dl_device, "copy": copy}
            return dlpack.export_array(self._array, max_version=max_version, **options)
        if dl_device == (dlpack.CPU, 0) and copy is not False:
            return dlpack.export_array(self._on_host("__dlpack__"), max_version=max_version)
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"__dlpack__: cannot share GPU memory with the device {dl_device}")
        return exchange.to_dlpack(unwrap(self.copy() if copy else self), stream, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device == "cpu":
            return self._array.__dlpack_device__()
        return dlpack.CUDA, cuda_context("__dlpack_device__").ordinal

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._on_host("pickle"), self.device)

    def __copy__(self) -> TensorView:
        return wrap(self._array)

    def __repr__(self) -> str:
        described = f"dtype={self.dtype.name}, device={self.device!r}"
        shape = f"shape={self._array.shape}, "
        if self.device != "cpu" and recording.steps is not None:
            return f"TensorView({shape}{described})"
        values = np.array2string(self._on_host("repr"), separator=", ", prefix="TensorView(")
        is_whole = 0 < self.size <= np.get_printoptions()["threshold"]
        return f"TensorView({values}, {'' if is_whole else shape}{described})"


def wrap(array: Array) -> TensorView:
    """A view of an array that is known to be valid and that no user holds."""
    result = TensorView.__new__(TensorView)
    result._array = array
    return result


def unwrap(value: Any) -> Any:
    """The array of a view, on either device; anything else as it is."""
    return value._array if type(value) is TensorView else value


def _restore(array: Array, device: str) -> TensorView:
    result = empty(array.shape, array.dtype)
    result._array[...] = array
    return result.to(device)


def view(array: Any) -> TensorView:
    """A view of the memory of a NumPy array, a PyTorch tensor or any DLPack producer."""
    return array if isinstance(array, TensorView) else TensorView(array)


def empty(shape: ShapeLike, dtype: DTypeLike = "float32", device: str = "cpu") -> TensorView:
    """A view of fresh aligned storage whose contents are arbitrary."""
    device = check_device(device, "empty")
    return wrap(storage.allocate(Shape(shape), dtype_name(dtype, "empty"), device))


def zeros(shape: ShapeLike, dtype: DTypeLike = "float32", device: str = "cpu") -> TensorView:
    """A view of fresh aligned storage that holds zeros."""
    device = check_device(device, "zeros")
    array = storage.allocate(Shape(shape), dtype_name(dtype, "zeros"), device, zeroed=True)
    if recording.steps is not None:
        storage.set_zero(array)  # At each replay too.
    return wrap(array)


def view_at_slot_or(views: Sequence[Any], slots: Sequence[int], i: int, fallback: Any) -> Any:
    """`views[slots[i]]` (its first view, if nested), or `fallback` if `i` is past `slots`."""
    if integer(i, "view_at_slot_or", "i", minimum=0) >= len(slots):
        return fallback
    slot = slots[i]
    if not 0 <= slot < len(views):
        raise BoundsError(f"view_at_slot_or: slot {slot} is out of range for {len(views)} views")
    entry = views[slot]
    if not isinstance(entry, list | tuple):
        return entry
    if not entry:
        raise BoundsError(f"view_at_slot_or: slot {slot} holds an empty list of views")
    return entry[0]
