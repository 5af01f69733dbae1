"""Operators, compiled functions and the models that use them reach another process."""

import copy
import pickle

import cloudpickle
import numpy as np
import pytest

import tensorkit as tk
from tensorkit import Ops

X = np.linspace(-1, 1, 6).reshape(2, 3)

# As a script or a notebook defines things. The operator's backward rule refers to the operator.
SCRIPT = """
import numpy as np, tensorkit as tk
from tensorkit import Ops, nn

offset = np.arange(3.0)

@tk.scalar_op(derivative=lambda x, result: 3 * x * x)
def cube(x):
    return x * x * x

@tk.kernel
def mirror_kernel(k, x, out):
    for i, j in k.tasks(*x.shape):
        out[i, j] = x[i, x.shape[1] - 1 - j]

mirror = tk.Operator(
    "flip", shape=lambda x: x, kernel=mirror_kernel, backward=lambda grad, x, y: mirror(grad)
)

@tk.compile
def energy(x):
    return Ops.sum_reduce(mirror(cube(x)) * offset)

class Gain(nn.Layer):
    def setup(self, shape):
        self.gain = self.parameter(shape[-1], 2.0)
    def forward(self, x):
        return mirror(x) * self.gain

x = np.linspace(-1, 1, 6).reshape(2, 3)
model = nn.Sequential(nn.Dense(3, cube), Gain(), mirror).build(x, seed=0)
things = [cube, mirror, energy, tk.grad(energy), model]
"""


@pytest.mark.parametrize("pickler, receiver", [("cloudpickle", ""), ("pickle", SCRIPT)])
def test_what_a_script_defines(pickler, receiver, run_python, tmp_path):
    """cloudpickle needs nothing on the other side. pickle needs the same script, as for spawn."""
    path = str(tmp_path / "things.pickle")
    sent = run_python(
        f"{SCRIPT}\nimport {pickler}\nprint([f(x).tolist() for f in things])\n"
        f"open({path!r}, 'wb').write({pickler}.dumps((things, x)))"
    )
    received = run_python(
        f"{receiver}\nimport pickle\nsent, x = pickle.load(open({path!r}, 'rb'))\n"
        "print([f(x).tolist() for f in pickle.loads(__import__('cloudpickle').dumps(sent))])"
    )
    assert received.stdout == sent.stdout
    assert eval(sent.stdout)[3] == (3 * X * X * [2, 1, 0]).tolist()


def test_everything_public_pickles_as_itself():
    functions = [getattr(tk, name) for name in tk.__all__ if callable(getattr(tk, name))]
    tables = [Ops, Ops["float32"]]
    ops = [getattr(table, name) for table in tables for name in table]
    for each in [*functions, *tables, *ops, tk.checked.tanh]:
        assert pickle.loads(pickle.dumps(each)) is each
        assert copy.deepcopy(each) is each


def test_what_has_no_name_goes_by_its_parts():
    weights = np.ones(3)
    double = tk.scalar_op(lambda x: 2 * x, name="double")
    function = tk.compile(lambda x: double(x) @ weights)
    small = len(cloudpickle.dumps(function))
    expected = function(X)
    assert len(cloudpickle.dumps(function)) == small
    twin = pickle.loads(cloudpickle.dumps(function))
    weights += 1
    assert np.array_equal(twin(X), expected) and np.array_equal(function(X), 2 * expected)
    assert copy.copy(function) is function
