"""Series of unequal lengths, the layers for them, and a twin that takes each series alone."""

import numpy as np
import pytest
import torch
from torch.func import functional_call
from torch.nn import functional

from tensorkit import nn
from tests.nn.reference import Twin, assert_close, built, double, normal, tensors


def some_series(lengths, channels=3, seed=0):
    return [normal(n, channels, seed=100 * seed + i) for i, n in enumerate(lengths)]


def pad(series, fill=np.nan, extra=0):
    steps = max(map(len, series)) + extra
    whole = np.full((len(series), steps, *series[0].shape[1:]), fill, series[0].dtype)
    for row, each in zip(whole, series, strict=True):
        row[: len(each)] = each
    return whole


LENGTHS = np.array([7, 4, 9, 5, 4, 8])
SERIES = some_series(LENGTHS)
PADDED, TARGETS = pad(SERIES), normal(6, 2)

# Each takes series of 3 channels and 4 steps or more.
LAYERS = {
    "lstm": lambda: nn.LSTM(4),
    "lstm back": lambda: nn.LSTM(4, sequences=True, reverse=True),
    "gru": lambda: nn.GRU(4, sequences=True),
    "gru back": lambda: nn.GRU(4, reverse=True),
    "conv valid": lambda: nn.Conv1d(4, 3, "tanh", stride=2),
    "conv same": lambda: nn.Conv1d(4, 4, dilation=2, padding="same"),
    "conv causal": lambda: nn.Conv1d(4, 2, stride=3, padding="causal"),
    "mean": nn.MeanPool,
    "mean windows": lambda: nn.MeanPool(3, 2),
    "max": nn.MaxPool,
    "max windows": lambda: nn.MaxPool(2),
    "last": nn.LastStep,
    "attention": lambda: nn.MultiHeadAttention(2, 4),
    "attention causal": lambda: nn.Residual(nn.MultiHeadAttention(1, causal=True), nn.LayerNorm()),
    "transform": lambda: nn.TransformPath(time_aug=True, lead_lag=True, end_time=2.0),
    "signature": lambda: nn.Signature(2, time_aug=True, basepoint=True),
    "prefixes": lambda: nn.Signature(2, prefixes=True),
    "windows": lambda: nn.Signature(2, window=3, step=2),
    "dyadic": lambda: nn.Signature(2, dyadic=2),
    "log signature": lambda: nn.LogSignature(3, basis="brackets"),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def around(*layers, device="cpu", dtype=None):
    """With a trained layer on each side, so that gradients go through."""
    model = nn.Sequential(nn.Dense(3, "tanh"), *layers, nn.Dense(2), dtype=dtype)
    return built(model, SERIES, device)


def targets_for(outputs):
    return [normal(*each.shape, seed=i) for i, each in enumerate(outputs)]


def alone(model, series):
    return [model.predict(each[None])[0] for each in series]


def assert_each_close(actual, expected, tolerance=2e-5):
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found, wanted, tolerance)


def assert_alike(model, other, tolerance=2e-5):
    assert_each_close(tensors(model).values(), tensors(other).values(), tolerance)


def pytorch_recurrent(layer, own):
    """PyTorch's layer with these tensors, as a function."""
    is_lstm = isinstance(layer, nn.LSTM)
    kind = torch.nn.LSTM if is_lstm else torch.nn.GRU
    module = kind(len(own("weight")), layer.units, batch_first=True, dtype=torch.float64)
    weights = {
        "weight_ih_l0": own("weight").T,
        "weight_hh_l0": own("recurrent_weight").T,
        "bias_ih_l0": own("bias"),
        "bias_hh_l0": 0 * own("bias") if is_lstm else own("recurrent_bias"),
    }
    return lambda x: functional_call(module, weights, (x,))


def _recurrent(layer, own, x):
    steps = pytorch_recurrent(layer, own)(x.flip(1) if layer.reverse else x)[0]
    if not layer.sequences:
        return steps[:, -1]
    return steps.flip(1) if layer.reverse else steps


def _convolution(layer, own, x):
    x, span = x.mT, (layer.size - 1) * layer.dilation
    if layer.padding == "causal":
        x = functional.pad(x, (span, 0))
    # PyTorch has "same" only without a stride.
    padding = "same" if layer.padding == "same" else "valid"
    weight = own("weight").permute(2, 1, 0)
    y = functional.conv1d(x, weight, own("bias"), padding=padding, dilation=layer.dilation)
    return y.mT[:, :: layer.stride]


