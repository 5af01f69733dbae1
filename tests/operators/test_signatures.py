"""Signatures against pySigLib and NumPy, by their identities, and on what users get wrong."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkit as tk
from tensorkit import Ops
from tensorkit.testing import check_gradient
from tests.operators import series
from tests.operators.series import assert_near, cpu_cases, cpu_only, normal, walk, with_padding

BOTH = {"time_aug": True, "lead_lag": True}
ALL = BOTH | {"basepoint": True}
seeds = st.integers(0, 999)


@pytest.fixture
def pysiglib():
    return pytest.importorskip("pysiglib")


def test_a_known_answer():
    path = np.array([[0.0, 0], [1, 0], [1, 2], [4, 3]])
    expected = [4, 3, 8, 4.5, 7.5, 4.5]
    assert series.signature(path, 2).tolist() == expected
    assert tk.signature(path, 2).tolist() == expected


@cpu_cases(
    "shape, degree, dtype, flags",
    {
        "plain": ((5, 9, 2), 3, "float64", {}),
        "time": ((3, 9, 2), 4, "float32", {"time_aug": True}),
        "lead_lag": ((19, 6, 2), 3, "float64", {"lead_lag": True}),
        "both": ((3, 40, 1), 3, "float32", BOTH),
        "one long path": ((1, 3001, 3), 3, "float64", {}),
        "degree 1": ((3, 5, 70), 1, "float64", {}),
        "degree 12": ((2, 6, 2), 12, "float64", {}),
        "one channel at degree 20": ((2, 6, 1), 20, "float64", {}),
        "300 channels": ((2, 5, 300), 2, "float32", {}),
        "261 channels by lead-lag": ((2, 4, 130), 2, "float64", BOTH),
    },
    also_on_cuda=["both"],
)
def test_signatures_and_gradients_agree_with_pysiglib(pysiglib, shape, degree, dtype, flags):
    path, options = walk(*shape, dtype=dtype), flags | {"end_time": 2.5}
    wide = path.astype(np.float64)
    found, expected = tk.signature(path, degree, **options), pysiglib.sig(wide, degree, **options)
    assert_near(found, expected)
    assert found.shape[-1] == tk.signature_length(shape[-1], degree, **flags)
    derivs = normal(*found.shape, dtype=dtype)
    slopes = tk.signature_backprop(path, derivs, degree, **options)
    derivs = derivs.astype(np.float64)
    assert_near(slopes, pysiglib.sig_backprop(wide, expected.copy(), derivs, degree, **options))
    assert found.dtype == slopes.dtype == dtype


@cpu_only
def test_the_highest_degree_is_right_in_each_entry():
    expected = np.cumprod(3 / np.arange(1, 33))
    np.testing.assert_allclose(tk.signature(np.array([[0.0], [1], [3]]), 32), expected, rtol=1e-13)


@cpu_cases(
    "basis, dimension, degree, dtype, flags",
    {
        f"{basis}-{name}": (basis, *case)
        for basis in ("words", "brackets")
        for name, case in {
            "plain": (2, 3, "float64", {}),
            "deep": (3, 5, "float64", {}),
            "both": (1, 3, "float32", BOTH),
            "degree 1": (2, 1, "float64", {}),
            "one channel": (1, 3, "float64", {}),
        }.items()
    },
    also_on_cuda=["brackets-both"],
)
def test_log_signatures_agree_with_pysiglib(pysiglib, basis, dimension, degree, dtype, flags):
    path = walk(3, 40, dimension, dtype=dtype)
    wide, peer = path.astype(np.float64), flags | {"method": 1 + (basis == "brackets")}
    pysiglib.prepare_log_sig(dimension, degree, device="cpu", **peer)
    found = tk.log_signature(path, degree, basis=basis, **flags)
    assert_near(found, pysiglib.log_sig(wide, degree, **peer))
    assert found.shape[-1] == tk.log_signature_length(dimension, degree, **flags)
    derivs, whole = normal(*found.shape), pysiglib.sig(wide, degree, **flags).copy()
    middle = pysiglib.sig_to_log_sig_backprop(whole, derivs, dimension, degree, **peer).copy()
    slopes = tk.log_signature_backprop(path, derivs.astype(dtype), degree, basis=basis, **flags)
    assert_near(slopes, pysiglib.sig_backprop(wide, whole, middle, degree, **flags))
    assert found.dtype == slopes.dtype == dtype


@cpu_only
def test_the_lengths_of_log_signatures_agree_with_pysiglib(pysiglib):
    for sizes in itertools.product([1, 2, 3, 10], [1, 2, 4, 6, 7]):
        assert tk.log_signature_length(*sizes, **BOTH) == pysiglib.log_sig_length(*sizes, **BOTH)


@cpu_cases(
    "dimension, degree, flags",
    {"plain": (2, 3, {}), "both": (2, 4, BOTH), "degree 1": (3, 1, {}), "wide": (37, 2, {})},
    also_on_cuda=["plain"],
)
def test_combining_agrees_with_pysiglib(pysiglib, dimension, degree, flags):
    words, sizes = tk.signature_length(dimension, degree, **flags), (dimension, degree)
    a, b, derivs = (normal(3, words, seed=seed) for seed in range(3))
    assert_near(
        tk.signature_combine(a, b, *sizes, **flags), pysiglib.sig_combine(a, b, *sizes, **flags)
    )
    found = tk.signature_combine_backprop(a, b, derivs, *sizes, **flags)
    expected = pysiglib.sig_combine_backprop(derivs, a, b, *sizes, **flags)
    assert_near(np.stack(found), np.stack(expected))


@cpu_only
def test_combining_broadcasts_and_tells_one_array_from_itself():
    a, b, derivs = normal(3, 14), normal(14), normal(3, 14, seed=1)
    tiled = np.tile(b, (3, 1))
    assert_near(tk.signature_combine(a, b, 2, 3), tk.signature_combine(a, tiled, 2, 3))
    found, whole = (tk.signature_combine_backprop(a, x, derivs, 2, 3) for x in (b, tiled))
    assert_near(found[1], whole[1].sum(0))
    twice = tk.compile(lambda a, derivs: tk.signature_combine_backprop(a, a, derivs, 2, 3))
    expected = tk.signature_combine_backprop(a, a.copy(), derivs, 2, 3)
    assert_near(np.stack(twice(a, derivs)), np.stack(expected))


@cpu_only
def test_the_gradients_of_combining_go_to_out_which_may_be_wider():
    inputs, out = [normal(3, 14, dtype="float32", seed=i) for i in range(3)], np.empty((2, 3, 14))
    tk.signature_combine_backprop(*inputs, 2, 3, out=tuple(out))
    assert_near(out, tk.signature_combine_backprop(*(x.astype(float) for x in inputs), 2, 3))


@cpu_only
@given(st.integers(1, 80), st.integers(0, 79), seeds)
def test_chens_identity(points, cut, seed):
    path, cut = walk(3, points, 2, seed=seed), cut % points
    halves = tk.signature(path[:, : cut + 1], 3), tk.signature(path[:, cut:], 3)
    assert_near(tk.signature_combine(*halves, 2, 3), tk.signature(path, 3))


def shuffles(u, v):
    if not (u and v):
        return [u + v]
    return [u[:1] + w for w in shuffles(u[1:], v)] + [v[:1] + w for w in shuffles(u, v[1:])]


@cpu_only
@given(st.text("abc", min_size=2, max_size=5), st.integers(1, 4), st.integers(2, 20), seeds)
def test_the_shuffle_identity(letters, cut, points, seed):
    words = ["".join(w) for n in range(1, 6) for w in itertools.product("abc", repeat=n)]
    entry = dict(zip(words, tk.signature(walk(points, 3, seed=seed), 5), strict=True))
    u, v = letters[: (cut := min(cut, len(letters) - 1))], letters[cut:]
    assert entry[u] * entry[v] == pytest.approx(sum(entry[w] for w in shuffles(u, v)), abs=1e-11)


@cpu_only
@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=10),
    st.integers(0, 40),
    st.sampled_from([np.nan, np.inf, 0, 1e300]),
)
def test_a_series_gives_what_it_gives_alone(lengths, spare, padding):
    path = with_padding(walk(len(lengths), max(lengths) + spare, 1), lengths, padding)
    found = tk.signature(path, 2, lengths=lengths, **ALL)
    derivs = normal(*found.shape)
    slopes = tk.signature_backprop(path, derivs, 2, lengths=lengths, **ALL)
    for i, n in enumerate(lengths):
        assert_near(found[i], series.signature(path[i, :n], 2, **ALL))
        assert_near(slopes[i, :n], tk.signature_backprop(path[i, :n], derivs[i], 2, **ALL))
        assert not slopes[i, n:].any()


@cpu_only
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_time_ends_exactly_at_end_time_for_every_length(dtype):
    path, lengths = walk(299, 300, 1, dtype=dtype), np.arange(2, 301)
    options = {"time_aug": True, "end_time": 0.7}
    clocks = {
        "padded": tk.signature(path, 2, lengths=lengths, **options)[:, 1],
        "alone": np.array([tk.signature(path[0, :n], 2, **options)[1] for n in lengths[:120]]),
    }
    wrong = {name: lengths[: len(x)][x != x.dtype.type(0.7)] for name, x in clocks.items()}
    assert {name: x.tolist() for name, x in wrong.items()} == {"padded": [], "alone": []}


@cpu_cases("flags", {"plain": ({},), "both": (BOTH,)}, also_on_cuda=["both"])
def test_one_point_has_a_zero_signature_and_gradient(flags):
    path = np.full((3, 1, 1), 7, np.float32)
    found = tk.signature(path, 3, **flags)
    assert_near(found, np.zeros((3, tk.signature_length(1, 3, **flags))))
    assert not found.any()
    assert tk.signature_backprop(path, found + 1, 3, **flags).tolist() == [[[0]]] * 3


@cpu_only
@pytest.mark.parametrize("degree", [4, 5])
def test_deep_gradients_match_differences(degree):
    assert check_gradient(tk.signature, normal(3, 3), options={"degree": degree}) == 9


@cpu_only
@pytest.mark.parametrize("options", [{}, {"lengths": [4, 1]}, {"window": 3}], ids=str)
@pytest.mark.parametrize("end_time", [0.0, -1.5])
def test_the_gradient_in_end_time(end_time, options):
    def sign(path, end):
        return tk.signature(path, 3, time_aug=True, end_time=end, **options)

    assert check_gradient(sign, normal(2, 5, 2), np.array(end_time)) == 21


@cpu_only
@pytest.mark.parametrize(
    ("given", "result"), [("int32", "float64"), ("int64", "float64"), ("float16", "float16")]
)
def test_other_dtypes(given, result):
    path = np.random.default_rng(0).integers(-4, 5, (30, 2)).astype(given)
    found, derivs = tk.signature(path, 3), normal(14, dtype=result)
    slopes = tk.signature_backprop(path, derivs, 3)
    assert found.dtype == slopes.dtype == result
    assert_near(found, series.signature(path, 3))
    assert_near(slopes, series.signature_gradient(path, derivs, 3))


@cpu_only
def test_steps_of_integers_do_not_wrap():
    path = np.array([[-(2**31)], [2**31 - 1]], np.int32)
    assert tk.signature(path, 1).tolist() == [2**32 - 1]


@cpu_only
def test_a_float64_out_gets_float64_accuracy():
    path, out = walk(2, 9, 2, dtype="float32"), np.empty((2, 14))
    assert tk.signature(path, 3, out=out) is out
    assert_near(out, series.signature(path, 3))


LAYOUTS = {
    "reversed": lambda x: x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "every other": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "column-major": np.asfortranarray,
    "part of rows": lambda x: np.concatenate([x, x], 1)[:, : x.shape[1]],
}


@cpu_only
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strided_inputs_and_outputs_under_two_batch_axes(layout):
    path, derivs = walk(2, 3, 9, 2), normal(2, 3, 14)
    out, slopes = layout(np.zeros_like(derivs)), layout(np.zeros_like(path))
    tk.signature(layout(path), 3, out=out)
    tk.signature_backprop(layout(path), layout(derivs), 3, out=slopes)
    assert_near(out, series.signature(path, 3))
    for i in np.ndindex(2, 3):
        assert_near(slopes[i], series.signature_gradient(path[i], derivs[i], 3))


@cpu_only
def test_the_gradient_may_replace_the_path():
    path, derivs = walk(5, 9, 2), normal(5, 14)
    expected = tk.signature_backprop(path, derivs, 3)
    assert_near(tk.signature_backprop(path, derivs, 3, out=path), expected)


@cpu_only
@pytest.mark.parametrize("batch", [(0,), (2, 0)], ids=str)
@pytest.mark.parametrize(
    ("options", "parts"),
    [({}, ()), ({"prefixes": True}, (5,)), ({"window": 3}, (3,)), ({"dyadic": 2}, (3,))],
    ids=str,
)
def test_empty_batches(batch, options, parts):
    path, options = np.ones((*batch, 5, 2)), options | {"lengths": np.ones(batch, int)}
    for name, words in ("signature", 14), ("log_signature", 5):
        found = getattr(tk, name)(path, 3, **options)
        assert found.shape == (*batch, *parts, words)
        assert getattr(tk, f"{name}_backprop")(path, found, 3, **options).shape == path.shape


@cpu_only
def test_in_a_compiled_function_with_changing_sizes_and_under_grad():
    def loss(path, lengths):
        return Ops.sum_reduce(tk.signature(2 * path, 3, lengths=lengths) ** 2)

    step = tk.compile(tk.value_and_grad(loss))
    for batch, points in (3, 5), (1, 200), (20, 9), (2, 1), (3, 5):
        path, lengths = walk(batch, points, 2), np.maximum(points - np.arange(batch), 1)
        value, slopes = step(path, lengths)
        expected = np.stack([series.signature(2 * path[i, :n], 3) for i, n in enumerate(lengths)])
        assert_near(value, (expected**2).sum())
        assert_near(slopes, 4 * tk.signature_backprop(2 * path, expected, 3, lengths=lengths))


@cpu_only
@pytest.mark.parametrize("options", [{}, {"prefixes": True}, {"window": 4, "step": 2}], ids=str)
@pytest.mark.parametrize("name", ["signature", "log_signature"])
def test_a_list_gives_what_each_path_gives_alone(name, options):
    forward, backward = getattr(tk, name), getattr(tk, f"{name}_backprop")
    paths = [walk(n, 2) for n in (5, 1, 9, 3)]
    found = forward(paths, 3, **options)
    assert isinstance(found, list if options else np.ndarray)
    derivs = [normal(*each.shape) for each in found]
    slopes = backward(paths, derivs, 3, **options)
    for path, result, grad, slope in zip(paths, found, derivs, slopes, strict=True):
        assert_near(result, forward(path, 3, **options))
        assert_near(slope, backward(path, grad, 3, **options))


@cpu_only
def test_a_list_with_one_very_long_path_keeps_its_order():
    paths = [walk(30_000 if i == 7 else 2 + i % 5, 2, seed=i) for i in range(40)]
    assert_near(tk.signature(paths, 3), [tk.signature(each, 3) for each in paths])


@cpu_only
def test_a_list_of_pytorch_tensors_gives_one():
    found = tk.signature([torch.tensor(walk(n, 2)) for n in (3, 4)], 3)
    assert_near(found.numpy(), [series.signature(walk(n, 2), 3) for n in (3, 4)])


@cpu_only
@pytest.mark.parametrize(
    ("shape", "options"),
    [((300, 200, 2), {}), ((1, 100_000, 2), {}), ((2, 5000, 2), {"window": 30, "step": 7})],
    ids=str,
)
def test_any_number_of_threads_gives_the_same_bits(threads, shape, options):
    def run(count):
        threads(count)
        forward = tk.compile(lambda path: tk.signature(path, 3, **options))
        found = forward(path := walk(*shape))
        return found.tobytes(), forward.backward(normal(*found.shape), path).tobytes()

    assert run(1) == run(2) == run(5)


@cpu_only
def test_a_signature_that_is_too_large_is_refused_with_its_size(peak_bytes):
    size, path = f"{sum(100**n for n in range(1, 21)):,}", np.ones((3, 100))

    def refused():
        with pytest.raises(ValueError, match=f"signature: 100 channels at degree 20 .*{size}"):
            tk.signature(path, 20)

    refused()
    assert peak_bytes(refused) < 2**20
    with pytest.raises(ValueError, match=f"log_signature_backprop: .*{size}"):
        tk.log_signature_backprop(path, np.ones(3), 20)


PATH, RAGGED = np.ones((2, 5, 2)), [np.ones((3, 2)), np.ones((4, 2))]


@cpu_only
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"degree": 0}, ValueError, "degree.* 0"),
        ({"degree": 33}, ValueError, "at most 32, not 33"),
        ({"degree": 3.0}, TypeError, "degree"),
        ({"degree": [3]}, TypeError, "degree"),
        ({"path": np.ones(5)}, ValueError, r"length, dimension.*\(5,\)"),
        ({"path": np.ones((2, 0, 2))}, ValueError, r"one point.*\(2, 0, 2\)"),
        ({"path": np.ones((2, 5000)), "degree": 1}, ValueError, "5000 channels"),
        ({"end_time": np.inf}, ValueError, "end_time must be a finite"),
        ({"end_time": np.ones(2)}, ValueError, "end_time must be a number"),
        ({"window": 1}, ValueError, "window.* 1"),
        ({"window": 2, "step": 0}, ValueError, "step.* 0"),
        ({"step": 2}, ValueError, "step=2"),
        ({"prefixes": True, "dyadic": 2}, ValueError, "takes one of"),
        ({"dyadic": 21}, ValueError, "at most 20, not 21"),
        ({"lengths": [5, 6]}, ValueError, r"lengths\[1\] is 6.*5 steps"),
        ({"lengths": [0, 5]}, ValueError, r"lengths\[0\] is 0"),
        ({"lengths": [5, 2**32 + 1]}, ValueError, r"lengths\[1\] is 4294967297"),
        ({"lengths": [2.5, 5]}, ValueError, r"lengths\[0\] is 2.5"),
        ({"lengths": [5, np.nan]}, ValueError, r"lengths\[1\] is nan"),
        ({"lengths": [5]}, ValueError, r"lengths has shape \(1,\)"),
        ({"lengths": [True, True]}, TypeError, "for a mask"),
        ({"out": np.empty((2, 13))}, ValueError, r"\(2, 13\)"),
        ({"path": RAGGED, "lengths": [3, 4]}, ValueError, "needs no lengths"),
        ({"path": RAGGED, "out": np.empty((2, 14))}, ValueError, "out= for a list"),
        ({"path": [*RAGGED, np.ones((2, 3))]}, ValueError, r"series 2 has shape \(2, 3\)"),
        ({"path": [*RAGGED, np.ones((0, 2))]}, ValueError, r"series 2 has shape \(0, 2\)"),
    ],
)
def test_bad_arguments_are_explained(options, error, message):
    with pytest.raises(error, match=f"^signature: .*{message}"):
        tk.signature(**{"path": PATH, "degree": 3} | options)


@cpu_only
@pytest.mark.parametrize(
    ("name", "inputs", "options", "message"),
    [
        ("signature_backprop", (PATH, np.ones(14), 3), {}, r"\(14,\).*\(2, 14\)"),
        ("signature_backprop", (RAGGED, np.ones((3, 14)), 3), {}, "2 paths, but derivs for 3"),
        ("signature_backprop", (RAGGED, np.ones((2, 4, 14)), 3), {"prefixes": True}, "rows"),
        ("log_signature", (PATH, 3), {"basis": "hall"}, "'words' or 'brackets', not 'hall'"),
        ("log_signature", (np.ones((2, 8)), 8), {"basis": "brackets"}, "use basis='words'"),
        ("log_signature", (PATH, 3), {"method": 2}, "no option 'method'"),
        ("signature_combine", (np.ones(14), np.ones(15), 2, 3), {}, r"\(15,\).*14 numbers"),
        ("signature_combine", (np.ones((2, 6)), np.ones((3, 6)), 2, 2), {}, r"\(3, 6\)"),
        ("signature_length", (0, 3), {}, "dimension"),
    ],
)
def test_the_other_functions_explain_bad_arguments(name, inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: .*{message}"):
        getattr(tk, name)(*inputs, **options)


@cpu_only
@pytest.mark.parametrize("options", [{}, {"prefixes": True}, {"dyadic": 2}], ids=str)
def test_bad_lengths_leave_out_untouched(options):
    out = np.full_like(tk.signature(PATH, 3, **options), 7)
    with pytest.raises(ValueError, match="lengths"):
        tk.signature(PATH, 3, lengths=[5, 6], out=out, **options)
    assert (out == 7).all()
