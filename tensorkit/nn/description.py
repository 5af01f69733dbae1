"""Components as JSON and back. A description can only choose among classes and functions given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.graph.kinds import as_argument, is_tensor
from tensorkit.nn.component import Component
from tensorkit.nn.parameter import read

__all__ = ["Decoder", "Encoder", "UnknownNameError"]


class UnknownNameError(ValueError):
    """A description names a class or a function that was not given."""


class Encoder:
    """`built_in` maps names to what needs no giving. Arrays go into `tensors`."""

    def __init__(self, built_in: Mapping[str, Any], tensors: dict[str, Array]) -> None:
        self._built_in = {id(each): name for name, each in built_in.items()}
        self._tensors = tensors
        self._numbers: dict[Component, int] = {}
        self._custom: dict[str, Any] = {}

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
            self._tensors[name := f"argument/{len(self._tensors)}"] = read(
                as_argument(value, "save")
            )
            return {"tensor": name}
        if callable(value):
            return self._name(value)
        raise ValueError(
            f"save: a file cannot hold the argument {value!r}; layers must be made from numbers, "
            "strings, arrays, named functions, layers and containers of those, or else be pickled"
        )

    def _name(self, value: Any) -> dict[str, str]:
        if id(value) in self._built_in:
            return {"built_in": self._built_in[id(value)]}
        name = getattr(value, "__name__", type(value).__name__)
        if self._custom.setdefault(name, value) is not value:
            raise ValueError(
                f"save: two different classes or functions are named {name!r}, so a file could "
                "not tell them apart; define each with a name of its own"
            )
        return {"custom": name}

    def _component(self, value: Component) -> dict[str, Any]:
        if value in self._numbers:
            return {"same": self._numbers[value]}
        positional, keywords = value.arguments()
        described = {
            "class": self._name(type(value)),
            "arguments": list(map(self, positional)),
            "keywords": {name: self(each) for name, each in keywords.items()},
        }
        self._numbers[value] = len(self._numbers)
        return described


class Decoder:
    def __init__(
        self, built_in: Mapping[str, Any], custom: Mapping[str, Any], tensors: Mapping[str, Array]
    ) -> None:
        self._built_in, self._custom, self._tensors = built_in, custom, tensors
        self._made: list[Component] = []

    def __call__(self, described: Any) -> Any:
        match described:
            case None | bool() | int() | float() | str():
                return described
            case {"list": list(members)}:
                return list(map(self, members))
            case {"tuple": list(members)}:
                return tuple(map(self, members))
            case {"dict": list(pairs)}:
                return {self(key): self(each) for key, each in pairs}
            case {"tensor": str(name)}:
                return self._tensors[name]
            case {"same": int(number)}:
                return self._made[number]
            case {"built_in": str(name)}:
                return self._built_in[name]
            case {"custom": str(name)} if name in self._custom:
                return self._custom[name]
            case {"custom": str(name)}:
                raise UnknownNameError(name)
            case {"class": name, "arguments": list(positional), "keywords": dict(keywords)}:
                kind = self(name)
                if isinstance(kind, type) and issubclass(kind, Component):
                    made = kind(*map(self, positional), **{k: self(x) for k, x in keywords.items()})
                    self._made.append(made)
                    return made
        raise ValueError(f"it has a part that is not understood, {described!r:.80}")
