"""Memory as NumPy arrays: allocating it aligned on the host, and reading others' tensors."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkit.core import dlpack
from tensorkit.core.alignment import ALIGN_BYTES
from tensorkit.core.cuda import exchange
from tensorkit.core.cuda.memory import DeviceArray
from tensorkit.core.devices import check_device
from tensorkit.core.dtypes import ITEMSIZE, dtype_name, numpy_dtype
from tensorkit.core.errors import DTypeError
from tensorkit.core.shape import MAX_RANK

__all__ = [
    "Array",
    "aligned_allocator",
    "aligned_array",
    "check_array",
    "detached",
    "is_cupy_array",
    "is_torch_tensor",
    "needs_gradient",
    "shared_array",
    "torch_array",
]

type Array = NDArray[Any]

_address_of, _first_byte = ctypes.addressof, ctypes.c_char.from_buffer


def aligned_allocator(
    shape: Sequence[int], dtype: str, *, zeroed: bool = False
) -> Callable[[], Array]:
    """Makes C-ordered arrays whose first element lies on a multiple of `ALIGN_BYTES`."""
    nbytes, kind = math.prod(shape) * ITEMSIZE[dtype], numpy_dtype(dtype)
    allocate, byte = np.zeros if zeroed else np.empty, np.dtype(np.uint8)

    def make() -> Array:
        if nbytes + ALIGN_BYTES > sys.maxsize:
            raise MemoryError(f"cannot allocate {nbytes} bytes for {tuple(shape)} of {dtype}")
        raw: Any = allocate(nbytes + ALIGN_BYTES, byte)
        # Three times as fast as `raw.ctypes.data`.
        address = _address_of(_first_byte(raw))
        return np.ndarray(shape, kind, raw, -address % ALIGN_BYTES)

    return make


def aligned_array(shape: Sequence[int], dtype: str, *, zeroed: bool = False) -> Array:
    return aligned_allocator(shape, dtype, zeroed=zeroed)()


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def needs_gradient(operands: Iterable[Any]) -> bool:
    """Whether PyTorch is following any of them, in either mode of its autograd."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    return any(
        (each.requires_grad and torch.is_grad_enabled())
        or torch.autograd.forward_ad.unpack_dual(each).tangent is not None
        for each in operands
        if isinstance(each, torch.Tensor)
    )


def detached(value: Any) -> Any:
    """For a reader that sees to the gradient itself, or that needs only the shape."""
    return value.detach() if is_torch_tensor(value) and value.requires_grad else value


def is_cupy_array(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def shared_array(tensor: Any, operation: str) -> Array:
    """A plain array or a `DeviceArray` on the memory of `tensor`, which it keeps alive."""
    if type(tensor) is DeviceArray:
        return tensor
    if isinstance(tensor, np.ndarray):
        if type(tensor) is not np.ndarray and isinstance(tensor, np.ma.MaskedArray):
            raise ValueError(f"{operation}: a masked array would lose its mask; pass .filled(...)")
        return np.asarray(tensor)
    if is_torch_tensor(tensor):
        return torch_array(tensor, operation)
    if is_cupy_array(tensor):
        return exchange.from_cupy(tensor, operation)
    if hasattr(tensor, "__array_interface__") and not isinstance(tensor, np.generic):
        return np.asarray(tensor)
    if hasattr(tensor, "__dlpack__"):
        is_on_gpu = tensor.__dlpack_device__()[0] in dlpack.CUDA_DEVICES
        return (exchange.from_dlpack if is_on_gpu else dlpack.import_array)(tensor, operation)
    if hasattr(tensor, "__cuda_array_interface__"):
        return exchange.from_interface(tensor, operation)
    if not isinstance(tensor, np.generic):
        try:
            return np.asarray(memoryview(tensor))
        except TypeError:
            pass
    raise DTypeError(
        f"{operation}: a {type(tensor).__name__} has no memory to share; "
        "expected a TensorView, a NumPy array or an object with DLPack"
    )


def torch_array(tensor: Any, operation: str) -> Array:
    if tensor.is_cuda:
        _refuse_gradient(tensor, operation)
        return exchange.from_torch(tensor, operation)
    try:
        array: Array = tensor.numpy()
    except (TypeError, RuntimeError) as error:
        torch = sys.modules["torch"]
        _refuse_gradient(tensor, operation)
        check_device(tensor.device, operation)
        if tensor.dtype is not torch.bfloat16 or tensor.layout is not torch.strided:
            raise DTypeError(f"{operation}: cannot read this PyTorch tensor: {error}") from error
        return torch_array(tensor.view(torch.int16), operation).view(numpy_dtype("bfloat16"))
    return array


def _refuse_gradient(tensor: Any, operation: str) -> None:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{operation}: this PyTorch tensor requires a gradient, which would be lost; "
            "pass tensor.detach()"
        ) from None


def check_array(array: Array, operation: str) -> str:
    """The name of the dtype of `array`; raises unless tensorkit takes that dtype and rank."""
    if array.ndim > MAX_RANK:
        raise ValueError(f"{operation}: rank {array.ndim} is above the largest rank, {MAX_RANK}")
    return dtype_name(array.dtype, operation)
