"""Setting each `Standardize` of a model from the data that reaches it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.spec import TensorSpec
from tensorkit.graph.primitives import convert
from tensorkit.graph.trace import Value
from tensorkit.nn.batches import Rows
from tensorkit.nn.data import Samples
from tensorkit.nn.normalization import Standardize
from tensorkit.nn.objective import Objective, State
from tensorkit.nn.parameter import Store, read, write
from tensorkit.operators.lengths import masked
from tensorkit.operators.ops import Ops

__all__ = ["awaiting", "standardize"]


def awaiting(objective: Objective, stage: int) -> list[Standardize]:
    return [
        each for each in objective.layers if isinstance(each, Standardize) and each.awaits(stage)
    ]


def standardize(objective: Objective, rows: Rows, stage: int) -> None:
    """Sets each `Standardize` that awaits data of this stage, in the order of the flow."""
    if waiting := awaiting(objective, stage):
        for layer, visit in objective.rehearsal(rows.samples).visits.items():
            if layer in waiting and (taken := visit.input):
                moments = _moments(objective, layer, rows, taken.shape[-1])
                layer.adopt(*moments, taken.dtype_name, stage)


def _moments(
    objective: Objective, layer: Standardize, rows: Rows, width: int
) -> tuple[Array, Array]:
    """The mean and variance of what reaches `layer`. A second sweep is about the first mean."""
    specs = dict.fromkeys(("centre", 1, 2), TensorSpec(width, "float64"))
    sums = Store({**specs, "padding": TensorSpec((), "float64")}, objective.device)

    def body(state: State, batch: Samples) -> Any:
        run = objective.traced("fit", state, batch)[1]
        x = convert(run.inputs[layer], "float64") - state["centre"]
        axes, count = tuple(range(x.ndim - 1)), rows.count * math.prod(x.shape[1:-1])
        updates: dict[Any, Value] = {}
        if (lengths := run.padding.lengths(run.inputs[layer])) is not None:
            x, missing = masked(x, lengths), Ops.sum_reduce(x.shape[1] - lengths)
            updates["padding"] = state["padding"] + missing / float(rows.count * x.shape[1])
        updates |= {n: state[n] + Ops.sum_reduce(x**n, axes) / float(count) for n in (1, 2)}
        return None, updates

    role = objective.layers.index(layer), rows.count
    sweep = objective.sweep("Standardize", body, sums.views, role)
    run = sweep.over(rows, objective.piece_rows(rows))
    run()
    real = 1 - float(read(sums.views["padding"]))
    centre = read(sums.views[1]) / real
    sums.set_zero()
    write(sums.views["centre"], centre)
    run()
    with np.errstate(all="ignore"):
        shift, square = (read(sums.views[n]) / real for n in (1, 2))
        return centre + shift, square - shift**2
