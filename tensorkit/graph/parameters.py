"""Tells a function's inputs from its options, however a call passes them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

__all__ = ["Parameters"]


class Parameters:
    """The positional parameters of `build` without a default are inputs; the rest are options."""

    def __init__(self, name: str, build: Callable[..., Any]) -> None:
        self._name, self._signature = name, inspect.signature(build)
        parameters = self._signature.parameters.values()
        self._is_variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        positional = [each for each in parameters if each.kind < each.VAR_POSITIONAL]
        self._count = sum(each.default is each.empty for each in positional)
        self._positional_options = [each.name for each in positional[self._count :]]
        self._options = set(list(self._signature.parameters)[self._count :])
        self.most_inputs = sys.maxsize if self._is_variadic else self._count

    def bind(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._is_variadic:
            return arguments, keywords
        inputs, options = arguments[: self._count], keywords
        if len(arguments) == self._count + 1 and self._positional_options and not keywords:
            return inputs, {self._positional_options[0]: arguments[-1]}
        if len(arguments) > self._count:
            options = dict(zip(self._positional_options, arguments[self._count :], strict=False))
            options.update(keywords)
        is_whole = len(inputs) + len(options) == len(arguments) + len(keywords)
        if is_whole and len(inputs) == self._count and self._options.issuperset(options):
            return inputs, options
        # Inputs by keyword, and mistakes, take Python's own slow way.
        try:
            named = self._signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None
        names = list(named)[: self._count]
        inputs = tuple(named[name] for name in names)
        return inputs, {name: value for name, value in options.items() if name not in names}
