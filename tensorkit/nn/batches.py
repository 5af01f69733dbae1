"""Going through a data set in batches, with many batches in one native call."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from tensorkit.core import storage
from tensorkit.core.arrays import Array
from tensorkit.core.backend import Backend
from tensorkit.core.spec import TensorSpec
from tensorkit.core.views import unwrap
from tensorkit.functional.basic import at_most
from tensorkit.functional.expression import Expr
from tensorkit.graph import primitives
from tensorkit.graph.function import remember
from tensorkit.graph.routine import Routine, Variant
from tensorkit.graph.trace import Value
from tensorkit.kernels.kernel import Launch, kernel
from tensorkit.kernels.language import Builder, Tensor, pieces
from tensorkit.kernels.operand import Operand, merge_axes
from tensorkit.nn.data import Samples
from tensorkit.nn.parameter import Store, read, write

__all__ = ["Rows", "Sweep"]

# How long a native call may last, in seconds, before Python shows progress and takes Ctrl-C.
_SLICE = 0.05
_GROWTH = 16


def _copy_row(k: Builder, source: Tensor, target: Tensor) -> None:
    if not source.ndim:
        target[()] = source[()]
        return
    for i in (k.lanes if source.ndim == 1 else k.range)(source.shape[0]):
        _copy_row(k, source.row(i), target.row(i))


@kernel
def gather_batch(
    k: Builder,
    stride: Expr,
    number: Tensor,
    order: Tensor,
    columns: list[tuple[Tensor, Tensor]],
    tables: list[tuple[Tensor, Tensor]],
) -> None:
    """The rows of batch `number` from each of the `columns`, and its entry of each table."""
    size, step = columns[0][1].shape[0], 1 if k.target.is_gpu else 8
    lanes = 128 if k.target.is_gpu else k.target.lanes(columns[0][1].dtype)
    for (part,) in k.tasks(pieces(size, step), lanes=lanes):
        batch = number[()]
        for i in k.range(part * step, at_most((part + 1) * step, size)):
            row = order[batch * stride + i]
            for source, target in columns:
                _copy_row(k, source.row(row), target.row(i))
        with k.when(part == 0):
            for table, entry in tables:
                entry[()] = table[batch]


def _paired(source: Operand, target: Operand) -> tuple[Operand, ...]:
    pair = merge_axes([source, target], [[0], range(1, source.ndim)])
    return tuple(each[:, 0] if each.shape[1:] == (1,) else each for each in pair)


class Rows:
    """Some rows of `samples`, which are on one device."""

    def __init__(self, samples: Samples, indices: Array) -> None:
        self.samples, self.indices, self.count = samples, indices, len(indices)
        self.columns = samples.columns
        self.order = storage.allocate([self.count], "int64", storage.device_of(samples.x))
        write(self.order, indices)


class Sweep:
    """Runs `body(state, batch)` on each batch of some rows. It gives a number, of which the sweep
    keeps the total, and the state's new values. After the batch come its entries of any tables.

    The inputs come as `dtype`, if that is given. `identity` is as for a `Routine`.
    """

    def __init__(
        self,
        name: str,
        body: Callable[..., tuple[Value | None, Mapping[Any, Value]]],
        state: Mapping[Any, Any],
        dtype: str | None,
        device: str,
        identity: Hashable | None,
    ) -> None:
        self._name, self._body, self._dtype, self._identity = name, body, dtype, identity
        specs = {"batch": TensorSpec((), "int64"), "total": TensorSpec((), "float64")}
        self._counters = Store(specs, device)
        self._state = {**state, **self._counters.views}
        self._total = unwrap(self._counters.views["total"])
        self._routines: dict[Hashable, Routine] = {}
        self._paces: dict[int, int] = {}

    def variant(self, rows: Rows, size: int, stride: int, *tables: Array) -> Variant:
        """The program for batches of `size` rows, which start `stride` apart."""
        count, form = len(rows.columns), rows.samples.form
        dtype = None if rows.samples.skipped else self._dtype

        def schedule(number: Operand, order: Operand, *operands: Operand) -> Iterator[Launch]:
            half = len(operands) // 2
            pairs = list(zip(operands[:half], operands[half:], strict=True))
            columns = [_paired(*each) for each in pairs[:count]]
            yield gather_batch(stride, number, order, columns, pairs[count:])

        def build(state: Mapping[Any, Value], order: Value, *sources: Value) -> Any:
            specs = [TensorSpec((size, *x.shape[1:]), x.dtype) for x in sources[:count]]
            specs[0] = TensorSpec(specs[0].shape, dtype or specs[0].dtype)
            specs += [TensorSpec((), table.dtype) for table in sources[count:]]
            batch = primitives.call("batch", [state["batch"], order, *sources], specs, schedule)
            counters = {"batch": state["batch"] + 1}
            number, updates = self._body(state, Samples.of(form, batch[:count]), *batch[count:])
            if number is not None:
                counters["total"] = state["total"] + number
            return [], {**updates, **counters}

        if (routine := self._routines.get(key := (size, stride, form))) is None:
            routine = Routine(
                self._name, build, self._state, self._identity and (self._identity, key)
            )
            remember(self._routines, key, routine)
        # Only strides matter to the gather, so one plan serves any number of rows.
        return routine.variant(tuple(each[:2] for each in (rows.order, *rows.columns, *tables)))

    def over(self, rows: Rows, batch_size: int, *tables: Array) -> Callable[..., float]:
        """What runs the sweep and gives its total. It takes a function to tell of its progress."""
        size, inputs = min(batch_size, rows.count), (rows.order, *rows.columns, *tables)
        whole, rest = divmod(rows.count, size)
        full = self.variant(rows, size, size, *tables)
        short = self.variant(rows, rest, size, *tables) if rest else None

        def run(advance: Callable[[float], None] | None = None) -> float:
            self._counters.set_zero()
            left = whole
            while left > (times := self._paces.get(size, 1)):
                self._timed(full, inputs, size, times)
                left -= times
                if advance:
                    advance(times * size / rows.count)
            full.run(inputs, (), left)
            if short:
                short.run(inputs)
            return float(read(self._total))

        return run

    def _timed(self, variant: Variant, inputs: tuple[Array, ...], size: int, times: int) -> None:
        start = time.perf_counter()
        variant.run(inputs, (), times)
        Backend().synchronize()
        share = _SLICE / max(time.perf_counter() - start, _SLICE / _GROWTH)
        self._paces[size] = max(1, int(times * share))
