"""The network in PyTorch, as functions of a list of tensors, which cost less than modules."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.case import Run
from benchmarks.models import series_in_torch
from benchmarks.models.network import DECAYS, EPSILON, RATE, Model, Network, Weights
from benchmarks.models.series import Series

__all__ = ["Learner", "predictors", "solver"]

_LOSSES = {
    "mse": functional.mse_loss,
    "cross_entropy": functional.cross_entropy,
    "binary_cross_entropy": functional.binary_cross_entropy_with_logits,
}


def _initial(network: Model, device: str = "cpu") -> list[Any]:
    """With each matrix as (outputs, inputs), as in `torch.nn.Linear`."""
    return [torch.tensor(each.T.copy(), device=device) for each in network.initial_weights()]


def _arrays(weights: list[Any]) -> Weights:
    return [each.detach().cpu().numpy().T.copy() for each in weights]


def _forward(network: Network) -> Callable[[list[Any], Any], Any]:
    activation = getattr(torch, network.activation)

    def forward(weights: list[Any], x: Any) -> Any:
        for index in range(0, len(weights) - 2, 2):
            x = activation(functional.linear(x, weights[index], weights[index + 1]))
        return functional.linear(x, weights[-2], weights[-1])

    return forward


def _objective(network: Model) -> Callable[..., Any]:
    is_series, loss = isinstance(network, Series), _LOSSES[network.loss]
    forward = partial(series_in_torch.forward, network) if is_series else _forward(network)
    return lambda weights, x, y, *lengths: loss(forward(weights, x, *lengths), y)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    # Otherwise the shapes of earlier cases would count towards the limit on recompilations.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def _capture(work: Callable[[], None], prepare: Callable[[], Any]) -> Callable[[], None]:
    """A CUDA graph of `work`, which first runs a few times to load kernels and allocate state."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            prepare()
            work()
    torch.cuda.synchronize()
    # Collecting an earlier graph in the middle of a capture would end it.
    gc.collect()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


class Learner:
    """The variant may name a "model" or a whole "step" to compile, and a "graph" of each step."""

    def __init__(
        self, network: Model, data: list[Any], batch: int, device: str, variant: str
    ) -> None:
        self._weights, self._batch = _initial(network, device), batch
        self._data = [torch.as_tensor(each, device=device) for each in data]
        self._epoch, objective = self._eager_epoch, _objective(network)
        if "step" in variant:
            self._step = self._compiled_step(objective)
        else:
            self._step = self._fused_step(_compile(objective) if "model" in variant else objective)
        if "graph" in variant:
            self._epoch = self._graph_epoch(_initial(network, device))

    def _fused_step(self, objective: Callable[..., Any]) -> Callable[..., Any]:
        weights = [each.requires_grad_() for each in self._weights]
        adam = torch.optim.Adam(weights, RATE, fused=True, capturable=weights[0].is_cuda)
        self._adam = adam

        def step(*batch: Any) -> Any:
            loss = objective(weights, *batch)
            loss.backward()
            adam.step()
            for weight in weights:
                weight.grad = None
            return loss.detach()

        return step

    def _compiled_step(self, objective: Callable[..., Any]) -> Callable[..., Any]:
        """Adam is written out, since `backward` and `torch.optim` would each split the graph."""
        weights, count = self._weights, torch.zeros(())
        moments = [(torch.zeros_like(each), torch.zeros_like(each)) for each in weights]

        def step(*batch: Any) -> Any:
            grads, loss = torch.func.grad_and_value(objective)(weights, *batch)
            count.add_(1)
            rate, scale = RATE / (1 - DECAYS[0] ** count), 1 / (1 - DECAYS[1] ** count)
            for weight, (mean, square), grad in zip(weights, moments, grads, strict=True):
                mean.lerp_(grad, 1 - DECAYS[0])
                square.lerp_(grad * grad, 1 - DECAYS[1])
                weight.sub_(rate * mean / ((square * scale).sqrt() + EPSILON))
            return loss

        return _compile(step)

    def _batches(self, data: list[Any]) -> list[Any]:
        return list(zip(*(each.split(self._batch) for each in data), strict=True))

    def _eager_epoch(self, order: Any) -> Any:
        batches = self._batches([each.index_select(0, order) for each in self._data])
        return torch.stack([self._step(*batch) for batch in batches]).mean()

    def _graph_epoch(self, start: list[Any]) -> Callable[[Any], Any]:
        """A graph gathers its own batch, so that the host does nothing but replay it."""
        x, y = self._data
        rows = torch.arange(len(x), device=x.device)
        first = rows[: self._batch].clone()
        positions, total = first.clone(), torch.zeros((), device=x.device)
        sizes = [len(part) for part in rows.split(self._batch)]

        def work(size: int) -> None:
            chosen = rows.index_select(0, positions[:size])
            total.add_(self._step(x.index_select(0, chosen), y.index_select(0, chosen)))
            positions.add_(size)

        rewind = partial(positions.copy_, first)
        replays = {size: _capture(partial(work, size), rewind) for size in set(sizes)}
        # Warming up has trained the network.
        for weight, initial in zip(self._weights, start, strict=True):
            weight.detach().copy_(initial)
            for state in self._adam.state[weight].values():
                state.zero_()

        def epoch(order: Any) -> Any:
            rows.copy_(order)
            rewind()
            total.zero_()
            for size in sizes:
                replays[size]()
            return total / len(sizes)

        return epoch

    def fit(self, epochs: int, shuffle: bool) -> list[float]:
        x, order = self._data[0], torch.randperm if shuffle else torch.arange
        losses = [self._epoch(order(len(x), device=x.device)) for _ in range(epochs)]
        return torch.stack(losses).tolist()

    def stepper(self) -> Callable[[], list[float]]:
        batches = self._batches(self._data)
        return lambda: [self._step(x, y).item() for x, y in batches]

    def weights(self) -> Weights:
        return _arrays(self._weights)


