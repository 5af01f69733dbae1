"""`check_gradient` passes right rules, rejects planted faults, and says when it cannot tell."""

import re

import numpy as np
import pytest
import torch

import tensorkit as tk
from tensorkit import Ops
from tensorkit.core.dtypes import FLOATS, numpy_dtype
from tensorkit.testing import check_gradient

pytestmark = pytest.mark.filterwarnings("error")

X = np.array([-1.7, -0.4, 0.3, 0.9, 2.2])


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def square_with(slope):
    return tk.scalar_op(lambda x: x * x, derivative=lambda x, result: slope(x), name="square")


@tk.kernel
def copy_kernel(k, x, out):
    for (row,) in k.tasks(x.shape[0]):
        for column in k.lanes(0, x.shape[1]):
            out[row, column] = x[row, column]


def copy_with(rule):
    return tk.Operator(
        "copy", shape=lambda x: x, kernel=copy_kernel, backward=lambda grad, x, result: rule(grad)
    )


SLIGHTLY_WRONG = square_with(lambda x: 2.002 * x)
DETACHED = copy_with(lambda grad: None)
FAULTS = {
    "sign": square_with(lambda x: -2 * x),
    "factor": SLIGHTLY_WRONG,
    "missing term": tk.scalar_op(lambda x: x * Ops.sin(x), derivative=lambda x, r: Ops.sin(x)),
    "transposed": copy_with(lambda grad: grad.T),
    "none": DETACHED,
    "ignores grad": copy_with(lambda grad: grad * 0 + 1),
}


@pytest.mark.parametrize("side", [3, 40])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_rule_fails(fault, side):
    with pytest.raises(AssertionError, match="wrong gradient of input 0 at"):
        check_gradient(FAULTS[fault], normal(side, side))


@pytest.mark.parametrize("dtype", FLOATS)
def test_narrow_inputs_do_not_hide_a_small_fault(dtype):
    with pytest.raises(AssertionError, match="wrong gradient"):
        check_gradient(SLIGHTLY_WRONG, X.astype(numpy_dtype(dtype)))


@pytest.mark.parametrize(("shape", "index"), [((3, 4), (2, 1)), ((200, 150), (117, 43))])
def test_one_wrong_element_is_named_with_both_values(shape, index):
    x, factors = normal(*shape), np.ones(shape)
    factors[index] = 1.001
    op = copy_with(lambda grad: grad * factors)
    with pytest.raises(AssertionError) as caught:
        check_gradient(lambda a, b: a + op(b), x, x)
    assert f"input 1 at {list(index)}, whose value is {x[index]:.9g}" in str(caught.value)
    claimed, found = map(float, re.findall(r"gives? +(\S+)", str(caught.value)))
    assert claimed / found == pytest.approx(1.001)


def test_a_small_element_is_held_to_its_own_size():
    op = tk.scalar_op(Ops.exp, derivative=lambda x, r: Ops.if_then_else(x < -5, 1.001 * r, r))
    with pytest.raises(AssertionError, match=r"at \[1\]"):
        check_gradient(op, np.array([8.0, -8.0]))


def test_a_fault_in_any_result_fails():
    with pytest.raises(AssertionError, match="wrong gradient"):
        check_gradient(lambda x: {"a": x, "b": (x > 0, SLIGHTLY_WRONG(x))}, X)


