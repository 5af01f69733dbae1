"""The kinds of array that operators take and give: how each is read, and how one is made."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkit.core import storage
from tensorkit.core.arrays import (
    Array,
    is_cupy_array,
    is_torch_tensor,
    needs_gradient,
    shared_array,
    torch_array,
)
from tensorkit.core.cuda.memory import DeviceArray
from tensorkit.core.dtypes import numpy_dtype
from tensorkit.core.errors import DTypeError
from tensorkit.core.nesting import flatten
from tensorkit.core.views import TensorView, unwrap, wrap

__all__ = [
    "KINDS",
    "NUMBER",
    "NUMPY",
    "TORCH",
    "VIEW",
    "Deviceless",
    "Kind",
    "as_argument",
    "as_arguments",
    "as_output",
    "is_tensor",
    "kind_of",
    "result_kind",
]


class Deviceless(np.ndarray[Any, Any]):
    """A host array that, as a list does, goes to the device of the tensors beside it."""


def _same(value: Any, operation: str = "") -> Any:
    return value


@dataclass(frozen=True, eq=False)
class Kind:
    """A family of types, chosen by `matches`.

    `read(value, operation)` gives what the launcher reads: an array, a view or a Python number.
    `wrap` turns a result into this kind, and `touch` tells an `out=` that it was written.
    """

    matches: Callable[[Any], bool]
    read: Callable[[Any, str], Any]
    wrap: Callable[[Array], Any]
    is_aligned: bool = False
    touch: Callable[[Any], None] | None = None
    is_deviceless: bool = False

    def allocator(self, shape: tuple[int, ...], dtype: str, device: str) -> Callable[[], Array]:
        if self.is_aligned or device != "cpu":
            return storage.allocator(shape, dtype, device)
        return functools.partial(np.empty, shape, numpy_dtype(dtype))


def _read_number(value: Any, operation: str) -> Any:
    if isinstance(value, np.generic):
        return np.asarray(value)
    return value if type(value) is bool else int(value) if isinstance(value, int) else float(value)


def _read_data(value: Any, operation: str) -> Array:
    """Lists, and what can only convert itself to an array, are copied."""
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        is_followed = needs_gradient(flatten(value)[0])
        reason = "that would lose a gradient; use torch.stack" if is_followed else error
        raise DTypeError(
            f"{operation}: cannot make an array of this {type(value).__name__}: {reason}"
        ) from error


def _to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if type(array) is DeviceArray:
        return torch.from_dlpack(wrap(array))
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _touch_torch(tensor: Any) -> None:
    """Lets autograd notice that a tensor which it saved has changed."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def _to_cupy(array: Array) -> Any:
    return sys.modules["cupy"].from_dlpack(wrap(array))


def _is_jax(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def _read_jax(array: Any, operation: str) -> Array:
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise DTypeError(
            f"{operation}: needs an array's data, which jax.jit, jax.grad and jax.vmap do not "
            "give; call it outside them, or through jax.pure_callback"
        )
    return shared_array(array, operation)


def _to_jax(array: Array) -> Any:
    jax = sys.modules["jax"]
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise DTypeError(f"JAX cannot hold a result of {array.dtype} unless jax_enable_x64 is set")
    return jax.dlpack.from_dlpack(wrap(array))


_DEVICELESS = (list, tuple, range, Deviceless)
NUMPY = Kind(lambda value: type(value) in (np.ndarray, DeviceArray), _same, _same)
VIEW = Kind(lambda value: type(value) is TensorView, _same, wrap, is_aligned=True)
NUMBER = Kind(lambda x: isinstance(x, int | float | np.generic), _read_number, lambda x: x[()])
TORCH = Kind(is_torch_tensor, torch_array, _to_torch, touch=_touch_torch)
KINDS = [
    NUMPY,
    VIEW,
    NUMBER,
    Kind(lambda value: isinstance(value, _DEVICELESS), _read_data, _same, is_deviceless=True),
    Kind(lambda value: isinstance(value, np.ndarray), shared_array, _same),
    TORCH,
    Kind(is_cupy_array, shared_array, _to_cupy),
    Kind(_is_jax, _read_jax, _to_jax, is_aligned=True),
]
_MOST_TYPES = 256
_BY_TYPE: dict[type, Kind] = {}


def _new_kind(value: Any) -> Kind:
    for kind in KINDS:
        if kind.matches(value):
            return kind
    if not (hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")):
        return Kind(is_tensor, _read_data if is_tensor(value) else shared_array, _same)
    if not hasattr(value, "__array_namespace__"):
        return Kind(is_tensor, shared_array, wrap, is_aligned=True)
    return Kind(is_tensor, shared_array, value.__array_namespace__().from_dlpack, is_aligned=True)


def _kind(value: Any) -> Kind:
    kind = _BY_TYPE.get(type(value))
    if kind is None:
        if len(_BY_TYPE) >= _MOST_TYPES:
            _BY_TYPE.clear()
        kind = _BY_TYPE[type(value)] = _new_kind(value)
    return kind


def kind_of(operands: Sequence[Any]) -> Kind:
    """That of the first tensor, or `NUMBER` if there is none."""
    for operand in operands:
        if (kind := _kind(operand)) is not NUMBER:
            return kind
    return NUMBER


def result_kind(operands: Sequence[Any], arguments: Sequence[Any], device: str) -> Kind:
    """That of the first tensor that came on `device`. `arguments` are the operands as read."""
    if device == "cpu":
        return kind_of(operands)
    pairs = zip(operands, arguments, strict=True)
    return kind_of([x for x, read in pairs if _is_on_gpu(read) and not _kind(x).is_deviceless])


def _is_on_gpu(argument: Any) -> bool:
    return type(unwrap(argument)) is DeviceArray


def is_tensor(value: Any) -> bool:
    """Whether `value` is an array of any kind, or one of NumPy's scalars."""
    kind = type(value)
    return not issubclass(kind, str) and (
        hasattr(kind, "__array__")
        or hasattr(kind, "__dlpack__")
        or hasattr(kind, "__cuda_array_interface__")
    )


def as_argument(operand: Any, operation: str) -> Any:
    """`operand` as the launcher reads it. Whether it can be used is for the plan to say."""
    return _kind(operand).read(operand, operation)


def as_arguments(operands: Sequence[Any], operation: str, *others: Any) -> tuple[Any, ...]:
    """Each as `as_argument` gives it. A list has no device, so it goes where the tensors are.

    `others` are the call's further tensors, as they were read, in tuples or not.
    """
    arguments: list[Any] = []
    lists = []
    for operand in operands:
        if (kind := _kind(operand)).is_deviceless:
            lists.append(len(arguments))
        arguments.append(kind.read(operand, operation))
    if lists and "cupy" in sys.modules and any(map(_is_on_gpu, flatten((arguments, others))[0])):
        for position in lists:
            arguments[position] = storage.device_constant(arguments[position], operation)
    return tuple(arguments)


def as_output(out: Any, operation: str) -> Any:
    """An `out=` as the launcher reads it, which is never a copy."""
    kind = _kind(out)
    return (shared_array if kind.read in (_read_number, _read_data) else kind.read)(out, operation)
