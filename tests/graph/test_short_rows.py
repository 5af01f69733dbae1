"""Many short rows, which a CPU takes in strips, and one row times a matrix that lies by columns."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import tensorkit as tk
from tensorkit import Ops

RANDOM = np.random.default_rng(0)
widths, counts = st.integers(2, 63), st.integers(2048, 2200)


def whole(*shape, dtype=np.float32):
    return RANDOM.integers(-4, 5, shape).astype(dtype)


OTHERS = {
    "row": lambda rows, width: whole(width),
    "column": lambda rows, width: whole(rows, 1),
    "transposed": lambda rows, width: whole(width, rows).T,
    "backwards": lambda rows, width: whole(rows, width)[::-1, ::-1],
    "stack": lambda rows, width: whole(3, 1, width),
    "stack of columns": lambda rows, width: whole(2, rows, 3)[..., 1:2],
    "row of every other": lambda rows, width: whole(2 * width, dtype=np.float16)[::2],
}


@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
@given(counts, widths)
def test_elementwise_work_leaves_the_padding_alone(other, rows, width):
    x, y = whole(rows, width), other(rows, width)
    room = np.full((*np.broadcast_shapes(x.shape, y.shape)[:-1], width + 1), 99, np.float32)
    assert np.array_equal(Ops.sub(x, y, out=room[..., :-1]), x - y) and (room[..., -1] == 99).all()


@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
@given(st.integers(512, 9000), st.integers(2, 17))
def test_rows_without_padding_are_taken_in_runs(other, rows, width):
    x, y = whole(rows, width), other(rows, width)
    expected = x - y
    room = np.full(expected.size + 40, 99, np.float32)
    out = room[:-40].reshape(expected.shape)
    assert np.array_equal(Ops.sub(x, y, out=out), expected) and (room[-40:] == 99).all()
    assert np.array_equal(Ops.lt(y, x), y < x)


@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.randoms(), st.integers(0, 1))
def test_small_axes_behind_a_long_one(small, random, place):
    x = whole(*small[:place], 530, *small[place:])
    axes = random.sample(range(x.ndim), x.ndim)
    assert np.array_equal(tk.transpose(x, axes), x.transpose(axes))


@given(st.integers(16, 150), *[st.integers(2, 12)] * 3, st.booleans())
def test_stacks_of_small_products(count, height, terms, width, is_swapped):
    a, bias = whole(2, count, height, terms), whole(width)
    b = whole(count, width, terms).mT if is_swapped else whole(count, terms, width)
    assert "multiply_stacks" in _layer.explain(a, b, bias)
    assert np.array_equal(_layer(a, b, bias), np.maximum(a @ b + bias, 0))


@pytest.mark.parametrize("width", [2, 3, 19])
def test_in_place_and_with_rare_values_the_bits_are_those_of_one_long_row(width):
    x = (50 * RANDOM.normal(size=(2100, width + 1))).astype(np.float32)[:, :width]
    expected = Ops.exp(x.flatten()).reshape(x.shape)
    assert "map_strips" in Ops.exp.explain(x, out=x)
    assert np.array_equal(Ops.exp(x, out=x), expected)


def test_a_check_sees_every_element():
    x = whole(2100, 4)[:, :3]
    x[-1, -1] = np.nan
    with pytest.raises(ValueError, match=r"\(2099, 2\)"):
        tk.checked.tanh(x)


@given(counts, widths, st.sampled_from([(), (2,)]))
def test_take_along_either_axis(rows, width, batch):
    x = whole(*batch, rows, width)
    for axis, extent in (-2, rows), (-1, width):
        indices = RANDOM.integers(-extent, extent, extent)
        assert np.array_equal(tk.take(x, indices, axis), np.take(x, indices, axis))


@pytest.mark.parametrize("width", [16, 17, 24, 25, 48, 49, 511, 512])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_reductions_on_both_sides_of_each_change_of_kernel(width, dtype):
    x = RANDOM.normal(size=(2, 300, 2 * width)).astype(dtype)[..., ::2]
    expected = scipy.special.log_softmax(x.astype(np.float64), -1)
    assert np.allclose(tk.log_softmax(x), expected, rtol=64 * np.finfo(dtype).eps, atol=0)
    assert np.array_equal(tk.argmax(x, -1), x.argmax(-1))
    assert np.array_equal(Ops.max_reduce(x, -1), x.max(-1))


@given(st.integers(1, 2), st.integers(32, 99) | st.integers(8190, 8300), st.integers(2, 140))
def test_a_row_or_two_times_a_transposed_matrix(rows, terms, columns):
    x, weight, bias = whole(2, rows, terms), whole(2, columns, terms).mT, whole(columns)
    assert "multiply_columns" in _layer.explain(x, weight, bias)
    assert np.array_equal(_layer(x, weight, bias), np.maximum(x @ weight + bias, 0))


_layer = tk.compile(lambda x, weight, bias: Ops.relu(x @ weight + bias))


@given(st.integers(17, 300), st.integers(2, 15), st.integers(2, 16))
def test_a_stack_of_matrices_times_a_stack_of_vectors(count, height, terms):
    a, b = whole(count, height, terms), whole(count, terms, 1)
    assert np.array_equal(tk.matmul(a, b), a @ b)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("order", "CF")
def test_a_large_product_packs_its_right_factor_once(dtype, order):
    a, b = (whole(*shape, dtype=dtype).copy(order) for shape in ((531, 601), (601, 229)))
    bias = whole(229, dtype=dtype)
    assert "pack_panels" in _layer.explain(a, b, bias)
    assert np.array_equal(_layer(a, b, bias), np.maximum(a.astype(float) @ b + bias, 0))
