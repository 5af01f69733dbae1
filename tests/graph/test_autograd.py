"""PyTorch tensors keep their gradients through operators and compiled functions."""

import copy
import gc
import types
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import tensorkit as tk
from tensorkit import Ops, nn, transforms
from tensorkit.core.nesting import flatten, map_nested, unflatten
from tests.nn.reference import built, normal
from tests.nn.series import SERIES, SeriesTwin, around
from tests.operators.test_backward import FLAGS, FUNCTIONS, POSITIVE, VALUES, public


def leaf(*shape, seed=0):
    return torch.tensor(normal(*shape, seed=seed, dtype=np.float64), requires_grad=True)


def slopes(result, *inputs):
    weights = torch.tensor(normal(*result.shape, seed=9, dtype=np.float64))
    return torch.autograd.grad(result, inputs, weights.to(result.dtype))


def assert_same(ours, theirs, *inputs):
    assert_close(ours, theirs)
    assert_close(slopes(ours, *inputs), slopes(theirs, *inputs))


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"cast"}))
def test_every_function(name):
    for inputs, options in FUNCTIONS[name]:
        leaves, structure = flatten(inputs)
        floats = {i: x for i, x in enumerate(leaves) if getattr(x, "dtype", None) == np.float64}

        def call(*tensors, leaves=leaves, structure=structure, floats=floats, options=options):
            given = dict(enumerate(leaves)) | dict(zip(floats, tensors, strict=True))
            return public(name)(*unflatten(structure, given.values()), **options)

        assert gradcheck(call, [torch.tensor(x, requires_grad=True) for x in floats.values()])


@pytest.mark.parametrize("name", [name for name in Ops if f"Ops.{name}" not in FUNCTIONS])
def test_every_op(name):
    op = getattr(Ops, name)
    inputs = [torch.tensor(each, dtype=torch.float64) for each in VALUES[: op.formula.arity]]
    inputs[0] = abs(inputs[0]) if name in POSITIVE else inputs[0]
    assert gradcheck(op, [each.requires_grad_() for each in inputs])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_narrow_floats(dtype):
    x = leaf(5)
    assert_same(tk.cast(x, dtype), narrow := x.to(getattr(torch, dtype)), x)
    narrow = narrow.detach().requires_grad_()
    assert_same(Ops.sqr(narrow), narrow.square(), narrow)


@pytest.mark.parametrize("flags", FLAGS, ids=str)
@pytest.mark.parametrize(
    "function",
    [
        tk.transform_path,
        partial(tk.signature, degree=4, basepoint=True),
        partial(tk.signature, degree=2, prefixes=True),
        partial(tk.signature, degree=2, window=2),
        partial(tk.signature, degree=2, dyadic=2),
        partial(tk.log_signature, degree=3),
        partial(tk.log_signature, degree=3, basis="brackets"),
    ],
    ids=["transform", "signature", "prefixes", "windows", "dyadic", "words", "brackets"],
)
def test_paths_with_their_end_time_and_lengths(function, flags):
    end_time = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    for lengths in None, torch.tensor([4, 2]):
        call = partial(function, lengths=lengths, **flags)
        assert gradcheck(lambda x, t, call=call: call(x, end_time=t), [leaf(2, 4, 2), end_time])


def test_against_pysiglib():
    peer, path = pytest.importorskip("pysiglib.torch_api"), leaf(3, 40, 3)
    options = {"time_aug": True, "lead_lag": True}
    assert_same(tk.signature(path, 3, **options), peer.sig(path, 3, **options), path)


@pytest.mark.parametrize("lengths", [(3, 5, 2), (4, 4), (2, 2, 2, 2, 2, 2, 200_000)], ids=str)
def test_lists_of_series(lengths):
    paths = [leaf(n, 2, seed=i) for i, n in enumerate(lengths)]
    assert_same(tk.signature(paths, 2), torch.stack([tk.signature(x, 2) for x in paths]), *paths)
    transform = partial(tk.transform_path, lead_lag=True)
    assert_same(torch.cat(transform(paths)), torch.cat(list(map(transform, paths))), *paths)


def test_a_list_of_which_one_series_needs_a_gradient():
    path, other = leaf(3, 2), normal(5, 2, dtype=np.float64)
    assert_same(tk.signature([other, path], 2)[1], tk.signature(path, 2), path)


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from(["leaf", "frozen", "numpy", "view", "jax"]), min_size=2, max_size=2)
)
def test_beside_any_other_kind(kinds):
    make = {"leaf": lambda x: x, "frozen": torch.detach, "numpy": lambda x: x.detach().numpy()}
    make |= {"view": lambda x: tk.view(x.detach()), "jax": lambda x: jnp.array(x.tolist())}
    tensors = [x.float() for x in (leaf(3, 4), leaf(4), leaf(3, 1))]
    inputs = [make[kind](x) for kind, x in zip([*kinds, "leaf"], tensors, strict=True)]
    a, b, c = tensors
    wanted = [x for x in inputs if getattr(x, "requires_grad", False)]
    assert_same(
        tk.compile(lambda a, b, c: Ops.tanh(a * b) * c)(*inputs), (a * b).tanh() * c, *wanted
    )


def test_nested_arguments_and_results_that_are_partly_used():
    @tk.compile
    def split(weights, x, scale, count):
        y = scale * (x @ weights["w"])[:count]
        return {"y": y, "best": tk.argmax(y), "others": (Ops.exp(x), x)}

    w, x = leaf(3, 2), leaf(4, 3)
    found = split({"w": w}, x, 0.5, 3)
    assert not found["best"].requires_grad
    assert_same(found["y"], 0.5 * (x @ w)[:3], w, x)
    assert_same(split({"w": w}, x, 2.0, 2)["y"], 2 * (x @ w)[:2], w, x)
    assert_same(sum(split({"w": w}, x, 2.0, 2)["others"]), x.exp() + x, x)


def test_one_tensor_in_two_places_and_at_odd_strides():
    x = leaf(4, 4)
    assert_same(tk.matmul(x, x), x @ x, x)
    assert_same(Ops.mul(x.T[::2], x[:1].expand(2, 4)), x.T[::2] * x[:1], x)
    Ops.sqr(x).sum().backward()
    assert_close(x.grad, 2 * x.detach())


class Module(torch.nn.Module):
    def __init__(self, use):
        super().__init__()
        self.weight, self.use = torch.nn.Parameter(leaf(3, 3)), use

    @tk.compile
    def forward(self, x):
        return Ops.tanh(x @ self.use(self.weight))


USES = {"itself": lambda w: w, "view": lambda w: w.T, "computed": lambda w: 2 * w.sin()}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("first", ["train", "no_grad", "frozen"])
def test_a_parameter_that_the_function_reads_from_outside(use, first):
    """Whatever PyTorch computed of it during the first trace must not serve the later calls."""
    module, x = Module(use), normal(5, 3, dtype=np.float64)
    module.requires_grad_(first != "frozen")
    with torch.set_grad_enabled(first != "no_grad"):
        assert getattr(module(x), "requires_grad", False) == (first == "train")
    module.requires_grad_()
    for step in 0, 0, 0.25, 0.25, 0.25, 0:
        module.weight.data += step
        assert_same(module(x), (torch.tensor(x) @ use(module.weight)).tanh(), module.weight)


def test_the_gradient_is_that_of_the_call_as_it_was():
    power, table, x = 2, np.ones(3), leaf(3)
    f = tk.compile(lambda x, factor: x**power * table * factor)
    first = f(x, factor := tk.view(np.ones(3)))
    power, table[:], factor[:] = 3, 5, 7
    second = f(x, factor)
    assert_same(first, x**2, x)
    assert_same(second, 35 * x**3, x)


def test_a_read_only_view_is_copied_too():
    x, base = leaf(4, 3), np.ones(3)
    result = Ops.mul(x, np.broadcast_to(base, (4, 3)))
    base[:] = 5
    assert_same(result, x, x)


def test_a_copy_of_a_module_compiles_its_own_method():
    module = torch.nn.Linear(3, 2, dtype=torch.float64)
    module.fused = tk.compile(types.MethodType(lambda self, x: Ops.tanh(x) * self.bias, module))
    twin, x = copy.deepcopy(module), leaf(2)
    assert_same(twin.fused(x), x.tanh() * twin.bias, twin.bias)


def test_a_model_that_reads_a_parameter_of_pytorch_never_drops_it():
    weight, x = torch.ones(3), torch.ones(2, 3)
    model = nn.Sequential(lambda x: x * weight)
    model.predict(x)
    weight.requires_grad_()
    for _ in range(2):
        with pytest.raises(ValueError, match="requires a gradient"):
            model.predict(x)
        with torch.no_grad():
            assert torch.equal(model.predict(x), x)


