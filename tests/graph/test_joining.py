"""Parts of a concatenation, and reshaped results, are computed where they end up."""

from types import SimpleNamespace

import numpy as np
import pytest

import tensorkit as tk
from tensorkit import Ops
from tensorkit.testing import check_gradient
from tests.operators.series import assert_near, cpu_cases, normal

OURS = SimpleNamespace(join=tk.concatenate, sum=Ops.sum_reduce)
NUMPY = SimpleNamespace(join=np.concatenate, sum=np.sum)

# Each maps a tensor of shape (6, 6) to another.
CASES = {
    "swapped halves": lambda m, x: m.join([x[:, 3:] * 2, x[:, :3] + 1], 1),
    "swapped views": lambda m, x: m.join([x[2:], x[:2]], 0),
    "halves in place": lambda m, x: m.join([x[:2], x[2:] * x[:1]], 0),
    "one part twice": lambda m, x: m.join([x[:3] + 1] * 2, 0),
    "a part from a part": lambda m, x: m.join([y := x[:, :3] * 2, y * x[:, 3:]], 1),
    "product and sum": lambda m, x: m.join([x @ x[:, :5], m.sum(x, axis=1, keepdims=True)], 1),
    "nested": lambda m, x: m.join([m.join([x[3:, 3:] * 2, -x[3:, :3]], 1), x[:3] + 1], 0),
    "an empty part": lambda m, x: m.join([x[:0] * 2, x[::-1] + 1], 0),
    "read again": lambda m, x: m.join([x[3:] * 2, x[:3] + 1], 0) @ x,
    "reshaped join": lambda m, x: m.join([x[3:].reshape(-1) * 2, -x[:3].reshape(-1)]).reshape(6, 6),
    "reshaped": lambda m, x: (x.reshape(4, 9)[::-1] * 2).reshape(6, 6),
    "reshaped product": lambda m, x: (x.reshape(12, 3) @ x[:3, :3]).reshape(6, 6),
    "transposed": lambda m, x: (x * 2).reshape(4, 9).T.reshape(6, 6),
}
OUTS = {
    "apart": lambda memory: memory[6:].reshape(12, 6)[:6],
    "strided": lambda memory: memory[6:, ::-2],
    "transposed": lambda memory: memory[6:, :6].T,
    "the input": lambda memory: memory[:3].reshape(6, 6),
    "the input transposed": lambda memory: memory[:3].reshape(6, 6).T,
    "the input shifted": lambda memory: memory[1:4].reshape(6, 6),
}


@cpu_cases("build", {name: (each,) for name, each in CASES.items()}, ["swapped halves"])
def test_any_out_gets_the_result_and_nothing_else_changes(build, mirrored):
    compiled = tk.compile(lambda x: build(OURS, x))
    for place in OUTS.values():
        memory, expected = normal(12, 12), normal(12, 12)
        place(expected)[:] = build(NUMPY, OUTS["the input"](expected))
        compiled(OUTS["the input"](memory), out=place(memory))
        assert_near(memory, expected)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [("swapped halves", 2), ("nested", 3), ("reshaped", 1), ("reshaped product", 1)],
)
def test_nothing_is_copied(name, kernels):
    plan = tk.compile(lambda x: CASES[name](OURS, x)).plan(normal(6, 6))
    assert len(plan.launches) <= kernels
    assert "workspace: 0 bytes" in plan.explain() or name == "reshaped product"


def test_a_part_may_also_be_a_result_and_in_two_joins():
    def build(m, x):
        y, z = x * 2, x + 1
        return m.join([y, z], 0), y, m.join([z, y], 1), y.reshape(-1), z.reshape(-1), z.reshape(-1)

    found = tk.compile(lambda x: build(OURS, x))(x := normal(6, 6))
    np.testing.assert_equal(found, build(NUMPY, x))


def test_a_part_is_rounded_to_its_own_dtype_first():
    x = normal(6, 6)
    found = tk.compile(lambda x: tk.concatenate([tk.cast(x, "float16"), x * 2]))(x)
    np.testing.assert_array_equal(found, np.concatenate([x.astype("float16"), x * 2]), strict=True)


def test_a_join_does_not_overwrite_what_another_result_needs():
    x, other = normal(6, 6), np.empty((6, 6))
    expected = x @ x, CASES["swapped halves"](NUMPY, x)
    tk.compile(lambda x: (x @ x, CASES["swapped halves"](OURS, x)))(x, out=(other, x))
    assert_near(np.stack([other, x]), expected)


CHECKED = {
    "a later part": lambda x, i: tk.concatenate([x * 2, tk.take(x, i)]),
    "of a part": lambda x, i: tk.concatenate([y := x * 2, tk.take(y, i)]),
    "of the join": lambda x, i: (y := tk.concatenate([x * 2, -x]), tk.take(y, i))[0],
    "index from a part": lambda x, i: tk.concatenate([j := i + 0, tk.take(i, j)]),
    "index from the join": lambda x, i: (j := tk.concatenate([i + 0, -i]), tk.take(x, j))[0],
    "index from a reshaped result": lambda x, i: (
        (j := i[:, None] + np.zeros(2, int)).reshape(-1),
        tk.take(x, j),
    )[0],
}


@pytest.mark.parametrize("build", CHECKED.values(), ids=CHECKED)
def test_a_check_that_fails_leaves_out_untouched(build):
    compiled, x = tk.compile(build), normal(3)
    out = np.full_like(compiled(x, np.array([0, 1, 2])), 7)
    with pytest.raises(IndexError, match="9"):
        compiled(x, np.array([0, 9, 2]), out=out)
    assert (out == 7).all()


SLICES = {
    "columns": lambda x: x[:, :2] * x[:, 2:4] + x[:, 4:],
    "out of order": lambda x: x[4:] * x[:2] - x[2:4],
    "one slice twice": lambda x: x[:3] * x[3:] * x[:3],
    "a gap": lambda x: x[:2] * x[4:],
    "an overlap as large as a gap": lambda x: x[:3] * x[2:5],
    "interleaved": lambda x: x[::2] * x[1::2],
    "one reversed": lambda x: x[:3] * x[:2:-1],
    "two axes": lambda x: x[:3] * x[:, 3:].T,
    "one transposed": lambda x: x[:3] * x[3:].reshape(6, 3).T,
    "also the whole": lambda x: (x[:3] * x[3:]) @ x,
    "of a transpose": lambda x: (y := x.T)[:3] * y[3:],
}


@pytest.mark.parametrize("build", SLICES.values(), ids=SLICES)
def test_the_gradient_of_slices_that_do_or_do_not_tile(build):
    assert check_gradient(build, normal(6, 6)) == 36


def test_the_gradient_of_tiling_slices_is_written_in_place():
    x = normal(6, 6)
    gradient = tk.compile(tk.grad(lambda x: Ops.sum_reduce(x[:, :3] * Ops.sqr(x[:, 3:]))))
    assert "workspace: 0 bytes" in gradient.explain(x)
    expected = np.concatenate([x[:, 3:] ** 2, 2 * x[:, :3] * x[:, 3:]], 1)
    assert_near(gradient(x, out=x), expected)


def test_the_parts_of_an_empty_join_lie_inside_the_workspace(device):
    def total(x):
        doubled = x * 2
        return Ops.sum_reduce(doubled) + Ops.sum_reduce(tk.concatenate([x, doubled], 0))

    assert tk.compile(total)(tk.zeros((1, 0, 650), "float64", device)).item() == 0