def predictors(network: Network, x: np.ndarray, contestant: str) -> Iterator[Run]:
    forward = _compile(_forward(network)) if contestant == "torch.compile" else _forward(network)
    with torch.inference_mode():
        yield Run(partial(forward, _initial(network), torch.as_tensor(x)))


def _lbfgs(network: Network, weights: list[Any], x: Any, y: Any, iterations: int) -> list[Any]:
    objective = _objective(network)
    optimizer = torch.optim.LBFGS(
        [each.requires_grad_() for each in weights],
        max_iter=iterations,
        max_eval=25 * iterations,
        tolerance_grad=0,
        tolerance_change=0,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Any:
        optimizer.zero_grad()
        loss = objective(weights, x, y)
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return weights


def _levenberg_marquardt(
    network: Network, weights: list[Any], x: Any, y: Any, iterations: int
) -> list[Any]:
    """For one output. An iteration raises the damping until a step lowers the loss."""
    forward, sizes, damping = _forward(network), [each.numel() for each in weights], 1.0
    gradients = torch.func.vmap(torch.func.grad(lambda *point: forward(*point)[0]), (None, 0))
    identity, errors = torch.eye(sum(sizes)), forward(weights, x) - y
    for _ in range(iterations):
        jacobian = torch.cat([each.flatten(1) for each in gradients(weights, x)], 1)
        curvature, slope = jacobian.T @ jacobian, jacobian.T @ errors
        while damping < 1e10:
            factor, has_failed = torch.linalg.cholesky_ex(curvature + damping * identity)
            steps = torch.cholesky_solve(slope, factor).split(sizes)
            trial = [each - step.view_as(each) for each, step in zip(weights, steps, strict=True)]
            trial_errors = forward(trial, x) - y
            if not has_failed and trial_errors.norm() < errors.norm():
                weights, errors, damping = trial, trial_errors, damping / 3
                break
            damping *= 4
    return weights


def solver(network: Network, x: Any, y: Any, method: str, _: str) -> Callable[[int], Weights]:
    minimize = _lbfgs if method == "L-BFGS" else _levenberg_marquardt
    start, data = _initial(network), (torch.as_tensor(x), torch.as_tensor(y))
    return lambda count: _arrays(minimize(network, [each.clone() for each in start], *data, count))
