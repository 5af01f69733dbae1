"""What a schedule may know about the machine that it is written for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from tensorkit.core.dtypes import ITEMSIZE

__all__ = [
    "C99",
    "CUDA",
    "WARP",
    "Target",
    "scheduled_device",
    "scheduled_target",
    "scheduling_for",
]

WARP = 32

_scheduled: ContextVar[Target | None] = ContextVar("scheduled", default=None)


@dataclass(frozen=True)
class Target:
    """`vector_bytes` and `registers` size the tiles. The rest is for LLVM."""

    name: str
    vector_bytes: int
    registers: int
    triple: str = ""
    cpu: str = ""
    features: str = ""

    @property
    def is_gpu(self) -> bool:
        return self.name == "cuda"

    @property
    def is_native(self) -> bool:
        """Whether it is a CPU whose vectors and caches are known, unlike that of exported C."""
        return bool(self.triple)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def lanes(self, *dtypes: str) -> int:
        """How many lanes one instruction serves, for the widest of `dtypes`."""
        if self.is_gpu:
            return WARP
        return self.vector_bytes // max([4, *(ITEMSIZE[dtype] for dtype in dtypes)]) or 1


CUDA = Target("cuda", vector_bytes=128, registers=32)
C99 = Target("c99", vector_bytes=32, registers=16)


def scheduled_target() -> Target:
    """Inside a schedule, the target of its launches. Elsewhere, this processor."""
    from tensorkit.kernels.cpu.targets import running_target

    return _scheduled.get() or running_target()


def scheduled_device() -> str:
    """Inside a schedule, the device that its launches will run on: "cpu" or "cuda"."""
    return "cuda" if _scheduled.get() is CUDA else "cpu"


@contextmanager
def scheduling_for(target: Target) -> Iterator[None]:
    token = _scheduled.set(target)
    try:
        yield
    finally:
        _scheduled.reset(token)
