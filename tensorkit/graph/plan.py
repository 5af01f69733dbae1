"""`Plan`: a program for arguments of one exact layout, which calls with that layout reuse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.shape import Shape
from tensorkit.core.storage import moved
from tensorkit.core.views import unwrap
from tensorkit.graph.fusion import Group
from tensorkit.graph.kinds import NUMPY, Kind
from tensorkit.graph.layout import (
    argument_operand,
    check_outputs,
    common_device,
    find_overlaps,
    operand_of,
)
from tensorkit.graph.lowering import Lowering
from tensorkit.graph.node import Call, Check, Node
from tensorkit.graph.trace import Trace
from tensorkit.kernels.cpu.targets import running_target
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.loop import Loop
from tensorkit.kernels.operand import Operand, Storage, row_major
from tensorkit.kernels.program import Program
from tensorkit.kernels.target import CUDA, scheduling_for
from tensorkit.kernels.workspace import lower_bound, plan_workspace, workspace_size

__all__ = ["Plan"]


class Plan:
    """Computes `results` of `trace` from `arguments`, into `outputs` or else into new arrays."""

    def __init__(
        self,
        operation: str,
        trace: Trace,
        results: Sequence[Node],
        arguments: Sequence[Any],
        outputs: Sequence[Array] | None,
        checks: Sequence[Check] | None = None,
    ) -> None:
        self.operation, self.results = operation, results
        self.trace = trace
        self.device = device = common_device(operation, arguments, outputs or ())
        checks = trace.checks if checks is None else checks
        first = len(arguments)
        overlaps = []
        if outputs is None:
            places = [
                Operand(
                    Storage(first + i), each.dtype, tuple(Shape(each.shape)), row_major(each.shape)
                )
                for i, each in enumerate(results)
            ]
        else:
            check_outputs(operation, results, outputs)
            overlaps = find_overlaps(arguments, outputs)
            is_read = {each.output for each in overlaps}
            places = [
                operand_of(out, Storage(first + i, is_cold=i not in is_read))
                for i, out in enumerate(outputs)
            ]
        pairs = zip(trace.arguments, arguments, strict=True)
        sources = [argument_operand(node, value, device) for node, value in pairs]
        self._target = CUDA if device == "cuda" else running_target()
        with scheduling_for(self._target):
            self._lowering = Lowering(results, checks, sources, places, overlaps)
        self.launches = self._lowering.launches
        self._program: Program | CudaProgram
        if device == "cpu":
            self._program = Program(self.launches)
        else:
            from tensorkit.kernels.cuda.program import CudaProgram

            self._program = CudaProgram(operation, self.launches)
        self.run: Callable[[Any, Any], int] = self._program.run
        self.repeat: Callable[[Any, Any, int], int] = self._program.repeat
        self._allocators: dict[Kind, list[Callable[[], Array]]] = {}

    def allocators(self, kind: Kind) -> list[Callable[[], Array]]:
        """What makes the memory of each result."""
        if kind not in self._allocators:
            self._allocators[kind] = [
                kind.allocator(r.shape, r.dtype, self.device) for r in self.results
            ]
        return self._allocators[kind]

    def refusal(self, status: int, arguments: Sequence[Any]) -> Exception:
        """The error for what `run` returned. Finding the culprit takes a program of its own."""
        origin = self._lowering.origins[status - 1]
        if not isinstance(origin, Group):
            name = origin.name if isinstance(origin, Call) else self.operation
            reasons = self.launches[status - 1].refusals(self._target)
            return ValueError(f"{name}: {', or '.join(reasons) or 'its kernel refused the input'}")
        check = next(each for each in origin.members if isinstance(each, Check))
        arguments = tuple(map(unwrap, arguments))
        nodes = [check.inputs[0], check.witness]
        search = Plan(self.operation, self.trace, nodes, arguments, None, checks=())
        is_bad, witness = found = tuple(make() for make in search.allocators(NUMPY))
        search.run(arguments, found)
        first = np.argmax(moved(is_bad, "cpu", self.operation))
        index: Any = tuple(map(int, np.unravel_index(first, is_bad.shape)))
        return check.error(index, moved(witness[*index, ...], "cpu", self.operation).item())

    def explain(self) -> str:
        launches = self.launches
        lines = [f"{self.operation}: {len(launches)} kernel{'s' * (len(launches) != 1)}"]
        for number, launch in enumerate(launches):
            head, *details = _described(launch, self._lowering.origins[number])
            lines += [f"  {number}: {head}", *(f"     {each}" for each in details)]
        placements = plan_workspace(launches)
        size, bound = workspace_size(placements), lower_bound(placements)
        lines.append(f"workspace: {size} bytes, against a lower bound of {bound}")
        lines += [
            f"  {each.nbytes} bytes at offset {each.offset}, kernels {each.first} to {each.last}"
            for each in placements.values()
            if each.nbytes
        ]
        return "\n".join(lines)


def _described(launch: Launch, origin: Group | Call | None = None) -> list[str]:
    head = launch.kernel.name
    if isinstance(launch, Loop):
        head += f" of {launch.steps} steps, in {launch.blocks} block{'s' * (launch.blocks != 1)}"
        return [head, *(": ".join(_described(each)) for each in launch.bodies[0])]
    if isinstance(origin, Group):
        head += f" over {origin.domain}" + f", reducing axes {origin.axes}" * bool(origin.axes)
    return [head, str(launch.constants["recipe"])] if "recipe" in launch.constants else [head]
