"""A layer's tensors, their initial values, and the one buffer that holds them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkit.core import storage
from tensorkit.core.arrays import Array
from tensorkit.core.buffer import Buffer
from tensorkit.core.spec import TensorSpec
from tensorkit.core.views import TensorView, unwrap

__all__ = ["Parameter", "Snapshot", "Store", "read", "write"]


def _glorot(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """The last two axes are inputs and outputs, and any before them a receptive field."""
    fans = math.prod(shape[:-2]) * sum((*shape, *shape)[-2:])
    return math.sqrt(6 / max(fans, 1)) * random.uniform(-1, 1, shape)


_INITIALIZERS = {
    "glorot": _glorot,
    "normal": lambda random, shape: random.standard_normal(shape),
    "zeros": lambda random, shape: 0,
    "ones": lambda random, shape: 1,
}


@dataclass(eq=False)
class Parameter:
    """A tensor of a layer. It has a `view` once its model is built, and `initial` until then."""

    spec: TensorSpec
    initial: Any
    is_trained: bool
    view: TensorView | None = None

    def __post_init__(self) -> None:
        if isinstance(self.initial, str) and self.initial not in _INITIALIZERS:
            raise ValueError(
                f"parameter: there is no initializer {self.initial!r}; use a number, an array, a "
                f"function of (random, shape), or one of {', '.join(_INITIALIZERS)}"
            )

    def contents(self, random: np.random.Generator) -> Any:
        if self.view is not None:
            return read(self.view)
        make = _INITIALIZERS[self.initial] if isinstance(self.initial, str) else self.initial
        return make(random, tuple(self.spec.shape)) if callable(make) else make


def read(view: Any) -> Array:
    """The values on the host, which are the view's own memory if it is there."""
    return storage.moved(unwrap(view), "cpu", "read")


def write(view: Any, values: Any) -> None:
    """Sets a contiguous view from the host. Unlike `fill`, this compiles nothing."""
    target = unwrap(view)
    if type(target) is np.ndarray:
        target[...] = values
    else:
        source = np.asarray(np.broadcast_to(values, target.shape), target.dtype, order="C")
        storage.copy_bytes(target, source)


class Store:
    """Named tensors in one `Buffer`, which start as zeros. `bytes` is all of it."""

    def __init__(self, specs: Mapping[Any, TensorSpec], device: str) -> None:
        self.device, self.buffer = device, Buffer(device=device)
        self.views: dict[Any, TensorView] = self.buffer.carve(dict(specs))
        self.bytes: Array = unwrap(self.buffer.view(TensorSpec(self.buffer.nbytes, "uint8")))

    @property
    def specs(self) -> dict[Any, TensorSpec]:
        return {name: view.spec for name, view in self.views.items()}

    def set_zero(self) -> None:
        storage.set_zero(self.bytes)

    def on(self, device: str) -> Store:
        if device == self.device:
            return self
        moved = Store(self.specs, device)
        storage.copy_bytes(moved.bytes, self.bytes)
        return moved

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.specs, self.device), (read(self.bytes),)

    def __setstate__(self, state: tuple[Array]) -> None:
        write(self.bytes, state[0])


class Snapshot:
    """A copy of some stores, as they were when it was made or last taken."""

    def __init__(self, *stores: Store) -> None:
        self._pairs = [
            (x.bytes, storage.allocate(x.bytes.shape, "uint8", x.device)) for x in stores
        ]
        self.take()

    def take(self) -> None:
        for live, saved in self._pairs:
            storage.copy_bytes(saved, live)

    def restore(self) -> None:
        for live, saved in self._pairs:
            storage.copy_bytes(live, saved)
