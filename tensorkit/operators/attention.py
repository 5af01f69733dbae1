"""Scaled dot-product attention, which never stores the weights of all pairs of steps.

Each lane has one step of its own side, and meets the steps of the other side a few at a time, so
no sum crosses the lanes. The gradient goes once from each side.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkit.core.dtypes import ITEMSIZE, computing_dtype, float_dtype, promote
from tensorkit.core.errors import DTypeError
from tensorkit.core.spec import TensorSpec
from tensorkit.functional.basic import at_least, at_most, mul_add
from tensorkit.functional.exponential import exp_of_negative
from tensorkit.functional.expression import Expr, convert, select
from tensorkit.graph import primitives
from tensorkit.graph.function import Function
from tensorkit.graph.operator import Operator
from tensorkit.graph.trace import Value, windowed
from tensorkit.kernels.kernel import Launch, kernel
from tensorkit.kernels.lanes import Transposer, per_lane
from tensorkit.kernels.language import Builder, Tensor, as_index, pieces
from tensorkit.kernels.operand import Operand
from tensorkit.operators.lengths import checked_lengths, whole_lengths
from tensorkit.operators.ragged import as_lengths

__all__ = ["attention"]

MAX_WIDTH = 1024
# For one tensor of a task's own steps, of which it holds up to five.
_OWN_BYTES = 40 * 1024


def _tile(k: Builder) -> tuple[int, int]:
    """The vectors of a task's own steps, and how many other steps they meet at once."""
    return (2, 6) if k.target.is_native and k.target.registers < 32 else (1, 8)


@dataclass
class _Side:
    """A task's own steps of one head: queries or, if not `is_query`, keys."""

    k: Builder
    dtype: str
    widths: tuple[int, int]
    is_causal: bool
    is_query: bool
    batch: Expr
    head: Expr
    first: Expr
    # Those of this side and of the other.
    lengths: list[Expr]
    mask: Sequence[Tensor]

    def __post_init__(self) -> None:
        self._transposer = Transposer(self.k, max(self.widths), self.dtype)
        self.step = self.first + self.k.lane
        self._narrow = convert(self.step, "int32")
        self.is_real = self._narrow < convert(self.lengths[0], "int32")

    def zeros(self, width: int) -> Tensor:
        own = per_lane(self.k, width, self.dtype)
        for i in self.k.range(width):
            own[i] = 0
        return own

    def load(self, x: Tensor, width: int) -> Tensor:
        """Lanes past the end repeat the last real step."""
        k, own = self.k, per_lane(self.k, width, self.dtype)
        for lane in k.range(k.width):
            row = x.row(self.batch, at_most(self.first + lane, self.lengths[0] - 1), self.head)
            for i in k.lanes(width):
                self._transposer.rows[lane, i] = row[i]
        self._transposer.to_lanes(width, own.__setitem__)
        return own

    def store(self, own: Tensor, x: Tensor, width: int, factor: Any = 1) -> None:
        k = self.k
        for i in k.range(width):
            own[i] = select(self.is_real, own[i] * factor, 0)
        self._transposer.to_rows(own, width)
        for lane in k.range(at_most(x.shape[1] - self.first, k.width)):
            for i in k.lanes(width):
                x[self.batch, self.first + lane, self.head, i] = self._transposer.rows[lane, i]

    def others(self) -> Iterator[tuple[list[Expr], list[Expr]]]:
        """A loop over a few steps of the other side, and whether each lane may see them."""
        k, (own, count) = self.k, self.lengths
        start, stop = as_index(0), select(self.first < own, count, 0)
        if self.is_causal and self.is_query:
            stop = at_most(stop, self.first + k.width)
        elif self.is_causal:
            start = self.first
        _, at_once = _tile(k)
        for first in k.range(start, stop, at_once):
            steps, allowed = [at_most(first + i, count - 1) for i in range(at_once)], []
            for i, step in enumerate(steps):
                is_seen, other = first + i < count, convert(step, "int32")
                if self.is_causal:
                    is_seen &= other <= self._narrow if self.is_query else other >= self._narrow
                for mask in self.mask:
                    pair = (at_most(self.step, own - 1), step)[:: 1 if self.is_query else -1]
                    is_seen &= mask[self.batch, self.head, *pair]
                allowed.append(is_seen)
            yield steps, allowed

    def dots(self, own: Tensor, x: Tensor, steps: list[Expr], width: int) -> list[Expr]:
        k, rows = self.k, [x.row(self.batch, step, self.head) for step in steps]
        totals = [k.variable(0, self.dtype, per_lane=True) for _ in rows]
        for i in k.range(width):
            mine = own[i]
            for total, row in zip(totals, rows, strict=True):
                total.value = mul_add(mine, row[i], total.value)
        return [total.value for total in totals]

    def scores(self, own: Tensor, x: Tensor, steps: list[Expr]) -> list[Expr]:
        """The same bits from either side, which the gradient needs where they are large."""
        return [each * self.widths[0] ** -0.5 for each in self.dots(own, x, steps, self.widths[0])]

    def add(
        self,
        own: Tensor,
        weights: list[Expr],
        x: Tensor,
        steps: list[Expr],
        width: int,
        kept: Any = 1,
    ) -> None:
        """own = own * kept + the weighted sum of these steps of `x`."""
        rows = [x.row(self.batch, step, self.head) for step in steps]
        kept, *weights = (self.k.variable(each, self.dtype).value for each in (kept, *weights))
        for i in self.k.range(width):
            total = own[i] * kept
            for weight, row in zip(weights, rows, strict=True):
                total = mul_add(weight, row[i], total)
            own[i] = total


