"""`Program`: a series of launches with their workspace planned, run as one native call."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorkit.core.backend import Backend
from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.kernels.cpu.jit import machine_codes
from tensorkit.kernels.cpu.launcher import STACK_WORKSPACE
from tensorkit.kernels.cpu.runtime import runtime
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.loop import Loop
from tensorkit.kernels.operand import Operand, Storage
from tensorkit.kernels.workspace import Placement, locate, plan_workspace, workspace_size

__all__ = ["Program"]


class Program:
    """Launches compiled and encoded for the native launcher. It never changes, so threads share it.

    `run(inputs, outputs)` gives 0, or 1 plus the index of the launch that refused. It trusts that
    its arguments are laid out as the operands say. `repeat(inputs, outputs, times)` runs it again
    and again, which makes sense if some outputs are also inputs.
    """

    def __init__(self, launches: Sequence[Launch]) -> None:
        placements = plan_workspace(launches)
        self.workspace_bytes = workspace_size(placements)
        self._codes = machine_codes(_kernel_launches(launches))
        words = self._table(launches, placements)
        table, run = struct.pack(f"{len(words)}q", *words), runtime().run
        self.run: Callable[..., int]
        if self.workspace_bytes > STACK_WORKSPACE:
            self.run = _with_workspace(run, table, self.workspace_bytes)
        else:
            self.run = functools.partial(run, table, None)
        self.repeat = self.run

    def _table(self, launches: Sequence[Launch], placements: dict[Storage, Placement]) -> list[int]:
        """The number of launches, then each one's address, number of words, and those words."""
        words = [len(launches)]
        for launch in launches:
            if isinstance(launch, Loop):
                address, arguments = runtime().loop, self._loop(launch, placements)
            else:
                address = self._codes[launch.key].address
                arguments = [word for x in launch.values() for word in _encode(x, placements)]
            words += [address, len(arguments), *arguments]
        return words

    def _loop(self, loop: Loop, placements: dict[Storage, Placement]) -> list[int]:
        """As `cpu.tables` reads it. The first window is the workspace."""
        windows = [*locate(loop.workspace, placements), loop.workspace.shape[1], 0, 0]
        for each in loop.windows:
            size, mask = ITEMSIZE[each.start.dtype], 1 if each.alternates else -1
            windows += [*locate(each.start, placements), each.block * size, each.step * size, mask]
        tables = list(map(self._table, loop.bodies, loop.placements))
        bodies = [word for table in tables for word in table]
        counts = loop.blocks, loop.steps, loop.nanoseconds, 1 + len(loop.windows)
        return [*counts, len(bodies) - len(tables[-1]), *windows, *bodies]


def _kernel_launches(launches: Sequence[Launch]) -> Iterator[Launch]:
    for launch in launches:
        if isinstance(launch, Loop):
            for body in launch.bodies:
                yield from _kernel_launches(body)
        else:
            yield launch


def _encode(value: Operand | float, placements: dict[Storage, Placement]) -> tuple[int, ...]:
    if isinstance(value, float):
        return struct.unpack("q", struct.pack("d", value))
    if not isinstance(value, Operand):
        return (value,)
    return locate(value, placements)


def _with_workspace(run: Callable[..., int], table: bytes, nbytes: int) -> Callable[..., int]:
    borrow, give_back = Backend().borrow_workspace, Backend().return_workspace

    def call(inputs: Any, outputs: Any, times: int = 1) -> int:
        workspace = borrow(nbytes)
        try:
            return run(table, workspace, inputs, outputs, times)
        finally:
            give_back(workspace)

    return call
