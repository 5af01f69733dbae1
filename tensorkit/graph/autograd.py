"""Joins a call to PyTorch's autograd. Only a call on tensors that need that loads this module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorkit.core.dtypes import FLOATS
from tensorkit.core.views import unwrap, wrap
from tensorkit.graph.function import Function
from tensorkit.graph.gradient import gradients
from tensorkit.graph.kinds import TORCH
from tensorkit.graph.plan import Plan
from tensorkit.graph.trace import Value

__all__ = ["Gradient"]


class Gradient(Function):
    """The gradient of the very graph that `plan` computes, whatever has become of its function.

    It takes that plan's arguments first, and has that graph's nodes stand for them.
    """

    def __init__(self, plan: Plan) -> None:
        def build(*values: Value, given: tuple[int, ...], wanted: tuple[int, ...]) -> Any:
            arguments = values[0].require_trace(plan.operation).arguments
            arguments[: -len(given)] = plan.trace.arguments
            results = [Value(plan.results[i]) for i in given]
            inputs = [Value(arguments[i]) for i in wanted]
            return tuple(gradients(plan.operation, results, values[-len(given) :], inputs))

        super().__init__(f"{plan.operation}.backward", build)
        self.forward = plan

    def track(self, operands: Sequence[Any], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Runs the plan on `arguments`, which are the `operands` as they were read."""
        tensors = [x if isinstance(x, torch.Tensor) else None for x in operands]
        results: tuple[Any, ...] = _Call.apply(self, arguments, *tensors)
        return results


def _kept(argument: Any) -> Any:
    """PyTorch notices a change to its own tensors before the gradient is taken, but to no other."""
    array = unwrap(argument)
    if not isinstance(array, np.ndarray) or (array.flags.owndata and not array.flags.writeable):
        return array
    return array.copy() if type(array) is np.ndarray else unwrap(+wrap(array))


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, gradient: Gradient, arguments: Any, *tensors: Any) -> Any:
        plan = gradient.forward
        outputs = tuple([allocate() for allocate in plan.allocators(TORCH)])
        if status := plan.run(arguments, outputs):
            raise plan.refusal(status, arguments)
        results = tuple(map(TORCH.wrap, outputs))
        pairs = zip(results, plan.results, strict=True)
        context.mark_non_differentiable(*(x for x, node in pairs if node.dtype not in FLOATS))
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors)
        context.gradient = gradient
        context.others = {i: _kept(arguments[i]) for i, x in enumerate(tensors) if x is None}
        return results

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        inputs = [context.others.get(i, x) for i, x in enumerate(context.saved_tensors)]
        given = {i: each for i, each in enumerate(grads) if each is not None}
        wanted = tuple(i for i, is_needed in enumerate(context.needs_input_grad[2:]) if is_needed)
        slopes: list[Any] = [None] * len(inputs)
        if given:
            found = context.gradient(*inputs, *given.values(), given=tuple(given), wanted=wanted)
            for i, each in zip(wanted, found, strict=True):
                slopes[i] = each if isinstance(each, torch.Tensor) else TORCH.wrap(each)
        return None, None, *slopes

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            f"{context.gradient.forward.operation}: has gradients in reverse mode only"
        )
