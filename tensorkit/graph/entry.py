"""`Entry`: a plan as a function keeps it, and how the native dispatch repeats a call of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tensorkit.core.arrays import Array
from tensorkit.core.dtypes import numpy_dtype
from tensorkit.core.nesting import Structure, flatten, unflatten
from tensorkit.graph.kinds import NUMPY, TORCH, VIEW, Kind, as_arguments, kind_of
from tensorkit.graph.plan import Plan
from tensorkit.graph.trace import Value
from tensorkit.kernels.cpu.dispatch import Warm
from tensorkit.kernels.cpu.runtime import runtime

__all__ = ["Entry", "touch"]


class Entry:
    """A plan, with what its function captured and the form of its results."""

    __slots__ = ("captured", "captured_key", "gradient", "numbers", "plan", "structure")

    def __init__(
        self,
        plan: Plan,
        results: Sequence[Value],
        structure: Structure,
        captured: tuple[Any, ...],
        key: Hashable,
    ) -> None:
        self.plan, self.captured, self.captured_key = plan, captured, key
        self.structure = structure
        self.numbers = [each.number is not None for each in results]
        self.gradient: Any = None

    def track(self, operands: Sequence[Any], arguments: tuple[Any, ...]) -> Any:
        """The results as PyTorch's tensors, in its autograd."""
        if self.gradient is None:
            from tensorkit.graph.autograd import Gradient

            self.gradient = Gradient(self.plan)
        return unflatten(self.structure, self.gradient.track(operands, arguments))

    def warm(
        self, inputs: tuple[Any, ...], out: Any, kind: Kind | None, ints_by_value: bool | None
    ) -> Warm | None:
        """For calls like this one, which has an `out` or else new results of `kind`. There is none
        if those need converting once they are made, or if what it captured cannot be checked."""
        make, describe = self._maker(kind) if kind else None, runtime().describe
        is_checkable = not self.captured or describe(inputs + self.captured, out, None)
        if not is_checkable or (out is None and make is None):
            return None

        def is_stale(inputs: tuple[Any, ...], out: Any) -> bool:
            return describe(inputs + self.captured, out, ints_by_value) != self.captured_key

        kinds = [] if make else [kind_of((each,)) for each in flatten(out)[0]]
        return Warm(
            is_stale=is_stale if self.captured else None,
            captured=self.captured,
            make=make,
            run=self.plan.run,
            refuse=self.refuse,
            touch=TORCH.touch if set(kinds) == {TORCH} else touch if TORCH in kinds else None,
        )

    def refuse(self, status: int, arguments: Sequence[Any]) -> None:
        raise self.plan.refusal(status, as_arguments(arguments, self.plan.operation))

    def _maker(self, kind: Kind) -> Callable[[], Any] | None:
        is_flat = self.structure in (None, (tuple, (), (None,) * len(self.numbers)))
        if not is_flat or kind not in (NUMPY, VIEW, TORCH):
            return None
        makers: list[Callable[[], Any]] = [*self.plan.allocators(kind)]
        if kind is VIEW and self.plan.device == "cpu":
            view_maker = runtime().view_maker
            makers = [view_maker(x.shape, numpy_dtype(x.dtype)) for x in self.plan.results]
        elif kind is not NUMPY:
            makers = [functools.partial(_wrapped, kind.wrap, each) for each in makers]
        return makers[0] if self.structure is None else lambda: tuple([make() for make in makers])


def _wrapped(wrap: Callable[[Array], Any], allocate: Callable[[], Array]) -> Any:
    return wrap(allocate())


def touch(out: Any) -> None:
    """Tells each tensor of an `out=` that it was written."""
    for each in flatten(out)[0]:
        if tell := kind_of((each,)).touch:
            tell(each)
