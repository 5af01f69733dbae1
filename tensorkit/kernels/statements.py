"""The statements that a kernel is made of. Values are `Expr`s; a statement's result is a leaf."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorkit.functional.expression import Expr

__all__ = [
    "LANE",
    "Assign",
    "Barrier",
    "Bind",
    "Block",
    "Cell",
    "Declare",
    "KernelCode",
    "LaneLoop",
    "Load",
    "Loop",
    "Memory",
    "Phase",
    "Poll",
    "Read",
    "ReduceLanes",
    "Refuse",
    "Scratch",
    "Statement",
    "Store",
    "TransposeLanes",
    "When",
    "nested",
    "out_of_scope",
]

# The number of each lane within its task.
LANE = Expr("lane", "int64", varying=True)


@dataclass(frozen=True, eq=False)
class Memory:
    """Elements of one dtype that start at `address`. If it `is_number`, that is its one value."""

    address: Expr
    dtype: str
    is_number: bool = False


@dataclass(frozen=True, eq=False)
class Cell:
    """The storage of a variable."""

    dtype: str
    varying: bool


class Statement:
    """One step of a task."""


type Block = list[Statement]


@dataclass(eq=False)
class Bind(Statement):
    result: Expr
    value: Expr


@dataclass(eq=False)
class Load(Statement):
    result: Expr
    memory: Memory
    offset: Expr


@dataclass(eq=False)
class Store(Statement):
    """`stream`, where true, asks that the value bypass the caches."""

    memory: Memory
    offset: Expr
    value: Expr
    stream: Expr | None = None


@dataclass(eq=False)
class Scratch(Statement):
    """Memory that belongs to one task, and that all of its lanes share."""

    memory: Memory
    size: int


@dataclass(eq=False)
class Declare(Statement):
    cell: Cell
    value: Expr


@dataclass(eq=False)
class Assign(Statement):
    cell: Cell
    value: Expr


@dataclass(eq=False)
class Read(Statement):
    result: Expr
    cell: Cell


@dataclass(eq=False)
class Loop(Statement):
    index: Expr
    start: Expr
    stop: Expr
    step: Expr
    body: Block = field(default_factory=list)


@dataclass(eq=False)
class LaneLoop(Statement):
    """Lane l takes `base + l`, as `base` steps from `start`. Lanes at or past `stop` sit out."""

    base: Expr
    start: Expr
    stop: Expr
    body: Block = field(default_factory=list)


@dataclass(eq=False)
class When(Statement):
    condition: Expr
    body: Block = field(default_factory=list)


@dataclass(eq=False)
class ReduceLanes(Statement):
    """Folds `value` across the lanes by halves, with `combined` as a function of two leaves."""

    result: Expr
    value: Expr
    left: Expr
    right: Expr
    combined: Expr


@dataclass(eq=False)
class TransposeLanes(Statement):
    """Lane j of result i is lane i of row j."""

    results: list[Expr]
    rows: list[Expr]


@dataclass(eq=False)
class Barrier(Statement):
    """What a lane stored before this, the other lanes of its task can load after it."""


@dataclass(eq=False)
class Refuse(Statement):
    """If `condition` holds in any lane, no later phase or kernel of the program runs."""

    condition: Expr
    message: str = ""


@dataclass(eq=False)
class Poll(Statement):
    """The task may end here, if the call has been interrupted."""


@dataclass(eq=False)
class Phase:
    """One task for each index below `extents`, of `lanes * unroll` lanes each.

    A phase starts when every task of the one before it has finished.
    """

    indices: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    lanes: int
    unroll: int
    body: Block = field(default_factory=list)

    @property
    def width(self) -> int:
        return self.lanes * self.unroll


@dataclass(eq=False)
class KernelCode:
    """A kernel, specialised for its dtypes and constants and ready to render."""

    name: str
    parameters: list[Expr | Memory]
    phases: list[Phase]


def nested(block: Block) -> Iterator[Statement]:
    """Every statement of `block`, and of the blocks within it."""
    for statement in block:
        yield statement
        yield from nested(getattr(statement, "body", []))


def out_of_scope(leaf: Expr) -> ValueError:
    return ValueError(
        f"kernel: a value ({leaf.op}) is used outside the block that made it; carry it out in a "
        "k.variable"
    )