@pytest.mark.parametrize(
    ("dtype", "factor"), [("float32", 1.001), ("float16", 1.05), ("bfloat16", 1.3)]
)
def test_a_rule_that_is_wrong_in_one_dtype_fails(dtype, factor):
    op = copy_with(lambda grad: grad * (factor if grad.dtype.name == dtype else 1))
    assert check_gradient(op, normal(2, 3)) == 6
    with pytest.raises(AssertionError, match=f"wrong {dtype} gradient of input 0 at"):
        check_gradient(op, normal(2, 3).astype(numpy_dtype(dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_in_a_right_rule_passes(dtype):
    x = normal(4, 5).astype(numpy_dtype(dtype))
    assert check_gradient(lambda x: Ops.tanh(x + 5), x) == 20
    assert check_gradient(lambda x: Ops.sin(x * 300.7), x) == 20
    assert check_gradient(lambda x, y: tk.log_softmax(x @ y.T), x, x) == 40


@pytest.mark.parametrize("scale", [1e-100, 1e-9, 1e9, 1e100])
def test_steps_follow_the_values(scale):
    for op in (Ops.log, Ops.sqr, Ops.relu):
        assert check_gradient(op, abs(X) * scale) == 5
    with pytest.raises(AssertionError, match="wrong gradient"):
        check_gradient(SLIGHTLY_WRONG, X * scale)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (Ops.sin, X * 1e6),
        (Ops.exp, X * 1e-20),
        (Ops.tanh, X * 12),
        (Ops.sqr, X * 0),
        (Ops.floor, X * 1e4 + 0.5),
        (tk.var, X + 1e6),
        (tk.softmax, X * 30),
        (tk.logsumexp, np.array([1.0, -np.inf, 2.0])),
        (lambda x: Ops.cos(x) - 1, X * 1e-3),
        (lambda x: Ops.sum_reduce(tk.softmax(x)), X),
        (lambda x: Ops.relu(x - 1), 1 + X * 1e-6),
    ],
)
def test_awkward_values_pass(function, x):
    assert check_gradient(function, x) == x.size


@pytest.mark.parametrize(("scale", "offset"), [(1e-20, 1), (1, 1e9)])
def test_a_slope_that_a_small_step_would_lose_is_still_found(scale, offset):
    with pytest.raises(AssertionError, match="wrong gradient"):
        check_gradient(lambda x: DETACHED(x) + offset, normal(2, 2) * scale)


@pytest.mark.parametrize(
    ("op", "cause"),
    [(Ops.relu, "kink.*0 below"), (Ops.abs, "kink"), (Ops.sgn, "jump"), (Ops.floor, "jump")],
)
def test_a_kink_is_reported_and_not_blamed(op, cause):
    with pytest.warns(RuntimeWarning, match=rf"1 of 3 elements.*input 0 at \[1\].*{cause}"):
        assert check_gradient(op, np.array([-1.5, 0.0, 1.5])) == 2


def test_the_edge_of_a_domain_is_reported():
    with pytest.warns(RuntimeWarning, match="not finite on both sides"):
        assert check_gradient(lambda x: x**2.5, np.array([0.0, 1.0])) == 1


def test_a_kink_does_not_excuse_other_elements():
    op = tk.scalar_op(Ops.relu, derivative=lambda x, result: 1)
    with pytest.raises(AssertionError, match=r"wrong gradient of input 0 at \[2\]"):
        check_gradient(op, np.array([0.0, 1.0, -0.01]))


def test_a_kink_in_a_large_input_is_isolated():
    x = normal(5000)
    x[1234] = 0
    with pytest.warns(RuntimeWarning, match=r"1 of 5000 elements.*\[1234\]"):
        assert check_gradient(Ops.relu, x) == 4999


def test_many_kinks_leave_the_rest_of_a_large_input_checked():
    with pytest.warns(RuntimeWarning, match="kink"):
        assert check_gradient(Ops.relu, np.maximum(normal(2000), 0)) > 800


def test_the_cost_of_a_large_input_is_bounded(monkeypatch):
    calls, plain = [], tk.testing.objective.Call.results
    monkeypatch.setattr(
        tk.testing.objective.Call, "results", lambda *given: calls.append(1) or plain(*given)
    )
    assert check_gradient(Ops.tanh, normal(50_000)) == 50_000
    assert len(calls) < 300
    calls.clear()
    check_gradient(Ops.tanh, normal(300), max_elements=300)
    assert len(calls) > 1200


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (Ops.log, X, r"result 0 is nan at \[0\]"),
        (Ops.tanh, np.array([1, np.nan]), r"result 0 is nan at \[1\]"),
        (Ops.sqrt, np.array([1.0, 0.0]), r"gradient of input 0 is -?inf at \[1\]"),
        (square_with(lambda x: x * np.nan), X, r"gradient of input 0 is nan at \[0\]"),
        (Ops.tanh, np.empty((0, 3)), "nothing was compared"),
        (tk.argmax, X, "nothing was compared"),
        (Ops.relu, np.zeros(3), "nothing was compared.*kink"),
        (lambda x: x + 1e30, X, "nothing was compared.*rounding"),
    ],
)
def test_nothing_passes_without_a_comparison(function, x, message):
    with pytest.raises(AssertionError, match=message):
        check_gradient(function, x)


