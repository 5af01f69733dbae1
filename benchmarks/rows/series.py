"""Recurrent, convolutional and attention networks that Adam trains to classify series."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.case import Case, Sizes
from benchmarks.models.series import Series
from benchmarks.rows.training import Recipe, training_case

__all__ = ["GROUP", "MIDDLE_LSTM", "cases", "drawn", "gpu_cases"]

GROUP = "series"
# The checked epochs are short and may lower the loss by only a few hundredths. This allows 0.1%.
_TOLERANCE = 1 << 12
_RECURRENT = "LSTM", "GRU"


def _recipe(network: Series, steps: int) -> Recipe:
    return Recipe(network, batch=32, steps=steps, epochs=1)


_QUICK = _recipe(Series("LSTM", 32, 20), 40)
MIDDLE_LSTM = _recipe(Series("LSTM", 64, 60), 12)
_RECIPES = (
    _QUICK,
    MIDDLE_LSTM,
    _recipe(Series("LSTM", 128, 200), 3),
    _recipe(Series("LSTM", 64, 60, is_ragged=True), 12),
    _recipe(Series("GRU", 32, 20), 40),
    _recipe(Series("GRU", 64, 60), 12),
    _recipe(Series("GRU", 128, 200), 3),
    _recipe(Series("Conv1d", 16, 30, size=3), 80),
    _recipe(Series("Conv1d", 32, 100, size=5), 20),
    _recipe(Series("attention", 32, 50), 12),
    _recipe(Series("attention", 32, 128, is_causal=True), 4),
)


def _variants(network: Series) -> dict[str, list[str]]:
    variants = {"PyTorch": [""], "JAX": ["", "scan"]}
    if network.kind == "Conv1d":
        # Inside a scan, the convolution of `lax` is many times slower.
        variants["JAX"] = ["", "patches", "scan, patches"]
    # The compiler does not trace the fused recurrent layers.
    return variants if network.kind in _RECURRENT else variants | {"torch.compile": ["step"]}


def drawn(network: Series, sizes: Sizes) -> Series:
    """Of attention it draws the width of a head."""
    share = network.heads if network.kind == "attention" else 1
    nominal = network.steps, network.units // share, network.channels, network.classes
    steps, units, channels, classes = sizes.shape(GROUP, *nominal)
    return replace(network, steps=steps, units=units * share, channels=channels, classes=classes)


def cases(sizes: Sizes) -> Iterator[Case]:
    for recipe in _RECIPES:
        network = drawn(recipe.network, sizes)
        yield training_case(
            "fit",
            replace(recipe, network=network),
            sizes,
            _variants(network),
            group=GROUP,
            target=3 if network.kind in _RECURRENT else 2,
            tolerance=_TOLERANCE,
            is_quick=recipe is _QUICK,
        )


def gpu_cases(sizes: Sizes) -> Iterator[Case]:
    """The smallest and the largest LSTM, and the first network of each other kind."""
    for recipe in (_RECIPES[each] for each in (0, 2, 4, 7, 9)):
        recipe = replace(recipe, network=drawn(recipe.network, sizes), steps=20, epochs=2)
        variants = {"PyTorch": ["graph"], "JAX": ["scan"]}
        fields = {"group": GROUP, "target": 2, "tolerance": _TOLERANCE}
        yield replace(training_case("fit", recipe, sizes, variants, "cuda", **fields), flops=0)
