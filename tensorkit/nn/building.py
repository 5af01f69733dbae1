"""Building a model: finding its shapes by a trace, and giving its tensors one buffer."""

from __future__ import annotations

import contextvars
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkit.core.spec import TensorSpec
from tensorkit.graph.trace import Trace, Value
from tensorkit.kernels.cache import COMPILING
from tensorkit.nn.component import Revision
from tensorkit.nn.data import column_names, require_finite
from tensorkit.nn.parameter import Store, write
from tensorkit.nn.passes import Pass, placeholder

if TYPE_CHECKING:
    from tensorkit.nn.layer import Layer

__all__ = ["build", "gather", "output_of", "rehearse", "require_finite_input", "tentatively"]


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


def rehearse(model: Layer, like: Any, is_training: bool = False) -> Pass:
    """A pass that finds the shapes, for data with the shape and dtype of `like`, and is not run."""

    def trace() -> Pass:
        spec = TensorSpec(like.shape, like.dtype)
        with Trace().active():
            clock = (placeholder((), "int64"), placeholder((), "int64")) if is_training else None
            with Pass(model.dtype.name, {}, clock, is_building=True).active() as run:
                output_of(model, placeholder(spec.shape, spec.dtype_name))
        return run

    return contextvars.Context().run(trace)


def require_finite_input(operation: str, model: Layer, x: Value) -> None:
    """Makes the program raise unless `x` is finite in the dtype in which `model` takes it."""
    require_finite(operation, "x", x, x.node.dtype if model.keeps_dtype else model.dtype.name)


def output_of(model: Layer, x: Value) -> Value:
    result = model(x)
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
