"""Lead-lag with time, and its backprop, on one short path."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Entry, Run, Sizes, uniform
from benchmarks.entries import jax_entry, pysiglib_entry, torch_tensors

__all__ = ["array_peers", "cases", "path_case", "path_shapes"]

_FORWARD, _BACKPROP = "transform_path", "transform_path_backprop"


def _transform(module: Any, path: Any, out: Any) -> Any:
    """By slices, for NumPy and PyTorch alike."""
    dimension = path.shape[-1]
    lag, lead = out[..., :dimension], out[..., dimension:-1]
    lag[..., ::2, :] = lead[..., ::2, :] = path
    lag[..., 1::2, :] = path[..., :-1, :]
    lead[..., 1::2, :] = path[..., 1:, :]
    out[..., -1] = module.linspace(0, 1, out.shape[-2], dtype=out.dtype, device=out.device)
    return out


def _backprop(module: Any, derivs: Any, out: Any) -> Any:
    dimension = out.shape[-1]
    lag, lead = derivs[..., :dimension], derivs[..., dimension:-1]
    module.add(lag[..., ::2, :], lead[..., ::2, :], out=out)
    earlier, later = out[..., :-1, :], out[..., 1:, :]
    earlier += lag[..., 1::2, :]
    later += lead[..., 1::2, :]
    return out


def _transform_in_jax(jax: Any) -> Callable[[Any], Any]:
    def transform(path: Any) -> Any:
        doubled = jax.numpy.repeat(path, 2, axis=-2)
        lag, lead = doubled[..., :-1, :], doubled[..., 1:, :]
        clock = jax.numpy.linspace(0, 1, lag.shape[-2], dtype=path.dtype)
        time = jax.numpy.broadcast_to(clock[:, None], (*lag.shape[:-1], 1))
        return jax.numpy.concatenate([lag, lead, time], axis=-1)

    return transform


def _backprop_in_jax(jax: Any) -> Callable[[Any], Any]:
    def backprop(derivs: Any) -> Any:
        dimension = derivs.shape[-1] // 2
        padded = jax.numpy.pad(derivs, [(0, 0)] * (derivs.ndim - 2) + [(1, 1), (0, 0)])
        lag, lead = padded[..., :dimension], padded[..., dimension:-1]
        return lag[..., 1::2, :] + lag[..., 2::2, :] + lead[..., 1::2, :] + lead[..., :-1:2, :]

    return backprop


_BY_SLICES = {_FORWARD: _transform, _BACKPROP: _backprop}


def array_peers(work: str) -> dict[str, Entry]:
    """The same work in the general array libraries, which can compete on a large batch."""
    by_slices = _BY_SLICES[work]

    def in_numpy(x: np.ndarray, *, out: np.ndarray) -> Iterator[Run]:
        yield Run(lambda: by_slices(np, x, out))

    def in_torch(x: np.ndarray, *, out: np.ndarray) -> Iterator[Run]:
        import torch

        source, target = torch_tensors(x, out)
        yield Run(lambda: by_slices(torch, source, target))

    in_jax = jax_entry(_transform_in_jax if work == _FORWARD else _backprop_in_jax)
    return {"NumPy": in_numpy, "PyTorch": in_torch, "JAX": in_jax}


def _pysiglib(work: str) -> Entry:
    def prepare(pysiglib: Any, jobs: int, x: np.ndarray) -> Callable[[], Any]:
        function = getattr(pysiglib, work)
        return lambda: function(x, time_aug=True, lead_lag=True, n_jobs=jobs)

    return pysiglib_entry(prepare)


def _ours(work: str) -> Entry:
    def entry(x: np.ndarray, *, out: np.ndarray) -> Iterator[Run]:
        import tensorkit as tk

        function, source, target = getattr(tk, work), tk.view(x), tk.view(out)
        yield Run(lambda: function(source, time_aug=True, lead_lag=True, out=target), result=out)

    return entry


def path_shapes(work: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the input and of the result, for paths of this shape."""
    transformed = (*shape[:-2], 2 * shape[-2] - 1, 2 * shape[-1] + 1)
    return (shape, transformed) if work == _FORWARD else (transformed, shape)


def path_case(work: str, shape: tuple[int, ...], dtype: str) -> Case:
    """The transform of paths of this shape, or its backprop, against pySigLib."""
    given, result = path_shapes(work, shape)
    return Case(
        group="path",
        work=work,
        detail=f"{'x'.join(map(str, shape))} {dtype}",
        inputs=uniform(dtype, given),
        reference=lambda x: _BY_SLICES[work](np, x, np.empty((*x.shape[:-2], *result[-2:]))),
        entries={OURS: _ours(work), "pySigLib": _pysiglib(work)},
        bytes_moved=np.dtype(dtype).itemsize * (math.prod(given) + math.prod(result)),
        dtype=dtype,
        target=2,
    )


def cases(sizes: Sizes) -> Iterator[Case]:
    shape = sizes.shape("path", 50, 4)
    for work in _BY_SLICES:
        for dtype in ("float32", "float64"):
            yield replace(path_case(work, shape, dtype), is_quick=dtype == "float64")
