"""What only a new process can show, since it has compiled and allocated nothing."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

__all__ = ["in_new_process"]


def _set_variables(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)


def in_new_process(function: Callable[[], Any], variables: Mapping[str, str] | None = None) -> Any:
    """The result of a function that pickles, with these `variables` set before it is called."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _set_variables, (variables or {},)) as pool:
        return pool.submit(function).result()
