"""Reductions and the functions made of them, against NumPy in long double."""

import itertools

import numpy as np
import pytest

import tensorkit as tk
from tensorkit import Ops
from tensorkit.testing import assert_close, check_operator

FLOATS = ("float32", "float64", "float16", "bfloat16")


def wide(x):
    return x.astype(np.longdouble)


def total(x, **options):
    return (
        np.sum(wide(x), **options) if x.dtype.kind == "f" else np.sum(x, dtype="int64", **options)
    )


def argmax(x, axis=None, keepdims=False):
    axes = sorted(
        np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    )
    kept = [n for i, n in enumerate(x.shape) if i not in axes]
    moved = np.moveaxis(x, axes, range(len(kept), x.ndim))
    found = moved.reshape(*kept, np.prod(moved.shape[len(kept) :], dtype=int)).argmax(-1)
    return np.expand_dims(found, axes) if keepdims else found


def logsumexp(x, axis=None, keepdims=False):
    shift = np.max(wide(x), axis, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(shift), shift, 0)
    result = np.log(np.exp(wide(x) - shift).sum(axis, keepdims=True)) + shift
    return result if keepdims else result.squeeze(axis)


def shifted(x, axis):
    return wide(x) - np.max(wide(x), axis, keepdims=True, initial=-np.inf)


def log_softmax(x, axis=-1):
    return shifted(x, axis) - np.log(np.exp(shifted(x, axis)).sum(axis, keepdims=True))


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def softmax_scale(x, axis=-1):
    """The exponential magnifies the rounding of x - max."""
    return softmax(x, axis) * np.nan_to_num(1 - shifted(x, axis), posinf=0)


def mean(x, **options):
    return np.mean(wide(x), **options)


def var(x, **options):
    return np.var(wide(x), **options)


def of_sizes(reference):
    return lambda x, **options: reference(abs(wide(x)), **options)


FUNCTIONS = {
    "sum_reduce": (Ops.sum_reduce, total, {"ulps": 2, "scale": of_sizes(total)}),
    "max_reduce": (Ops.max_reduce, np.max, {"ulps": 0}),
    "min_reduce": (Ops.min_reduce, np.min, {"ulps": 0}),
    "mean": (tk.mean, mean, {"ulps": 2, "scale": of_sizes(mean)}),
    "var": (tk.var, var, {"ulps": 8}),
    "argmax": (tk.argmax, argmax, {}),
    "logsumexp": (tk.logsumexp, logsumexp, {"ulps": 4, "scale": 4}),
    "softmax": (tk.softmax, softmax, {"ulps": 6, "scale": softmax_scale}),
    "log_softmax": (tk.log_softmax, log_softmax, {"ulps": 4, "scale": 1}),
}
AXES = [None, *(each for n in range(4) for each in itertools.combinations(range(3), n))]


def result_dtype(name, dtype):
    if name == "argmax" or (name == "sum_reduce" and dtype not in FLOATS):
        return "int64"
    if dtype in FLOATS or name in ("max_reduce", "min_reduce"):
        return dtype
    return "float32" if dtype in ("uint8", "bool") and name not in ("mean", "var") else "float64"


def check(name, dtype, **settings):
    op, reference, tolerance = FUNCTIONS[name]
    result = result_dtype(name, dtype)
    # A sum of zeros starts from +0, and an extreme of zeros may be either.
    check_operator(
        op,
        reference,
        dtypes=dtype,
        result_dtype=result,
        signed_zeros=False,
        **tolerance,
        **settings,
    )


def compare(name, x, **options):
    op, reference, tolerance = FUNCTIONS[name]
    scale = tolerance.get("scale", 0)
    scale = scale(x, **options) if callable(scale) else scale
    result = op(x, **options)
    assert result.dtype.name == result_dtype(name, x.dtype.name)
    assert_close(
        result, reference(x, **options), **tolerance | {"scale": scale}, signed_zeros=False
    )


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_matrices(name, axis):
    is_simple = name in ("sum_reduce", "max_reduce")
    layouts = tk.testing.LAYOUTS if is_simple else ["contiguous", "padded", "reversed"]
    check(name, "float32", shapes=["m n"], options={"axis": axis}, layouts=layouts)


