import pytest

import tensorkit as tk
from tensorkit.graph.schedules import product


@pytest.fixture(autouse=True)
def _needs_cuda(cuda):
    """Every test here runs on the stand-in or on a GPU."""


@pytest.fixture
def all_in_cublas(monkeypatch):
    """Even the smallest product counts as large."""
    monkeypatch.setattr(product, "LARGEST_FUSED_ON_GPU", 0)
    tk.matmul._forget()
    yield
    tk.matmul._forget()


@pytest.fixture
def backend():
    return tk.Backend.instance()


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def gpu():
    """Puts an array on the GPU."""
    return lambda array: tk.view(array).to("cuda")
