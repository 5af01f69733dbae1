"""`tk.scan` against a Python loop in PyTorch, which also gives the gradients."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tensorkit as tk
from tensorkit import Ops
from tensorkit.core.nesting import flatten, map_nested, unflatten
from tensorkit.testing import check_gradient
from tests.operators.series import assert_near, cpu_cases, cpu_only, normal, with_padding


def loop(cell, state, series, *, lengths=None, reverse=False):
    steps, outputs = series.shape[1], {}
    for t in range(steps)[:: -1 if reverse else 1]:
        new, output = cell(state, series[:, t])
        is_real = torch.as_tensor(t < np.broadcast_to(lengths or steps, len(series)))

        def chosen(new, old, is_real=is_real):
            return torch.where(is_real.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        olds, form = flatten(state)
        state = unflatten(form, list(map(chosen, flatten(new)[0], olds)))
        outputs[t] = chosen(output, 0)
    return state, torch.stack([outputs[t] for t in range(steps)], 1)


@tk.kernel
def double_rows(k, x, out):
    for (row,) in k.tasks(x.shape[0]):
        for i in k.lanes(x.shape[1]):
            out[row, i] = 2 * x[x.shape[0] - 1 - row, i]


mirror = tk.Operator(
    "mirror", shape=lambda x: x, kernel=double_rows, backward=lambda grad, x, result: mirror(grad)
)
OURS = SimpleNamespace(
    scan=tk.scan,
    tanh=Ops.tanh,
    mean=lambda x, axis: tk.mean(x, axis=axis, keepdims=True),
    softmax=lambda x, axis: tk.softmax(x, axis=axis),
    join=tk.concatenate,
    take=lambda x, indices, axis: tk.take(x, np.array(indices), axis=axis),
    flip=lambda x: x[::-1],
    mirror=mirror,
)
THEIRS = SimpleNamespace(
    scan=loop,
    tanh=torch.tanh,
    mean=lambda x, axis: x.mean(axis, keepdim=True),
    softmax=torch.softmax,
    join=torch.cat,
    take=lambda x, indices, axis: x.index_select(axis, torch.tensor(indices)),
    flip=lambda x: x.flip(0),
    mirror=lambda x: 2 * x.flip(0),
)


def gated(m, h, x, w, own):
    both = m.join([h, x], 1) @ m.join([w, w.T], 0)
    return m.join([m.tanh(both[:, 2:]) * both[:, :2], h[:, :2]], 1) / 2


def nested(m, h, x, w, own):
    def inner(total, number):
        return m.tanh(total @ w + number[:, None]), total

    last, earlier = m.scan(inner, h, x)
    return last + earlier[:, 2] * own


# From the state `h` and a step `x`, weights `w`, and a row of its `own` for each sample.
ROWS_APART = {
    "product": lambda m, h, x, w, own: m.tanh(h @ w + x),
    "per sample": lambda m, h, x, w, own: m.tanh(h * own + x * own[:, :1] + w[0] * 0.5),
    "gated": gated,
    "softmax": lambda m, h, x, w, own: m.softmax(h + x, 1) - m.mean(h, 1),
    "outer": lambda m, h, x, w, own: m.tanh(m.mean(h[:, :, None] * x[:, None] @ w, 1)[:, 0]),
    "only the input": lambda m, h, x, w, own: x,
    "only the state": lambda m, h, x, w, own: h,
    "only a constant": lambda m, h, x, w, own: own,
}
ROWS_MIXED = {
    "mean of rows": lambda m, h, x, w, own: m.tanh(h - m.mean(h * x, 0)),
    "first row": lambda m, h, x, w, own: m.tanh(h[:1] + x),
    "reversed rows": lambda m, h, x, w, own: m.flip(h) * x,
    "rolled rows": lambda m, h, x, w, own: m.join([h[1:], x[:1]], 0),
    "gram": lambda m, h, x, w, own: m.tanh(own @ own.T @ h / 9 + x),
    "reshaped": lambda m, h, x, w, own: h.reshape(4, -1).T + x,
    "operator": lambda m, h, x, w, own: m.tanh(m.mirror(h) + x),
}
CELLS = ROWS_APART | ROWS_MIXED
CELLS["take"] = lambda m, h, x, w, own: m.take(h, [3, 0, 0, 1], 1) * x
CELLS["nested"] = nested


def recurrence(m, name, **options):
    def run(first, series, w, own):
        def cell(h, x):
            new = CELLS[name](m, h, x, w, own)
            return new, new * h

        return m.scan(cell, first, series, **options)

    return run


def inputs_for(batch, steps):
    return normal(batch, 4), normal(batch, steps, 4), normal(4, 4, seed=2), normal(batch, 4, seed=1)


def check_against_pytorch(build, inputs, given=None):
    tensors = [torch.tensor(each, requires_grad=True) for each in inputs]
    expected = flatten(build(THEIRS)(*tensors))[0]
    grads = tuple(normal(*each.shape, seed=3) for each in expected)
    slopes = torch.autograd.grad(
        expected, tensors, list(map(torch.tensor, grads)), materialize_grads=True
    )
    compiled, given = tk.compile(build(OURS)), given or inputs
    found = [*flatten(compiled(*given))[0], *compiled.backward(grads, *given)]
    for ours, theirs in zip(found, [*expected, *slopes], strict=True):
        assert_near(ours, theirs.detach())


@cpu_cases("name", {name: (name,) for name in CELLS}, also_on_cuda=["product"])
def test_cells(name, threads):
    threads(2)
    check_against_pytorch(lambda m: recurrence(m, name), inputs_for(19, 3))


@cpu_only
def test_a_fixed_tensor_may_go_to_an_operator_or_into_a_number():
    def cell(place, x):
        return tk.take(table, place), x * (tk.mean(x) + table[0])

    table = np.array([2, 0, 1])
    last, outputs = tk.scan(cell, np.array([0, 1]), np.ones((2, 2)))
    assert last.tolist() == [1, 2] and outputs.tolist() == [[3, 3], [3, 3]]


@cpu_only
@pytest.mark.parametrize("name", [*ROWS_APART, *ROWS_MIXED])
def test_only_rows_that_stay_apart_are_split_into_blocks(name, threads):
    threads(2)
    text = tk.compile(recurrence(OURS, name)).explain(*inputs_for(19, 3))
    assert f"loop of 3 steps, in {'3 blocks' if name in ROWS_APART else '1 block'}\n" in text


@cpu_only
@pytest.mark.parametrize("name", ["product", "per sample"])
@pytest.mark.parametrize(("batch", "steps"), [(1, 1), (4, 4), (33, 2), (70, 5)])
def test_sizes_that_coincide_or_leave_a_short_block(name, batch, steps, threads):
    threads(2)
    check_against_pytorch(lambda m: recurrence(m, name, reverse=True), inputs_for(batch, steps))


@cpu_only
@pytest.mark.parametrize("reverse", [False, True])
def test_past_its_length_a_series_keeps_its_state_whatever_the_padding(reverse):
    first, series, *rest = inputs = inputs_for(19, 5)
    lengths = [1 + i % 5 for i in range(19)]
    given = first, with_padding(series, lengths), *rest
    check_against_pytorch(
        lambda m: recurrence(m, "product", lengths=lengths, reverse=reverse), inputs, given
    )


@cpu_only
@pytest.mark.parametrize("steps", [1, 4])
def test_a_nested_state_whose_parts_change_places(steps):
    def build(m):
        def cell(state, x):
            a, b = state["pair"]
            return {"pair": (b, a), "sum": state["sum"] + m.mean(a * x, 1)[:, 0]}, b

        return lambda a, b, total, series: m.scan(cell, {"pair": (a, b), "sum": total}, series)

    inputs = normal(19, 4), normal(19, 4, seed=1), normal(19), normal(19, steps, 4)
    check_against_pytorch(build, inputs)


def count_rises(state, x):
    count, last = state
    count = count + tk.cast(x["value"] > last, "int64") * x["weight"]
    return (count, x["value"]), {"count": count, "rose": x["value"] > last}


def test_integer_state_nested_series_and_outputs():
    values, weights = normal(3, 5), np.arange(15).reshape(3, 5) + 2**55
    first = np.zeros(3, np.int64), np.zeros(3)
    (count, last), outputs = tk.scan(count_rises, first, {"value": values, "weight": weights})
    rose = np.diff(values, prepend=0) > 0
    expected = {"count": (rose * weights).cumsum(1), "rose": rose}
    np.testing.assert_equal(outputs, expected)
    np.testing.assert_equal((count, last), (expected["count"][:, -1], values[:, -1]))


@cpu_only
def test_a_part_of_the_output_may_be_none():
    _, (totals, nothing) = tk.scan(lambda h, x: (h + x, (h, None)), np.zeros(1), np.ones((1, 3)))
    assert (totals.tolist(), nothing) == ([[0, 1, 2]], None)


@cpu_only
def test_a_gradient_passes_by_an_integer_state():
    def cell(state, x):
        count, mean = state
        return (count + 1, mean + (x - mean) / (count + 1)), None

    def total(series):
        return Ops.sum_reduce(tk.scan(cell, (np.zeros(2, np.int32), np.zeros(2)), series)[0][1])

    assert_near(tk.grad(total)(normal(2, 5)), np.full((2, 5), 0.2))


def accumulate(total, x):
    return total + x, total


@cpu_only
@pytest.mark.parametrize("shape", [(3, 0), (3, 1), (0, 4), (3, 4, 0)], ids=str)
def test_no_steps_one_step_and_no_rows(shape):
    first, series = normal(shape[0], *shape[2:]), normal(*shape)
    run = tk.compile(lambda first, series: tk.scan(accumulate, first, series))
    last, outputs = run(first, series)
    assert_near(last, first + series.sum(1))
    assert_near(outputs, first[:, None] + series.cumsum(1) - series)
    slopes = run.backward((first, 0 * series), first, series)
    assert_near(slopes[0], first)
    assert_near(slopes[1], first[:, None] + 0 * series)


@cpu_only
def test_a_cell_without_output_reads_its_numbers_and_arrays_at_each_call():
    shift, series = np.zeros(19), normal(19, 6)

    @tk.compile
    def smooth(series, decay):
        last, outputs = tk.scan(lambda h, x: (decay * h + x + shift, None), series[:, 0], series)
        assert outputs is None
        return last

    for decay in 0.5, -2.0:
        shift += np.arange(19)
        powers = decay ** np.arange(6)[::-1]
        expected = (series + shift[:, None]) @ powers + decay**6 * series[:, 0]
        assert_near(smooth(series, decay), expected)


@cpu_only
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_narrow_strided_series(dtype):
    series = np.arange(60).astype(dtype).reshape(2, 10, 3).T[:, ::-2]
    last, outputs = tk.scan(accumulate, np.zeros((3, 2), dtype), series)
    np.testing.assert_array_equal(last, series.sum(1), strict=True)
    np.testing.assert_array_equal(outputs, series.cumsum(1) - series, strict=True)


@cpu_only
@pytest.mark.parametrize("reverse", [False, True])
def test_outputs_may_replace_the_series(reverse):
    first, series = normal(3), normal(3, 5)
    run = tk.compile(lambda first, series: tk.scan(accumulate, first, series, reverse=reverse))
    expected = run(first, series)
    np.testing.assert_equal(run(first, series, out=(first, series)), expected)


@cpu_only
def test_an_index_out_of_bounds_in_a_cell_raises_unless_it_is_padding():
    table, indices = np.array([1.0, 10, 100]), np.array([[0, 1, 2], [2, -1, 7]])

    def look_up(total, index):
        return total + tk.take(table, index), None

    with pytest.raises(IndexError, match=r"take.*7"):
        tk.scan(look_up, np.zeros(2), indices)
    assert tk.scan(look_up, np.zeros(2), indices, lengths=[3, 2])[0].tolist() == [111, 200]


@cpu_only
def test_a_state_that_would_leave_its_bounds_only_in_the_padding():
    table = np.array([1.0, 10, 100])

    def advance(place, x):
        return place + x, tk.take(table, place)

    moves = np.array([[1, 1, 1, 1], [0, 0, 1, 1]])
    outputs = tk.scan(advance, np.zeros(2, int), moves, lengths=[3, 4])[1]
    assert outputs.tolist() == [[1, 10, 100, 0], [1, 1, 1, 10]]


@cpu_only
def test_a_step_in_the_padding_cannot_spoil_the_gradient():
    """The first series ends at a state of 0, from which one more step would have no slope."""

    def total(first, series, lengths):
        last, _ = tk.scan(lambda h, x: (Ops.log(h) * x, None), first, series, lengths=lengths)
        return Ops.sum_reduce(last)

    slopes = tk.grad(total)(np.array([1.0, 9.0]), np.full((2, 2), 2.0), np.array([1, 2]))
    assert_near(slopes, [2, 2 / (9 * np.log(9))])


@cpu_only
@pytest.mark.parametrize("reverse", [False, True])
def test_second_derivatives_of_a_cell_that_has_them(reverse):
    def loss(first, w):
        last, _ = tk.scan(lambda h, _: (h @ w, None), first, np.ones((3, 4)), reverse=reverse)
        return Ops.sum_reduce(last @ last)

    assert check_gradient(tk.grad(loss, argnums=(0, 1)), normal(3, 3), normal(3, 3, seed=1)) == 18


@cpu_only
def test_a_second_derivative_that_the_cell_lacks_is_refused():
    def loss(first):
        last, _ = tk.scan(lambda h, x: (Ops.tanh(h + x), None), first, np.ones((2, 3)))
        return Ops.sum_reduce(last)

    with pytest.raises(ValueError, match="tanh: has no second derivative"):
        tk.grad(lambda first: Ops.sum_reduce(tk.grad(loss)(first)))(np.ones(2))


@cpu_only
def test_the_plan_does_not_grow_with_the_steps():
    last = tk.compile(lambda *inputs: recurrence(OURS, "product")(*inputs)[0])
    gradient = tk.compile(tk.grad(lambda *inputs: Ops.sum_reduce(last(*inputs)), argnums=2))
    short, long = inputs_for(19, 3), inputs_for(19, 3001)
    assert last.explain(*long) == last.explain(*short).replace("of 3 steps", "of 3001 steps")
    bodies = [re.findall(r"^ {5}\w+", gradient.explain(*each), re.M) for each in (short, long)]
    assert 0 < len(bodies[1]) <= len(bodies[0]) + 2


@cpu_only
def test_any_number_of_threads_gives_the_same_bits(threads):
    def run(count):
        threads(count)
        forward, inputs = tk.compile(recurrence(OURS, "gated")), inputs_for(41, 200)
        results = forward(*inputs)
        return map_nested(np.ndarray.tobytes, (results, forward.backward(results, *inputs)))

    assert run(1) == run(2) == run(5)


@cpu_only
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cell": 3}, TypeError, "must be a function, not int"),
        ({"cell": lambda h, x: h + x}, ValueError, r"must return \(state, output\)"),
        ({"cell": lambda h, x: ((h, h), x)}, ValueError, "nested as the first"),
        ({"cell": lambda h, x: (h[:, None], x)}, ValueError, r"\(2, 1\).*keep the shape"),
        ({"cell": lambda h, x: (h, x[0])}, ValueError, "each output.*2 series"),
        ({"state": np.zeros(2, np.float32)}, ValueError, "float32.*float64"),
        ({"state": np.zeros(3)}, ValueError, r"2 series.*\(3,\)"),
        ({"state": 0.0}, ValueError, "a row for each"),
        ({"series": np.ones(2)}, ValueError, r"\(batch, steps, \.\.\.\)"),
        ({"series": ()}, ValueError, r"\(batch, steps, \.\.\.\)"),
        ({"series": (), "lengths": [1, 1]}, ValueError, r"\(batch, steps, \.\.\.\)"),
        ({"series": (np.ones((2, 3)), np.ones((2, 4)))}, ValueError, r"\(2, 3\), \(2, 4\)"),
        ({"lengths": [3, 4]}, ValueError, r"lengths\[1\] is 4"),
        ({"lengths": [3]}, ValueError, r"lengths has shape \(1,\)"),
    ],
)
def test_mistakes_are_explained(changes, error, message):
    with pytest.raises(error, match=f"^scan: .*{message}"):
        tk.scan(**{"cell": accumulate, "state": np.zeros(2), "series": np.ones((2, 3))} | changes)


@cpu_only
def test_a_value_cannot_leave_the_cell_by_a_side_door():
    def leaky(first, series):
        seen = []
        tk.scan(lambda h, x: (seen.append(h + x) or h, None), first, series)
        return seen[0]

    with pytest.raises(ValueError, match="scan: a value of the cell is used outside it"):
        tk.compile(leaky)(np.zeros(2), np.ones((2, 3)))


@pytest.mark.parametrize("reverse", [False, True])
def test_the_gradient_of_a_cell_that_mixes_series_of_unequal_lengths(reverse):
    def cell(state, x):
        new = Ops.tanh(state + x - tk.mean(x * x, 0))
        return new, new

    def total(x):
        _, outputs = tk.scan(cell, x[:, 0], x, lengths=[1, 4, 2], reverse=reverse)
        return Ops.sum_reduce(outputs)

    x, step = np.random.default_rng(0).normal(size=(3, 4, 2)), 1e-6
    shifts = step * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [(total(x + shift) - total(x - shift)) / (2 * step) for shift in shifts]
    np.testing.assert_allclose(tk.grad(total)(x), np.reshape(slopes, x.shape), atol=1e-7)
