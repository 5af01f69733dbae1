"""PyTorch's autograd through tensorkit: a forward call and `backward`, on PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Run, Sizes, size_label, uniform
from benchmarks.formulas import Formula
from benchmarks.rows.fused import FORMULAS
from benchmarks.rows.signatures import backprop_case

__all__ = ["GROUP", "cases"]

GROUP = "autograd"
_SHAPES, _DEGREE = ((1, 100, 4), (32, 100, 8)), 4
_EXPRESSION = "tanh gate"
_COMPLEX_STEP = 1e-20


def _there_and_back(function: Callable[..., Any], *arrays: np.ndarray) -> Callable[[], Any]:
    """The last array is the gradient of the result. The call gives those of the others."""
    import torch

    # These own their data, so pySigLib need not copy them.
    *leaves, grad = map(torch.tensor, arrays)
    for leaf in leaves:
        leaf.requires_grad_()

    def call() -> list[Any]:
        for leaf in leaves:
            leaf.grad = None
        function(*leaves).backward(grad)
        return [leaf.grad for leaf in leaves]

    return call


def _signature(shape: tuple[int, int, int], sizes: Sizes) -> Case:
    def ours(*arrays: np.ndarray, out: Any) -> Iterator[Run]:
        import tensorkit as tk

        yield Run(_there_and_back(partial(tk.signature, degree=_DEGREE), *arrays))

    def in_pysiglib(*arrays: np.ndarray, out: Any) -> Iterator[Run]:
        from pysiglib.torch_api import sig

        for jobs in (1, -1):
            function = partial(sig, degree=_DEGREE, n_jobs=jobs)
            yield Run(_there_and_back(function, *arrays), f"n_jobs={jobs}")

    case = backprop_case(shape, _DEGREE, sizes)
    return replace(
        case,
        group=GROUP,
        work="signature",
        reference=lambda *arrays: [case.reference(*arrays)],
        entries={OURS: ours, "pySigLib": in_pysiglib},
        # The forward pass adds half to those of the gradient.
        flops=case.flops * 3 // 2,
        target=None,
    )


def _expression(nominal: int, sizes: Sizes) -> Case:
    formula, count = Formula(FORMULAS[_EXPRESSION]), sizes.count(GROUP, nominal)

    def reference(x: np.ndarray, y: np.ndarray, grad: np.ndarray) -> np.ndarray:
        """By a complex step, which has no difference to round."""
        function, step = formula.function(np), 1j * _COMPLEX_STEP
        return np.imag([function(x + step, y), function(x, y + step)]) / _COMPLEX_STEP * grad

    def entry(contestant: str, *arrays: np.ndarray, out: Any) -> Iterator[Run]:
        import torch

        function = formula.function(torch)
        if contestant == OURS:
            import tensorkit as tk

            function = tk.compile(formula.function(tk.Ops, "sum_reduce"))
        elif contestant == "torch.compile":
            torch.compiler.reset()
            function = torch.compile(function, dynamic=False, fullgraph=True)
        yield Run(_there_and_back(function, *arrays))

    return Case(
        group=GROUP,
        work=_EXPRESSION,
        detail=f"{size_label(nominal, count)} float32",
        inputs=uniform("float32", *[(count,)] * 3, span=(-1.5, 1.5)),
        reference=reference,
        entries={name: partial(entry, name) for name in (OURS, "PyTorch", "torch.compile")},
        # The forward pass reads two arrays and writes one. The backward reads three and writes two.
        bytes_moved=4 * count * 8,
    )


def cases(sizes: Sizes) -> Iterator[Case]:
    for shape in _SHAPES:
        yield _signature(shape, sizes)
    for nominal in (10**3, 10**6):
        yield _expression(nominal, sizes)
