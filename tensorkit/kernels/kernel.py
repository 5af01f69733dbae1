"""`Kernel`: a function in the kernel language, and what it is specialised on."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from tensorkit.core.dtypes import FLOATS
from tensorkit.core.nesting import flatten, map_nested, static_key
from tensorkit.core.pickling import Defined
from tensorkit.functional.expression import Expr, constant
from tensorkit.kernels.language import Builder, Tensor
from tensorkit.kernels.mistakes import require_own_elements
from tensorkit.kernels.operand import Operand
from tensorkit.kernels.statements import KernelCode, Memory, Refuse, nested
from tensorkit.kernels.target import CUDA, Target

__all__ = ["Kernel", "Launch", "kernel"]

_REPEATED = (
    "In the kernel {}, this came in the second round of a loop. As in any Python loop, its body "
    "must not rebind a name that the next round needs."
)
_HINT = (
    "In the kernel {}, values are symbolic. Use Ops rather than NumPy or math, and k.range rather "
    "than range. Take the .value of a variable, and index a tensor down to one element: a number "
    "is s[()]. k.tasks and k.elements take each extent by itself, and give tuples."
)


class Kernel(Defined):
    """A function `(k, *arguments, **constants)` that builds a loop nest with the `Builder` k.

    Calling it with operands and numbers, in lists if need be, gives a `Launch`. Machine code is
    made for each combination of keyword constants, dtypes and ranks, and of whether each operand's
    last stride is 0, 1 or neither. Extents, other strides and numbers are run-time values.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", "kernel")
        self.is_built_in = f"{getattr(function, '__module__', '')}".startswith("tensorkit.")
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any, **constants: Any) -> Launch:
        return Launch(self, arguments, constants)

    def _parts(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.function,), {}

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"


def kernel(function: Callable[..., None]) -> Kernel:
    """Makes a `Kernel` of a function; see there."""
    return Kernel(function)


@dataclass(eq=False)
class Launch:
    """A kernel with its arguments."""

    kernel: Kernel
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    def __post_init__(self) -> None:
        self.leaves, structure = flatten(self.arguments)
        self._form = structure, tuple(map(self._kind, self.leaves))
        self.key: Hashable = (self.kernel, self._form, static_key(self.constants))

    def fingerprint(self) -> str | None:
        """What `key` says, as text that means the same in every process with this package.

        There is none for a user's kernel, whose code may depend on anything.
        """
        function = self.kernel.function
        name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '<')}"
        constants = {name: _fingerprint(value) for name, value in self.constants.items()}
        if not self.kernel.is_built_in or "<" in name or None in constants.values():
            return None
        return f"{name} {self._form} {constants}"

    def _kind(self, leaf: Any) -> Hashable:
        if isinstance(leaf, Operand):
            access = leaf.storage and (leaf.storage.is_writable, leaf.storage.is_number)
            return leaf.dtype, leaf.ndim, _fixed_stride(leaf), access
        if not isinstance(leaf, int | float):
            raise TypeError(
                f"{self.kernel.name}: a kernel's arguments are operands and numbers, not "
                f"{type(leaf).__name__}; pass a constant by keyword"
            )
        return "float64" if isinstance(leaf, float) else "int64"

    @property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Operand)]

    def values(self) -> Iterator[Operand | float]:
        """The value of each of `code().parameters`: an operand stands for its address."""
        for leaf in self.leaves:
            if not isinstance(leaf, Operand):
                yield leaf
                continue
            yield leaf.offset if leaf.storage is None else leaf
            yield from leaf.shape
            yield from leaf.strides

    def code(self, target: Target) -> KernelCode:
        """Runs the kernel function, with a parameter in the place of each run-time value."""
        builder = Builder(target, is_wary=not self.kernel.is_built_in)
        builder.default_lanes = target.lanes(
            *(each.dtype for each in self.operands if each.storage)
        )
        parameters: list[Expr | Memory] = []

        def number(dtype: str = "int64") -> Expr:
            parameters.append(parameter := Expr("parameter", dtype))
            return parameter

        def symbolic(leaf: Any) -> Expr | Tensor:
            if not isinstance(leaf, Operand):
                return number(str(self._kind(leaf)))
            memory, offset = None, constant(0, "int64")
            if leaf.storage is None:
                offset = number()
            else:
                is_number = leaf.storage.is_number
                word = Expr("address", "float64" if is_number and leaf.dtype in FLOATS else "int64")
                parameters.append(memory := Memory(word, leaf.dtype, is_number))
            shape, strides = [number() for _ in leaf.shape], [number() for _ in leaf.shape]
            if (fixed := _fixed_stride(leaf)) is not None:
                strides[-1] = constant(fixed, "int64")
            writable = leaf.storage is not None and leaf.storage.is_writable
            return Tensor(builder, memory, tuple(shape), tuple(strides), offset, writable)

        try:
            self.kernel.function(builder, *map_nested(symbolic, self.arguments), **self.constants)
        except Exception as error:
            if builder.is_repeating or isinstance(error, TypeError):
                error.add_note(
                    (_REPEATED if builder.is_repeating else _HINT).format(self.kernel.name)
                )
            raise
        for phase in () if self.kernel.is_built_in else builder.phases:
            require_own_elements(self.kernel.name, phase)
        if builder.open_blocks:
            raise ValueError(
                f"{self.kernel.name}: a loop was left by break or return, which a kernel cannot do"
            )
        # The name goes into a comment of the generated source.
        name = re.sub(r"\W", "_", self.kernel.name, flags=re.ASCII)
        return KernelCode(name, parameters, builder.phases)

    def refusals(self, target: Target) -> list[str]:
        """The messages with which it may refuse."""
        inner = (each for phase in self.code(target).phases for each in nested(phase.body))
        return list(dict.fromkeys(x.message for x in inner if isinstance(x, Refuse) and x.message))

    def source(self, target: str | None = None) -> str:
        """The generated code: CUDA C for "cuda", else LLVM IR for that CPU target or this one."""
        if target == "cuda":
            from tensorkit.kernels.cuda.render import render_cuda

            return render_cuda(self.code(CUDA)).source
        from tensorkit.kernels.cpu.entry import render_kernel
        from tensorkit.kernels.cpu.targets import cpu_target

        chosen = cpu_target(target)
        return render_kernel(self.code(chosen), chosen)


def _fingerprint(constant: Any) -> str | None:
    if hasattr(constant, "fingerprint"):
        return str(constant.fingerprint())
    is_plain = all(type(each) in (bool, int, str, type(None)) for each in flatten(constant)[0])
    return repr(constant) if is_plain else None


def _fixed_stride(operand: Operand) -> int | None:
    return operand.strides[-1] if operand.ndim and operand.strides[-1] in (0, 1) else None
