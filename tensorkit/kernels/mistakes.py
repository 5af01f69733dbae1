"""Finds the mistakes in a user's kernel that would give wrong values rather than an error."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from tensorkit.functional.expression import Expr, walk
from tensorkit.kernels import statements as st

__all__ = ["require_own_elements", "require_same_round"]

# The fields in which a statement holds the leaves that it makes.
_MADE = ("result", "results", "index", "base", "left", "right")


def require_same_round(first: st.Block, second: st.Block) -> None:
    """Both are recordings of one loop's body. They differ if Python carried something over."""
    if _outline(first) != _outline(second):
        raise ValueError(
            "kernel: a Python variable carries a value from one round of a loop to the next, or "
            "outside the block that made it, but a body is only recorded, not repeated; keep it in "
            "a k.variable, or compute it from the loop's index"
        )


def _outline(block: st.Block) -> list[Hashable]:
    """What `block` makes goes by its place, and what it takes from outside by its identity."""
    numbers: dict[Any, int] = {}
    lines: list[Hashable] = []

    def token(value: Any) -> Hashable:
        if isinstance(value, list):
            return tuple(map(token, value))
        for expr in walk([value], numbers) if isinstance(value, Expr) else ():
            if expr.args or expr.op == "constant":
                numbers[expr] = len(numbers)
                parts = (numbers.get(each, id(each)) for each in expr.args)
                lines.append((expr.op, expr.dtype, repr(expr.data), *parts))
        is_object = isinstance(value, Expr | st.Memory | st.Cell)
        return numbers.get(value, id(value)) if is_object else value

    for statement in st.nested(block):
        fields = vars(statement)
        own = {st.Declare: ("cell",), st.Scratch: ("memory",)}.get(type(statement), _MADE)
        for made in (fields[name] for name in own if name in fields):
            for each in made if isinstance(made, list) else [made]:
                numbers[each] = len(numbers)
        tokens = [len(x) if name == "body" else token(x) for name, x in fields.items()]
        lines.append((type(statement), *tokens))
    return lines


def require_own_elements(name: str, phase: st.Phase) -> None:
    """Raises if several tasks certainly store to one element."""
    for number, (index, extent) in enumerate(zip(phase.indices, phase.extents, strict=True)):
        if not extent.is_constant(1) and _stores_regardless(phase.body, {index}):
            raise ValueError(
                f"{name}: a store does not depend on index {number} of k.tasks, so tasks that run "
                "at once would write one element; give each its own, and add them up afterwards"
            )


def _stores_regardless(block: st.Block, moving: set[Expr]) -> bool:
    """`moving` has the leaves that may differ between the tasks, and gains those of `block`."""

    def moves(*values: Expr) -> bool:
        return any(
            each in moving or each.op in ("variable", "reduced", "column") for each in walk(values)
        )

    for each in block:
        if isinstance(each, st.Load | st.Store):
            is_own = each.memory.address.op == "scratch" or moves(each.offset)
            if isinstance(each, st.Load) and is_own:
                moving.add(each.result)
            elif isinstance(each, st.Store) and not is_own:
                return True
        elif isinstance(each, st.When | st.Loop | st.LaneLoop):
            guards = [each.condition] if isinstance(each, st.When) else [each.start, each.stop]
            if not moves(*guards) and _stores_regardless(each.body, moving):
                return True
    return False
