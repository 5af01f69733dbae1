"""`Routine`: a traced function with state, which it reads and updates in place."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.storage import allocate
from tensorkit.core.views import unwrap
from tensorkit.graph.function import remember
from tensorkit.graph.kinds import NUMPY, Deviceless, as_arguments
from tensorkit.graph.layout import common_device, regularize
from tensorkit.graph.plan import Plan
from tensorkit.graph.trace import Trace, Value
from tensorkit.kernels.cpu.launcher import MAX_BASES
from tensorkit.kernels.cpu.runtime import runtime

__all__ = ["Routine", "Variant"]


# A plan, the tensors that it captured, and the positions in the state of those that it updates.
_Planned = tuple[Plan, tuple[Array, ...], list[int]]

_MOST_SHARED = 64
_shared: dict[Hashable, _Planned] = {}


class Variant:
    """A routine planned for inputs of one layout. It trusts later ones to have that layout."""

    __slots__ = ("_fixed", "_repeat", "_updated", "allocators", "plan")

    def __init__(self, plan: Plan, fixed: tuple[Any, ...], updated: tuple[Array, ...]) -> None:
        self.plan, self._repeat, self._fixed, self._updated = plan, plan.repeat, fixed, updated
        self.allocators = plan.allocators(NUMPY)[: len(plan.results) - len(updated)]

    def run(self, inputs: tuple[Any, ...], results: tuple[Array, ...] = (), times: int = 1) -> None:
        """Runs `times` times in one native call. `results` are C-ordered and overlap nothing."""
        if status := self._repeat(inputs + self._fixed, results + self._updated, times):
            raise self.plan.refusal(status, inputs + self._fixed)


class Routine:
    """`build(state, *inputs)` gives a list of results, and a dict of the state's new values.

    `state` maps names to views; `build` gets it with traced values. Only the inputs are looked at
    when it is called, so a call costs little however much state there is.

    Routines with the same `identity` trace the same program, on states of one layout, and capture
    no tensor. They share their plans.
    """

    def __init__(
        self,
        name: str,
        build: Callable[..., tuple[Sequence[Value], Mapping[Any, Value]]],
        state: Mapping[Any, Any],
        identity: Hashable | None = None,
    ) -> None:
        self._name, self._build, self._identity = name, build, identity
        self._views, self._state = dict(state), {key: unwrap(x) for key, x in state.items()}
        self._describe = runtime().describe
        self._variants: dict[Hashable, Variant] = {}

    def known(self, inputs: tuple[Any, ...]) -> Variant | None:
        """The variant for these inputs, whatever they are, if it has been planned."""
        return self._variants.get(self._describe(inputs, None, None))

    def variant(self, inputs: tuple[Any, ...]) -> Variant:
        """For floats, and arrays that are aligned and in the machine's byte order."""
        if (found := self.known(inputs)) is None:
            key, state = self._describe(inputs, None, None), tuple(self._state.values())
            planned = _shared.get(whole := (self._name, self._identity, key)) or self._plan(inputs)
            if self._identity is not None and whole not in _shared:
                remember(_shared, whole, planned, _MOST_SHARED)
            plan, captured, updated = planned
            found = Variant(plan, state + captured, tuple(state[each] for each in updated))
            remember(self._variants, key, found)
        return found

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        variant = self.variant(inputs)
        variant.run(inputs, results := tuple([make() for make in variant.allocators]))
        return results

    def _captured(self, tensors: list[Any], others: tuple[Any, ...]) -> tuple[Array, ...]:
        """As views of their own, whose shapes nobody else can change. A NumPy array that must go
        to the GPU is copied once, so the routine's owner has to watch its contents."""
        tensors = [x.view(Deviceless) if type(x) is np.ndarray else x for x in tensors]
        arrays = map(unwrap, regularize(self._name, as_arguments(tensors, self._name, others)))
        found = tuple(each.view() for each in arrays)
        if any(np.may_share_memory(x, own) for x in found for own in self._state.values()):
            raise ValueError(
                f"{self._name}: reads a part of a parameter through another array, which would "
                "hide it from the gradient; index or convert it inside the function, from "
                "layer.weight"
            )
        return found

    def _plan(self, inputs: tuple[Any, ...]) -> _Planned:
        name, trace = self._name, Trace()
        with trace.active():
            values = list(map(trace.argument, inputs))
            state = {key: trace.argument(each) for key, each in self._state.items()}
            trace.aliases = {id(self._views[key]): value for key, value in state.items()}
            results, updates = self._build(state, *values)
        fixed = tuple(self._state.values())
        captured = self._captured([each for each, _ in trace.captured.values()], inputs + fixed)
        arguments = list(map(unwrap, inputs + fixed + captured))
        positions = {key: position for position, key in enumerate(self._state)}
        updated = [positions[key] for key in updates]
        nodes = [each.node for each in (*results, *updates.values())]
        if len(arguments) + len(nodes) > MAX_BASES:
            raise ValueError(
                f"{name}: reads {len(arguments)} tensors and writes {len(nodes)}, "
                f"but one program has at most {MAX_BASES} in all"
            )
        device = common_device(name, arguments, ())
        outputs = [allocate(x.node.shape, x.node.dtype, device) for x in results]
        outputs += [fixed[each] for each in updated]
        return Plan(name, trace, nodes, arguments, outputs), captured, updated
