"""One sample through the C that `export_c` writes. There are no such cases without gcc.

A C program pays for no call from Python, so one call takes many samples and its time is divided.
The peers are called from Python, with one sample.
"""

from __future__ import annotations

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Run, Sizes, uniform
from benchmarks.measure import Effort, measure
from benchmarks.models import library
from benchmarks.models.network import Network
from benchmarks.models.series import Series
from benchmarks.tensor_algebra import Algebra

__all__ = ["GROUP", "cases"]

GROUP = "export_c"
_COMPILE = "gcc", "-O2", "-march=native", "-shared", "-fPIC"
_SAMPLES = 256
_IN_PYTHON = "model.predict"


@dataclass(frozen=True)
class _Work:
    """With a `degree`, the network is given the signature of a sample."""

    detail: str
    network: Network | Series
    sample: tuple[int, ...]
    degree: int | None = None

    def reference(self, x: np.ndarray) -> np.ndarray:
        if self.degree:
            x = Algebra(self.sample[-1], self.degree).features(x)
        return self.network.outputs(self.network.initial_weights(), x)

    def built(self, x: np.ndarray) -> Any:
        from tensorkit import nn

        front = [nn.Signature(self.degree)] if self.degree else []
        return library(OURS).built(self.network, x, *front)


def _compiled(model: Any) -> Callable[..., int]:
    import tensorkit as tk

    with tempfile.TemporaryDirectory(prefix="tensorkit-benchmark-") as folder:
        source, binary = Path(folder, "model.c"), Path(folder, "model.so")
        tk.export_c(model, source)
        subprocess.run([*_COMPILE, source, "-o", binary, "-lm"], check=True)
        return ctypes.CDLL(str(binary)).model_predict


def _entry(work: _Work, contestant: str, x: np.ndarray, *, out: np.ndarray) -> Iterator[Run]:
    if contestant == OURS:
        inputs, outputs = (ctypes.c_void_p(each.ctypes.data) for each in (x, out))
        predict = _compiled(work.built(x))
        yield Run(partial(predict, inputs, ctypes.c_size_t(len(x)), outputs), result=out)
    elif contestant == _IN_PYTHON:
        model = work.built(x)
        yield Run(lambda: model.predict(x))
    else:
        yield from library(contestant).predictors(work.network, x, contestant)


def _case(work: _Work, *peers: str) -> Case:
    def inputs(count: int) -> Callable[..., list[np.ndarray]]:
        return uniform("float32", (count, *work.sample), span=(-1, 1))

    def times(contestant: str, effort: Effort) -> dict[str, list[float]]:
        count = _SAMPLES if contestant == OURS else 1
        return measure(replace(case, inputs=inputs(count), steps=count), contestant, effort)

    case = Case(
        group=GROUP,
        work="one sample",
        detail=work.detail,
        inputs=inputs(1),
        reference=work.reference,
        entries={name: partial(_entry, work, name) for name in (OURS, _IN_PYTHON, *peers)},
        bytes_moved=0,
    )
    return replace(case, measure=times)


def cases(sizes: Sizes) -> Iterator[Case]:
    if not shutil.which(_COMPILE[0]):
        return
    dense = Network(sizes.shape(GROUP, 16, 32, 32, 4))
    yield _case(_Work(str(dense), dense, (dense.widths[0],)), "ONNX Runtime")

    steps, channels, hidden, units, classes = sizes.shape(GROUP, 29, 12, 64, 32, 9)
    head = Network((Algebra(channels, 2).words, hidden, classes))
    detail = f"signature of {steps}x{channels}, degree 2, then {head}"
    yield _case(_Work(detail, head, (steps, channels), degree=2))

    recurrent = Series("LSTM", units, steps, channels=channels, classes=classes)
    yield _case(_Work(str(recurrent), recurrent, (steps, channels)))
