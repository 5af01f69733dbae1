"""`Formula`: what a scalar op computes, its derivative, and the dtypes that it takes and gives."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from tensorkit.core.dtypes import (
    FLOATS,
    computing_dtype,
    fits,
    float_dtype,
    number_dtype,
    promote,
)
from tensorkit.core.errors import DTypeError
from tensorkit.functional.basic import operation_count
from tensorkit.functional.expression import Expr, Scalar, convert, python_number, select, walk

__all__ = ["Formula", "Promotion"]

# How the operands' common dtype, by NumPy's rule, becomes that of the result:
#   common      as it is
#   numeric     as it is, but not bool
#   integral    as it is, but not a float
#   float       a float: float32 for uint8 and bool, float64 for the other integers
#   division    a float: float64 for all integers
#   comparison  as it is, though a Python integer need not fit it
#   predicate   as comparison, giving bool
#   choice      that of all operands but the first, which is a condition
Promotion = Literal[
    "common", "numeric", "integral", "float", "division", "comparison", "predicate", "choice"
]

type _Rule = tuple[Formula, list[int]] | bool


@dataclass(frozen=True, eq=False)
class Formula:
    """A function of scalars.

    `value(*operands)` gives the result. `derivative(*operands, result)` gives its slope in each
    operand, as a tuple if there are several; a bool slope passes the gradient where it is true.
    Both see 16-bit floats as float32, and bool as uint8. `arity` is read off `value` if not given.
    """

    name: str
    value: Callable[..., Scalar]
    derivative: Callable[..., Any] | None = None
    promotion: Promotion = "float"
    arity: int = 0
    _costs: dict[tuple[str, ...], int] = field(default_factory=dict, init=False, repr=False)
    _gradients: dict[tuple[Any, ...], _Rule] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not self.arity:
            parameters = inspect.signature(self.value).parameters.values()
            object.__setattr__(self, "arity", sum(p.default is p.empty for p in parameters))
        if self.promotion not in get_args(Promotion):
            raise ValueError(
                f"{self.name}: promotion {self.promotion!r} is not one of {get_args(Promotion)}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.name, self.value, self.derivative, self.promotion, self.arity)

    def cost(self, dtypes: tuple[str, ...]) -> int:
        """About how many instructions it takes. `dtypes` are the operands', then the result's."""
        if dtypes not in self._costs:
            operands = [Expr("operand", dtype) for dtype in dtypes[:-1]]
            self._costs[dtypes] = operation_count([self.evaluate(operands, dtypes[-1])])
        return self._costs[dtypes]

    def dtypes(self, operands: Sequence[str | float]) -> tuple[list[str], str]:
        """The dtype to which each operand is converted, and that of the result.

        An operand is the name of a dtype, or a Python number, which counts only by its kind.
        """
        if len(operands) != self.arity:
            raise TypeError(f"{self.name}: takes {self.arity} operands, not {len(operands)}")
        if self.promotion == "choice":
            condition, *rest = operands
            has_no_dtype = not any(isinstance(each, str) for each in rest)
            result = _common(operands if has_no_dtype and condition in FLOATS else rest)
            return ["bool"] + [result] * len(rest), result
        common = _common(operands)
        if (self.promotion == "numeric" and common == "bool") or (
            self.promotion == "integral" and common in FLOATS
        ):
            raise DTypeError(f"{self.name}: is not defined for {common}; cast the operands first")
        if self.promotion == "float":
            common = float_dtype(common)
        elif self.promotion == "division" and common not in FLOATS:
            common = "float64"
        result = "bool" if self.promotion == "predicate" else common
        if self.promotion in ("comparison", "predicate"):
            numbers = [each for each in operands if not isinstance(each, str)]
            if not all(fits(number, common) for number in numbers):
                common = "int64" if all(fits(each, "int64") for each in numbers) else "float64"
        return [common] * len(operands), result

    def _call(self, function: Callable[..., Any], operands: Sequence[Expr]) -> Any:
        try:
            return function(*operands)
        except TypeError as error:
            error.add_note(
                f"The formula of {self.name} takes its operands, and its derivative those and the "
                "result. They are symbolic: use Ops rather than NumPy or math."
            )
            raise

    def evaluate(self, operands: Sequence[Expr], dtype: str) -> Expr:
        """The result, rounded to `dtype`, from operands that are already converted."""
        working = [convert(each, _working_dtype(each.dtype)) for each in operands]
        result = self._call(self.value, working)
        if not isinstance(result, Expr | int | float):
            raise DTypeError(f"{self.name}: a formula must return a scalar, not {result!r}")
        is_whole = dtype not in FLOATS and not any(each.is_float for each in operands)
        if is_whole and isinstance(result, Expr) and result.is_float:
            raise DTypeError(f"{self.name}: gives a float for {dtype}; use promotion='float'")
        return convert(result, dtype)

    def __call__(self, *operands: Scalar) -> Expr:
        """Applies the formula inside another formula, or inside a kernel."""
        kinds = [each.dtype if isinstance(each, Expr) else python_number(each) for each in operands]
        dtypes, result = self.dtypes(kinds)
        return self.evaluate(list(map(convert, operands, dtypes)), result)

    def gradient(self, index: int, dtypes: tuple[str, ...]) -> _Rule:
        """How to get the gradient of one operand; or its slope, if that is always 0 or always 1.

        `dtypes` are those of the operands and the result. The formula takes the result's gradient,
        and then only those of them that it needs, whose positions come with it.
        """
        if (index, dtypes) not in self._gradients:
            self._gradients[index, dtypes] = self._gradient(index, dtypes)
        return self._gradients[index, dtypes]

    def _slope(self, index: int, operands_and_result: Sequence[Expr]) -> Any:
        if self.derivative is None:
            raise ValueError(f"{self.name}: has no derivative; give one where it is defined")
        slopes = self._call(self.derivative, operands_and_result)
        slopes = slopes if isinstance(slopes, tuple) else (slopes,)
        if len(slopes) != self.arity:
            raise ValueError(
                f"{self.name}: the derivative gave {len(slopes)} slopes for {self.arity} operands"
            )
        return slopes[index]

    def _gradient(self, index: int, dtypes: tuple[str, ...]) -> _Rule:
        stand_ins = [Expr("operand", _working_dtype(dtype)) for dtype in dtypes]
        example = self._slope(index, stand_ins)
        if not isinstance(example, Expr) and example in (0, 1):
            return bool(example)
        leaves = set(walk([example] if isinstance(example, Expr) else []))
        needed = [position for position, each in enumerate(stand_ins) if each in leaves]

        def value(grad: Expr, *given: Expr) -> Scalar:
            known = dict(zip(needed, given, strict=True))
            slope = self._slope(index, [known.get(*each) for each in enumerate(stand_ins)])
            is_mask = isinstance(slope, Expr) and slope.dtype == "bool"
            return select(slope, grad, 0) if is_mask else grad * slope

        def second(*_: Expr) -> None:
            raise ValueError(f"{self.name}: has no second derivative; gradients are of first order")

        return Formula(f"{self.name}_gradient{index}", value, second, arity=1 + len(needed)), needed


def _common(operands: Sequence[str | float]) -> str:
    weak = [number_dtype(each) for each in operands if not isinstance(each, str)]
    return promote([each for each in operands if isinstance(each, str)], weak)


def _working_dtype(name: str) -> str:
    return "uint8" if name == "bool" else computing_dtype(name)
