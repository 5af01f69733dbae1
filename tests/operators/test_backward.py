"""The gradient of every op and function, against differences in float64 and known answers."""

import inspect
import operator
from functools import partial

import numpy as np
import pytest
import torch

import tensorkit as tk
from tensorkit import Ops
from tensorkit.core.arithmetic import Arithmetic
from tensorkit.core.dtypes import numpy_dtype
from tensorkit.core.reshaping import Reshaping
from tensorkit.testing import assert_close, check_gradient

# A warning would mean that some elements went unchecked.
pytestmark = pytest.mark.filterwarnings("error:.*differences cannot judge")

POSITIVE = {"log", "log1p", "sqrt", "pow"}
# No value, and no pair of values, lies on a jump or a kink.
VALUES = [
    [-2.7, -1.2, -0.6, -0.1, 0.3, 0.8, 1.4, 2.2, 3.3],
    [1.1, 1.9, -0.4, 0.7, -2.3, 0.25, 2.6, 1.3, -0.9],
    [0.5, -1.0, 2.0, 0.2, 1.5, -2.5, 3.0, -0.5, 1.0],
]


def normal(*shapes):
    random = np.random.default_rng(0)
    return [np.asarray(random.normal(size=shape)) for shape in shapes]


def case(*shapes, extra=(), **options):
    return [*normal(*shapes), *extra], options


AXES = [None, 0, -1, (0, 2)]
ALONG_AXES = [case((2, 3, 2), axis=axis) for axis in AXES]
REDUCTIONS = ALONG_AXES + [case((2, 3, 2), axis=axis, keepdims=True) for axis in AXES]
PRODUCTS = [
    ((3, 4), (4, 2)),
    ((4,), (4,)),
    ((3, 4), (4,)),
    ((4,), (4, 3)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 2)),
    ((3, 2), (2, 2, 3)),
    ((2, 1, 2, 3), (3, 3, 2)),
]
FLAGS = [{"time_aug": t, "lead_lag": lag} for t in (False, True) for lag in (False, True)]

# The inputs and options with which each public function is checked.
FUNCTIONS = {
    **dict.fromkeys(["Ops.sum_reduce", "Ops.max_reduce", "Ops.min_reduce"], REDUCTIONS),
    **dict.fromkeys(["mean", "var", "logsumexp"], REDUCTIONS),
    **dict.fromkeys(["softmax", "log_softmax"], ALONG_AXES),
    "matmul": [case(*shapes) for shapes in PRODUCTS],
    "transpose": [case((2, 3, 2), axes=axes) for axes in (None, (1, 2, 0))],
    "cast": [case((5,), dtype=dtype) for dtype in ("float64", "float32", "float16", "bfloat16")],
    "concatenate": [([normal((2, 3), (2, 3))], {"axis": axis}) for axis in (None, 0, -1)],
    "take": [
        case((3, 3, 3), extra=[np.array([[2, 0], [-1, 2]])], axis=axis) for axis in (None, 0, 1, -1)
    ],
    "transform_path": [case((2, 3, 2), **flags) for flags in FLAGS]
    + [case((1, 2), time_aug=True, lead_lag=True)],
    "transform_path_backprop": [case((3, 2 + flags["time_aug"]), **flags) for flags in FLAGS],
    "signature": [case((2, 3, 2), degree=3)],
    "log_signature": [case((2, 3, 2), degree=3)],
    "signature_combine": [case((2, 14), (2, 14), dimension=2, degree=3)],
    "scan": [([lambda h, x: (h * x, h), *normal((2,), (2, 3))], {})],
    "attention": [case((1, 3, 2, 2), (1, 3, 2, 2), (1, 3, 2, 2))],
    "checked.leaky_relu": [case((2, 3), extra=[slope]) for slope in (0.25, np.array(0.25))],
    "checked.tanh": [case((2, 3))],
    "checked.transpose": [case((2, 3))],
}
# Public functions that do not map float tensors to float tensors.
WITHOUT_GRADIENT = {
    *("argmax", "compilation_count", "compile", "empty", "get_device", "grad", "kernel"),
    *("scalar_op", "scheduled_device", "value_and_grad", "view", "view_at_slot_or", "zeros"),
    *("align_up", "get_aligned_bytes", "get_aligned_size", "hash_combine", "is_aligned"),
    *("shape_to_string", "string_to_shape", "to_int", "to_type"),
    *("signature_length", "log_signature_length", "export_c"),
    # These are gradients, and have none of their own.
    *("signature_backprop", "log_signature_backprop", "signature_combine_backprop"),
}

BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
UNARY = ["neg", "pos", "abs"]
# These give integers or bool.
DISCRETE = ["and", "or", "xor", "invert", "lt", "le", "gt", "ge", "eq", "ne"]

VIEWS = {
    "T": lambda x: x.T,
    "reshape": lambda x: x.reshape(3, -1),
    "reshape of a transpose": lambda x: x.T.reshape(-1),
    "slices": lambda x: x[1:, ::2, ::-1],
    "index": lambda x: x[-1, ..., None, 0],
    "element": lambda x: x[1, 2, 0],
    "overlapping slices": lambda x: x[:, 1:] * x[:, :-1],
    "as_vector": lambda x: x.as_vector(),
    "as_matrix": lambda x: (x.as_matrix(), x.as_matrix(1)),
    "as_flat_matrix": lambda x: (x.as_flat_matrix(), x.as_flat_matrix(1)),
    "as_tensor": lambda x: (x.as_tensor(), x.as_tensor(1)),
}


@pytest.fixture
def check(device):
    return partial(check_gradient, device=device)


def public(name):
    return operator.attrgetter(name)(tk)


def test_every_public_function_has_a_gradient_test():
    names = [*tk.__all__, *(f"checked.{name}" for name in tk.checked.__all__)]
    functions = {n for n in names if callable(public(n)) and not inspect.isclass(public(n))}
    functions |= {f"Ops.{name}" for name in Ops if not hasattr(getattr(Ops, name), "formula")}
    assert functions - WITHOUT_GRADIENT == FUNCTIONS.keys()


def test_every_method_of_a_tensor_has_a_gradient_test():
    methods = {name.strip("_") for name, each in vars(Arithmetic).items() if callable(each)}
    listed = [*BINARY, *UNARY, *DISCRETE]
    assert methods <= {*listed, *(f"r{name}" for name in listed)}
    assert {name for name in vars(Reshaping) if name[0] != "_"} - {"shape"} <= VIEWS.keys()


@pytest.mark.parametrize("name", [name for name in Ops if f"Ops.{name}" not in FUNCTIONS])
def test_ops(name, check):
    op = getattr(Ops, name)
    inputs = list(map(np.array, VALUES[: op.formula.arity]))
    if name in POSITIVE:
        inputs[0] = abs(inputs[0])
    check(op, *inputs)


def test_if_then_else_with_a_condition_that_is_sometimes_zero(check):
    check(Ops.if_then_else, np.array([0.0, 1.0, 0.0]), *normal(3, 3), argnums=(1, 2))


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        pytest.param(name, *each, id=f"{name}-{number}")
        for name, cases in FUNCTIONS.items()
        for number, each in enumerate(cases)
    ],
)
def test_functions(name, inputs, options, check):
    check(public(name), *inputs, options=options)


@pytest.mark.parametrize("name", BINARY)
def test_binary_operators(name, check):
    op, (x, y) = getattr(operator, name), map(np.array, VALUES[:2])
    other = np.arange(9) if name == "matmul" else 1.7
    check(
        lambda x, y, other: (op(x, y), op(x, other), op(other, y)),
        abs(x) if name == "pow" else x,
        y,
        other,
    )


@pytest.mark.parametrize("name", UNARY)
def test_unary_operators(name, check):
    check(getattr(operator, name), np.array(VALUES[0]))


def test_comparisons_are_constant_masks(check):
    check(lambda x, y: x * ((x > y) | ~(x <= 0)) + y * (x != y), *map(np.array, VALUES[:2]))


