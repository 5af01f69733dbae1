"""Kernels written as a user would write them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensorkit as tk
from tensorkit import Ops
from tensorkit.kernels.operand import Operand, Storage, merge_axes
from tensorkit.kernels.workspace import plan_workspace

pytestmark = pytest.mark.usefixtures("mirrored")
RANDOM = np.random.default_rng(0)


def like_input(function):
    return tk.Operator(function.__name__, shape=lambda x: x, kernel=tk.kernel(function))


@like_input
def running_sum(k, x, out):
    for (block,) in k.tasks((x.shape[1] + 63) // 64):
        for column in k.lanes(block * 64, Ops.min(block * 64 + 64, x.shape[1])):
            total = k.variable(0, x.dtype)
            for row in k.range(x.shape[0]):
                total.value += x[row, column]
                out[row, column] = total.value


@like_input
def minus_row_maximum(k, x, out):
    for (row,) in k.tasks(x.shape[0], unroll=2):
        largest = k.variable(-np.inf, x.dtype, per_lane=True)
        for i in k.lanes(x.shape[1]):
            largest.value = Ops.max(largest.value, x[row, i])
        shared = k.reduce_lanes(Ops.max, largest.value)
        for i in k.lanes(x.shape[1]):
            out[row, i] = x[row, i] - shared


@like_input
def shuffled_twice(k, x, out):
    """Two phases, of which the second reads what other tasks of the first wrote."""
    n = x.shape[0]
    for _ in k.tasks():
        for i in k.lanes(n):
            out[(i + 1) % n] = x[n - 1 - i]
    for (i,) in k.tasks(n // 2):
        left, right = out[i], out[n - 1 - i]
        out[i], out[n - 1 - i] = right, left


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (5, 64), (9, 131), (300, 1000)])
@pytest.mark.parametrize("order", "CF")
def test_lanes_loops_variables_and_reductions(shape, order):
    x = np.asarray(RANDOM.normal(size=shape) - 9, np.float32, order=order)
    assert np.array_equal(running_sum(x), np.cumsum(x, axis=0))
    assert np.array_equal(minus_row_maximum(x), x - x.max(axis=1, keepdims=True))


@pytest.mark.parametrize("n", [1, 2, 9, 100, 100_001])
def test_phases_and_scattered_stores(n):
    x = np.arange(n)
    assert np.array_equal(shuffled_twice(x), np.roll(x[::-1], 1)[::-1])


@pytest.mark.parametrize("side", [2, 4, 8, 16])
def test_transposing_a_square_through_scratch(side):
    @like_input
    def transposed(k, x, out):
        for _ in k.tasks(lanes=side):
            tile = k.scratch((side, side), x.dtype)
            for i, column in enumerate(k.transpose_lanes([x[i, k.lane] for i in range(side)])):
                tile[i, k.lane] = column
            k.barrier()
            for i in k.range(side):
                out[i, k.lane] = tile[i, k.lane]

    x = np.arange(side * side, dtype=np.int32).reshape(side, side)
    assert np.array_equal(transposed(x), x.T)


def test_lanes_see_a_shared_element_and_their_own_in_order():
    @like_input
    def sums_less_the_first(k, x, out):
        for _ in k.tasks(lanes=32):
            out[k.lane] = x[k.lane]
            for i in k.lanes(32, x.shape[0]):
                out[i] = out[i - 32] + x[i]
            k.barrier()
            first = out[0]
            for i in k.lanes(x.shape[0]):
                out[i] = out[i] - first

    x = np.arange(5.0, 645)
    for _ in range(2):
        assert np.array_equal(sums_less_the_first(x), x.reshape(-1, 32).cumsum(0).ravel() - 5)


def store_to_input(k, x, out):
    for _ in k.tasks():
        x[0] = 1


def outside_tasks(k, x, out):
    out[0] = 1


def lanes_collide(k, x, out):
    for _ in k.tasks():
        for i in k.lanes(4):
            out[0] = x[i]


def shared_variable(k, x, out):
    for _ in k.tasks():
        total = k.variable(0.0)
        for i in k.lanes(4):
            total.value += x[i]


def divergent_condition(k, x, out):
    for _ in k.tasks():
        for i in k.lanes(4):
            with k.when(x[i] > 0):
                out[i] = 1


def python_condition(k, x, out):
    for _ in k.tasks():
        out[0] = 1 if x[0] > 0 else 2


def early_exit(k, x, out):
    for _ in k.tasks():
        for _ in k.range(4):
            break


def escaped_value(k, x, out):
    for _ in k.tasks():
        for i in k.range(4):
            value = x[i]
        out[0] = value


def python_total(k, x, out):
    for _ in k.tasks():
        total = 0
        for i in k.range(4):
            total += x[i]
            out[i] = total


def python_count(k, x, out):
    for _ in k.tasks():
        for count, i in enumerate(k.lanes(4)):
            out[i] = count


def python_swap(k, x, out):
    for _ in k.tasks():
        a, b = k.variable(0), k.variable(1)
        for i in k.range(4):
            out[i], a, b = a.value, b, a


def tasks_collide(k, x, out):
    for i, j in k.tasks(*x.shape, 2):
        for step in k.range(2):
            out[j + step] += x[i]


def rebound(k, x, out):
    for (i,) in k.tasks(4):
        x = x.row(i)
        out[i] = x[()]


def from_the_end(k, x, out):
    for _ in k.tasks():
        out[0] = x[-1]


def numpy_function(k, x, out):
    for (i,) in k.elements(4):
        out[i] = np.exp(x[i])


def huge_scratch(k, x, out):
    for _ in k.tasks():
        k.scratch((1000, 1000), "float32")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (store_to_input, "cannot store to an input"),
        (outside_tasks, "belong inside"),
        (lanes_collide, "reduce_lanes"),
        (shared_variable, "per_lane"),
        (divergent_condition, "same in all lanes"),
        (python_condition, "if_then_else"),
        (early_exit, "break or return"),
        (escaped_value, "outside the block"),
        (python_total, "keep it in a k.variable"),
        (python_count, "keep it in a k.variable"),
        (python_swap, "keep it in a k.variable"),
        (tasks_collide, "tasks_collide: a store does not depend on index 0"),
        (rebound, "second round of a loop"),
        (from_the_end, "cannot be negative"),
        (numpy_function, "kernel numpy_function, .* Use Ops"),
        (huge_scratch, "above the limit"),
    ],
)
def test_mistakes_in_a_kernel_are_named(function, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        like_input(function)(np.zeros(4))


@like_input
def looked_up(k, x, out):
    """One task's store may be chosen by a condition, by a loop's bounds or by the data."""
    for (i,) in k.tasks(x.shape[0]):
        with k.when(i == 0):
            out[0] = 10
        for j in k.range(i, Ops.min(i + 1, 2)):
            with k.when(j == 1):
                out[1] = 11
    for (i,) in k.tasks(x.shape[0] - 2):
        out[tk.cast(x[i + 2], "int32")] = tk.cast(1000.3 + i, "float16")


def test_stores_that_only_look_shared():
    assert looked_up(np.array([0, 0, 3.7, 2.2])).tolist() == [10, 11, 1001.5, 1000.5]


@like_input
def doubled(k, x, out):
    for index in k.elements(*x.shape):
        out[index] = 2 * x[index]


@given(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=150))
def test_elements_gives_each_index_once(shape):
    x = RANDOM.normal(size=tuple(min(n, 3) for n in shape[:-1]) + shape[-1:])
    assert np.array_equal(doubled(x), 2 * x)


@given(st.integers(-5, 9), st.integers(-5, 9), st.sampled_from([-3, -1, 2]))
def test_range_is_pythons(start, stop, step):
    assert [x for x in _counted(np.array([start, stop]), step=step) if x != 99] == [
        *range(start, stop, step)
    ]


@tk.kernel
def _count(k, bounds, out, *, step):
    for _ in k.tasks():
        place = k.variable(0)
        for i in k.range(bounds[0], bounds[1], step):
            out[place.value] = i
            place.value += 1
        for i in k.range(place.value, 14):
            out[i] = 99


_counted = tk.Operator("count", shape=lambda x, step=1: tk.TensorSpec(14, x.dtype), kernel=_count)


@like_input
def root(k, x, out):
    for (i,) in k.elements(*x.shape):
        k.refuse(x[i] < 0, "takes no negative number")
        out[i] = Ops.sqrt(x[i])


def test_a_refusal_has_its_message():
    assert root(np.array([4.0])).tolist() == [2]
    for call in root, lambda x: tk.scan(lambda h, step: (root(step), None), x, x[:, None]):
        with pytest.raises(ValueError, match=r"(root|scan): takes no negative number"):
            call(np.array([4.0, -1.0]))


def test_mistakes_in_the_rules_are_named():
    def plain(k, x, out):
        raise AssertionError

    x, kernel = np.ones(2), doubled._rules["kernel"]
    with pytest.raises(TypeError, match=r"own: its kernel must be a tk\.kernel"):
        tk.Operator("own", shape=lambda x: x, kernel=plain)(x)
    with pytest.raises(TypeError, match="own: its backward rule must take"):
        tk.Operator("own", shape=lambda x: x, kernel=kernel, backward=lambda g: g).backward(x, x)
    with pytest.raises(TypeError, match="make the kernel doubled an Operator"):
        tk.Operator("own", shape=lambda x: x, kernel=kernel, backward=kernel)
    with pytest.raises(TypeError, match=r"formula of own .* use Ops"):
        tk.scalar_op(lambda x: np.exp(x), name="own")(x)


def elements(operand):
    offsets = np.full(operand.shape, operand.offset)
    for index, stride in zip(np.indices(operand.shape), operand.strides, strict=True):
        offsets += index * stride
    return offsets


@given(st.data())
def test_operand_windows_are_numpys(data):
    array = np.arange(4 * 6 * 4).reshape(4, 6, 4)
    index = data.draw(hnp.basic_indices(array.shape, allow_newaxis=True, min_dims=1, max_dims=5))
    operand, array = Operand.temporary(array.shape, "int64")[index], array[index]
    order = data.draw(st.permutations(range(array.ndim)))
    operand, array = operand.permute(order), array.transpose(order)
    assert np.array_equal(elements(operand), array)
    (merged,) = merge_axes([operand], [range(array.ndim)])
    assert np.array_equal(elements(merged).ravel(), array.ravel())
    shape = (array.size // 2, 1, 2) if array.size % 2 == 0 else (array.size,)
    if (reshaped := operand.reshaped(shape)) is None:
        assert not np.shares_memory(array.reshape(shape), array)
    else:
        assert np.array_equal(elements(reshaped), array.reshape(shape))


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 7), st.integers(0, 7)), max_size=12))
def test_temporaries_that_live_together_lie_apart(lives):
    operands = [(Operand(Storage(nbytes=n), "uint8", (n,), (1,)), steps) for n, *steps in lives]
    noop = tk.kernel(lambda k, operands: None)
    launches = [noop([each for each, steps in operands if step in steps]) for step in range(8)]
    placements = list(plan_workspace(launches).values())
    for step in range(8):
        live = [p for p in placements if p.first <= step <= p.last]
        taken = [byte for p in live for byte in range(p.offset, p.offset + p.nbytes)]
        assert len(taken) == len(set(taken))
    assert len(placements) == len(lives)
    assert all(p.offset % 64 == 0 for p in placements)