def _sides(
    k: Builder, pair: Sequence[Tensor], lengths: Sequence[Tensor], mask: Any, **form: Any
) -> Iterator[_Side]:
    """A phase, for the queries and keys in `pair`."""
    order = slice(None, None, 1 if form["is_query"] else -1)
    (batches, steps, heads, _), dtype = pair[order][0].shape, pair[0].dtype
    fitting = _OWN_BYTES // (max(form["widths"]) * ITEMSIZE[dtype])
    lanes = min(_tile(k)[0] * k.target.lanes(dtype), 1 << fitting.bit_length() - 1)
    for batch, head, part in k.tasks(batches, heads, pieces(steps, lanes), lanes=lanes):
        counts = [
            at_most(at_least(as_index(each[batch]), 1), x.shape[1])
            for each, x in zip(lengths, pair, strict=True)
        ]
        yield _Side(
            k,
            dtype,
            batch=batch,
            head=head,
            first=part * lanes,
            lengths=counts[order],
            mask=mask,
            **form,
        )


@kernel
def attend(k: Builder, *tensors: Any, **form: Any) -> None:
    """The largest score so far is taken out of the weights, which then never overflow. `shifts`
    gets that score and the factor that makes their sum 1, and has room for all lanes."""
    (query, key, value), lengths, mask, out, shifts = tensors
    (depth, width), lowest = form["widths"], float(np.finfo(out.dtype).min)
    for side in _sides(k, (query, key), lengths, mask, is_query=True, **form):
        own, sums = side.load(query, depth), side.zeros(width)
        largest, total = (k.variable(each, out.dtype, per_lane=True) for each in (lowest, 0))
        for steps, allowed in side.others():
            pairs = zip(allowed, side.scores(own, key, steps), strict=True)
            scores, before = [select(*pair, -math.inf) for pair in pairs], largest.value
            largest.value = shift = functools.reduce(at_least, scores, before)
            kept, *weights = (exp_of_negative(each - shift) for each in (before, *scores))
            total.value = sum(weights, total.value * kept)
            side.add(sums, weights, value, steps, width, kept)
        factor = 1 / select(total.value == 0, 1, total.value)
        for i, each in enumerate((largest.value, factor)):
            shifts[i, side.batch, side.head, side.step] = each
        side.store(sums, out, width, factor)


@kernel
def attend_backward(k: Builder, *tensors: Any, **form: Any) -> None:
    """`means` is for each query's weighted mean of the slopes of its weights."""
    (query, key, value), lengths, mask, (grad, out, shifts, means), slopes = tensors
    depth, width = form["widths"]
    for is_query in (True, False):
        (first, second), (keys, values) = ((query, grad), (key, value))[:: 1 if is_query else -1]
        for side in _sides(k, (query, key), lengths, mask, is_query=is_query, **form):
            own, carried = side.load(first, depth), side.load(second, width)
            rows = shifts.row(0), shifts.row(1), means
            shift, factor, mean = (each.row(side.batch, side.head) for each in rows)
            sums, spare = (
                side.zeros(depth),
                side.load(out, width) if is_query else side.zeros(width),
            )
            if is_query:
                total = k.variable(0, out.dtype, per_lane=True)
                for i in k.range(width):
                    total.value = mul_add(carried[i], spare[i], total.value)
                mean[side.step] = total.value
            for steps, allowed in side.others():
                queries = [side.step if is_query else step for step in steps]
                scores = zip(allowed, side.scores(own, keys, steps), queries, strict=True)
                weights = [
                    k.variable(
                        select(is_seen, exp_of_negative(score - shift[i]) * factor[i], 0)
                    ).value
                    for is_seen, score, i in scores
                ]
                parts = zip(weights, side.dots(carried, values, steps, width), queries, strict=True)
                side.add(sums, [p * (dp - mean[i]) for p, dp, i in parts], keys, steps, depth)
                if not is_query:
                    side.add(spare, weights, values, steps, width)
            side.store(sums, slopes[not is_query], depth, depth**-0.5)
            if not is_query:
                side.store(spare, slopes[2], width)


