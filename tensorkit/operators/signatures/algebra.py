"""Products and logarithms in the truncated tensor algebra, on rows without the leading 1."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tensorkit.core import storage
from tensorkit.core.arrays import Array
from tensorkit.core.spec import TensorSpec
from tensorkit.functional.basic import at_most, mul_add
from tensorkit.functional.expression import Expr, convert
from tensorkit.graph.operator import Operator
from tensorkit.graph.primitives import copied, stored, swapped
from tensorkit.graph.trace import Value
from tensorkit.kernels.kernel import Launch, kernel
from tensorkit.kernels.language import Builder, Tensor, as_index, pieces
from tensorkit.kernels.operand import Operand
from tensorkit.operators.movement import gather
from tensorkit.operators.signatures.words import bracket_matrix, lyndon_places, word_count

__all__ = ["chen", "log_coordinates"]

# A larger product is shared out by the first letter.
_LARGEST_WHOLE = 4096
_TASK_ROWS = 64


def _level(x: Tensor, channels: int, length: int) -> Tensor:
    return x.at(word_count(channels, length - 1))


def _outer(k: Builder, rows: int, columns: int) -> Iterator[tuple[Expr, Expr]]:
    """All pairs of indices. A GPU has too many lanes for a short row, and takes them flat."""
    if k.target.is_gpu:
        for place in k.lanes(rows * columns):
            yield place // columns, place % columns
        return
    for row in k.range(rows):
        for column in k.lanes(columns):
            yield row, column


@kernel
def multiply_words(
    k: Builder,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    top: Expr,
    weight: Expr,
    *,
    channels: int,
    degree: int,
    is_chen: bool,
) -> None:
    """`weight` * a + a b up to level `top`, plus b if it `is_chen`."""
    heads = channels if word_count(channels, degree) > _LARGEST_WHOLE else 1
    for row, head in k.tasks(out.shape[0], heads):
        for length in range(1, degree + 1):
            x, y, result = (_level(each.row(row), channels, length) for each in (a, b, out))
            share = channels**length // heads
            with k.when(length <= top):
                for i in k.lanes(share):
                    scaled = convert(weight, out.dtype) * x[(at := head * share + i)]
                    result[at] = scaled + y[at] if is_chen else scaled
                for cut in range(1, length):
                    rows, columns = channels**cut // heads, channels ** (length - cut)
                    left = _level(a.row(row), channels, cut).at(head * rows)
                    right = _level(b.row(row), channels, length - cut)
                    k.barrier()
                    for u, v in _outer(k, rows, columns):
                        at = head * share + u * columns + v
                        result[at] = mul_add(left[u], right[v], result[at])


@kernel
def contract_words(
    k: Builder,
    grad: Tensor,
    factors: tuple[Tensor, Tensor],
    slopes: tuple[Tensor, Tensor],
    top: Expr,
    weight: Expr,
    *,
    channels: int,
    degree: int,
    is_chen: bool,
) -> None:
    """The adjoint of `multiply_words`."""
    dtype = grad.dtype
    for (row,) in k.tasks(grad.shape[0]):
        g, a, b, da, db = (each.row(row) for each in (grad, *factors, *slopes))
        for i in k.lanes(g.shape[0]):
            da[i] = convert(weight, dtype) * g[i]
        for i in k.lanes(g.shape[0], da.shape[0]):
            da[i] = 0
        for i in k.lanes(db.shape[0]):
            db[i] = g[i] if is_chen else 0
        for length, cut in ((n, cut) for n in range(2, degree + 1) for cut in range(1, n)):
            shape = as_index(channels**cut), as_index(channels ** (length - cut))
            strides = shape[1] * g.strides[0], g.strides[0]
            matrix = replace(_level(g, channels, length), shape=shape, strides=strides)
            x, dx = (_level(each, channels, cut) for each in (a, da))
            y, dy = (_level(each, channels, length - cut) for each in (b, db))
            with k.when(length <= top):
                _add_product(k, dx, matrix, y, is_along=shape[1].data >= k.width)
                _add_product(k, dy, matrix.T, x, is_along=False)


def _add_product(k: Builder, out: Tensor, matrix: Tensor, x: Tensor, *, is_along: bool) -> None:
    """out += matrix @ x. Lanes go down the matrix, unless it `is_along`."""
    k.barrier()
    for i in (k.range if is_along else k.lanes)(matrix.shape[0]):
        total = k.variable(0, out.dtype, per_lane=True)
        for j in (k.lanes if is_along else k.range)(matrix.shape[1]):
            total.value = mul_add(matrix[i, j], x[j], total.value)
        out[i] = out[i] + (k.reduce_lanes(Expr.__add__, total.value) if is_along else total.value)


def _product_backward(grad: Value, a: Value, b: Value, result: Value, **options: Any) -> Any:
    return _contract(grad, a, b, **options)


_multiply = Operator(
    "signature_combine",
    shape=lambda a, b, *, top, weight, channels, degree, is_chen: TensorSpec(
        (a.shape[0], word_count(channels, top)), a.dtype_name
    ),
    kernel=lambda a, b, out, *, top, weight, **form: multiply_words(a, b, out, top, weight, **form),
    backward=_product_backward,
)
_contract = Operator(
    "signature_combine.backward",
    shape=lambda grad, a, b, **options: (a, b),
    kernel=lambda grad, a, b, da, db, *, top, weight, **form: contract_words(
        grad, (a, b), (da, db), top, weight, **form
    ),
)


def chen(a: Value, b: Value, channels: int, degree: int) -> Any:
    """The signatures of paths that are joined, from rows of float32 or float64."""
    return _multiply(a, b, top=degree, weight=1.0, channels=channels, degree=degree, is_chen=True)


def _logarithm(x: Value, channels: int, degree: int) -> Any:
    """x - x x / 2 + x x x / 3 - ..., by Horner's rule. Each factor of x needs one level more."""
    tail = x[:, :channels] * ((-1) ** (degree + 1) / degree)
    for top in range(2, degree + 1):
        power = degree + 1 - top
        form = {"channels": channels, "degree": degree, "is_chen": False}
        tail = _multiply(x, tail, top=top, weight=(-1) ** (power + 1) / power, **form)
    return tail


