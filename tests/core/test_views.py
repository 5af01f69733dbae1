import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensorkit as tk


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def same_window(view, array):
    return view.numpy().__array_interface__ == array.__array_interface__


@given(st.data())
def test_slicing_is_numpys_and_never_copies(data):
    array = counting(3, 4, 5)
    index = data.draw(hnp.basic_indices(array.shape, allow_newaxis=True, max_dims=8))
    part = tk.view(array)[index]
    assert part.shape == np.shape(array[index])
    assert np.array_equal(part, array[index])
    assert np.shares_memory(part.numpy(), array) == bool(part.size)


def test_the_reshape_helpers():
    array = counting(2, 3, 4, 5)
    x = tk.view(array)
    assert (x.ptr, x.strides, x.nbytes, x.size) == (array.ctypes.data, array.strides, 480, 120)
    assert same_window(x.T, array.T)
    assert same_window(x.reshape(-1, 10), array.reshape(12, 10))
    assert same_window(x.as_vector(), array.ravel())
    assert same_window(x.as_matrix(), array.reshape(2, 60))
    assert same_window(x.as_matrix(4), array[1, 1])
    assert same_window(x.as_flat_matrix(), array.reshape(24, 5))
    assert same_window(x.as_flat_matrix(1), array[1].reshape(12, 5))
    assert same_window(x.as_tensor(), array)
    assert same_window(x.as_tensor(1), array[1])
    assert x.to("cpu") is x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.T.reshape(6), "cannot be viewed"),
        (lambda x: x.reshape(4), "sizes must match"),
        (lambda x: x.reshape(-1, -1), "at most one"),
        (lambda x: x.as_tensor(2), "out of range"),
        (lambda x: x[0].as_matrix(0), "rank 2"),
        (lambda x: x[[0, 1]], "tk.take"),
        (lambda x: x[x > 0], "tk.take"),
        (lambda x: x[(None,) * 7], "rank 9"),
        (lambda x: x.fill(np.ones(2)), "broadcast"),
        (lambda x: tk.zeros(2, "int32").fill(2.5), "does not fit"),
        (lambda x: tk.zeros(2, "uint8").fill(256), "does not fit"),
        (lambda x: tk.zeros(2, "uint8").fill([1, 300]), "300"),
        (lambda x: tk.view([1.0]), "no memory to share"),
        (lambda x: tk.view(np.zeros(2, np.int16)), "int16"),
        (lambda x: tk.view(np.ma.masked_array([1.0], [True])), "mask"),
        (lambda x: tk.view(torch.ones(2, requires_grad=True)), "gradient"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(tk.view(counting(2, 3)))


@pytest.mark.parametrize("dtype", tk.DTYPES)
def test_exchange_shares_memory_both_ways(dtype):
    x = tk.zeros((4, 6), dtype)[::2, 1:].T
    tensor, array = torch.from_dlpack(x), np.asarray(x)
    assert str(tensor.dtype) == f"torch.{dtype}"
    assert array.dtype.name == dtype
    x[1].fill(1)
    assert tensor.sum() == array.astype(np.float64).sum() == 2

    class OnlyDLPack:
        __dlpack__, __dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    for back in map(tk.view, (tensor, array, OnlyDLPack())):
        assert (back.ptr, back.strides, back.spec) == (x.ptr, x.strides, x.spec)
    assert not hasattr(x, "__cuda_array_interface__")


@pytest.mark.parametrize("export", [tk.view, lambda a: torch.from_dlpack(tk.view(a)[1:])])
def test_a_view_keeps_its_owner_alive_and_frees_it_once(export):
    freed = []
    array = np.arange(5.0)
    weakref.finalize(array, freed.append, True)
    held = export(array)
    del array
    gc.collect()
    assert (freed, float(held[-1])) == ([], 4)
    del held
    assert freed == [True]


def test_read_only_memory_stays_read_only():
    array = np.ones(3)
    array.flags.writeable = False
    x = tk.view(array)
    assert not x.numpy().flags.writeable
    assert not np.from_dlpack(x).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        x.set_zero()


def test_changing_the_shape_of_an_exported_array_does_not_change_the_view():
    array = counting(2, 3)
    x = tk.view(array)
    for each in (array, x.numpy(), np.asarray(x)):
        each.resize(6, refcheck=False)
        assert each.shape == (6,)
    assert x.shape == (2, 3)


def test_mixing_with_numpy():
    x, array = tk.view(counting(3)), np.ones(3, np.float32)
    assert isinstance(np.float32(2) * x, tk.TensorView)
    before = array
    array += x
    assert array is before
    x -= np.float64(0.5) * array
    assert (x.dtype, x.numpy().tolist()) == (np.float32, [-0.5, 0, 0.5])


def test_copies_and_text():
    x = tk.view(counting(2, 2)).T
    for duplicate in (x.copy(), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert tk.is_aligned(duplicate) and duplicate.ptr != x.ptr
        assert np.array_equal(duplicate, x)
    assert repr(x[0]) == "TensorView([0., 2.], dtype=float32, device='cpu')"
    assert f"{x[1, 1]:.1f}" == "3.0"
    assert "shape=(2000,)" in repr(tk.zeros(2000))
