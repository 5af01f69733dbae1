"""Python's operators on views, which mean what they do in NumPy."""

import operator

import numpy as np
import pytest

import tensorkit as tk
from tensorkit.testing import assert_close, check_operator

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
BITWISE = ["and", "or", "xor"]


def check(name, dtype, arity=2, **settings):
    function = getattr(operator, f"__{name}__")

    def on_views(*inputs):
        result = function(*map(tk.view, inputs))
        assert type(result) is tk.TensorView
        return result

    shapes = ["n"] * arity
    check_operator(
        on_views,
        function,
        dtypes=dtype,
        shapes=shapes,
        layouts=["offset"],
        large=False,
        **{"ulps": 0} | settings,
    )


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", *COMPARISONS])
def test_arithmetic_and_comparisons(name, dtype):
    check(name, dtype)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", "bool"])
@pytest.mark.parametrize("name", [*BITWISE, "invert"])
def test_bitwise(name, dtype):
    check(name, dtype, arity=1 if name == "invert" else 2)


@pytest.mark.parametrize("name", ["neg", "pos", "abs"])
def test_unary(name):
    check(name, "float32", arity=1)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32", "int64", "uint8"])
@pytest.mark.parametrize("function", [operator.floordiv, operator.mod])
def test_division_with_remainder_at_every_corner(function, dtype):
    if "float" in dtype:
        values = np.array(
            [0, -0.0, 0.1, 1, -1, 2.5, -2.5, 7, -7, 1000, np.inf, -np.inf, np.nan], dtype
        )
    else:
        info = np.iinfo(dtype)
        values = np.array([0, 1, -1, 2, -2, 3, 7, -7, 8, info.min, info.max]).astype(dtype)
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        assert_close(function(tk.view(x), tk.view(y)), function(x, y), ulps=0)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint8"])
@pytest.mark.parametrize("function", [operator.floordiv, operator.mod])
def test_division_with_remainder_near_whole_ratios_of_every_size(function, dtype):
    random, count = np.random.default_rng(0), 20_000
    with np.errstate(all="ignore"):
        y = random.integers(0, 256, count * np.dtype(dtype).itemsize, "uint8").view(dtype)
        width = 8 * y.itemsize
        ratio = random.integers(-(2**63), 2**63, count) >> random.integers(64 - width, 64, count)
        step = random.integers(-1, 2, count).astype(dtype)
        if "int" in dtype:
            y = y >> random.integers(0, width, count).astype(dtype)
        x = y * ratio.astype(dtype)
        x += step if "int" in dtype else step * np.spacing(x)
        assert_close(function(tk.view(x), tk.view(y)), function(x, y), ulps=0)


@pytest.mark.parametrize("function", [operator.floordiv, operator.mod])
@pytest.mark.parametrize("divisor", [1, 4, 3, -4, 0])
def test_division_by_a_compiled_constant(function, divisor):
    x = np.array([-(2**31), -9, -8, -1, 0, 5, 2**31 - 1], "int32")
    with np.errstate(all="ignore"):
        assert_close(tk.compile(lambda x: function(x, divisor))(x), function(x, divisor))


@pytest.mark.parametrize("name", [*ARITHMETIC, *COMPARISONS, *BITWISE])
def test_a_number_on_either_side(name):
    function, x = getattr(operator, f"__{name}__"), np.array([1, 2, 3, 7], "int32")
    for result, expected in [
        (function(tk.view(x), 3), function(x, 3)),
        (function(3, tk.view(x)), function(3, x)),
    ]:
        assert (type(result), result.dtype) == (tk.TensorView, expected.dtype)
        assert_close(result, expected, ulps=0)


@pytest.mark.parametrize("name", [*ARITHMETIC, *BITWISE, "matmul"])
def test_in_place_updates_the_memory(name):
    function, dtype = getattr(operator, f"__i{name}__"), "float32" if name == "truediv" else "int32"
    memory = np.arange(1, 13, dtype=dtype).reshape(3, 4)
    other, expected = np.array([[2, 3], [1, 5]], dtype), memory.copy()
    function(expected[:2, :2], other)
    target = tk.view(memory)[:2, :2]
    assert function(target, other) is target
    assert_close(memory, expected, ulps=0)


def test_in_place_rounds_a_wider_operand():
    x = tk.view(np.ones(3, "float32"))
    x += np.full(3, 0.1)
    assert x.dtype == np.float32
    assert_close(x, 1.1, ulps=0)


@pytest.mark.parametrize(
    ("function", "other"),
    [(operator.iadd, 0.5), (operator.itruediv, 2), (operator.iadd, np.ones((2, 3), "int32"))],
)
def test_in_place_never_changes_kind_or_shape(function, other):
    x = np.array([1, 2, 3], "int32")
    with pytest.raises(ValueError, match=r"add|div"):
        function(tk.view(x), other)
    assert x.tolist() == [1, 2, 3]


@pytest.mark.parametrize("function", [lambda x: x & x, lambda x: x | 1, operator.invert])
def test_floats_have_no_bits_to_combine(function):
    with pytest.raises(tk.DTypeError, match="float32"):
        function(tk.zeros(3))
