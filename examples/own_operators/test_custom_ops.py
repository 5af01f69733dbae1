"""Tests the operators against NumPy: `pytest examples/own_operators`."""

import sys
from pathlib import Path

import numpy as np
import pytest

from tensorkit.testing import check_gradient, check_operator

sys.path.insert(0, str(Path(__file__).parent))  # Not every import mode of pytest adds it.
from custom_ops import moving_average, snake

DTYPES = ["float32", "float64", "float16"]


def snake_reference(x, frequency):
    return x + np.sin(frequency * x) ** 2 / frequency


def moving_average_reference(x, decay):
    result, level = np.empty_like(x), 0
    for step in range(x.shape[1]):
        result[:, step] = level = decay * level + (1 - decay) * x[:, step]
    return result


def test_snake(device):
    check_operator(
        snake,
        snake_reference,
        dtypes=DTYPES,
        shapes=["rows channels", "channels"],
        layouts=["contiguous", "strided"],
        domain=[None, (0.1, 3)],
        device=device,
    )


def test_moving_average(device):
    check_operator(
        moving_average,
        moving_average_reference,
        dtypes=DTYPES,
        shapes=["batch steps channels", "channels"],
        layouts=["contiguous", "strided"],
        domain=[None, (0, 1)],
        device=device,
    )


@pytest.mark.parametrize("operator", [snake, moving_average], ids=["snake", "moving_average"])
def test_gradient(operator, device):
    random = np.random.default_rng(0)
    x, per_channel = random.normal(size=(2, 5, 131)), random.uniform(0.1, 0.9, 131)
    check_gradient(operator, np.float32(x), np.float32(per_channel), device=device)


def test_moving_average_says_what_is_wrong():
    with pytest.raises(ValueError, match=r"must be \(batch, steps, channels\), not \(5, 3\)"):
        moving_average(np.ones((5, 3)), np.ones(3))
    with pytest.raises(ValueError, match=r"one decay for each channel, not shape \(4,\)"):
        moving_average(np.ones((2, 5, 3)), np.ones(4))
    with pytest.raises(TypeError, match="one float dtype, not int32 and int32"):
        moving_average(np.ones((2, 5, 3), "int32"), np.ones(3, "int32"))
