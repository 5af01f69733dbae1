"""The layers for series, against PyTorch and pySigLib."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

import tensorkit as tk
from tensorkit import nn
from tests.nn.reference import assert_close, built, double, host, normal
from tests.nn.series import (
    LAYERS,
    LENGTHS,
    PADDED,
    SERIES,
    TARGETS,
    SeriesTwin,
    around,
    assert_learns_as_pytorch,
    mean_square,
    pad,
    pytorch_attention,
    pytorch_recurrent,
    some_series,
    targets_for,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Detected a non-cont")
WITH_PEERS = [name for name in LAYERS if name != "dyadic"]


@pytest.mark.parametrize("name", WITH_PEERS)
def test_a_layer_predicts_and_learns_as_its_peer(name):
    assert_learns_as_pytorch(around(LAYERS[name]()))


@pytest.mark.parametrize("name", ["lstm", "conv same", "mean", "max", "last", "attention"])
def test_a_layer_learns_as_its_peer_from_series_of_one_length(name):
    assert_learns_as_pytorch(around(LAYERS[name]()), some_series([9] * 6))


@pytest.mark.parametrize(
    "names",
    [
        ["lstm"],
        ["gru back"],
        ["conv same", "max"],
        ["attention", "mean"],
        ["attention causal", "max windows", "last"],
        ["conv valid", "signature"],
        ["transform", "gru", "prefixes"],
    ],
    ids=str,
)
def test_a_model_learns_from_unequal_series_on_each_device(names, device):
    model = nn.Sequential(*(LAYERS[name]() for name in names))
    assert_learns_as_pytorch(built(model, SERIES, device))


def test_a_model_of_float64_agrees_to_its_rounding():
    layers = (LAYERS[name]() for name in ("conv same", "attention", "gru", "signature"))
    assert_learns_as_pytorch(around(*layers, dtype="float64"), tolerance=1e-10)


@pytest.mark.parametrize(
    "names", [["gru", "lstm back", "gru back"], ["lstm back", "attention", "lstm"]], ids=str
)
def test_stacked_layers_take_series_as_short_as_one_step(names):
    assert_learns_as_pytorch(around(*(LAYERS[n]() for n in names)), some_series([1, 9, 2, 1, 3, 5]))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_follows_adam_on_packed_sequences(kind):
    layer = built(kind(4, sequences=True), SERIES)
    twin, y = SeriesTwin(layer), some_series(LENGTHS, 4)
    trainer = nn.Trainer(layer, "mse", nn.Adam(0.01, clip_norm=0.1))
    adam = torch.optim.Adam(twin.parameters, 0.01)
    packed = pack_sequence(list(map(double, SERIES)), enforce_sorted=False)
    for _ in range(4):
        steps = pytorch_recurrent(layer, twin.own(layer))(packed)[0]
        steps = pad_packed_sequence(steps, batch_first=True)[0]
        assert_close(layer.predict(PADDED, lengths=LENGTHS), steps)
        loss = mean_square([row[:n] for row, n in zip(steps, LENGTHS, strict=True)], y)
        assert_close(trainer.step(PADDED, pad(y), lengths=LENGTHS), loss)
        adam.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters, 0.1)
        adam.step()
    twin.assert_followed()


@pytest.mark.parametrize("padding", ["valid", "same", "causal"])
@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(1, 1, 1), (2, 5, 1), (4, 2, 3), (5, 3, 2), (33, 1, 1)]
)
def test_a_convolution_of_any_geometry(size, stride, dilation, padding):
    layer = nn.Conv1d(4, size, stride=stride, dilation=dilation, padding=padding, use_bias=size > 1)
    shortest = (size - 1) * dilation + 1 if padding == "valid" else 1
    series = some_series(shortest + np.array([0, 1, 2, 5, 6, 11]))
    model = built(nn.Sequential(nn.Dense(3, "tanh"), layer), series)
    assert_learns_as_pytorch(model, series, steps=1)


@pytest.mark.parametrize("kind", [nn.MeanPool, nn.MaxPool])
@pytest.mark.parametrize(("size", "stride"), [(1, None), (2, 3), (4, 1)])
def test_pooling_over_windows_that_overlap_or_leave_gaps(kind, size, stride):
    assert_learns_as_pytorch(around(kind(size, stride)), steps=1)


def test_the_largest_of_negative_steps_is_not_the_padding():
    series = [-1 - abs(each) for each in SERIES]
    found = nn.MaxPool().predict(pad(series, 0), lengths=LENGTHS)
    assert_close(found, [each.max(0) for each in series], 0)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Signature(4),
        nn.Signature(2, time_aug=True, lead_lag=True, end_time=0.5, basepoint=True),
        nn.Signature(2, window=3, basepoint=True),
        nn.LogSignature(3, time_aug=True),
        nn.LogSignature(2, prefixes=True),
    ],
    ids=repr,
)
def test_the_options_of_a_signature_mean_what_they_do_in_pysiglib(layer):
    assert_learns_as_pytorch(around(layer), steps=1, tolerance=2e-4)


def test_dyadic_windows_lie_side_by_side():
    x = np.stack(some_series([9] * 6))
    parts = [SeriesTwin(nn.Signature(2).build(x))(part) for part in (x, x[:, :5], x[:, 4:])]
    assert_close(nn.Signature(2, dyadic=2).predict(x), torch.cat(parts, 1))


def test_with_more_axes_each_step_holds_whole_paths():
    series = [normal(n, 5, 3) for n in (2, 4, 1)]
    model = built(nn.Sequential(nn.Signature(2), nn.MeanPool()), series)
    expected = [SeriesTwin(model).of(model[0], double(each)).mean(0) for each in series]
    assert_close(model.predict(series), torch.stack(expected))


class Looking(nn.Layer):
    """At a series of other lengths, which it makes from the first."""

    def __init__(self, causal):
        self.shorter, self.attend = nn.MeanPool(2), nn.MultiHeadAttention(2, 4, causal=causal)

    def forward(self, x):
        return self.attend(x, self.shorter(x))

    def in_pytorch(self, twin, x):
        return pytorch_attention(self.attend, twin.own(self.attend), x, twin.of(self.shorter, x))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_looks_at_the_real_steps_of_another_series(causal):
    assert_learns_as_pytorch(around(Looking(causal)))


def test_padded_series_look_at_all_of_one_that_has_no_padding():
    layer, other = built(nn.MultiHeadAttention(3), SERIES), normal(6, 11, 3)
    found = tk.compile(lambda x, z, n: layer.apply({}, x, z, lengths=n))(PADDED, other, LENGTHS)
    own = SeriesTwin(layer).own(layer)
    expected = pytorch_attention(layer, own, double(pad(SERIES, 0)), double(other))
    assert_close(found, expected * torch.tensor(np.isfinite(PADDED)))


def test_a_row_that_is_masked_whole_gives_the_bias_and_finite_gradients():
    layer, mask = built(nn.MultiHeadAttention(3), SERIES), normal(9, 9) > 0
    mask[:, 0], mask[2] = True, False
    twin, is_real = SeriesTwin(layer), np.isfinite(PADDED)

    def output(weights, x, lengths, mask):
        return layer.apply(weights, x, lengths=lengths, mask=mask)

    hidden = {"attn_mask": ~torch.tensor(mask), "key_padding_mask": ~torch.tensor(is_real[..., 0])}
    x = double(pad(SERIES, 0))
    expected = pytorch_attention(layer, twin.own(layer), x, x, **hidden) * torch.tensor(is_real)
    inputs = layer.parameters(), PADDED, LENGTHS, mask
    assert_close(found := host(tk.compile(output)(*inputs)), expected)
    assert_close(found[:, 2], np.tile(host(layer.output_bias), (6, 1)))
    grads = tk.grad(lambda *inputs: tk.mean(output(*inputs) ** 2))(*inputs)
    expected.square().mean().backward()
    for name, grad in grads.items():
        assert_close(host(grad), twin.tensors[name].grad)


def test_batch_norm_learns_from_real_steps_only():
    model = around(norm := nn.BatchNorm(0.3))
    twin, trainer = SeriesTwin(model), nn.Trainer(model, "mse", nn.SGD(0.25))
    y = targets_for(twin.each(SERIES))
    for _ in range(2):
        outputs = twin(np.concatenate(SERIES), training=True).split(list(LENGTHS))
        loss = trainer.step(PADDED, pad(y), lengths=LENGTHS)
        assert_close(loss, twin.descend(mean_square(outputs, y), 0.25))
        twin.assert_followed()
    before = host(norm.variance)
    trainer.step(PADDED[:1], pad(y)[:1], lengths=[1])
    assert_close(host(norm.variance), before, 0)


def test_labels_for_each_step_with_sample_weights():
    model = built(nn.Sequential(nn.Embedding(5, 3), nn.GRU(4, sequences=True)), [[0, 1]])
    tokens, labels = ([np.arange(n, 2 * n) % count for n in LENGTHS] for count in (5, 4))
    twin, weights = SeriesTwin(model), np.array([1, 0, 2, 5, 1, 3.0])
    pairs = zip(twin.each(tokens), map(torch.tensor, labels), strict=True)
    losses = torch.stack([functional.cross_entropy(*pair) for pair in pairs])
    expected = twin.descend(losses @ double(weights / weights.sum()), 1.0)
    trainer = nn.Trainer(model, "cross_entropy", nn.SGD(1.0))
    x, y = pad(tokens, -1), pad(labels, -1)
    assert_close(trainer.evaluate(tokens, labels, weights), expected)
    assert_close(trainer.step(x, y, weights, lengths=LENGTHS), expected)
    twin.assert_followed()


@pytest.mark.parametrize("name", ["lstm", "gru back", "mean", "max", "last", "signature"])
def test_the_gradient_in_the_input_is_zero_in_the_padding(name):
    model = around(LAYERS[name]())

    def loss(x, lengths):
        return tk.mean((model.apply({}, x, lengths=lengths) - TARGETS) ** 2)

    inputs, twin = [double(each).requires_grad_() for each in SERIES], SeriesTwin(model)
    mean_square(twin.each(inputs), TARGETS).backward()
    assert_close(host(tk.grad(loss)(PADDED, LENGTHS)), pad([x.grad.numpy() for x in inputs], 0))


@pytest.mark.parametrize("huge", [2**31, 10**400])
def test_a_window_longer_than_any_series_is_refused_at_once(huge):
    for name in "size", "stride", "dilation":
        with pytest.raises(ValueError, match=f"Conv1d: the {name} must be at most"):
            nn.Conv1d(2, **{"size": 2, name: huge})
    with pytest.raises(ValueError, match="MeanPool: the stride must be at most"):
        nn.MeanPool(2, huge)


def test_an_end_time_beyond_every_float_is_refused():
    with pytest.raises(ValueError, match="TransformPath: end_time is too large"):
        nn.TransformPath(end_time=10**400)
