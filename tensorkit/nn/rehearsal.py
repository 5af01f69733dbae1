"""A trace of a model that is never run. It sets up new layers, and tells what each one does."""

from __future__ import annotations

import contextvars
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tensorkit.core.spec import TensorSpec
from tensorkit.graph.axes import rows_stay_apart
from tensorkit.graph.function import remember
from tensorkit.graph.primitives import placeholder
from tensorkit.graph.trace import Trace, Value
from tensorkit.nn.blueprint import blueprint
from tensorkit.nn.passes import Pass
from tensorkit.nn.tracing import output_of, series_input

if TYPE_CHECKING:
    from tensorkit.nn.layer import Layer

__all__ = ["Rehearsal", "Visit", "rehearse"]

# The elements of a piece's widest layer: what stays in a CPU's caches, and what fills a GPU.
_PIECE = {"cpu": 1 << 17, "cuda": 1 << 24}
_FEWEST_ROWS = 256
_MOST_ELEMENTS = 1 << 24
_MOST_SHARED = 256


@dataclass(frozen=True)
class Visit:
    """What a layer last took and gave for each sample, where that was one tensor.

    It `is_fixed` if it reads no trained parameter, acts alike in and outside training, and keeps
    the samples apart.
    """

    built_for: TensorSpec
    input: TensorSpec | None
    output: TensorSpec | None
    is_fixed: bool


@dataclass(frozen=True)
class Rehearsal:
    """`visits` has each layer that was reached, in the order of the flow. `output` is one sample's.

    A pass `is_repeatable` unless it draws random numbers or assigns to a statistic.
    """

    visits: dict[Any, Visit]
    output: TensorSpec
    gives_series: bool
    reads_mode: bool
    is_repeatable: bool

    def piece_rows(self, device: str) -> int:
        """How many rows go through the model at once."""
        specs = (spec for each in self.visits.values() for spec in (each.input, each.output))
        widest = max(1, *(spec.size for spec in specs if spec))
        return max(_PIECE[device] // widest, min(_FEWEST_ROWS, _MOST_ELEMENTS // widest), 1)


# Those of built-in models, with a layer's number in the place of the layer.
_shared: dict[Hashable, Rehearsal] = {}


def rehearse(
    model: Layer, like: Any, *, is_training: bool = False, has_lengths: bool = False
) -> Rehearsal:
    """For data with the shape and dtype of `like`. Models that are alike are traced only once."""
    return contextvars.Context().run(_rehearse, model, like, is_training, has_lengths)


def _rehearse(model: Layer, like: Any, *options: bool) -> Rehearsal:
    if (form := blueprint(model)) is None:
        return _traced(model, like, *options)
    # Built-in layers do the same for any two rows or more.
    key = form, min(like.shape[0], 2), tuple(like.shape[1:]), like.dtype, options
    layers = list(model.named_layers().values())
    if (known := _shared.get(key)) is None:
        found = _traced(model, like, *options)
        numbers = {layer: number for number, layer in enumerate(layers)}
        numbered = {numbers[layer]: visit for layer, visit in found.visits.items()}
        remember(_shared, key, replace(found, visits=numbered), _MOST_SHARED)
        return found
    visits = {layers[number]: visit for number, visit in known.visits.items()}
    if unbuilt := [layer for layer in visits if layer._input is None]:
        with Trace().active(), Pass(model.dtype.name, {}, is_building=True).active() as run:
            for layer in unbuilt:
                layer._set_up(run, visits[layer].built_for)
    return replace(known, visits=visits)


def _traced(model: Layer, like: Any, is_training: bool, has_lengths: bool) -> Rehearsal:
    spec = TensorSpec(like.shape, like.dtype)
    with Trace().active():
        clock = (placeholder((), "int64"), placeholder((), "int64")) if is_training else None
        with Pass(model.dtype.name, {}, clock, is_building=True).active() as run:
            lengths = placeholder(spec.shape[:1], "int32") if has_lengths else None
            x = placeholder(spec.shape, spec.dtype_name)
            output = output_of(model, series_input(run, x, lengths))
    return Rehearsal(
        {layer: _visit(layer, run) for layer in run.inputs if layer in run.outputs},
        _sample(output),
        gives_series=run.padding.lengths(output) is not None,
        reads_mode=run.reads_mode,
        is_repeatable=not (run.draws or run.updates),
    )


def _visit(layer: Layer, run: Pass) -> Visit:
    assert layer._input is not None
    x, y = run.inputs[layer], run.outputs[layer]
    is_fixed = (
        layer not in run.changing
        and type(x) is type(y) is Value
        and (blueprint(layer) is not None or rows_stay_apart({x.node}, [y.node]))
    )
    taken, given = (_sample(each) if type(each) is Value else None for each in (x, y))
    return Visit(layer._input, taken, given, is_fixed)


def _sample(x: Value) -> TensorSpec:
    return TensorSpec(x.node.shape[1:], x.node.dtype)
