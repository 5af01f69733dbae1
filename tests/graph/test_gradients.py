"""`tk.grad` and `tk.value_and_grad`, against PyTorch."""

import numpy as np
import pytest
import torch

import tensorkit as tk
from tensorkit import Ops

pytestmark = pytest.mark.usefixtures("mirrored")
RANDOM = np.random.default_rng(0)


def by_torch(function, *arrays):
    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    value = function(*tensors)
    return value.item(), [each.numpy() for each in torch.autograd.grad(value, tensors)]


def network(x, first, bias, second):
    return -tk.mean(tk.log_softmax(Ops.tanh(x @ first + bias) @ second)[..., 0])


@pytest.mark.parametrize("batch", [(7,), (2, 5)])
@pytest.mark.parametrize("outputs", [3, 21])
def test_a_network_has_pytorchs_value_and_gradients(batch, outputs):
    arrays = [RANDOM.normal(size=each) for each in ((*batch, 4), (4, 19), 19, (19, outputs))]
    expected, slopes = by_torch(
        lambda x, w, b, v: -((x @ w + b).tanh() @ v).log_softmax(-1)[..., 0].mean(), *arrays
    )
    value, found = tk.value_and_grad(network, (0, 1, 2, 3))(*arrays)
    assert value == pytest.approx(expected, rel=1e-12)
    for ours, theirs in zip(found, slopes, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_gradients_flow_back_through_views_and_repeated_uses():
    x = RANDOM.normal(size=(4, 6))
    ours = tk.grad(lambda x: Ops.sum_reduce(x.T.reshape(3, 8)[1:, ::2] * x[:2, :4] * x[0, 1]))(x)
    _, (theirs,) = by_torch(lambda x: (x.T.reshape(3, 8)[1:, ::2] * x[:2, :4] * x[0, 1]).sum(), x)
    np.testing.assert_allclose(ours, theirs, atol=1e-13)


def test_a_gradient_is_nested_as_its_argument():
    weights = {"used": [np.full(2, 3.0), 2.0], "unused": np.ones((1, 2), np.float32)}
    found = tk.grad(lambda w: Ops.sum_reduce(w["used"][0] * w["used"][1]))(weights)
    assert (found["used"][0].tolist(), found["used"][1]) == ([2, 2], 6)
    assert (found["unused"].tolist(), found["unused"].dtype) == ([[0, 0]], np.float32)


def test_one_array_given_twice_has_a_gradient_for_each_place():
    x = np.array([2.0, 3.0])
    first, second = tk.grad(lambda a, b: Ops.sum_reduce(a * b * b), (0, -1))(x, x)
    assert (first.tolist(), second.tolist()) == ([4, 9], [8, 18])


def test_aux_comes_back_beside_the_gradient():
    def function(x):
        return Ops.sum_reduce(x * x), {"twice": 2 * x}

    slope, aux = tk.grad(function, has_aux=True)(np.ones(2))
    (value, _), again = tk.value_and_grad(function, has_aux=True)(np.ones(2))
    assert (slope.tolist(), aux["twice"].tolist(), value, again.tolist()) == ([2, 2],) * 2 + (
        2,
        [2, 2],
    )


def test_a_compiled_step_of_descent_updates_in_place_on_any_size():
    @tk.compile
    def descend(w, x):
        return w - 0.25 * tk.grad(lambda w: Ops.sum_reduce((w - x) ** 2))(w)

    w, x = np.zeros(50), np.full(50, 8.0)
    descend(w, x, out=w)
    compiled = tk.compilation_count()
    descend(w[:30], x[:30], out=w[:30])
    assert (w[0], w[-1], tk.compilation_count()) == (6, 4, compiled)


def test_a_cell_may_read_both_a_tensor_and_an_operators_result_of_it():
    def scanned(w, series):
        rolled = tk.concatenate([w[1:], w[:1]])
        last, _ = tk.scan(lambda s, x: (s * rolled + x * w, None), series[:, 0], series)
        return Ops.sum_reduce(last)

    def looped(w, series):
        state = series[:, 0]
        for x in series.unbind(1):
            state = state * w.roll(-1) + x * w
        return state.sum()

    arrays = RANDOM.normal(size=4), RANDOM.normal(size=(3, 5, 4))
    np.testing.assert_allclose(tk.grad(scanned)(*arrays), by_torch(looped, *arrays)[1][0])


@pytest.mark.parametrize(
    "backprop",
    [
        lambda x: tk.signature_combine_backprop(x, tk.concatenate([x[1:], x[:1]]), x, 2, 2)[0],
        lambda x: tk.signature_backprop(x, x.reshape(-1)[:7], 1, time_aug=True, end_time=x[1, 1]),
    ],
)
def test_a_backprop_holds_its_other_operands_fixed_inside_a_compiled_function(backprop):
    x = RANDOM.normal(size=(3, 6))
    np.testing.assert_allclose(tk.compile(backprop)(x), backprop(x))


@pytest.mark.parametrize(
    ("gradient", "argument", "message"),
    [
        (tk.grad(lambda x: x * 2), np.ones(3), r"rank 0, not float64 of shape \(3,\)"),
        (tk.grad(lambda x: (tk.mean(x), x)), np.ones(3), "has_aux"),
        (tk.grad(tk.mean, has_aux=True), np.ones(3), "must return a pair"),
        (tk.grad(tk.mean), np.ones(3, int), "only floats, not int64"),
        (tk.grad(tk.mean, 1), np.ones(3), "argnums is 1, but 1 arguments"),
        (tk.grad(tk.grad(Ops.tanh)), np.ones(()), "no second derivative"),
    ],
)
def test_what_has_no_gradient_is_refused(gradient, argument, message):
    with pytest.raises(ValueError, match=message):
        gradient(argument)
