"""`CProgram`: a series of launches as C99, with its temporaries in one struct."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkit.core.dtypes import DTYPES, ITEMSIZE
from tensorkit.kernels.c.render import render_c
from tensorkit.kernels.c.writer import Writer, stored_type
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.loop import Loop
from tensorkit.kernels.operand import Operand, Storage
from tensorkit.kernels.workspace import plan_workspace, workspace_size

__all__ = ["CProgram"]


@dataclass
class _Use:
    operands: list[Operand]


def _uses(launches: Sequence[Launch], dtype: str) -> Iterator[_Use]:
    """The operands of one dtype, launch by launch. What a loop reads outlives its whole body."""
    for launch in launches:
        operands = (
            [x.start for x in launch.windows] if isinstance(launch, Loop) else launch.operands
        )
        yield (use := _Use([x for x in operands if x.dtype == dtype]))
        if isinstance(launch, Loop):
            yield from _uses(launch.bodies[0], dtype)
            yield use


class CProgram:
    """`calls` are statements that run `launches`, and return `refusal` if one refuses. They need
    the `functions` before them, `arguments` as pointers, and `work` pointing to the `members`.

    Each dtype has a workspace of its own, since C may reorder accesses of different types.
    """

    def __init__(
        self, prefix: str, launches: Sequence[Launch], arguments: Sequence[str], refusal: str
    ) -> None:
        self._prefix, self._refusal, self._writer = prefix, refusal, Writer()
        self._places: dict[Storage, str] = {}
        self.members: list[str] = []
        self.workspace_bytes = self.stack_bytes = 0
        for dtype in DTYPES:
            if placements := plan_workspace(list(_uses(launches, dtype))):
                size = ITEMSIZE[dtype]
                self.workspace_bytes += (nbytes := max(workspace_size(placements), size))
                self.members.append(f"{stored_type(dtype)} of_{dtype}[{nbytes // size}];")
                for storage, placement in placements.items():
                    self._places[storage] = f"work->of_{dtype} + {placement.offset // size}"
        self._names: dict[tuple[str, str], str] = {}
        self.functions: list[str] = []
        self._run(launches, arguments)
        self.calls = "\n".join(self._writer.lines)

    def _address(self, operand: Operand, arguments: Sequence[str]) -> str:
        storage = operand.storage
        assert storage is not None
        base = self._places[storage] if storage.argument is None else arguments[storage.argument]
        return f"{base} + {operand.offset}" if operand.offset else base

    def _run(self, launches: Sequence[Launch], arguments: Sequence[str]) -> None:
        for launch in launches:
            if isinstance(launch, Loop):
                self._loop(launch, arguments)
                continue
            rendered = render_c(launch)
            if (text := (rendered.parameters, rendered.body)) not in self._names:
                name = self._names[text] = f"{self._prefix}_kernel{len(self._names)}"
                self.functions.append(
                    f"/* {rendered.name} */\nstatic int {name}({text[0]}) {{\n{text[1]}\n}}"
                )
            self.stack_bytes = max(self.stack_bytes, rendered.stack_bytes)
            addresses = ", ".join(self._address(each, arguments) for each in rendered.operands)
            self._writer.line(f"if ({self._names[text]}({addresses})) return {self._refusal};")

    def _loop(self, loop: Loop, arguments: Sequence[str]) -> None:
        assert loop.blocks == 1
        step = self._writer.new_name("step")
        windows = [
            self._address(each.start, arguments)
            + f" + {step}{' % 2' * each.alternates} * {each.step}" * bool(each.step)
            for each in loop.windows
        ]
        with self._writer.block(f"for (long long {step} = 0; {step} < {loop.steps}; ++{step})"):
            self._run(loop.bodies[0], windows)
