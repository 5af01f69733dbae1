"""The linear algebra of the second-order optimizers, against NumPy's."""

import numpy as np
import pytest

from tensorkit.nn.solvers import damped_step, quasi_newton_step
from tests.nn.reference import assert_close, normal


def system(size, rank):
    columns = normal(rank, size + 1, dtype=np.float64)
    return (columns.T @ columns)[:-1] / rank


@pytest.mark.parametrize("size", [1, 5, 63, 64, 65, 128, 129])
@pytest.mark.parametrize(("rank", "damping"), [(400, 0.0), (3, 0.01)])
def test_a_damped_step_solves_its_system_and_leaves_it_alone(size, rank, damping):
    given = system(size, rank)
    expected = np.linalg.solve(given[:, :-1] + damping * np.eye(size), -given[:, -1])
    assert_close(damped_step(given, damping), expected, 1e-10)
    assert_close(given, system(size, rank), 0)


@pytest.mark.parametrize("row", [0, 63, 64, 128])
def test_a_matrix_that_is_not_positive_definite_gives_nan_and_spoils_no_later_call(row):
    good, bad = system(129, 400), system(129, 400)
    expected, bad[row, row] = damped_step(good, 0.1), -1
    assert np.isnan(damped_step(bad, 0.1)).any()
    assert_close(damped_step(good, 0.1), expected, 0)


def test_a_damped_step_has_the_same_bits_on_any_number_of_threads(threads):
    given, found = system(129, 400), set()
    for count in (1, 2, 5):
        threads(count)
        found.add(damped_step(given, 0.1).tobytes())
    assert len(found) == 1


def two_loop_recursion(gradient, pairs):
    direction, shares = -gradient, []
    for step, change in reversed(pairs):
        shares.append(step @ direction / (step @ change))
        direction = direction - shares[-1] * change
    step, change = pairs[-1]
    direction = direction * (step @ change) / (change @ change)
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        direction = direction + (share - change @ direction / (step @ change)) * step
    return direction


@pytest.mark.parametrize(("size", "history"), [(1, 1), (7, 4), (65, 4)])
def test_the_quasi_newton_step_is_the_two_loop_recursion_as_its_rings_fill_and_wrap(size, history):
    gradient, matrix = normal(size, dtype=np.float64), system(size, 400)[:, :-1]
    steps, changes = np.full((2, history, size), np.nan)
    pairs = []
    for count, step in enumerate(normal(10, size, dtype=np.float64)):
        pairs.append((step, matrix @ step))
        steps[count % history], changes[count % history] = pairs[-1]
        expected = two_loop_recursion(gradient, pairs[-history:])
        assert_close(quasi_newton_step(gradient, steps, changes, count + 1), expected, 1e-11)
