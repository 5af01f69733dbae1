"""`Buffer`: aligned bytes that views are carved from."""

from __future__ import annotations

import weakref
from itertools import accumulate
from typing import Any

from tensorkit.core import storage
from tensorkit.core.alignment import get_aligned_bytes
from tensorkit.core.arguments import integer
from tensorkit.core.arrays import Array
from tensorkit.core.devices import check_device
from tensorkit.core.dtypes import ITEMSIZE, DTypeLike, dtype_name
from tensorkit.core.errors import DTypeError
from tensorkit.core.nesting import flatten, unflatten
from tensorkit.core.spec import TensorSpec
from tensorkit.core.views import TensorView, wrap

__all__ = ["Buffer"]


class Buffer:
    """Owns bytes that start on a multiple of `ALIGN_BYTES`. New bytes are zero.

    A view keeps the storage alive, and reallocating under a live view raises `BufferError`.

    >>> specs = [TensorSpec((3, 2)), TensorSpec((2,))]
    >>> weights, bias = Buffer(get_aligned_bytes(specs)).carve(specs)
    >>> bias.ptr - weights.ptr
    64
    """

    def __init__(self, nbytes: int = 0, device: str = "cpu") -> None:
        nbytes = integer(nbytes, "Buffer", "nbytes", minimum=0)
        self._bytes = _allocate(nbytes, check_device(device, "Buffer"))
        # Every view, and every array made from one, holds the array that this refers to.
        self._lease: weakref.ref[Array] | None = None

    @property
    def ptr(self) -> int:
        """The address of the first byte, or 0 if there is none."""
        return self._bytes.ctypes.data if self.nbytes else 0

    @property
    def nbytes(self) -> int:
        return self._bytes.size

    @property
    def device(self) -> str:
        return storage.device_of(self._bytes)

    def resize_bytes(self, nbytes: int) -> None:
        """Hold exactly `nbytes`, keeping the contents that still fit."""
        self._resize("resize_bytes", integer(nbytes, "resize_bytes", "nbytes", minimum=0))

    def grow_to(self, nbytes: int) -> None:
        """Hold at least `nbytes`, keeping the contents."""
        self._resize("grow_to", max(self.nbytes, integer(nbytes, "grow_to", "nbytes", minimum=0)))

    def ensure(self, count: int, dtype: DTypeLike = "float32") -> None:
        """Hold at least `count` elements of `dtype`, keeping the contents."""
        itemsize = ITEMSIZE[dtype_name(dtype, "ensure")]
        needed = integer(count, "ensure", "the count", minimum=0) * itemsize
        self._resize("ensure", max(self.nbytes, needed))

    def _resize(self, operation: str, nbytes: int) -> None:
        if nbytes == self.nbytes:
            return
        self._require_no_views(operation, f"reallocate from {self.nbytes} to {nbytes} bytes")
        resized = _allocate(nbytes, self.device)
        kept = min(nbytes, self.nbytes)
        storage.copy_bytes(resized[:kept], self._bytes[:kept])
        self._bytes = resized

    def _require_no_views(self, operation: str, change: str) -> None:
        if self._leased() is not None:
            raise BufferError(
                f"{operation}: cannot {change} while a view of the buffer is alive; "
                "delete the views first"
            )

    def set_zero(self) -> None:
        storage.set_zero(self._bytes)

    def migrate_to(self, device: str) -> None:
        """Hold the same contents on `device`."""
        if (device := check_device(device, "migrate_to")) != self.device:
            self._require_no_views("migrate_to", f"move from {self.device} to {device}")
            self._bytes = storage.moved(self._bytes, device, "migrate_to")

    def swap(self, other: Buffer) -> None:
        """Exchange storage with `other`. Views stay with the storage that they were made from."""
        if not isinstance(other, Buffer):
            raise DTypeError(f"swap: expected a Buffer, not {type(other).__name__}")
        self._bytes, other._bytes = other._bytes, self._bytes
        self._lease, other._lease = other._lease, self._lease

    def view(self, spec: TensorSpec, offset: int = 0) -> TensorView:
        """A C-ordered view that starts `offset` bytes into the buffer."""
        _check_spec("Buffer.view", spec)
        offset = integer(offset, "Buffer.view", "the offset", minimum=0)
        if offset % ITEMSIZE[spec.dtype_name]:
            raise ValueError(
                f"Buffer.view: offset {offset} is not a multiple of the size of {spec.dtype_name}"
            )
        if offset + spec.nbytes > self.nbytes:
            raise ValueError(
                f"Buffer.view: {spec} at offset {offset} ends at byte {offset + spec.nbytes}, "
                f"past the {self.nbytes} bytes of the buffer"
            )
        leased = self._leased()
        if leased is None:
            leased = storage.new_base(self._bytes)
            self._lease = weakref.ref(leased)
        return wrap(storage.window(leased, spec.shape, spec.dtype, offset))

    def carve(self, specs: Any) -> Any:
        """One aligned view for each spec, in order, in lists, tuples and dicts as the specs are.

        They take `get_aligned_bytes(specs)`. A buffer of no bytes is first given that size.
        """
        members, structure = flatten(specs)
        for member in members:
            _check_spec("carve", member)
        needed = get_aligned_bytes(members)
        if not self.nbytes:
            self._resize("carve", needed)
        if needed > self.nbytes:
            raise ValueError(
                f"carve: the specs need {needed} bytes, but the buffer holds {self.nbytes}; "
                "size it with get_aligned_bytes(specs)"
            )
        offsets = accumulate(map(get_aligned_bytes, members), initial=0)
        return unflatten(structure, map(self.view, members, offsets))

    def _leased(self) -> Array | None:
        return None if self._lease is None else self._lease()

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.nbytes, self.device), (storage.moved(self._bytes, "cpu", "pickle"),)

    def __setstate__(self, state: tuple[Array]) -> None:
        storage.copy_bytes(self._bytes, state[0])

    def __repr__(self) -> str:
        return f"Buffer({self.nbytes}, device={self.device!r})"


def _allocate(nbytes: int, device: str) -> Array:
    return storage.allocate((nbytes,), "uint8", device, zeroed=True)


def _check_spec(operation: str, spec: object) -> None:
    if not isinstance(spec, TensorSpec):
        raise DTypeError(f"{operation}: expected a TensorSpec, not {type(spec).__name__}")
