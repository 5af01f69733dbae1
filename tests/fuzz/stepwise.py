"""Runs a program one operator at a time, each beside its reference on the very same operands.

So no error adds up, and no jump, as of `floor` or `argmax`, lies between the two. The references
form PyTorch's graph, which has tensorkit's values and gives the program's gradient at those.
"""

import functools
import math
import operator
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch

import tensorkit as tk
from tensorkit import Ops
from tensorkit.core.nesting import flatten, map_nested
from tensorkit.testing import assert_close
from tests.fuzz.programs import FLOATS
from tests.fuzz.references import REFERENCES, Wide, gradients, narrowed, widened, with_values

# By the name of the reference: Python's symbol, and its special method.
SYMBOLS = {
    "add": ("+", "add"),
    "sub": ("-", "sub"),
    "mul": ("*", "mul"),
    "div": ("/", "truediv"),
    "floor_divide": ("//", "floordiv"),
    "remainder": ("%", "mod"),
    "pow": ("**", "pow"),
    "matmul": ("@", "matmul"),
    "bitwise_and": ("&", "and"),
    "bitwise_or": ("|", "or"),
    "bitwise_xor": ("^", "xor"),
    "equal": ("==", "eq"),
    "not_equal": ("!=", "ne"),
    "greater": (">", "gt"),
    "less": ("<", "lt"),
    "greater_equal": (">=", "ge"),
    "less_equal": ("<=", "le"),
    "neg": ("-", "neg"),
    "copy": ("+", "pos"),
    "invert": ("~", "invert"),
}
_METHODS = {
    **{name: getattr(operator, f"__{method}__") for name, (_, method) in SYMBOLS.items()},
    "T": lambda x: x.T,
    "index": operator.getitem,
    # A view cannot take every shape that a traced value can.
    "reshape": lambda x, *shape: (+x).reshape(*shape),
}


class Tensor:
    """A value of a run. It `is_exact` if every order of terms must give its bits, and `is_wild` if
    it comes from a sum that overflows in some orders."""

    def __init__(self, run, array, data=None, is_exact=True, is_wild=False):
        self.run, self.array, self.is_exact, self.is_wild = run, array, is_exact, is_wild
        self.data = widened(array) if data is None else data
        self.shape, self.dtype = array.shape, array.dtype.name

    @property
    def T(self):
        return self.run.apply("T", self)

    def reshape(self, *shape):
        return self.run.apply("reshape", self, *shape)

    def __getitem__(self, index):
        return self.run.apply("index", self, index)


def _method(name, order):
    return lambda *operands: operands[0].run.apply(name, *operands[::order])


for _name, (_, _special) in SYMBOLS.items():
    setattr(Tensor, f"__{_special}__", _method(_name, 1))
    setattr(Tensor, f"__r{_special}__", _method(_name, -1))


def _eagerly(name, arguments, options):
    name, _, method = name.partition(".")
    function = getattr(Ops, name, None) or getattr(tk, name, None)
    function = getattr(function, method) if method else function
    held = np.asarray if function else tk.view
    arguments, options = map_nested(
        lambda x: held(x.array) if isinstance(x, Tensor) else x, (arguments, options)
    )
    return (function or _METHODS[name])(*arguments, **options)


def _verify(name, actual, expected, bound):
    exact, dtype = expected.data.detach().numpy(), expected.dtype
    assert (actual.shape, actual.dtype.name) == (exact.shape, dtype), (
        f"eager {name}: gives {actual.dtype} {actual.shape}, not {dtype} {exact.shape}"
    )
    if dtype in FLOATS:
        gap = abs(actual.astype(float) - exact)
        is_excused = (bound == math.inf) | (gap <= bound + np.asarray(expected.slack))
        exact = np.where(is_excused, actual.astype(float), exact)
    try:
        exact = exact if dtype in FLOATS else exact.astype(dtype)
        assert_close(actual, exact, ulps=expected.ulps, signed_zeros=False)
    except AssertionError as error:
        raise AssertionError(f"eager {name} is not its reference: {error}") from None


