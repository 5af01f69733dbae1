"""How the tasks of a phase lie on the GPU's blocks, and how many blocks a launch needs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorkit.core.alignment import align_up
from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.functional.expression import Expr, walk
from tensorkit.kernels import statements as st
from tensorkit.kernels.analysis import folded
from tensorkit.kernels.target import WARP

__all__ = ["Grid", "shared_array"]

_THREADS = 128
# What every GPU gives a block without being asked.
_SHARED_BYTES = 48 * 1024
_MOST_BLOCKS = 1 << 20
# The limit where each block needs scratch in global memory, or the tasks cannot be counted.
_FEW_BLOCKS = 512


def shared_array(statement: st.Statement, width: int) -> tuple[str, int] | None:
    """The dtype and the size of the array that the lanes need to share for `statement`."""
    if isinstance(statement, st.Scratch):
        return statement.memory.dtype, max(statement.size, 1)
    if isinstance(statement, st.ReduceLanes) and width > WARP:
        return statement.value.dtype, width // WARP
    if isinstance(statement, st.TransposeLanes):
        # One spare column keeps the reads in different banks.
        return statement.rows[0].dtype, width * (width + 1)
    return None


@dataclass(frozen=True)
class Grid:
    """A block is `width` threads by `tasks`. The blocks of any grid stride over all the tasks.

    Scratch that does not fit shared memory `spills` into global memory.
    """

    extents: tuple[Expr, ...]
    width: int
    tasks: int
    scratch_bytes: int

    @classmethod
    def of(cls, phase: st.Phase) -> Grid:
        arrays = filter(None, (shared_array(each, phase.width) for each in st.nested(phase.body)))
        nbytes = sum(align_up(ITEMSIZE[dtype] * size, 16) for dtype, size in arrays)
        # Tasks can share a block only if they never wait for more than their own warp.
        tasks = _THREADS // phase.width if phase.width <= WARP else 1
        while tasks > 1 and tasks * nbytes > _SHARED_BYTES:
            tasks //= 2
        return cls(phase.extents, phase.width, tasks, nbytes)

    @property
    def spills(self) -> bool:
        return self.scratch_bytes > _SHARED_BYTES

    def blocks(self, parameters: Mapping[Any, Any]) -> int:
        """How many to launch for these values of the kernel's parameters; 0 if there is no task."""
        values: dict[Expr, int] = {}
        for expr in walk(self.extents):
            if expr.args or expr.is_float:
                value = folded(expr, [values[each] for each in expr.args])
            else:
                value = expr.data if expr.op == "constant" else parameters[expr]
            if value is None:
                return _FEW_BLOCKS
            values[expr] = value
        count = math.prod(max(values[each], 0) for each in self.extents)
        return min(-(-count // self.tasks), _FEW_BLOCKS if self.spills else _MOST_BLOCKS)
