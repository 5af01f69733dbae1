"""Data as users hold it: reading it and checking it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array, check_array, detached
from tensorkit.core.dtypes import DTYPES, FLOATS
from tensorkit.core.errors import DTypeError
from tensorkit.core.shape import MAX_RANK
from tensorkit.core.storage import moved
from tensorkit.core.views import unwrap
from tensorkit.graph.kinds import as_argument
from tensorkit.graph.layout import regularize
from tensorkit.graph.primitives import convert, refuse_where
from tensorkit.graph.trace import Value
from tensorkit.operators.ragged import is_listed, padded, series_of

__all__ = [
    "Samples",
    "arrays_of",
    "as_data",
    "as_samples",
    "as_series",
    "as_weights",
    "column_names",
    "example_of",
    "in_order",
    "items_of",
    "not_finite",
    "place",
    "require_finite",
]

_FLOATS = {np.dtype("float32"), np.dtype("float64")}
_DTYPE = operator.attrgetter("dtype")


@dataclass(frozen=True, eq=False)
class Samples:
    """Arrays, or their traced values, with a row for each sample. `x` is what the first `skipped`
    layers make of the inputs. `target_lengths` are for targets that came as a list of series."""

    x: Any
    y: Any
    weights: Any = None
    lengths: Any = None
    target_lengths: Any = None
    skipped: int = 0

    @property
    def form(self) -> tuple[tuple[str, ...], int]:
        """All but the arrays themselves."""
        roles = "x", "y", "weights", "lengths", "target_lengths"
        return tuple(role for role in roles if getattr(self, role) is not None), self.skipped

    @property
    def columns(self) -> tuple[Any, ...]:
        return tuple(getattr(self, role) for role in self.form[0])

    @classmethod
    def of(cls, form: tuple[tuple[str, ...], int], columns: Sequence[Any]) -> Samples:
        return cls(**dict(zip(form[0], columns, strict=True)), skipped=form[1])


def as_data(operation: str, name: str, given: Any) -> Array:
    """An array that kernels can read, which is not a copy if tensorkit has its dtype."""
    is_plain = type(given) is np.ndarray and given.dtype in _FLOATS and given.flags.aligned
    if is_plain and 0 < given.ndim <= MAX_RANK:
        return given  # type: ignore[no-any-return]
    if hasattr(given, "toarray"):
        raise DTypeError(f"{operation}: {name} is a sparse matrix; pass {name}.toarray()")
    array = unwrap(as_argument(given, f"{operation}: {name}"))
    if not (isinstance(array, np.ndarray) and array.ndim):
        raise ValueError(f"{operation}: {name} needs an axis of samples, but is {given!r}")
    if array.dtype.name not in DTYPES:
        array = _widened(operation, name, array)
    check_array(array, operation)
    regular: Array = regularize(operation, (array,))[0]
    return regular


def column_names(x: Any) -> list[str] | None:
    """Those of a data frame, or of the first of a list, if they are all different strings."""
    names = list(getattr(next(iter(x), x) if is_listed(x) else x, "columns", ()))
    is_named = names and len({name for name in names if isinstance(name, str)}) == len(names)
    return list(map(str, names)) if is_named else None


def in_order(operation: str, x: Any, names: list[str] | None) -> Any:
    """`x`, with its columns in the order of `names` if both have names."""
    if names is None or (found := column_names(x)) is None or found == names:
        return x
    if set(found) != set(names):
        raise ValueError(
            f"{operation}: x lacks the columns {[n for n in names if n not in found]} and has the "
            f"new ones {[n for n in found if n not in names]}; a frame must have those that the "
            "model was built for, so rename them or pass an array"
        )
    return x[names]


def _widened(operation: str, name: str, array: Array) -> Array:
    if array.dtype.kind in "iuf":
        exact = next((x for x in ("int32", "int64") if np.can_cast(array.dtype, x)), "float64")
        return array.astype(exact)
    if array.dtype.kind not in "OSUT":
        raise DTypeError(f"{operation}: {name} must hold real numbers, not {array.dtype}")
    kinds = set(map(type, array.flat))
    bad = {x for x in kinds if issubclass(x, str | bytes | complex) or not hasattr(x, "__float__")}
    for index, value in np.ndenumerate(array) if bad else ():
        if type(value) in bad:
            raise DTypeError(
                f"{operation}: {name} has {value!r} at {place(index)}; it must hold numbers, so "
                "encode text and fill in missing values first"
            )
    return array.astype(np.float64)


def items_of(
    operation: str, name: str, given: Any, lengths: Any, names: list[str] | None = None
) -> list[Array] | None:
    """The arrays of a list of series that differ in length, or of frames."""
    items = series_of(operation, given, lengths, 1)
    return None if items is None else arrays_of(operation, name, items, names)


def arrays_of(operation: str, name: str, items: list[Any], names: list[str] | None) -> list[Array]:
    """The `items` of a list as arrays, with the columns of frames in one order."""
    # Thousands of short series must not each take a turn through Python.
    if set(map(type, items)) == {np.ndarray} and set(map(_DTYPE, items)) <= _FLOATS:
        check_array(items[0], operation)
        return items
    if names := names or column_names(items[0]):
        items = [in_order(operation, each, names) for each in items]
    return [as_data(operation, name, each) for each in items]


def as_series(
    operation: str, given: Any, lengths: Any, names: list[str] | None = None, name: str = "x"
) -> tuple[Array, Array | None]:
    """One array, and the lengths of its series if it is padded."""
    if items := items_of(operation, name, given, lengths, names):
        whole, lengths = padded(operation, items)
        return whole, None if lengths.min() == lengths.max() else lengths
    x = as_data(operation, name, in_order(operation, given, names))
    if lengths is None:
        return x, None
    lengths = as_data(operation, "lengths", lengths)
    if x.ndim < 2 or lengths.shape != x.shape[:1]:
        raise ValueError(
            f"{operation}: x has shape {x.shape} and lengths has {lengths.shape}; they need to be "
            "(batch, steps, ...) and (batch,)"
        )
    return x, lengths


def example_of(operation: str, given: Any) -> Array:
    """Data of the shape to build for. Of a list of series, that is the longest alone."""
    if items := series_of(operation, given, None, 1):
        return as_data(operation, "x", detached(max(items, key=len)))[None]
    return as_data(operation, "x", detached(given))


def as_samples(
    operation: str, x: Any, y: Any, weights: Any, lengths: Any, names: list[str] | None
) -> Samples:
    """All with the same number of rows, which is not zero."""
    x, lengths = as_series(operation, x, lengths, names)
    has_list = is_listed(y)
    y, target_lengths = as_series(operation, y, None, name="y")
    if lengths is not None and lengths.size and has_list:
        # Listed targets end with the longest series, so the inputs must too.
        longest = moved(lengths, "cpu", operation).max()
        if 1 <= longest < x.shape[1] and (target_lengths is not None or y.shape[1:2] == (longest,)):
            x = x[:, : int(longest)]
    if not (count := x.shape[0]) or count != y.shape[0]:
        raise ValueError(
            f"{operation}: x has shape {x.shape} and y has {y.shape}; they need the same number "
            "of rows, and at least one"
        )
    weights = None if weights is None else as_weights(operation, weights, count)
    return Samples(x, y, weights, lengths, target_lengths)


def as_weights(operation: str, given: Any, count: int) -> Array:
    weights = moved(as_data(operation, "sample_weight", given), "cpu", operation)
    if weights.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{operation}: sample_weight has shape {weights.shape}, but needs one number for each "
            f"of the {count} rows"
        )
    weights = weights.astype(np.float64).ravel()
    if (bad := np.flatnonzero(~((weights >= 0) & (weights < math.inf)))).size:
        raise ValueError(
            f"{operation}: sample_weight has {weights[bad[0]]} at row {bad[0]}; weights must be "
            "finite and not negative"
        )
    return weights


def place(index: tuple[int, ...]) -> str:
    parts = [f"row {index[0]}"]
    if len(index) > 2:
        parts.append(f"position {index[1] if len(index) == 3 else index[1:-1]}")
    return ", ".join(parts + [f"column {index[-1]}"] * (len(index) > 1))


def not_finite(operation: str, name: str, dtype: str, index: Any, value: Any) -> ValueError:
    rule = "fill in or drop missing and infinite values"
    if math.isfinite(value):
        rule = f"that is beyond {dtype}, so rescale it or build the model with dtype='float64'"
    found = "NaN" if math.isnan(value) else value
    return ValueError(f"{operation}: {name} has {found} at {place(index)}; {rule}")


def require_finite(operation: str, name: str, x: Value, dtype: str) -> None:
    """Makes the program raise unless `x` is finite as `dtype`."""
    if x.node.dtype in FLOATS:
        error = functools.partial(not_finite, operation, name, dtype)
        refuse_where(~(abs(convert(x, dtype)) < math.inf), x, error)
