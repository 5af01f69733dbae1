"""SciPy's optimizers, which work in float64, with derivatives written out in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from benchmarks.models.network import Network, Weights

__all__ = ["solver"]


def _flat(weights: Weights) -> np.ndarray:
    return np.concatenate([each.ravel() for each in weights], dtype=np.float64)


def solver(network: Network, x: Any, y: Any, method: str, variant: str) -> Callable[[int], Weights]:
    """For one layer of tanh units and one output. `variant` is the method of `least_squares`."""
    x, y, start = x.astype(np.float64), y.astype(np.float64), _flat(network.initial_weights())
    inputs, units, _ = network.widths
    extended = np.vstack([x.T, np.ones(len(x))])

    def unflat(point: np.ndarray) -> Weights:
        first = point[: (inputs + 1) * units].reshape(-1, units)
        return [first[:-1], first[-1], point[first.size : -1, None], point[-1:]]

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, grads = network.loss_and_gradient(unflat(point), x, y)
        return loss, _flat(grads)

    def errors(point: np.ndarray) -> np.ndarray:
        return (network.layers(unflat(point), x)[-1] - y).ravel()

    def jacobian(point: np.ndarray) -> np.ndarray:
        weights = unflat(point)
        hidden = network.layers(weights, x)[1].T
        first = extended[:, None] * ((1 - hidden * hidden) * weights[2])
        return np.vstack([first.reshape(-1, len(x)), hidden, extended[-1:]]).T

    def solve(count: int) -> Weights:
        if method == "L-BFGS":
            options = {"maxiter": count, "ftol": 0, "gtol": 0}
            found = optimize.minimize(
                objective, start, jac=True, method="L-BFGS-B", options=options
            )
        else:
            options = {"method": variant, "x_scale": 1.0, "max_nfev": count}
            found = optimize.least_squares(errors, start, jacobian, **options)
        return unflat(found.x)

    return solve
