"""Comparing tensors in units in the last place (ULPs) of the dtype under test."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tensorkit.core.arrays import Array, is_torch_tensor, shared_array
from tensorkit.core.storage import moved
from tensorkit.core.views import TensorView

__all__ = ["Tolerance", "assert_close", "host_array", "is_float", "ulp_error"]

_SHOWN = 5


def host_array(tensor: Any) -> Array:
    """Any kind of tensor, a list or a number as a NumPy array."""
    if isinstance(tensor, TensorView):
        return tensor.to("cpu").numpy()
    if is_torch_tensor(tensor):
        return shared_array(tensor.detach().cpu(), "assert_close")
    is_bare = hasattr(tensor, "__dlpack__") and not hasattr(tensor, "__array__")
    if is_bare or hasattr(tensor, "__cuda_array_interface__"):
        return moved(shared_array(tensor, "assert_close"), "cpu", "assert_close")
    return np.asarray(tensor)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def _widened(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Both in a float that holds them exactly."""
    needs_more = expected.itemsize > 8 or expected.dtype.name in ("int64", "uint64")
    wide = np.longdouble if needs_more else np.float64
    return actual.astype(np.float64).astype(wide), expected.astype(wide)


def _spacing(magnitude: Array, dtype: np.dtype[Any]) -> Array:
    """One ULP of `dtype` at each magnitude."""
    info = ml_dtypes.finfo(dtype.name)
    bounded = np.clip(magnitude, float(info.smallest_normal), float(info.max))
    return np.asarray(np.ldexp(np.ones_like(bounded), np.frexp(bounded)[1] - 1 - info.nmant))


def _rounded(exact: Array, dtype: np.dtype[Any]) -> Array:
    """The nearest values of `dtype`. `astype` would round twice on its way to bfloat16."""
    step = _spacing(abs(exact), dtype)
    nearest = np.rint(exact / step) * step
    return np.where(abs(nearest) > float(ml_dtypes.finfo(dtype.name).max), exact * np.inf, nearest)


def ulp_error(actual: Any, expected: Any, *, scale: Any = 0) -> Array:
    """How far each element of the float tensor `actual` is from `expected`, in ULPs of its dtype.

    A ULP is taken at the larger of |expected| and `scale`. The error is 0 between two NaNs and for
    an infinity that `expected` rounds to, and infinite for any other NaN or infinity.

    >>> ulp_error(np.float32([1, 1, np.nan]), [1 + 2.0**-24, 1 + 2.0**-22, 1])
    array([0.5, 2. , inf])
    """
    actual = host_array(actual)
    if not is_float(actual.dtype):
        raise TypeError(f"ulp_error: takes a float tensor, not {actual.dtype.name}")
    with np.errstate(all="ignore"):
        got, exact = _widened(actual, host_array(expected))
        magnitude = np.fmax(abs(exact), abs(host_array(scale).astype(exact.dtype)))
        error = abs(got - exact) / _spacing(magnitude, actual.dtype)
        agrees = (got == _rounded(exact, actual.dtype)) | (np.isnan(got) & np.isnan(exact))
        return np.where(np.isfinite(error), error, np.where(agrees, 0, np.inf)).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Tolerance:
    """What `assert_close` allows; see there."""

    ulps: float
    scale: Any = 0
    atol: Any = 0
    signed_zeros: bool = True

    def __post_init__(self) -> None:
        if not (self.ulps >= 0 and np.all(host_array(self.atol) >= 0)):
            raise ValueError(f"ulps and atol must be 0 or more, not {self.ulps} and {self.atol}")

    def violations(self, actual: Array, expected: Array) -> Array:
        """Whether each element is wrong."""
        with np.errstate(all="ignore"):
            if not is_float(actual.dtype):
                # Comparing int64 with float64 would round the integers.
                is_mixed = is_float(expected.dtype)
                return np.asarray(
                    (actual.astype(np.longdouble) if is_mixed else actual) != expected
                )
            got, exact = _widened(actual, expected)
            error = ulp_error(actual, expected, scale=self.scale)
            is_near = np.isfinite(error) & (error <= self.ulps)
            is_near |= got == _rounded(exact, actual.dtype)
            if self.signed_zeros:
                is_near &= (got != 0) | (exact != 0) | (np.signbit(got) == np.signbit(exact))
            atol = host_array(self.atol).astype(np.float64)
            is_within = (atol > 0) & np.isfinite(gap := abs(got - exact)) & (gap <= atol)
            return np.asarray(~(is_near | is_within))

    def describe(self, actual: Array, expected: Array, wrong: Array) -> str:
        """A count of the `wrong` elements, and a line for each of the worst."""
        has_ulps = is_float(actual.dtype)
        errors = ulp_error(actual, expected, scale=self.scale) if has_ulps else np.ones(wrong.shape)
        rule = f"by more than {self.ulps:g} ULP of {actual.dtype.name}" if has_ulps else "in value"
        lines = [f"{wrong.sum()} of {wrong.size} elements differ {rule}"]
        places = np.argwhere(wrong)[np.argsort(-errors[wrong], kind="stable")[:_SHOWN]]
        for index in map(tuple, places.tolist()):
            got, exact, error = actual[index], expected[index], errors[index]
            if has_ulps and actual.itemsize == 2:
                got = np.float32(got)
            lines.append(f"  at {list(index)}: actual {got!s}, expected {exact!s}")
            if has_ulps and np.isfinite(error):
                lines[-1] += f" ({error:.3g} ULP)" if error else " (the sign of zero)"
        return "\n".join(lines)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    ulps: float = 4,
    scale: Any = 0,
    atol: Any = 0,
    signed_zeros: bool = True,
) -> None:
    """Raises `AssertionError` unless `actual` is within `ulps` of `expected`, element by element.

    Each is any kind of tensor, a list or a number. The shapes must match, unless `expected` is one
    number. ULPs are those of the dtype of `actual`, so `expected` may be wider. The correctly
    rounded value always passes, and with `ulps=0` nothing else does. Integers and bool must be
    equal. NaN matches only NaN, an infinity only itself, and with `signed_zeros` 0 is not -0.

    Where a result cancels, give the size of its terms as `scale`: a ULP is then taken at the larger
    of that and |expected|. A difference up to a positive `atol` also passes. Both broadcast.

    >>> assert_close(np.float32([0.1, np.nan]), [0.1, np.nan], ulps=0)
    >>> assert_close(np.float32([1.0, 0.0]), [1.000001, -0.0])
    Traceback (most recent call last):
    AssertionError: 2 of 2 elements differ by more than 4 ULP of float32
      at [0]: actual 1.0, expected 1.000001 (8.39 ULP)
      at [1]: actual 0.0, expected -0.0 (the sign of zero)
    """
    __tracebackhide__ = True
    tolerance = Tolerance(ulps, scale, atol, signed_zeros)
    got, exact = host_array(actual), host_array(expected)
    for each in (got, exact):
        if not (is_float(each.dtype) or each.dtype.kind in "biu"):
            raise TypeError(f"assert_close: compares real numbers, not {each.dtype.name}")
    if isinstance(expected, int | float | np.generic):
        exact = np.broadcast_to(exact, got.shape)
    if got.shape != exact.shape:
        raise AssertionError(f"the shape is {got.shape}, but {exact.shape} was expected")
    wrong = tolerance.violations(got, exact)
    if wrong.any():
        raise AssertionError(tolerance.describe(got, exact, wrong))
