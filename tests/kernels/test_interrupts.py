"""Ctrl-C ends tasks that run long, through `k.poll()` or between the steps of a loop."""

import numpy as np
import pytest

import tensorkit as tk


@tk.kernel
def sum_rows(k, x, out):
    for (row,) in k.tasks(x.shape[0]):
        total = k.variable(0, x.dtype)
        for i in k.range(x.shape[1]):
            total.value += x[row, i]
            k.poll()
        out[row] = total.value


def test_polling_changes_no_result(mirrored):
    total = tk.Operator(
        "total", shape=lambda x: tk.TensorSpec(x.shape[:1], x.dtype), kernel=sum_rows
    )
    x = np.arange(300.0).reshape(3, 100)
    assert np.array_equal(total(x), x.sum(1))


def test_polling_needs_all_lanes():
    @tk.kernel
    def among_lanes(k, x, out):
        for _ in k.tasks(1):
            for _ in k.lanes(x.shape[0]):
                k.poll()

    with pytest.raises(ValueError, match=r"k\.poll: needs all lanes"):
        tk.Operator("among_lanes", shape=lambda x: x, kernel=among_lanes)(np.ones(3))


def test_ctrl_c_stops_calls_that_would_take_minutes(run_python):
    """Broadcast series need no memory. If a call goes on, the script times out."""
    script = """
        import _thread, signal, threading, numpy as np, tensorkit as tk
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

        @tk.kernel
        def spin(k, x, out):
            for (row,) in k.tasks(x.shape[0]):
                total = k.variable(0, x.dtype)
                for i in k.range(x.shape[1]):
                    total.value = tk.Ops.cos(total.value + x[row, i])
                    k.poll()
                out[row] = total.value

        def endless(*shape):
            return np.broadcast_to(0.5, shape)

        def cell(h, x):
            return tk.Ops.cos(h + x), None

        def scan(series):
            return tk.scan(cell, series[:, 0], series)[0]

        def nested(series):
            return tk.scan(lambda h, x: (tk.scan(cell, h, x)[0], None), series[:, 0, 0], series)[0]

        own = tk.Operator("own", shape=lambda x: tk.TensorSpec(x.shape[:1], x.dtype), kernel=spin)
        path, derivs = np.random.default_rng(0).normal(size=(2**20, 8)), np.ones(2396744)
        calls = {
            "kernel": (lambda x: own(x), endless(2, 2**40)),
            "signature": (lambda x: tk.signature(x, 7), path),
            "backprop": (lambda x: tk.signature_backprop(x, derivs, 7), path),
            "scan": (scan, endless(2, 2**40)),
            "blocks": (scan, endless(64, 2**40)),
            "nested": (nested, endless(2, 2, 2**40)),
        }
        for threads in 1, 2:
            tk.Backend.instance().set_threads_number(threads)
            for name, (function, long) in calls.items():
                call, short = tk.compile(function), long[(slice(8),) * long.ndim]
                expected = call(short)
                call.plan(long)  # So that it is not the compiler that is interrupted.
                threading.Timer(0.15, _thread.interrupt_main).start()
                try:
                    call(long)
                except KeyboardInterrupt:
                    print(name, np.array_equal(call(short), expected))
    """
    names = ["kernel", "signature", "backprop", "scan", "blocks", "nested"]
    assert run_python(script).stdout.splitlines() == [f"{name} True" for name in names] * 2
