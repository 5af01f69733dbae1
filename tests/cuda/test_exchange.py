"""Sharing memory with other libraries, in the order of their streams.

The other library only copies and clears memory, since the stand-in cannot run its kernels.
"""

import contextlib
import gc
import types
import weakref

import numpy as np
import pytest
import torch

import tensorkit as tk
from tensorkit import Ops
from tensorkit.core.cuda.context import Context
from tensorkit.testing import assert_close

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


@pytest.fixture(params=["default stream", "own stream"])
def stream(request, cupy):
    is_default = request.param == "default stream"
    with cupy.cuda.Stream.null if is_default else cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream


def assign(target, source):
    """Queues a copy on CuPy's current stream."""
    target.data.copy_from_device_async(source.data, source.nbytes)
    return target


def late(cupy, array):
    """A CuPy array whose contents are still on their way."""
    source, target = cupy.asarray(array), cupy.zeros(array.shape, array.dtype)
    cupy.cuda.Device().synchronize()
    return assign(target, source)


def their_writes_come_before_our_reads(cupy, gpu):
    assert tk.view(late(cupy, X)).copy().tolist() == X.tolist()


def our_writes_come_before_their_reads(cupy, gpu):
    out = cupy.zeros(X.shape, X.dtype)
    assert Ops.neg(gpu(X), out=out) is out
    assert out.get().tolist() == (-X).tolist()


def our_reads_come_before_their_writes(cupy, gpu):
    theirs = cupy.asarray(X)
    ours = tk.view(theirs).copy()
    theirs.data.memset_async(0, theirs.nbytes)
    assert not theirs.get().any() and ours.tolist() == X.tolist()


def an_export_is_ready(cupy, gpu):
    assert cupy.from_dlpack(gpu(X) + 1).get().tolist() == (X + 1).tolist()


def an_export_stays_in_order(cupy, gpu):
    ours = gpu(X)
    theirs = cupy.from_dlpack(ours)
    ours *= 2
    assert theirs.get().tolist() == (2 * X).tolist()
    assign(theirs, late(cupy, -X))
    assert (ours + 1).tolist() == (1 - X).tolist()


def an_export_is_not_reused_while_they_read_it(cupy, gpu):
    copied = assign(cupy.empty(X.shape, X.dtype), cupy.from_dlpack(gpu(X)))
    assert not any(tk.zeros(X.shape, device="cuda").numpy().any() for _ in range(3))
    assert copied.get().tolist() == X.tolist()


def a_replay_stays_in_order(cupy, gpu):
    x, out = cupy.zeros(X.shape, X.dtype), cupy.zeros(X.shape, X.dtype)
    with tk.Backend.instance().capture() as graph:
        Ops.neg(x, out=out)
    assign(x, late(cupy, X))
    graph.replay()
    assert out.get().tolist() == (-X).tolist()


ORDERINGS = [
    their_writes_come_before_our_reads,
    our_writes_come_before_their_reads,
    our_reads_come_before_their_writes,
    an_export_is_ready,
    an_export_stays_in_order,
    an_export_is_not_reused_while_they_read_it,
    a_replay_stays_in_order,
]


@pytest.mark.parametrize("scenario", ORDERINGS)
def test_order(scenario, stream, cupy, gpu):
    scenario(cupy, gpu)


@pytest.mark.parametrize("scenario", ORDERINGS)
def test_the_stand_in_shows_a_missing_handshake(scenario, stream, machine, cupy, gpu, monkeypatch):
    order = Context.order

    def only_our_own(self, first, later):
        if stream.ptr != first:
            order(self, first, [each for each in later if each != stream.ptr])

    monkeypatch.setattr(Context, "order", only_our_own)
    with pytest.raises(AssertionError):
        scenario(cupy, gpu)


def test_the_stream_of_an_export_is_remembered(cupy, gpu):
    ours = gpu(X)
    with cupy.cuda.Stream(non_blocking=True):
        assign(cupy.from_dlpack(ours), late(cupy, -X))
    assert ours.tolist() == (-X).tolist()


def test_a_stream_outlives_memory_that_the_collector_frees(cupy, gpu):
    with cupy.cuda.Stream(non_blocking=True):
        cycle = [cupy.from_dlpack(ours := gpu(X)), ours]
    cycle.append(cycle)
    del cycle, ours
    gc.collect()
    assert gpu(X).tolist() == X.tolist()


