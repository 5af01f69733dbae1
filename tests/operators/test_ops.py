"""Every entry of `Ops`, in every dtype, against a reference that shares no code with it."""

import math

import mpmath
import numpy as np
import pytest

import tensorkit as tk
from tensorkit import Ops
from tensorkit.testing import assert_close, check_operator

FLOATS = ("float32", "float64", "float16", "bfloat16")
REDUCTIONS = {"sum_reduce": np.sum, "max_reduce": np.max, "min_reduce": np.min}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gate(x, share):
    """x·share, with its limit at -inf."""
    return np.where(x == -np.inf, -0.0, x * share)


def in_float64(function):
    return lambda x: np.vectorize(function, otypes=[float])(x.astype(float))


def sign(x):
    return x if x.dtype == bool else np.sign(x)


def reaches(x, c):
    return abs(x.astype(np.longdouble)) >= c


def round_half_away(x):
    if x.dtype.kind != "f":
        return x
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


# These are given long doubles.
APPROXIMATE = {
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "log": np.log,
    "log1p": np.log1p,
    "exp": np.exp,
    "expm1": np.expm1,
    "erf": in_float64(math.erf),
    "sigmoid": sigmoid,
    "softplus": lambda x: np.logaddexp(0, x),
    "gelu": lambda x: gate(x, in_float64(math.erfc)(-x / math.sqrt(2)) / 2),
    "silu": lambda x: gate(x, sigmoid(x)),
    "logaddexp": np.logaddexp,
}
EXACT = {
    "sqrt": lambda x: np.sqrt(x.astype(float)),
    "abs": np.abs,
    "sqr": lambda x: x * x,
    "neg": np.negative,
    "sgn": sign,
    "round": round_half_away,
    "floor": np.floor,
    "ceil": np.ceil,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.true_divide,
    "max": np.maximum,
    "min": np.minimum,
    "pow": lambda x, y: np.power(x.astype(np.longdouble) if x.dtype.kind == "f" else x, y),
    "negate": np.logical_not,
    "eq": np.equal,
    "neq": np.not_equal,
    "gt": np.greater,
    "lt": np.less,
    "geq": np.greater_equal,
    "leq": np.less_equal,
    "and_": np.logical_and,
    "or_": np.logical_or,
    "clip": lambda x, c: np.where(reaches(x, c) | (c != c), sign(x) * c, x),
    "bump": lambda x, c: ~reaches(x, c),
    "relu": lambda x: np.maximum(x, np.zeros_like(x)),
    "relu_back": lambda x: x > 0,
    "prelu": lambda x, a: np.where(x > 0, x, a * x),
    "prelu_back": lambda x, a: np.where(x > 0, np.ones_like(a), a),
    "if_then_else": lambda c, a, b: np.where(c != 0, a, b),
}
PRECISE = {
    "tanh": mpmath.tanh,
    "sin": mpmath.sin,
    "cos": mpmath.cos,
    "tan": mpmath.tan,
    "log": mpmath.log,
    "log1p": mpmath.log1p,
    "exp": mpmath.exp,
    "expm1": mpmath.expm1,
    "erf": mpmath.erf,
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "softplus": lambda x: mpmath.log1p(mpmath.exp(x)),
    "gelu": lambda x: x * mpmath.ncdf(max(-100, min(x, 100))) if x > -100 else x * 0,
    "silu": lambda x: x / (1 + mpmath.exp(-x)),
}
# Which zero they give for a zero operand is not specified.
EITHER_ZERO = {"max", "min", "relu", "clip"}
UNDEFINED = {("neg", "bool"), ("sub", "bool")}
ELEMENTWISE = [name for name in Ops if name not in REDUCTIONS]


def long_double(number):
    high = float(number)
    rest = float(number - high) if math.isfinite(high) else 0
    return np.longdouble(high) + rest if high else np.longdouble(high)


def precise(name):
    """The function by mpmath, and by the usual reference at zeros and where it is not finite."""

    def reference(x):
        result = APPROXIMATE[name](x.astype(np.longdouble)).astype(np.longdouble)
        with mpmath.workprec(120):
            for i in np.flatnonzero(np.isfinite(result) & np.isfinite(x) & (result != 0)):
                result.flat[i] = long_double(PRECISE[name](mpmath.mpf(float(x.flat[i]))))
        return result

    return reference


def result_dtype(name, dtype):
    if dtype in FLOATS or name not in (*APPROXIMATE, "sqrt", "div"):
        return dtype
    return "float32" if dtype in ("uint8", "bool") and name != "div" else "float64"


