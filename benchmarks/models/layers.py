"""The layers of the networks for series, in NumPy and with their gradients written out."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

__all__ = [
    "NORM_EPSILON",
    "Pass",
    "attention",
    "chain",
    "convolution",
    "dense",
    "gru",
    "lstm",
    "mean",
    "norm",
    "relu",
    "residual",
    "step",
]

NORM_EPSILON = 1e-5

Supply = Iterator[np.ndarray]
# A layer gives its output and a function from that output's gradient to a list: the gradient of its
# input, and then those of its weights. It takes its weights from the front of an iterator.
Pass = tuple[np.ndarray, Callable[[np.ndarray], list[np.ndarray]]]
Layer = Callable[[Supply, np.ndarray], Pass]


def _flat(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, x.shape[-1])


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def chain(*layers: Layer) -> Layer:
    def forward(weights: Supply, x: np.ndarray) -> Pass:
        backwards = []
        for layer in layers:
            x, last = layer(weights, x)
            backwards.append(last)

        def backward(grad: np.ndarray) -> list[np.ndarray]:
            grads = [grad]
            for each in reversed(backwards):
                grads[:1] = each(grads[0])
            return grads

        return x, backward

    return forward


def residual(*layers: Layer) -> Layer:
    def forward(weights: Supply, x: np.ndarray) -> Pass:
        change, inner = chain(*layers)(weights, x)

        def backward(grad: np.ndarray) -> list[np.ndarray]:
            of_x, *rest = inner(grad)
            return [grad + of_x, *rest]

        return x + change, backward

    return forward


def dense(weights: Supply, x: np.ndarray) -> Pass:
    matrix, bias = next(weights), next(weights)
    return x @ matrix + bias, lambda grad: [
        grad @ matrix.T,
        _flat(x).T @ _flat(grad),
        _flat(grad).sum(0),
    ]


def relu(_: Supply, x: np.ndarray) -> Pass:
    return np.maximum(x, 0), lambda grad: [grad * (x > 0)]


def mean(_: Supply, x: np.ndarray) -> Pass:
    return x.mean(1), lambda grad: [np.broadcast_to(grad[:, None] / x.shape[1], x.shape)]


def step(positions: np.ndarray) -> Layer:
    """One step of each series."""

    def forward(_: Supply, x: np.ndarray) -> Pass:
        is_chosen = positions[:, None] == np.arange(x.shape[1])
        return x[is_chosen], lambda grad: [grad[:, None] * is_chosen[..., None]]

    return forward


def norm(weights: Supply, x: np.ndarray) -> Pass:
    scale, shift = next(weights), next(weights)
    deviation = np.sqrt(x.var(-1, keepdims=True) + NORM_EPSILON)
    unit = (x - x.mean(-1, keepdims=True)) / deviation

    def backward(grad: np.ndarray) -> list[np.ndarray]:
        slope = grad * scale
        slope -= slope.mean(-1, keepdims=True) + unit * (slope * unit).mean(-1, keepdims=True)
        return [slope / deviation, _flat(grad * unit).sum(0), _flat(grad).sum(0)]

    return unit * scale + shift, backward


def convolution(weights: Supply, x: np.ndarray) -> Pass:
    filters, bias = next(weights), next(weights)
    taps = [np.s_[:, tap : x.shape[1] - len(filters) + 1 + tap] for tap in range(len(filters))]

    def backward(grad: np.ndarray) -> list[np.ndarray]:
        of_x = np.zeros_like(x)
        for tap, matrix in zip(taps, filters, strict=True):
            of_x[tap] += grad @ matrix.T
        of_filters = np.stack([_flat(x[tap]).T @ _flat(grad) for tap in taps])
        return [of_x, of_filters, _flat(grad).sum(0)]

    return sum(x[tap] @ matrix for tap, matrix in zip(taps, filters, strict=True)) + bias, backward


def attention(heads: int, is_causal: bool) -> Layer:
    """Its input is the queries, keys and values side by side."""

    def forward(_: Supply, x: np.ndarray) -> Pass:
        rows, steps = x.shape[:2]
        queries, keys, values = x.reshape(rows, steps, 3, heads, -1).transpose(2, 0, 3, 1, 4)
        scale = keys.shape[-1] ** -0.5
        shares = np.exp(scale * queries @ keys.swapaxes(2, 3))
        if is_causal:
            shares *= np.tri(steps)
        shares /= shares.sum(-1, keepdims=True)

        def backward(grad: np.ndarray) -> list[np.ndarray]:
            grad = grad.reshape(rows, steps, heads, -1).swapaxes(1, 2)
            slope = shares * (scale * grad @ values.swapaxes(2, 3))
            slope -= shares * slope.sum(-1, keepdims=True)
            parts = slope @ keys, slope.swapaxes(2, 3) @ queries, shares.swapaxes(2, 3) @ grad
            return [np.stack(parts).transpose(1, 3, 0, 2, 4).reshape(x.shape)]

        return (shares @ values).swapaxes(1, 2).reshape(rows, steps, -1), backward

    return forward


def _through_time(x: np.ndarray, slopes: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of a matrix and a bias, from `slopes` that run from the last step back."""
    grad = _flat(np.stack(slopes[::-1], 1))
    return _flat(x).T @ grad, grad.sum(0)


