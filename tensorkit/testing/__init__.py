"""Tests an operator or its gradient in one call, and compares tensors in units in the last place.

`device`, a pytest fixture, is imported when it is first used, so the rest works without pytest.
"""

from typing import Any

from tensorkit.testing.check import check_operator
from tensorkit.testing.closeness import assert_close, ulp_error
from tensorkit.testing.gradient import check_gradient
from tensorkit.testing.memory import LAYOUTS

__all__ = ["LAYOUTS", "assert_close", "check_gradient", "check_operator", "ulp_error"]


def __getattr__(name: str) -> Any:
    if name != "device":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tensorkit.testing.fixtures import device

    return device


def __dir__() -> list[str]:
    """pytest finds a plugin's fixtures through `dir`."""
    return sorted([*globals(), "device"])