class Run:
    """With `is_eager` the values are tensorkit's, and else the references' own.

    A `trial` other than `None` moves each value that depends on the order of its terms, and each
    gradient, by the error that it may have: upward in trial 0, downward in 1, and then at random.
    The operators in `inexact` count as such too.
    """

    def __init__(self, *, is_eager, trial=None, inexact=()):
        self.is_eager, self.trial, self.inexact = is_eager, trial, inexact
        self.random = np.random.default_rng(trial or 0)
        self.used, self.is_finite = set(), True
        functions = {name: functools.partial(self.apply, name) for name in REFERENCES}
        for name in "mul", "matmul":
            functions[name].backward = functions.pop(f"{name}.backward")
        table = SimpleNamespace(scan=self.scan, **functions)
        self.namespace = {"tk": table, "Ops": table}

    def lifted(self, argument):
        return Tensor(self, argument) if isinstance(argument, np.ndarray) else argument

    def results(self, program, call):
        """What the compiled program gives, but with the gradients in float64."""
        named = dict(zip(program.inputs, map(self.lifted, program.arguments(call)), strict=True))
        leaves = [named[name].data.requires_grad_() for name in program.variables]
        found = program.function(self.namespace)(*named.values())
        if not leaves:
            return found
        slopes = gradients(found.data, leaves)
        is_wild = found.is_wild or not self.is_finite
        return found, *(
            Tensor(self, narrowed(slope, named[name].dtype), slope, False, is_wild)
            for name, slope in zip(program.variables, slopes, strict=True)
        )

    @np.errstate(all="ignore")
    def apply(self, name, *arguments, is_checked=True, **options):
        self.used.add(name)
        sources = [x for x in flatten((arguments, options))[0] if isinstance(x, Tensor)]
        edges = {id(x): x.data.view_as(x.data) for x in sources}
        wide, wide_options = map_nested(
            lambda x: Wide(edges[id(x)], x.dtype) if isinstance(x, Tensor) else x,
            (arguments, options),
        )
        expected = REFERENCES[name](*wide, **wide_options)
        actual = _eagerly(name, arguments, options) if self.is_eager and is_checked else None
        if isinstance(expected, tuple):
            pairs = zip(expected, actual or [None] * len(expected), strict=True)
            return tuple(self._result(name, *pair, sources) for pair in pairs)
        result = self._result(name, expected, actual, sources)
        if result.data.requires_grad:
            self._watch_gradients(result, [(x, edges[id(x)]) for x in sources])
        return result

    def _result(self, name, expected, actual, sources):
        dtype, data = expected.dtype, expected.data.detach()
        bound = torch.zeros(()) if expected.bound is None else expected.bound
        bound = bound.expand(data.shape).numpy()
        array = narrowed(data, dtype) if actual is None else np.asarray(actual)
        if actual is not None and self.trial is None:
            _verify(name, array, expected, bound)
        is_exact = dtype not in FLOATS or (expected.bound is None and name not in self.inexact)
        if not is_exact and self.trial is not None:
            info, values = ml_dtypes.finfo(dtype), array.astype(float)
            error = bound + expected.ulps * float(info.eps) * abs(values)
            error = np.nan_to_num(error, posinf=0) + float(info.smallest_subnormal)
            array = np.asarray(values + error * self._signs(array.shape)).astype(dtype)
        values = widened(array)
        self.is_finite &= bool(values.isfinite().all())
        return Tensor(
            self,
            array,
            with_values(expected.data, values) if expected.data.requires_grad else values,
            is_exact and all(x.is_exact for x in sources),
            not (bound < math.inf).all() or any(x.is_wild for x in sources),
        )

    def _signs(self, shape):
        return (1, -1)[self.trial] if self.trial < 2 else self.random.choice([-1, 1], shape)

    def _watch_gradients(self, result, edges):
        """A slope such as 1 - tanh(x)^2 is right beside 1 rather than beside itself, and a sum of
        them beside its terms. So a gradient's error goes by the largest numbers around it."""
        seen = []
        result.data.register_hook(seen.append)
        infos = [ml_dtypes.finfo(x.dtype) for x in (result, *(x for x, _ in edges)) if _is_real(x)]
        eps, tiny = (
            max(float(getattr(x, name)) for x in infos) for name in ("eps", "smallest_subnormal")
        )
        size = 1 + max(_largest(x.data) for x, _ in edges)

        def shaken(grad):
            if grad is None:
                return None
            above = _largest(seen[0]) if seen and seen[0] is not None else 0
            terms = max(1, result.data.numel() / max(grad.numel(), 1)) ** 0.5
            scale = _largest(grad) + above * terms * size
            self.is_finite &= scale < min(float(x.max) for x in infos) / 4
            if self.trial is None:
                return grad
            return grad + (2 * eps * scale + tiny) * torch.tensor(self._signs(grad.shape)).double()

        for _, edge in edges:
            if edge.requires_grad:
                edge.register_hook(shaken)

    def scan(self, cell, state, series, lengths=None, reverse=False):
        """A loop in Python. In its padding a series repeats its last real step."""
        self.used.add("scan")
        pick = functools.partial(self.apply, is_checked=False)
        batch, steps, *rest = series.shape
        ends = np.full(batch, steps) if lengths is None else lengths.array
        flat, shown, outputs = pick("reshape", series, batch * steps, *rest), state, {}

        def where_real(step, new, old):
            if isinstance(new, tuple):
                return tuple(where_real(step, *pair) for pair in zip(new, old, strict=True))
            is_real = (step < ends).reshape(batch, *[1] * (len(new.shape) - 1))
            return pick("if_then_else", self.lifted(is_real), new, old)

        for step in range(steps)[:: -1 if reverse else 1]:
            rows = self.lifted(np.arange(batch) * steps + np.minimum(step, ends.astype(int) - 1))
            shown = state if reverse else where_real(step, state, shown)
            after, output = cell(shown, pick("take", flat, rows, 0))
            state = where_real(step, after, state)
            outputs[step] = pick("index", where_real(step, output, False), np.s_[:, None])
        if not steps:
            output = cell(state, self.lifted(np.ones((batch, *rest), series.dtype)))[1]
            return state, pick("index", pick("index", output, np.s_[:, None]), np.s_[:, :0])
        return state, pick("concatenate", [outputs[step] for step in range(steps)], 1)


def _is_real(x):
    return x.dtype in FLOATS


def _largest(data):
    return float(data.detach().double().abs().max()) if data.numel() else 0.0