def test_integers_numbers_and_options_are_left_alone():
    def function(x, indices, scale, power, *, axis):
        return tk.take(x, indices, axis) ** power * scale

    assert (
        check_gradient(function, normal(2, 3), np.array([2, 2]), 0.5, 2, options={"axis": 1}) == 6
    )


def test_argnums_chooses_inputs_and_the_others_need_no_rule():
    ruleless = tk.scalar_op(lambda x: x * x)
    function = tk.compile(lambda x, y, z: x * SLIGHTLY_WRONG(y) * ruleless(z))
    assert check_gradient(function, X, X, X, argnums=0) == 5
    with pytest.raises(AssertionError, match="input 1"):
        check_gradient(function, X, X, X, argnums=(0, -2))


def test_nested_inputs_are_named_by_their_path():
    with pytest.raises(AssertionError, match=r"input 0\['w'\]\[1\] at"):
        check_gradient(lambda p: p["w"][0] + SLIGHTLY_WRONG(p["w"][1]), {"w": [X, X]})


def test_any_kind_of_tensor_is_taken_and_left_unchanged():
    x = X.copy()
    inputs = tk.view(x)[::-1], torch.tensor(X, requires_grad=True), X.astype(">f8"), np.array(2.0)
    assert check_gradient(lambda a, b, c, d: a * b * c * d, *inputs) == 16
    assert np.array_equal(x, X)


def test_the_seed_fixes_the_cotangents():
    def message(seed):
        with pytest.raises(AssertionError) as caught:
            check_gradient(SLIGHTLY_WRONG, X, seed=seed)
        return str(caught.value).splitlines()[1]

    assert message(1) == message(1) != message(2)


def test_tolerances_can_be_loosened():
    assert check_gradient(SLIGHTLY_WRONG, X, rtol=2e-3) == 5
    assert check_gradient(SLIGHTLY_WRONG, X, atol=0.01) == 5


@pytest.mark.parametrize(
    ("op", "inputs", "settings", "message"),
    [
        (Ops.add, (np.arange(3), 1.0), {}, "no input is a float tensor"),
        (Ops.add, (X, 1.0), {"argnums": 1}, r"argnums=1.*\[0\]"),
        (Ops.add, (X, X), {"argnums": 2}, "argnums=2"),
        (Ops.add, (X, X), {"argnums": ()}, "argnums"),
        (Ops.add, (X, X), {"rtol": np.nan}, "rtol"),
        (Ops.add, (X, X), {"atol": np.inf}, "atol"),
        (Ops["float32"].tanh, (X.astype("float32"),), {}, "must also take float64"),
    ],
)
def test_bad_arguments_raise(op, inputs, settings, message):
    with pytest.raises(ValueError, match=message):
        check_gradient(op, *inputs, **settings)


def test_it_runs_where_it_is_told_or_where_the_inputs_are(device):
    assert check_gradient(Ops.mul, X.astype("float32"), X, argnums=0, device=device) == 5
    with pytest.raises(AssertionError, match=f"on {device}.*wrong gradient"):
        check_gradient(SLIGHTLY_WRONG, tk.view(X).to(device))
