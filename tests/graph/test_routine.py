import numpy as np
import pytest

import tensorkit as tk
from tensorkit import Ops
from tensorkit.core.views import unwrap
from tensorkit.graph.primitives import refuse_where
from tensorkit.graph.routine import Routine
from tensorkit.graph.vectorize import vectorized


def fibonacci(state):
    return [], {"last": state["next"], "next": state["last"] + state["next"]}


def test_each_repeat_sees_the_state_that_the_last_one_left(device):
    state = {"last": tk.zeros(3, "int64", device), "next": tk.zeros(3, "int64", device)}
    state["next"].fill(1)
    variant = Routine("fibonacci", fibonacci, state).variant(())
    for times in (0, 1, 1, 88):
        variant.run((), (), times)
    assert state["last"].tolist() == [2880067194370816120] * 3


def test_a_refusal_ends_the_repeats_and_changes_nothing_further(device):
    def count(state):
        refuse_where(state["n"] >= 5, state["n"], lambda _, n: ValueError(f"reached {n}"))
        return [], {"n": state["n"] + 1}

    state = {"n": tk.zeros((), "int64", device)}
    with pytest.raises(ValueError, match="reached 5"):
        Routine("count", count, state).variant(()).run((), (), 100)
    assert state["n"].item() == 5


def test_many_repeats_are_few_launches_of_graphs(machine, monkeypatch):
    from tensorkit.kernels.cuda import program

    launches, instantiate = [], program.instantiate

    def counting(*given):
        launch = instantiate(*given)
        return lambda: launches.append(launch())

    monkeypatch.setattr(program, "instantiate", counting)
    state = {"n": tk.zeros((), "int64", "cuda")}
    Routine("count", lambda state: ([], {"n": state["n"] + 1}), state).variant(()).run((), (), 384)
    assert (state["n"].item(), len(launches)) == (384, 3)


def test_routines_of_one_identity_share_a_plan_but_not_their_state():
    states = [{"total": tk.zeros(2)} for _ in range(2)]
    routines = [
        Routine("add", lambda state, x: ([], {"total": state["total"] + x}), each, "the same")
        for each in states
    ]
    for routine, number in zip(routines, (1.0, 2.0), strict=True):
        routine(number)
    assert routines[0].variant((1.0,)).plan is routines[1].variant((1.0,)).plan
    assert [each["total"].tolist() for each in states] == [[1, 1], [2, 2]]


def test_a_vectorized_graph_gives_what_each_case_gives_alone():
    def one(x, weight):
        path = tk.transform_path(Ops.tanh(x @ weight), time_aug=True)
        return tk.softmax(path.T[::-1], 0), Ops.sum_reduce(x, 0) * weight[0, 0], weight * 2

    def many(state, stack, weight):
        case = stack[0]
        return vectorized(one(case, weight), {case: stack}), {}

    random = np.random.default_rng(0)
    stack, weight = random.normal(size=(3, 4, 5)), random.normal(size=(5, 2))
    expected = zip(*(one(each, weight) for each in stack), strict=True)
    for found, cases in zip(Routine("many", many, {})(stack, weight), expected, strict=True):
        np.testing.assert_allclose(unwrap(found), np.stack(cases), atol=1e-14)
