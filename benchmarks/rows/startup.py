"""From a new process to a trained small network: the time, and the process's peak memory."""

from __future__ import annotations

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.case import OURS, Case, Sizes
from benchmarks.measure import Effort, compare
from benchmarks.models.network import Network
from benchmarks.rows.training import GROUP
from benchmarks.shared import remembered

__all__ = ["cases", "with_cache"]

_WIDTHS, _ROWS, _BATCH, _EPOCHS = (64, 64, 10), 1500, 32, 40
# Compiling PyTorch's step or JAX's shuffle would cost more than so short a run can save.
_VARIANTS = {OURS: "", "PyTorch": "", "JAX": "scan, shuffled by NumPy"}
# Each contestant shuffles in its own way. This allows half of the loss, which falls severalfold.
_TOLERANCE = 1 << 21
_COMMAND = sys.executable, "-m", "benchmarks.models.process"


@dataclass(frozen=True)
class _Job:
    network: Network
    rows: int
    batch: int
    is_warm: bool

    def data(self, _: object = None) -> list[np.ndarray]:
        return self.network.data(self.rows, np.random.default_rng(0))

    def reference(self, x: np.ndarray, y: np.ndarray) -> float:
        return self.network.loss_at(self.network.trained([x, y], self.batch, _EPOCHS), x, y)


def with_cache(cache: Path) -> dict[str, str]:
    """A new process's variables. Bytecode is always cached, as it is for an installed package."""
    return os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "TENSORKIT_CACHE_DIR": str(cache),
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


@functools.cache
def _launch(job: _Job, contestant: str, effort: Effort) -> dict[str, list[float]]:
    """The seconds and the bytes of some processes, which serve the rows of both."""
    # A process lasts seconds, so there are fewer of them than batches.
    count = max(1, effort.batches // 3)
    data, figures = job.data(), {"seconds": [], "bytes": []}
    expected = remembered(f"{job.network} {job.rows} {job.batch}", lambda: job.reference(*data))
    arguments = job.network, data, job.batch, "cpu", _VARIANTS[contestant]
    with tempfile.TemporaryDirectory(prefix="tensorkit-benchmark-") as folder:
        Path(folder, "job.pickle").write_bytes(pickle.dumps((contestant, arguments, _EPOCHS)))
        for number in range(job.is_warm + count):
            variables = with_cache(Path(folder, f"cache-{0 if job.is_warm else number}"))
            start = effort.clock()
            subprocess.run([*_COMMAND, folder], env=variables, check=True)
            figures["seconds"].append(effort.clock() - start)
            weights, peak = pickle.loads(Path(folder, "done.pickle").read_bytes())
            figures["bytes"].append(peak)
            loss = np.float32(job.network.loss_at(weights, *data))
            compare(f"{contestant} in a new process", loss, expected, "float32", _TOLERANCE)
    return {unit: each[-count:] for unit, each in figures.items()}


def _measure(job: _Job, unit: str, contestant: str, effort: Effort) -> dict[str, list[float]]:
    return {"": _launch(job, contestant, effort)[unit]}


def cases(sizes: Sizes) -> Iterator[Case]:
    rows, batch, *widths = sizes.shape("new process", _ROWS, _BATCH, *_WIDTHS)
    network = Network(tuple(widths))
    for unit, is_warm in product(("seconds", "bytes"), (True, False)):
        job = _Job(network, rows, batch, is_warm)
        yield Case(
            group=GROUP,
            work="new process" if unit == "seconds" else "new process's peak memory",
            detail=f"{network}, {rows:,} rows, {'warm' if is_warm else 'empty'} cache",
            inputs=job.data,
            reference=job.reference,
            entries=dict.fromkeys(_VARIANTS),
            bytes_moved=0,
            target=2 if unit == "bytes" else 4 if is_warm else 1.5,
            unit=unit,
            measure=functools.partial(_measure, job, unit),
        )
