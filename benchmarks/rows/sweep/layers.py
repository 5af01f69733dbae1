"""The sweep's layers: `predict` of each kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Run, Sizes, uniform
from benchmarks.entries import jax_entry, torch_tensors
from benchmarks.models import library
from benchmarks.models.series import Series
from benchmarks.rows.paths import path_case
from benchmarks.rows.signatures import signature_case
from benchmarks.rows.sweep.helpers import predictor
from benchmarks.rows.sweep.work import GROUP, Work

__all__ = ["cases"]


def _layer(layer: str, reference: str, torch: str, jax: str = "", **fields: Any) -> Work:
    """The operands after `x` are the layer's tensors. JAX's line is NumPy's unless it is given."""
    name, tensors = layer.partition("(")[0], fields.pop("tensors", "")
    prepare = f"predictor(tk.nn.{layer}, x, {tensors})"
    jax = jax or reference.replace("np.", "jnp.")
    return Work(f"predict {name}", "f(x)", "", torch, jax, reference, prepare, **fields)


_ROWS, _SERIES = ["1x40", "3000x40"], ["200x60x12"]
_TWO, _SCALES = {"tensors": "y, z"}, {"tensors": "y, z", "span": (0.5, 2)}
_LAYER_NORM = "(x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * y + z"
_TABLE = (
    (
        _layer(
            "Dense(len(z), 'relu')",
            "np.maximum(x @ y + z, 0)",
            "torch.addmm(z, x, y).relu_()",
            **_TWO,
        ),
        ["1x40 40x30 30", "3000x40 40x30 30", "200x500 500x300 300"],
    ),
    (
        _layer(
            "Residual(tk.nn.Dense(len(z), 'tanh'))",
            "x + np.tanh(x @ y + z)",
            "torch.addmm(z, x, y).tanh_().add_(x)",
            span=(-1, 1),
            **_TWO,
        ),
        ["3000x40 40x40 40"],
    ),
    (_layer("Activation('tanh')", "np.tanh(x)", "x.tanh()"), _ROWS),
    (_layer("PReLU()", "np.where(x > 0, x, x * y)", "F.prelu(x, y)", tensors="y"), ["3000x40 40"]),
    # Each gives a new array, as `predict` does.
    (_layer("Dropout()", "x", "x.clone()"), _ROWS[1:]),
    (_layer("Flatten()", "x.reshape(len(x), -1)", "x.flatten(1).clone()"), _SERIES),
    (_layer("LastStep()", "x[:, -1]", "x[:, -1].clone()", passes=1), _SERIES),
    (
        _layer("LayerNorm()", _LAYER_NORM, "F.layer_norm(x, y.shape, y, z)", **_TWO),
        ["3000x40 40 40", "300x700 700 700"],
    ),
    (
        _layer(
            "BatchNorm()",
            "(x - u) / np.sqrt(v + 1e-5) * y + z",
            "F.batch_norm(x, u, v, y, z)",
            tensors="y, z, u, v",
            span=(0.5, 2),
        ),
        ["3000x40 40 40 40 40"],
    ),
    (_layer("Standardize()", "(x - y) * z", "(x - y).mul_(z)", **_SCALES), ["3000x40 40 40"]),
    (
        _layer(
            "Rescale()",
            "x * y.astype(float) + z",
            "torch.addcmul(z.double(), x, y.double())",
            result="float64",
            **_SCALES,
        ),
        ["3000x40 40 40"],
    ),
    (
        _layer("Embedding(*y.shape)", "y[x]", "F.embedding(x, y)", tensors="y"),
        ["200x30<1000 1000x32"],
    ),
    (_layer("MeanPool()", "x.mean(1)", "x.mean(1)", passes=1), _SERIES),
    (_layer("MaxPool()", "x.max(1)", "x.amax(1)", passes=1), _SERIES),
    (
        replace(
            _layer("MeanPool(3)", "windows(x, 3).mean(2)", "windows(x, 3).mean(2)"),
            name="predict MeanPool of 3",
        ),
        _SERIES,
    ),
    (
        replace(
            _layer("MaxPool(3)", "windows(x, 3).max(2)", "windows(x, 3).amax(2)"),
            name="predict MaxPool of 3",
        ),
        _SERIES,
    ),
)
_NETWORKS = {
    "LSTM": Series("LSTM", 48, 40),
    "GRU": Series("GRU", 48, 40),
    "Conv1d": Series("Conv1d", 24, 60),
    "MultiHeadAttention": Series("attention", 32, 50),
}


def _network(name: str, network: Series, rows: int) -> Case:
    def ours(x: np.ndarray, *, out: Any) -> Iterator[Run]:
        yield from library(OURS).predictors(network, x, OURS)

    def in_torch(x: np.ndarray, *, out: Any) -> Iterator[Run]:
        import torch

        from benchmarks.models.series_in_torch import forward

        weights = torch_tensors(*(each.T.copy() for each in network.initial_weights()))
        with torch.inference_mode():
            yield Run(partial(forward, network, weights, *torch_tensors(x)))

    def in_jax(x: np.ndarray, *, out: Any) -> Iterator[Run]:
        from benchmarks.models.series_in_jax import forward

        for variant in ("", "patches") if network.kind == "Conv1d" else ("",):
            function = partial(forward, network, variant, network.initial_weights())
            for run in jax_entry(lambda _, function=function: function)(x, out=out):
                yield replace(run, variant=f"{run.variant} {variant}".strip())

    return Case(
        group=GROUP,
        work=f"predict {name}",
        detail=f"{network}, {rows} series",
        inputs=uniform("float32", (rows, network.steps, network.channels)),
        reference=lambda x: network.outputs(network.initial_weights(), x),
        entries={OURS: ours, "PyTorch": in_torch, "JAX": in_jax},
        bytes_moved=0,
        flops=network.flops(rows, trains=False),
        tolerance=256,
    )


def _as_layer(case: Case, name: str, *arguments: Any, **options: Any) -> Case:
    """An operator's case, with the layer in the place of the operator."""

    def ours(x: np.ndarray, *, out: Any) -> Iterator[Run]:
        from tensorkit import nn

        yield Run(partial(predictor(getattr(nn, name)(*arguments, **options), x), x))

    entries: dict[str, Callable[..., Any] | None] = {**case.entries, OURS: ours}
    return replace(case, group=GROUP, work=f"predict {name}", entries=entries, target=None)


def cases(sizes: Sizes) -> Iterator[Case]:
    for work, operands in _TABLE:
        yield from (work.case(sizes, each, dtype="float32") for each in operands)
    for name, network in _NETWORKS.items():
        steps, units, rows = sizes.shape(name, network.steps, network.units // network.heads, 64)
        drawn = replace(network, steps=steps, units=units * network.heads)
        yield from (_network(name, drawn, count) for count in (1, rows))
    shape = sizes.shape("layers of paths", 64, 50, 4)
    transform = path_case("transform_path", shape, "float32")
    yield _as_layer(transform, "TransformPath", time_aug=True, lead_lag=True)
    yield _as_layer(signature_case(shape, 3), "Signature", 3)
    yield _as_layer(signature_case(shape, 3, basis="words"), "LogSignature", 3)
