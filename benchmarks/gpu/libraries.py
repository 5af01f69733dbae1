"""What measuring needs from each contestant, so that no process loads another one's library."""

from __future__ import annotations

import math
from typing import Any, Protocol

import numpy as np

from benchmarks.case import OURS
from benchmarks.gpu.kernels import finiteness_check

__all__ = ["LIBRARIES", "Library"]


class Library(Protocol):
    """Making one starts CUDA, or raises. Its arrays can be sliced, and filled by assignment."""

    def upload(self, array: np.ndarray) -> Any: ...

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    def download(self, x: Any) -> np.ndarray: ...

    def is_finite(self, x: Any) -> bool: ...

    def wait(self) -> None: ...


class _Tensorkit:
    def __init__(self) -> None:
        import tensorkit as tk

        self._tk = tk
        self.wait = tk.Backend.instance().synchronize
        self.empty((1,), "float32")

    def upload(self, array: np.ndarray) -> Any:
        return self._tk.view(array).to("cuda")

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._tk.empty(shape, dtype, "cuda")

    def download(self, x: Any) -> np.ndarray:
        return x.numpy()

    def is_finite(self, x: Any) -> bool:
        """The mean is taken in float64, so it cannot overflow here."""
        return math.isfinite(self._tk.mean(x).item())


class _CuPy:
    def __init__(self) -> None:
        import cupy

        self.empty, self.download = cupy.empty, cupy.asnumpy
        self.is_finite, self.wait = finiteness_check(), cupy.cuda.runtime.deviceSynchronize
        self.wait()

    def upload(self, array: np.ndarray) -> Any:
        """Not by `asarray`, which would first pin as much memory on the host."""
        result = self.empty(array.shape, array.dtype)
        result.set(array)
        return result


class _PyTorch:
    device = "cuda"

    def __init__(self) -> None:
        import torch

        self._torch, self.wait = torch, torch.cuda.synchronize
        self.empty((1,), "float32")

    def upload(self, array: np.ndarray) -> Any:
        """As integers, since PyTorch does not know NumPy's bfloat16."""
        bits = self._torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.to(self.device).view(getattr(self._torch, array.dtype.name))

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=self.device)

    def download(self, x: Any) -> np.ndarray:
        return x.cpu().double().numpy().astype(str(x.dtype).removeprefix("torch."))

    def is_finite(self, x: Any) -> bool:
        return bool(x.isfinite().all())


LIBRARIES: dict[str, type[Library]] = {
    OURS: _Tensorkit,
    "CuPy": _CuPy,
    "PyTorch": _PyTorch,
    "torch.compile": _PyTorch,
}
