"""Notices when what a traced function read from outside its arguments has changed."""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array, detached, is_torch_tensor, needs_gradient
from tensorkit.core.cuda.context import recording
from tensorkit.core.cuda.memory import DeviceArray
from tensorkit.core.nesting import static_key
from tensorkit.core.storage import moved
from tensorkit.core.views import unwrap
from tensorkit.graph.kinds import as_argument, is_tensor
from tensorkit.graph.reach import Reach

__all__ = ["Watch"]

# Comparing more than this would take longer than tracing again.
_MAX_COMPARED_BYTES = 4 << 20
_REWRITES_TO_CLEAR = 2


class Watch:
    """Watches the references within `reach`. `traces` holds the constants of each trace, or is
    `None` if they are not known, and then the contents of every array are watched.

    The program reads a captured array at each call, so its contents may change. But a constant
    that Python computed, as in `x / w.sum()`, may have come from any array in reach, whose contents
    are then watched too. An array is cleared of that once most of it has been rewritten twice with
    no constant changing, which `earlier`, the watch before this one, lets us see.

    Comparing GPU memory means waiting for it. That is spared where Python cannot have read it: no
    other library has it, and it has not come to the host `since` the first of the traces began.
    """

    def __init__(
        self,
        reach: Reach,
        traces: Sequence[Sequence[Any]] | None = ((),),
        earlier: Watch | None = None,
        since: int = 1,
    ) -> None:
        self._since = since
        self._bindings, self._sizes = reach.bindings, reach.sizes
        self._is_blind = not reach.is_complete
        self._contents: dict[int, tuple[Any, bytes]] = {}
        self._rewrites: dict[int, tuple[Any, int]] = {}
        self._fingerprints: list[list[Hashable]] = []
        try:
            if traces is None:
                readable = (x for x in reach.tensors if self._may_be_read(_memory(x)))
                self._contents = {id(x): (x, _values(x).tobytes()) for x in readable}
                if followed := list(filter(is_torch_tensor, reach.tensors)):
                    read = functools.partial(needs_gradient, followed)
                    self._bindings.append((read, read()))
            else:
                self._watch_contents(reach, traces, earlier)
                self._watch_autograd(reach, traces)
        except (ValueError, RuntimeError):  # A tensor that cannot be read.
            self._is_blind = True

    def has_changed(self) -> bool:
        try:
            for read, value in self._bindings:
                if read() is not value:
                    return True
        except (LookupError, ValueError, AttributeError):
            return True
        for container, size in self._sizes:
            if len(container) != size:
                return True
        for tensor, before in self._contents.values():
            if not _holds(_values(tensor), before):
                return True
        return self._is_blind

    def _may_be_read(self, array: Array) -> bool:
        if not isinstance(array, DeviceArray):
            return True
        return bool(array.memory.streams) or array.memory.read_at >= self._since

    def _watch_contents(
        self, reach: Reach, traces: Sequence[Sequence[Any]], earlier: Watch | None
    ) -> None:
        known = [_memory(each) for each in reach.tensors]
        literals = {0, 1, *reach.numbers}

        def is_computed(constant: Any) -> bool:
            if isinstance(constant, numbers.Real):
                return constant not in literals and -constant not in literals
            return is_tensor(constant) and not _shares(_memory(constant), known)

        computed = [list(filter(is_computed, constants)) for constants in traces]
        self._fingerprints = [list(map(_fingerprint, each)) for each in computed]
        is_as_before = earlier is not None and self._fingerprints[-1] in earlier._fingerprints
        read = [_memory(each) for constants in traces for each in constants if is_tensor(each)]
        for tensor, array in zip(reach.tensors, known, strict=True):
            if not self._may_be_read(array):
                continue
            is_small, is_read = array.nbytes <= _MAX_COMPARED_BYTES, _shares(array, read)
            # One that the program does not read may still have decided a branch.
            if not (any(computed) or (is_small and not is_read)):
                continue
            rewrites = earlier._rewrites_of(tensor) if earlier and is_as_before and is_read else 0
            self._rewrites[id(tensor)] = tensor, rewrites
            if not is_small:
                self._is_blind = True
            elif rewrites < _REWRITES_TO_CLEAR:
                self._contents[id(tensor)] = tensor, _values(array).tobytes()

    def _watch_autograd(self, reach: Reach, traces: Sequence[Sequence[Any]]) -> None:
        """What PyTorch computed during a trace has a history that serves one gradient; or it has
        none, for reasons that may change."""
        known = {id(each): each for each in reach.tensors if is_torch_tensor(each)}
        computed = [x for each in traces for x in each if is_torch_tensor(x) and id(x) not in known]
        if computed:
            self._is_blind |= any(each.grad_fn is not None for each in computed)
            reads = [functools.partial(getattr, x, "requires_grad") for x in known.values()]
            reads.append(sys.modules["torch"].is_grad_enabled)
            self._bindings += [(read, read()) for read in reads]

    def _rewrites_of(self, tensor: Any) -> int:
        """How often most of `tensor` has changed, counting a change since this watch began."""
        count = self._rewrites.get(id(tensor), (None, 0))[1]
        if id(tensor) not in self._contents:
            return count
        now = _values(tensor).ravel()
        before = np.frombuffer(self._contents[id(tensor)][1], now.dtype)
        return count + int(
            before.size == now.size and 2 * np.count_nonzero(before != now) > now.size
        )


def _memory(tensor: Any) -> Array:
    if type(tensor) is np.ndarray:
        return tensor
    array: Array = unwrap(as_argument(detached(tensor), "compile"))
    return array


def _values(tensor: Any) -> Array:
    if type(array := _memory(tensor)) is np.ndarray:
        return array
    with recording.into(None):
        return moved(array, "cpu", "compile")


def _holds(array: Array, contents: bytes) -> bool:
    # Unlike ==, `startswith` compares with any buffer, and so needs no copy.
    flat: Any = np.ascontiguousarray(array)
    return flat.nbytes == len(contents) and contents.startswith(flat.reshape(-1).view(np.uint8))


def _shares(array: Array, others: Iterable[Array]) -> bool:
    return any(np.may_share_memory(array, other) for other in others)


def _fingerprint(constant: Any) -> Hashable:
    return hash(_values(constant).tobytes()) if is_tensor(constant) else static_key(constant)
