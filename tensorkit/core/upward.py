"""The one table through which `core` calls the operators, which lie above it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

__all__ = ["upward"]


@functools.cache
def upward() -> Mapping[str, Callable[..., Any]]:
    """The operators behind the methods of tensors, by name. Loaded on first use."""
    return dict(importlib.import_module("tensorkit.operators.methods").METHODS)
