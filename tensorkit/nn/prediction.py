"""`Predictor`: a model's compiled inference, which takes a long input in pieces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkit.core import storage
from tensorkit.core.arrays import Array, needs_gradient
from tensorkit.core.views import unwrap
from tensorkit.graph.function import Function, remember
from tensorkit.graph.kinds import TORCH, VIEW, kind_of
from tensorkit.graph.routine import Routine
from tensorkit.graph.trace import Value
from tensorkit.nn.blueprint import blueprint
from tensorkit.nn.building import gather
from tensorkit.nn.component import Revision
from tensorkit.nn.data import as_series, items_of, not_finite
from tensorkit.nn.passes import Pass
from tensorkit.nn.rehearsal import rehearse
from tensorkit.nn.tracing import check_input, output_of, series_input, without_padding
from tensorkit.operators.ragged import as_lengths, is_listed, over_series, series_of

if TYPE_CHECKING:
    from tensorkit.nn.layer import Layer

__all__ = ["Predictor", "inference"]


def inference(
    model: Layer, state: Mapping[Any, Value], x: Value, lengths: Value | None = None
) -> list[Value]:
    """In a trace, the output and any lengths that it has. `state` has each parameter's value."""
    lengths = check_input("predict", model, x, lengths)
    with Pass(model.dtype.name, state).active() as run:
        output = output_of(model, series_input(run, x, lengths))
        return [each for each in without_padding(run, output) if each is not None]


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

    def _require_finite(self, state: Any, x: Value, lengths: Value | None = None) -> Any:
        check_input("predict", self._model, x, lengths)
        return [], {}

    def _forward(self, state: Mapping[Any, Value], x: Value, lengths: Value | None = None) -> Any:
        return inference(self._model, state, x, lengths), {}

    def predict(self, given: Any, lengths: Any) -> Any:
        is_plain = type(given) is np.ndarray and lengths is None
        if is_plain and (result := self._if_planned(given)) is not None:
            return result
        if needs_gradient(given if is_listed(given) else (given,)):
            return self._with_gradient(given, lengths)
        if lengths is None and (kind := kind_of((given,))) in (VIEW, TORCH):
            result = self._if_planned(unwrap(kind.read(given, "predict: x")))
            if result is not None:
                return kind.wrap(result)
        if items := items_of("predict", "x", given, lengths, self._model._columns):
            return self._of_list(items, kind_of((next(iter(given)),)).wrap)
        x, lengths = as_series("predict", given, lengths, self._model._columns)
        return kind_of((given,)).wrap(self.outputs(x, lengths)[0])

    def _if_planned(self, x: Array) -> Array | None:
        """The output, if a piece of this layout has been through the model and given no lengths."""
        if (variant := self._routine.known(inputs := (x,))) is None or len(variant.allocators) > 1:
            return None
        variant.run(inputs, (result := variant.allocators[0](),))
        return result

    @functools.cached_property
    def _as_operator(self) -> Function:
        def build(x: Value, *lengths: Value) -> list[Value]:
            lift = x.require_trace("predict").lift
            state = {each: lift(each.view, "predict") for each in self._model._tensors().values()}
            return inference(self._model, state, x, *lengths)

        return Function("predict", build)

    def _with_gradient(self, given: Any, lengths: Any) -> Any:
        """In one piece, as an operator that joins PyTorch's autograd."""

        def run(x: Any, lengths: Any, *_: Any) -> tuple[Any, Any]:
            others = () if lengths is None else (as_lengths("predict", lengths),)
            return (*self._as_operator(x, *others), None)[:2]  # type: ignore[return-value]

        items = series_of("predict", given, lengths, 1)
        return over_series("predict", items, run) if items else run(given, lengths)[0]

    def _of_list(self, items: list[Array], wrap: Callable[[Array], Any]) -> Any:
        def of_group(x: Array, lengths: Array, group: Array) -> tuple[Array, Any]:
            try:
                output, counts = self.outputs(x, lengths)
            except ValueError:
                # A group counts only its own rows.
                values = storage.moved(x, "cpu", "predict")
                for row, *rest in np.argwhere(~np.isfinite(values))[:1].tolist():
                    index, value = (group[row], *rest), values[row, *rest]
                    raise not_finite("predict", "x", x.dtype.name, index, value) from None
                raise
            return output, None if counts is None else storage.moved(counts, "cpu", "predict")

        return over_series("predict", items, of_group, wrap)

    def outputs(self, x: Array, lengths: Array | None) -> tuple[Array, Array | None]:
        """The output and any lengths that it has, on the device of `x`."""
        if (rows := self._rows.get(key := x.shape[1:])) is None:
            remember(self._rows, key, rows := rehearse(self._model, x).piece_rows(self._device))
        inputs, device = (x,) if lengths is None else (x, lengths), storage.device_of(x)
        is_short = x.shape[0] <= rows
        results = self._routine(*self._placed(inputs)) if is_short else self._pieces(inputs, rows)
        output, *counts = (storage.moved(each, device, "predict") for each in results)
        return output, counts[0] if counts else None

    def _placed(self, inputs: Sequence[Array], rows: Any = ...) -> tuple[Array, ...]:
        return tuple([storage.moved(x[rows], self._device, "predict") for x in inputs])

    def _pieces(self, inputs: Sequence[Array], rows: int) -> Sequence[Array]:
        count, device = inputs[0].shape[0], storage.device_of(inputs[0])
        results: list[Array] = []
        try:
            for start in range(0, count, rows):
                piece = self._placed(inputs, span := slice(start, start + rows))
                variant = self._routine.variant(piece)
                results = results or [
                    storage.allocate((count, *x.shape[1:]), x.dtype, device)
                    for x in variant.plan.results
                ]
                parts = tuple([each[span] for each in results])
                # A GPU's plan relies on the alignment of new results.
                if device == self._device == "cpu":
                    variant.run(piece, parts)
                else:
                    for part, found in zip(parts, self._routine(*piece), strict=True):
                        storage.copy_bytes(part, found)
        except ValueError:
            # A piece counts rows from its own start.
            try:
                self._check(*(storage.moved(each, device, "predict") for each in inputs))
            except ValueError as error:
                raise error from None
            raise
        return results
