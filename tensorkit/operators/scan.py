"""`tk.scan`: a cell applied to each step of some series in turn, as one loop of the program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorkit.core.nesting import flatten, unflatten
from tensorkit.graph.compiled import Compiled
from tensorkit.graph.node import ancestors
from tensorkit.graph.primitives import placeholder, refuse_where
from tensorkit.graph.recurrence import Recurrence, swap_leading
from tensorkit.graph.trace import Value, active_trace
from tensorkit.operators.lengths import held, lengths_for, masked, real_steps
from tensorkit.operators.ops import Ops
from tensorkit.operators.ragged import as_lengths

__all__ = ["recur", "scan"]


class _StandIns(NamedTuple):
    """The `state` and the `series`, and what stands for them `before` a step and as its `entries`.
    With lengths, `is_real` has one more such tensor. The cell is `shown` that state."""

    state: list[Value]
    series: list[Value]
    before: list[Value]
    entries: list[Value]
    is_real: list[Value]
    shown: list[Value]


def _chosen(is_real: Value, new: Value, old: Value) -> Any:
    return Ops.if_then_else(is_real.reshape(*is_real.shape, *[1] * (old.ndim - 1)), new, old)


def _stand_ins(state: list[Any], series: list[Any], has_lengths: bool, repeats: bool) -> _StandIns:
    """If it `repeats`, the state has a second half: that which the last real step was shown."""
    state, series = ([active_trace().lift(x, "scan") for x in each] for each in (state, series))
    if len({x.node.shape[:2] for x in series}) != 1 or series[0].ndim < 2:
        raise ValueError(
            "scan: needs series of shape (batch, steps, ...) that agree in those two axes, not "
            f"{[x.node.shape for x in series]}"
        )
    if not state or any(x.node.shape[:1] != series[0].node.shape[:1] for x in state):
        raise ValueError(
            f"scan: the state needs a row for each of the {series[0].shape[0]} series, but has the "
            f"shapes {[x.node.shape for x in state]}"
        )
    before = [placeholder(x.shape, x.node.dtype) for x in state * (1 + repeats)]
    entries = [placeholder(x.shape[:1] + x.shape[2:], x.node.dtype) for x in series]
    is_real, shown = [placeholder(state[0].shape[:1], "bool")] * has_lengths, before
    if repeats:
        shown = [
            _chosen(is_real[0], *pair) for pair in zip(before, before[len(state) :], strict=False)
        ]
    return _StandIns(state * (1 + repeats), series, before, entries, is_real, shown)


def _looped(
    given: _StandIns, after: list[Any], outputs: list[Any], lengths: Any, reverse: bool
) -> tuple[list[Value], list[Value]]:
    trace, (state, series, before, entries, is_real, shown) = active_trace(), given
    batch, steps = series[0].node.shape[:2]
    after, outputs = ([trace.lift(x, "scan") for x in each] for each in (after, outputs))
    for old, new in zip(before, after, strict=False):
        if old.spec != new.spec:
            raise ValueError(
                f"scan: the cell turns a state of {old.spec} into {new.spec}; it must keep the "
                "shape and the dtype"
            )
    if any(x.node.shape[:1] != (batch,) for x in outputs):
        raise ValueError(
            f"scan: each output of the cell needs a row for each of the {batch} series, but they "
            f"have the shapes {[x.node.shape for x in outputs]}"
        )
    sequences = {x.node: swap_leading(whole) for x, whole in zip(entries, series, strict=True)}
    for flag in is_real:
        sequences[flag.node] = swap_leading(real_steps(lengths, steps=steps, rank=2))
        after = [_chosen(flag, new, old) for new, old in zip(after, before, strict=False)]
    after += shown * (len(before) > len(after))
    # What the cell checks is checked after the loop, for all steps at once.
    moving = {*sequences, *(x.node for x in before)}
    checks = [x for x in trace.checks if not moving.isdisjoint(ancestors([x]))]
    trace.checks = [x for x in trace.checks if x not in checks]
    checked = [(x.inputs[0], x.witness) for x in checks]
    initial = {x.node: first for x, first in zip(before, state, strict=True)}
    roots = [*(x.node for x in outputs), *(node for pair in checked for node in pair)]
    loop = Recurrence(steps, initial, sequences, [x.node for x in after], roots, reverse)
    for check, (condition, witness) in zip(checks, checked, strict=True):
        error: Any = lambda index, value, own=check.error: own(index[1:], value)  # noqa: E731
        refuse_where(loop.stack(condition), loop.stack(witness), error)
    return list(loop.finals[: len(shown)]), [swap_leading(loop.stack(x.node)) for x in outputs]


def recur(
    cell: Callable[[Any, Any], Any],
    state: Any,
    series: Any,
    lengths: Any,
    reverse: bool,
    *,
    is_total: bool = False,
) -> tuple[Any, Any]:
    """As `scan`, in a trace, for lengths that are checked. The outputs' padding is not zeros.

    In the padding a cell repeats its last real step, so it meets nothing new that could fail a
    check or spoil a gradient. One that `is_total` is finite anywhere, and is spared that work.
    """
    (states, state_form), (parts, form) = flatten(state), flatten(series)
    is_guarded = lengths is not None and not is_total
    # A cell that mixes series reads one's padding in another's real step.
    parts = [held(each, lengths, is_read=True) for each in parts] if is_guarded else parts
    given = active_trace().step(
        _stand_ins, states, parts, lengths is not None, is_guarded and not reverse
    )
    returned = cell(unflatten(state_form, given.shown), unflatten(form, given.entries))
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise ValueError(f"scan: the cell must return (state, output), not {returned!r}")
    (after, after_form), (outputs, output_form) = map(flatten, returned)
    if len(after) != len(states) or _keys(after_form) != _keys(state_form):
        raise ValueError(
            f"scan: the cell must return a state that is nested as the first, {state!r}, is; it "
            f"gave {returned[0]!r}"
        )
    present = [each for each in outputs if each is not None]
    finals, stacks = active_trace().step(_looped, given, after, present, lengths, reverse)
    found = iter(stacks)
    outputs = [None if each is None else next(found) for each in outputs]
    return unflatten(state_form, finals), unflatten(output_form, outputs)


def _keys(form: Any) -> Any:
    """A structure in which lists and tuples are alike."""
    return form and (form[1], list(map(_keys, form[2])))


def _scan(cell: Any, state: Any, series: Any, lengths: Any, reverse: bool) -> tuple[Any, Any]:
    """A compiled function cannot give `None`, so the outputs come flat, under a key that tells how
    they were nested and which were there."""
    if lengths is not None:
        for each in flatten(series)[0]:
            lengths = lengths_for(lengths, each, operation="scan")
    state, outputs = recur(cell, state, series, lengths, reverse)
    leaves, form = flatten(outputs)
    present = [x if lengths is None else masked(x, lengths) for x in leaves if x is not None]
    return state, {(form, tuple(x is None for x in leaves)): present}


_compiled = Compiled(_scan)
_compiled.name = "scan"


def scan(
    cell: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    series: Any,
    *,
    lengths: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `state, output = cell(state, x)` for each step x of `series`, and gives the last state
    and all outputs. The cell is traced once, and has a gradient.

    Series and outputs have shape (batch, steps, ...), and the state (batch, ...). Each may be a
    tuple or a dict of tensors, and the output may be `None`. Past its length, a series keeps its
    state and outputs zeros.

    >>> import numpy as np
    >>> scan(lambda total, x: (total + x, total), np.zeros(1), np.array([[1.0, 2.0, 3.0]]))
    (array([6.]), array([[0., 1., 3.]]))
    """
    if not callable(cell):
        raise TypeError(f"scan: the cell must be a function, not {type(cell).__name__}")
    lengths = None if lengths is None else as_lengths("scan", lengths)
    state, outputs = _compiled(cell, state, series, lengths, bool(reverse))
    (((form, gaps), present),) = outputs.items()
    found = iter(present)
    return state, unflatten(form, [None if is_gap else next(found) for is_gap in gaps])
