"""`Component`: a part of a model or a trainer, which knows how it was made and when it changed."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from tensorkit.core.nesting import map_nested
from tensorkit.graph.reach import Reach
from tensorkit.graph.trace import current_trace
from tensorkit.graph.watch import Watch

__all__ = ["Component", "Revision"]


class _Constructing(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        made = super().__call__(*arguments, **keywords)
        made._reassigned = made._scratch = frozenset()
        return made


class Component(metaclass=_Constructing):
    """Remembers its constructor's arguments, from which a model file makes it again.

    Assigning to an attribute makes the programs that were traced from it stale.
    """

    # The attributes that tensorkit keeps for itself, with their first values.
    _records: ClassVar[dict[str, Any]] = {
        "_given": ((), {}),
        "_reassigned": frozenset(),
        "_scratch": frozenset(),
        "_is_traced": False,
    }
    _given: tuple[tuple[Any, ...], dict[str, Any]]
    # The attributes that were assigned to again after it was made.
    _reassigned: frozenset[str]
    # Those that were assigned to while it was being traced.
    _scratch: frozenset[str]
    _is_traced: bool
    # The attributes that programs read at run time.
    _live: tuple[str, ...] = ()

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        vars(self).update(cls._records, _given=map_nested(lambda x: x, (arguments, keywords)))
        return self

    @classmethod
    def _is_built_in(cls) -> bool:
        return cls.__module__.startswith("tensorkit.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._records:
            if name in vars(self):
                if self._is_built_in() and name not in self._live:
                    value = self._as_if_given(name, value)
                self._reassigned |= {name}
            if current_trace.get() is not None:
                self._scratch |= {name}
            elif self._is_traced and name not in self._live:
                Revision.advance()
        super().__setattr__(name, value)

    def _as_if_given(self, name: str, value: Any) -> Any:
        """`value`, as the constructor checks and keeps it."""
        positional, keywords = self._arguments(**{name: value})
        return vars(type(self)(*positional, **keywords)).get(name, value)

    def _arguments(self, **changes: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The constructor's. A built-in component keeps each in an attribute, which may change."""
        bound = inspect.signature(type(self).__init__).bind(self, *self._given[0], **self._given[1])
        if self._is_built_in():
            changes = {name: vars(self)[name] for name in self._reassigned} | changes
            named = bound.signature.parameters
            bound.arguments.update({n: x for n, x in changes.items() if n in named})
            if "options" in named:
                others = {n: x for n, x in changes.items() if n not in named}
                bound.arguments["options"] = bound.arguments.get("options", {}) | others
        return bound.args[1:], bound.kwargs

    def _settings(self) -> dict[str, Any]:
        """The attributes that a trace takes for constants."""
        others = {*self._records, *self._live, *self._scratch}
        return {name: x for name, x in vars(self).items() if name not in others}

    def __repr__(self) -> str:
        def text(value: Any) -> str:
            return str(getattr(value, "__name__", None) or repr(value))

        positional, keywords = self._arguments()
        parts = [*map(text, positional), *(f"{name}={text(x)}" for name, x in keywords.items())]
        return f"{type(self).__name__}({', '.join(parts)})"


class _UsersReach(Reach):
    """Leaves out tensorkit's own code and records."""

    def is_library(self, module: str | None) -> bool:
        return f"{module}.".startswith("tensorkit.") or super().is_library(module)

    def hidden(self, value: Any) -> set[str]:
        if not isinstance(value, Component):
            return set()
        return {*value._records, *value._live, *value._scratch}


class Revision:
    """What a trace of some components assumed: their attributes, and all that users' code reads,
    down to the contents of any array but the `live` ones."""

    _latest = object()

    def __init__(self, components: Iterable[Component], live: Iterable[Any]) -> None:
        self._seen = Revision._latest
        roots: list[Any] = []
        for part in components:
            part._is_traced = True
            if not part._is_built_in():
                roots += [part, "forward", "accepts"]
            else:
                settings = part._settings().values()
                roots += [x for x in settings if callable(x) and not isinstance(x, Component)]
        self._watch = Watch(_UsersReach(roots, live), None) if roots else None

    @staticmethod
    def advance() -> None:
        Revision._latest = object()

    def is_stale(self) -> bool:
        return self._seen is not Revision._latest or (
            self._watch is not None and self._watch.has_changed()
        )
