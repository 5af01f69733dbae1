"""`check_gradient`: reverse-mode gradients against finite differences in float64."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.errors import DTypeError
from tensorkit.testing.closeness import is_float
from tensorkit.testing.differences import Differences, Slope
from tensorkit.testing.objective import Call, Objective

__all__ = ["check_gradient"]

_RTOL = {"float64": 1e-6, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
# A large input is checked at this many single elements, and in as many groups that cover it.
_PROBES = 16
# How often a group is halved to get clear of its kinks. This isolates one in a million elements.
_SPLITS = 16
# How often the inputs are shaken to see what rounding them does to the gradient.
_SHAKES = 8


def check_gradient(
    function: Callable[..., Any],
    *inputs: Any,
    argnums: int | Sequence[int] | None = None,
    options: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float = 0,
    max_elements: int = 256,
    device: str | None = None,
    seed: int = 0,
) -> int:
    """Raises `AssertionError` unless the gradient of `function` at `inputs` matches differences.

    `function` is an operator or anything that `tk.compile` takes. Its float results get random
    cotangents, and the gradient of each float tensor is compared with differences in float64. For
    narrower inputs the gradient in their own dtype must then match that in float64. Elements that
    differences cannot judge, as at a kink, give a `RuntimeWarning`, and fail if they are a whole
    input. Gives the number of elements that were compared.

    argnums       The positions of the inputs to check. By default, all that hold float tensors.
    options       Keywords for `function`.
    rtol, atol    An element may be off by `rtol` of its size, plus `atol`. By default `rtol` suits
                  the dtype: 1e-6 in float64.
    max_elements  A larger input is checked along random directions that cover all its elements.
    device        Where to run. By default, where the inputs are.

    >>> import tensorkit as tk
    >>> check_gradient(tk.matmul, np.ones((2, 3)), np.arange(3.0))
    9
    """
    __tracebackhide__ = True
    if not callable(function):
        raise TypeError(f"check_gradient: expected a function, not {type(function).__name__}")
    if not (0 <= atol < np.inf and (rtol is None or 0 < rtol < 1)):
        raise ValueError(
            f"check_gradient: needs 0 < rtol < 1 and a finite atol >= 0, not {rtol} and {atol}"
        )
    objective = Objective(function, inputs, dict(options or {}), argnums, device)
    with np.errstate(all="ignore"):
        check = _Check(objective, rtol, atol, seed)
        count = sum(check.against_differences(place, max_elements) for place in objective.chosen)
        check.in_own_dtypes()
    for note in check.notes:
        warnings.warn(f"{check.heading}: {note}", RuntimeWarning, stacklevel=2)
    return count


def _flat(tensors: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0), *(x.ravel() for x in tensors)], dtype=np.float64)


def _narrowest(tensors: Iterable[Array]) -> str:
    return max((x.dtype.name for x in tensors if is_float(x.dtype)), key=_RTOL.__getitem__)


def _index(flat: Any, shape: tuple[int, ...]) -> list[int]:
    return list(map(int, np.unravel_index(flat, shape)))


class _Check:
    """One call of `check_gradient`. Making it runs the function and its rules in float64."""

    def __init__(self, objective: Objective, rtol: float | None, atol: float, seed: int) -> None:
        self.heading = f"{objective.name} (on {objective.device}, seed {seed})"
        self.notes: list[str] = []
        self._objective, self._rtol, self._atol = objective, rtol, atol
        self._random = np.random.default_rng(seed)
        tensors = objective.tensors
        self._floats = [place for place, x in tensors.items() if is_float(x.dtype)]
        self._own = self._wide = Call(objective, tensors)
        self._own_results = self._results = self._own.results({})
        if _narrowest(tensors.values()) != "float64":
            self._widen()
        self._outputs = [i for i, result in enumerate(self._results) if is_float(result.dtype)]
        self._centre = self._differentiable(self._results)
        if not self._centre.size or not any(tensors[place].size for place in objective.chosen):
            self._fail("nothing was compared, as the float inputs or results have no elements")
        for i in self._outputs:
            self._require_finite(f"result {i}", self._results[i], "; choose other inputs")
        self._own_grads = list(map(self._cotangent, self._own_results))
        pairs = zip(self._own_grads, self._results, strict=True)
        self._grads = [grad.astype(result.dtype) for grad, result in pairs]
        self._gradients = self._finite_gradients(self._wide, self._grads)

    def _widen(self) -> None:
        tensors = self._objective.tensors
        wide = {place: tensors[place].astype(np.float64) for place in self._floats}
        self._wide = Call(self._objective, tensors | wide)
        try:
            self._results = self._wide.results({})
        except (DTypeError, TypeError, ValueError) as error:
            raise DTypeError(
                f"check_gradient: {self._objective.name} must also take float64, "
                f"in which the differences are computed: {error}"
            ) from error

    def _fail(self, message: str) -> NoReturn:
        __tracebackhide__ = True
        raise AssertionError(f"{self.heading}: {message}")

    def _require_finite(self, name: str, tensor: Array, advice: str = "") -> None:
        if (bad := np.flatnonzero(~np.isfinite(tensor))).size:
            self._fail(f"{name} is {tensor.flat[bad[0]]} at {_index(bad[0], tensor.shape)}{advice}")

    def _differentiable(self, results: Sequence[Array]) -> Array:
        return _flat(results[i] for i in self._outputs)

    def _cotangent(self, result: Array) -> Array:
        """Never near 0, which would hide a result."""
        signs = self._random.choice([-1, 1], result.shape)
        values = signs * self._random.uniform(0.5, 1.5, result.shape)
        return np.asarray(values * is_float(result.dtype)).astype(result.dtype)

    def _finite_gradients(self, call: Call, grads: Sequence[Array]) -> dict[int, Array]:
        gradients = call.gradients(grads, {})
        for place, found in gradients.items():
            name, x = f"gradient of {self._objective.labels[place]}", call.tensors[place]
            if (found.dtype, found.shape) != (x.dtype, x.shape):
                self._fail(f"the {name} is {found.dtype} {found.shape}, not {x.dtype} {x.shape}")
            self._require_finite(f"the {x.dtype.name} {name}", found)
        return gradients

    def _evaluate(self, place: int, values: Array) -> Array:
        """A step may leave the function's domain, where a refusal counts as NaN does."""
        x = values.reshape(self._wide.tensors[place].shape)
        try:
            return self._differentiable(self._wide.results({place: x}))
        except ValueError:
            return np.full_like(self._centre, np.nan)

    def _element(self, place: int, flat: Any) -> str:
        x = self._wide.tensors[place]
        label = self._objective.labels[place]
        return f"{label} at {_index(flat, x.shape)}, whose value is {x.flat[flat]:.9g}"

    def _groups(self, x: Array, max_elements: int) -> list[Array]:
        """The elements that move together: those of like value, so few groups meet a kink."""
        size = x.size
        if size <= max(max_elements, 2 * _PROBES):
            return list(np.arange(size)[:, None])
        singles = np.unique([0, size - 1, *self._random.choice(size, _PROBES - 2, replace=False)])
        order = np.argsort(x, axis=None)
        return [*singles[:, None], *np.array_split(order[~np.isin(order, singles)], _PROBES)]

    def against_differences(self, place: int, max_elements: int) -> int:
        """The number of elements of this tensor whose gradient is shown to be right."""
        __tracebackhide__ = True
        x, dtype = self._wide.tensors[place], _narrowest(self._results)
        if not x.size:
            return 0
        differences = Differences(
            evaluate=functools.partial(self._evaluate, place),
            x=x.ravel(),
            centre=self._centre,
            weights=self._differentiable(self._grads),
            gradient=self._gradients[place].ravel(),
            precision=float(ml_dtypes.finfo(dtype).eps),
            rtol=self._rtol or _RTOL[dtype],
            atol=self._atol,
            random=self._random,
        )
        pending, splits, count = self._groups(x, max_elements)[::-1], _SPLITS, 0
        doubts: list[tuple[Array, Slope]] = []
        while pending:
            finding = differences.judge(group := pending.pop())
            slope, is_wrong = finding.slope, finding.verdict == "wrong"
            if finding.verdict == "right":
                count += len(group)
            elif len(group) > 1 and (is_wrong or splits):
                splits -= not is_wrong
                pending += np.array_split(group, 2)[::-1]
            elif is_wrong:
                self._fail(
                    f"wrong gradient of {self._element(place, group[0])}\n"
                    f"  backward gives   {slope.claimed:.9g}\n"
                    f"  differences give {slope.value:.9g} (to within {slope.error:.1g})"
                )
            else:
                doubts.append((group, slope))
        if doubts:
            self._report_doubts(place, count, *min(doubts, key=lambda each: len(each[0])))
        return count

    def _report_doubts(self, place: int, count: int, group: Array, slope: Slope) -> None:
        if slope.error == np.inf:
            cause = "the function is not finite on both sides"
        elif slope.is_rounding:
            cause = "the slope is lost in the rounding of the results"
        else:
            cause = "there is a kink, a jump or noise"
            if len(group) == 1:
                cause += f": the slope is {slope.left:.6g} below and {slope.right:.6g} above"
        where = "For" if len(group) == 1 else f"Among {len(group)} elements such as"
        size = self._wide.tensors[place].size
        note = (
            f"differences cannot judge {size - count} of {size} elements, which is no fault of the "
            f"rule. {where} {self._element(place, group[0])}, {cause}"
        )
        if not count:
            self._fail(f"nothing was compared, as {note}; choose other inputs")
        self.notes.append(note)

    def in_own_dtypes(self) -> None:
        """Compares the gradients for the inputs as they were given with those in float64."""
        __tracebackhide__ = True
        if self._own is self._wide:
            return
        dtype = _narrowest([*self._own.tensors.values(), *self._own_results])
        for place, found in self._finite_gradients(self._own, self._own_grads).items():
            if not found.size:
                continue
            exact = self._gradients[place]
            gap = abs(found.astype(np.float64) - exact)
            allowed = (self._rtol or _RTOL[dtype]) * (abs(exact) + self._size_of_terms(place))
            allowed += self._atol + float(ml_dtypes.finfo(dtype).smallest_subnormal)
            if (gap > allowed).any():
                allowed += 2 * self._sensitivity(place, float(ml_dtypes.finfo(dtype).eps))
            if (gap > allowed).any():
                worst = np.argmax(gap / allowed)
                self._fail(
                    f"wrong {found.dtype.name} gradient of {self._element(place, worst)}\n"
                    f"  backward gives {float(found.flat[worst]):.9g}\n"
                    f"  in float64 it gives {exact.flat[worst]:.9g}"
                )

    def _size_of_terms(self, place: int) -> float:
        """A rule may cancel terms as large as other gradients, or as results, as 1 - tanh² does."""
        x, results = self._wide.tensors[place], np.minimum(abs(self._centre), 1)
        reach = np.median(np.fmax(abs(x), 1)) * max(x.size, results.size)
        return float(abs(self._gradients[place]).mean() + results.sum() / reach)

    def _sensitivity(self, place: int, epsilon: float) -> Array:
        """How far the gradient moves with a few roundings: far, near a kink or a steep slope."""
        exact, tensors = self._gradients[place], self._wide.tensors
        spread = np.zeros_like(exact)
        for _ in range(_SHAKES):
            shifts = {p: self._random.uniform(-2, 2, tensors[p].shape) for p in self._floats}
            for sign in (epsilon, -epsilon):
                shaken = {p: tensors[p] * (1 + sign * shift) for p, shift in shifts.items()}
                shift = abs(self._wide.gradients(self._grads, shaken)[place] - exact)
                spread = np.maximum(spread, np.where(np.isfinite(shift), shift, 0))
        return spread
