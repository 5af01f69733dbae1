import gc
import os
import subprocess
import sys
import tempfile
import textwrap
import tracemalloc

import pytest
from hypothesis import HealthCheck, settings

import tensorkit as tk
from tensorkit.core.backend import cuda_context
from tensorkit.graph.function import Function
from tests import standin
from tests.mirror import mirrored_call
from tests.standin.machine import MACHINE

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[
        HealthCheck.function_scoped_fixture,
        HealthCheck.too_slow,
        HealthCheck.differing_executors,
    ],
)
settings.load_profile("seeded")


# JAX is a peer on the CPU here. On a GPU it would take most of the memory, in every worker.
os.environ.setdefault("JAX_PLATFORMS", "cpu")


def pytest_ignore_collect(collection_path, config):
    """`tools/run.py gpu` installs nothing, and its tests of CUDA do not need Dask."""
    return (collection_path.name == "test_dask.py" and config.option.cuda == "gpu") or None


def pytest_addoption(parser):
    parser.addoption(
        "--cuda",
        choices=["gpu", "stand-in", "off"],
        default="off" if standin.missing() else "stand-in",
        help="what the device 'cuda' is; by default the stand-in, where that can run",
    )
    parser.addoption(
        "--programs",
        metavar="FIRST[:STOP]",
        help="the seeds of the random programs in tests/fuzz; by default a few dozen",
    )


def pytest_configure(config):
    """Keeps the tests' machine code out of the user's cache, unless they name a folder."""
    if "TENSORKIT_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="tensorkit-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["TENSORKIT_CACHE_DIR"] = folder.name
    if config.option.cuda == "stand-in":
        if reason := standin.missing():
            raise pytest.UsageError(reason)
        standin.install()


@pytest.fixture
def cuda(request):
    """For a test of CUDA alone. What the stand-in finds wrong fails it, even if it was caught."""
    if request.config.option.cuda == "off":
        pytest.skip(standin.missing() or "--cuda=off")
    yield "cuda"
    tk.Backend.instance().synchronize()
    MACHINE.finish()


@pytest.fixture
def machine(request, cuda, monkeypatch):
    """For a test that looks inside the stand-in, with nothing left over from earlier ones."""
    if request.config.option.cuda != "stand-in":
        pytest.skip("needs --cuda=stand-in")
    context = cuda_context("machine")
    gc.collect()
    tk.zeros(1, device="cuda").item()
    monkeypatch.setattr(context, "_pool", context.cupy.cuda.MemoryPool())
    return MACHINE


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture
def mirrored(device, monkeypatch):
    """Sends every call on host arrays to `device`."""
    if device == "cuda":
        monkeypatch.setattr(Function, "__call__", mirrored_call)


@pytest.fixture
def run_python():
    """Runs a script in a new interpreter with extra environment variables, and gives its output."""

    def run(script, **environment):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture
def peak_bytes():
    """The most that a call allocates at once.

    tracemalloc also counts other threads, such as the one that feeds a parallel test worker. What
    the call allocates shows every time, so the least of several readings is its own.
    """

    def once(call):
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return lambda call: min(once(call) for _ in range(7))


@pytest.fixture
def threads():
    """Sets the number of threads, and restores it after the test."""
    backend = tk.Backend.instance()
    before = backend.threads_number
    yield backend.set_threads_number
    backend.set_threads_number(before)


@pytest.fixture(autouse=True, scope="session")
def _warm_at_once():
    """Whether a repeated call is native must not depend on which tests ran before."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorkit.graph.function.COLD_REPEATS", 0)
        yield
