"""The two ways to define an operator: by a scalar formula, or by a shape rule and kernels."""

from __future__ import annotations

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, overload

from tensorkit.core.spec import TensorSpec
from tensorkit.functional.expression import Expr
from tensorkit.functional.formula import Formula, Promotion
from tensorkit.graph import primitives
from tensorkit.graph.function import Function
from tensorkit.graph.trace import Value
from tensorkit.kernels.kernel import Kernel, Launch
from tensorkit.kernels.operand import Operand

__all__ = ["Operator", "ScalarOp", "scalar_op"]

_KERNEL = "kernel must be a tk.kernel or a schedule, and take the inputs, the outputs"
_BACKWARD = "backward rule must take the result's gradient, the inputs, the result"


class ScalarOp(Function):
    """A formula applied to each element. It also works inside other formulas and in kernels."""

    def __init__(self, formula: Formula, build: Callable[..., Value] | None = None) -> None:
        super().__init__(formula.name, build or functools.partial(primitives.apply, formula))
        self.formula = formula
        for name in ("__doc__", "__module__", "__qualname__"):
            setattr(self, name, getattr(formula.value, name, formula.name))

    def _parts(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.formula,), {}

    def _traced(self, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not all(type(each) in (bool, int, float) for each in inputs):
            return super()._traced(inputs, options)
        # Of plain numbers comes a plain number, inside a trace as outside.
        return contextvars.Context().run(self, *inputs)

    def _call(
        self, given: tuple[Any, ...], out: Any, given_options: dict[str, Any], key: Hashable = None
    ) -> Any:
        if given_options:
            raise TypeError(f"{self.name}: takes no option {next(iter(given_options))!r}")
        if Expr in map(type, given):
            return self.formula(*given)
        return super()._call(given, out, given_options, key)


@overload
def scalar_op(formula: Callable[..., Any], **options: Any) -> ScalarOp: ...
@overload
def scalar_op(**options: Any) -> Callable[[Callable[..., Any]], ScalarOp]: ...
def scalar_op(  # type: ignore[misc]
    formula: Callable[..., Any] | None = None,
    *,
    derivative: Callable[..., Any] | None = None,
    promotion: Promotion = "float",
    name: str | None = None,
) -> Any:
    """Defines an elementwise op by a function of scalars, written with `Ops` and arithmetic.

    `derivative(*operands, result)` gives the slope in each operand, as a tuple if they are several.
    With `promotion="common"` integers stay integers. The op fuses as the built-in ones do.

    >>> @scalar_op(derivative=lambda x, result: 3 * x * x)
    ... def cube(x):
    ...     return x * x * x
    >>> cube(2.0)
    8.0
    """
    if formula is None:
        return functools.partial(scalar_op, derivative=derivative, promotion=promotion, name=name)
    return ScalarOp(
        Formula(name or getattr(formula, "__name__", "op"), formula, derivative, promotion)
    )


def _by_rule(name: str, form: str, rule: Any, /, *arguments: Any, **options: Any) -> Any:
    try:
        return rule(*arguments, **options)
    except TypeError as error:
        error.add_note(f"{name}: its {form} and the options by keyword.")
        raise


class Operator(Function):
    """An operator with kernels of its own. Each rule also receives the options, by keyword.

    `shape(*specs)` gives the `TensorSpec` of the result, or a tuple of them, and raises for inputs
    that it cannot take. Its signature, with the options' defaults, is the operator's.

    `kernel(*inputs, *outputs)` takes `Operand`s and gives a launch or several. A `Kernel` is such a
    function. No output overlaps an input, and none is run when every output is empty.

    `backward(grad, *inputs, result)` gives each input's gradient, or `None`, using operators.
    """

    def __init__(
        self,
        name: str,
        *,
        shape: Callable[..., TensorSpec | tuple[TensorSpec, ...]],
        kernel: Callable[..., Launch | Iterable[Launch]],
        backward: Callable[..., Any] | None = None,
        doc: str | None = None,
    ) -> None:
        if isinstance(backward, Kernel):
            raise TypeError(
                f"{name}: backward must be a function of operators; make the kernel "
                f"{backward.name} an Operator of its own, and call that"
            )
        parameters = inspect.signature(shape).parameters.values()
        defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        }

        @functools.wraps(shape)
        def build(*inputs: Value, **given: Any) -> Value | tuple[Value, ...]:
            options = defaults | given
            described = shape(*(each.spec for each in inputs), **options)
            specs = tuple(described) if isinstance(described, tuple | list) else (described,)
            if not specs or not all(isinstance(each, TensorSpec) for each in specs):
                raise TypeError(f"{name}: its shape rule gave {described!r}, not TensorSpecs")

            def schedule(*operands: Operand) -> list[Launch]:
                made = _by_rule(name, _KERNEL, kernel, *operands, **options)
                launches = list(made) if isinstance(made, Iterable) else [made]
                if not all(isinstance(each, Launch) for each in launches):
                    raise TypeError(
                        f"{name}: its kernel must be a tk.kernel, or give calls of them"
                    )
                return launches

            rule = backward and functools.partial(_by_rule, name, _BACKWARD, backward, **options)
            results = primitives.call(name, inputs, specs, schedule, rule)
            return results[0] if isinstance(described, TensorSpec) else tuple(results)

        super().__init__(name, build)
        self.__qualname__, self.__doc__ = name, doc or shape.__doc__
        # As for a named tuple, this is where pickle will look for it.
        self.__module__ = sys._getframe(1).f_globals.get("__name__", "__main__")
        self._rules = {"shape": shape, "kernel": kernel, "backward": backward, "doc": doc}

    def _parts(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.name,), self._rules
