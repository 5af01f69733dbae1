"""All that differs between the CPU's table and the GPU's."""

from __future__ import annotations

import functools
import math
import platform
import re
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks import gpu, rows
from benchmarks.case import OURS, Case
from benchmarks.contestants import CONTESTANTS, GPU_CONTESTANTS, Contestant, core_count
from benchmarks.gpu.case import GpuCase
from benchmarks.gpu.libraries import LIBRARIES
from benchmarks.gpu.measure import copy_rate, measure_on_gpu
from benchmarks.measure import Effort, measure

__all__ = ["DEVICES", "LIMITS", "Device"]

# The name under which the machine's limits take their turn.
LIMITS = "limits"

# What measures a case, giving each variant's times or each limit's; and what waits for the device.
Turn = tuple[Callable[[Case], dict[str, list[float]]], Callable[[], object]]


@dataclass(frozen=True, kw_only=True)
class Device:
    """`start` runs in a contestant's process, and raises if the contestant cannot use the device.

    A process that spends more than `seconds_a_case` on one case is taken to hang.
    """

    name: str
    contestants: Mapping[str, Contestant]
    cases: Callable[[int | None], list[Case]]
    start: Callable[[str, Effort], Turn]
    effort: Effort
    quick_effort: Effort
    rounds: int
    hardware: Callable[[], str]
    legend: str
    seconds_a_case: float | None = None
    has_one_copy_rate: bool = False


def _start_cpu(contestant: str, effort: Effort) -> Turn:
    if contestant != LIMITS:
        return lambda case: measure(case, contestant, effort), lambda: None
    from benchmarks.limits import copy_seconds, fma_rate

    copies, rates = functools.cache(copy_seconds), functools.cache(fma_rate)

    def limits(case: Case) -> dict[str, list[float]]:
        figures = {"fma_rate": [rates(case.dtype, effort)]} if case.flops else {}
        if not (size := case.bytes_moved):
            return figures
        # Where no target depends on it, cases of nearly one size share the rate of one copy.
        measured = size if case.copy_share else 1 << round(math.log2(size))
        return figures | {"copy_seconds": [copies(measured, effort) * size / measured]}

    return limits, lambda: None


def _start_gpu(contestant: str, effort: Effort) -> Turn:
    if contestant == "JAX":
        import jax

        # This raises without a GPU. JAX has only the rows of models, whose calls wait for it.
        jax.devices()
        return _start_cpu(contestant, effort)
    library = LIBRARIES[OURS if contestant == LIMITS else contestant]()

    def times(case: Case) -> dict[str, list[float]]:
        if isinstance(case, GpuCase):
            return measure_on_gpu(case, contestant, library, effort)
        return measure(case, contestant, effort)

    if contestant != LIMITS:
        return times, library.wait
    rate = functools.cache(lambda: copy_rate(library, effort))

    def limits(case: Case) -> dict[str, list[float]]:
        return {"copy_seconds": [case.bytes_moved / rate()]} if case.bytes_moved else {}

    return limits, library.wait


def _processor() -> str:
    description = Path("/proc/cpuinfo")
    text = description.read_text() if description.exists() else ""
    model = re.search(r"model name\s*: (.*)", text)
    vectors = [name for name in ("avx512f", "avx2", "asimd") if name in text.split()]
    parts = [model[1] if model else platform.processor(), platform.machine(), *vectors[:1]]
    return ", ".join(filter(None, [*parts, f"{core_count()} cores", platform.system()]))


def _driver_release() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=20).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "of unknown release"


def _graphics_card() -> str:
    """It never raises, since the times have been taken by now."""
    try:
        from cupy.cuda import nvrtc, runtime

        name = runtime.getDeviceProperties(runtime.getDevice())["name"].decode()
        major, minor = divmod(runtime.driverGetVersion() // 10, 100)
        compiler = ".".join(map(str, nvrtc.getVersion()))
        card = f"{name}, driver {_driver_release()} (CUDA {major}.{minor}), NVRTC {compiler}"
    except Exception as error:
        card = f"a GPU that CuPy cannot describe ({error}), driver {_driver_release()}"
    return f"{card}; host {_processor()}"


_CPU = Device(
    name="cpu",
    contestants=CONTESTANTS,
    cases=rows.all_cases,
    start=_start_cpu,
    effort=Effort(batches=7, batch_seconds=0.008, splits=30),
    quick_effort=Effort(batches=5, batch_seconds=0.003, splits=5),
    rounds=2,
    hardware=_processor,
    legend=(
        "Times are medians. The ratio is the fastest peer's time over ours, and [n] is a peer's\n"
        "thread count. The limit is the time that all cores need to copy the bytes that the case\n"
        "moves, or to do its arithmetic at the FMA rate, whichever is longer. Work that mostly\n"
        "reads can beat a copy, half of whose bytes are written. On a row of peak memory the\n"
        "ratio is the leanest peer's memory over ours."
    ),
)
_CUDA = Device(
    name="cuda",
    contestants=GPU_CONTESTANTS,
    cases=gpu.all_cases,
    start=_start_gpu,
    # Long batches, so that the first launch and the last wait are a negligible part of each.
    effort=Effort(batches=7, batch_seconds=0.02),
    quick_effort=Effort(batches=5, batch_seconds=0.01),
    rounds=1,
    hardware=_graphics_card,
    legend=(
        "Times are medians over batches of calls, each of which ends when the GPU has finished.\n"
        "The ratio is the fastest peer's time over ours. The limit is the time that the case's\n"
        "bytes take at the rate of a device-to-device copy, and work that mostly reads can beat\n"
        "it. A checked operator must read its input twice."
    ),
    seconds_a_case=90,
    has_one_copy_rate=True,
)
DEVICES = {device.name: device for device in (_CPU, _CUDA)}
