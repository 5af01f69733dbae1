"""What the tests of series share: data, a choice of devices, and signatures in plain NumPy."""

import numpy as np
import pytest

cpu_only = pytest.mark.parametrize("device", ["cpu"])
TOLERANCE = {"float64": 1e-11, "float32": 3e-5, "float16": 2e-3}


def cpu_cases(names, cases, also_on_cuda=()):
    """Parametrizes by a dict of cases. Only the named ones run on CUDA, where kernels are dear."""
    chosen = [*(("cpu", name) for name in cases), *(("cuda", name) for name in also_on_cuda)]
    params = [pytest.param(on, *cases[name], id=f"{on}-{name}") for on, name in chosen]
    return pytest.mark.parametrize(f"device, {names}", params, indirect=["device"])


def normal(*shape, dtype="float64", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def walk(*shape, dtype="float64", seed=0):
    """Paths that move by about 1 in each channel, so that no level dwarfs the others."""
    return (normal(*shape, seed=seed).cumsum(-2) / shape[-2] ** 0.5).astype(dtype)


def with_padding(x, lengths, padding=np.nan):
    x = x.copy()
    x[np.arange(x.shape[1]) >= np.asarray(lengths)[:, None]] = padding
    return x


def assert_near(actual, expected):
    """To the rounding of the dtype of `actual`, at the size of the largest expected entry."""
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    atol = TOLERANCE[actual.dtype.name] * np.abs(expected).max(initial=0.01)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


def _outer(a, b):
    return (a[..., :, None] * b[..., None, :]).reshape(*a.shape[:-1], -1)


def plain_signature(path, degree):
    """The product of the exponentials of the steps."""
    batch, channels = path.shape[:-2], path.shape[-1]
    levels = [np.full((*batch, channels**n), n == 0, path.dtype) for n in range(degree + 1)]
    for step in np.moveaxis(np.diff(path, axis=-2), -2, 0):
        powers = [levels[0]]
        for n in range(1, degree + 1):
            powers.append(_outer(powers[-1], step) / n)
        levels = [
            sum(_outer(levels[i], powers[n - i]) for i in range(n + 1)) for n in range(degree + 1)
        ]
    return np.concatenate(levels[1:], -1)


def transformed(path, time_aug=False, lead_lag=False, end_time=1.0, basepoint=False):
    if basepoint:
        path = np.concatenate([np.zeros_like(path[..., :1, :]), path], -2)
    if lead_lag:
        doubled = np.repeat(path, 2, axis=-2)
        path = np.concatenate([doubled[..., :-1, :], doubled[..., 1:, :]], -1)
    if time_aug:
        clock = end_time * np.linspace(0, 1, path.shape[-2])[:, None]
        path = np.concatenate([path, np.broadcast_to(clock, (*path.shape[:-1], 1))], -1)
    return path


def spans_of(segments, start, prefixes, window, step, dyadic):
    """The first and the last point of each part. The path's own points begin at `start`."""
    if prefixes:
        return [(0, i) for i in range(start, segments + 1)]
    if window:
        return [(i, i + window - 1) for i in range(0, segments + 2 - window, step)]
    parts = [(i, 2**level) for level in range(dyadic) for i in range(2**level)]
    return [(i * segments // n, (i + 1) * segments // n) for i, n in parts]


def signature(path, degree, *, prefixes=False, window=None, step=1, dyadic=None, **flags):
    """Takes the signature of each part from a slice of the transformed path."""
    path = path.astype(np.result_type(path, np.float64))
    whole, start = transformed(path, **flags), int(flags.get("basepoint", False))
    segments, copies = path.shape[-2] - 1 + start, 1 + flags.get("lead_lag", False)
    if not (prefixes or window or dyadic):
        return plain_signature(whole, degree)
    spans = spans_of(segments, start, prefixes, window, step, dyadic)
    slices = [whole[..., copies * a : copies * b + 1, :] for a, b in [(0, 0), *spans]]
    return np.stack([plain_signature(each, degree) for each in slices], -2)[..., 1:, :]


def signature_gradient(path, derivs, degree, **options):
    """Of one path, by an imaginary step in each of its numbers, which is exact to rounding."""
    steps = np.eye(path.size).reshape(-1, *path.shape)
    slopes = signature(path + 1e-30j * steps, degree, **options).imag * 1e30
    return (slopes * derivs).reshape(path.size, -1).sum(1).reshape(path.shape)
