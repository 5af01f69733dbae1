"""Plans where the temporaries of a series of launches lie in one block of memory."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tensorkit.core.alignment import align_up
from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.kernels.operand import Operand, Storage

__all__ = ["Placement", "locate", "lower_bound", "plan_workspace", "workspace_size"]

# Placing by size takes quadratic time.
_MOST_SORTED = 1000


class _Launch(Protocol):
    @property
    def operands(self) -> list[Operand]: ...


@dataclass
class Placement:
    """Where a temporary lies in the workspace, and the first and last launch that use it."""

    nbytes: int
    first: int
    last: int
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + align_up(self.nbytes)


def plan_workspace(launches: Sequence[_Launch]) -> dict[Storage, Placement]:
    """Gives each temporary the lowest aligned offset that is free throughout its lifetime.

    They are placed as they are born. If that leaves holes, placing the largest first may do better.
    """
    placements: dict[Storage, Placement] = {}
    for step, launch in enumerate(launches):
        for operand in launch.operands:
            if (storage := operand.storage) is not None and storage.argument is None:
                placements.setdefault(storage, Placement(storage.nbytes, step, step)).last = step
    live: list[Placement] = []
    for placement in placements.values():
        live = [each for each in live if each.last >= placement.first]
        _place_among(placement, live)
        live.append(placement)
    size = workspace_size(placements)
    if size == lower_bound(placements) or len(placements) > _MOST_SORTED:
        return placements
    by_size: dict[Storage, Placement] = {}
    for storage, born in sorted(placements.items(), key=lambda pair: -pair[1].nbytes):
        others = [p for p in by_size.values() if p.first <= born.last and born.first <= p.last]
        _place_among(by_size.setdefault(storage, replace(born, offset=0)), others)
    return (
        {each: by_size[each] for each in placements}
        if workspace_size(by_size) < size
        else placements
    )


def _place_among(placement: Placement, others: Iterable[Placement]) -> None:
    for other in sorted(others, key=lambda each: each.offset):
        if placement.end <= other.offset:
            break
        placement.offset = max(placement.offset, other.end)


def workspace_size(placements: dict[Storage, Placement]) -> int:
    return max((each.end for each in placements.values()), default=0)


def lower_bound(placements: dict[Storage, Placement]) -> int:
    """The most aligned bytes that are alive at once."""
    changes: Counter[int] = Counter()
    for each in placements.values():
        changes[each.first] += align_up(each.nbytes)
        changes[each.last + 1] -= align_up(each.nbytes)
    return max(itertools.accumulate((changes[step] for step in sorted(changes)), initial=0))


def locate(operand: Operand, placements: dict[Storage, Placement]) -> tuple[int, int]:
    """An address as the number of a base, of which 0 is the workspace, and a distance from it."""
    assert operand.storage is not None
    # The offset of an empty window may lie beyond its storage, which is empty too.
    distance = operand.offset * ITEMSIZE[operand.dtype] if operand.size else 0
    if operand.storage.argument is None:
        return 0, placements[operand.storage].offset + distance
    return 1 + operand.storage.argument, distance
