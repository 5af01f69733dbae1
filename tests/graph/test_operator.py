"""Defining operators, and the kinds of array that they take and give."""

import array

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tensorkit as tk
from tensorkit import Ops, TensorSpec

X = np.linspace(-2, 2, 12).reshape(3, 4)


@tk.scalar_op(derivative=lambda x, y, result: (x / result, y / result))
def hypot(x, y):
    return Ops.sqrt(x * x + y**2)


def test_a_scalar_op_broadcasts_promotes_fuses_and_differentiates():
    assert hypot(3, 4) == 5.0
    assert hypot(X.astype(np.float32), 2).dtype == np.float32
    assert np.allclose(hypot(X, X[0]), np.hypot(X, X[0]))
    assert ": 1 kernel\n" in tk.compile(lambda x: tk.mean(hypot(x, 1.0))).explain(X)
    x, y = (torch.tensor(each, requires_grad=True) for each in (X, X[0]))
    expected = torch.autograd.grad(torch.hypot(x, y), (x, y), torch.tensor(X))
    assert all(map(np.allclose, hypot.backward(X, X, X[0]), map(torch.Tensor.numpy, expected)))


@tk.kernel
def add_neighbour(k, x, out, sign):
    for (row,) in k.tasks(x.shape[0]):
        for i in k.lanes(out.shape[1]):
            out[row, i] = x[row, i + 1] + sign * x[row, i]


def difference_shape(x, *, order=1):
    if x.shape.rank != 2 or x.shape[1] <= order:
        raise ValueError(f"difference: {x.shape} has too few columns")
    return TensorSpec((x.shape[0], x.shape[1] - order), x.dtype)


def difference_schedule(x, out, *, order):
    for _ in range(order - 1):
        source, x = x, tk.Operand.temporary((x.shape[0], x.shape[1] - 1), x.dtype)
        yield add_neighbour(source, x, -1)
    yield add_neighbour(x, out, -1)


def difference_backward(grad, x, result, *, order):
    for _ in range(order):
        grad = tk.concatenate([-grad[:, :1], grad[:, :-1] - grad[:, 1:], grad[:, -1:]], axis=1)
    return grad


difference = tk.Operator(
    "difference", shape=difference_shape, kernel=difference_schedule, backward=difference_backward
)


@pytest.mark.parametrize("order", [1, 3])
def test_a_whole_operator(order):
    x = X**3
    assert np.array_equal(difference(x, order=order), np.diff(x, order))
    compiled = tk.compile(lambda x: difference(x * 2, order=order) + 1)
    assert np.array_equal(compiled(x), np.diff(x * 2, order) + 1)
    grad = x[:, order:]
    assert np.allclose(
        difference.backward(grad, x, order=order), grad @ np.diff(np.eye(4), order).T
    )
    aliased = x.copy()
    difference(aliased, order=order, out=aliased[:, order:])
    assert np.array_equal(aliased[:, order:], np.diff(x, order))


def test_options_that_compare_equal_get_their_own_plans():
    @tk.kernel
    def set_to(k, x, out, *, value):
        for _ in k.tasks():
            out[()] = value

    constant = tk.Operator("constant", shape=lambda x, *, value: TensorSpec(()), kernel=set_to)
    assert [np.signbit(constant(X, value=zero)) for zero in (0.0, -0.0, 0)] == [False, True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: difference(X, order=4), "too few columns"),
        (lambda: difference(X, step=1), "difference: .*step"),
        (lambda: difference(X, order={1}), "option"),
        (lambda: hypot(X), "takes 2 operands, not 1"),
        (lambda: hypot(X, X, axis=0), "no option 'axis'"),
        (lambda: hypot(X, "3"), "hypot: a str"),
        (lambda: hypot(X, None), "hypot: a NoneType"),
        (lambda: hypot(X, [[1], [1, 2]]), "hypot: cannot make an array"),
        (lambda: tk.scalar_op(lambda x: x).backward(X, X), "no derivative"),
        (lambda: tk.scalar_op(lambda x: x * 0.5, promotion="common")(3), "gives a float"),
        (lambda: tk.scalar_op(lambda x: None)(X), "must return a scalar"),
        (lambda: tk.Operator("bad", shape=lambda x: x.shape, kernel=print)(X), "not TensorSpecs"),
        (lambda: tk.Operator("bad", shape=lambda x: x, kernel=lambda *_: 0)(X), "tk.kernel"),
        (lambda: tk.compile(lambda xs: xs[0])([X] * 1100), "at most 1024"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


KINDS = {
    np.ndarray: np.array,
    tk.TensorView: tk.view,
    torch.Tensor: torch.tensor,
    jax.Array: jnp.array,
}


@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("second", KINDS)
def test_the_result_is_of_the_kind_of_the_first_tensor(first, second):
    x = X.astype(np.float32)
    for _ in ("cold", "warm"):
        result = Ops.if_then_else(np.float32(1), KINDS[first](x), KINDS[second](x))
        assert isinstance(result, first)
        assert isinstance(Ops.add(KINDS[first](x), KINDS[second](x)), first)
        assert np.array_equal(tk.view(result), x)


def test_other_holders_of_numbers():
    assert Ops.neg([[1, 2]]).tolist() == [[-1, -2]]
    assert Ops.neg(array.array("f", [1, 2])).tolist() == [-1, -2]
    assert type(Ops.neg(np.float32(1))) is np.float32
    assert Ops.neg(torch.ones(2, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert Ops.neg(jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16
    assert tk.transpose(X, np.argsort([1, 0])).shape == (4, 3)
    assert Ops.mul(X, 10**30)[0, 0] == -2e30


def test_what_a_kind_cannot_do_is_refused():
    with pytest.raises(ValueError, match="exp: JAX cannot hold"):
        Ops.exp(jnp.arange(3))
    with pytest.raises(ValueError, match="read-only"):
        Ops.neg(jnp.ones(3), out=jnp.ones(3))
    parameter = torch.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match="requires a gradient"):
        Ops.neg(parameter, out=torch.ones(3))
    with torch.no_grad():
        assert Ops.neg(parameter).tolist() == [-1, -1, -1]


def test_pytorch_notices_that_a_tensor_it_saved_was_overwritten():
    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    Ops.neg(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