def check(name, dtype, **settings):
    result = result_dtype(name, dtype)

    def widened(*inputs):
        return APPROXIMATE[name](*(x.astype(float).astype(np.longdouble) for x in inputs))

    reference = EXACT.get(name, widened)
    if name in ("erf", "gelu") and result == "float64":
        reference = precise(name)
    if name in APPROXIMATE or name == "pow":
        settings["ulps"] = 3.5 if result in ("float32", "float64") else 0.51
    if name == "pow" and dtype not in FLOATS:
        settings["domain"] = [None, (0, 70)]
    settings = {"ulps": 0, "signed_zeros": name not in EITHER_ZERO} | settings
    check_operator(getattr(Ops, name), reference, dtypes=dtype, result_dtype=result, **settings)


def test_every_op_has_a_reference():
    assert sorted(Ops) == sorted([*APPROXIMATE, *EXACT, *REDUCTIONS])
    assert len(list(Ops)) == 48


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_float32_in_every_layout(name, device):
    check(name, "float32", device=device)


@pytest.mark.parametrize("dtype", [each for each in tk.DTYPES if each != "float32"])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_other_dtypes(name, dtype):
    op = getattr(Ops, name)
    if (name, dtype) in UNDEFINED:
        with pytest.raises(tk.DTypeError, match=f"{name}.*bool"):
            op(*[np.ones(3, dtype)] * op.formula.arity)
        return
    shapes = ["n"] * op.formula.arity
    check(name, dtype, shapes=shapes, layouts=["offset"], aliasing=False, large=False)


@pytest.mark.parametrize("dtype", [each for each in tk.DTYPES if each != "float32"])
def test_other_dtypes_in_every_layout(dtype):
    check("add", dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", PRECISE)
def test_transcendentals_over_the_whole_range(name, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    exponents = random.uniform(info.minexp - info.nmant, info.maxexp - 1, 300)
    limit = float(np.log(info.max))
    sizes = [2**exponents, 2 ** random.uniform(-8, 6, 300), random.uniform(0, 1.2 * limit, 200)]
    near = [np.arange(1, 50) * np.pi / 2, 1 + random.normal(0, 1e-4, 50)]
    x = np.concatenate([*sizes, *near]).astype(dtype)
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        expected = precise(name)(x)
    assert_close(getattr(Ops, name)(x), expected, ulps=3.5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pow_over_the_whole_range(dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    # The logarithm's series is least accurate at the square root of 2.
    near = [random.normal(middle, 0.01, 500) for middle in (-0.5, 0, 0.5)]
    logs = np.concatenate([random.uniform(info.minexp, -info.minexp, 500), *near])
    x = (2**logs).astype(dtype)
    y = (random.uniform(info.minexp - info.nmant, info.maxexp, x.size) / logs).astype(dtype)
    with mpmath.workprec(120):
        expected = [
            long_double(mpmath.mpf(float(a)) ** float(b)) for a, b in zip(x, y, strict=True)
        ]
    assert_close(Ops.pow(x, y), np.array(expected), ulps=3.5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", PRECISE)
def test_every_16_bit_input(name, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        expected = APPROXIMATE[name](x.astype(float))
    assert_close(getattr(Ops, name)(x), expected, ulps=0.51)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_python_numbers_and_compiled_functions(name):
    op = getattr(Ops, name)
    numbers = (0.75, -1.5, 2.0)[: op.formula.arity]
    expected = (APPROXIMATE | EXACT)[name](*map(np.array, numbers)).astype(float)
    assert type(op(*numbers)) is float
    assert_close(op(*numbers), expected)
    typed = getattr(Ops["float32"], name)(*numbers)
    assert type(typed) is np.float32
    assert_close(typed, expected)
    arrays = [np.full(5, each) for each in numbers]
    assert_close(tk.compile(lambda *xs: op(*xs))(*arrays), np.full(5, expected))


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_leave_a_number_as_it_is(name):
    op = getattr(Ops, name)
    assert (op(-2.5), op(3)) == (-2.5, 3)
    assert type(op(np.float32(1.5))) is np.float32
    whole = op(tk.view(np.array([[1.0, 4.0], [2.0, -3.0]])))
    assert (type(whole), whole.shape) == (tk.TensorView, ())
    assert whole.item() == REDUCTIONS[name]([1, 4, 2, -3])


@pytest.mark.parametrize(("dtype", "depth"), [("float32", 7), ("float64", 10)])
def test_logaddexp_where_its_terms_cancel(dtype, depth):
    random = np.random.default_rng(0)
    share = 10 ** -random.uniform(0, 12, 2000) / 2
    excess = random.choice([-1, 1], 2000) * 10 ** -random.uniform(0, depth, 2000)
    x, y = np.log(share * (1 + excess)).astype(dtype), np.log1p(-share).astype(dtype)
    with mpmath.workprec(200):
        exact = [
            long_double(mpmath.log(mpmath.exp(a) + mpmath.exp(b)))
            for a, b in zip(x.tolist(), y.tolist(), strict=True)
        ]
    is_covered = abs(np.array(exact)) > 10.0**-depth * abs(y)
    assert_close(Ops.logaddexp(x, y)[is_covered], np.array(exact)[is_covered], ulps=3.5)
    assert is_covered.sum() > 1900
