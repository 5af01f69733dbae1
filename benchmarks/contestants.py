"""Who takes part, and how each one's process is set to one thread or to all of them."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.case import OURS

__all__ = [
    "CONTESTANTS",
    "GPU_CONTESTANTS",
    "ONE_THREAD",
    "SCALED",
    "Contestant",
    "core_count",
    "environment",
    "versions",
]

ONE_THREAD, SCALED = "one thread", "usual size, scaled"

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMEXPR_MAX_THREADS",
    "PJRT_NPROC",
)
# These two override OpenBLAS's own choice of kernels and of block sizes.
_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", *_THREAD_VARIABLES)


@dataclass(frozen=True)
class Contestant:
    package: str
    has_threads_to_choose: bool = True

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    @property
    def thread_settings(self) -> list[int | None]:
        """`None` leaves the library on its defaults."""
        return sorted({1, core_count()}) if self.has_threads_to_choose else [None]


_OURS = Contestant("tensorkit", has_threads_to_choose=False)
CONTESTANTS = {
    OURS: _OURS,
    "NumPy": Contestant("numpy", has_threads_to_choose=False),
    "NumPy BLAS": Contestant("numpy"),
    "PyTorch": Contestant("torch"),
    "torch.compile": Contestant("torch"),
    "JAX": Contestant("jax"),
    "numexpr": Contestant("numexpr"),
    "SciPy": Contestant("scipy"),
    "ONNX Runtime": Contestant("onnxruntime"),
    "scikit-learn": Contestant("sklearn"),
    # Ours as its own peer: of the C that it exports, under load, and at ten times the size.
    **dict.fromkeys(("model.predict", ONE_THREAD, SCALED), _OURS),
    # It takes its thread count with each call, so its entries offer both.
    "pySigLib": Contestant("pysiglib", has_threads_to_choose=False),
}
GPU_CONTESTANTS = {
    OURS: _OURS,
    "CuPy": Contestant("cupy", has_threads_to_choose=False),
    "PyTorch": Contestant("torch", has_threads_to_choose=False),
    "torch.compile": Contestant("torch", has_threads_to_choose=False),
    "JAX": Contestant("jax", has_threads_to_choose=False),
}


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def environment(device: str, threads: int | None) -> dict[str, str]:
    """The variables of a contestant's process."""
    variables = {name: value for name, value in os.environ.items() if name not in _UNSET}
    variables |= {"JAX_PLATFORMS": device, "JAX_ENABLE_X64": "1"}
    variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if threads is not None:
        variables |= dict.fromkeys(_THREAD_VARIABLES, str(threads))
    if threads == 1:
        variables["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    return variables


def _version(package: str) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    # A checkout has no metadata, and CuPy's is under a name that holds its version of CUDA.
    try:
        return getattr(importlib.import_module(package), "__version__", "unknown")
    except ImportError:
        return "missing"


def versions(contestants: Iterable[Contestant]) -> dict[str, str]:
    """The version of each contestant's package and of what ours needs, or "missing"."""
    packages = {"llvmlite", "numpy", *(each.package for each in contestants)}
    return {package: _version(package) for package in sorted(packages)}
