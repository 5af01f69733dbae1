"""Random numbers that are a hash of their place, so that they need no state, on any device."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkit.core.spec import TensorSpec
from tensorkit.functional.expression import Expr, convert
from tensorkit.functional.formula import Formula
from tensorkit.graph import primitives
from tensorkit.graph.node import Map
from tensorkit.graph.operator import Operator
from tensorkit.graph.trace import Value
from tensorkit.kernels.kernel import kernel
from tensorkit.kernels.language import Builder, Tensor

__all__ = ["shuffled", "uniform"]

# Shifts and factors: those of SplitMix64, and of MurmurHash3's finalizer.
_WIDE = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
_NARROW = (16, 0x85EBCA6B), (13, 0xC2B2AE35)


def _scrambled(x: Expr) -> Expr:
    bits, rounds = (64, _WIDE) if x.dtype == "int64" else (32, _NARROW)
    for shift, factor in rounds:
        signed = factor - 2**bits * (factor >= 2 ** (bits - 1))
        x = (x ^ ((x >> shift) & (2 ** (bits - shift) - 1))) * signed
    return x


def _key(seed: Expr, time: Expr, draw: Expr) -> Expr:
    return _scrambled(_scrambled(_scrambled(seed) + time) + draw)


def _uniform(position: Expr, key: Expr) -> Expr:
    x = _scrambled(convert(position, "int32") + convert(key, "int32"))
    x = _scrambled(x ^ convert(key >> 32, "int32"))
    return convert((x >> 8) & (2**24 - 1), "float32") * 2.0**-24


_KEY, _UNIFORM = Formula("key", _key, promotion="common"), Formula("uniform", _uniform)


def uniform(shape: Sequence[int], dtype: str, seed: Value, step: Value, draw: int) -> Value:
    """Numbers in [0, 1). Draws count from 1."""
    key = primitives.apply(_KEY, seed, step, step.require_trace("uniform").lift(draw, "uniform"))
    # With the steps of series outermost, their padding does not move an element.
    axes = [1, 0, *range(2, len(shape))] if len(shape) > 2 else range(len(shape))
    positions = primitives.positions(shape, axes).node
    return Value(Map((positions, key.node), positions.shape, dtype, _UNIFORM))


def _like_values(values: TensorSpec, seed: TensorSpec, epoch: TensorSpec) -> TensorSpec:
    return values


@kernel
def _shuffle(k: Builder, values: Tensor, seed: Tensor, epoch: Tensor, out: Tensor) -> None:
    """Fisher and Yates's method, inside out."""
    for _ in k.tasks(1):
        key = _key(seed[()], epoch[()], convert(0, "int64"))
        for i in k.range(values.shape[0]):
            share = convert((_scrambled(key + i) >> 12) & (2**52 - 1), "float64") * 2.0**-52
            j = convert(share * (i + 1), "int64")
            out[i] = out[j]
            out[j] = values[i]


# `shuffled(values, seed, epoch)` is a vector in a random order.
shuffled = Operator("shuffled", shape=_like_values, kernel=_shuffle)
