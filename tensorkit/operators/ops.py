"""`Ops`: the table of scalar ops and reductions, and its typed forms."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from tensorkit.core.dtypes import DTypeLike, dtype_name, kind_rank, numpy_dtype
from tensorkit.core.errors import DTypeError
from tensorkit.functional.table import OPS
from tensorkit.graph import primitives
from tensorkit.graph.function import Function
from tensorkit.graph.operator import ScalarOp
from tensorkit.graph.trace import Value
from tensorkit.operators import reductions
from tensorkit.operators.scalar import SCALAR_OPS

__all__ = ["Ops", "OpsTable"]

_CAMEL_CASE = {
    "reluBack": "relu_back",
    "preluBack": "prelu_back",
    "sumReduce": "sum_reduce",
    "maxReduce": "max_reduce",
    "minReduce": "min_reduce",
}


class OpsTable:
    """Each op as an attribute. It works on numbers, on tensors and inside `tk.compile`.

    `Ops.tanh(x)` takes its type from its arguments. `Ops["float64"]` is the typed table: it
    converts Python numbers, refuses tensors of another dtype, and has its scalar type as `Single`.

    >>> Ops.clip(-3.0, 2.0), Ops["float32"].div(1, 3)
    (-2.0, np.float32(0.33333334))
    """

    def __init__(self, ops: Mapping[str, Function], dtype: str | None = None) -> None:
        self._ops, self._dtype = ops, dtype
        vars(self).update(ops)
        vars(self).update({camel: ops[snake] for camel, snake in _CAMEL_CASE.items()})
        if dtype is not None:
            self.Single = numpy_dtype(dtype).type

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Ops has no entry {name!r}")

    def __getitem__(self, dtype: DTypeLike) -> OpsTable:
        return _typed_table(dtype_name(dtype, "Ops"))

    def __iter__(self) -> Iterator[str]:
        """The names of the ops, in snake case."""
        return iter(self._ops)

    def __reduce__(self) -> Any:
        return "Ops" if self._dtype is None else (_typed_table, (self._dtype,))

    def __repr__(self) -> str:
        return "Ops" if self._dtype is None else f"Ops[{self._dtype!r}]"


_UNTYPED: dict[str, Function] = {formula.name: SCALAR_OPS[formula.name] for formula in OPS} | {
    op.name: op for op in (reductions.sum_reduce, reductions.max_reduce, reductions.min_reduce)
}
Ops = OpsTable(_UNTYPED)
for _name, _op in _UNTYPED.items():
    # Where pickle finds it.
    vars(_op).update(__module__=__name__, __qualname__=f"Ops.{_name}")


@functools.cache
def _typed_table(dtype: str) -> OpsTable:
    return OpsTable({name: _typed(op, dtype) for name, op in _UNTYPED.items()}, dtype)


def _typed(op: Function, dtype: str) -> Function:
    name = f"Ops[{dtype!r}].{op.name}"

    def admit(x: Value) -> Value:
        if x.number is None and x.dtype.name != dtype:
            raise DTypeError(
                f"{name}: takes only {dtype}, not {x.dtype.name}; convert with tk.cast"
            )
        if isinstance(x.number, float) and kind_rank(dtype) < kind_rank("float64"):
            raise DTypeError(f"{name}: takes only {dtype}, so it cannot take a Python float")
        return primitives.convert(x, dtype, name)

    @functools.wraps(op, updated=())
    def build(*inputs: Value, **options: Any) -> Any:
        return op(*map(admit, inputs), **options)

    typed = ScalarOp(op.formula, build) if isinstance(op, ScalarOp) else Function(name, build)
    vars(typed)["__reduce__"] = lambda: (getattr, (_typed_table(dtype), op.name))
    return typed
