"""`Case`: one line of the table, with its data, its reference and what each contestant runs."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

__all__ = ["OURS", "Case", "Entry", "Run", "Sizes", "aligned", "size_label", "uniform"]

OURS = "tensorkit"
_ALIGNMENT = 64


@dataclass(frozen=True)
class Run:
    """A call to time. Its result is `result`, or without one what it returns."""

    call: Callable[[], Any]
    variant: str = ""
    result: Any = None


# Takes a case's inputs and `out=`, and gives each way in which a contestant does the work. They
# are NumPy arrays, or on a GPU the contestant's own.
# It imports its own library, so that no process loads that of another contestant.
Entry = Callable[..., Iterable[Run]]


@dataclass(frozen=True, kw_only=True)
class Case:
    """`reference` takes the inputs in float64, and `entries` is keyed by contestant.

    `target` is the least ratio of the fastest peer's time to ours. Reaching `copy_share` of the
    speed of a copy meets it too, unless the case `needs_both`. `tolerance` is in units of the
    result's machine epsilon. A call's time is divided by its `steps`, and `flops` are those of one.

    A case that is not a call to time has its own `measure`, which takes a contestant and an effort
    and gives figures in `unit`. Its entries only say who takes part.

    Where the contestants fit different models, `score` takes the same two and gives each variant's
    test score on each split of the data.
    """

    group: str
    work: str
    detail: str
    inputs: Callable[[np.random.Generator], list[np.ndarray]]
    reference: Callable[..., Any]
    entries: Mapping[str, Entry | None]
    bytes_moved: int
    flops: int = 0
    dtype: str = "float32"
    target: float | None = None
    copy_share: float | None = None
    needs_both: bool = False
    tolerance: float = 32
    out_padding: int = 0
    is_quick: bool = False
    steps: int = 1
    unit: str = "seconds"
    measure: Callable[..., dict[str, list[float]]] | None = None
    score: Callable[..., dict[str, list[float]]] | None = None

    @property
    def name(self) -> str:
        return f"{self.group}: {self.work}, {self.detail}"


@dataclass(frozen=True)
class Sizes:
    """Extents as they are written or, with a seed, odd ones near them."""

    seed: int | None = None

    def shape(self, key: str, *extents: int) -> tuple[int, ...]:
        """The draw depends on the seed and the arguments alone, so a filter does not change it."""
        if self.seed is None:
            return extents
        draw = random.Random(f"{self.seed} {key} {extents}")
        return tuple(int(extent * draw.uniform(0.7, 1.3)) | 1 for extent in extents)

    def count(self, key: str, nominal: int) -> int:
        return self.shape(key, nominal)[0]


def size_label(nominal: int, count: int) -> str:
    """A power of ten as a filter names it, followed by the true count if that differs."""
    label = f"1e{round(math.log10(nominal))}"
    return label if count == nominal else f"{label} ({count:,})"


def aligned(shape: tuple[int, ...], dtype: Any, padding: int = 0) -> np.ndarray:
    """An array that starts on a cache line, with `padding` unused elements after each row."""
    whole = (*shape[:-1], shape[-1] + padding) if padding else shape
    nbytes = math.prod(whole) * np.dtype(dtype).itemsize
    storage = np.zeros(nbytes + _ALIGNMENT, np.uint8)
    start = -storage.ctypes.data % _ALIGNMENT
    array = storage[start : start + nbytes].view(dtype).reshape(whole)
    return array[..., : shape[-1]] if padding else array


def uniform(
    dtype: str, *shapes: tuple[int, ...], span: tuple[float, float] = (-3, 3), padding: int = 0
) -> Callable[[np.random.Generator], list[np.ndarray]]:
    """The `inputs` of a case: one random array of each shape."""

    def inputs(random: np.random.Generator) -> list[np.ndarray]:
        arrays = [aligned(shape, dtype, padding) for shape in shapes]
        for array in arrays:
            array[...] = random.uniform(*span, array.shape)
        return arrays

    return inputs
