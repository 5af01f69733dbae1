"""The same networks in each library, for the rows that train or run one.

A library's module imports that library, so only its own process may load it. Each has `Learner`,
which is made from a `Model`, its data, a batch size, a device and a variant. It starts from the
model's initial weights, trains by Adam with `fit(epochs, shuffle)`, and gives its `weights()`.
`fit` and the call that `stepper()` returns both end with the loss on the host.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from benchmarks.case import OURS

__all__ = ["library"]

_MODULES = {
    OURS: "in_tensorkit",
    "model.predict": "in_tensorkit",
    "PyTorch": "in_torch",
    "torch.compile": "in_torch",
    "JAX": "in_jax",
    "SciPy": "in_scipy",
    "ONNX Runtime": "in_onnx",
}


def library(contestant: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_MODULES[contestant]}")
