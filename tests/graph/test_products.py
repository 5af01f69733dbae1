"""Work that is fused into a product, with whole numbers so that every order of summation agrees."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkit as tk
from tensorkit import Ops
from tensorkit.graph.schedules import product


def whole(*shapes, order="C"):
    random = np.random.default_rng(0)
    return [random.integers(-4, 5, shape).astype(np.float32, order) for shape in shapes]


def layer(x, weight, bias):
    return Ops.relu(x @ weight + bias)


def test_a_layer_is_one_kernel(mirrored):
    x, weight, bias = whole((9, 20), (20, 40), 40)
    assert ": 1 kernel\n" in tk.compile(layer).explain(x, weight, bias)
    assert np.array_equal(tk.compile(layer)(x, weight, bias), np.maximum(x @ weight + bias, 0))


def test_a_product_waits_for_an_operand_that_is_computed_after_it(mirrored):
    x, weight, bias = whole((9, 20), (20, 40), 40)
    gated = tk.compile(lambda x, weight, bias: Ops.relu(x @ weight) * Ops.exp(bias))
    assert ": 2 kernels\n" in gated.explain(x, weight, bias)
    assert np.array_equal(gated(x, weight, bias), np.maximum(x @ weight, 0) * Ops.exp(bias))


@pytest.mark.parametrize("use", [lambda y: y[0], Ops.sum_reduce, lambda y: (y.T @ y)[1]])
def test_but_not_for_one_that_is_computed_from_it(use, mirrored):
    def function(x, weight):
        return (y := x @ weight) * Ops.tanh(use(y) / 1000)

    x, weight = whole((9, 20), (20, 40))
    assert np.array_equal(tk.compile(function)(x, weight), function(tk.view(x), weight))


@settings(max_examples=60)
@given(
    st.integers(1, 70) | st.integers(250, 270),
    st.integers(0, 40) | st.integers(500, 1100),
    st.integers(1, 150),
    st.sampled_from("CF"),
    st.sampled_from("CF"),
)
def test_any_shape_and_order(m, k, n, first, second):
    (x, bias), (weight,) = whole((m, k), n, order=first), whole((k, n), order=second)
    assert np.array_equal(tk.compile(layer)(x, weight, bias), np.maximum(x @ weight + bias, 0))


@pytest.mark.parametrize("width", [3, 40])
def test_a_costly_update_takes_the_place_of_its_weights(mirrored, width):
    x, errors, weight = whole((30, 20), (30, width), (20, width))
    expected = weight - (x.T @ errors) / np.sqrt(abs(weight) + 1)
    update = tk.compile(lambda w, x, e: w - (x.T @ e) / Ops.sqrt(abs(w) + 1))
    assert np.array_equal(update(weight, x, errors, out=weight), expected)


@pytest.mark.parametrize("position", [0, 1])
def test_the_result_may_take_the_place_of_a_factor(mirrored, position):
    factors = whole((40, 40), (40, 40))
    expected = factors[0] @ factors[1] + factors[position]
    function = tk.compile(lambda *both: both[0] @ both[1] + both[position])
    assert np.array_equal(function(*factors, out=factors[position]), expected)


def test_the_product_and_what_follows_it_can_both_be_results(mirrored):
    a, b = whole((2, 5, 7), (7, 33))
    plain, sign, total = tk.compile(lambda a, b: (c := a @ b, c > 0, Ops.sum_reduce(c, -1)))(a, b)
    assert np.array_equal(plain, a @ b) and np.array_equal(sign, a @ b > 0)
    assert np.array_equal(total, (a @ b).sum(-1))


def test_work_follows_cublas_in_a_kernel_of_its_own(cuda, monkeypatch):
    monkeypatch.setattr(product, "LARGEST_FUSED_ON_GPU", 0)
    x, weight, bias = whole((9, 20), (20, 40), 40)
    placed, compiled = [tk.view(each).to(cuda) for each in (x, weight, bias)], tk.compile(layer)
    assert "0: cublas_gemm" in compiled.explain(*placed)
    assert np.array_equal(compiled(*placed).numpy(), np.maximum(x @ weight + bias, 0))


def test_factors_whose_rows_would_share_cache_sets(threads):
    def function(x, errors):
        return (x + 1).T @ errors, x.T @ errors, (x + 1).reshape(-1)

    x, errors = whole((600, 512), (600, 100))
    for count in (1, 3):
        threads(count)
        assert all(map(np.array_equal, tk.compile(function)(x, errors), function(x, errors)))


def test_a_very_long_inner_axis_whose_last_part_is_short():
    a, b = whole((3, 511 * 600 + 2), (17, 511 * 600 + 2))
    assert np.array_equal(tk.matmul(a, b.T), a.astype(float) @ b.T)


@pytest.mark.parametrize(("height", "width"), [(3, 37), (12, 64), (7, 100), (60, 33), (130, 5)])
@pytest.mark.parametrize("terms", [19, 700, 1027, 2600])
def test_a_transposed_factor_with_few_rows_or_many_terms(height, width, terms):
    random = np.random.default_rng(terms)
    x, grad, before = (
        random.integers(-3, 4, shape).astype(np.float32)
        for shape in ((terms, height), (terms, width), (height, width))
    )
    expected = before + x.T @ grad
    assert np.array_equal(accumulate(before, x, grad, out=before), expected)


accumulate = tk.compile(lambda total, x, grad: total + x.T @ grad)