@pytest.mark.parametrize("name", VIEWS)
def test_views(name, check):
    check(VIEWS[name], *normal((2, 3, 2)))


@pytest.mark.parametrize("shapes", [((3, 1), (4,)), ((), (2, 3)), ((2, 1, 3), (1, 4, 1))], ids=str)
def test_a_broadcast_input_gets_the_sum(shapes, check):
    check(Ops.mul, *normal(*shapes))


def test_an_input_that_is_joined_twice_gets_the_sum(check):
    check(lambda x, y: tk.concatenate([x, y, x], -1), *normal((2, 3), (2, 1)))


@pytest.mark.parametrize("flags", FLAGS, ids=str)
def test_the_end_time_of_a_path(flags, check):
    check(lambda path, end: tk.transform_path(path, end_time=end, **flags), *normal((3, 2), ()))


def test_remainder_and_slices_in_a_compiled_function(check):
    op = tk.compile(lambda x, y: (x % y)[1::2] * (x // y)[:4] + x[::-1][0])
    check(op, *map(np.array, VALUES[:2]))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_narrow_dtypes(dtype, check):
    inputs = [each.astype(numpy_dtype(dtype)) for each in normal((2, 3), (3, 4), (4,))]
    check(lambda x, w, b: tk.log_softmax(Ops.gelu(x @ w + b)), *inputs)


def test_a_gradient_has_the_dtype_of_its_input():
    x, grad = np.array([1, 2], "float32"), np.array([0.1, -3.0])
    through_cast = tk.cast.backward(grad, x, dtype="float64")
    first, second = Ops.mul.backward(grad, x, grad)
    assert (through_cast.dtype, first.dtype, second.dtype) == ("float32", "float32", "float64")
    assert_close(through_cast, grad, ulps=0)
    assert_close(first, grad * grad, ulps=1)


@pytest.mark.parametrize(
    ("op", "peer", "inputs"),
    [
        (Ops.relu, torch.relu, [[0.0, -0.0]]),
        (Ops.abs, torch.abs, [[0.0]]),
        (Ops.max, torch.maximum, [[1.0, 2.0], [1.0, 3.0]]),
        (Ops.min, torch.minimum, [[1.0, 2.0], [1.0, 3.0]]),
        (Ops.max_reduce, torch.amax, [[2.0, 1.0, 2.0]]),
        (Ops.pow, torch.pow, [[0.0, 0.0, 2.0], [0.0, 2.0, 0.0]]),
        (Ops.sqrt, torch.sqrt, [[0.0]]),
        (Ops.tanh, torch.tanh, [[-1000.0, 1000.0]]),
        (Ops.silu, torch.nn.functional.silu, [[-1000.0, 1000.0]]),
        (Ops.gelu, torch.nn.functional.gelu, [[-1000.0, 1000.0]]),
        (Ops.softplus, torch.nn.functional.softplus, [[-1000.0, 1000.0]]),
        (Ops.logaddexp, torch.logaddexp, [[1000.0, -np.inf], [1000.0, 0.0]]),
        (tk.logsumexp, lambda x: x.logsumexp(0), [[1000.0, -np.inf, 1000.0]]),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_kinks_ties_and_extremes_agree_with_pytorch(op, peer, inputs):
    tensors = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in inputs]
    result = peer(*tensors)
    expected = torch.autograd.grad(result.sum(), tensors)
    found = op.backward(np.ones(result.shape), *map(np.array, inputs))
    for gradient, wanted in zip(found if len(inputs) > 1 else [found], expected, strict=True):
        assert_close(gradient, wanted, atol=1e-12)


def test_backward_fills_out():
    x, out = np.array(VALUES[0], "float32"), np.empty(9, "float32")
    assert Ops.sqr.backward(np.ones_like(x), x, out=out) is out
    assert_close(out, 2 * x, ulps=0)


def test_a_gradient_of_the_wrong_shape_raises():
    with pytest.raises(ValueError, match=r"tanh.*\(4,\)"):
        Ops.tanh.backward(np.ones(4), np.ones(3))
