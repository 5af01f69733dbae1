"""`Predictor`: a model's compiled inference, which takes a long input in pieces."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkit.core import storage
from tensorkit.core.arrays import Array
from tensorkit.graph.function import remember
from tensorkit.graph.kinds import kind_of
from tensorkit.graph.routine import Routine
from tensorkit.graph.trace import Value
from tensorkit.nn.blueprint import blueprint
from tensorkit.nn.building import gather, output_of, rehearse, require_finite_input
from tensorkit.nn.component import Revision
from tensorkit.nn.data import as_data, in_order
from tensorkit.nn.passes import Pass

if TYPE_CHECKING:
    from tensorkit.nn.layer import Layer

__all__ = ["Predictor", "piece_rows"]

# The elements of a piece's widest layer: what stays in a CPU's caches, and what fills a GPU.
_PIECE = {"cpu": 1 << 17, "cuda": 1 << 24}
_FEWEST_ROWS = 256
_MOST_ELEMENTS = 1 << 24


def piece_rows(model: Layer, x: Array) -> int:
    """How many rows of data like `x` go through the model at once."""
    run = rehearse(model, x)
    values = [each for each in (*run.inputs.values(), *run.outputs.values()) if type(each) is Value]
    widest = max(1, *(math.prod(each.node.shape[1:]) for each in values))
    return max(_PIECE[model.device] // widest, min(_FEWEST_ROWS, _MOST_ELEMENTS // widest), 1)


class Predictor:
    def __init__(self, model: Layer) -> None:
        self._model, self._device, tensors = model, model.device, model._tensors().values()
        if any(each.view is not None and each.view.device != self._device for each in tensors):
            gather(model, self._device)
        state = {each: each.view for each in tensors}
        self.revision = Revision(model.named_layers().values(), state.values())
        self._routine = Routine("predict", self._forward, state, blueprint(model))
        self._check = Routine("predict", self._require_finite, {})
        self._rows: dict[Hashable, int] = {}

    def _require_finite(self, state: Any, x: Value) -> Any:
        require_finite_input("predict", self._model, x)
        return [], {}

    def _forward(self, state: Mapping[Any, Value], x: Value) -> Any:
        self._require_finite(state, x)
        with Pass(self._model.dtype.name, state).active():
            return [output_of(self._model, x)], {}

    def predict(self, given: Any) -> Any:
        if type(given) is np.ndarray and (variant := self._routine.known(inputs := (given,))):
            variant.run(inputs, (result := variant.allocators[0](),))
            return result
        x = as_data("predict", "x", in_order("predict", given, self._model._columns))
        if (rows := self._rows.get(key := x.shape[1:])) is None:
            remember(self._rows, key, rows := piece_rows(self._model, x))
        result = self._piece(x) if x.shape[0] <= rows else self._pieces(x, rows)
        return kind_of((given,)).wrap(storage.moved(result, storage.device_of(x), "predict"))

    def _piece(self, x: Array) -> Array:
        return self._routine(storage.moved(x, self._device, "predict"))[0]

    def _pieces(self, x: Array, rows: int) -> Array:
        try:
            first = self._piece(x[:rows])
            shape = x.shape[0], *first.shape[1:]
            result = storage.allocate(shape, first.dtype.name, storage.device_of(x))
            for start in range(0, x.shape[0], rows):
                piece = self._piece(x[start : start + rows]) if start else first
                storage.copy_bytes(result[start : start + rows], piece)
        except ValueError:
            # A piece counts rows from its own start.
            try:
                self._check(x)
            except ValueError as error:
                raise error from None
            raise
        return result
