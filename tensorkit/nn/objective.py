"""`Objective`: a model with its loss, traced in the ways that every optimizer needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkit.core import storage
from tensorkit.core.alignment import get_aligned_bytes
from tensorkit.core.arrays import Array
from tensorkit.core.spec import TensorSpec
from tensorkit.core.views import unwrap
from tensorkit.graph.function import remember
from tensorkit.graph.gradient import gradients
from tensorkit.graph.node import SUM, ancestors
from tensorkit.graph.primitives import convert, fold, placeholder, refuse_where
from tensorkit.graph.routine import Routine
from tensorkit.graph.trace import Value
from tensorkit.nn.batches import Rows, Sweep
from tensorkit.nn.blueprint import blueprint
from tensorkit.nn.building import gather
from tensorkit.nn.component import Component, Revision
from tensorkit.nn.data import Samples
from tensorkit.nn.layer import Layer
from tensorkit.nn.losses import Loss
from tensorkit.nn.parameter import read
from tensorkit.nn.passes import Pass
from tensorkit.nn.rehearsal import Rehearsal, rehearse
from tensorkit.nn.tracing import check_input, output_of, series_input
from tensorkit.operators.lengths import held, masked
from tensorkit.operators.ops import Ops

__all__ = ["Objective", "State", "step_weights"]

State = Mapping[Any, Value]


class Objective:
    """For a built model, for as long as `revision` is not stale. `others` are traced with it.

    `flat` is all of the trained parameters, with the zeros that align them.
    """

    def __init__(self, model: Layer, loss: Loss, *others: Component) -> None:
        self.model, self.loss, self.layers = model, loss, list(model.named_layers().values())
        self.dtype, self.device = model.dtype.name, model.device
        self.store = gather(model, self.device)
        self.revision = Revision([*self.layers, loss, *others], self.store.views.values())
        self._blueprint = blueprint(model, loss, *others)
        self.trained = {name: x for name, x in model._tensors().items() if x.is_trained}
        count = get_aligned_bytes([each.spec for each in self.trained.values()])
        spec = TensorSpec(count // np.dtype(self.dtype).itemsize, self.dtype)
        self.flat: Array = unwrap(self.store.buffer.view(spec))
        kept = (view for x, view in self.store.views.items() if not x.is_trained)
        self._changing = [self.flat, *(unwrap(x) for x in kept if x.dtype == self.dtype)]
        self._checks: dict[Hashable, Routine] = {}
        self._rehearsals: dict[Hashable, Rehearsal] = {}

    def identity(self, role: Hashable) -> Hashable | None:
        """For a routine that depends on nothing but these components and its `role`."""
        return self._blueprint and (self._blueprint, role)

    def part(self, skipped: int) -> Layer:
        """The model without its first layers."""
        return self.model[skipped:] if skipped else self.model  # type: ignore[index]

    def rehearsal(self, samples: Samples) -> Rehearsal:
        """Of the part of the model that `samples` go through, outside training."""
        key = samples.skipped, samples.x.shape, samples.x.dtype
        if (found := self._rehearsals.get(key)) is None:
            remember(
                self._rehearsals, key, found := rehearse(self.part(samples.skipped), samples.x)
            )
        return found

    def piece_rows(self, rows: Rows) -> int:
        return self.rehearsal(rows.samples).piece_rows(self.device)

    def traced(
        self, operation: str, state: State, batch: Samples, clock: Any = None
    ) -> tuple[Value, Pass]:
        """The output, with the checks on the input."""
        lengths = check_input(operation, self.model, batch.x, batch.lengths)
        with Pass(self.dtype, state, clock).active() as run:
            x = series_input(run, batch.x, lengths)
            return output_of(self.part(batch.skipped), x), run

    def forward(
        self, operation: str, state: State, batch: Samples, clock: Any = None
    ) -> tuple[Value, Value, Pass]:
        """The output and the target, with the checks on both. With a `clock` the model trains."""
        output, run = self.traced(operation, state, batch, clock)
        output, y = convert(output, self.dtype), batch.y
        lengths = run.padding.lengths(output)
        _require_matching(operation, output, lengths, batch)
        if lengths is not None and y.shape[:2] == output.shape[:2]:
            y = held(y, lengths)
        return output, self.loss.target(operation, output, y), run

    def total(
        self, operation: str, state: State, batch: Samples, clock: Any = None
    ) -> tuple[Value, Pass]:
        """The sum over the batch of each sample's weighted mean loss, in float64."""
        output, target, run = self.forward(operation, state, batch, clock)
        lengths = run.padding.lengths(output)
        if lengths is not None and target.shape[:2] == output.shape[:2]:
            target = run.padding.declare(target, lengths)
        with Pass(self.dtype, state, is_open=True, padding=run.padding).active():
            values = run.padding.watched(self.loss.name, self.loss.values, output, target)
        if lengths is not None:
            if values.shape[:2] != output.shape[:2]:
                raise ValueError(
                    f"{operation}: cannot leave out the padding, since the loss {self.loss.name} "
                    f"gives shape {values.shape}; make it give a value for each step"
                )
            values = masked(values, lengths) * step_weights(values, lengths)
        if batch.weights is not None:
            if not values.ndim:
                raise ValueError(
                    f"{operation}: cannot weight the samples, since the loss {self.loss.name} "
                    "gives their mean; make it give a value for each"
                )
            values = values * batch.weights.reshape(-1, *[1] * (values.ndim - 1))
        summed = fold(SUM, values, range(values.ndim), "float64", keepdims=False)
        return summed * (output.shape[0] / max(values.size, 1)), run

    def slopes(self, operation: str, state: State, total: Value, factor: float) -> list[Value]:
        """The gradient of `factor * total` in each trained parameter."""
        seed = total.require_trace(operation).lift(factor, operation)
        return gradients(operation, [total], [seed], [state[x] for x in self.trained.values()])

    def _keep_checks(self, state: State, anchor: Value, *, of_data: bool) -> None:
        """Keeps the checks that depend on the data alone, or else only the others."""
        trace = anchor.require_trace("fit")
        own = {value.node for key, value in state.items() if key != "batch"}
        trace.checks = [x for x in trace.checks if own.isdisjoint(ancestors([x])) == of_data]

    def checked(self, operation: str, samples: Samples) -> Samples:
        """On the device but for the weights, once they pass the checks that sweeps leave out."""
        placed = self.placed(operation, replace(samples, weights=None))
        form = placed.form

        def build(state: State, *columns: Value) -> Any:
            step = placeholder((), "int64")
            self.total(operation, state, Samples.of(form, columns), (step, step))
            self._keep_checks({**state, "step": step}, step, of_data=True)
            return [], {}

        if (key := (operation, form)) not in self._checks:
            identity = self.identity(("checks", form))
            self._checks[key] = Routine(operation, build, self.store.views, identity)
        self._checks[key](*placed.columns)
        return replace(placed, weights=samples.weights, target_lengths=None)

    def placed(self, operation: str, samples: Samples) -> Samples:
        columns = [storage.moved(each, self.device, operation) for each in samples.columns]
        return Samples.of(samples.form, columns)

    def sweep(
        self, name: str, body: Callable[..., Any], state: Mapping[Any, Any], role: Hashable
    ) -> Sweep:
        """A sweep over data that has been `checked`, with the model's tensors in its state."""

        def unchecked(state: State, batch: Samples, *entries: Value) -> Any:
            result = body(state, batch, *entries)
            self._keep_checks(state, batch.x, of_data=False)
            return result

        dtype = None if self.model.keeps_dtype else self.dtype
        state = {**self.store.views, **state}
        return Sweep(name, unchecked, state, dtype, self.device, self.identity(role))

    def rows(self, operation: str, samples: Samples, indices: Array | None = None) -> Rows:
        """Those of `samples`, which have been `checked`."""
        indices = np.arange(samples.x.shape[0]) if indices is None else indices
        if samples.weights is not None:
            samples = replace(samples, weights=self.weights(operation, samples.weights, indices))
        return Rows(samples, indices)

    def weights(self, operation: str, given: Array, indices: Any = ...) -> Array:
        """On the device, and scaled to a mean of 1 among `indices`."""
        if not (largest := given[indices].max()):
            raise ValueError(f"{operation}: every sample_weight of the rows to use is zero")
        scaled = np.zeros(given.shape, self.dtype)
        scaled[indices] = (chosen := given[indices] / largest) / chosen.mean()
        return storage.moved(scaled, self.device, operation)

    @functools.cached_property
    def _evaluation(self) -> Sweep:
        def body(state: State, batch: Samples) -> Any:
            return self.total("evaluate", state, batch)[0], {}

        return self.sweep("evaluate", body, {}, "loss")

    def evaluator(self, rows: Rows) -> Callable[[], float]:
        """What gives the mean loss of `rows`, outside training."""
        run = self._evaluation.over(rows, self.piece_rows(rows))
        return lambda: run() / rows.count

    def is_finite(self) -> bool:
        return all(map(_is_finite, self._changing))


def _is_finite(x: Array) -> bool:
    """On the host this compiles nothing. A GPU sends only a sum."""
    return bool(np.isfinite(x if type(x) is np.ndarray else read(Ops.sum_reduce(x))).all())


def step_weights(x: Value, lengths: Value) -> Any:
    """What turns a mean over all steps of `x` into one over its real steps, if the rest are 0."""
    return x.shape[1] / convert(lengths, x.node.dtype).reshape(-1, *[1] * (x.ndim - 1))


def _require_matching(operation: str, output: Value, lengths: Value | None, batch: Samples) -> None:
    def error(index: tuple[int, ...], length: int) -> ValueError:
        return ValueError(
            f"{operation}: series {index[0]} of y has {length} steps, but needs one for each step "
            "of the model's output for that series"
        )

    if (given := batch.target_lengths) is not None:
        steps = math.prod(output.shape[1:2]) if lengths is None else lengths
        refuse_where(given != steps, given, error)
