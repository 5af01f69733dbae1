"""However the work on signatures is cut up, whole paths and their parts give the same."""

import itertools
import re

import numpy as np
import pytest

import tensorkit as tk
from tensorkit.graph import plan
from tensorkit.graph.function import Function
from tensorkit.kernels.cpu.targets import cpu_target
from tensorkit.kernels.language import MAX_SCRATCH_BYTES
from tensorkit.kernels.target import CUDA
from tensorkit.operators.signatures import public, windows
from tests.operators import series
from tests.operators.series import assert_near, cpu_cases, cpu_only, normal, walk, with_padding

ALL = {"time_aug": True, "lead_lag": True, "basepoint": True, "end_time": 0.7}


@pytest.fixture
def force(monkeypatch):
    """Overrules the choice of a cut, and gives the list of the cuts that are then taken."""
    best_cut, taken = windows._best_cut, []

    def force(**fields):
        def cut(*arguments):
            taken.append(best_cut(*arguments)._replace(**fields))
            return taken[-1]

        public._function.cache_clear()
        monkeypatch.setattr(windows, "_best_cut", cut)
        return taken

    yield force
    public._function.cache_clear()


def check_against_numpy(path, degree, lengths=None, **options):
    """Past the results of a series are zeros, and their derivs count for nothing."""
    given = path if lengths is None else with_padding(path, lengths)
    found = tk.signature(given, degree, lengths=lengths, **options)
    derivs = normal(*found.shape, dtype=found.dtype)
    expected, gradient = np.zeros(found.shape), np.zeros(path.shape)
    for i, n in enumerate(lengths or [path.shape[1]] * len(path)):
        alone = series.signature(path[i, :n], degree, **options)
        expected[i, : len(alone)], derivs[i, len(alone) :] = alone, np.nan
        grad = derivs[i, : len(alone)]
        gradient[i, :n] = series.signature_gradient(path[i, :n], grad, degree, **options)
    assert_near(found, expected)
    assert_near(tk.signature_backprop(given, derivs, degree, lengths=lengths, **options), gradient)


@cpu_cases(
    "shape, degree, dtype, cut, options",
    {
        "a lane for each path": ((35, 4, 2), 3, "float32", (0, 0), {}),
        "several blocks": ((2, 150, 1), 2, "float64", (0, 0), ALL),
        "several shared blocks": ((2, 150, 1), 2, "float64", (1, 0), ALL),
        "halvings": ((3, 38, 1), 2, "float64", (0, 3), ALL),
        "more pieces than segments": ((3, 4, 1), 2, "float64", (1, 3), ALL),
        "one letter": ((2, 7, 3), 4, "float32", (1, 0), {}),
        "two letters and halvings": ((2, 11, 3), 4, "float64", (2, 1), {}),
        "all letters": ((2, 7, 2), 3, "float64", (3, 0), ALL),
        "all letters of degree 1": ((2, 7, 3), 1, "float64", (1, 0), {"time_aug": True}),
        "one channel": ((2, 7, 1), 4, "float64", (2, 0), {}),
        "more channels than lanes": ((2, 3, 37), 2, "float32", (1, 0), {"basepoint": True}),
        "a wide tree": ((2, 3, 19), 2, "float64", (0, 0), {}),
        "a deep tree": ((2, 4, 2), 8, "float64", (0, 0), {}),
    },
    also_on_cuda=["halvings", "more channels than lanes"],
)
def test_each_cut(force, shape, degree, dtype, cut, options):
    taken = force(fixed=cut[0], halvings=cut[1])
    lengths = [max(1, shape[1] - 2 * (i % 3)) for i in range(shape[0])]
    check_against_numpy(walk(*shape, dtype=dtype), degree, lengths, **options)
    assert len(taken) == 2


PARTS = {
    "prefixes": {"prefixes": True},
    "segments": {"window": 2},
    "overlapping": {"window": 5},
    "uneven overlap": {"window": 6, "step": 2},
    "touching": {"window": 4, "step": 3},
    "gaps": {"window": 3, "step": 5},
    "one window": {"window": 13, "step": 99},
    "the longest window": {"window": 14},
    "too long a window": {"window": 99},
    "dyadic 1": {"dyadic": 1},
    "dyadic 3": {"dyadic": 3},
    "dyadic 5": {"dyadic": 5},
}


