"""Fusing changes the number of passes, never the answer."""

import random

import numpy as np
import pytest

import tensorkit as tk
from tensorkit import Ops
from tensorkit.graph.fusion import fuse
from tensorkit.graph.primitives import placeholder
from tensorkit.graph.trace import Trace

pytestmark = pytest.mark.usefixtures("mirrored")
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: Ops.tanh(x * y + 1) / (1 + Ops.exp(-x)),
        lambda x, y: (x + y, x * y, Ops.sqrt(abs(x))),
        lambda x, y: Ops.sqrt(Ops.sum_reduce((x - y) ** 2, axis=1)),
        lambda x, y: (tk.mean(x, 0), Ops.max_reduce(x * y, 0), x - y),
        lambda x, y: tk.softmax(x * y),
        lambda x, y: (x - tk.mean(x, 1, keepdims=True)) / Ops.sqrt(tk.var(x, 1, keepdims=True)),
    ],
)
def test_one_kernel_and_no_temporaries(function):
    x = np.ones((50, 70), np.float32)
    text = tk.compile(function).explain(x, x)
    assert ": 1 kernel\n" in text
    assert "workspace: 0 bytes," in text


def test_a_costly_value_is_stored_before_it_is_broadcast():
    text = tk.compile(lambda x, row: x * Ops.tanh(row)).explain(np.ones((50, 8)), np.ones(8))
    assert ": 2 kernels\n" in text
    assert "64 bytes at offset 0, kernels 0 to 1" in text


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_fused_equals_unfused_bit_for_bit(dtype):
    def f(x, y):
        z = x * y + 0.1 * x - y / 3
        return Ops.tanh(z) * z + abs(x) ** 0.5 - x**2 + x**3 * Ops.sigmoid(y) + abs(y) ** 1.7

    x, y = (tk.cast(tk.view(RANDOM.normal(size=1003)), dtype) for _ in range(2))
    assert tk.compile(f)(x, y).numpy().tobytes() == f(x, y).numpy().tobytes()


def test_a_long_chain_is_cut_rather_than_compiled_whole():
    def f(x):
        for _ in range(1500):
            x = x * x * 0.25 + x * 0.5 + 0.125
        return x

    x = np.linspace(0, 1, 11)
    assert np.array_equal(tk.compile(f)(x), f(x))


@pytest.mark.parametrize("device", ["cpu"])
def test_fusing_takes_memory_in_step_with_the_program(peak_bytes):
    def peak(layers):
        with Trace().active():
            y = w = placeholder((2, 2), "float32")
            for _ in range(layers):
                y = Ops.tanh(y @ w)
        return peak_bytes(lambda: fuse([y.node], []))

    assert peak(1200) < 5 * peak(300)


NUMPY = {
    "tanh": np.tanh,
    "sum": np.sum,
    "max": np.max,
    "mean": np.mean,
    "maximum": np.maximum,
}
TENSORKIT = {
    "tanh": Ops.tanh,
    "sum": Ops.sum_reduce,
    "max": Ops.max_reduce,
    "mean": tk.mean,
    "maximum": Ops.max,
}


def random_program(seed, ops, *inputs):
    """Maps, reductions and views of earlier values, chosen by the seed and the shapes alone."""
    choose, values = random.Random(seed), list(inputs)
    while len(values) < 12:
        x, y = choose.choice(values[-4:]), choose.choice(values)
        kind = choose.choice(["unary", "binary", "binary", "binary", "reduce", "reduce", "view"])
        if kind == "unary":
            values.append(ops["tanh"](x) * 1.5)
        elif kind == "binary":
            if all(
                1 in (a, b) or a == b for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)
            ):
                values.append(choose.choice([ops["maximum"], lambda x, y: x - y])(x, y))
        elif x.ndim and kind == "reduce":
            axes = tuple(choose.sample(range(x.ndim), choose.randint(1, x.ndim)))
            reduce = ops[choose.choice(["sum", "max", "mean"])]
            values.append(reduce(x, axis=axes, keepdims=choose.random() < 0.6))
        elif x.ndim:
            values.append(choose.choice([x.T, x[::-1], x[..., :1], x.T.reshape(x.shape)]))
    return values[-1], *choose.sample(values, 2)


def check_random_program(seed):
    choose = random.Random(seed)
    shape = [choose.choice([1, 2, 5, 5, 33, 33, 70, 300]) for _ in range(choose.randint(1, 3))]
    shape[0] = min(shape[0], 70)
    x = RANDOM.normal(size=shape[::-1]).T if seed % 2 else RANDOM.normal(size=shape)
    y = RANDOM.normal(size=[choose.choice([1, extent, extent]) for extent in shape])
    expected = [np.array(each) for each in random_program(seed, NUMPY, x, y)]
    # An output takes the place of an input where it can.
    outs = [np.empty(each.shape) for each in expected]
    for position, source in zip((0, 2), (x, y), strict=True):
        if outs[position].shape == source.shape:
            outs[position] = source
    tk.compile(lambda x, y: random_program(seed, TENSORKIT, x, y))(x, y, out=tuple(outs))
    for out, reference in zip(outs, expected, strict=True):
        np.testing.assert_allclose(out, reference, rtol=1e-9, atol=1e-7)


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_match_numpy(seed):
    check_random_program(seed)


def test_a_value_with_several_uses_is_not_computed_again_by_every_later_step():
    def residual(x, weight):
        for _ in range(12):
            x = x + Ops.gelu((x - tk.mean(x, 1, keepdims=True)) @ weight)
        return x

    assert tk.compile(residual).explain(np.ones((4, 20)), np.ones((20, 20))).count("gelu(") == 12
