"""Every public operator and layer is timed, and each line of the sweep gives its reference."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import tensorkit as tk
from benchmarks import measure, report
from benchmarks.case import OURS, Sizes
from benchmarks.devices import DEVICES
from benchmarks.rows import signatures, sweep
from benchmarks.runner import Outcome
from tensorkit import checked, nn, transforms
from tensorkit.kernels.cpu.targets import running_target

CPU = DEVICES["cpu"]
# Public functions that compute nothing on tensors.
NOT_OPERATORS = """
    align_up compilation_count empty export_c get_aligned_bytes get_aligned_size get_device
    hash_combine is_aligned kernel log_signature_length scalar_op scheduled_device shape_to_string
    signature_length string_to_shape to_int to_type view view_at_slot_or zeros
"""
ONLY_BASES_OR_CONTAINERS = {"Layer", "Recurrent", "Sequential", "Transform", "FusedTransform"}


def functions_of(module):
    members = ((name, getattr(module, name)) for name in module.__all__)
    return {name for name, each in members if callable(each) and not isinstance(each, type)}


def subclasses_in(module, base):
    members = ((name, getattr(module, name)) for name in module.__all__)
    return {name for name, each in members if isinstance(each, type) and issubclass(each, base)}


def test_every_public_operator_layer_and_transform_is_timed():
    # The names in camel case are other spellings.
    public = {name for name in dir(tk.Ops) if name.islower() and not name.startswith("_")}
    public |= functions_of(tk) - set(NOT_OPERATORS.split()) | functions_of(checked)
    public |= subclasses_in(nn, nn.Layer) | subclasses_in(transforms, transforms.Transform)
    timed = {word for case in CPU.cases(None) for word in case.work.split()}
    assert {"add", "scan", "Dense", "Scale"} <= public
    assert public - ONLY_BASES_OR_CONTAINERS - timed == set()


class SmallSizes(Sizes):
    def shape(self, key, *extents):
        return tuple(min(extent, 5 + extent % 7) for extent in extents)


SMALL = *signatures.cases(SmallSizes()), *sweep.cases(SmallSizes(3))
ONE_OF_EACH = {case.work.partition(" axis")[0]: case for case in SMALL}


@pytest.mark.parametrize("case", ONE_OF_EACH.values(), ids=ONE_OF_EACH)
def test_each_contestant_gives_the_reference(case):
    for name in case.entries:
        library = pytest.importorskip(CPU.contestants[name].package)
        with library.enable_x64() if name == "JAX" else contextlib.nullcontext():
            assert measure.measure(case, name, measure.Effort(1, 1e-9))


def test_a_seed_draws_shapes_layouts_and_dtypes_and_is_repeatable():
    first, again, other = ([x.name for x in sweep.cases(Sizes(seed))] for seed in (1, 1, 2))
    assert first == again
    assert len(set(first) & set(other)) < len(first) / 10


def test_behind_shows_the_rows_under_one_and_counts_the_cost_of_a_call_apart():
    tiny = CPU.cases(None)[0]
    large = replace(tiny, bytes_moved=1 << 20)
    rows = [
        (replace(tiny, work="ahead"), {"NumPy": [3e-6]}),
        (replace(tiny, work="call"), {"NumPy": [5e-7], "PyTorch": [2e-6]}),
        (replace(tiny, work="both"), {"NumPy": [5e-7], "PyTorch": [8e-7]}),
        (replace(large, work="large"), {"NumPy": [7e-7]}),
    ]
    outcomes = [Outcome(case, {OURS: [1e-6], **peers}) for case, peers in rows]
    text = report.as_markdown(CPU, outcomes, {}, all_peers=False, only_behind=True)
    assert [case.work for case, _ in rows if f"eager: {case.work}" in text] == ["both", "large"]
    assert "2 of 4 rows are behind or failed; 1 more lose only to NumPy's" in text
    assert "1 are not behind; the median ratio is 0.60x" in text


def test_the_command_sorts_runs_on_one_thread_and_names_the_target(tmp_path):
    file, target = tmp_path / "times.json", running_target().name
    options = "--quick", "--sort", "--one-thread", "--peers", "NumPy BLAS", "--json", file
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "sweep matmul 10000x", *options],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"TENSORKIT_TARGET": target},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert f"threads 1 (CPU time), TENSORKIT_TARGET {target}" in done.stdout
    cases = json.loads(file.read_text())["cases"]
    assert len(cases) > 1
    assert [x["ratio"] for x in cases] == sorted(x["ratio"] for x in cases)
    assert {name for x in cases for name in x["peers"]} == {"NumPy BLAS [1]"}