def test_exports_on_many_streams_do_not_pile_up(cupy, gpu):
    ours, streams = gpu(X), weakref.WeakSet()
    for _ in range(100):
        with cupy.cuda.Stream(non_blocking=True) as each:
            streams.add(each)
            assert cupy.from_dlpack(ours).get().tolist() == X.tolist()
    assert len(streams) <= 65


@pytest.mark.parametrize("dtype", tk.DTYPES)
def test_cupy_arrays_of_every_dtype_and_stride(dtype, cupy, gpu):
    array = X.astype(tk.TensorSpec(1, dtype).dtype)
    theirs = cupy.from_dlpack(ours := gpu(array))
    assert (theirs.data.ptr, theirs.dtype) == (ours.ptr, array.dtype)
    result = Ops.max(theirs[::-1, 1::2].T, False)
    assert type(result) is cupy.ndarray
    assert_close(result, array[::-1, 1::2].T, ulps=0)
    assert Ops.max(theirs[:0], False).shape == Ops.max(cupy.empty((0, 4), array.dtype), 0).shape


def test_each_side_keeps_the_others_memory_alive(cupy, gpu):
    ours, theirs = tk.view(cupy.asarray(X))[1:], cupy.from_dlpack(gpu(X))
    gc.collect()
    others = [(cupy.zeros(X.shape, X.dtype), tk.zeros(X.shape, device="cuda")) for _ in range(9)]
    assert ours.tolist() == X[1:].tolist() and theirs.get().tolist() == X.tolist() and others


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("producer", [OnlyDLPack, OnlyInterface])
def test_a_library_whose_stream_is_unknown(producer, cupy, monkeypatch):
    monkeypatch.setattr(Context, "current_streams", lambda self: {0: cupy.cuda.Stream.null})
    with cupy.cuda.Stream(non_blocking=True):
        out = cupy.zeros((4, 3), X.dtype)
        result = Ops.neg(producer(late(cupy, X).T))
        assert (type(result), result.tolist()) == (tk.TensorView, (-X.T).tolist())
        Ops.neg(result, out=producer(out))
        assert out.get().tolist() == X.T.tolist()


def test_a_consumer_whose_stream_is_unknown(cupy, gpu):
    ours, theirs = gpu(X) + 1, cupy.cuda.Stream(non_blocking=True)
    array = cupy.from_dlpack(ours.__dlpack__(stream=theirs.ptr))
    assert array.get(theirs).tolist() == (X + 1).tolist()
    ours -= 1
    assert array.get(theirs).tolist() == X.tolist()


def test_an_export_is_not_reused_while_an_unknown_stream_reads_it(cupy, gpu):
    stream, copied = cupy.cuda.Stream(non_blocking=True), cupy.empty(X.shape, X.dtype)
    array = cupy.from_dlpack(gpu(X).__dlpack__(stream=stream.ptr))
    copied.data.copy_from_device_async(array.data, X.nbytes, stream)
    del array
    assert not any(tk.zeros(X.shape, device="cuda").numpy().any() for _ in range(3))
    assert copied.get(stream).tolist() == X.tolist()


@pytest.mark.filterwarnings("ignore:ExternalStream")
def test_a_stream_that_cupy_only_wrapped_may_be_destroyed(cupy, gpu):
    ours, stream = gpu(X), cupy.cuda.Stream(non_blocking=True)
    with cupy.cuda.ExternalStream(stream.ptr):
        assert cupy.from_dlpack(ours).get().tolist() == X.tolist()
    del stream
    assert (ours + 1).tolist() == (X + 1).tolist()


def test_the_cuda_array_interface(backend, stream, cupy, gpu):
    ours = gpu(X) + 1
    interface = ours.T.__cuda_array_interface__
    assert interface == {
        "version": 3,
        "shape": (4, 3),
        "typestr": "<f4",
        "data": (ours.ptr, False),
        "strides": (4, 16),
        "stream": backend.compute_stream.ptr,
    }
    assert cupy.asarray(ours).get().tolist() == (X + 1).tolist()
    assert ours[:0].__cuda_array_interface__["data"][0] == 0
    assert not hasattr(ours, "__array_interface__")