@functools.lru_cache(maxsize=32)
def _tables(device: str, make: Callable[..., Any], *arguments: Any) -> list[Array]:
    tables = [storage.moved(each, device, "log_signature") for each in make(*arguments)]
    for each in tables:
        each.flags.writeable = False
    return tables


def _tables_for(x: Value, make: Callable[..., Any], *arguments: Any) -> list[Value]:
    trace = x.require_trace("log_signature")
    found = _tables("cuda" if trace.is_on_gpu else "cpu", make, *arguments)
    return [trace.lift(each, "log_signature") for each in found]


@kernel
def multiply_sparse(
    k: Builder, x: Tensor, starts: Tensor, columns: Tensor, values: Tensor, out: Tensor
) -> None:
    """A sparse matrix times `x`, with lanes along the rows of that."""
    count, width = out.shape
    for part, across in k.tasks(pieces(count, _TASK_ROWS), pieces(width, 256)):
        for row in k.range(part * _TASK_ROWS, at_most((part + 1) * _TASK_ROWS, count)):
            span = starts[row], starts[row + 1]
            for i in k.lanes(across * 256, at_most((across + 1) * 256, width)):
                total = k.variable(0, out.dtype)
                for entry in k.range(*span):
                    value = convert(values[entry], out.dtype)
                    total.value = mul_add(value, x[columns[entry], i], total.value)
                out[row, i] = total.value


def _bracketed(x: Value, channels: int, degree: int, is_transposed: bool) -> Any:
    tables = _tables_for(x, bracket_matrix, channels, degree, is_transposed)
    return _sparse(x, *tables, key=(channels, degree, is_transposed))


def _sparse_schedule(*operands: Operand, key: Any) -> Launch:
    return multiply_sparse(*operands)


_sparse: Operator = Operator(
    "log_signature",
    shape=lambda x, starts, columns, values, *, key: x,
    kernel=_sparse_schedule,
    backward=lambda grad, *rest, key: (
        _bracketed(grad, key[0], key[1], not key[2]),
        None,
        None,
        None,
    ),
)


def log_coordinates(x: Value, channels: int, degree: int, basis: str) -> Any:
    """The log-signatures of the signatures in the rows of `x`."""
    (places,) = _tables_for(x, lyndon_places, channels, degree)
    entries = gather(_logarithm(x, channels, degree), places, 1)
    if basis == "words" or degree < 3:
        return entries
    return swapped(_bracketed(stored(copied(swapped(entries))), channels, degree, False))
