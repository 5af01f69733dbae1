"""`run(table, workspace, inputs, out, times=1)`, the native function that runs a `Program`.

`out` is `None`, one tensor or a tuple. It follows CPython's METH_FASTCALL convention.
"""

from __future__ import annotations

from tensorkit.functional.basic import bits
from tensorkit.functional.expression import Expr
from tensorkit.kernels.cpu.frame import Frame
from tensorkit.kernels.cpu.host import HostBuilder
from tensorkit.kernels.cpu.objects import ArrayWord, Known, Objects, TensorWord
from tensorkit.kernels.cpu.pool import resume_trial, suspend_trial

__all__ = ["FUNCTIONS", "MAX_BASES", "STACK_WORKSPACE"]

# The most tensors that a program has.
MAX_BASES = 8192
# In bytes: the workspace of a call that brings none.
STACK_WORKSPACE = 32 * 1024


def run(h: HostBuilder, known: Expr, parameters: Expr, count: Expr) -> None:
    objects, given = Objects(h, known), h.words(parameters)
    frame, numbers = h.stack(Frame.BASES + 1 + MAX_BASES), h.stack(MAX_BASES + 1)
    words = h.words(frame)
    words[Frame.STOP] = words[Frame.INTERRUPTED] = words[Frame.THREAD_STATE] = 0
    words[Frame.TRIAL] = words[Frame.SHARED_TICKS] = words[Frame.ALONE_TICKS] = 0
    words[Frame.THREAD] = 0
    words[Frame.ROOT], words[Frame.BASES] = frame, h.stack(STACK_WORKSPACE // 8)
    words[Frame.SHOULD_STOP] = h.address_of("should_stop")
    words[Frame.SPREAD], words[Frame.POOL] = h.address_of("spread"), objects.known[Known.POOL]
    with h.when(objects.is_given(given[1])):
        words[Frame.BASES] = h.words(given[1])[ArrayWord.DATA]

    # A number is passed as a tensor of rank 0 that lives on the stack.
    for position, _, value in objects.arguments(
        given[2], h.call("PyTuple_Size", given[2]), given[3]
    ):
        base = h.variable(numbers + 8 * position)
        with h.when(objects.is_a(value, Known.NDARRAY)):
            base.value = h.words(value)[ArrayWord.DATA]
        with h.when(objects.is_a(value, Known.TORCH)):
            tensor, has_failed = objects.tensor(value)
            h.return_if(has_failed)
            base.value = h.words(tensor)[TensorWord.DATA] + h.words(tensor)[TensorWord.OFFSET]
        with h.when(objects.is_a(value, Known.FLOAT)):
            h.words(numbers)[position] = bits(h.call("PyFloat_AsDouble", value, result="float64"))
        with h.when(objects.is_a(value, Known.INT, Known.BOOL)):
            h.words(numbers)[position] = h.call("PyLong_AsLongLong", value)
        words[Frame.BASES + 1 + position] = base.value

    table = h.call("PyBytes_AsString", given[0])
    times, status = h.variable(1), h.variable(0)
    with h.when(count > 4):
        times.value = h.call("PyLong_AsLongLong", given[4])
    began = h.variable(0)
    with h.when(is_repeated := times.value > 1):
        resume_trial(h, frame, table)
        h.call("leave_python", frame)
        began.value = h.ticks()
    with h.repeat():
        h.leave_if((times.value < 1) | (status.value != 0))
        times.value -= 1
        status.value = h.call("run_table", frame, table)
        with h.when(is_repeated):
            h.call("try_alone", frame, began.value)
            began.value = h.ticks()
    with h.when(words[Frame.THREAD_STATE]):
        h.call("PyEval_RestoreThread", words[Frame.THREAD_STATE], result=None)
    with h.when(is_repeated):
        suspend_trial(h, frame, table)
    h.return_if(words[Frame.INTERRUPTED])
    h.return_if(True, h.call("PyLong_FromLongLong", status.value))


FUNCTIONS = (run,)