def lstm(weights: Supply, x: np.ndarray) -> Pass:
    """The state after each step. As the first layer, it gives no gradient for its input."""
    matrix, recurrent, bias = (next(weights) for _ in range(3))
    memory, kept = np.zeros((len(x), len(recurrent))), []
    states = [memory]
    for each in x.swapaxes(0, 1):
        sums = np.split(each @ matrix + states[-1] @ recurrent + bias, 4, 1)
        (admit, keep, show), candidate = (_sigmoid(sums[i]) for i in (0, 1, 3)), np.tanh(sums[2])
        before, memory = memory, keep * memory + admit * candidate
        kept.append((admit, keep, candidate, show, before, shown := np.tanh(memory)))
        states.append(show * shown)
    hidden = np.stack(states, 1)

    def backward(grad: np.ndarray) -> list[np.ndarray]:
        of_state, of_memory, slopes = 0, 0, []
        for time, (admit, keep, candidate, show, before, shown) in reversed(list(enumerate(kept))):
            of_state = of_state + grad[:, time]
            of_memory = of_memory + of_state * show * (1 - shown**2)
            gates = (
                of_memory * candidate * admit * (1 - admit),
                of_memory * before * keep * (1 - keep),
                of_memory * admit * (1 - candidate**2),
                of_state * shown * show * (1 - show),
            )
            slopes.append(np.hstack(gates))
            of_state, of_memory = slopes[-1] @ recurrent.T, of_memory * keep
        return [np.nan, _through_time(x, slopes)[0], *_through_time(hidden[:, :-1], slopes)]

    return hidden[:, 1:], backward


def gru(weights: Supply, x: np.ndarray) -> Pass:
    """As `lstm`."""
    matrix, recurrent, bias, recurrent_bias = (next(weights) for _ in range(4))
    states, kept = [np.zeros((len(x), len(recurrent)))], []
    for each in x.swapaxes(0, 1):
        new = np.split(each @ matrix + bias, 3, 1)
        old = np.split(states[-1] @ recurrent + recurrent_bias, 3, 1)
        reset, keep = (_sigmoid(new[i] + old[i]) for i in (0, 1))
        kept.append((reset, keep, candidate := np.tanh(new[2] + reset * old[2]), old[2]))
        states.append((1 - keep) * candidate + keep * states[-1])
    hidden = np.stack(states, 1)

    def backward(grad: np.ndarray) -> list[np.ndarray]:
        of_state, of_new, of_old = 0, [], []
        for time, (reset, keep, candidate, recalled) in reversed(list(enumerate(kept))):
            of_state = of_state + grad[:, time]
            of_sum = of_state * (1 - keep) * (1 - candidate**2)
            gates = (
                of_sum * recalled * reset * (1 - reset),
                of_state * (states[time] - candidate) * keep * (1 - keep),
            )
            of_new.append(np.hstack([*gates, of_sum]))
            of_old.append(np.hstack([*gates, of_sum * reset]))
            of_state = of_state * keep + of_old[-1] @ recurrent.T
        pairs = _through_time(x, of_new), _through_time(hidden[:, :-1], of_old)
        return [np.nan, *(pair[i] for i in (0, 1) for pair in pairs)]

    return hidden[:, 1:], backward
