"""Dense networks trained by Adam, on either device, and their predictions."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Run, Sizes, uniform
from benchmarks.models import library
from benchmarks.models.network import Model, Network

__all__ = ["GROUP", "Recipe", "cases", "gpu_cases", "training_case"]

GROUP = "model"
_CHECKED_EPOCHS = 2
# A ReLU that rounding switches on or off moves the loss by some thousandths. This allows 1.6%.
_TOLERANCE = 1 << 16
_SCANS = ("scan", "scan, shuffled by NumPy")
# On the CPU, compiling only the model is slower than not compiling at all.
_VARIANTS = {
    ("step", "cpu"): {"PyTorch": [""], "torch.compile": ["step"], "JAX": [""]},
    ("fit", "cpu"): {"PyTorch": [""], "torch.compile": ["step"], "JAX": ["", *_SCANS]},
    ("fit", "cuda"): {"PyTorch": ["graph"], "torch.compile": ["model in a graph"], "JAX": ["scan"]},
}


@dataclass(frozen=True)
class Recipe:
    """A timed `fit` is `epochs` epochs of `steps` steps."""

    network: Model
    batch: int
    steps: int
    epochs: int


_TINY = Recipe(Network((16, 32, 32, 4)), batch=32, steps=100, epochs=4)
_TINY_MSE = replace(_TINY, network=replace(_TINY.network, loss="mse"))
_SMALL = Recipe(Network((64, 128, 128, 10)), batch=64, steps=100, epochs=2)
_MEDIUM = Recipe(Network((784, 256, 128, 10)), batch=128, steps=50, epochs=2)
_LARGE = Recipe(Network((28, 1024, 1024, 1), "binary_cross_entropy"), 1024, steps=4, epochs=1)


def _let_blas_rest() -> None:
    """Its threads spin for a while after a product, and would slow the contestant."""
    time.sleep(0.15)


def _drawn(network: Network, sizes: Sizes) -> Network:
    return replace(network, widths=sizes.shape(GROUP, *network.widths))


def _training(work: str, recipe: Recipe, sizes: Sizes, device: str = "cpu", **fields: Any) -> Case:
    recipe = replace(recipe, network=_drawn(recipe.network, sizes))
    fields |= {"group": GROUP, "tolerance": _TOLERANCE}
    return training_case(work, recipe, sizes, _VARIANTS[work, device], device, **fields)


def training_case(
    work: str,
    recipe: Recipe,
    sizes: Sizes,
    variants: Mapping[str, Sequence[str]],
    device: str = "cpu",
    **fields: Any,
) -> Case:
    """The result that is compared is the loss on all the data after unshuffled epochs.

    `variants` has those of each peer's `Learner`. Of the recipe, only the batch is drawn here.
    """
    network, batch = recipe.network, sizes.count("batch", recipe.batch)
    is_ragged = sizes.seed is not None and work == "fit"
    rows = batch * recipe.steps - is_ragged * (batch // 3)

    def entry(contestant: str, *data: np.ndarray, out: Any) -> Iterator[Run]:
        for variant in variants.get(contestant, [""]):
            learner = library(contestant).Learner(network, list(data), batch, device, variant)
            if work == "fit":
                call = partial(learner.fit, recipe.epochs, shuffle=True)
                learner.fit(_CHECKED_EPOCHS, shuffle=False)
            else:
                call = learner.stepper()
                for _ in range(_CHECKED_EPOCHS):
                    call()
            loss = network.loss_at(learner.weights(), *data)
            _let_blas_rest()
            yield Run(call, variant, np.float32(loss))

    return Case(
        work=work,
        detail=f"{network}, batch {batch}, {network.loss}, a step",
        inputs=partial(network.data, rows),
        reference=lambda *data: network.loss_at(
            network.trained(data, batch, _CHECKED_EPOCHS), *data
        ),
        entries={name: partial(entry, name) for name in (OURS, *variants)},
        bytes_moved=0,
        flops=network.flops(rows, trains=True) // recipe.steps,
        steps=recipe.steps * (recipe.epochs if work == "fit" else 1),
        **fields,
    )


def _prediction(network: Network, rows: int, **fields: Any) -> Case:
    def entry(contestant: str, x: np.ndarray, *, out: Any) -> Iterator[Run]:
        _let_blas_rest()
        yield from library(contestant).predictors(network, x, contestant)

    contestants = OURS, "PyTorch", "torch.compile", "JAX", "ONNX Runtime"
    return Case(
        group=GROUP,
        work="predict",
        detail=f"{network}, {'one row' if rows == 1 else f'{rows:,} rows'}",
        inputs=uniform("float32", (rows, network.widths[0])),
        reference=lambda x: network.outputs(network.initial_weights(), x),
        entries={name: partial(entry, name) for name in contestants},
        bytes_moved=0,
        flops=network.flops(rows, trains=False),
        **fields,
    )


def cases(sizes: Sizes) -> Iterator[Case]:
    yield _training("step", _TINY, sizes, target=5)
    for recipe, target in ((_TINY_MSE, 3), (_TINY, 3), (_SMALL, 2), (_MEDIUM, 1.5), (_LARGE, 1.1)):
        yield _training("fit", recipe, sizes, target=target, is_quick=recipe is _TINY)
    tiny, small = _drawn(_TINY.network, sizes), _drawn(_SMALL.network, sizes)
    yield _prediction(tiny, 1, target=2)
    yield _prediction(small, 1, target=2, is_quick=True)
    yield _prediction(small, sizes.count("predict", 10_000))


def gpu_cases(sizes: Sizes) -> Iterator[Case]:
    """A `fit` ends with its losses on the host, so these are timed as on the CPU."""
    for recipe in (_TINY, _SMALL, _MEDIUM):
        case = _training("fit", recipe, sizes, "cuda", target=2, is_quick=recipe is _TINY)
        # They are so far from the GPU's arithmetic limit that their rate would print as zero.
        yield replace(case, flops=0)
    yield _training("fit", replace(_LARGE, steps=10, epochs=4), sizes, "cuda")
