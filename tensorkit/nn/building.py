"""Building a model: finding its shapes by a trace, and giving its tensors one buffer."""

from __future__ import annotations

import contextvars
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkit.core.spec import TensorSpec
from tensorkit.graph.primitives import placeholder
from tensorkit.graph.trace import Trace, Value
from tensorkit.kernels.cache import COMPILING
from tensorkit.nn.component import Revision
from tensorkit.nn.data import column_names, require_finite
from tensorkit.nn.parameter import Store, write
from tensorkit.nn.passes import Pass
from tensorkit.operators.lengths import checked_lengths, held, lengths_for, masked

if TYPE_CHECKING:
    from tensorkit.nn.layer import Layer

__all__ = [
    "Misfit",
    "build",
    "gather",
    "output_of",
    "rehearse",
    "require_finite_input",
    "series_input",
    "tentatively",
    "without_padding",
]


class Misfit(ValueError):
    """An input does not suit what a layer was built for."""

    def __init__(self, layer: Any, shape: tuple[int, ...] = ()) -> None:
        super().__init__(layer if isinstance(layer, str) else _misfit(layer, shape))
        self.shape = shape


def _misfit(layer: Layer, shape: tuple[int, ...]) -> str:
    assert layer._input is not None
    expected = ", ".join(["batch", *map(str, layer._input.shape[1:])])
    return (
        f"{type(layer).__name__}: was built for inputs of shape ({expected}), but got {shape}; "
        "the batch axis is first and channels are last"
    )


def build(model: Layer, x: Any, spec: TensorSpec, seed: int | None) -> None:
    """Sets up the layers that are not yet, for the data `x`, which `spec` describes."""
    with COMPILING, tentatively(model, x) as is_complete:
        if is_complete:
            return
        for is_training in (False, True):
            rehearse(model, spec, is_training)
        if any(each.view is None for each in model._tensors().values()):
            gather(model, model.device, np.random.default_rng(seed))


@contextmanager
def tentatively(model: Layer, x: Any) -> Iterator[bool]:
    """Undoes what the block builds for `x` if it fails. Gives whether all is built already."""
    unbuilt = {each: each._dtype for each in model.named_layers().values() if not each._input}
    if model in unbuilt:
        model._columns = column_names(x) or model._columns
    try:
        yield not unbuilt
    except BaseException:
        for layer, dtype in unbuilt.items():
            layer._input = layer._columns = None
            layer._dtype, layer._parameters = dtype, {}
            Revision.advance()
        raise


def rehearse(
    model: Layer, like: Any, is_training: bool = False, *, has_lengths: bool = False
) -> Pass:
    """A pass that finds the shapes, for data with the shape and dtype of `like`, and is not run."""

    def trace() -> Pass:
        spec = TensorSpec(like.shape, like.dtype)
        with Trace().active():
            clock = (placeholder((), "int64"), placeholder((), "int64")) if is_training else None
            with Pass(model.dtype.name, {}, clock, is_building=True).active() as run:
                lengths = placeholder(spec.shape[:1], "int32") if has_lengths else None
                x = placeholder(spec.shape, spec.dtype_name)
                output_of(model, series_input("build", run, x, lengths))
        return run

    return contextvars.Context().run(trace)


def require_finite_input(operation: str, model: Layer, x: Value, lengths: Value | None) -> None:
    """Makes the program raise unless `x` is finite in the dtype in which `model` takes it."""
    if lengths is not None:
        x = masked(x, checked_lengths(operation, lengths, x.shape))
    require_finite(operation, "x", x, x.node.dtype if model.keeps_dtype else model.dtype.name)


def series_input(operation: str, run: Pass, x: Value, lengths: Any) -> Value:
    """`x`, with padding that does no harm, and with its lengths known to the pass."""
    if lengths is None:
        return x
    lengths = lengths_for(lengths, x, operation=operation)
    return run.padding.declare(held(x, lengths), lengths)


def without_padding(run: Pass, output: Any) -> tuple[Any, Value | None]:
    """The output with zeros for padding, and its lengths if it has any."""
    lengths = run.padding.lengths(output)
    return output if lengths is None else masked(output, lengths), lengths


def output_of(model: Layer, x: Value) -> Value:
    try:
        result = model(x)
    except Misfit as error:
        if (
            model._input is None
            or error.shape == x.shape
            or x.shape[2:][-1:] == model._input.shape[2:][-1:]
        ):
            raise
        raise ValueError(f"{_misfit(model, tuple(x.shape))}. Within it, {error}") from None
    if not isinstance(result, Value) or result.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"{type(model).__name__}: a model must give one tensor with a row for each sample, "
            f"but for shape {tuple(x.shape)} it gave {result!r}"
        )
    return result


def gather(model: Layer, device: str, random: Any = None) -> Store:
    """The model's own buffer on `device`, to which any tensor that is elsewhere moves."""
    tensors, store = list(model._tensors().values()), model._store
    held = store and [(x, id(view)) for x, view in store.views.items()]
    if store is None or store.device != device or held != [(x, id(x.view)) for x in tensors]:
        store = Store({each: each.spec for each in tensors}, device)
        for each, view in store.views.items():
            write(view, each.contents(random))
        if model._store or any(each.view is not None for each in tensors):
            Revision.advance()
        for each, view in store.views.items():
            each.view, each.initial = view, None
    model._store = store
    for layer in model.named_layers().values():
        layer._device = device
    return store