@cpu_cases(
    "parts, fixed, flags",
    {
        f"{name}-{fixed}-{bool(flags)}": (parts, fixed, flags)
        for name, parts in PARTS.items()
        for fixed, flags in [(0, {}), (0, ALL), (1, ALL), (2, {})]
    },
    also_on_cuda=["prefixes-1-True", "uneven overlap-0-True", "dyadic 3-0-True"],
)
def test_parts_are_the_signatures_of_slices(force, parts, fixed, flags):
    taken, path = force(fixed=fixed), walk(4, 13, 1 if flags else 2)
    check_against_numpy(path, 2, [13, 1, 8, 2], **parts, **flags)
    if not flags:
        check_against_numpy(path, 2, **parts)
    assert taken


@cpu_only
@pytest.mark.parametrize("fixed", [0, 1])
@pytest.mark.parametrize("parts", [{"prefixes": True}, {"window": 40, "step": 9}], ids=str)
def test_parts_that_span_several_blocks(force, parts, fixed):
    force(fixed=fixed)
    check_against_numpy(walk(2, 70, 1), 2, [70, 45], **parts, **ALL)


@cpu_only
def test_dyadic_windows_that_are_cut_further(force):
    force(fixed=0, halvings=4)
    check_against_numpy(walk(2, 43, 1), 2, [43, 22], dyadic=2, **ALL)


@cpu_only
def test_the_shape_decides_the_cut(force):
    taken = force()
    for shape, degree in ((64, 9, 2), 3), ((1, 3001, 3), 3), ((2, 5, 300), 2), ((2, 6, 2), 12):
        tk.signature(np.ones(shape), degree)
    kinds = [(cut.fixed > 0, cut.halvings > 0) for cut in taken]
    assert kinds[0] == (False, False)
    assert kinds[1][1]
    assert kinds[2:] == [(True, False)] * 2


@cpu_only
@pytest.mark.parametrize("batch", [1, 32])
def test_the_memory_of_the_gradient_does_not_grow_with_the_length(batch):
    backward = tk.compile(lambda path, derivs: tk.signature_backprop(path, derivs, 3, **ALL))

    def workspace(points):
        text = backward.explain(np.empty((batch, points, 1)), np.empty((batch, 39)))
        return int(re.search(r"workspace: (\d+)", text)[1])

    # A path is cut into at most 128 pieces, and each has a few signatures.
    assert max(map(workspace, [10, 10_000, 300_000])) <= batch * 128 * 39 * 8 * 6


@cpu_only
def test_new_sizes_compile_few_kernels():
    def run(batches, lengths):
        for batch, points in itertools.product(batches, lengths):
            path = np.ones((batch, points, 4), np.float32)
            tk.signature_backprop(path, tk.signature(path, 3), 3)
        return tk.compilation_count()

    before = run([1, 2, 40], [2, 9, 700])
    assert run([1, 3, 7, 16, 33, 100], [3, 17, 64, 129, 1000]) - before <= 4


class Caught(Exception):
    """Holds launches that were on their way to the compiler."""


@cpu_only
@pytest.mark.parametrize("name", ["cuda", "avx512", "avx2"])
def test_scratch_always_fits(name, monkeypatch):
    def catch(launches):
        raise Caught(launches)

    def there_and_back(path, *, degree, lead_lag):
        found = tk.signature(path, degree, lead_lag=lead_lag)
        return tk.signature_backprop(path, found, degree, lead_lag=lead_lag)

    target = CUDA if name == "cuda" else cpu_target(name)
    monkeypatch.setattr(windows, "scheduled_target", lambda: target)
    monkeypatch.setattr(plan, "Program", catch)
    sizes = [(1, 32), (2, 9), (2, 10), (2, 24), (3, 6), (4, 12), (6, 4), (10, 3), (16, 5), (32, 2)]
    sizes += [(64, 1), (64, 3), (254, 2), (256, 3), (512, 2), (1024, 2), (2048, 1), (4096, 2)]
    failures, built = [], 0
    for (channels, degree), dtype, lead_lag in itertools.product(sizes, "fd", [False, True]):
        if lead_lag and channels % 2:
            continue
        path = np.empty((64, 3, channels // (1 + lead_lag)), dtype)
        with pytest.raises(Caught) as caught:
            Function("case", there_and_back).plan(path, degree=degree, lead_lag=lead_lag)
        for launch in caught.value.args[0]:
            if launch.kernel is windows.slopes_of_pieces:
                built += 1
                try:
                    launch.code(target)
                except ValueError as error:
                    failures.append((channels, degree, dtype, lead_lag, str(error)))
    assert built >= 2 * len(sizes)
    assert not failures, f"these need more than {MAX_SCRATCH_BYTES} bytes"
