"""Finds what a Python function can read from outside its arguments."""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorkit.graph.kinds import is_tensor
from tensorkit.graph.tape import Recorded

__all__ = ["Reach"]

# Code whose state cannot change what a function computes. tensorkit's upper layers hold parameters.
_LIBRARIES = {"numpy", "torch", "jax", *sys.stdlib_module_names} - {"__main__", "test"}
_OWN_LAYERS = {"", "core", "functional", "kernels", "graph", "operators", "checked"}
_MAX_BINDINGS = 10_000
# What a wrapper calls, and where a `Buffer` and a PyTorch module keep their parts.
_ALWAYS_FOLLOWED = ("__wrapped__", "_bytes", "_parameters", "_buffers", "_modules")
_UNUSED_BY_CALLS = {"__init__", "__post_init__", "__repr__", "__str__"}


class Reach:
    """Follows `roots` through globals, closures, defaults and members, and through the attributes
    that any of the functions found on the way names.

    `bindings` pairs a way to read each reference with what it refers to, and `sizes` each container
    with its length. `numbers` are those met, literals included. Nothing is followed through `ends`.
    """

    def __init__(self, roots: Iterable[Any], ends: Iterable[Any] = ()) -> None:
        self.bindings: list[tuple[Callable[[], Any], Any]] = []
        self.sizes: list[tuple[Any, int]] = []
        self.tensors: list[Any] = []
        self.numbers: set[Any] = set()
        self._names = set(_ALWAYS_FOLLOWED)
        self._namespaces: dict[int, tuple[Any, set[str]]] = {}
        self._seen = {id(each): each for each in ends}
        self._pending = list(roots)
        while self._pending and len(self.bindings) < _MAX_BINDINGS:
            self._visit(self._pending.pop())
            for namespace, done in () if self._pending else self._namespaces.values():
                for name in self._names.intersection(namespace) - done:
                    done.add(name)
                    self._bind(functools.partial(namespace.__getitem__, name))
        self.is_complete = not self._pending

    def is_library(self, module: str | None) -> bool:
        package, layer, *_ = f"{module}.".split(".")
        return layer in _OWN_LAYERS if package == "tensorkit" else package in _LIBRARIES

    def hidden(self, value: Any) -> set[str]:
        """The attributes of `value` that are never followed."""
        return set()

    def _bind(self, read: Callable[[], Any]) -> None:
        try:
            value = read()
        except (ValueError, AttributeError):  # A cell or a slot that is not filled.
            return
        if not (isinstance(value, types.ModuleType) and self.is_library(value.__name__)):
            self.bindings.append((read, value))
            self._pending.append(value)

    def _visit(self, value: Any) -> None:
        if isinstance(value, Recorded) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, int | float | np.number):
            self.numbers.add(value)
        elif isinstance(value, str):
            # It may be given to `getattr`.
            self._names.add(value)
        elif isinstance(value, types.CodeType):
            self._names.update(value.co_names)
            self._pending += value.co_consts
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, property | staticmethod | classmethod):
            self._pending.append(value.fget if isinstance(value, property) else value.__func__)
        elif is_tensor(value):
            self.tensors.append(value)
        else:
            self._visit_members(value)
            self._visit_attributes(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        self._pending.append(getattr(function, "__wrapped__", None))
        if self.is_library(function.__module__):
            return
        self._pending += [function.__code__, function.__defaults__, function.__kwdefaults__]
        for name in _global_names(function.__code__).intersection(function.__globals__):
            self._bind(functools.partial(function.__globals__.__getitem__, name))
        for cell in function.__closure__ or ():
            self._bind(functools.partial(getattr, cell, "cell_contents"))

    def _visit_members(self, value: Any) -> None:
        if isinstance(value, tuple):
            self._pending += value
        elif isinstance(value, dict | list | deque | set):
            self.sizes.append((value, len(value)))
            if not isinstance(value, set):
                keys = list(value) if isinstance(value, dict) else range(len(value))
                for key in keys[: _MAX_BINDINGS + 1]:
                    self._bind(functools.partial(value.__getitem__, key))

    def _visit_attributes(self, value: Any) -> None:
        kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
        for kind in kinds:
            if not self.is_library(kind.__module__):
                self._namespaces.setdefault(id(kind), (vars(kind), set()))
                for name, member in vars(kind).items():
                    if isinstance(member, types.MemberDescriptorType) and kind is not value:
                        self._bind(functools.partial(getattr, value, name))
                    elif (
                        name.startswith("__") and name not in _UNUSED_BY_CALLS and callable(member)
                    ):
                        self._pending.append(member)
        own = getattr(value, "__dict__", None)
        if not isinstance(own, dict):
            return
        if type(value).__module__.startswith(("tensorkit.graph", "tensorkit.operators")):
            self._pending.append(own.get("__wrapped__"))
            return
        self._namespaces[id(own)] = own, self.hidden(value)
        if not isinstance(value, types.ModuleType):
            # A new attribute may hide one of the class.
            self.sizes.append((own, len(own)))


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> set[str]:
    inner = [_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    loads = (each for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return {each.argval for each in loads}.union(*inner)
