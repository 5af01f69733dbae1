"""`CudaProgram`: a series of launches with their workspace planned, queued on the GPU in order."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkit.core import storage
from tensorkit.core.alignment import ALIGN_BYTES
from tensorkit.core.backend import Backend, cuda_context
from tensorkit.core.cuda.context import Context, recording, refuse_capture
from tensorkit.core.cuda.graphs import instantiate
from tensorkit.core.cuda.memory import DeviceArray
from tensorkit.core.dtypes import FLOATS, ITEMSIZE
from tensorkit.core.nesting import static_key
from tensorkit.core.views import unwrap
from tensorkit.kernels.cuda.compiler import device_code
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.loop import Loop
from tensorkit.kernels.operand import Operand, Storage
from tensorkit.kernels.workspace import Placement, locate, plan_workspace, workspace_size

__all__ = ["CudaProgram", "LibraryCall"]

_MAX_GRAPHS = 32
# In kernels. A graph this long hides the gap between two launches.
_LONG_GRAPH = 128
# The last two bases: the program's workspace, which in a loop is not base 0, and the precision.
_TAIL, _PRECISION = -2, -1


class LibraryCall(Launch):
    """A launch whose function runs on the host, as `function(context, precision, *addresses,
    **constants)`, and queues the work itself. `precision` is `matmul_precision` at the call."""

    def source(self, target: str | None = None) -> str:
        return f"// {self.kernel.name} is a call of a library, and has no source\n"


@dataclass(frozen=True)
class _Late:
    """An argument that each call decides: base number `base` plus `distance`, or that number."""

    kind: Callable[[Any], Any]
    base: int
    distance: int = 0


class _Step:
    """One call that queues work: `queue(arguments)`. `origin` is the index of its launch."""

    def __init__(
        self,
        origin: int,
        queue: Callable[[list[Any]], Any],
        arguments: list[Any],
        refuses: bool,
        kernels: int = 1,
    ) -> None:
        self.kernels = kernels
        self.origin, self.refuses, self._queue, self._arguments = origin, refuses, queue, arguments
        self._late = [(i, each) for i, each in enumerate(arguments) if isinstance(each, _Late)]

    def __call__(self, bases: Sequence[Any]) -> None:
        arguments = self._arguments.copy()
        for position, late in self._late:
            base = bases[late.base]
            arguments[position] = late.kind(base + late.distance if late.distance else base)
        self._queue(arguments)


class CudaProgram:
    """As `Program`, but `run` only queues the work, unless a launch can refuse.

    The host waits for each one that can, since nothing could stop a later call of cuBLAS.
    """

    def __init__(self, operation: str, launches: Sequence[Launch]) -> None:
        self._operation, self._context = operation, cuda_context(operation)
        placements = plan_workspace(launches)
        # After the temporaries comes the flag that a refusal sets, and then spilled scratch.
        self._flag = workspace_size(placements)
        self.workspace_bytes = self._flag
        self._code: list[object] = []
        self._graphs: OrderedDict[Hashable, Callable[[], object] | None] = OrderedDict()
        self._stages: list[list[_Step]] = [[]]
        for origin, launch in enumerate(launches):
            for step in self._steps(origin, launch, placements):
                self._stages[-1].append(step)
                if step.refuses:
                    self._stages.append([])

    def _tail(self, start: int, nbytes: int) -> _Late:
        self.workspace_bytes = max(self.workspace_bytes, self._flag + start + nbytes)
        return _Late(np.uint64, _TAIL, self._flag + start)

    def _steps(
        self, origin: int, launch: Launch, placements: dict[Storage, Placement]
    ) -> Iterator[_Step]:
        context, argument = self._context, functools.partial(_argument, placements)
        if isinstance(launch, Loop):
            (body,), (own,) = launch.bodies, launch.placements
            steps = [step for each in body for step in self._steps(origin, each, own)]
            starts = [_Late(lambda x: x, *locate(each, placements)) for each in launch.operands]
            arguments = [*starts, _Late(int, _TAIL), _Late(str, _PRECISION)]
            repeat = functools.partial(_repeat, launch, steps)
            yield _Step(
                origin,
                repeat,
                arguments,
                any(step.refuses for step in steps),
                launch.steps * len(steps),
            )
            return
        if isinstance(launch, LibraryCall):
            call = functools.partial(_call_library, context, launch)
            arguments = [_Late(str, _PRECISION), *map(argument, launch.operands)]
            yield _Step(origin, call, arguments, refuses=False)
            return
        self._code.append(code := device_code(context, launch))
        values = list(launch.values())
        parameters = dict(zip(code.parameters, values, strict=True))
        for entry, function in zip(code.entries, code.functions, strict=True):
            grid = entry.grid
            if not (blocks := grid.blocks(parameters)):
                continue
            arguments = [argument(values[each]) for each in entry.positions]
            if entry.refuses:
                arguments.append(self._tail(0, 4))
            if grid.spills:
                arguments.append(self._tail(ALIGN_BYTES, blocks * grid.scratch_bytes))
            shape = (blocks,), (grid.width, grid.tasks)
            queue = functools.partial(function, *shape, stream=context.compute_stream)
            yield _Step(origin, queue, arguments, entry.refuses)

    def run(self, inputs: tuple[Any, ...], outputs: Any) -> int:
        return self._run(inputs, outputs, self._queue)

    def repeat(self, inputs: tuple[Any, ...], outputs: Any, times: int) -> int:
        """As `run`, `times` times over, through CUDA graphs."""
        if len(self._stages) == 1 and recording.steps is None:
            return self._run(inputs, outputs, functools.partial(self._replay, times=times))
        queue = self._replay if recording.steps is None else self._queue
        return next(filter(None, (self._run(inputs, outputs, queue) for _ in range(times))), 0)

    def _run(self, inputs: tuple[Any, ...], outputs: Any, queue: Callable[..., None]) -> int:
        context, (*checked, last) = self._context, self._stages
        if checked:
            refuse_capture(self._operation, "it waits for a check of its input")
        arrays: list[DeviceArray] = []
        bases: list[Any] = [0]
        for each in map(unwrap, inputs + (outputs if type(outputs) is tuple else (outputs,))):
            if type(each) is DeviceArray:
                arrays.append(each)
                bases.append(each.ptr)
            else:
                bases.append(each.item() if isinstance(each, np.ndarray) else each)
        if self.workspace_bytes:
            arrays.append(workspace := context.allocate((self.workspace_bytes,), "uint8"))
            bases[0] = workspace.ptr
        bases += [bases[0], Backend().matmul_precision]
        if checked:
            storage.set_zero(flag := workspace[self._flag : self._flag + 4])
        for stage in checked:
            context.run(functools.partial(queue, stage, bases), arrays)
            if storage.moved(flag, "cpu", self._operation).any():
                return stage[-1].origin + 1
        context.submit(functools.partial(queue, last, bases), arrays)
        return 0

    def _queue(self, steps: Sequence[_Step], bases: Sequence[Any]) -> None:
        """A method, so that a graph which holds it keeps the kernels loaded."""
        for step in steps:
            step(bases)

    def _replay(self, steps: Sequence[_Step], bases: Sequence[Any], times: int = 1) -> None:
        """A graph is for these very addresses and numbers, and is made when they come again."""
        once = functools.partial(self._queue, steps, bases)
        unroll = max(1, _LONG_GRAPH // max(1, sum(step.kernels for step in steps)))
        for length, count in ((unroll, times // unroll), (1, times % unroll)):
            if not (count and steps):
                continue
            key = id(steps), length, static_key(bases)
            if (launch := self._graphs.get(key)) is None and (count > 1 or key in self._graphs):
                launch = instantiate(self._context, [once] * length)
            self._graphs[key] = launch
            self._graphs.move_to_end(key)
            if len(self._graphs) > _MAX_GRAPHS:
                self._graphs.popitem(last=False)
            for _ in range(count if launch else count * length):
                (launch or once)()


def _argument(placements: dict[Storage, Placement], value: Operand | float) -> Any:
    """With NumPy's scalar types, since CuPy passes each by its type and checks nothing."""
    if not isinstance(value, Operand):
        return np.float64(value) if isinstance(value, float) else np.int64(value)
    base, distance = locate(value, placements)
    if value.storage is not None and value.storage.is_number:
        return _Late(np.float64 if value.dtype in FLOATS else np.int64, base)
    return _Late(np.uint64, base, distance)


def _repeat(loop: Loop, steps: Sequence[_Step], starts: list[Any]) -> None:
    """Queues the body for each step, from the addresses of its workspace and its windows."""
    for time in range(loop.steps):
        bases = starts.copy()
        for number, each in enumerate(loop.windows, 1):
            moves = time & 1 if each.alternates else time
            bases[number] += moves * each.step * ITEMSIZE[each.start.dtype]
        for step in steps:
            step(bases)


def _call_library(context: Context, launch: Launch, arguments: list[Any]) -> None:
    precision, *addresses = arguments
    launch.kernel.function(context, precision, *map(int, addresses), **launch.constants)
