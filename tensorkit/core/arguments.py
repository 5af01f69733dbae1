"""Reads the numbers among an operation's arguments, with errors that name both."""

from __future__ import annotations

import math
import numbers
import operator
import reprlib
from typing import Any

from tensorkit.core.errors import DTypeError

__all__ = ["integer", "real"]


def integer(value: Any, operation: str, what: str, *, minimum: int | None = None) -> int:
    """`value` as an int, or an error that names the operation and the argument."""
    try:
        number = operator.index(value)
    except TypeError:
        raise DTypeError(
            f"{operation}: {what} must be an integer, not {reprlib.repr(value)}"
        ) from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{operation}: {what} must be at least {minimum}, not {number}")
    return number


def real(value: Any, operation: str, what: str, interval: str = "[0, inf)") -> float:
    """`value` as a float, or an error unless it lies in `interval`, which is written as usual."""
    if not isinstance(value, numbers.Real):
        raise DTypeError(f"{operation}: {what} must be a number, not {value!r}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{operation}: {what} is too large for a float") from None
    low, high = map(float, interval[1:-1].split(","))
    ends = [low] * (interval[0] == "[") + [high] * (interval[-1] == "]")
    if not (math.isfinite(number) and (low < number < high or number in ends)):
        raise ValueError(f"{operation}: {what} must be in {interval}, not {value}")
    return number
