"""`python -m tensorkit`, and what importing the package leaves unloaded."""

import re

import numpy as np

import tensorkit as tk

REPORT = "import runpy; runpy.run_module('tensorkit', run_name='__main__')"


def parts(done):
    return dict(re.findall(r"^([\w ]+): +(.*)$", done.stdout, re.MULTILINE))


def test_the_report_has_what_a_bug_report_needs(run_python, tmp_path):
    script = f"from tensorkit import Ops; Ops.neg(1.0); {REPORT}"
    found = parts(run_python(script, TENSORKIT_CACHE_DIR=tmp_path, OMP_NUM_THREADS=1))
    assert found["tensorkit"].startswith(tk.__version__)
    assert f"numpy {np.__version__}," in found["Packages"]
    assert re.search("sse2|neon", found["CPU features"]) and "LLVM" in found["CPU"]
    assert found["Threads"].startswith("1 of ") and "OMP_NUM_THREADS=1" in found["Environment"]
    assert found["Cache"] == f"{tmp_path}, {len(list(tmp_path.iterdir()))} entries"


def test_a_part_that_fails_says_why_and_the_rest_follow(run_python, tmp_path):
    (tmp_path / "file").touch()
    script = f"import sys; sys.modules['cupy'] = None; {REPORT}"
    settings = {"TENSORKIT_TARGET": "z80", "TENSORKIT_CACHE_DIR": tmp_path / "file" / "cache"}
    found = parts(run_python(script, **settings))
    assert "unknown CPU target 'z80'" in found["CPU"] and "pip install" in found["CUDA"]
    assert found["Cache"].endswith("0 entries, not writable")


def test_the_report_describes_the_gpu(run_python, request, cuda):
    is_real = request.config.option.cuda == "gpu"
    script = "from tests import standin; standin.install();" * (not is_real) + REPORT
    assert re.search(r"capability \d+\.\d, .* NVRTC 1\d", parts(run_python(script))["CUDA"])


def test_no_other_framework_is_loaded(run_python, tmp_path):
    script = f"""
        import inspect, sys, tensorkit as tk
        inspect.getmembers(tk)
        model = tk.nn.Dense(1)
        tk.nn.Trainer(model).fit([[1.0], [2.0]], [1.0, 2.0], epochs=1)
        tk.export_c(model, {str(tmp_path / "model.c")!r})
        others = "sklearn scipy pandas torch jax dask distributed cloudpickle cupy matplotlib"
        print(sorted(sys.modules.keys() & others.split()))
    """
    assert run_python(script).stdout == "[]\n"
