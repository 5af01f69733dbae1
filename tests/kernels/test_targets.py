"""The same kernels compile for every CPU target."""

import re

import numpy as np
import pytest

import tensorkit as tk
from tensorkit import Ops
from tensorkit.graph import plan
from tensorkit.graph.function import Function
from tensorkit.kernels.cpu.codegen import compile_object
from tensorkit.kernels.cpu.runtime import render_runtime
from tensorkit.kernels.cpu.targets import TARGET_NAMES, cpu_target

X = np.ones((70, 90), np.float32)


def every_op(x):
    ops = [getattr(Ops, name) for name in Ops if not name.endswith("_reduce")]
    return [op(*[x] * op.formula.arity) for op in ops]


def product_with_many_constants(x):
    y = x @ x.T
    for number in range(2, 12):
        y = Ops.sqrt(y * (number + 0.5) + number)
    return y


CASES = {
    "product": (product_with_many_constants, X),
    "transpose": (tk.transpose, X),
    "reduction": (Ops.sum_reduce, X),
    "column reduction": (lambda x: tk.argmax(x, axis=0), X),
    "softmax": (tk.softmax, X.astype(np.float16)),
    "path": (lambda x: tk.transform_path(x, time_aug=True, lead_lag=True), X[:, :3]),
    "checked": (lambda x: tk.checked.leaky_relu(x, 0.1), tk.cast(X, "bfloat16")),
    "take": (lambda x: tk.take(x, x[0], axis=1) // x[0], X.astype(np.int32)),
    "every op": (every_op, X.astype(np.float64)),
}


@pytest.fixture
def launches(request, monkeypatch):
    """The launches of a case, caught on their way to the compiler."""

    class Caught(Exception):
        pass

    def catch(launches):
        raise Caught(launches)

    build, example = CASES[request.param]
    monkeypatch.setattr(plan, "Program", catch)
    with pytest.raises(Caught) as caught:
        Function("case", lambda x: build(x))(example)
    return caught.value.args[0]


def assembly(launches, name):
    target = cpu_target(name)
    return "".join(compile_object(each.source(name), target, as_assembly=True) for each in launches)


VECTOR_REGISTER = {"avx512": r"%zmm", "avx2": r"%ymm", "baseline": r"%xmm", "arm64": r"v\d+\.[24]"}


@pytest.mark.parametrize("name", TARGET_NAMES)
@pytest.mark.parametrize("launches", CASES, indirect=True)
def test_each_cpu_target_gets_its_own_vectors_and_needs_only_libm(launches, name):
    text = assembly(launches, name)
    assert re.search(VECTOR_REGISTER[name], text)
    assert not re.search({"avx2": "%zmm", "baseline": "%[yz]mm"}.get(name, "^$^x"), text)
    called = set(re.findall(r"\t(?:callq|bl)\t([a-z_]\w*)", text))
    assert called <= {"sin", "cos", "tan", "sincos", "fmod"}


@pytest.mark.parametrize(
    ("name", "instruction", "rows", "vectors"),
    [
        ("avx512", "vfmadd", 8, 2),
        ("avx512", "vfmadd", 8, 3),
        ("avx512", "vfmadd", 12, 2),
        ("avx2", "vfmadd", 6, 2),
        ("avx2", "vfmadd", 4, 3),
        ("arm64", "fmla", 8, 3),
    ],
)
@pytest.mark.parametrize("launches", ["product"], indirect=True)
def test_the_product_keeps_its_tile_in_registers(launches, name, instruction, rows, vectors):
    launches[0].constants["tile"] = rows, vectors
    blocks = re.split(r"^\.?LBB\w+:", assembly(launches, name), flags=re.MULTILINE)
    (loop,) = [block.partition("\tj")[0] for block in blocks if instruction in block]
    assert loop.count(instruction) == rows * vectors
    assert not re.search(r"[yz]mm\d+, -?\d*\(%r[sb]p\)", loop)


def test_the_runtime_reads_a_clock_that_arm_lets_programs_read():
    target = cpu_target("arm64")
    assert "dispatch:" in compile_object(
        render_runtime(target, "dispatch"), target, as_assembly=True
    )
    assert "CNTVCT_EL0" in compile_object(render_runtime(target), target, as_assembly=True)


def test_the_variables_choose_the_target_and_print_the_code(run_python):
    script = "import numpy as np, tensorkit as tk; print(tk.Ops.add(np.ones(99, 'f'), 1).sum())"
    narrowest = "baseline" if cpu_target(None).is_x86 else "arm64"
    done = run_python(script, TENSORKIT_TARGET=narrowest, TENSORKIT_DEBUG=1)
    assert done.stdout.strip() == "198.0"
    assert "fadd <4 x float>" in done.stderr
    for name in ("arm64" if narrowest == "baseline" else "avx2", "z80"):
        with pytest.raises(AssertionError, match=f"TARGET={name} cannot run|unknown CPU target"):
            run_python(script, TENSORKIT_TARGET=name)