def test_what_an_interface_forbids_is_refused(cupy):
    producer = OnlyInterface(cupy.asarray(X))
    interface = producer.__cuda_array_interface__
    address = interface["data"][0]
    for change, message in [
        ({"data": (address, True)}, "read-only"),
        ({"data": (address + 1, False), "shape": (2,)}, "aligned"),
        ({"data": (X.ctypes.data, False)}, "not on a GPU"),
        ({"mask": producer}, "mask"),
        ({"typestr": "<c8", "shape": (2,)}, "complex64"),
    ]:
        producer.__cuda_array_interface__ = interface | change
        with pytest.raises(ValueError, match=message):
            Ops.neg(producer, out=producer)


def test_the_options_of_dlpack(cupy, gpu):
    ours = gpu(X)
    assert cupy.from_dlpack(ours, copy=True).data.ptr != ours.ptr
    assert cupy.from_dlpack(ours.__dlpack__(stream=-1)).data.ptr == ours.ptr
    with pytest.raises(BufferError, match="device"):
        ours.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(ValueError, match="stream"):
        ours.__dlpack__(stream=-2)


class Pretending(torch.Tensor):
    """PyTorch's description of a tensor, over a CuPy array, for a build that has no CUDA."""

    is_cuda = True

    @classmethod
    def over(cls, array):
        strides = [each // array.itemsize for each in array.strides]
        options = {"dtype": getattr(torch, array.dtype.name), "device": "meta"}
        tensor = torch.empty_strided(array.shape, strides, **options).as_subclass(cls)
        tensor.array = array
        return tensor

    def get_device(self):
        return 0

    def data_ptr(self):
        return self.array.data.ptr


@pytest.fixture
def torch_stream(request, cupy, monkeypatch):
    """A stream that is current for PyTorch alone, as CuPy's object for it."""
    stream = cupy.cuda.Stream(non_blocking=True)
    if request.config.option.cuda == "gpu":
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        current = torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr))
    else:
        current, handle = (
            contextlib.nullcontext(),
            types.SimpleNamespace(cuda_stream=stream.ptr, stream_id=stream.ptr),
        )
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: handle)
        monkeypatch.setattr(
            torch._C, "_from_dlpack", lambda x: Pretending.over(cupy.from_dlpack(x))
        )
    with current:
        yield stream


def fetched(cupy, tensor, stream):
    """The contents of a contiguous float32 tensor, as PyTorch's stream sees them."""
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), 4 * tensor.numel(), tensor, 0)
    return cupy.ndarray(tuple(tensor.shape), "f", cupy.cuda.MemoryPointer(memory, 0)).get(stream)


def test_pytorch_tensors_in_both_directions(torch_stream, cupy):
    with torch_stream:
        array = late(cupy, X)
    tensor = torch.from_dlpack(array.T.__dlpack__(stream=-1))
    result = Ops.neg(tensor)
    assert isinstance(result, torch.Tensor) and result.is_cuda
    assert fetched(cupy, result, torch_stream).tolist() == (-X.T).tolist()
    version = result._version
    assert Ops.mul(tensor, 2, out=result) is result and result._version > version
    assert fetched(cupy, result, torch_stream).tolist() == (2 * X.T).tolist()
    assert tk.cast(result, "bfloat16").dtype == torch.bfloat16
    assert tk.view(tk.cast(result, "bfloat16")).tolist() == (2 * X.T).tolist()


def test_a_pytorch_tensor_that_requires_a_gradient_is_not_viewed(torch_stream, gpu):
    tensor = torch.from_dlpack(gpu(X)).requires_grad_()
    with pytest.raises(ValueError, match="requires a gradient"):
        tk.view(tensor)


def test_autograd_passes_through_a_call_on_the_gpu(request, cuda):
    if request.config.option.cuda != "gpu" or not torch.cuda.is_available():
        pytest.skip("needs PyTorch on a real GPU")
    x = torch.linspace(-2, 2, 600, device="cuda").reshape(20, 30).requires_grad_()
    w = torch.linspace(-1, 1, 210, device="cuda").reshape(30, 7).cos().requires_grad_()
    ours = tk.compile(lambda x, w: tk.softmax(Ops.tanh(x @ w)))(x, w)
    theirs = torch.softmax(torch.tanh(x @ w), -1)
    torch.testing.assert_close(ours, theirs)
    grad = torch.linspace(0, 1, 140, device="cuda").reshape(20, 7)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, w), grad) for y in (ours, theirs)))
