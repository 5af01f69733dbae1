"""The networks for series in PyTorch, through the fused functions that its modules call."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from benchmarks.models.layers import NORM_EPSILON
from benchmarks.models.series import Series

__all__ = ["forward"]


def _recurrent(network: Series, weights: list[Any], x: Any, lengths: Any) -> Any:
    """Unequal series run to the end of their padding, since packing them is three times slower."""
    run, state = torch.gru, x.new_zeros(1, len(x), network.units)
    if network.kind == "LSTM":
        # A constant stands for the second bias, which the other contestants do not have.
        run, state, weights = torch.lstm, (state, state), [*weights, torch.zeros_like(weights[2])]
    # With biases, one layer and no dropout; for training, in one direction and batch first.
    outputs, last, *_ = run(x, state, weights, True, 1, 0.0, True, False, True)
    return last[0] if lengths is None else outputs[torch.arange(len(x)), lengths - 1]


def _convolutions(weights: list[Any], x: Any) -> Any:
    x = x.transpose(1, 2)
    for index in (0, 2):
        x = functional.conv1d(x, *weights[index : index + 2]).relu_()
    return x.mean(2)


def _transformer(network: Series, weights: list[Any], x: Any) -> Any:
    embed, project, merge, first, widen, narrow, second = zip(
        weights[::2], weights[1::2], strict=True
    )
    x, shape = functional.linear(x, *embed), (network.units,)
    parts = functional.linear(x, *project).unflatten(2, (3, network.heads, -1))
    by_head = (part.transpose(1, 2) for part in parts.unbind(2))
    mixed = functional.scaled_dot_product_attention(*by_head, is_causal=network.is_causal)
    x = x + functional.linear(mixed.transpose(1, 2).flatten(2), *merge)
    x = functional.layer_norm(x, shape, *first, NORM_EPSILON)
    x = x + functional.linear(functional.linear(x, *widen).relu(), *narrow)
    return functional.layer_norm(x, shape, *second, NORM_EPSILON).mean(1)


def forward(network: Series, weights: list[Any], x: Any, lengths: Any = None) -> Any:
    """Each of the `weights` has its axes in the reverse of the network's order."""
    if network.kind == "Conv1d":
        x = _convolutions(weights[:-2], x)
    elif network.kind == "attention":
        x = _transformer(network, weights[:-2], x)
    else:
        x = _recurrent(network, weights[:-2], x, lengths)
    return functional.linear(x, *weights[-2:])