def _pool(layer, x):
    pool = functional.max_pool1d if isinstance(layer, nn.MaxPool) else functional.avg_pool1d
    if layer.size is None:
        return pool(x.mT, x.shape[1])[..., 0]
    return pool(x.mT, layer.size, layer.stride).mT


def pytorch_attention(layer, own, x, other, **masks):
    """PyTorch's has as many units as channels, so it gets the inputs with zeros added."""
    weight, units = own("weight").T, len(own("output_bias"))
    weight, x, other = (functional.pad(z, (0, units - z.shape[-1])) for z in (weight, x, other))
    module = torch.nn.MultiheadAttention(units, layer.heads, batch_first=True, dtype=torch.float64)
    weights = {
        "in_proj_weight": weight,
        "in_proj_bias": own("bias"),
        "out_proj.weight": own("output_weight").T,
        "out_proj.bias": own("output_bias"),
    }
    if layer.causal:
        masks["attn_mask"] = torch.ones(x.shape[1], other.shape[1], dtype=bool).triu(1)
    return functional_call(module, weights, (x, other, other), {"need_weights": False, **masks})[0]


def _signature(layer, x):
    peer = pytest.importorskip("pysiglib.torch_api")
    options = {name: getattr(layer, name) for name in ("time_aug", "lead_lag", "end_time")}

    def of(path):
        path = path.contiguous().clone()
        if not isinstance(layer, nn.LogSignature):
            return peer.sig(path, layer.degree, **options)
        method = {"words": 1, "brackets": 2}[layer.basis]
        flags = {"time_aug": layer.time_aug, "lead_lag": layer.lead_lag}
        peer.prepare_log_sig(path.shape[-1], layer.degree, method, device="cpu", **flags)
        return peer.log_sig(path, layer.degree, method=method, **options)

    x = functional.pad(x, (0, 0, int(layer.basepoint), 0))
    if layer.window:
        starts = range(0, x.shape[1] - layer.window + 1, layer.step or 1)
        return torch.stack([of(x[:, i : i + layer.window]) for i in starts], 1)
    if layer.prefixes:
        # The first point is repeated, which adds nothing, so that no prefix is a single point.
        x = torch.cat([x[:, :1], x], 1)
        return torch.stack([of(x[:, :end]) for end in range(2, x.shape[1] + 1)], 1)
    return of(x)


class SeriesTwin(Twin):
    """It has no notion of padding."""

    def own(self, layer):
        return lambda name: self.tensors.get(f"{self._names[layer]}.{name}".lstrip("."))

    def _through(self, layer, x, training):
        match layer:
            case nn.LSTM() | nn.GRU():
                return _recurrent(layer, self.own(layer), x)
            case nn.Conv1d():
                y = _convolution(layer, self.own(layer), x)
                return self._through(layer.activation, y, training)
            case nn.MeanPool() | nn.MaxPool():
                return _pool(layer, x)
            case nn.LastStep():
                return x[:, -1]
            case nn.MultiHeadAttention():
                return pytorch_attention(layer, self.own(layer), x, x)
            case nn.Signature():
                return _signature(layer, x)
            case nn.Layer() if hasattr(layer, "in_pytorch"):
                return layer.in_pytorch(self, x)
        return super()._through(layer, x, training)

    def of(self, layer, x):
        return self._through(layer, x, False)

    def each(self, series):
        return [self(x[None])[0] for x in series]


def mean_square(outputs, targets):
    """Each series counts alike, whatever its length."""
    pairs = zip(outputs, targets, strict=True)
    return torch.stack([functional.mse_loss(output, double(y)) for output, y in pairs]).mean()


def assert_learns_as_pytorch(model, series=SERIES, steps=2, tolerance=5e-5):
    """The outputs, and the loss and the weights in some steps of SGD."""
    twin, trainer = SeriesTwin(model), nn.Trainer(model, "mse", nn.SGD(0.25))
    assert_each_close(model.predict(series), outputs := twin.each(series), tolerance)
    y = targets_for(outputs)
    for _ in range(steps):
        expected = twin.descend(mean_square(twin.each(series), y), 0.25)
        assert_close(trainer.step(series, y), expected, tolerance)
        twin.assert_followed(tolerance)
