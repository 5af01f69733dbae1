import os

import pytest

import tensorkit as tk
from tensorkit.core.cores import usable_cores


def test_racing_threads_get_one_backend(run_python):
    script = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from tensorkit import Backend
        sys.setswitchinterval(1e-6)
        start = threading.Barrier(8)
        def get(_):
            start.wait()
            return Backend.instance()
        print(len(set(ThreadPoolExecutor(8).map(get, range(8)))))
    """
    assert run_python(script).stdout.strip() == "1"


def test_settings(threads):
    backend = tk.Backend.instance()
    threads(7)
    assert backend.threads_number == tk.get_device().threads_number == 7
    for bad in (0, -1, 1.5, 10**6):
        with pytest.raises(ValueError, match="set_threads_number"):
            threads(bad)
    with pytest.raises(ValueError, match="matmul_precision"):
        backend.matmul_precision = "fast"
    assert (backend.threads_number, backend.matmul_precision) == (7, "float32")


@pytest.mark.parametrize(
    ("groups", "files", "variable", "expected"),
    [
        ("", {}, "", 16),
        ("", {}, "3,2", 3),
        ("", {}, "64", 16),
        ("", {}, "many", 16),
        ("0::/", {"cpu.max": "max 100000"}, "", 16),
        ("0::/", {"cpu.max": "250000 100000"}, "", 3),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, "", 1),
        ("2:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "4", "cpu/cpu.cfs_period_us": "2"}, "", 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "2"}, "", 16),
    ],
)
def test_threads_follow_affinity_quota_and_omp(
    tmp_path, monkeypatch, groups, files, variable, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected
