"""A shape as text, and back."""

from __future__ import annotations

import reprlib

from tensorkit.core.errors import DTypeError
from tensorkit.core.shape import Shape, ShapeLike

__all__ = ["shape_to_string", "string_to_shape"]


def shape_to_string(shape: ShapeLike, separator: str = " ") -> str:
    """The extents joined by `separator`.

    >>> shape_to_string((2, 3), "x")
    '2x3'
    """
    _check_separator(separator, "shape_to_string")
    return separator.join(map(str, Shape(shape)))


def string_to_shape(text: str, separator: str = " ") -> Shape:
    """The inverse of `shape_to_string`. Empty tokens and space around a token are ignored.

    >>> string_to_shape("2 3 ")
    Shape(2, 3)
    """
    _check_separator(separator, "string_to_shape")
    if not isinstance(text, str):
        raise DTypeError(f"string_to_shape: expected a str, not {type(text).__name__}")
    tokens = filter(None, map(str.strip, text.split(separator)))
    try:
        return Shape(_parse_extent(token, separator) for token in tokens)
    except ValueError as error:
        reason = str(error).removeprefix("Shape: ")
        raise type(error)(f"string_to_shape: in {reprlib.repr(text)}, {reason}") from None


def _parse_extent(token: str, separator: str) -> int:
    if not (token.isascii() and token.isdigit() and len(token) <= 64):
        raise ValueError(
            f"{reprlib.repr(token)} is not an extent; "
            f"expected whole numbers below 2**63, separated by {separator!r}"
        )
    return int(token)


def _check_separator(separator: str, operation: str) -> None:
    if not isinstance(separator, str) or not separator or any(map(str.isdigit, separator)):
        raise ValueError(
            f"{operation}: the separator {separator!r} must be a non-empty str without digits"
        )
