"""Small models: layers, losses, optimizers, training and model files.

Its names are `load`, and those in the `__all__` of each of `_MODULES`. These are imported in order
until a name is found, so that a dense network loads nothing for series or files.
"""

import importlib
from collections.abc import Iterator
from typing import Any

# `__init__.pyi` lists the same modules for type checkers.
_MODULES = (
    "layer layers normalization losses schedules first_order history trainer lbfgs levenberg "
    "windowed recurrent attention paths"
)


def _public() -> Iterator[tuple[str, Any]]:
    for each in _MODULES.split():
        module = importlib.import_module(f"{__name__}.{each}")
        yield from ((name, getattr(module, name)) for name in module.__all__)
    yield "load", importlib.import_module(f"{__name__}.saving").load


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name in _MODULES.split():
        return importlib.import_module(f"{__name__}.{name}")
    for found, value in () if name.startswith("_") else _public():
        if found == name:
            return globals().setdefault(name, value)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(name for name, _ in _public())
