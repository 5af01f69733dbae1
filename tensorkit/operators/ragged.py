"""Series of unequal lengths as users hold them: in a list, or padded and with their lengths."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkit.core import storage
from tensorkit.core.arrays import Array, detached, is_torch_tensor, needs_gradient
from tensorkit.core.views import unwrap
from tensorkit.graph.kinds import Deviceless, as_argument, kind_of
from tensorkit.graph.trace import Value, current_trace

__all__ = ["as_lengths", "is_listed", "over_series", "padded", "refuse_out", "series_of"]

# In elements. With more padding than this, and than there is data, series go in several groups.
_LITTLE_PADDING = 1 << 20
_SHAPE = operator.attrgetter("shape")


def as_lengths(operation: str, lengths: Any) -> Any:
    """As an operator reads them. Those on the host go wherever the series are."""
    if isinstance(lengths, Value) or current_trace.get() is not None:
        return lengths
    array = unwrap(as_argument(lengths, f"{operation}: lengths"))
    if type(array) is not np.ndarray:
        return array
    if array.dtype.kind in "iu" and array.dtype.name not in ("int32", "int64"):
        array = array.astype(np.int64)
    return array.view(Deviceless) if "cupy" in sys.modules else array


def is_listed(given: Any) -> bool:
    """An array of objects, or a column of a frame, counts as a list."""
    if getattr(given, "ndim", 0) == 1:
        return bool(getattr(given, "dtype", None) == np.dtype("O"))
    return isinstance(given, (list, tuple))


def series_of(operation: str, given: Any, lengths: Any, rank: int) -> list[Any] | None:
    """The items of `given`, if it is a list of series, of at least `rank` axes, that differ in
    length. Those in an array of objects always count as uneven."""
    if not is_listed(given):
        return None
    items, is_objects = list(given), not isinstance(given, list | tuple)
    if _are_arrays(items):
        outlines = set(map(_SHAPE, items))
    else:
        outlines = set(map(_outline, items)) if items and all(map(_is_sized, items)) else {()}
    if () in outlines:
        return None
    is_even = len(outlines) == 1
    if len(_outline(items[0])) < rank:
        if not is_even:
            raise ValueError(
                f"{operation}: the list holds vectors of unequal lengths, but a series has shape "
                "(steps, channels); use x[:, None] for one channel"
            )
        return None
    # NumPy would not look at the names of a frame's columns, and keeps no GPU's memory or gradient.
    is_plain = not (is_objects or hasattr(items[0], "columns") or _is_on_gpu(items[0]))
    if is_plain and is_even and not needs_gradient(items):
        return None
    if lengths is not None or current_trace.get() is not None:
        raise ValueError(
            f"{operation}: a list of series of unequal lengths "
            + ("needs no lengths" if lengths is not None else "cannot go into a compiled function")
            + "; pass either the list alone, or one padded array and lengths"
        )
    return items


def _are_arrays(items: Sequence[Any]) -> bool:
    """Thousands of short series must not each take a turn through Python's general code."""
    return set(map(type, items)) == {np.ndarray}


def _is_sized(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _outline(item: Any) -> tuple[int, ...]:
    """Its shape, which for a list is judged by the first item."""
    if isinstance(item, list | tuple):
        return len(item), *(_outline(item[0]) if item else (0,))
    return tuple(getattr(item, "shape", ()))


def _is_on_gpu(item: Any) -> bool:
    return str(getattr(item, "device", "")).lower().lstrip("<").startswith("cuda")


def _arrays(operation: str, items: Sequence[Any], shortest: int = 1) -> list[Array]:
    arrays = list(items)
    if not _are_arrays(items):
        if len(names := {tuple(each.columns) for each in items if hasattr(each, "columns")}) > 1:
            raise ValueError(
                f"{operation}: the frames need the same columns in one order, not {names}"
            )
        arrays = [unwrap(as_argument(detached(each), operation)) for each in items]
    shapes = list(map(_SHAPE, arrays))
    for shape in dict.fromkeys(shapes):
        if not shape or shape[0] < shortest or shape[1:] != shapes[0][1:]:
            raise ValueError(
                f"{operation}: series {shapes.index(shape)} has shape {shape} and the first has "
                f"{shapes[0]}; each needs at least one step, and the same channels last"
            )
    return arrays


def padded(operation: str, items: Sequence[Any], shortest: int = 1) -> tuple[Array, Array]:
    """One array, on the device of the first, in which each series repeats its last step; and their
    lengths, on the host."""
    arrays = _arrays(operation, items, shortest)
    lengths = np.array(list(map(len, arrays)))
    ends = lengths.cumsum()[:, None]
    places = np.minimum(ends - lengths[:, None] + np.arange(lengths.max()), ends - 1)
    if needs_gradient(items):
        torch = sys.modules["torch"]
        return torch.cat(list(map(torch.as_tensor, items)))[places], lengths
    device = storage.device_of(arrays[0])
    if not _are_arrays(arrays):
        arrays = [storage.moved(each, "cpu", operation) for each in arrays]
    return storage.moved(np.concatenate(arrays).take(places, 0), device, operation), lengths


def over_series(
    operation: str,
    items: Sequence[Any],
    run: Callable[[Array, Array, Array], tuple[Array, Any]],
    wrap: Callable[[Array], Any] | None = None,
) -> Any:
    """`run(padded, lengths, indices)` gives a result for each of some `items`, and their lengths if
    they are series too. This gives one array or else a list, by default of the items' kind.

    Where a few long series would cost much padding, those of like lengths go together.
    """
    arrays = _arrays(operation, items)
    lengths, wrap = np.array(list(map(len, arrays))), wrap or kind_of(items[:1]).wrap
    padding = (len(arrays) * lengths.max() - 2 * lengths.sum()) * arrays[0][:1].size
    classes = np.frexp(lengths)[1] * (padding > _LITTLE_PADDING)
    results: list[Any] = [None] * len(arrays)
    items = items if needs_gradient(items) else arrays
    for group in (groups := [np.flatnonzero(classes == each) for each in np.unique(classes)]):
        result, counts = run(*padded(operation, [items[i] for i in group.tolist()]), group)
        wrap = sys.modules["torch"].as_tensor if is_torch_tensor(result) else wrap
        if counts is None and len(groups) == 1:
            return wrap(result)
        for row, i in enumerate(group):
            results[i] = result[row, ...] if counts is None else result[row, : max(counts[row], 0)]
    if counts is not None:
        return list(map(wrap, results))
    if any(map(is_torch_tensor, results)):
        return sys.modules["torch"].stack(list(map(wrap, results)))
    whole = np.stack([storage.moved(each, "cpu", operation) for each in results])
    return wrap(storage.moved(whole, storage.device_of(result), operation))


def refuse_out(operation: str, out: Any) -> None:
    if out is not None:
        raise ValueError(
            f"{operation}: cannot write to out= for a list of series; pass one padded array "
            "and lengths"
        )
