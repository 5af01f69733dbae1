"""A function with its arguments laid out flat, so that it can be run and differentiated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array, check_array, detached
from tensorkit.core.devices import check_device
from tensorkit.core.nesting import flatten, unflatten
from tensorkit.core.storage import device_of, moved
from tensorkit.core.views import unwrap, wrap
from tensorkit.graph.compiled import Compiled
from tensorkit.graph.kinds import as_argument, is_tensor
from tensorkit.testing.closeness import host_array, is_float

__all__ = ["Call", "Objective"]

_NAME = "check_gradient"


def _paths(nested: Any, prefix: str) -> Iterator[str]:
    """How each leaf is reached, in the order of `flatten`."""
    if not isinstance(nested, dict | tuple | list):
        yield prefix
        return
    for key, member in nested.items() if isinstance(nested, dict) else enumerate(nested):
        yield from _paths(member, f"{prefix}[{key!r}]")


def _memory(tensor: Any) -> Array:
    array: Array = unwrap(as_argument(detached(tensor), _NAME))
    check_array(array, _NAME)
    return array


class Objective:
    """`function` on `inputs`. Tensors are known by their place among the leaves of `inputs`.

    `tensors` holds a host copy of each, and `chosen` the places of those to differentiate in.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        options: Mapping[str, Any],
        argnums: int | Sequence[int] | None,
        device: str | None,
    ) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self._function, self._options = function, options
        self._leaves, self._structure = flatten(tuple(inputs))
        owned = [(i, path) for i, x in enumerate(inputs) for path in _paths(x, f"input {i}")]
        self.labels = [path for _, path in owned]
        arrays = {
            place: _memory(leaf)
            for place, leaf in enumerate(self._leaves)
            if is_tensor(leaf) and not isinstance(leaf, np.generic)
        }
        home = "cuda" if "cuda" in map(device_of, arrays.values()) else "cpu"
        self.device = check_device(device or home, _NAME)
        self.tensors = {
            place: np.array(moved(array, "cpu", _NAME), array.dtype.newbyteorder("="))
            for place, array in arrays.items()
        }
        floats = {place: owned[place][0] for place, x in self.tensors.items() if is_float(x.dtype)}
        wanted = _positions(argnums, len(inputs), set(floats.values()))
        self.chosen = [place for place, position in floats.items() if position in wanted]

    def compiled(self, tensors: Mapping[int, Any], free: Sequence[int]) -> Compiled:
        """A function of the tensors at `free`, with the other `tensors` held, and flat results."""
        held = [tensors.get(place, leaf) for place, leaf in enumerate(self._leaves)]
        function, structure, options = self._function, self._structure, self._options

        def flat(*values: Any) -> tuple[Any, ...]:
            given = dict(zip(free, values, strict=True))
            leaves = [given.get(place, leaf) for place, leaf in enumerate(held)]
            return tuple(flatten(function(*unflatten(structure, leaves), **options))[0])

        flat.__name__ = self.name
        return Compiled(flat)


def _positions(argnums: int | Sequence[int] | None, count: int, floats: set[int]) -> set[int]:
    """The positions that `argnums` names, each of which must be among `floats`."""
    if not floats:
        raise ValueError(
            f"{_NAME}: no input is a float tensor, so none has a gradient; "
            "numbers and lists of numbers are left alone, so pass arrays"
        )
    if argnums is None:
        return floats
    named = np.atleast_1d(argnums).tolist()
    if not named or not all(-count <= each < count and each % count in floats for each in named):
        raise ValueError(
            f"{_NAME}: argnums={argnums!r} must name some of the inputs that hold float tensors, "
            f"which are {sorted(floats)}"
        )
    return {each % count for each in named}


class Call:
    """An objective on its device, with `tensors` for its own. All that it gives is on the host."""

    def __init__(self, objective: Objective, tensors: Mapping[int, Array]) -> None:
        self.tensors, self._objective = tensors, objective
        self._sent = self._send(tensors)
        self._forward = objective.compiled(self._sent, list(tensors))

    def _send(self, tensors: Mapping[int, Array]) -> dict[int, Any]:
        device = self._objective.device
        return {place: wrap(moved(np.asarray(x), device, _NAME)) for place, x in tensors.items()}

    def results(self, changed: Mapping[int, Array]) -> list[Array]:
        """Every result, with `changed` in place of those tensors."""
        return list(map(host_array, self._forward(*(self._sent | self._send(changed)).values())))

    def gradients(self, grads: Sequence[Array], changed: Mapping[int, Array]) -> dict[int, Array]:
        """That of each chosen tensor. The others are held, so they need no rule."""
        chosen, tensors = self._objective.chosen, self._sent | self._send(changed)
        found = self._objective.compiled(tensors, chosen).backward(
            tuple(self._send(dict(enumerate(grads))).values()), *(tensors[each] for each in chosen)
        )
        return dict(zip(chosen, map(host_array, flatten(found)[0]), strict=True))
