"""The first call of some work, with an empty disk cache, beside the first under JAX's `jit`.

Each library has been imported and has made one other call, so the time is that of compiling.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Sizes
from benchmarks.entries import jax_entry
from benchmarks.fresh import in_new_process
from benchmarks.measure import Effort, watch_first_call
from benchmarks.models.network import Network
from benchmarks.models.series import Series
from benchmarks.rows import fused, series, training
from benchmarks.rows.signatures import backprop_case
from benchmarks.rows.startup import with_cache
from benchmarks.rows.sweep.operators import WORKS

__all__ = ["GROUP", "cases"]

GROUP = "first call"
_OPERATORS = (
    ("add", "300x400 400"),
    ("tanh", "100000"),
    ("sum_reduce", "300x400", 0),
    ("softmax", "300x400", 1),
    ("matmul", "200x300 300x250"),
    ("transpose 1,0", "300x400"),
    ("attention", "32x50x4x8 " * 3),
)
_PLAINLY = {"dtype": "float32", "interface": "NumPy arrays"}
_DEGREE, _BATCH, _STEPS = 4, 32, 10


def _signature_gradient(jax: Any) -> Callable[[Any, Any], Any]:
    def extended(levels: list[Any], step: Any) -> tuple[list[Any], None]:
        """By Horner's rule."""
        result = []
        for top in range(_DEGREE):
            term = step / (top + 1)
            for below in range(top):
                term = jax.numpy.outer(term + levels[below], step / (top - below)).ravel()
            result.append(term + levels[top])
        return result, None

    def signature(path: Any) -> Any:
        zeros = [jax.numpy.zeros(path.shape[1] ** (i + 1), path.dtype) for i in range(_DEGREE)]
        return jax.numpy.concatenate(jax.lax.scan(extended, zeros, path[1:] - path[:-1])[0])

    return lambda paths, derivs: jax.vjp(jax.vmap(signature), paths)[1](derivs)[0]


def _works(sizes: Sizes) -> list[Case]:
    works = [WORKS[name].case(sizes, *rest, **_PLAINLY) for name, *rest in _OPERATORS]
    works.append(fused.formula_case("tanh gate", 10**5, sizes))
    gradient = backprop_case((32, 100, 4), _DEGREE, sizes)
    in_jax = {"JAX": jax_entry(_signature_gradient)}
    works.append(replace(gradient, entries={**gradient.entries, **in_jax}))
    dense, recurrent = Network((64, 128, 128, 10)), Series("LSTM", 32, 20)
    networks = training.drawn(dense, sizes), series.drawn(recurrent, sizes)
    return works + [training.new_fit_case(each, _BATCH, _STEPS) for each in networks]


def _first_seconds(sizes: Sizes, index: int, contestant: str, effort: Effort) -> float:
    ones = np.ones(1, np.float32)
    if contestant == OURS:
        import tensorkit as tk

        tk.Ops.neg(ones)
    else:
        import jax

        jax.jit(jax.numpy.negative)(ones).block_until_ready()

    def timed(call: Callable[[], Any]) -> float:
        start = effort.clock()
        call()
        return effort.clock() - start

    return watch_first_call(_works(sizes)[index], contestant, timed)[0]


def _measure(sizes: Sizes, index: int, contestant: str, effort: Effort) -> dict[str, list[float]]:
    """One process a round."""
    with tempfile.TemporaryDirectory(prefix="tensorkit-benchmark-") as folder:
        call = partial(_first_seconds, sizes, index, contestant, effort)
        return {"": [in_new_process(call, with_cache(Path(folder)))]}


def cases(sizes: Sizes) -> Iterator[Case]:
    for index, work in enumerate(_works(sizes)):
        yield Case(
            group=GROUP,
            work=work.work,
            detail=work.detail,
            inputs=work.inputs,
            reference=work.reference,
            entries=dict.fromkeys((OURS, "JAX")),
            bytes_moved=0,
            measure=partial(_measure, sizes, index),
        )
