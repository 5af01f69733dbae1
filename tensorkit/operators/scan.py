"""`tk.scan`: a cell applied to each step of some series in turn, as one loop of the program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkit.core.nesting import flatten, map_nested, unflatten
from tensorkit.graph.compiled import Compiled
from tensorkit.graph.node import ancestors
from tensorkit.graph.primitives import placeholder, refuse_where
from tensorkit.graph.recurrence import Recurrence
from tensorkit.graph.trace import Trace, Value, current_trace, windowed
from tensorkit.operators.lengths import held, lengths_for, masked, real_steps
from tensorkit.operators.ops import Ops
from tensorkit.operators.ragged import as_lengths

__all__ = ["recur", "scan"]


def _trace() -> Trace:
    trace = current_trace.get()
    assert trace is not None
    return trace


def _time_first(x: Value) -> Value:
    """Swaps the first two axes, and so also undoes itself."""
    return windowed(x, lambda operand: operand.permute([1, 0, *range(2, operand.ndim)]))


def _stand_ins(state: list[Any], series: list[Any]) -> list[list[Value]]:
    """Both as values, and then what stands for each of them in a step."""
    state, series = ([_trace().lift(x, "scan") for x in each] for each in (state, series))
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
    before = [placeholder(x.shape, x.node.dtype) for x in state]
    return [
        state,
        series,
        before,
        [placeholder(x.shape[:1] + x.shape[2:], x.node.dtype) for x in series],
    ]


def _looped(
    given: list[list[Value]], after: list[Any], outputs: list[Any], lengths: Any, reverse: bool
) -> tuple[list[Value], list[Value]]:
    trace, (state, series, before, entries) = _trace(), given
    batch, steps = series[0].node.shape[:2]
    after, outputs = ([trace.lift(x, "scan") for x in each] for each in (after, outputs))
    for old, new in zip(before, after, strict=True):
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
    sequences = {x.node: _time_first(whole) for x, whole in zip(entries, series, strict=True)}
    if lengths is not None:
        is_real = placeholder((batch,), "bool")
        sequences[is_real.node] = _time_first(real_steps(lengths, steps=steps, rank=2))
        after = [
            Ops.if_then_else(is_real.reshape(batch, *[1] * (old.ndim - 1)), new, old)
            for old, new in zip(before, after, strict=True)
        ]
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
    return list(loop.finals), [_time_first(loop.stack(x.node)) for x in outputs]


def recur(
    cell: Callable[[Any, Any], Any], state: Any, series: Any, lengths: Any, reverse: bool
) -> tuple[Any, Any]:
    """As `scan`, in a trace, for lengths that are checked and padding that does no harm. The
    outputs keep such padding."""
    (states, state_form), (parts, form) = flatten(state), flatten(series)
    given = _trace().step(_stand_ins, states, parts)
    returned = cell(unflatten(state_form, given[2]), unflatten(form, given[3]))
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise ValueError(f"scan: the cell must return (state, output), not {returned!r}")
    (after, after_form), (outputs, output_form) = map(flatten, returned)
    if len(after) != len(states) or _keys(after_form) != _keys(state_form):
        raise ValueError(
            f"scan: the cell must return a state that is nested as the first, {state!r}, is; it "
            f"gave {returned[0]!r}"
        )
    present = [each for each in outputs if each is not None]
    finals, stacks = _trace().step(_looped, given, after, present, lengths, reverse)
    found = iter(stacks)
    outputs = [None if each is None else next(found) for each in outputs]
    return unflatten(state_form, finals), unflatten(output_form, outputs)


def _keys(form: Any) -> Any:
    """A structure in which lists and tuples are alike."""
    return form and (form[1], list(map(_keys, form[2])))


def _scan(cell: Any, state: Any, series: Any, lengths: Any, reverse: bool) -> list[Any]:
    """The last state, then the outputs if there are any."""
    if lengths is not None:
        lengths = lengths_for(lengths, flatten(series)[0][0], operation="scan")
        series = map_nested(lambda x: held(x, lengths), series)
    state, outputs = recur(cell, state, series, lengths, reverse)
    if outputs is None:
        return [state]
    return [
        state,
        outputs if lengths is None else map_nested(lambda x: masked(x, lengths), outputs),
    ]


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
    state, *outputs = _compiled(cell, state, series, lengths, bool(reverse))
    return state, outputs[0] if outputs else None
