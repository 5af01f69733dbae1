import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "vowels.py"


def test_vowels_shows_progress_and_reaches_96_percent_from_any_directory(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "200/200" in done.stderr
    assert float(re.fullmatch(r"test accuracy: ([\d.]+)%\n", done.stdout)[1]) >= 96
    assert not list(tmp_path.iterdir())


def test_speakers_prints_the_two_scores_that_the_readme_states(tmp_path):
    command = [sys.executable, EXAMPLE.with_name("speakers.py")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    found = re.fullmatch(r"signature: ([\d.]+)%\nlinear baseline: ([\d.]+)%\n", done.stdout)
    stated = re.search(
        r"# ([\d.]+)%, and ([\d.]+)%", (EXAMPLE.parents[1] / "README.md").read_text()
    )
    np.testing.assert_allclose(np.float64(found.groups()), np.float64(stated.groups()), atol=0.6)


def test_on_cuda_a_small_sample_trains_as_on_the_cpu(request, cuda):
    def train(*command):
        arguments = [sys.executable, *command, "--steps=30", "--every=3"]
        done = subprocess.run(arguments, cwd=EXAMPLE.parents[1], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        loss = re.findall(r"loss=([\d.]+)", done.stderr)[-1]
        return float(loss), float(re.search(r"([\d.]+)%", done.stdout)[1])

    driver = ["-m", "tests.standin"] if request.config.option.cuda == "stand-in" else []
    (loss, score), expected = train(*driver, EXAMPLE, "--device=cuda"), train(EXAMPLE)
    assert abs(loss - expected[0]) < 1e-3 and abs(score - expected[1]) < 1 and score > 80


def test_the_written_out_backward_pass_is_that_of_pytorch():
    random = np.random.default_rng(0)
    shapes = [(20, 11), (11, 6), (6,), (6, 9), (9,)]
    x, *weights = (random.standard_normal(shape, np.float32) for shape in shapes)
    labels = random.integers(0, 9, 20)
    w1, b1, w2, b2 = leaves = [torch.tensor(each, requires_grad=True) for each in weights]
    logits = torch.tanh(torch.tensor(x) @ w1 + b1) @ w2 + b2
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
    expected = loss.detach(), *torch.autograd.grad(loss, leaves)
    function = runpy.run_path(str(EXAMPLE))["loss_and_gradients"]
    found = function(x, np.eye(9, dtype=np.float32)[labels], *weights)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
