"""Entries for work that is one call in a library, each in the fastest form that the library has.

Each takes `choose`, which is given the library's module and returns the function to time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.case import Entry, Run

__all__ = [
    "INTERFACES",
    "bind",
    "dispatch_in_place",
    "jax_entry",
    "numpy_entry",
    "operands_for",
    "pysiglib_entry",
    "tensorkit_entry",
    "torch_entry",
    "torch_tensors",
]

Choose = Callable[[Any], Callable[..., Any]]
INTERFACES = "views", "NumPy arrays", "PyTorch tensors"


def bind(function: Callable[..., Any], inputs: list[Any], out: Any) -> Callable[[], Any]:
    """The call as a user would write it: unpacking arguments would show in a microsecond's work."""
    match inputs:
        case [x]:
            return lambda: function(x, out=out)
        case [x, y]:
            return lambda: function(x, y, out=out)
    return lambda: function(*inputs, out=out)


def torch_tensors(*arrays: Any) -> list[Any]:
    """Over the same memory. A tensor stays as it is, so an entry serves either device."""
    import torch

    return [torch.as_tensor(array) for array in arrays]


def operands_for(interface: str, *arrays: np.ndarray) -> list[Any]:
    """The arrays as our operands in one of the `INTERFACES`."""
    import tensorkit as tk

    if interface == "PyTorch tensors":
        return torch_tensors(*arrays)
    return [tk.view(each) if interface == "views" else each for each in arrays]


def tensorkit_entry(choose: Choose, interface: str = "views") -> Entry:
    def entry(*inputs: np.ndarray, out: np.ndarray) -> Iterator[Run]:
        import tensorkit as tk

        *operands, target = operands_for(interface, *inputs, out)
        yield Run(bind(choose(tk), operands, target), result=out)

    return entry


def numpy_entry(choose: Choose) -> Entry:
    def entry(*inputs: np.ndarray, out: np.ndarray) -> Iterator[Run]:
        yield Run(bind(choose(np), list(inputs), out), result=out)

    return entry


def torch_entry(choose: Choose) -> Entry:
    def entry(*inputs: np.ndarray, out: np.ndarray) -> Iterator[Run]:
        import torch

        *tensors, target = torch_tensors(*inputs, out)
        yield Run(bind(choose(torch), tensors, target), result=out)

    return entry


def pysiglib_entry(prepare: Callable[..., Callable[[], Any]]) -> Entry:
    """`prepare` takes the module, `n_jobs` and the inputs, and gives the call to time."""

    def entry(*inputs: np.ndarray, out: np.ndarray) -> Iterator[Run]:
        import pysiglib

        # It copies an array that does not own its data, and it has no `out=`.
        owners = [each.copy() for each in inputs]
        for jobs in (1, -1):
            yield Run(prepare(pysiglib, jobs, *owners), f"n_jobs={jobs}")

    return entry


def dispatch_in_place(jax: Any) -> None:
    """Handing a call to another thread only delays a result that is awaited at once."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def jax_entry(choose: Choose) -> Entry:
    """Under `jit`, on inputs that JAX holds: with a new result, and with the last one donated."""

    def entry(*inputs: np.ndarray, out: np.ndarray) -> Iterator[Run]:
        import jax

        dispatch_in_place(jax)
        function = choose(jax)
        arrays = [jax.numpy.array(each) for each in inputs]
        plain = jax.jit(function)
        yield Run(lambda: plain(*arrays).block_until_ready())
        if not out.ndim:
            return
        reusing = jax.jit(lambda _, *rest: function(*rest), donate_argnums=0, keep_unused=True)
        last = jax.numpy.array(out)

        def call() -> Any:
            nonlocal last
            last = reusing(last, *arrays).block_until_ready()
            return last

        yield Run(call, "donated")

    return entry
