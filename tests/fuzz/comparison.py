"""Compares a compiled program with its steps, and shrinks one that fails."""

import contextlib
import dataclasses
from unittest import mock

import ml_dtypes
import numpy as np

import tensorkit as tk
from tensorkit.graph.function import Function
from tests.fuzz.programs import FLOATS, Input, memory_of, needed, output, targets
from tests.fuzz.stepwise import Run
from tests.mirror import mirrored_call

_TRIALS = 12
# Beyond some size these use each device's maths library.
_INEXACT = {"cpu": (), "cuda": ("sin", "cos", "tan")}


def check(program, device="cpu"):
    """Raises unless each eager step on the CPU agrees with its reference, and the whole, compiled
    for `device`, with those steps. It leaves the back end with two threads."""
    function = program.function({"tk": tk, "Ops": tk.Ops})
    argnums = tuple(map(list(program.inputs).index, program.variables))
    if argnums:
        both = tk.value_and_grad(function, argnums)
        function = lambda *given: (lambda value, slopes: (value, *slopes))(*both(*given))  # noqa: E731
    compiled = tk.compile(function)
    for call in program.calls:
        expected = Run(is_eager=True, inexact=_INEXACT[device]).results(program, call)
        found = []
        for threads in (1, 2) if device == "cpu" else (2,):
            tk.Backend.instance().set_threads_number(threads)
            found.append(_called(compiled, program, call, expected, device))
        for number, (alone, shared) in enumerate(zip(found[0], found[-1], strict=True)):
            _require(_same_bits(alone, shared), f"result {number} on two threads", shared, alone)
        _compare(found[0], expected, program, call, device)


def _called(compiled, program, call, expected, device):
    arguments = program.arguments(call)
    named = dict(zip(program.inputs, arguments, strict=True))
    outs = [output(place, x.array, named) for place, x in zip(program.outs, expected, strict=False)]
    memories = [memory_of(x) for x in (*arguments, *outs) if isinstance(x, np.ndarray)]
    before, earlier = [x.copy() for x in memories], [x.copy() for x in outs]
    mirror = mock.patch.object(Function, "__call__", mirrored_call)
    with mirror if device == "cuda" else contextlib.nullcontext():
        results = [np.array(x) for x in compiled(*arguments, out=tuple(outs) or None)]
    for out, old in zip(outs, earlier, strict=True):
        out[...] = old
    assert all(map(np.array_equal, memories, before)), "memory outside the outputs has changed"
    return results


def _same_bits(a, b):
    bits = f"u{a.itemsize}"
    return (a.view(bits) == b.view(bits)) | ((a != a) & (b != b))


def _require(holds, what, actual, expected):
    if not holds.all():
        index = tuple(np.argwhere(~holds)[0].tolist())
        raise AssertionError(
            f"{what}: {(~holds).sum()} of {holds.size} elements are wrong; at {index} it is "
            f"{actual[index]}, not {expected[index]}"
        )


@np.errstate(all="ignore")
def _compare(results, expected, program, call, device):
    """What follows a sum may differ by as much as it does when each sum is moved by its error."""
    trials = []
    for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        what = f"result {number} of call {call}"
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.array.dtype), (
            f"{what} is {actual.dtype} {actual.shape}, not {wanted.dtype} {wanted.shape}"
        )
        holds = _same_bits(actual, wanted.array)
        centre = wanted.data.detach().numpy().astype(float)
        error, spread = abs(actual.astype(float) - centre), np.zeros(actual.shape)
        eps = float(ml_dtypes.finfo(wanted.dtype).eps) if wanted.dtype in FLOATS else 0
        for trial in range(0 if wanted.is_exact else _TRIALS):
            holds = holds | wanted.is_wild | (error <= 4 * spread + eps * abs(centre))
            if holds.all():
                break
            if trial == len(trials):
                run = Run(is_eager=True, trial=trial, inexact=_INEXACT[device])
                trials.append(run.results(program, call))
            moved = trials[trial][number]
            gap = abs(moved.data.detach().numpy() - centre)
            is_steady = np.isfinite(gap) | _same_bits(moved.array, wanted.array)
            holds, spread = holds | moved.is_wild | ~is_steady, np.fmax(spread, gap)
        _require(np.asarray(holds), what, actual, wanted.array)


def _pruned(program, **changes):
    program = dataclasses.replace(program, **changes)
    lines, used = needed(program.lines, program.results)
    used.update(program.variables, (x[0] for x in program.outs if not isinstance(x, str)))
    inputs = {name: x for name, x in program.inputs.items() if name in used}
    return dataclasses.replace(program, lines=lines, inputs=inputs)


def _without(items, index):
    return items[:index] + items[index + 1 :]


def _simpler(program):
    """Programs that have one thing less."""
    if len(program.calls) > 1:
        yield from (_pruned(program, calls=(call,)) for call in program.calls)
    if program.outs:
        yield _pruned(program, outs=())
    for field, first in ("results", 0), ("variables", 1):
        names = getattr(program, field)
        for i in range(len(names) if len(names) > 1 else 0):
            outs = _without(program.outs, first + i)
            yield _pruned(program, outs=outs, **{field: _without(names, i)})
    for line in program.lines[:-1]:
        yield _pruned(program, results=tuple(targets(line)), variables=(), outs=())
    for i, line in enumerate(program.lines[:-1]):
        part = _pruned(program, results=tuple(targets(line)), variables=(), outs=())
        values = zip(*(Run(is_eager=False).results(part, call) for call in (0, 1)), strict=True)
        inputs = [Input(first.dtype, (first.shape, second.shape)) for first, second in values]
        inputs = program.inputs | dict(zip(targets(line), inputs, strict=True))
        yield _pruned(program, inputs=inputs, lines=_without(program.lines, i))
    for name, x in program.inputs.items():
        if isinstance(x, Input) and x.layout != "plain":
            plain = dataclasses.replace(x, layout="plain")
            yield _pruned(program, inputs=program.inputs | {name: plain})


def _failure(program, device):
    try:
        for call in 0, 1:
            Run(is_eager=False).results(program, call)
    except (ValueError, IndexError):
        return None
    try:
        check(program, device)
    except Exception as error:
        return error
    return None


def shrunk(program, device, error):
    """A smaller program that fails with the same type of error, and that error."""
    for simpler in _simpler(program):
        if type(found := _failure(simpler, device)) is type(error):
            return shrunk(simpler, device, found)
    return program, error


def script(program, device):
    return (
        "from tests.fuzz.comparison import check\n"
        "from tests.fuzz.programs import Input, Program\n\n"
        f"program = {program}\ncheck(program, {device!r})\n"
    )
