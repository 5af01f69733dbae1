"""Which statements of a task may share one loop over its lanes, for the C compiler to vectorise."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tensorkit.functional.expression import Expr, walk
from tensorkit.kernels import statements as st
from tensorkit.kernels.analysis import expressions, split_affine

__all__ = ["Run", "in_runs"]


@dataclass(eq=False)
class Run(st.Statement):
    """Each lane goes through all of `body` on its own. Then `stores` follow, each for all lanes.

    `kept` has the results that are used after `body`. One that `has_branches` may first be done as
    if no value were rare, since it changes nothing and has no address that depends on a value.
    """

    body: st.Block = field(default_factory=list)
    stores: list[st.Store] = field(default_factory=list)
    kept: list[Expr] = field(default_factory=list)
    has_branches: bool = False
    is_repeatable: bool = True

    def add(self, statement: st.Statement) -> bool:
        """Takes `statement` into its body, if it can."""
        is_repeatable = _is_repeatable(statement)
        has_branches = self.has_branches or (is_repeatable and _has_branches(statement))
        is_repeatable &= self.is_repeatable
        if has_branches and not is_repeatable:
            return False
        self.has_branches, self.is_repeatable = has_branches, is_repeatable
        self.body.append(statement)
        return True


def _has_branches(statement: st.Statement) -> bool:
    return any(each.op == "branch" for each in walk(expressions(statement)))


def _is_repeatable(statement: st.Statement) -> bool:
    if isinstance(statement, st.Load):
        return split_affine(statement.offset) is not None
    return not isinstance(statement, st.Assign | st.Refuse)


def _varies(statement: st.Statement) -> bool:
    match statement:
        case st.Load(offset=x) | st.Store(offset=x) | st.Refuse(condition=x) | st.Bind(result=x):
            return x.varying
        case st.Declare(cell) | st.Assign(cell) | st.Read(cell=cell):
            return cell.varying
    return False


def _with_values_first(block: st.Block) -> Iterator[st.Statement]:
    """What a lane stores, or assigns with a branch, is bound to a name before that."""
    for each in block:
        needs_name = isinstance(each, st.Store) or (
            isinstance(each, st.Assign) and _has_branches(each)
        )
        if needs_name and isinstance(each, st.Store | st.Assign) and _varies(each):
            name = Expr("bound", each.value.dtype, varying=True)
            yield from (st.Bind(name, each.value), replace(each, value=name))
        else:
            yield each


def in_runs(block: st.Block) -> st.Block:
    """`block`, with a `Run` in the place of the statements that each lane does on its own."""
    parts: st.Block = []
    run = Run()
    for each in _with_values_first(block):
        # Reading waits for the stores before it, and anything for a refusal.
        is_reading = isinstance(each, st.Load | st.Read | st.Declare)
        is_closed = (run.stores and not isinstance(each, st.Bind | st.Store)) or (
            run.body and isinstance(run.body[-1], st.Refuse)
        )
        if is_closed or not (is_reading or _varies(each)):
            parts.append(run)
            run = Run()
        if not _varies(each):
            parts.append(each)
        elif isinstance(each, st.Store):
            run.stores.append(each)
        elif not run.add(each):
            parts.append(run)
            (run := Run()).add(each)
    parts = [x for x in [*parts, run] if not isinstance(x, Run) or x.body or x.stores]
    _find_kept(parts)
    return parts


def _find_kept(parts: st.Block) -> None:
    used: set[Expr] = set()

    def use(block: st.Block) -> None:
        used.update(list(walk((x for each in st.nested(block) for x in expressions(each)), used)))

    for part in reversed(parts):
        if isinstance(part, Run):
            use([*part.stores])
            results = (x.result for x in part.body if isinstance(x, st.Load | st.Read | st.Bind))
            part.kept = [each for each in results if each in used]
        use(part.body if isinstance(part, Run) else [part])
