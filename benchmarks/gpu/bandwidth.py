"""Work that the GPU's memory limits, on about 10^8 elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from benchmarks.case import OURS, Entry, Sizes, size_label
from benchmarks.entries import tensorkit_entry, torch_entry
from benchmarks.gpu import kernels
from benchmarks.gpu.case import COUNT, GpuCase, gpu_case
from benchmarks.rows import checked, paths
from benchmarks.rows.sweep.helpers import softmax

__all__ = ["cases"]

_GOAL = {"target": 1, "copy_share": 0.85, "needs_both": True}
_FACTOR = 1.75
_SHORT_ROW, _LONG_ROW, _SOFTMAX_ROW = 10, 10_000, 1000
_PATH_LENGTH, _PATH_DIMENSIONS = 100, (3, 32)
# Peers add in float32, and a sum can cancel to far less than its partial sums.
_SUM_TOLERANCE = 2048


def _entries(ours: Entry, in_cupy: Entry, in_torch: Entry) -> dict[str, Entry]:
    return {OURS: ours, "CuPy": in_cupy, "PyTorch": in_torch}


def _matrix(sizes: Sizes, width: int) -> tuple[int, int]:
    columns = sizes.count("GPU row", width)
    return sizes.count("GPU", COUNT) // columns, columns


def _detail(shape: tuple[int, ...]) -> str:
    return f"{'x'.join(map(str, shape))} float32"


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


def _elementwise(sizes: Sizes) -> Iterator[GpuCase]:
    count = sizes.count("GPU", COUNT)

    def flat(work: str, arity: int, dtype: str, **fields: Any) -> GpuCase:
        fields |= {"group": "memory", "work": work, "detail": f"{size_label(COUNT, count)} {dtype}"}
        return gpu_case([(count,)] * arity, (count,), dtype=dtype, **_GOAL, **fields)

    entries = _entries(
        tensorkit_entry(lambda tk: tk.transforms.Scale(_FACTOR).apply),
        kernels.elementwise("x", f"x * T({_FACTOR})"),
        torch_entry(lambda torch: lambda x, out: torch.mul(x, _FACTOR, out=out)),
    )
    yield flat("Scale", 1, "float32", reference=lambda x: x * _FACTOR, entries=entries)
    entries = _entries(
        tensorkit_entry(attrgetter("Ops.tanh")),
        kernels.elementwise("x", "tanh(x)"),
        torch_entry(attrgetter("tanh")),
    )
    yield flat("tanh", 1, "float32", reference=np.tanh, entries=entries)
    entries = _entries(
        tensorkit_entry(lambda tk: tk.compile(_multiply_add)),
        kernels.elementwise("abc", "a * b + c"),
        torch_entry(lambda torch: lambda a, b, c, out: torch.addcmul(c, a, b, out=out)),
    )
    for dtype in ("float32", "float16", "float64"):
        fields = {"tolerance": 4, "is_quick": dtype == "float32"}
        yield flat("a*b + c", 3, dtype, reference=_multiply_add, entries=entries, **fields)


def _strided(sizes: Sizes) -> Iterator[GpuCase]:
    shape = _matrix(sizes, _SHORT_ROW)
    yield gpu_case(
        [shape, shape[1:]],
        shape,
        group="memory",
        work="add a row",
        detail=_detail(shape),
        row_axes=(0, None),
        reference=np.add,
        entries=_entries(
            tensorkit_entry(attrgetter("Ops.add")),
            kernels.elementwise("xy", "x + y"),
            torch_entry(attrgetter("add")),
        ),
        **_GOAL,
    )
    shape = _matrix(sizes, _LONG_ROW)
    yield gpu_case(
        [shape],
        shape[::-1],
        group="memory",
        work="transpose",
        detail=_detail(shape),
        row_axes=(1,),
        reference=np.transpose,
        entries=_entries(
            tensorkit_entry(attrgetter("transpose")),
            kernels.transpose,
            torch_entry(lambda _: lambda x, out: out.copy_(x.T)),
        ),
        **_GOAL,
    )
    for work, reference in checked.REFERENCES.items():
        transposes = work == "transpose"
        yield gpu_case(
            [shape],
            shape[::-1] if transposes else shape,
            group="checked",
            work=work,
            detail=f"{_detail(shape)}, padded",
            padding=checked.PADDING,
            # Nothing may be written until all is checked, and no cache holds so much.
            reads=2,
            row_axes=(int(transposes),),
            reference=reference,
            entries=_entries(
                checked.through_checked(work), kernels.checked(work), checked.in_torch(work)
            ),
            is_quick=transposes,
            **_GOAL,
        )


def _paths(sizes: Sizes) -> Iterator[GpuCase]:
    """The transformed paths are what holds 10^8 elements."""
    works = "transform_path", "transform_path_backprop"
    for work, nominal in itertools.product(works, _PATH_DIMENSIONS):
        one = sizes.shape("GPU paths", _PATH_LENGTH, nominal)
        batch = sizes.count("GPU", COUNT) // max(map(math.prod, paths.path_shapes(work, one)))
        given, result = paths.path_shapes(work, (batch, *one))
        on_cpu = paths.path_case(work, (batch, *one), "float32")
        yield gpu_case(
            [given],
            result,
            group=on_cpu.group,
            work=work,
            detail=on_cpu.detail,
            reference=on_cpu.reference,
            entries=_entries(
                on_cpu.entries[OURS], kernels.path(work, *one), paths.array_peers(work)["PyTorch"]
            ),
            is_quick=(work, nominal) == (works[0], _PATH_DIMENSIONS[0]),
            **_GOAL,
        )


def _reductions(sizes: Sizes) -> Iterator[GpuCase]:
    sums = {"sum": (sizes.count("GPU", COUNT),), "column sum": _matrix(sizes, _LONG_ROW)}
    for work, shape in sums.items():
        yield gpu_case(
            [shape],
            shape[1:],
            group="reduction",
            work=work,
            detail=_detail(shape) if shape[1:] else f"{size_label(COUNT, *shape)} float32",
            # The result is small enough to be compared whole.
            row_axes=(None,),
            reference=partial(np.sum, axis=0, dtype=np.float64),
            entries=_entries(
                tensorkit_entry(lambda tk: partial(tk.Ops.sum_reduce, axis=0)),
                kernels.summed,
                torch_entry(lambda torch: partial(torch.sum, dim=0)),
            ),
            tolerance=_SUM_TOLERANCE,
            is_quick=work == "sum",
        )
    shape = _matrix(sizes, _SOFTMAX_ROW)
    yield gpu_case(
        [shape],
        shape,
        group="reduction",
        work="row softmax",
        detail=_detail(shape),
        reference=partial(softmax, axis=1),
        entries=_entries(
            tensorkit_entry(attrgetter("softmax")),
            kernels.softmax,
            torch_entry(lambda torch: partial(torch.softmax, dim=1)),
        ),
    )


def cases(sizes: Sizes) -> Iterator[GpuCase]:
    for group in (_elementwise, _strided, _paths, _reductions):
        yield from group(sizes)