@pytest.mark.parametrize("dtype", [each for each in tk.DTYPES if each != "float32"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_dtypes(name, dtype):
    check(name, dtype, shapes=["n"], layouts=["offset"], aliasing=False, large=False)


@pytest.mark.parametrize("dtype", tk.DTYPES)
@pytest.mark.parametrize("name", ["sum_reduce", "min_reduce"])
def test_columns_in_every_dtype(name, dtype):
    check(name, dtype, shapes=["m n"], options={"axis": 0}, layouts=["padded"], aliasing=False)


@pytest.mark.parametrize("axis", AXES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_combination_of_axes(name, axis):
    x = np.random.default_rng(0).normal(size=(5, 19, 11)).astype("float32")
    for each in (x, x.transpose(2, 0, 1)):
        compare(name, each, axis=axis)
    if "softmax" not in name:
        compare(name, x, axis=axis, keepdims=True)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *(((n,), None) for n in (1023, 1024, 1025, 4097, 32767, 32769, 65537, 600_001)),
        *(((3, n), 1) for n in (1025, 32769, 70_001)),
        *(((n, 3), 0) for n in (255, 257, 11_000, 70_001)),
        *(((n, m), 0) for n, m in ((9, 1023), (9, 1025), (257, 4099), (515, 65))),
        ((17, 40_000), 1),
        ((300, 3, 300), (0, 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_sizes_that_cross_the_pieces(name, shape, axis):
    compare(name, np.random.default_rng(0).normal(size=shape).astype("float32"), axis=axis)


@pytest.mark.parametrize(("shape", "axis"), [((100_003,), 0), ((3, 70_001), 1), ((70_001, 3), 0)])
def test_each_element_counts_once(shape, axis):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, shape, "int32")
    assert_close(Ops.sum_reduce(x, axis), x.sum(axis, "int64"))


@pytest.mark.parametrize("place", [0, 1023, 1024, 40_000, 99_999])
@pytest.mark.parametrize("value", [2.0, np.nan])
def test_argmax_finds_the_first_in_any_piece(value, place):
    x = np.ones(100_000, "float32")
    x[place::7] = value
    assert tk.argmax(x) == place
    assert_close(Ops.max_reduce(x), value)


def test_argmax_counts_in_c_order_whatever_the_strides():
    x = np.zeros((40, 50), "float32")
    x[3, 45] = x[30, 2] = 1
    for each in (x, x.T, x[::-1], x[::-1, ::-1].T):
        assert tk.argmax(each) == each.argmax()


def test_the_softmaxes_default_to_the_last_axis_and_the_rest_to_all():
    x = np.random.default_rng(0).normal(size=(4, 5)).astype("float32")
    for name in FUNCTIONS:
        compare(name, x)


def test_softmaxes_at_extremes():
    x = np.array([[1000, 1000, -np.inf], [-1e30, 0, -1e30]], "float32")
    assert_close(tk.softmax(x), [[0.5, 0.5, 0], [0, 1, 0]], ulps=0)
    assert_close(tk.log_softmax(x), [[-np.log(2)] * 2 + [-np.inf], [-1e30, 0, -1e30]])
    rows = np.array([[-np.inf, -np.inf], [np.inf, np.inf], [np.inf, -np.inf]], "float32")
    assert_close(tk.logsumexp(rows, 1), [-np.inf, np.inf, np.inf])


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("axis", [2, -3, (0, 0), (1, -1), 0.5, "0"], ids=repr)
def test_a_bad_axis_raises(name, axis):
    with pytest.raises((ValueError, TypeError), match=f"{name}.*ax"):
        FUNCTIONS[name][0](np.ones((2, 3)), axis)


@pytest.mark.parametrize("width", [2, 15, 16, 17])
def test_short_rows_give_the_same_bits_wherever_they_lie(width):
    x = np.random.default_rng(0).normal(size=(531, width)).astype(np.float32)
    weights = np.exp(x.astype(float))
    result = tk.softmax(x)
    assert_close(result, weights / weights.sum(1, keepdims=True), ulps=8)
    assert np.array_equal(tk.softmax(x[519:521]), result[519:521])
    assert np.array_equal(tk.softmax(x, out=x), result)
