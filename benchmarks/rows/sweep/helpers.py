"""What the lines of a `Work` may call, for work that is more than one expression in a library."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

erf = np.vectorize(math.erf, otypes=[np.float64])


def put(value: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        return value
    np.copyto(out, value, casting="unsafe")
    return out


def softmax(x: np.ndarray, axis: int, out: np.ndarray | None = None) -> np.ndarray:
    out = np.subtract(x, x.max(axis, keepdims=True), out=out)
    np.exp(out, out=out)
    return np.divide(out, out.sum(axis, keepdims=True), out=out)


def logsumexp(x: np.ndarray, axis: int | None, keepdims: bool = False) -> np.ndarray:
    top = x.max(axis, keepdims=True)
    terms = x - top
    total = np.log(np.exp(terms, out=terms).sum(axis, keepdims=True)) + top
    return total if keepdims else total.squeeze(axis)


def attention(module: Any, q: Any, k: Any, v: Any, is_causal: bool, softmax: Any = softmax) -> Any:
    """For NumPy and JAX."""
    q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
    scores = q * q.shape[-1] ** -0.5 @ k.swapaxes(2, 3)
    if is_causal:
        scores = module.where(module.tri(q.shape[2], dtype=bool), scores, -math.inf)
    return (softmax(scores, -1) @ v).swapaxes(1, 2)


def attention_in_torch(functional: Any, *tensors: Any, is_causal: bool) -> Any:
    by_head = (each.transpose(1, 2) for each in tensors)
    return functional.scaled_dot_product_attention(*by_head, is_causal=is_causal).transpose(1, 2)


def smooth(level: Any, x: Any) -> tuple[Any, Any]:
    level = 0.75 * level + 0.25 * x
    return level, level


def elman(tanh: Any, weight: Any) -> Any:
    return lambda state, x: (tanh(state @ weight + x),) * 2


def stepwise(module: Any, cell: Any, state: Any, series: Any) -> Any:
    """A scan in NumPy or PyTorch."""
    outputs = module.empty_like(series)
    for step in range(series.shape[1]):
        state, outputs[:, step] = cell(state, series[:, step])
    return outputs


def scan_in_jax(jax: Any, cell: Any, state: Any, series: Any) -> Any:
    return jax.lax.scan(cell, state, series.swapaxes(0, 1))[1].swapaxes(0, 1)


def gradient_in_torch(torch: Any, function: Any, x: Any) -> Any:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


def windows(x: Any, size: int) -> Any:
    """The whole windows of a batch of series, along a new third axis."""
    count = x.shape[1] // size
    return x[:, : count * size].reshape(len(x), count, size, -1)


def predictor(layer: Any, x: np.ndarray, *tensors: np.ndarray) -> Any:
    """The `predict` of a layer whose parameters, and then statistics, are these."""
    layer.build(x, seed=0)
    views = [*layer.parameters().values(), *layer.statistics().values()]
    for view, tensor in zip(views, tensors, strict=False):
        view.fill(tensor)
    return layer.predict
