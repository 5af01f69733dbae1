"""Run one of the project's tasks in a virtual environment, which it makes and fills first.

python3 tools/run.py example      train the Japanese Vowels classifier
python3 tools/run.py test         the test suite; further arguments go to pytest
python3 tools/run.py lint         ruff, mypy and the check on imports
python3 tools/run.py bench        the benchmarks; further arguments go to them
python3 tools/run.py accuracy     the error of each unary op
python3 tools/run.py package      install a wheel and a git URL, and use each from elsewhere
python3 tools/run.py gpu          on a GPU, the CUDA tests and then the GPU table. This one installs
                                  nothing, and uses this interpreter's packages and the checkout
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = "Scripts" if os.name == "nt" else "bin"
# Compiling takes most of the tests' time, but processes take turns on the GPU.
GPU_WORKERS = 8
# Each task's extras, and its commands after `python`.
TASKS = {
    "example": ("", [["examples/speakers.py"]]),
    "test": (
        "[test,cuda13]" if sys.platform == "linux" else "[test]",
        [["-m", "pytest", "-n", "auto"]],
    ),
    "lint": (
        "[lint]",
        [
            ["-m", "ruff", "check"],
            ["-m", "ruff", "format", "--check"],
            ["-m", "mypy"],
            ["-c", "from importlinter.cli import lint_imports_command; lint_imports_command()"],
        ],
    ),
    "bench": ("[bench]", [["-m", "benchmarks"]]),
    "accuracy": ("[test]", [["tools/check_accuracy.py"]]),
}


def run(*command, folder=ROOT):
    if status := subprocess.call([str(each) for each in command], cwd=folder):
        sys.exit(status)


def environment(folder, *requirement):
    """The interpreter of the environment in `folder`, with `requirement` installed."""
    python = folder / SCRIPTS / "python"
    if not (folder / SCRIPTS).exists():
        venv.create(folder, with_pip=True)
    run(python, "-m", "pip", "install", "--quiet", *requirement)
    return python


def check_packages():
    """The git URL names the last commit, so it leaves out what is not committed."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        builder = environment(ROOT / ".venv", "--editable", ROOT)
        run(builder, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, ROOT)
        for number, source in enumerate([next(scratch.glob("*.whl")), f"git+{ROOT.as_uri()}"]):
            python = environment(scratch / f"environment{number}", source)
            for example in ("speakers", "vowels", "own_operators/train"):
                run(python, "-I", ROOT / f"examples/{example}.py", folder=scratch)
            run(python, "-I", "-m", "tensorkit", folder=scratch)


def check_gpu(*arguments):
    """The table is worth having even after a failed test, so both run. Arguments go to pytest."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    run(sys.executable, "-c", "import tensorkit; tensorkit.empty(1, device='cuda')")
    workers = min(os.cpu_count() or 1, GPU_WORKERS)
    tests = ["pytest", "-q", "--cuda=gpu", "-k", "cuda", f"-n{workers}", "--tb=short", *arguments]
    commands = [tests, ["benchmarks", "--device", "cuda"]]
    sys.exit(
        max([subprocess.call([sys.executable, "-m", *each], cwd=ROOT) != 0 for each in commands])
    )


def main(task=None, *arguments):
    if task == "gpu":
        check_gpu(*arguments)
    elif sys.version_info < (3, 14):
        sys.exit("tensorkit needs Python 3.14 or later")
    elif task == "package":
        check_packages()
    elif task in TASKS:
        extras, commands = TASKS[task]
        python = environment(ROOT / ".venv", "--editable", f"{ROOT}{extras}")
        for command in commands:
            run(python, *command, *arguments)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
