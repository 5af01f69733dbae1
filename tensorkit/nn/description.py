"""Components as JSON and back. A description can only choose among classes and functions given."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.dtypes import DTYPES
from tensorkit.core.nesting import map_nested
from tensorkit.graph.kinds import as_argument, is_tensor
from tensorkit.nn.component import Component
from tensorkit.nn.parameter import read

__all__ = ["Decoder", "Encoder", "UnknownNameError", "member", "parse"]

MAX_COMPONENTS = 4096
# Each level takes several of Python's frames whenever the model is traced.
MAX_DEPTH = 64
_TOO_DEEP = f"it nests its parts more than {MAX_DEPTH} deep, which is the limit"


class UnknownNameError(ValueError):
    """A description names a class or a function that was not given."""


def parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"its description is not JSON: {error}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"it gives {name!r} twice")
    return members


def member(described: Any, name: str, kind: Any = object) -> Any:
    """`described[name]`, or an error unless that is there and is of this kind."""
    if not isinstance(described, dict) or name not in described:
        raise ValueError(f"it lacks {name!r} in {described!r:.80}")
    if not isinstance(described[name], kind):
        raise ValueError(f"its {name!r} cannot be {described[name]!r:.80}")
    return described[name]


class Encoder:
    """`built_in` maps names to what needs no giving. Arrays go into `tensors`."""

    def __init__(self, built_in: Mapping[str, Any], tensors: dict[str, Array]) -> None:
        self._built_in = {id(each): name for name, each in built_in.items()}
        self._tensors = tensors
        self._numbers: dict[Component, int] = {}
        self._arrays: dict[int, str] = {}
        self.custom: dict[str, Any] = {}

    def __call__(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.generic):
            return self(value.item())
        if isinstance(value, np.dtype) or any(value is x for x in (np.float32, np.float64, float)):
            return np.dtype(value).name
        if isinstance(value, Component):
            return self._component(value)
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": list(map(self, value))}
        if isinstance(value, dict):
            return {"dict": [[self(key), self(each)] for key, each in value.items()]}
        if is_tensor(value):
            name = self._arrays.setdefault(id(value), f"argument/{len(self._arrays)}")
            self._tensors[name] = read(as_argument(value, "save"))
            return {"tensor": name}
        if callable(value):
            return self._name(value)
        raise ValueError(
            f"save: a file cannot hold {value!r}; layers must be made from numbers, "
            "strings, arrays, named functions, layers and containers of those, or else be pickled"
        )

    def _name(self, value: Any) -> dict[str, str]:
        if id(value) in self._built_in:
            return {"built_in": self._built_in[id(value)]}
        name = getattr(value, "__name__", type(value).__name__)
        if self.custom.setdefault(name, value) is not value:
            raise ValueError(
                f"save: two different classes or functions are named {name!r}, so a file could "
                "not tell them apart; define each with a name of its own"
            )
        return {"custom": name}

    def _component(self, value: Component) -> dict[str, Any]:
        if value in self._numbers:
            return {"same": self._numbers[value]}
        positional, keywords = value._arguments()
        described = {
            "class": self._name(type(value)),
            "arguments": list(map(self, positional)),
            "keywords": {name: self(each) for name, each in keywords.items()},
        }
        self._numbers[value] = len(self._numbers)
        if not value._is_built_in():
            live = {name: getattr(value, name) for name in value._live}
            described["attributes"] = {
                name: self(each)
                for name, each in (value._settings() | live).items()
                if name in value._reassigned or self._is_worth_holding(each)
            }
        return described

    def _is_worth_holding(self, attribute: Any) -> bool:
        """A constructor is trusted to make again what is not data, unless a part has changed."""
        parts, seen, is_data = [attribute], set(), True
        for part in parts:
            if type(part) in (list, tuple, dict):
                parts += [*part, *part.values()] if type(part) is dict else part
            elif not isinstance(part, Component):
                is_data &= self._is_data(part)
            elif part._reassigned or not part._is_built_in():
                return True
            elif part not in seen:
                seen.add(part)
                parts += part._settings().values()
        return is_data

    def _is_data(self, value: Any) -> bool:
        if isinstance(value, np.generic) or (is_tensor(value) and hasattr(value, "__dlpack__")):
            return as_argument(value, "save").dtype.name in DTYPES
        is_plain = value is None or type(value) in (bool, int, float, str)
        return is_plain or id(value) in self._built_in


class Decoder:
    def __init__(
        self, built_in: Mapping[str, Any], custom: Mapping[str, Any], tensors: Mapping[str, Array]
    ) -> None:
        self._built_in, self._custom, self._tensors = built_in, custom, tensors
        self._made: list[Component] = []
        self._attributes: dict[Component, dict[str, Any]] = {}
        # How many components the description stands for so far, and how deep the last one goes.
        self._count = self._deepest = 0
        # The same for each component by itself, since each use of it counts.
        self._sizes: dict[Component, tuple[int, int]] = {}

    def restore_attributes(self, component: Component) -> None:
        """As they were described, whatever the constructor or `setup` has made of them."""
        vars(component).update(map_nested(lambda x: x, self._attributes.get(component, {})))

    def _add(self, count: int, depth: int) -> None:
        self._count, self._deepest = self._count + count, max(self._deepest, depth)
        if self._count > MAX_COMPONENTS:
            raise ValueError(f"it uses layers more than {MAX_COMPONENTS} times, which is the limit")
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)

    def _component(self, kind: type[Component], described: dict[str, Any], depth: int) -> Component:
        count, deepest, self._deepest = self._count, self._deepest, 0
        self._add(1, depth)
        positional = [self(each, depth + 1) for each in described["arguments"]]
        keywords = {name: self(each, depth + 1) for name, each in described["keywords"].items()}
        self._made.append(made := kind(*positional, **keywords))
        self._sizes[made] = self._count - count, self._deepest - depth
        attributes = member(described, "attributes", dict) if "attributes" in described else {}
        if attributes and (made._is_built_in() or made._records.keys() & attributes):
            raise ValueError(f"it may not set {list(attributes)} in {kind.__name__}")
        self._attributes[made] = {name: self(x, depth + 1) for name, x in attributes.items()}
        self.restore_attributes(made)
        self._add(0, deepest)
        return made

    def __call__(self, described: Any, depth: int = 0) -> Any:
        self._add(0, depth)
        match described:
            case None | bool() | int() | float() | str():
                return described
            case {"list": list(members)}:
                return [self(each, depth + 1) for each in members]
            case {"tuple": list(members)}:
                return tuple(self(each, depth + 1) for each in members)
            case {"dict": list(pairs)} if all(type(x) is list and len(x) == 2 for x in pairs):
                return {self(key, depth + 1): self(each, depth + 1) for key, each in pairs}
            case {"tensor": str(name)} if name in self._tensors:
                return self._tensors[name]
            case {"tensor": str(name)}:
                raise ValueError(f"it lacks the tensor {name!r}")
            case {"same": int(number)} if 0 <= number < len(self._made):
                count, height = self._sizes[self._made[number]]
                self._add(count, depth + height)
                return self._made[number]
            case {"built_in": str(name)} if name in self._built_in:
                return self._built_in[name]
            case {"built_in": str(name)}:
                raise ValueError(f"it uses {name!r}, which only a newer tensorkit may have")
            case {"custom": str(name)} if name in self._custom:
                return self._custom[name]
            case {"custom": str(name)}:
                raise UnknownNameError(name)
            case {"class": name, "arguments": list(), "keywords": dict()}:
                kind = self(name, depth + 1)
                if isinstance(kind, type) and issubclass(kind, Component):
                    return self._component(kind, described, depth)
        raise ValueError(f"it has a part that is not understood, {described!r:.80}")
