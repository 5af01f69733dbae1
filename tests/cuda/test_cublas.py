import ctypes

import numpy as np
import pytest

import tensorkit as tk
from tensorkit.core.cuda import cublas
from tensorkit.graph.function import Function
from tensorkit.testing import assert_close
from tests.standin.cublas import enumeration, load_real_library, prototype

pytestmark = pytest.mark.usefixtures("all_in_cublas")
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("name", cublas.SIGNATURES)
def test_each_call_is_declared_as_in_the_header(name):
    ours = [
        ctypes.c_void_p if issubclass(each, ctypes._Pointer) else each
        for each in cublas.SIGNATURES[name]
    ]
    assert ours == list(prototype(name).values())


def test_the_constants_are_those_of_the_headers():
    types = {name: enumeration("CUDA_R_")[code] for name, code in cublas.DATA_TYPES.items()}
    assert types == {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF"}
    names = enumeration("CUBLAS_COMPUTE_")
    computations = {name: names[code] for name, code in cublas.COMPUTE_TYPES.items()}
    assert computations == {"float32": "32F", "float64": "64F", "tf32": "32F_FAST_TF32"}


def test_the_installed_libraries_have_each_function():
    for name in cublas.SIGNATURES:
        assert getattr(load_real_library("cublasLt" if "Lt" in name else "cublas"), name)


def test_the_backend_has_two_streams_and_two_handles(backend, cupy):
    streams = backend.compute_stream, backend.copy_stream
    assert all(isinstance(each, cupy.cuda.Stream) for each in streams)
    assert len({0, *(each.ptr for each in streams)}) == 3
    assert len({0, backend.cublas_handle, backend.cublas_lt_handle}) == 3
    assert tk.is_aligned(backend.cublas_workspace, 256)


def test_the_handle_is_bound_to_the_compute_stream_and_its_workspace(machine, backend):
    state = machine.objects[backend.cublas_handle]
    workspace = machine.host_address(backend.cublas_workspace.ptr, 32 << 20)
    assert (state.stream, state.workspace) == (backend.compute_stream.ptr, workspace)


def test_tf32_applies_only_when_asked_for(backend, gpu, monkeypatch):
    a, b = RANDOM.normal(size=(2, 256, 256)).astype(np.float32)

    def error(dtype):
        result = (gpu(a.astype(dtype)) @ gpu(b.astype(dtype))).numpy()
        return abs(result - a.astype(float) @ b).max()

    assert error("float32") < 2e-4
    monkeypatch.setattr(backend, "matmul_precision", "tf32")
    assert 1e-3 < error("float32") < 0.1
    assert error("float64") < 1e-11


def swapped(x):
    return x.swapaxes(-1, -2)


FORMS = {
    "plain": lambda x: x,
    "padded": lambda x: np.pad(x, 2)[(slice(2, -2),) * x.ndim],
    "transposed": lambda x: swapped(swapped(x).copy()),
}


@pytest.mark.parametrize("out_form", FORMS)
@pytest.mark.parametrize("b_form", FORMS)
@pytest.mark.parametrize("a_form", FORMS)
@pytest.mark.parametrize("batches", [((), ()), ((2,), (2,)), ((), (3,))], ids=str)
def test_rows_or_columns_at_any_pitch_need_no_copy(batches, a_form, b_form, out_form, cupy):
    a, b = (
        RANDOM.integers(-9, 9, (*n, *s)) for n, s in zip(batches, [(3, 5), (5, 4)], strict=True)
    )

    def placed(array, form):
        host = FORMS[form](array.astype(np.float32))
        whole = host if host.base is None else host.base
        start = cupy.asarray(whole.ravel("K")).data + (host.ctypes.data - whole.ctypes.data)
        return cupy.ndarray(host.shape, host.dtype, start, host.strides)

    operands, out = (placed(a, a_form), placed(b, b_form)), placed(0 * a @ b, out_form)
    launches = tk.matmul.plan(*operands, out=out).launches
    assert [each.kernel.name for each in launches] == ["cublas_gemm"]
    assert_close(tk.matmul(*operands, out=out), a @ b, ulps=0, signed_zeros=False)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_product_is_one_call(dtype):
    x = tk.empty((9, 9), dtype, "cuda")
    assert [each.kernel.name for each in tk.matmul.plan(x, x).launches] == ["cublas_gemm"]


def test_a_matrix_that_needs_a_copy_is_copied_once_for_a_whole_batch():
    a, b = tk.empty((9, 9), "float16", "cuda"), tk.empty((1000, 9, 9), device="cuda")
    assert "workspace: 384 bytes" in Function("f", tk.matmul).explain(a, b)
