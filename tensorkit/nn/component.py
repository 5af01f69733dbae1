"""`Component`: a part of a model or a trainer, which knows how it was made and when it changed."""

from __future__ import annotations

import inspect
import math
import numbers
import types
from collections.abc import Iterable
from typing import Any, Self

from tensorkit.core.errors import DTypeError
from tensorkit.graph.reach import Reach

__all__ = ["Component", "Revision", "real"]


class Component:
    """Remembers its constructor's arguments, which are what a model file holds of it.

    Assigning to a public attribute makes the programs that were traced from it stale.
    """

    _given: tuple[tuple[Any, ...], dict[str, Any]]
    _reassigned: frozenset[str] = frozenset()
    _is_traced = False
    # The attributes that programs read at run time.
    _live: tuple[str, ...] = ()

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self._given = arguments, keywords
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            if name in vars(self):
                self._reassigned |= {name}
            if self._is_traced and name not in self._live:
                Revision.advance()
        super().__setattr__(name, value)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Those that would make it again, with the present value of any that was assigned since."""
        bound = inspect.signature(type(self).__init__).bind(self, *self._given[0], **self._given[1])
        for name in self._reassigned.intersection(bound.signature.parameters):
            bound.arguments[name] = getattr(self, name)
        return bound.args[1:], bound.kwargs

    def _settings(self) -> dict[str, Any]:
        """The public attributes that a trace takes for constants."""
        public = ((name, x) for name, x in vars(self).items() if not name.startswith("_"))
        return {name: x for name, x in public if name not in self._live}

    def __repr__(self) -> str:
        def text(value: Any) -> str:
            return str(getattr(value, "__name__", None) or repr(value))

        positional, keywords = self.arguments()
        parts = [*map(text, positional), *(f"{name}={text(x)}" for name, x in keywords.items())]
        return f"{type(self).__name__}({', '.join(parts)})"


class Revision:
    """What a trace of some components assumed: their attributes, and all that users' code reads."""

    _latest = object()

    def __init__(self, components: Iterable[Component]) -> None:
        self._seen, parts = Revision._latest, list(components)
        roots: list[Any] = []
        for part in parts:
            part._is_traced = True
            roots += part._settings().values()
            for kind in type(part).__mro__:
                if not kind.__module__.startswith("tensorkit."):
                    roots += [x for x in vars(kind).values() if isinstance(x, types.FunctionType)]
        reach = Reach(roots, ends=[*parts, *(kind for x in parts for kind in type(x).__mro__)])
        self._reach = reach if reach.bindings or reach.sizes else None

    @staticmethod
    def advance() -> None:
        Revision._latest = object()

    def is_stale(self) -> bool:
        return self._seen is not Revision._latest or (
            self._reach is not None and self._reach.has_changed()
        )


def real(value: Any, operation: str, what: str, interval: str = "[0, inf)") -> float:
    """`value` as a float, or an error unless it lies in `interval`, which is written as usual."""
    if not isinstance(value, numbers.Real):
        raise DTypeError(f"{operation}: {what} must be a number, not {value!r}")
    number, (low, high) = float(value), map(float, interval[1:-1].split(","))
    ends = [low] * (interval[0] == "[") + [high] * (interval[-1] == "]")
    if not (math.isfinite(number) and (low < number < high or number in ends)):
        raise ValueError(f"{operation}: {what} must be in {interval}, not {value}")
    return number
