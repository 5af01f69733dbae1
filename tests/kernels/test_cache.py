import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkit as tk
from tensorkit.kernels import cache
from tensorkit.kernels.cpu.targets import cpu_target

SCRIPT = """
    import numpy as np, tensorkit as tk
    from tensorkit.kernels.cpu import jit
    compiled, compile_object = [], jit.compile_object
    jit.compile_object = lambda *given: compiled.append(1) or compile_object(*given)
    x = np.arange(1000.0)
    assert tk.Ops.add(x, x)[-1] == 1998 and tk.Ops.mul(x, x)[-1] == 999 * 999
    print(len(compiled))
"""


@pytest.fixture
def compilations(run_python, tmp_path):
    """Runs the script on this test's own cache, and gives how many modules LLVM compiled."""
    return lambda **more: int(run_python(SCRIPT, **{"TENSORKIT_CACHE_DIR": tmp_path} | more).stdout)


def test_racing_cold_processes_leave_a_cache_that_serves_the_next(compilations, tmp_path):
    assert max(ThreadPoolExecutor(4).map(lambda _: compilations(), range(4))) > 0
    assert len(list(tmp_path.iterdir())) == 3
    assert compilations() == 0


def test_damaged_and_misplaced_entries_are_replaced(compilations, tmp_path):
    compilations()
    first, second, third = sorted(tmp_path.iterdir())
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-100])
    third.write_bytes(b"")
    assert [compilations(), compilations()] == [3, 0]


def test_another_processors_entries_are_not_used(compilations):
    compilations(TENSORKIT_TARGET="baseline" if cpu_target(None).is_x86 else "arm64")
    assert compilations(TENSORKIT_TARGET="") == 3


def test_a_cache_that_cannot_be_written_or_is_off_only_costs_time(compilations, tmp_path):
    (tmp_path / "file").touch()
    assert compilations(TENSORKIT_CACHE_DIR=tmp_path / "file" / "cache") == 3
    assert compilations(TENSORKIT_CACHE_DIR="") == 3


def test_another_users_entries_are_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKIT_CACHE_DIR", str(tmp_path))
    cache.DiskEntry("key").store(b"theirs")
    assert cache.DiskEntry("key").code == b"theirs"
    status = os.stat_result((0, 0, 0, 0, 54321, 0, 0, 0, 0, 0))
    monkeypatch.setattr(os, "fstat", lambda _: status)
    assert cache.DiskEntry("key").code is None


def test_the_disk_cache_is_bounded_and_spares_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_ENTRIES", 20)
    (tmp_path / "notes.code").write_text("mine")
    for number in range(600):
        cache.DiskEntry(str(number)).store(b"code")
    assert len(list(tmp_path.iterdir())) < 120
    assert (tmp_path / "notes.code").read_text() == "mine"


def test_a_plan_outlives_the_eviction_of_its_kernel(monkeypatch):
    monkeypatch.setattr(cache, "MAX_KERNELS", 1)
    monkeypatch.setattr(cache, "_kernels", type(cache._kernels)())
    x = np.arange(5.0)
    first = tk.compile(lambda x: x * x - x)
    first(x)
    tk.compile(lambda x: x * x + x)(x)
    assert len(cache._kernels) == 1
    assert first(x).tolist() == [0, 0, 2, 6, 12]


def test_a_warm_process_renders_no_built_in_kernel(run_python, tmp_path):
    run_python(SCRIPT, TENSORKIT_CACHE_DIR=tmp_path)
    without_rendering = "\n    from tensorkit.kernels.kernel import Launch; Launch.code = None"
    run_python(without_rendering + SCRIPT, TENSORKIT_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("formula", ["x * {}", "Ops.if_then_else(x > {} / 2, x * {}, x * 3)"])
def test_a_formula_that_changed_under_the_same_name_is_compiled_again(
    run_python, tmp_path, formula
):
    script = """
        import tensorkit as tk
        from tensorkit import Ops
        print(tk.scalar_op(lambda x: {}, name="add")(8.0))
    """
    for factor in (2, 5):
        done = run_python(
            script.format(formula.format(factor, factor)), TENSORKIT_CACHE_DIR=tmp_path
        )
        assert float(done.stdout) == 8 * factor


def test_a_users_kernel_has_no_fingerprint_and_a_changed_package_another(tmp_path, monkeypatch):
    assert tk.kernel(lambda k: None)().fingerprint() is None
    monkeypatch.setattr(cache, "__file__", tmp_path / "kernels" / "cache.py")
    digests = [cache.package_digest.__wrapped__()]
    for text in ("one", "two"):
        (tmp_path / "any.py").write_text(text)
        digests.append(cache.package_digest.__wrapped__())
    assert digests[0] is None and len(set(digests)) == 3


def test_kernels_compile_side_by_side_in_a_thread_and_in_an_exit_handler(run_python):
    script = """
        import atexit, threading
        import numpy as np, tensorkit as tk

        def check(dtype):
            x = np.arange(12, dtype=dtype).reshape(3, 4)
            sums = tk.compile(lambda x: tk.Ops.sum_reduce(x @ x.T, 0) @ (x + 1))(x)
            print(np.array_equal(sums, (x @ x.T).sum(0) @ (x + 1)))

        tk.Backend.instance().set_threads_number(4)
        check("float32")
        print(threading.active_count())
        atexit.register(check, "int64")
        threading.Thread(target=lambda: threading.main_thread().join() or check("float64")).start()
    """
    assert run_python(script, TENSORKIT_CACHE_DIR="").stdout.split() == [
        "True",
        "1",
        "True",
        "True",
    ]
