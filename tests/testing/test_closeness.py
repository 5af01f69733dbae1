import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import tensorkit as tk
from tensorkit.testing import assert_close, ulp_error

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def stepped(x, steps):
    """The floats that lie `steps` further from zero."""
    return (x.view(f"u{x.itemsize}") + steps).view(x.dtype)


def is_close(actual, expected, **tolerance):
    try:
        assert_close(actual, expected, **tolerance)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_ulp_is_one_step_of_the_bits(dtype):
    info = ml_dtypes.finfo(dtype)
    x = np.array([0, info.smallest_subnormal, info.smallest_normal, 1, -3, info.max / 4 * 3], dtype)
    assert ulp_error(stepped(x, 3), x).tolist() == [3] * 6
    for each in x[:, None]:
        assert is_close(stepped(each, 3), each, ulps=3)
        assert not is_close(stepped(each, 4), each, ulps=3.9)


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_match_only_themselves(dtype):
    values = [np.nan, np.inf, -np.inf, float(ml_dtypes.finfo(dtype).max), 1.0]
    for i, actual in enumerate(values[:4]):
        found = [is_close(np.array(actual, dtype), each, ulps=9, atol=9) for each in values]
        assert found == [i == j for j in range(5)]
    assert not is_close(np.array(np.inf, dtype), 1.0, ulps=np.inf, atol=np.inf)
    assert is_close(np.array(-np.nan, dtype), np.nan, ulps=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_sign_of_zero(dtype):
    zero = np.zeros(1, dtype)
    assert not is_close(zero, -0.0, ulps=100)
    assert not is_close(-zero, 0, ulps=100)
    assert is_close(zero, -0.0, signed_zeros=False)
    assert is_close(zero, -0.0, atol=1e-9)


def test_a_wider_reference_is_not_rounded_first():
    one = np.float32(1)
    assert is_close(one, 1 + 2.4 * 2.0**-23, ulps=2.5)
    assert not is_close(one, 1 + 2.4 * 2.0**-23, ulps=2)
    assert is_close(np.float32([np.inf, 0]), [1e39, 1e-50], ulps=0)
    assert not is_close(np.float32(np.inf), 3e38)


def test_no_ulps_means_correctly_rounded():
    just_past_a_tie = 1 + 2.0**-8 + 2.0**-40
    assert is_close(np.array(1 + 2.0**-7, ml_dtypes.bfloat16), just_past_a_tie, ulps=0)
    assert not is_close(np.array(1, ml_dtypes.bfloat16), just_past_a_tie, ulps=0)


def test_scale_and_atol_allow_for_cancellation():
    x = np.float32([2.0**-22, 2.0**-20])
    assert ulp_error(x, 0, scale=1).tolist() == [2, 8]
    assert is_close(x, 0, ulps=2, scale=[1, 4])
    assert not is_close(x, 0, ulps=2, scale=1)
    assert is_close(x, 0, atol=2.0**-20)
    assert not is_close(x, 0, atol=2.0**-21)
    assert is_close(np.array([1e-14]), 0, atol=1e-9)


def test_integers_and_bool_are_exact():
    assert is_close(np.array([2**62 + 1]), [2**62 + 1])
    assert not is_close(np.array([2**62 + 1]), [2**62], ulps=1000, atol=5)
    assert not is_close(np.array([1]), [1.5])
    assert not is_close(np.array([True]), [False])


def test_shapes_do_not_broadcast():
    with pytest.raises(AssertionError, match=r"\(3, 1\).*\(3,\)"):
        assert_close(np.ones((3, 1)), np.ones(3))
    assert is_close(np.ones((0, 2)), np.ones((0, 2)))


@pytest.mark.parametrize(
    "make",
    [
        list,
        jnp.array,
        lambda x: tk.view(np.array(x, ml_dtypes.bfloat16)),
        lambda x: np.array(x, np.dtype("float32").newbyteorder()),
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
    ],
)
def test_any_kind_of_array(make):
    assert is_close(make([1.0, 2.5]), make([1.0, 2.5]), ulps=0)
    assert not is_close(make([1.0, 2.5]), make([1.0, 3.5]))


def test_the_message_lists_the_worst_first():
    actual = np.ones((2, 3), "float32")
    actual[0, 1], actual[1, 2] = 1.5, np.nan
    with pytest.raises(AssertionError) as caught:
        assert_close(actual, 1)
    assert str(caught.value).splitlines() == [
        "2 of 6 elements differ by more than 4 ULP of float32",
        "  at [1, 2]: actual nan, expected 1",
        "  at [0, 1]: actual 1.5, expected 1 (4.19e+06 ULP)",
    ]


def test_bad_arguments():
    with pytest.raises(ValueError, match="ulps"):
        assert_close(1.0, 1.0, ulps=-1)
    with pytest.raises(TypeError, match="complex"):
        assert_close(np.ones(1, complex), 1)
    with pytest.raises(TypeError, match="int64"):
        ulp_error(np.ones(1, "int64"), 1)
