"""What a renderer asks about a loop nest: access patterns, and how long a task takes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence

from tensorkit.core.dtypes import INTEGER_RANGE, ITEMSIZE
from tensorkit.functional.basic import at_least, operation_count
from tensorkit.functional.expression import Expr, constant, convert, substitute, walk
from tensorkit.kernels import statements as st

__all__ = [
    "contiguous_start",
    "expressions",
    "folded",
    "lanes_are_independent",
    "split_affine",
    "task_instructions",
    "with_effects_last",
]

_ZERO, _ONE = constant(0, "int64"), constant(1, "int64")
_ACCESS_INSTRUCTIONS = 3
_LOOP_INSTRUCTIONS = 10
# The guess for a loop bound that is only known once the task has loaded it.
_UNKNOWN_BOUND = 16

_INTEGER_OPS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "ne")},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "convert": int},
    "quotient": lambda x, y: abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1),
    "shr": operator.rshift,
    "select": lambda condition, x, y: x if condition else y,
}


def folded(expr: Expr, arguments: Sequence[int]) -> int | None:
    """The value of an integer expression with these arguments, unless it takes more than Python's
    arithmetic to find."""
    if expr.is_float or expr.op not in _INTEGER_OPS:
        return None
    if expr.op == "quotient" and not arguments[1]:
        return None
    if expr.op == "shr" and not 0 <= arguments[1] < 8 * ITEMSIZE[expr.dtype]:
        return None
    value = int(_INTEGER_OPS[expr.op](*arguments))
    return value if value in INTEGER_RANGE[expr.dtype] else None


def split_affine(offset: Expr, index: Expr = st.LANE) -> tuple[Expr, Expr] | None:
    """`offset` as (first, step), where it is first + `index` * step; `None` if it is not so."""
    if offset is index:
        return _ZERO, _ONE
    if not _depends(offset, index):
        return offset, _ZERO
    if offset.op not in ("add", "sub", "mul"):
        return None
    left, right = (split_affine(arg, index) for arg in offset.args)
    if left is None or right is None:
        return None
    if offset.op == "add":
        return left[0] + right[0], left[1] + right[1]
    if offset.op == "sub":
        return left[0] - right[0], left[1] - right[1]
    if not (left[1].is_constant(0) or right[1].is_constant(0)):
        return None
    return left[0] * right[0], left[0] * right[1] + left[1] * right[0]


def _depends(offset: Expr, index: Expr) -> bool:
    return offset.varying if index is st.LANE else any(each is index for each in walk([offset]))


def contiguous_start(offset: Expr, index: Expr = st.LANE) -> Expr | None:
    """`offset` where `index` is 0, if it moves by one element with each step of `index`."""
    affine = split_affine(offset, index)
    return affine[0] if affine is not None and affine[1].is_constant(1) else None


def expressions(statement: st.Statement) -> Iterator[Expr]:
    for value in vars(statement).values():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, Expr):
                yield each


def lanes_are_independent(loop: st.LaneLoop) -> bool:
    """Whether no lane carries a value through `loop`, so that any lane may take any index."""
    inner = list(st.nested(loop.body))
    cells = {each.cell for each in inner if isinstance(each, st.Declare)}
    for each in inner:
        if isinstance(each, st.Read | st.Assign) and each.cell.varying and each.cell not in cells:
            return False
    own = {each.result for each in inner if isinstance(each, st.Load | st.Read)}
    used = walk(expr for each in inner for expr in expressions(each))
    return all(expr.args or not expr.varying or expr in own or expr is st.LANE for expr in used)


def _location(statement: st.Statement) -> object:
    """What a statement reads or changes. Any two tensors may be the same memory."""
    return (
        st.Memory if isinstance(statement, st.Load | st.Store) else getattr(statement, "cell", None)
    )


def with_effects_last(block: st.Block) -> st.Block | None:
    """`block`, reordered to compute everything before it changes anything, if that is the same."""
    reads: st.Block = []
    effects: st.Block = []
    changed: set[object] = set()
    for each in block:
        if isinstance(each, st.Store | st.Assign | st.Refuse):
            effects.append(each)
            changed.add(_location(each))
        elif isinstance(each, st.Read | st.Load) and _location(each) not in changed:
            reads.append(each)
        else:
            return None
    values = [st.Bind(expr, expr) for each in effects for expr in expressions(each)]
    return [*reads, *values, *effects]


def _access_instructions(offset: Expr, lanes: int) -> int:
    if not offset.varying:
        return 1
    return 2 * lanes if contiguous_start(offset) is None else _ACCESS_INSTRUCTIONS


def task_instructions(phase: st.Phase) -> Expr:
    """About how many instructions the first task of `phase` runs, from the parameters alone."""
    starts = dict.fromkeys(phase.indices, _ZERO)
    counted: set[Expr] = set()

    def at_start(expr: Expr) -> Expr:
        def replace(leaf: Expr) -> Expr:
            if leaf.op in ("constant", "parameter"):
                return leaf
            return starts[leaf] if leaf in starts else convert(_UNKNOWN_BOUND, leaf.dtype)

        return substitute(expr, replace)

    def of_block(block: st.Block, vectors: int) -> Expr:
        total, straight = constant(0, "float64"), 0
        for statement in block:
            # Most of the arithmetic on an address is done before its loop.
            offset = getattr(statement, "offset", None)
            computed = (each for each in expressions(statement) if each is not offset)
            straight += operation_count(computed, counted)
            if offset is not None:
                straight += _access_instructions(offset, phase.lanes)
            elif isinstance(statement, st.When):
                total += at_start(statement.condition) * of_block(statement.body, vectors)
            elif isinstance(statement, st.Loop | st.LaneLoop):
                straight += _LOOP_INSTRUCTIONS
                start = at_start(statement.start)
                length = at_least(at_start(statement.stop) - start, 0)
                if isinstance(statement, st.Loop):
                    starts[statement.index] = start
                    total += length / at_start(statement.step) * of_block(statement.body, vectors)
                else:
                    total += length / phase.width * of_block(statement.body, phase.unroll)
        return total + straight * vectors

    return of_block(phase.body, 1)
