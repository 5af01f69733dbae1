"""Dense networks trained by Adam, on either device, and their predictions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Run, Sizes, uniform
from benchmarks.models import library
from benchmarks.models.network import Model, Network

__all__ = [
    "GROUP",
    "MEDIUM",
    "SMALL",
    "TINY",
    "TOLERANCE",
    "Recipe",
    "cases",
    "drawn",
    "gpu_cases",
    "new_fit_case",
    "training_case",
]

GROUP = "model"
_CHECKED_EPOCHS = 2
# A ReLU that rounding switches on or off moves the loss by some thousandths. This allows 1.6%.
TOLERANCE = 1 << 16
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


TINY = Recipe(Network((16, 32, 32, 4)), batch=32, steps=100, epochs=4)
_TINY_MSE = replace(TINY, network=replace(TINY.network, loss="mse"))
SMALL = Recipe(Network((64, 128, 128, 10)), batch=64, steps=100, epochs=2)
MEDIUM = Recipe(Network((784, 256, 128, 10)), batch=128, steps=50, epochs=2)
_LARGE = Recipe(Network((28, 1024, 1024, 1), "binary_cross_entropy"), 1024, steps=4, epochs=1)


def drawn(network: Network, sizes: Sizes) -> Network:
    return replace(network, widths=sizes.shape(GROUP, *network.widths))


def _training(work: str, recipe: Recipe, sizes: Sizes, device: str = "cpu", **fields: Any) -> Case:
    recipe = replace(recipe, network=drawn(recipe.network, sizes))
    fields |= {"group": GROUP, "tolerance": TOLERANCE}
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


@dataclass(frozen=True)
class _Trained:
    """As an array it is a learner's loss, which is thus found only when it is compared."""

    network: Model
    learner: Any
    data: Sequence[np.ndarray]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.network.loss_at(self.learner.weights(), *self.data), np.float32)


def new_fit_case(network: Model, batch: int, steps: int) -> Case:
    """Each call makes a model and trains it for one unshuffled epoch. It is for other groups."""

    def fit(contestant: str, data: Sequence[np.ndarray]) -> _Trained:
        learner = library(contestant).Learner(network, list(data), batch, "cpu", "")
        learner.fit(1, shuffle=False)
        return _Trained(network, learner, data)

    def entry(contestant: str, *data: np.ndarray, out: Any) -> Iterator[Run]:
        # Importing is no part of the call.
        library(contestant)
        yield Run(partial(fit, contestant, data))

    return Case(
        group=GROUP,
        work="fit",
        detail=f"{network}, {steps} batches of {batch}",
        inputs=partial(network.data, batch * steps),
        reference=lambda *data: network.loss_at(network.trained(data, batch, 1), *data),
        entries={name: partial(entry, name) for name in (OURS, "JAX")},
        bytes_moved=0,
        flops=network.flops(batch * steps, trains=True),
        tolerance=TOLERANCE,
    )


def _prediction(network: Network, rows: int, **fields: Any) -> Case:
    def entry(contestant: str, x: np.ndarray, *, out: Any) -> Iterator[Run]:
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
    yield _training("step", TINY, sizes, target=5)
    for recipe, target in ((_TINY_MSE, 3), (TINY, 3), (SMALL, 2), (MEDIUM, 1.5), (_LARGE, 1.1)):
        yield _training("fit", recipe, sizes, target=target, is_quick=recipe is TINY)
    tiny, small = drawn(TINY.network, sizes), drawn(SMALL.network, sizes)
    yield _prediction(tiny, 1, target=2)
    yield _prediction(small, 1, target=2, is_quick=True)
    yield _prediction(small, sizes.count("predict", 10_000))


def gpu_cases(sizes: Sizes) -> Iterator[Case]:
    """A `fit` ends with its losses on the host, so these are timed as on the CPU."""
    for recipe in (TINY, SMALL, MEDIUM):
        case = _training("fit", recipe, sizes, "cuda", target=2, is_quick=recipe is TINY)
        # They are so far from the GPU's arithmetic limit that their rate would print as zero.
        yield replace(case, flops=0)
    yield _training("fit", replace(_LARGE, steps=10, epochs=4), sizes, "cuda")
