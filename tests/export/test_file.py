"""The exported file as a file: its names, its text, and how it is written and included."""

import subprocess

import numpy as np
import pandas as pd
import pytest

import tensorkit as tk
from tensorkit import nn
from tests.export.compiled import STRICT, Exported, run
from tests.nn.reference import assert_close, built, normal
from tests.nn.series import around

X = normal(4, 3)
AWKWARD = [
    '"}; int planted = 1; char *s[] = {"',
    "*/ int planted; /*",
    "\n#error planted\n",
    "ends with \\",
    "??/",
    "%s $name ${NAME} {0}",
    "Größe, 温度\t7",
    "",
]


def test_users_text_stays_text(tmp_path):
    model = nn.Sequential()
    for name in AWKWARD:

        def double(k, x, out):
            for i, j in k.tasks(*x.shape):
                out[i, j] = 2 * x[i, j]

        double.__name__ = name
        op = tk.Operator(name, shape=lambda x: x, kernel=tk.kernel(double))
        layer = type(name, (nn.Activation,), {})(op)
        model = nn.Sequential(model, layer, tk.scalar_op(lambda x: x / 2, name=name))
    frame = pd.DataFrame(normal(2, len(AWKWARD)), columns=AWKWARD)
    exported = Exported(model.build(frame), tmp_path)
    assert exported.strings("columns", len(AWKWARD)) == AWKWARD
    assert not hasattr(exported.library, "planted")
    assert np.array_equal(exported.predict(frame), frame)


@pytest.mark.parametrize("name", [*AWKWARD, "2d", "_x", "a b", "a\n", "é", None, 3])
def test_the_name_must_be_an_identifier(name, tmp_path):
    with pytest.raises(ValueError, match=r"export_c: the name .* ASCII letters"):
        tk.export_c(nn.Dense(2).build(X), tmp_path / "model.c", name=name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("compiler", ["gcc", "g++"])
@pytest.mark.parametrize("is_header", [True, False])
def test_two_models_in_one_program(compiler, is_header, tmp_path):
    models = {"int": built(nn.Dense(2, "tanh"), X), "tk": around(nn.LSTM(3))}
    for name, model in models.items():
        tk.export_c(model, tmp_path / f"{name}.c", name=name)
        run("gcc", *STRICT, "-c", tmp_path / f"{name}.c", "-o", tmp_path / f"{name}.o")
    (tmp_path / "main.c").write_text(
        "#define INT_HEADER\n#define TK_HEADER\n" * is_header
        + """
        #include <stdio.h>
        #include "int.c"
        #include "tk.c"
        int main(void) {
          float x[] = {1, 2, 3}, y[INT_OUTPUTS + TK_OUTPUTS];
          if (int_predict(x, 1, y) || tk_predict_series(x, 1, y + 2, NULL)) return 1;
          printf("%f %f %f %f", y[0], y[1], y[2], y[3]);
        }
        """
    )
    objects = [tmp_path / f"{name}.o" for name in models] * is_header
    run(compiler, tmp_path / "main.c", *objects, "-o", tmp_path / "main", "-lm")
    x = np.array([[1.0, 2, 3]])
    expected = np.concatenate([models["int"].predict(x), models["tk"].predict(x[None])])
    assert_close(np.array(run(tmp_path / "main").split(), float), expected.ravel(), 1e-5)


def test_fast_math_is_refused(tmp_path):
    tk.export_c(nn.Dense(2).build(X), path := tmp_path / "model.c")
    run("gcc", "-fsyntax-only", path)
    done = subprocess.run(["gcc", "-Ofast", "-fsyntax-only", path], capture_output=True, text=True)
    assert done.returncode and "without -ffast-math" in done.stderr


def test_a_loaded_model_gives_the_same_file(tmp_path):
    (model := around(nn.GRU(3))).save(tmp_path / "model.safetensors")
    tk.export_c(model, tmp_path / "first.c")
    tk.export_c(nn.load(tmp_path / "model.safetensors"), str(tmp_path / "second.c"))
    assert (tmp_path / "first.c").read_bytes() == (tmp_path / "second.c").read_bytes()


@pytest.mark.parametrize(
    "make, options, message",
    [
        (lambda: nn.Dense(2), {}, "has seen no data"),
        (lambda: "model.safetensors", {}, "needs a model or a fitted estimator"),
        (lambda: around(nn.LSTM(2)), {"max_steps": 0}, "max_steps"),
        (lambda: around(nn.LSTM(2)), {"max_steps": 10**12}, "elements"),
        (lambda: around(nn.Flatten()), {"max_steps": 12}, "was built for"),
        (lambda: nn.Dense(2).build(X), {"max_steps": 12}, "was built for"),
        (lambda: nn.Dense(2).build(X), {"dtype": "complex64"}, "complex64"),
    ],
)
def test_a_refusal_leaves_the_old_file(make, options, message, tmp_path):
    (path := tmp_path / "model.c").write_text("old")
    with pytest.raises(ValueError, match=f"export_c: .*{message}"):
        tk.export_c(make(), path, **options)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
