"""`Defined`: pickling for the objects that users make of their functions, mostly by a decorator."""

from __future__ import annotations

import copyreg
import functools
import sys
from collections.abc import Callable
from typing import Any, Self

__all__ = ["Defined"]


class Defined:
    """Pickles as a Python function does: by name, or by its parts if it has no name to go by.

    In a script or a notebook the pickler decides. `pickle` takes the name, and cloudpickle, which
    Dask and joblib use, takes the parts, since their workers do not have that module.
    """

    def _parts(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of its constructor."""
        raise NotImplementedError

    def _global_name(self) -> str | None:
        module = sys.modules.get(self.__module__)
        found: Any = module
        for part in (name := getattr(self, "__qualname__", "")).split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        members = getattr(module, "__dict__", {}).items()
        return next((name for name, each in members if each is self), None)

    @functools.cached_property
    def _give_parts(self) -> Callable[[], Any]:
        """A Python function that goes by a name in the same module, and so is pickled likewise."""
        parts = self._parts()

        def give() -> Any:
            return parts

        give.__module__, give.__qualname__ = self.__module__, f"{self._global_name()}._give_parts"
        return give

    def __reduce__(self) -> Any:
        if (name := self._global_name()) and self.__module__ != "__main__":
            return name
        # The parts come after the object, since they may refer to it.
        return copyreg.__newobj__, (type(self),), self._give_parts if name else self._parts()  # type: ignore[attr-defined]

    def __setstate__(self, state: Any) -> None:
        positional, keywords = state() if callable(state) else state
        type(self).__init__(self, *positional, **keywords)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self
