"""A model computed again by PyTorch in float64, and the small models that the tests share.

The stand-in compiles each distinct kernel, so tests on "cuda" keep to these shapes where they can.
"""

import numpy as np
import torch
from torch.nn import functional

import tensorkit as tk
from tensorkit import nn

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "softmax": lambda x: torch.softmax(x, -1),
    "log_softmax": lambda x: torch.log_softmax(x, -1),
}


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def host(tensor):
    """A copy in NumPy, from either device."""
    return np.array(tk.view(tensor).to("cpu"))


def tensors(model):
    return {name: host(x) for name, x in (model.parameters() | model.statistics()).items()}


def built(model, x, device="cpu"):
    """With no parameter left at 0 or 1, where a missing term would not show."""
    model.build(x, seed=0)
    for seed, view in enumerate(model.parameters().values()):
        view.numpy()[...] += 0.2 * normal(*view.shape, seed=seed)
    return model.to(device)


X, Y = normal(12, 3), normal(12, 2)


def perceptron(device="cpu", dtype=None):
    """For `X` and `Y`, which on "cuda" go in batches of 4."""
    return built(nn.Sequential(nn.Dense(5, "tanh"), nn.Dense(2), dtype=dtype), X, device)


def noisy(device="cpu"):
    """For `X` and `Y` too, with every kind of state. It is not built, so a seed decides it all."""
    layers = nn.Standardize(), nn.Dense(5, "tanh"), nn.BatchNorm(), nn.Dropout(0.25), nn.Dense(2)
    return nn.Sequential(*layers).to(device)


def fit(trainer, epochs=3, **options):
    return trainer.fit(X, Y, epochs=epochs, batch_size=4, **options)


def assert_close(actual, expected, tolerance=2e-5):
    if isinstance(expected, torch.Tensor):
        expected = expected.detach().numpy()
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_holds(model, expected):
    """To the last bit. `expected` is another model, or what `tensors` gave."""
    expected = expected if isinstance(expected, dict) else tensors(expected)
    found = tensors(model)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, err_msg=name, strict=True)


def double(x):
    return torch.tensor(np.asarray(x, np.float64))


def transformed_path(x, layer):
    if layer.lead_lag:
        twice = x.repeat_interleave(2, -2)
        x = torch.cat([twice[..., :-1, :], twice[..., 1:, :]], -1)
    if layer.time_aug:
        time = torch.linspace(0, layer.end_time, x.shape[-2], dtype=x.dtype)
        x = torch.cat([x, time[:, None].expand(*x.shape[:-1], 1)], -1)
    return x


class Twin:
    """Starts from a copy of the model's tensors. From then on it reads only its settings."""

    def __init__(self, model):
        self.model = model
        self.tensors = {name: double(x) for name, x in tensors(model).items()}
        self.parameters = [self.tensors[name].requires_grad_() for name in model.parameters()]
        self._names = {layer: name for name, layer in model.named_layers().items()}

    def __call__(self, x, training=False):
        return self._through(self.model, x if torch.is_tensor(x) else double(x), training)

    def _through(self, layer, x, training):
        if not isinstance(layer, nn.Layer):
            return ACTIVATIONS[layer](x)

        def own(name):
            return self.tensors.get(f"{self._names[layer]}.{name}".lstrip("."))

        match layer:
            case nn.Sequential():
                y = x
                for each in layer.layers:
                    y = self._through(each, y, training)
                return x + y if isinstance(layer, nn.Residual) else y
            case nn.Dense():
                y = functional.linear(x, own("weight").T, own("bias"))
                return self._through(layer.activation, y, training)
            case nn.Activation():
                return self._through(layer.activation, x, training)
            case nn.PReLU():
                return functional.prelu(x.flatten(0, -2), own("slope")).reshape(x.shape)
            case nn.LayerNorm():
                affine = own("weight"), own("bias")
                return functional.layer_norm(x, x.shape[-1:], *affine, layer.epsilon)
            case nn.BatchNorm():
                state = map(own, ["mean", "variance", "weight", "bias"])
                settings = training, layer.momentum, layer.epsilon
                return functional.batch_norm(x.flatten(0, -2), *state, *settings).reshape(x.shape)
            case nn.Standardize():
                return (x - own("mean")) * own("scale")
            case nn.Embedding():
                return functional.embedding(x.long(), own("weight"))
            case nn.Flatten():
                return x.flatten(1)
            case nn.TransformPath():
                return transformed_path(x, layer)
            case nn.Dropout() if not training:
                return x
        raise NotImplementedError(layer)

    def mse(self, x, y):
        return functional.mse_loss(self(x, training=True), double(y))

    def descend(self, loss, rate):
        """One step of plain SGD. Gives the loss as a number."""
        grads = torch.autograd.grad(loss, self.parameters)
        with torch.no_grad():
            for parameter, grad in zip(self.parameters, grads, strict=True):
                parameter -= rate * grad
        return loss.item()

    def assert_followed(self, tolerance=2e-5):
        for name, values in tensors(self.model).items():
            assert_close(values, self.tensors[name], tolerance)


def assert_steps_as_pytorch(model, x, y=None, tolerance=2e-5):
    """The output, the loss, and through one step of SGD the gradients and the statistics."""
    twin = Twin(model)
    assert_close(model.predict(x), expected := twin(x), tolerance)
    y = normal(*expected.shape, seed=1) if y is None else y
    loss = nn.Trainer(model, "mse", nn.SGD(1.0)).step(x, y)
    assert_close(loss, twin.descend(twin.mse(x, y), 1.0), tolerance)
    twin.assert_followed(tolerance)
