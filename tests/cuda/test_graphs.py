import concurrent.futures
import contextvars
import gc

import numpy as np
import pytest

import tensorkit as tk
from tensorkit import Ops
from tensorkit.kernels import cache
from tensorkit.testing import assert_close
from tensorkit.transforms import Normalize

X = np.linspace(-1, 1, 35, dtype=np.float32).reshape(5, 7)


def step(weights, x):
    return weights - 0.1 * (x.T @ tk.softmax(x @ weights))


def test_a_replay_is_the_calls_again_on_the_present_contents(backend, gpu):
    weights, x, function = gpu(X.T), gpu(X), tk.compile(step)
    with backend.capture() as graph:
        function(weights, x, out=weights)
        total = tk.zeros((), device="cuda")
        total += Ops.sum_reduce(weights)
    assert weights.tolist() == X.T.tolist()
    expected = gpu(X.T)
    for scale in (1, 2, 3):
        x.fill(X * scale)
        graph.replay()
        expected = function(expected, x)
        assert_close(weights, expected, ulps=4, scale=1)
        assert_close(total, Ops.sum_reduce(weights), ulps=0)


def test_a_replay_is_one_launch(machine, backend, gpu):
    x = gpu(X)
    with backend.capture() as graph:
        step(x.T, x)
    before = machine.calls.copy()
    graph.replay()
    assert set(machine.calls - before) - {"getDevice", "setDevice"} == {"graphLaunch"}


def test_a_graph_keeps_its_tensors_workspace_and_kernels(backend, gpu, monkeypatch):
    monkeypatch.setattr(cache, "MAX_KERNELS", 0)
    monkeypatch.setattr(cache, "_kernels", type(cache._kernels)())
    x = gpu(X)
    with backend.capture() as graph:
        result = tk.compile(lambda x: (x * 2) @ x.T + 1)(x)
    del x
    gc.collect()
    others = [tk.compile(lambda x: x + 5)(tk.zeros(35, device="cuda")) for _ in range(9)]
    graph.replay()
    assert_close(result, 2 * X.astype(float) @ X.T + 1, ulps=8, scale=4)
    assert all(each.tolist() == [5] * 35 for each in others)


def test_a_graph_may_be_replayed_inside_another(backend, gpu):
    x = gpu(X)
    with backend.capture() as inner:
        x *= 2
    with backend.capture() as outer:
        inner.replay(), inner.replay()
    with backend.capture() as empty:
        pass
    outer.replay(), empty.replay(), inner.replay()
    assert x.tolist() == (8 * X).tolist()


def test_lists_and_the_parameters_of_transforms_are_captured_as_constants(backend, gpu):
    x = gpu(X)
    with backend.capture() as graph:
        x += [1.0] * 7
        Normalize(np.ones(7), np.full(7, 0.5)).apply(x)
    graph.replay()
    assert_close(x, (X + 1 - 1) * 2, ulps=0)


def test_what_a_capture_makes_is_initialised_at_once(backend, gpu):
    spec, x = tk.TensorSpec(2), gpu(X)
    function, grown = (
        tk.compile(lambda x: x + tk.zeros(X.shape, device="cuda")),
        tk.Buffer(8, "cuda"),
    )
    grown.view(spec).fill(3)
    with backend.capture() as graph:
        function(x)
        x[0, 0] = np.array(X[0, 0])
        grown.grow_to(999)
        made, later = tk.Buffer(8, "cuda").view(spec), contextvars.copy_context()
    assert later.run(function, x).tolist() == X.tolist()
    assert (grown.view(spec).tolist(), made.tolist()) == ([3, 3], [0, 0])
    made.fill(5)
    graph.replay()
    assert made.tolist() == [5, 5]


def test_each_product_keeps_the_precision_of_its_call(all_in_cublas, backend, gpu, monkeypatch):
    x = gpu(np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32))
    with backend.capture() as graph:
        exact = x @ x
        with monkeypatch.context() as patch:
            patch.setattr(backend, "matmul_precision", "tf32")
            rough = x @ x
    graph.replay()
    assert abs((exact - x @ x).numpy()).max() < 2e-4 < abs((rough - exact).numpy()).max()


def test_other_threads_are_not_captured(backend, gpu):
    x = gpu(X)
    with backend.capture(), concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: (-x).tolist()).result() == (-X).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x[0, 0].item(), "item: it copies"),
        (lambda x: x.fill(X), "fill: it copies"),
        (tk.checked.tanh, "checked.tanh: it waits for a check"),
    ],
)
def test_what_needs_the_host_is_refused_and_leaves_the_gpu_usable(call, message, backend, gpu):
    x = gpu(X)
    with pytest.raises(RuntimeError, match=message), backend.capture() as graph:
        x += 1
        assert repr(x) == "TensorView(shape=(5, 7), dtype=float32, device='cuda')"
        call(x)
    with pytest.raises(RuntimeError, match="ended with an error"):
        graph.replay()
    assert (x * 2).tolist() == (X * 2).tolist()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda api, stream: api.malloc(1), "allocated"),
        (lambda api, s: api.streamSynchronize(s), "synchronized"),
    ],
)
def test_the_stand_in_refuses_what_a_capture_forbids(action, message, machine, backend, cupy):
    backend.compute_stream.begin_capture()
    with pytest.raises(AssertionError, match=f"{message} under capture"):
        action(cupy.cuda.runtime, backend.compute_stream.ptr)
    backend.compute_stream.end_capture()
    machine.faults.clear()
