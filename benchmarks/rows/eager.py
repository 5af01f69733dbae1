"""The cost of one call, on so few elements that the work is nothing."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from benchmarks.case import OURS, Case, Sizes, size_label, uniform
from benchmarks.entries import INTERFACES, jax_entry, numpy_entry, tensorkit_entry, torch_entry

__all__ = ["cases"]

_COUNT = 100


def cases(sizes: Sizes) -> Iterator[Case]:
    count = sizes.count("eager", _COUNT)
    for interface in INTERFACES:
        for name, arity in (("add", 2), ("tanh", 1)):
            entries = {
                OURS: tensorkit_entry(attrgetter(f"Ops.{name}"), interface),
                "PyTorch": torch_entry(attrgetter(name)),
                "JAX": jax_entry(attrgetter(f"numpy.{name}")),
            }
            if interface == "NumPy arrays":
                entries["NumPy"] = numpy_entry(attrgetter(name))
            yield Case(
                group="eager",
                work=name,
                detail=f"{size_label(_COUNT, count)} float32, {interface}",
                inputs=uniform("float32", *[(count,)] * arity),
                reference=getattr(np, name),
                entries=entries,
                bytes_moved=4 * count * (arity + 1),
                target=1 if interface == "views" else None,
                is_quick=interface == "views",
            )
