"""The nodes of a traced program. Shapes here are plain integers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from tensorkit.core.dtypes import FLOATS, INTEGER_RANGE, computing_dtype
from tensorkit.core.spec import TensorSpec
from tensorkit.functional import basic
from tensorkit.functional.expression import Expr
from tensorkit.functional.formula import Formula
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.operand import Operand, row_major

__all__ = [
    "IDENTITY",
    "MAX",
    "MIN",
    "NARROW_SUM",
    "SUM",
    "Argument",
    "Call",
    "Check",
    "Constant",
    "Join",
    "Map",
    "Node",
    "Positions",
    "Product",
    "Reduce",
    "Reducer",
    "Result",
    "View",
    "ancestors",
    "dependents",
]

IDENTITY = Formula("copy", lambda x: x, lambda x, r: 1, "common")


@dataclass(frozen=True, eq=False)
class Reducer:
    """How to fold values: `neutral` is a function of the dtype that `accumulator` chooses."""

    name: str
    combine: Callable[[Expr, Expr], Expr]
    accumulator: Callable[[str], str]
    neutral: Callable[[str], float]

    @property
    def adds(self) -> bool:
        return self.combine is Expr.__add__


def _extreme(end: int) -> Callable[[str], float]:
    return lambda name: (-math.inf, math.inf)[end] if name in FLOATS else INTEGER_RANGE[name][end]


# Sums run in 64 bits, so that those of float32 do not drift.
SUM = Reducer(
    "sum", Expr.__add__, lambda name: "float64" if name in FLOATS else "int64", lambda _: 0
)
# As a product sums, in its own dtype. Widening would take more time than reading the terms.
NARROW_SUM = Reducer("narrow_sum", Expr.__add__, computing_dtype, lambda _: 0)
MAX = Reducer("max", basic.maximum, computing_dtype, _extreme(0))
MIN = Reducer("min", basic.minimum, computing_dtype, _extreme(-1))


@dataclass(eq=False, repr=False)
class Node:
    """A tensor, or an effect. Sorting by `serial` puts each node after its inputs."""

    inputs: tuple[Node, ...]
    shape: tuple[int, ...]
    dtype: str
    serial: int = field(default_factory=itertools.count().__next__, init=False)

    @property
    def base(self) -> Node:
        """The node whose memory this one sees: itself, unless it is a view."""
        node = self
        while isinstance(node, View):
            node = node.inputs[0]
        return node

    def in_c_order(self) -> Operand:
        """An operand without memory, on which to try a window."""
        return Operand(None, self.dtype, self.shape, row_major(self.shape))


@dataclass(eq=False, repr=False)
class Argument(Node):
    """One of the tensors or numbers that each call brings."""

    position: int


@dataclass(eq=False, repr=False)
class Constant(Node):
    """A literal is compiled into its kernel. Any other can change without compiling again."""

    number: float
    is_literal: bool = False


@dataclass(eq=False, repr=False)
class Positions(Node):
    """Each element's index among `axes`, counted in C order."""

    axes: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Map(Node):
    """`formula` of the inputs, broadcast to this shape and converted to this dtype."""

    formula: Formula


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """The input folded over `axes`, which this shape either keeps as 1 or drops."""

    reducer: Reducer
    axes: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Product(Node):
    """The matrix product of the two inputs, whose leading axes broadcast."""


@dataclass(eq=False, repr=False)
class View(Node):
    """Another window on the input. `window` gives `None` if it needs a C-ordered copy first."""

    window: Callable[[Operand], Operand | None]

    def example(self) -> tuple[Operand, Operand]:
        """The input in C order, and this window on it."""
        seen = self.window(source := self.inputs[0].in_c_order())
        assert seen is not None
        return source, seen


@dataclass(eq=False, repr=False)
class Call(Node):
    """An operator with kernels of its own. Its tensors are its `Result`s.

    `schedule(*inputs, *outputs)` gives the launches; `backward` is as `Operator` describes it.
    One that `is_lazy` gets `None` for each output that nothing reads, and for a missing gradient.
    """

    name: str
    specs: tuple[TensorSpec, ...]
    schedule: Callable[..., Iterable[Launch]]
    backward: Callable[..., Any] | None
    is_lazy: bool = False
    results: list[Result] = field(default_factory=list, init=False)

    def with_results(self) -> Call:
        self.results += [Result((self,), tuple(x.shape), x.dtype_name) for x in self.specs]
        return self


@dataclass(eq=False, repr=False)
class Join(Call):
    """The inputs side by side along `axis`. One that is computed is written straight into place."""

    axis: int = 0


@dataclass(eq=False, repr=False)
class Result(Node):
    """One tensor of the `Call` that is its input."""


@dataclass(eq=False, repr=False)
class Check(Node):
    """Stops the program, before it writes any output, if its input is true anywhere.

    `error(index, value)` makes the exception from the first such index, and `witness` there.
    """

    witness: Node
    error: Callable[[tuple[int, ...], Any], Exception]


def ancestors(roots: Iterable[Node], ends: Container[Node] = ()) -> list[Node]:
    """The roots and all that they are computed from, as far as `ends`, each after its inputs."""
    found = set(roots)
    pending = list(found)
    while pending:
        for each in () if (node := pending.pop()) in ends else node.inputs:
            if each not in found:
                found.add(each)
                pending.append(each)
    return sorted(found, key=lambda node: node.serial)


def dependents(keys: Iterable[Node], roots: Iterable[Node]) -> dict[Node, None]:
    """In order, what the roots are computed from that depends on the keys, and is not one."""
    moving = set(keys)
    found: dict[Node, None] = {}
    for node in ancestors(roots, moving):
        if node not in moving and not moving.isdisjoint(node.inputs):
            moving.add(node)
            found[node] = None
    return found
