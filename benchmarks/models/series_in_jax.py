"""The networks for series in JAX."""

from __future__ import annotations

from typing import Any

import jax
from jax import numpy as jnp
from jax.nn import relu, sigmoid

from benchmarks.models.layers import NORM_EPSILON
from benchmarks.models.series import Series

__all__ = ["forward"]


def _affine(x: Any, matrix: Any, bias: Any) -> Any:
    """As one matrix product, whose gradient XLA does faster than that of a batch of rows."""
    return (x.reshape(-1, x.shape[-1]) @ matrix + bias).reshape(*x.shape[:-1], -1)


def _recurrent(network: Series, weights: list[Any], x: Any, lengths: Any) -> Any:
    """The inputs of all the steps are projected before the scan."""
    matrix, recurrent, bias, *recurrent_bias = weights

    def lstm(state: Any, new: Any) -> tuple[Any, Any]:
        admit, keep, candidate, show = jnp.split(new + state[0] @ recurrent, 4, 1)
        memory = sigmoid(keep) * state[1] + sigmoid(admit) * jnp.tanh(candidate)
        hidden = sigmoid(show) * jnp.tanh(memory)
        return (hidden, memory), hidden

    def gru(state: Any, new: Any) -> tuple[Any, Any]:
        new, old = (jnp.split(x, 3, 1) for x in (new, _affine(*state, recurrent, *recurrent_bias)))
        reset, keep = (sigmoid(new[gate] + old[gate]) for gate in (0, 1))
        candidate = jnp.tanh(new[2] + reset * old[2])
        hidden = candidate + keep * (state[0] - candidate)
        return (hidden,), hidden

    zeros = jnp.zeros((len(x), network.units), x.dtype)
    cell, state = (lstm, (zeros, zeros)) if network.kind == "LSTM" else (gru, (zeros,))
    state, outputs = jax.lax.scan(cell, state, _affine(x.swapaxes(0, 1), matrix, bias))
    return state[0] if lengths is None else outputs[lengths - 1, jnp.arange(len(x))]


def _convolution(variant: str, x: Any, filters: Any, bias: Any) -> Any:
    """By `lax`, or as a product with the "patches" side by side."""
    if "patches" not in variant:
        layouts = "NWC", "WIO", "NWC"
        return jax.lax.conv_general_dilated(x, filters, (1,), "VALID", None, None, layouts) + bias
    count = x.shape[1] - len(filters) + 1
    patches = jnp.concatenate([x[:, tap : tap + count] for tap in range(len(filters))], 2)
    return _affine(patches, filters.reshape(-1, len(bias)), bias)


def _norm(x: Any, scale: Any, shift: Any) -> Any:
    return jax.nn.standardize(x, epsilon=NORM_EPSILON) * scale + shift


def _transformer(network: Series, weights: list[Any], x: Any) -> Any:
    embed, project, merge, first, widen, narrow, second = zip(
        weights[::2], weights[1::2], strict=True
    )
    x = _affine(x, *embed)
    parts = _affine(x, *project).reshape(*x.shape[:2], 3, network.heads, -1)
    queries, keys, values = parts.transpose(2, 0, 3, 1, 4)
    scores = queries * keys.shape[-1] ** -0.5 @ keys.swapaxes(2, 3)
    if network.is_causal:
        scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf)
    mixed = (jax.nn.softmax(scores) @ values).swapaxes(1, 2)
    x = _norm(x + _affine(mixed.reshape(x.shape), *merge), *first)
    return _norm(x + _affine(relu(_affine(x, *widen)), *narrow), *second).mean(1)


def forward(network: Series, variant: str, weights: list[Any], x: Any, lengths: Any = None) -> Any:
    if network.kind == "Conv1d":
        for index in (0, 2):
            x = relu(_convolution(variant, x, *weights[index : index + 2]))
        x = x.mean(1)
    elif network.kind == "attention":
        x = _transformer(network, weights[:-2], x)
    else:
        x = _recurrent(network, weights[:-2], x, lengths)
    return _affine(x, *weights[-2:])
