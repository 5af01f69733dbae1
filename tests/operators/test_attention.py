"""`tk.attention` and its gradient against PyTorch."""

import numpy as np
import pytest
import torch

import tensorkit as tk
from tests.operators.series import assert_near, cpu_cases, cpu_only, normal, with_padding


def tensors(queries=37, keys=37, depth=5, width=3, dtype="float64"):
    """Query, key, value and the gradient of the result, for 3 series and 2 heads."""
    sizes = (queries, depth), (keys, depth), (keys, width), (queries, width)
    return [normal(3, n, 2, m, dtype=dtype, seed=i) for i, (n, m) in enumerate(sizes)]


def by_pytorch(query, key, value, grad, is_seen):
    inputs = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in (query, key, value)]
    result = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in inputs), attn_mask=torch.tensor(is_seen)
    ).transpose(1, 2)
    return result.detach(), *torch.autograd.grad(result, inputs, torch.tensor(grad).double())


def check_against_pytorch(query, key, value, grad, mask=None, **options):
    """Whatever is past a length is NaN."""
    i, j = np.arange(query.shape[1])[:, None], np.arange(key.shape[1])
    lengths = np.array(options.get("lengths", [len(i)] * 3))
    key_lengths = np.array(
        options.get("key_lengths", lengths if len(i) == len(j) else [len(j)] * 3)
    )
    is_seen = (i < lengths[:, None, None, None]) & (j < key_lengths[:, None, None, None])
    is_seen = is_seen & (mask is None or mask) & ((j <= i) | (not options.get("causal")))
    expected = by_pytorch(query, key, value, grad, is_seen)
    inputs = with_padding(query, lengths), *(with_padding(x, key_lengths) for x in (key, value))
    attend = tk.compile(lambda q, k, v, mask: tk.attention(q, k, v, mask=mask, **options))
    slopes = attend.backward(with_padding(grad, lengths), *inputs, mask)
    found = tk.attention(*inputs, mask=mask, **options), *slopes
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == query.dtype
        assert_near(ours, theirs)


MASK = normal(3, 2, 37, 37) > 0
MASK[:, :, 4], MASK[1, 0], MASK[2, :, :, :20] = False, False, False
LENGTHS = [37, 1, 17]


@cpu_cases(
    "sizes, options",
    {
        "plain": ({}, {}),
        "one step": ({"queries": 1, "keys": 1}, {}),
        "causal": ({}, {"causal": True}),
        "causal with more keys": ({"queries": 9}, {"causal": True}),
        "causal with fewer keys": ({"keys": 9}, {"causal": True}),
        "lengths": ({}, {"lengths": LENGTHS}),
        "lengths of queries alone": ({"keys": 8}, {"lengths": LENGTHS}),
        "lengths of keys alone": ({}, {"key_lengths": LENGTHS}),
        "both lengths": ({}, {"lengths": LENGTHS, "key_lengths": [8, 33, 1], "causal": True}),
        "rows that see nothing": ({}, {"mask": MASK}),
        "a mask for all series": ({}, {"mask": MASK[0, 0]}),
        "a mask of keys": ({}, {"mask": MASK[:, :1, :1]}),
        "everything": ({"dtype": "float32"}, {"mask": MASK, "lengths": LENGTHS, "causal": True}),
        "float16": ({"dtype": "float16"}, {}),
        "width 1": ({"depth": 1, "width": 1}, {}),
        "odd widths": ({"depth": 33, "width": 67, "dtype": "float32"}, {}),
        "the widest": ({"queries": 7, "keys": 9, "depth": 1024, "width": 1024}, {}),
    },
    also_on_cuda=["everything"],
)
def test_results_and_gradients_agree_with_pytorch(sizes, options):
    check_against_pytorch(*tensors(**sizes), **options)


@cpu_only
@pytest.mark.parametrize("shift", [-1e4, 1e4])
def test_huge_scores(shift):
    query, key, value, grad = tensors()
    query[..., 0], key[..., 0] = shift, 1
    check_against_pytorch(query, key, value, grad, causal=True)


@cpu_only
def test_equal_huge_scores_share_the_gradient():
    query, key, value, grad = tensors(dtype="float32")
    query[:], key[:] = 1e4, 1e4
    attend = tk.compile(lambda *inputs: tk.attention(*inputs))
    assert_near(attend(query, key, value), 0 * grad + value.mean(1, keepdims=True))
    slopes = attend.backward(grad, query, key, value)[2]
    assert_near(slopes, 0 * value + grad.mean(1, keepdims=True))


@cpu_only
def test_a_query_that_sees_nothing_gives_exact_zeros():
    query, key, value, grad = tensors()
    attend = tk.compile(lambda *inputs: tk.attention(*inputs, mask=MASK))
    assert not attend(query, key, value)[:, 4].any()
    assert not attend.backward(grad, query, key, value)[0][:, 4].any()


@cpu_only
def test_nan_in_a_real_step_shows():
    query, key, value, _ = tensors()
    key[0, 20, 0, 0] = np.nan
    expected = np.zeros(value.shape, bool)
    expected[0, 20:, 0] = True
    assert np.array_equal(np.isnan(tk.attention(query, key, value, causal=True)), expected)


@cpu_only
def test_strided_inputs_and_an_out_that_is_one_of_them():
    inputs = tensors(width=5)[:3]
    expected = tk.attention(*inputs)
    packed = np.stack(inputs, -1)
    query, key, value = np.moveaxis(packed, -1, 0)
    assert_near(tk.attention(query, key, value, out=key), expected)
    assert np.array_equal(packed[..., ::2], np.stack(inputs[::2], -1))


@cpu_only
def test_without_queries_the_keys_and_values_have_no_gradient():
    query, key, value, grad = tensors(queries=0)
    attend = tk.compile(lambda *inputs: tk.attention(*inputs))
    assert attend(query[:0], key[:0], value[:0]).shape == (0, 0, 2, 3)
    assert attend(query, key, value).shape == (3, 0, 2, 3)
    assert not any(each.any() for each in attend.backward(grad, query, key, value))


X = np.ones((2, 3, 1, 4))


@cpu_only
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": X[0]}, ValueError, r"query \(3, 1, 4\)"),
        ({"key": X[..., :2]}, ValueError, r"key \(2, 3, 1, 2\)"),
        ({"value": X[:, :2]}, ValueError, r"value \(2, 2, 1, 4\)"),
        ({"key": X[:, :0], "value": X[:, :0]}, ValueError, "need a step"),
        ({"value": np.ones((2, 3, 1, 1025))}, ValueError, "from 1 to 1024"),
        ({"mask": np.ones((3, 3))}, TypeError, "must be bool, not float64"),
        ({"mask": np.ones((2, 3), bool)}, ValueError, r"\(2, 3\)"),
        ({"lengths": [3, 4]}, ValueError, r"lengths\[1\] is 4"),
        ({"key_lengths": [0, 3]}, ValueError, r"lengths\[0\] is 0"),
    ],
)
def test_mistakes_are_explained(changes, error, message):
    with pytest.raises(error, match=f"^attention: .*{message}"):
        tk.attention(**{"query": X, "key": X, "value": X} | changes)
