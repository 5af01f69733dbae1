"""Signatures, log-signatures and their gradients, against pySigLib."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Run, Sizes, aligned, uniform
from benchmarks.entries import pysiglib_entry, tensorkit_entry
from benchmarks.rows.paths import path_case
from benchmarks.tensor_algebra import Algebra

__all__ = ["GROUP", "backprop_case", "cases", "signature_case"]

GROUP = "signature"
# The gradient at a point is the small difference of those of two segments, in each of which
# rounding has built up along the path. So a long path is allowed more, in step with its points.
_TOLERANCE, _TOLERANCE_A_POINT = 1 << 13, 2
_METHODS = {"words": 1, "brackets": 2}


@dataclass(frozen=True)
class _Work:
    """With a `basis` it is the logarithm. Paths that are `transformed` get lead-lag and time."""

    paths: int
    points: int
    dimension: int
    degree: int
    dtype: str = "float32"
    basis: str | None = None
    transformed: bool = False

    def __str__(self) -> str:
        parts = [f"{'x'.join(map(str, self.shape))} {self.dtype}", f"degree {self.degree}"]
        parts += ["brackets"] * (self.basis == "brackets")
        return ", ".join(parts + ["lead-lag and time"] * self.transformed)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.paths, self.points, self.dimension

    @property
    def options(self) -> dict[str, bool]:
        return {"time_aug": True, "lead_lag": True} if self.transformed else {}

    def drawn(self, sizes: Sizes) -> _Work:
        paths, points, dimension = sizes.shape(GROUP, *self.shape)
        return replace(self, paths=paths, points=points, dimension=min(max(dimension, 2), 16))


_QUICK = _Work(32, 100, 8, 4)
_WITH_LOGARITHM = _Work(1, 100, 4, 4), _Work(32, 100, 2, 6), _QUICK, _Work(1000, 30, 13, 2)
_WORKS = (
    *_WITH_LOGARITHM,
    _Work(1, 100, 8, 5),
    _Work(1, 100_000, 3, 3),
    _Work(32, 30, 16, 4),
    _Work(1000, 100, 2, 2),
    _Work(1000, 50, 6, 4),
    _Work(1, 100, 4, 4, "float64"),
    replace(_QUICK, dtype="float64"),
    _Work(32, 100, 3, 3, transformed=True),
    *(replace(work, basis="words") for work in _WITH_LOGARITHM),
    _Work(1000, 50, 4, 3, "float64", "words"),
    _Work(32, 100, 4, 5, basis="brackets"),
)


def _walks(work: _Work, random: np.random.Generator) -> np.ndarray:
    """Brownian motion over a unit of time, so that no level of a signature is negligible."""
    paths = aligned(work.shape, work.dtype)
    paths[...] = random.normal(0, work.points**-0.5, work.shape).cumsum(1)
    return paths


def _in_pysiglib(
    work: _Work, pysiglib: Any, jobs: int, path: Any, *derivs: Any
) -> Callable[[], Any]:
    """A gradient needs the signature, which it is given for free."""
    degree, options = work.degree, work.options | {"n_jobs": jobs}
    logarithm = options | {"method": _METHODS.get(work.basis)}
    if work.basis:
        pysiglib.prepare_log_sig(work.dimension, degree, _METHODS[work.basis], **work.options)
    if not derivs:
        if work.basis:
            return partial(pysiglib.log_sig, path, degree, **logarithm)
        return partial(pysiglib.sig, path, degree, **options)
    signature = pysiglib.sig(path, degree, **options).copy()
    backprop = partial(pysiglib.sig_backprop, path, signature, degree=degree, **options)
    if not work.basis:
        return partial(backprop, *derivs)
    arguments = signature, *derivs, work.dimension, degree
    return lambda: backprop(pysiglib.sig_to_log_sig_backprop(*arguments, **logarithm))


def _case(work: _Work, is_gradient: bool, **fields: Any) -> Case:
    name = f"{'log_' * bool(work.basis)}signature{'_backprop' * is_gradient}"
    channels = 2 * work.dimension + 1 if work.transformed else work.dimension
    algebra = Algebra(channels, work.degree, work.basis)
    options = work.options | ({"basis": work.basis} if work.basis else {})

    def inputs(random: np.random.Generator) -> list[np.ndarray]:
        shapes = [(work.paths, algebra.length)] * is_gradient
        return [_walks(work, random), *uniform(work.dtype, *shapes)(random)]

    def transformed(step: str, x: np.ndarray) -> np.ndarray:
        return path_case(step, work.shape, work.dtype).reference(x) if work.transformed else x

    def reference(paths: np.ndarray, *derivs: np.ndarray) -> np.ndarray:
        paths = transformed("transform_path", paths)
        if not derivs:
            return algebra.features(paths)
        return transformed("transform_path_backprop", algebra.gradient(paths, *derivs))

    # A segment takes a multiply-add for each word, and two in a gradient. Lead-lag's segments are
    # half zeros and a logarithm needs only some words, so neither is held to this count.
    flops = (4 if is_gradient else 2) * work.paths * (work.points - 1) * algebra.words
    # About one word in `degree` is a Lyndon word, and counting them would slow every listing.
    features = algebra.words // work.degree if work.basis else algebra.words
    elements = (1 + is_gradient) * math.prod(work.shape) + work.paths * features
    return Case(
        group=GROUP,
        work=name,
        detail=str(work),
        inputs=inputs,
        reference=reference,
        entries={
            OURS: tensorkit_entry(
                lambda tk: partial(getattr(tk, name), degree=work.degree, **options)
            ),
            "pySigLib": pysiglib_entry(partial(_in_pysiglib, work)),
        },
        bytes_moved=elements * np.dtype(work.dtype).itemsize,
        flops=0 if work.basis or work.transformed else flops,
        dtype=work.dtype,
        target=4 if is_gradient else 2,
        tolerance=max(_TOLERANCE, is_gradient * _TOLERANCE_A_POINT * work.points),
        **fields,
    )


def backprop_case(shape: tuple[int, int, int], degree: int, sizes: Sizes) -> Case:
    """For a group that finds the same gradient in another way."""
    return _case(_Work(*shape, degree).drawn(sizes), is_gradient=True)


def signature_case(shape: tuple[int, ...], degree: int, basis: str | None = None) -> Case:
    """For a group that finds the same signatures in another way."""
    return _case(_Work(*shape, degree, basis=basis), is_gradient=False)


def _combination(work: _Work) -> Case:
    algebra, sizes = Algebra(work.dimension, work.degree), (work.dimension, work.degree)
    shape = work.paths, algebra.words

    def in_pysiglib(pysiglib: Any, jobs: int, a: Any, b: Any) -> Callable[[], Any]:
        return partial(pysiglib.sig_combine, a, b, *sizes, n_jobs=jobs)

    return Case(
        group=GROUP,
        work="signature_combine",
        detail=f"{work.paths} pairs {work.dtype}, dimension {sizes[0]}, degree {sizes[1]}",
        inputs=uniform(work.dtype, shape, shape),
        reference=algebra.combined,
        entries={
            OURS: tensorkit_entry(
                lambda tk: lambda a, b, out: tk.signature_combine(a, b, *sizes, out=out)
            ),
            "pySigLib": pysiglib_entry(in_pysiglib),
        },
        bytes_moved=3 * math.prod(shape) * np.dtype(work.dtype).itemsize,
        dtype=work.dtype,
    )


def _combination_backprop(work: _Work) -> Case:
    """Its result is both gradients, for which neither contestant has `out=`."""
    case, sizes = _combination(work), (work.dimension, work.degree)
    algebra = Algebra(*sizes)

    def ours(*arrays: np.ndarray, out: np.ndarray) -> Iterator[Run]:
        import tensorkit as tk

        yield Run(partial(tk.signature_combine_backprop, *arrays, *sizes))

    def in_pysiglib(pysiglib: Any, jobs: int, a: Any, b: Any, derivs: Any) -> Callable[[], Any]:
        return partial(pysiglib.sig_combine_backprop, derivs, a, b, *sizes, n_jobs=jobs)

    return replace(
        case,
        work="signature_combine_backprop",
        inputs=uniform(work.dtype, *[(work.paths, algebra.words)] * 3),
        reference=algebra.combined_gradients,
        entries={OURS: ours, "pySigLib": pysiglib_entry(in_pysiglib)},
        bytes_moved=case.bytes_moved * 5 // 3,
        # The first levels are long sums that cancel.
        tolerance=1024,
    )


def cases(sizes: Sizes) -> Iterator[Case]:
    for is_gradient in (False, True):
        for work in _WORKS:
            yield _case(work.drawn(sizes), is_gradient, is_quick=work is _QUICK)
    pairs = _Work(1000, 2, 6, 4).drawn(sizes)
    yield from (_combination(pairs), _combination_backprop(pairs))
