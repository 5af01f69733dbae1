"""The signature operators as users call them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkit.core.arguments import integer
from tensorkit.core.arrays import Array
from tensorkit.core.dtypes import computing_dtype, float_dtype, promote
from tensorkit.core.nesting import flatten
from tensorkit.core.shape import broadcast_shapes
from tensorkit.graph.function import Function
from tensorkit.graph.gradient import gradients
from tensorkit.graph.primitives import aliased, broadcast, convert
from tensorkit.graph.trace import Value
from tensorkit.operators.lengths import checked_lengths
from tensorkit.operators.paths import asks_for_float64, check_path, finite_time, transformed_shape
from tensorkit.operators.ragged import as_lengths, over_series, padded, refuse_out, series_of
from tensorkit.operators.signatures.algebra import chen, log_coordinates
from tensorkit.operators.signatures.blocks import Form
from tensorkit.operators.signatures.windows import Windows, signatures
from tensorkit.operators.signatures.words import largest_block, lyndon_count, word_count

__all__ = [
    "Request",
    "check_basis",
    "log_signature",
    "log_signature_backprop",
    "log_signature_length",
    "signature",
    "signature_backprop",
    "signature_combine",
    "signature_combine_backprop",
    "signature_length",
]

MAX_DEGREE = 32
MAX_CHANNELS = 4096
# In numbers: of one signature, and of all that a call gives.
MAX_WORDS, MAX_NUMBERS = 2**28, 2**34
MAX_DYADIC = 20
_LONGEST = 2**31 - 1
# In Lyndon words that are anagrams, for each set of which the brackets need a dense matrix.
MAX_ANAGRAMS = 1024


def _degree(operation: str, degree: Any) -> int:
    if (number := integer(degree, operation, "the degree", minimum=1)) > MAX_DEGREE:
        raise ValueError(f"{operation}: the degree must be at most {MAX_DEGREE}, not {number}")
    return number


def check_basis(operation: str, basis: Any) -> str:
    if basis not in ("words", "brackets"):
        raise ValueError(f"{operation}: the basis is 'words' or 'brackets', not {basis!r}")
    return str(basis)


def _channels(operation: str, dimension: Any, time_aug: bool, lead_lag: bool) -> int:
    dimension = integer(dimension, operation, "the dimension", minimum=1)
    return transformed_shape(1, dimension, time_aug, lead_lag)[1]


def _require_room(operation: str, channels: int, degree: int, count: int) -> None:
    words = word_count(channels, degree)
    if words > MAX_WORDS or count * words > MAX_NUMBERS or channels > MAX_CHANNELS:
        raise ValueError(
            f"{operation}: {channels} channels at degree {degree} give signatures of {words:,} "
            f"numbers, and {count * words:,} in all; the limits are {MAX_CHANNELS} channels, "
            f"{MAX_WORDS:,} numbers each and {MAX_NUMBERS:,} in all"
        )


@dataclass(frozen=True)
class Request:
    """The options of a call, once checked. With a `basis` it asks for the logarithm."""

    operation: str
    degree: int
    basis: str | None
    time_aug: bool
    lead_lag: bool
    basepoint: bool
    prefixes: bool
    window: int | None
    step: int | None
    dyadic: int | None

    @classmethod
    def of(cls, operation: str, degree: Any, basis: Any, *options: Any) -> Request:
        *flags, window, step, dyadic = options
        if operation.startswith("log_signature"):
            check_basis(operation, basis)
        named = ("window", window, 2), ("step", step, 1), ("dyadic", dyadic, 1)
        sizes = [None if x is None else integer(x, operation, n, minimum=m) for n, x, m in named]
        window, step, dyadic = sizes = [x and min(x, _LONGEST) for x in sizes]
        if bool(flags[-1]) + bool(window) + bool(dyadic) > 1 or (step and not window):
            raise ValueError(
                f"{operation}: takes one of prefixes, window (with step) and dyadic, but got "
                f"prefixes={flags[-1]}, window={window}, step={step} and dyadic={dyadic}"
            )
        if dyadic and dyadic > MAX_DYADIC:
            raise ValueError(f"{operation}: dyadic must be at most {MAX_DYADIC}, not {dyadic}")
        fields: list[Any] = [*map(bool, flags), *sizes]
        return cls(operation, _degree(operation, degree), basis, *fields)

    def counts(self, points: Any) -> Any:
        """How many results a series of so many points has, if that depends on them."""
        if self.window:
            return (points + self.basepoint - self.window) // (self.step or 1) + 1
        return points if self.prefixes else None

    def result(self, path: Value, end_time: Value, lengths: list[Value], dtype: str) -> Any:
        name, (points, dimension) = self.operation, check_path(self.operation, path.spec, end_time)
        batch, flags = path.shape[:-2], (self.time_aug, self.lead_lag, self.basepoint)
        form = Form(dimension, self.degree, *flags, self.prefixes)
        counts = 2**self.dyadic - 1 if self.dyadic else self.counts(points)
        shape = batch if counts is None else (*batch, max(counts, 0))
        _require_room(name, form.channels, self.degree, math.prod(shape))
        if self.basis == "brackets" and largest_block(form.channels, self.degree) > MAX_ANAGRAMS:
            raise ValueError(
                f"{name}: the brackets of {form.channels} channels at degree {self.degree} need "
                f"matrices of {largest_block(form.channels, self.degree)} rows, and the limit is "
                f"{MAX_ANAGRAMS}; use basis='words'"
            )
        lengths = [checked_lengths(name, x, path.shape, len(batch)).reshape(-1) for x in lengths]
        size, stride = min(self.window or 1, points + 2) - 1, min(self.step or 1, points)
        rows = path.reshape(math.prod(batch), points * dimension)
        windows = Windows(self.dyadic or 1, size, stride)
        found = signatures(rows, end_time, lengths, form, windows, computing_dtype(dtype))
        if self.basis:
            found = log_coordinates(found.as_flat_matrix(), form.channels, self.degree, self.basis)
        return convert(found, dtype).reshape(*shape, found.shape[-1])


def _slopes(operation: str, result: Value, derivs: Value, *inputs: Value) -> list[Value]:
    if derivs.shape != result.shape:
        raise ValueError(
            f"{operation}: derivs has shape {derivs.shape}, but needs that of the result, which "
            f"is {result.shape}"
        )
    return gradients(operation, [result], [derivs], inputs)


def _dtype(is_wide: bool, *inputs: Value) -> str:
    return "float64" if is_wide else promote(float_dtype(each.node.dtype) for each in inputs)


@functools.lru_cache(maxsize=256, typed=True)
def _function(is_wide: bool, *options: Any) -> Function:
    """A function without options, since a short path takes less time than looking them up."""
    request = Request.of(*options)

    def forward(path: Value, end_time: Value, *lengths: Value) -> Any:
        return request.result(path, end_time, list(lengths), _dtype(is_wide, path))

    def backward(derivs: Value, path: Value, end_time: Value, *lengths: Value) -> Value:
        path = aliased(convert(path, _dtype(is_wide, path, derivs)))
        return _slopes(request.operation, forward(path, end_time, *lengths), derivs, path)[0]

    return Function(request.operation, backward if "backprop" in request.operation else forward)


def _call(
    derivs: tuple[Any, ...], path: Any, end_time: Any, lengths: Any, out: Any, *options: Any
) -> Any:
    operation = options[0]
    try:
        run = _function(asks_for_float64(out, operation), *options)
    except TypeError:
        Request.of(*options)
        raise
    end_time = finite_time(operation, end_time)
    if items := series_of(operation, path, lengths, 2):
        refuse_out(operation, out)
        return _of_list(run, Request.of(*options), derivs, items, end_time)
    if lengths is None:
        return run(*derivs, path, end_time, out=out)
    return run(*derivs, path, end_time, as_lengths(operation, lengths), out=out)


def _of_list(
    run: Function, request: Request, derivs: tuple[Any, ...], paths: list[Any], end_time: Any
) -> Any:
    name = request.operation
    if derivs and len(derivs[0]) != len(paths):
        raise ValueError(f"{name}: got {len(paths)} paths, but derivs for {len(derivs[0])}")

    def of_group(path: Array, lengths: Array, group: Array) -> tuple[Array, Any]:
        inputs, counts = (path, end_time, as_lengths(name, lengths)), request.counts(lengths)
        if not derivs:
            return run(*inputs), counts
        grads, found = padded(name, [derivs[0][i] for i in group.tolist()], shortest=0)
        if counts is not None and (found != np.maximum(counts, 0)).any():
            raise ValueError(f"{name}: derivs has {found} rows, but the results have {counts}")
        return run(grads, *inputs), lengths

    return over_series(name, paths, of_group)


def signature(
    path: Any,
    degree: int,
    *,
    time_aug: bool = False,
    lead_lag: bool = False,
    end_time: Any = 1.0,
    basepoint: bool = False,
    lengths: Any = None,
    prefixes: bool = False,
    window: int | None = None,
    step: int | None = None,
    dyadic: int | None = None,
    out: Any = None,
) -> Any:
    """The signatures of paths of shape (..., length, dimension), level by level from the first.

    A base point, lead-lag and time are applied in that order. With `lengths`, or a list of paths,
    each gives what it would alone. One of these adds an axis, of parts of the transformed path:
    `prefixes`, up to each point; `window`, of so many points, `step` apart; `dyadic`, the whole,
    its halves, their halves and so on, for so many levels.

    >>> signature([[0, 0], [1, 0], [1, 2], [4, 3]], 2)
    array([4. , 3. , 8. , 4.5, 7.5, 4.5])
    """
    options = time_aug, lead_lag, basepoint, prefixes, window, step, dyadic
    return _call((), path, end_time, lengths, out, "signature", degree, None, *options)


def signature_backprop(path: Any, derivs: Any, degree: int, **options: Any) -> Any:
    """From the gradient of `signature(path, degree, **options)` to that of the path."""
    return _with_options((derivs,), path, "signature_backprop", degree, None, **options)


def log_signature(path: Any, degree: int, *, basis: str = "words", **options: Any) -> Any:
    """The logarithm of `signature(path, degree, **options)`: its entries at the Lyndon words or,
    with `basis="brackets"`, its coordinates in the Lyndon brackets.

    >>> log_signature([[0, 0], [1, 0], [1, 2], [4, 3]], 2)
    array([ 4. ,  3. , -1.5])
    """
    return _with_options((), path, "log_signature", degree, basis, **options)


def log_signature_backprop(
    path: Any, derivs: Any, degree: int, *, basis: str = "words", **options: Any
) -> Any:
    """From the gradient of `log_signature(path, degree, ...)` to that of the path."""
    return _with_options((derivs,), path, "log_signature_backprop", degree, basis, **options)


def _with_options(
    derivs: tuple[Any, ...],
    path: Any,
    /,
    *named: Any,
    time_aug: bool = False,
    lead_lag: bool = False,
    end_time: Any = 1.0,
    basepoint: bool = False,
    lengths: Any = None,
    prefixes: bool = False,
    window: int | None = None,
    step: int | None = None,
    dyadic: int | None = None,
    out: Any = None,
    **unknown: Any,
) -> Any:
    if unknown:
        raise TypeError(f"{named[0]}: takes no option {next(iter(unknown))!r}")
    options = time_aug, lead_lag, basepoint, prefixes, window, step, dyadic
    return _call(derivs, path, end_time, lengths, out, *named, *options)


@functools.lru_cache(maxsize=256)
def _combination(operation: str, channels: int, degree: int, is_wide: bool) -> Function:
    words = word_count(channels, degree)

    def forward(a: Value, b: Value) -> Any:
        if a.shape[-1:] != (words,) or b.shape[-1:] != (words,):
            raise ValueError(
                f"{operation}: got shapes {a.shape} and {b.shape}, but a signature of {channels} "
                f"channels at degree {degree} has {words:,} numbers"
            )
        shape, dtype = broadcast_shapes(operation, [a.shape, b.shape]), _dtype(is_wide, a, b)
        _require_room(operation, channels, degree, math.prod(shape[:-1]))
        a, b = (
            broadcast(convert(x, computing_dtype(dtype)), shape).as_flat_matrix() for x in (a, b)
        )
        return convert(chen(a, b, channels, degree), dtype).reshape(shape)

    def backward(a: Value, b: Value, derivs: Value) -> Any:
        a, b = (aliased(convert(x, _dtype(is_wide, a, b, derivs))) for x in (a, b))
        return tuple(_slopes(operation, forward(a, b), derivs, a, b))

    return Function(operation, backward if "backprop" in operation else forward)


def signature_combine(
    a: Any,
    b: Any,
    dimension: int,
    degree: int,
    *,
    time_aug: bool = False,
    lead_lag: bool = False,
    out: Any = None,
) -> Any:
    """The signature of one path followed by another, from theirs, by Chen's identity.

    >>> signature_combine([1.0, 0.5], [2.0, 2.0], dimension=1, degree=2)
    array([3. , 4.5])
    """
    name = "signature_combine"
    sizes = _channels(name, dimension, time_aug, lead_lag), _degree(name, degree)
    return _combination(name, *sizes, asks_for_float64(out, name))(a, b, out=out)


def signature_combine_backprop(
    a: Any,
    b: Any,
    derivs: Any,
    dimension: int,
    degree: int,
    *,
    time_aug: bool = False,
    lead_lag: bool = False,
    out: Any = None,
) -> Any:
    """From the gradient of `signature_combine(a, b, ...)` to those of `a` and `b`."""
    name = "signature_combine_backprop"
    sizes = _channels(name, dimension, time_aug, lead_lag), _degree(name, degree)
    is_wide = any(asks_for_float64(each, name) for each in flatten(out)[0])
    return _combination(name, *sizes, is_wide)(a, b, derivs, out=out)


def signature_length(
    dimension: int, degree: int, *, time_aug: bool = False, lead_lag: bool = False
) -> int:
    """How many numbers a signature has.

    >>> signature_length(2, 3), signature_length(2, 3, time_aug=True)
    (14, 39)
    """
    name = "signature_length"
    return word_count(_channels(name, dimension, time_aug, lead_lag), _degree(name, degree))


def log_signature_length(
    dimension: int, degree: int, *, time_aug: bool = False, lead_lag: bool = False
) -> int:
    """How many numbers a log-signature has.

    >>> log_signature_length(2, 3)
    5
    """
    name = "log_signature_length"
    return lyndon_count(_channels(name, dimension, time_aug, lead_lag), _degree(name, degree))
