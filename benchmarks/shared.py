"""What the processes of one run share, in a folder that lasts as long as the run."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

__all__ = ["remembered", "sharing"]

_FOLDER = "TENSORKIT_BENCHMARK_SHARED"
# What is computed faster than this is not worth its space on disk.
_LEAST_SECONDS = 0.05


def sharing(folder: str, threads: int | None) -> dict[str, str]:
    """The variables of a process that shares this folder.

    JAX keeps its compiled code there, apart for each number of threads, on which the code depends.
    """
    return {
        _FOLDER: folder,
        "JAX_COMPILATION_CACHE_DIR": str(Path(folder, f"jax-{threads}")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def remembered(key: str, compute: Callable[[], object]) -> np.ndarray:
    """An array that only the first process to ask for it computes."""
    if _FOLDER not in os.environ:
        return np.asarray(compute())
    file = Path(os.environ[_FOLDER], f"{hashlib.sha256(key.encode()).hexdigest()}.npy")
    if file.exists():
        return np.load(file)
    start = time.process_time()
    value = np.asarray(compute())
    if time.process_time() - start >= _LEAST_SECONDS:
        np.save(partial := file.with_suffix(".part.npy"), value)
        partial.replace(file)
    return value