def _results(query: TensorSpec, key: Any, value: TensorSpec, *rest: Any, is_causal: bool) -> Any:
    (batch, steps, heads, _), dtype = query.shape, query.dtype_name
    room = -(-steps // 32) * 32
    return TensorSpec((batch, steps, heads, value.shape[-1]), dtype), TensorSpec(
        (2, batch, heads, room), dtype
    )


def _roles(inputs: Sequence[Operand], is_causal: bool) -> tuple[Any, dict[str, Any]]:
    widths = inputs[0].shape[-1], inputs[2].shape[-1]
    return (inputs[:3], inputs[3:5], inputs[5:]), {"widths": widths, "is_causal": is_causal}


def _forward(*operands: Operand, is_causal: bool) -> Launch:
    inputs, form = _roles(operands[:-2], is_causal)
    return attend(*inputs, *operands[-2:], **form)


def _backward(*operands: Operand, is_causal: bool) -> Launch:
    inputs, form = _roles(operands[3:-3], is_causal)
    means = Operand.temporary(operands[2].shape[1:], operands[2].dtype)
    return attend_backward(*inputs, (*operands[:3], means), operands[-3:], **form)


def _gradients(grads: Any, *values: Any, is_causal: bool) -> Any:
    *inputs, results = values
    return *_slopes(grads[0], *results, *inputs, is_causal=is_causal), *[None] * len(inputs[3:])


_attend = Operator("attention", shape=_results, kernel=_forward, backward=_gradients)
_slopes = Operator(
    "attention.backward", shape=lambda *specs, is_causal: specs[3:6], kernel=_backward
)


def _build(*values: Value, is_causal: bool, given: tuple[str, ...]) -> Any:
    (query, key, value), extra = values[:3], dict(zip(given, values[3:], strict=True))
    shapes = q, k, v = [each.node.shape for each in values[:3]]
    if {len(each) for each in shapes} != {4} or (q[0], *q[2:]) != (k[0], *k[2:]) or k[:3] != v[:3]:
        raise ValueError(
            f"attention: got query {q}, key {k} and value {v}; each is (batch, steps, heads, "
            "width), with the same steps in key and value, and the same width in query and key"
        )
    if not (k[1] and 0 < min(k[3], v[3]) <= max(k[3], v[3]) <= MAX_WIDTH):
        raise ValueError(
            f"attention: got key {k} and value {v}; they need a step, and widths from 1 to "
            f"{MAX_WIDTH}"
        )
    if "lengths" in extra and "key_lengths" not in extra and q[1] == k[1]:
        extra["key_lengths"] = extra["lengths"]
    lengths = [
        checked_lengths("attention", extra[name], x.shape) if name in extra else whole_lengths(x)
        for name, x in (("lengths", query), ("key_lengths", key))
    ]
    masks = [extra["mask"]] if "mask" in extra else []
    if masks and masks[0].node.dtype != "bool":
        raise DTypeError(f"attention: the mask must be bool, not {masks[0].node.dtype}")
    masks = [_spread(each, (q[0], q[2], q[1], k[1])) for each in masks]
    dtype = promote(float_dtype(each.node.dtype) for each in values[:3])
    wide = [primitives.convert(each, computing_dtype(dtype)) for each in (query, key, value)]
    return primitives.convert(_attend(*wide, *lengths, *masks, is_causal=is_causal)[0], dtype)


def _spread(mask: Value, shape: tuple[int, ...]) -> Value:
    """Broadcast by its strides, and so not stored."""
    primitives.broadcast(mask, shape, "attention")
    return windowed(mask, lambda operand: operand.broadcast_to(shape))


_attention = Function("attention", _build)


def attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    causal: bool = False,
    lengths: Any = None,
    key_lengths: Any = None,
    mask: Any = None,
    out: Any = None,
) -> Any:
    """softmax(query . key / sqrt(width)) @ value, for tensors of (batch, steps, heads, width).

    `lengths` are those of the queries and, if they have as many steps and no `key_lengths`, of the
    keys. If it is `causal`, no query sees a later step. `mask` broadcasts to (batch, heads,
    queries, keys), and is true where a query may look. One that sees nothing gives zeros.

    >>> x = np.array([1.0, 3.0]).reshape(1, 2, 1, 1)
    >>> attention(0 * x, x, x, causal=True).ravel()
    array([1., 2.])
    """
    named = {"lengths": lengths, "key_lengths": key_lengths}
    extra = {name: as_lengths("attention", x) for name, x in named.items() if x is not None}
    extra |= {} if mask is None else {"mask": mask}
    options = {"is_causal": bool(causal), "given": tuple(extra)}
    return _attention(query, key, value, *extra.values(), out=out, **options)
