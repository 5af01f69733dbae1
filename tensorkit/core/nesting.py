"""Taking nested tuples, lists and dicts apart, and putting them together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

__all__ = ["Structure", "flatten", "map_nested", "static_key", "unflatten"]

# `None` for a leaf; otherwise the container's type, its keys if it is a dict, and its members.
type Structure = tuple[type, tuple[Any, ...], tuple[Structure, ...]] | None

_PLAIN = frozenset((bool, int, str, type(None)))


def flatten(nested: Any) -> tuple[list[Any], Structure]:
    """The leaves in order, and a hashable description of what held them."""
    leaves: list[Any] = []
    return leaves, _describe(nested, leaves)


def _describe(nested: Any, leaves: list[Any]) -> Structure:
    if isinstance(nested, dict):
        return dict, tuple(nested), tuple([_describe(each, leaves) for each in nested.values()])
    if isinstance(nested, (tuple, list)):
        return type(nested), (), tuple([_describe(each, leaves) for each in nested])
    leaves.append(nested)
    return None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind: Any
    kind, keys, parts = structure
    members = [_build(part, leaves) for part in parts]
    if kind is dict:
        return dict(zip(keys, members, strict=True))
    # This also makes named tuples and shapes, whose constructors differ.
    return tuple.__new__(kind, members) if issubclass(kind, tuple) else kind(members)


def map_nested(function: Callable[[Any], Any], nested: Any) -> Any:
    """`nested` with `function` applied to each leaf."""
    leaves, structure = flatten(nested)
    return unflatten(structure, map(function, leaves))


def static_key(value: Any) -> Hashable:
    """A cache key for options, in which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind: Any = type(value)
    if kind is dict:
        kinds = tuple(map(type, value.values()))
        if _PLAIN.issuperset(kinds):
            return kinds, *value.items()
        return tuple([(name, static_key(each)) for name, each in value.items()])
    if kind is tuple or kind is list:
        return kind, *map(static_key, value)
    if kind.__hash__ is None and hasattr(value, "tolist"):
        return kind, static_key(value.tolist())
    return kind, value.hex() if kind is float else value
