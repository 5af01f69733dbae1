import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorkit as tk
from tensorkit import Ops, nn, testing

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "examples" / "own_operators"
TRAIN = FOLDER / "train.py"
PUBLIC = {"tensorkit": [*tk.__all__, "nn"], "tensorkit.testing": [*testing.__all__, "device"]}
PUBLIC["tensorkit.typing"] = tk.typing.__all__
NAMESPACES = {"tk": tk.__all__, "nn": nn.__all__, "Ops": list(Ops)}


def run(*arguments, cwd=ROOT):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def driver(request, device):
    on_stand_in = device == "cuda" and request.config.option.cuda == "stand-in"
    return ["-m", "tests.standin"] if on_stand_in else []


def figures(output):
    """The loss and the accuracy of a run, which must have fused and have loaded its model."""
    assert re.search(r"\d+: multiply\w* .*\n.*\bproduct\b.*snake\(", output), output
    assert output.endswith("saving and loading: True\n")
    found = re.match(r"training loss: ([\d.]+)\ntest accuracy: ([\d.]+)%", output)
    return float(found[1]), float(found[2])


def test_its_own_tests_pass(request, device):
    chosen = "cuda" if device == "cuda" else "not cuda"
    options = ["-q", "-p", "no:cacheprovider", "-k", chosen]
    main = Path(pytest.__file__).with_name("__main__.py")
    output = run(*driver(request, device), main, FOLDER, *options)
    assert " passed" in output and "skipped" not in output


def test_isolated_and_from_any_directory_it_fuses_and_reaches_95_percent(tmp_path):
    _, accuracy = figures(run("-I", TRAIN, cwd=tmp_path))
    assert accuracy >= 95
    assert not list(tmp_path.iterdir())


def test_on_cuda_a_short_run_trains_as_on_the_cpu(request, cuda):
    loss, accuracy = figures(run(*driver(request, cuda), TRAIN, "--epochs=2", "--device=cuda"))
    expected = figures(run(TRAIN, "--epochs=2"))
    assert abs(loss - expected[0]) < 1e-3 and abs(accuracy - expected[1]) < 1 and accuracy > 70


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.name)
def test_it_uses_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert not any(each.name.startswith("tensorkit.") for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("tensorkit"):
            assert {each.name for each in node.names} <= set(PUBLIC[node.module])
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            if isinstance(node.value, ast.Name) and node.value.id in NAMESPACES:
                assert node.attr in NAMESPACES[node.value.id]
