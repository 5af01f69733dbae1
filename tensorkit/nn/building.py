"""Building a model: setting its layers up, and giving its tensors one buffer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkit.core.spec import TensorSpec
from tensorkit.kernels.cache import COMPILING
from tensorkit.nn.component import Revision
from tensorkit.nn.data import column_names
from tensorkit.nn.parameter import Store, write
from tensorkit.nn.rehearsal import rehearse

if TYPE_CHECKING:
    from tensorkit.nn.layer import Layer

__all__ = ["build", "gather", "tentatively"]


def build(model: Layer, x: Any, spec: TensorSpec, seed: int | None) -> None:
    """Sets up the layers that are not yet, for the data `x`, which `spec` describes."""
    with COMPILING, tentatively(model, x) as is_complete:
        if is_complete:
            return
        if rehearse(model, spec).reads_mode:
            rehearse(model, spec, is_training=True)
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
