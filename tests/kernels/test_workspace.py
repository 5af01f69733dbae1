import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import tensorkit as tk
from tensorkit import Ops
from tensorkit.kernels.workspace import lower_bound, plan_workspace, workspace_size


@tk.kernel
def touch(k, operands):
    """Only its operands matter."""


def planned(lifetimes):
    """The placements of temporaries that are given as (bytes, first launch, further launches)."""
    spans = [
        (tk.Operand.temporary(n, "uint8"), (first, first + more)) for n, first, more in lifetimes
    ]
    return plan_workspace([touch([x for x, ends in spans if step in ends]) for step in range(20)])


@given(st.lists(st.tuples(st.integers(1, 1000), st.integers(0, 9), st.integers(0, 9))))
def test_temporaries_that_live_together_are_aligned_and_apart(lifetimes):
    placements = planned(lifetimes)
    assert all(each.offset % 64 == 0 for each in placements.values())
    for a, b in itertools.combinations(placements.values(), 2):
        assert a.last < b.first or b.last < a.first or a.end <= b.offset or b.end <= a.offset
    alive = (
        sum(tk.align_up(n) for n, first, more in lifetimes if first <= step <= first + more)
        for step in range(20)
    )
    assert lower_bound(placements) == max(alive) <= workspace_size(placements)


def test_a_hole_that_the_order_of_birth_would_leave_is_avoided():
    assert workspace_size(planned([(64, 0, 1), (64, 1, 1), (128, 2, 1)])) == 192


def test_a_deep_chain_needs_room_for_two_layers():
    def chain(x, weight):
        for _ in range(9):
            x = Ops.relu(x @ weight)
        return x

    text = tk.compile(chain).explain(np.ones((10, 32), "float32"), np.ones((32, 32), "float32"))
    assert "workspace: 2560 bytes, against a lower bound of 2560" in text
