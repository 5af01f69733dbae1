"""Random programs: compiled against eager, eager against float64, on two threads and on CUDA."""

import dataclasses

import pytest

import tensorkit as tk
from tensorkit import Ops
from tensorkit.graph import gradient, lowering
from tensorkit.operators.methods import METHODS
from tests.fuzz import references
from tests.fuzz.comparison import check, script, shrunk
from tests.fuzz.generation import FIRST_SEEDS, generate
from tests.fuzz.programs import INPUT_LAYOUTS, LAYOUTS, Input, Program
from tests.fuzz.stepwise import Run

# Each kernel takes the stand-in most of a second.
SEEDS_ON_CUDA = range(0, len(FIRST_SEEDS), 12)
EXCUSED = {
    "They run the programs": "value_and_grad",
    "It is `value_and_grad` without the value": "grad",
    "They define operators": "Operand Operator kernel scalar_op scheduled_device",
    "Its entries are listed one by one": "Ops",
    "They store a result, as `out=` does": " ".join(
        name for name in METHODS if name == "fill" or name.endswith("_in_place")
    ),
    "They compute on no tensor": "compilation_count export_c log_signature_length signature_length",
}


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first, _, stop = (metafunc.config.option.programs or "").partition(":")
        chosen = first and range(int(first), int(stop or int(first) + 1))
        is_cuda = "cuda" in metafunc.fixturenames
        metafunc.parametrize("seed", chosen or (SEEDS_ON_CUDA if is_cuda else FIRST_SEEDS))


@pytest.fixture(autouse=True)
def _threads_are_restored(threads):
    """`check` sets their number."""


def report(program, device):
    """Nothing if `program` passes; else the fault, and a short script that shows it."""
    try:
        check(program, device)
    except Exception as error:
        program, error = shrunk(program, device, error)
        return f"{type(error).__name__}: {error}\n\n{script(program, device)}"
    return None


def require_success(seed, device):
    if found := report(generate(seed), device):
        pytest.fail(f"--programs={seed} gives {found}", pytrace=False)


def test_a_random_program_on_the_cpu(seed):
    require_success(seed, "cpu")


def test_a_random_program_on_cuda(cuda, seed):
    require_success(seed, cuda)


def test_the_short_run_has_every_operator_dtype_and_layout():
    run, programs = Run(is_eager=False), list(map(generate, FIRST_SEEDS))
    for program in programs:
        run.results(program, 0)
    public = [name for name in tk.__all__ if not tk._MODULE_OF[name].startswith("core.")]
    assert {*public, *Ops, *METHODS} - run.used == set(" ".join(EXCUSED.values()).split())
    inputs = [x for each in programs for x in each.inputs.values() if isinstance(x, Input)]
    assert {x.dtype for x in inputs} == set(tk.DTYPES)
    assert {x.layout for x in inputs} == {*LAYOUTS, *INPUT_LAYOUTS}
    assert {len(x.shapes[0]) for x in inputs} >= set(range(6))


def matrix(**fields):
    return Input("float32", ((5, 5), (9, 9)), **fields)


LINES = "v0 = Ops.tanh(x0)", "v1 = x1 @ x0", "v2 = Ops.sum_reduce(v0 * v1[1:2])", "v3 = x0.T - 1"
HEALTHY = Program({"x0": matrix(), "x1": matrix(layout="sliced", seed=1)}, LINES, ("v2", "v3"))


def test_an_overwritten_input_is_found_and_shrunk_to_a_script(monkeypatch):
    program = dataclasses.replace(HEALTHY, outs=("plain", ("x0", "exactly")))
    assert report(program, "cpu") is None
    monkeypatch.setattr(lowering, "_overwritten", lambda *_: ())
    source = report(program, "cpu").partition("\n\n")[2]
    assert "x0.T - 1" in source and "tanh" not in source
    with pytest.raises(AssertionError, match="elements are wrong"):
        exec(source, {})


def test_a_gradient_that_is_off_by_a_thousandth_is_found(monkeypatch):
    program = dataclasses.replace(HEALTHY, results=("v2",), variables=("x0", "x1"))
    check(program)
    right = gradient._of_factor
    monkeypatch.setattr(gradient, "_of_factor", lambda *given: right(*given) * 1.001)
    with pytest.raises(AssertionError, match="result 1 of call 0"):
        check(program)


def test_a_step_that_is_a_few_ulps_from_its_reference_is_found(monkeypatch):
    monkeypatch.setitem(references._ELEMENTWISE, "tanh", lambda x: x.tanh() * (1 + 1e-6))
    with pytest.raises(AssertionError, match="eager tanh is not its reference"):
        check(HEALTHY)
