"""`Work`: a line of Python for each library, which becomes a case on operands of drawn shapes."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Run, Sizes, aligned
from benchmarks.entries import INTERFACES, jax_entry, operands_for, torch_tensors
from benchmarks.rows.sweep import helpers

__all__ = ["GROUP", "Work", "draw"]

GROUP = "sweep"
_NAMES = "x", "y", "z", "u", "v"
_OPERAND = re.compile(r"([\dx]+)([TS]?)(?:<(\d+))?")
# Extents up to this are what a case is about, as in a stack of 3x3 matrices, and are not drawn.
_FIXED = 4
# Long sums cancel, and peers add in float32.
_TOLERANCE = 1024


def draw(sizes: Sizes, key: str) -> random.Random:
    """For what is drawn even without a seed. It does not depend on the other cases."""
    return random.Random(f"{sizes.seed} {key}")


@dataclass(frozen=True)
class _Operand:
    """Its `layout` may be "T" for transposed or "S" for strided. With a `bound` it is indices."""

    shape: tuple[int, ...]
    layout: str
    bound: int | None

    def __str__(self) -> str:
        bound = f"<{self.bound}" if self.bound else ""
        return f"{'x'.join(map(str, self.shape))}{self.layout}{bound}"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.layout == "T":
            return *self.shape[:-2], *self.shape[:-3:-1]
        return *self.shape[:-1], self.shape[-1] * (2 if self.layout == "S" else 1)

    def seen(self, stored: Any) -> Any:
        """A view. JAX has none, so it does this under `jit`, on the same memory as the others."""
        if self.layout == "T":
            return stored.swapaxes(-1, -2)
        return stored[..., ::2] if self.layout == "S" else stored


def _operands(text: str, extent: Callable[[int], int]) -> list[_Operand]:
    return [
        _Operand(
            tuple(extent(int(each)) for each in shape.split("x")),
            layout,
            extent(int(bound)) if bound else None,
        )
        for shape, layout, bound in _OPERAND.findall(text)
    ]


@dataclass(frozen=True)
class Work:
    """Each text is an expression in the operands `x y z u v`, `out`, `axis` and the `helpers`.

    A peer without one takes no part. The reference is NumPy's unless it is given, with `None` for
    `out`. `prepare` is evaluated once beforehand, and is `f` in `ours`. Data is uniform in `span`,
    and rounded to multiples of any `grain`. `passes` is the bytes moved over those of the operands.
    """

    name: str
    ours: str
    numpy: str
    torch: str
    jax: str
    reference: str = ""
    prepare: str = ""
    span: tuple[float, float] = (-3, 3)
    grain: float = 0
    result: str = ""
    passes: float = 2
    flops: Callable[..., int] | None = None

    def case(
        self, sizes: Sizes, shapes: str, axis: Any = ..., dtype: str = "", interface: str = ""
    ) -> Case:
        """`shapes` is as in "90x110T 110 500<90". Equal extents stay equal when they are drawn."""
        work = self.name if axis is ... else f"{self.name} axis={axis}"
        key = f"{work} {shapes} {dtype}"
        operands = _operands(shapes, lambda n: n if n <= _FIXED else sizes.count(key, n))
        choose = draw(sizes, key).choices
        (dtype,) = [dtype] if dtype else choose(["float32", "float64"], [2, 1])
        (interface,) = [interface] if interface else choose(INTERFACES, [4, 4, 1])
        lines = _Lines(self, operands, axis, interface)
        in_numpy = "NumPy BLAS" if re.search("matmul|@", self.numpy) else "NumPy"
        peers = (
            (self.numpy, in_numpy, lines.numpy),
            (self.torch, "PyTorch", lines.torch),
            (self.jax, "JAX", lines.jax),
        )
        elements = sum(math.prod(each.shape) for each in operands)
        return Case(
            group=GROUP,
            work=work,
            detail=f"{' and '.join(map(str, operands))} {dtype}, {interface}",
            inputs=partial(self._inputs, operands, dtype),
            reference=lines.reference,
            entries={OURS: lines.ours} | {name: entry for text, name, entry in peers if text},
            bytes_moved=round(self.passes * elements * np.dtype(dtype).itemsize),
            flops=self.flops(*(each.shape for each in operands)) if self.flops else 0,
            dtype=self.result or dtype,
            tolerance=_TOLERANCE if self.result != "float16" else 1,
        )

    def _inputs(self, operands: list[_Operand], dtype: str, random: Any) -> list[np.ndarray]:
        arrays = []
        for operand in operands:
            shape = operand.stored_shape
            arrays.append(aligned(shape, "int64" if operand.bound else dtype))
            values = random.uniform(*((0, operand.bound) if operand.bound else self.span), shape)
            arrays[-1][...] = np.rint(values / self.grain) * self.grain if self.grain else values
        return arrays


@dataclass(frozen=True)
class _Lines:
    """The entries of one case."""

    work: Work
    operands: list[_Operand]
    axis: Any
    interface: str

    def _seen(self, stored: Any) -> list[Any]:
        return [operand.seen(each) for operand, each in zip(self.operands, stored, strict=True)]

    def _call(self, text: str, arrays: list[Any], **names: Any) -> Callable[[], Any]:
        """As a user would write it, with no layer of calls around it."""
        scope = vars(helpers) | dict(zip(_NAMES, arrays, strict=False)) | names
        return eval(f"lambda: {text}", scope | {"axis": self.axis})

    def reference(self, *stored: np.ndarray) -> np.ndarray:
        text = self.work.reference or self.work.numpy
        value = np.asarray(self._call(text, self._seen(stored), out=None)())
        return value.astype(np.float64) if value.dtype == bool else value

    def ours(self, *stored: np.ndarray, out: np.ndarray) -> Iterator[Run]:
        import tensorkit as tk

        *arrays, target = operands_for(self.interface, *self._seen(stored), out)
        names = {"tk": tk, "Ops": tk.Ops, "out": target}
        if self.work.prepare:
            names["f"] = self._call(self.work.prepare, self._seen(stored), **names)()
        yield Run(self._call(self.work.ours, arrays, **names))

    def numpy(self, *stored: np.ndarray, out: np.ndarray) -> Iterator[Run]:
        yield Run(self._call(self.work.numpy, self._seen(stored), out=out))

    def torch(self, *stored: np.ndarray, out: np.ndarray) -> Iterator[Run]:
        import torch

        *tensors, target = torch_tensors(*self._seen(stored), out)
        names = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "out": target}
        yield Run(self._call(self.work.torch, tensors, **names))

    def jax(self, *stored: np.ndarray, out: np.ndarray) -> Iterator[Run]:
        def function(jax: Any, *arrays: Any) -> Any:
            call = self._call(self.work.jax, self._seen(arrays), jax=jax, jnp=jax.numpy)
            return call().astype(out.dtype)

        return jax_entry(lambda jax: partial(function, jax))(*stored, out=out)
