"""The pytest fixtures. This is the only module that needs pytest."""

from typing import Any

import pytest

from tensorkit.core.views import empty

__all__ = ["device"]


@pytest.fixture(params=["cpu", "cuda"])  # type: ignore[untyped-decorator]
def device(request: Any) -> str:
    """Runs a test on each device, and skips those that cannot be used, with the reason."""
    name: str = request.param
    try:
        empty(1, device=name)
    except RuntimeError as error:
        pytest.skip(str(error).removeprefix("empty: "))
    return name