def test_a_change_to_an_input_before_the_gradient_is_noticed():
    result = Ops.exp(x := 2 * leaf(3))
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_result_may_be_changed_and_holds_its_inputs_no_longer_than_itself():
    x = leaf(3)
    result = Ops.exp(middle := 2 * x)
    result += 1
    assert_same(result, (2 * x).exp() + 1, x)
    gc.disable()
    try:
        result, alive = Ops.exp(middle), weakref.ref(middle)
        del result, middle
        assert alive() is None
    finally:
        gc.enable()


def test_second_derivatives_are_right_or_refused():
    assert gradgradcheck(tk.matmul, [leaf(2, 3), leaf(3, 2)])
    assert gradgradcheck(partial(tk.transform_path, lead_lag=True, time_aug=True), [leaf(3, 2)])
    for function in Ops.tanh, partial(tk.signature, degree=2):
        (slope,) = torch.autograd.grad(function(x := leaf(3, 2)).sum(), x, create_graph=True)
        with pytest.raises(ValueError, match=r"no second derivative|no backward rule"):
            slope.sum().backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: Ops.neg(x, out=torch.zeros(2, 3, dtype=x.dtype)),
        lambda x: Ops.neg(x.detach(), out=x),
        lambda x: Ops.neg([x, x]),
        lambda x: tk.view(x),
        lambda x: tk.zeros((2, 3)).fill(x),
        lambda x: transforms.Scale(2).apply(x),
        lambda x: transforms.Scale(2).apply(x, (6,), out=np.zeros(6)),
        lambda x: nn.Trainer(nn.Dense(3)).fit(x, x),
    ],
)
def test_where_it_cannot_be_kept_it_is_refused(call):
    with pytest.raises(ValueError, match="grad"):
        call(leaf(2, 3))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"exp: .*reverse mode"):
        Ops.exp(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_checks_still_refuse():
    with pytest.raises(tk.checked.NotFiniteError):
        tk.checked.tanh(leaf(2) / 0)


def test_transforms_and_the_arithmetic_of_views():
    x, view = leaf(2, 3), tk.view(np.arange(3.0))
    pipeline = transforms.Pipeline(transforms.Scale(2), transforms.SampleNormalize())
    assert_same(pipeline(x), (x - x.mean()) / x.std(correction=0), x)
    assert_same(view * x, torch.arange(3.0) * x, x)


def test_a_model_passes_the_gradient_to_its_input():
    model = around(nn.LSTM(4), dtype="float64")
    series = map_nested(lambda x: torch.tensor(x, dtype=torch.float64, requires_grad=True), SERIES)
    assert_same(model.predict(series), torch.stack(SeriesTwin(model).each(series)), *series)
    assert gradcheck(lambda x: model.predict(x, lengths=[2, 3]), [leaf(2, 3, 3)])
    assert gradcheck(nn.Dense(2, "tanh", dtype="float64"), [leaf(2, 3)])


def test_a_pytorch_network_learns_through_a_signature():
    torch.manual_seed(0)
    paths = torch.randn(64, 10, 2).cumsum(1)
    area = tk.log_signature(paths, 2)[:, 2]
    front, back = torch.nn.Linear(2, 2), torch.nn.Linear(6, 1)
    optimizer = torch.optim.Adam([*front.parameters(), *back.parameters()], 0.05)
    before = front.weight.detach().clone()
    for _ in range(200):
        optimizer.zero_grad()
        (loss := (back(tk.signature(front(paths), 2))[:, 0] - area).square().mean()).backward()
        optimizer.step()
    assert loss < 1e-3 * area.var() and not torch.equal(front.weight, before)


def test_jax_arrays_go_in_and_out_without_a_copy():
    path = jnp.asarray(normal(2, 5, 3))
    assert tk.view(path).ptr == path.unsafe_buffer_pointer()
    assert jnp.from_dlpack(view := tk.zeros(64)).unsafe_buffer_pointer() == view.ptr
    model = built(nn.LSTM(2), np.asarray(path))
    for function in partial(tk.signature, degree=2), tk.compile(lambda x: x * x), model.predict:
        assert isinstance(result := function(path), jax.Array)
        assert np.array_equal(result, function(np.asarray(path)))


@pytest.mark.parametrize("transform", [jax.grad, jax.jit, jax.vmap])
def test_jax_is_told_that_it_cannot_trace_an_operator(transform):
    with pytest.raises(ValueError, match=r"sum_reduce: .*pure_callback"):
        transform(Ops.sum_reduce)(jnp.ones(3))
