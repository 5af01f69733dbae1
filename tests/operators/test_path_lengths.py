"""`transform_path` and its adjoint on series of unequal lengths."""

import numpy as np
import pytest

import tensorkit as tk
from tensorkit.testing import check_gradient
from tests.operators.series import assert_near, cpu_cases, cpu_only, normal, with_padding

BOTH = {"time_aug": True, "lead_lag": True}
FLAGS = {"plain": {}, "time": {"time_aug": True}, "lead_lag": {"lead_lag": True}, "both": BOTH}
LENGTHS = [6, 1, 4, 2]


@cpu_cases("flags", {name: (flags,) for name, flags in FLAGS.items()}, also_on_cuda=["both"])
def test_each_series_gives_what_it_gives_alone_and_then_zeros(flags):
    path, options = with_padding(normal(4, 6, 2), LENGTHS), flags | {"end_time": -0.7}
    points = [2 * n - 1 if "lead_lag" in flags else n for n in LENGTHS]
    found = tk.transform_path(path, lengths=LENGTHS, **options)
    derivs = with_padding(normal(*found.shape), points)
    slopes = tk.transform_path_backprop(derivs, lengths=LENGTHS, **options)
    for i, (n, m) in enumerate(zip(LENGTHS, points, strict=True)):
        assert np.array_equal(found[i, :m], tk.transform_path(path[i, :n], **options))
        assert_near(slopes[i, :n], tk.transform_path_backprop(derivs[i, :m], **options))
        assert not (found[i, m:].any() or slopes[i, n:].any())


@cpu_only
@pytest.mark.parametrize("flags", FLAGS.values(), ids=FLAGS)
def test_a_list_gives_a_list(flags):
    paths = [normal(n, 2) for n in LENGTHS]
    found = tk.transform_path(paths, **flags)
    slopes = tk.transform_path_backprop(found, **flags)
    for path, result, slope in zip(paths, found, slopes, strict=True):
        assert np.array_equal(result, tk.transform_path(path, **flags))
        assert np.array_equal(slope, tk.transform_path_backprop(result, **flags))


@cpu_only
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_clock_ends_exactly_at_end_time(dtype):
    path, lengths = np.ones((299, 300, 1), dtype), np.arange(2, 301)
    found = tk.transform_path(path, lengths=lengths, end_time=0.7, **BOTH)
    assert found.dtype == dtype
    assert (found[np.arange(299), 2 * lengths - 2, -1] == found.dtype.type(0.7)).all()


@cpu_only
def test_gradients_under_two_batch_axes():
    def transform(path, end):
        return tk.transform_path(path, end_time=end, lengths=np.reshape(LENGTHS, (2, 2)), **BOTH)

    assert check_gradient(transform, normal(2, 2, 6, 1), np.array(0.7)) == 25


@cpu_only
@pytest.mark.parametrize("name", ["transform_path", "transform_path_backprop"])
def test_bad_lengths_are_named_and_leave_out_untouched(name):
    path, result = np.full((2, 3, 1), 7.0), np.full((2, 5, 3), 7.0)
    given, out = (path, result) if name == "transform_path" else (result, path)
    with pytest.raises(ValueError, match=rf"{name}: lengths\[1\] is 4.* 3 steps"):
        getattr(tk, name)(2 * given, lengths=[3, 4], out=out, **BOTH)
    assert (out == 7).all()
    with pytest.raises(ValueError, match=f"{name}: cannot write to out= for a list"):
        getattr(tk, name)([given[0], given[1, :1]], out=out, **BOTH)
