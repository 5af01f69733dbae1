"""What decides a model's programs, so that models which are alike can share their plans."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from tensorkit.core.nesting import flatten, static_key
from tensorkit.nn.component import Component

if TYPE_CHECKING:
    from tensorkit.nn.layer import Layer

__all__ = ["blueprint"]

_PLAIN = bool, int, float, str, type(None)


def blueprint(model: Layer, *others: Component) -> Hashable | None:
    """All but the contents of the tensors, or `None` if any part is a user's code."""
    layers = list(model.named_layers().values())
    numbers: dict[Any, int] = {part: number for number, part in enumerate([*layers, *others])}
    forms: list[Any] = [model.device]
    for part in numbers:
        leaves, structure = flatten(part._settings())
        is_known = (
            type(x) in _PLAIN or (isinstance(x, Component) and x in numbers) for x in leaves
        )
        if not (part._is_built_in() and all(is_known)):
            return None
        settings = [static_key(x) if type(x) in _PLAIN else numbers[x] for x in leaves]
        forms.append((type(part), structure, *settings))
    forms += [(layer._input, layer._dtype) for layer in layers]
    forms += [(name, each.spec) for name, each in model._tensors().items()]
    return tuple(forms)
