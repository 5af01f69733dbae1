"""`Loop`: launches that a program runs again and again, on windows that move with each step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorkit.kernels.kernel import Kernel, Launch
from tensorkit.kernels.operand import Operand, Storage
from tensorkit.kernels.target import Target
from tensorkit.kernels.workspace import plan_workspace, workspace_size

__all__ = ["MAX_WINDOWS", "Loop", "Window", "add_window"]

MAX_WINDOWS = 1024


@dataclass(frozen=True, eq=False)
class Window:
    """Memory that the body of a loop has as an argument. It begins at `start`, and moves by so many
    elements with each `step` and each `block`. One that `alternates` moves back every other step.
    """

    start: Operand
    step: int = 0
    block: int = 0
    alternates: bool = False


def add_window(windows: list[Window], window: Window) -> Operand:
    """Adds one to a loop's, and gives its start as the body sees it."""
    if (storage := window.start.storage) is None:
        return window.start
    own = Storage(len(windows), is_writable=storage.is_writable, is_number=storage.is_number)
    windows.append(window)
    return replace(window.start, storage=own, offset=0)


def loop() -> None:
    """Gives a `Loop` its name."""


class Loop(Launch):
    """Runs a body `steps` times for each of `blocks`, which are independent.

    The last block has the last of `bodies`, and the others the first. A body's arguments are the
    `windows`, in order, and its temporaries are its own. `nanoseconds` is a guess at the time
    that all of it takes one thread. A GPU takes one block.
    """

    def __init__(
        self,
        bodies: Sequence[Sequence[Launch]],
        windows: Sequence[Window],
        steps: int,
        blocks: int,
        nanoseconds: int,
    ) -> None:
        if len(windows) > MAX_WINDOWS:
            raise ValueError(
                f"scan: a cell may read and write {MAX_WINDOWS} tensors, not {len(windows)}"
            )
        self.bodies, self.windows = bodies, windows
        self.steps, self.blocks, self.nanoseconds = steps, blocks, nanoseconds
        self.placements = [plan_workspace(body) for body in bodies]
        nbytes = max(map(workspace_size, self.placements))
        self.workspace = Operand.temporary((blocks, nbytes), "uint8")
        super().__init__(Kernel(loop), (self.workspace, *(each.start for each in windows)), {})

    def refusals(self, target: Target) -> list[str]:
        return [message for launch in self.bodies[0] for message in launch.refusals(target)]

    def source(self, target: str | None = None) -> str:
        return "\n".join(launch.source(target) for launch in self.bodies[0])
