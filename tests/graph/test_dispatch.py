"""A warm call never reaches Python, so it must tell apart all that a cold one does."""

import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

import tensorkit as tk
from tensorkit import Ops
from tensorkit.graph.entry import Entry
from tensorkit.graph.function import Function, function

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 7
KINDS = {"array": np.array, "view": lambda x: tk.view(np.array(x)), "torch": torch.tensor}


def warmed(call):
    """The result of a call that the native dispatch serves."""
    for _ in range(3):
        call()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Function, "_call", lambda *_: pytest.fail("the call was cold"))
        return call()


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_warm_calls_of_each_kind(kind):
    x, out = kind(X), kind(X)
    calls = [
        (lambda: Ops.add(x, 2), X + 2),
        (lambda: Ops.mul(x, x, out=out), X * X),
        (lambda: Ops.sum_reduce(x, 1), X.sum(1)),
        (lambda: Ops.sum_reduce(x, axis=[0, 2], keepdims=True), X.sum((0, 2), keepdims=True)),
        (lambda: tk.cast(x, np.int32), X.astype(np.int32)),
        (lambda: Ops.mul.backward(x, x, 3.0), 3 * X),
    ]
    for call, expected in calls:
        result = warmed(call)
        assert type(result) is type(x)
        np.testing.assert_array_equal(np.asarray(tk.view(result)), expected, strict=True)


def test_a_new_view_is_aligned_and_owns_its_memory():
    x = tk.view(X)
    results = [warmed(lambda number=number: x + float(number)) for number in range(9)]
    gc.collect()
    for number, each in enumerate(results):
        assert each.ptr % 64 == 0 and each.tolist() == (X + number).tolist()
    assert warmed(lambda: Ops.sum_reduce(x)).item() == X.sum()
    assert warmed(lambda: -x[:0]).shape == (0, 3, 4)


LEAVES = st.sampled_from([0, 1, -1, True, False, 0.0, -0.0, 1.0, None, "a", "b", 2**70, int])
OPTIONS = st.recursive(LEAVES, lambda x: st.lists(x, max_size=2) | st.tuples(x, x), max_leaves=4)


@given(st.lists(OPTIONS, min_size=2, max_size=6))
def test_options_that_differ_get_their_own_plans(options):
    texts = sorted({repr(each) for each in options})
    number = function(lambda x, first=None, second=None: x + texts.index(repr(first or second)))
    for each in options * 3:
        assert number(X, second=each)[0, 0, 0] == X[0, 0, 0] + texts.index(repr(each))
        assert number(X, None, each)[0, 0, 0] == X[0, 0, 0] + texts.index(repr(each))


def test_a_list_that_changes_is_read_again():
    axes = [0]
    warmed(lambda: Ops.sum_reduce(X, axes))
    axes[0] = 2
    assert Ops.sum_reduce(X, axes).tolist() == X.sum(2).tolist()
    axes[0] = axes
    with pytest.raises((TypeError, RecursionError)):
        Ops.sum_reduce(X, axes)


def test_options_that_are_new_objects_at_each_call():
    for axis in -1, -1, -1, -1, -2, -2:
        assert Ops.sum_reduce(X, torch.Size([axis])).tolist() == X.sum(axis).tolist()
    assert warmed(lambda: Ops.sum_reduce(X, np.int64(1))).tolist() == X.sum(1).tolist()
    assert warmed(lambda: tk.cast(X, "".join(["int", "32"]))).dtype == np.int32


def test_a_plan_that_is_forgotten_during_its_call_does_not_become_warm(monkeypatch):
    settings, warm = types.SimpleNamespace(factor=1.0), Entry.warm
    scaled = tk.compile(lambda x: x * settings.factor)
    scaled(X)

    def interrupted(*arguments):
        monkeypatch.undo()
        settings.factor = 2.0
        (other := threading.Thread(target=scaled, args=(X[0],))).start()
        other.join()
        return warm(*arguments)

    monkeypatch.setattr(Entry, "warm", interrupted)
    assert scaled(X).tolist() == X.tolist()
    assert scaled(X).tolist() == (2 * X).tolist()


def test_warm_calls_leak_no_reference():
    x, out, indices, axis = X.copy(), X.copy(), np.array([0, 1]), (0, 1)
    view, tensor = tk.view(x), torch.tensor(X)

    def calls():
        Ops.neg(x, out=out), Ops.neg(view), Ops.neg(tensor, out=tensor), tk.mean(x, axis=axis)
        indices[0] = 0
        tk.take(x, indices)
        indices[0] = 99
        with pytest.raises(IndexError, match="index 99"):
            tk.take(x, indices)

    def counts():
        for _ in range(4):
            calls()
        gc.collect()
        return [sys.getrefcount(each) for each in (x, out, indices, axis, view, tensor)]

    assert counts() == counts()
    for each in x, view, tensor:
        result = weakref.ref(warmed(lambda each=each: Ops.neg(each)))
        assert result() is None


def test_tensors_that_are_more_than_their_memory_are_not_warm():
    x = torch.tensor([1.0, 2.0])
    warmed(lambda: Ops.neg(x))
    assert Ops.neg(x.clone().requires_grad_()).requires_grad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="reverse mode"):
        Ops.neg(forward_ad.make_dual(x.clone(), x))
    for other in torch._neg_view(x), x.to_sparse(), x.to("meta"), x.to(torch.complex64):
        with pytest.raises((TypeError, ValueError), match="neg"):
            Ops.neg(other)
    with pytest.raises((TypeError, ValueError, RuntimeError)):
        torch.vmap(Ops.neg)(torch.ones(3, 2))


def test_tensors_of_any_offset_stride_and_overlap():
    for _ in range(4):
        whole = torch.arange(9.0)
        assert Ops.neg(whole[1:5]).tolist() == [-1, -2, -3, -4]
        assert Ops.neg(whole[1::2]).tolist() == [-1, -3, -5, -7]
        Ops.neg(whole[:4], out=whole[5:])
        Ops.neg(whole[:4], out=whole[1:5])
        assert whole.tolist() == [0, 0, -1, -2, -3, 0, -1, -2, -3]
        odd = torch.frombuffer(bytearray(b"\0" + X.tobytes()), dtype=torch.float32, offset=1)
        assert Ops.neg(odd[:4]).tolist() == [7, 6, 5, 4]


def test_autograd_notices_a_warm_write():
    x, out = torch.ones(3), torch.ones(3)
    warmed(lambda: Ops.neg(x, out=out))
    loss = (torch.ones(3, requires_grad=True) * out).sum()
    Ops.neg(x, out=out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_an_operand_that_follows_the_data_to_its_device_does_so_at_each_call(device):
    normalize = tk.transforms.Normalize(X[0, 0], X[1, 1])
    x, out = tk.view(X).to(device), tk.empty(X.shape, device=device)
    for _ in range(4):
        out.fill(0)
        normalize.apply(x, out=out)
        np.testing.assert_allclose(out.numpy(), (X - X[0, 0]) / X[1, 1], rtol=1e-6)


def test_a_process_loads_the_dispatch_only_once_many_calls_have_repeated(run_python):
    script = """
        import numpy as np, tensorkit as tk
        from tensorkit.kernels.cpu.runtime import runtime
        for count in 100, 200:
            total = sum(tk.Ops.neg(np.ones(3))[0] for _ in range(count))
            print(total, "_dispatch" in vars(runtime()))
    """
    assert run_python(script).stdout.split() == ["-100.0", "False", "-200.0", "True"]
