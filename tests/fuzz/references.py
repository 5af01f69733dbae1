"""Each operator in PyTorch's float64 or int64, with the error that tensorkit may have beside it.

A reference raises `ValueError` for operands that the operator refuses.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

from tests.fuzz.programs import FLOATS
from tests.operators.series import spans_of


@dataclass
class Wide:
    """Values of `dtype`, held in 64 bits. A result may be off by `ulps`, or by `bound`.

    One with a `bound` depends on the order of its terms. Where that is infinite, anything goes.
    `slack` is the error of the reference itself.
    """

    data: torch.Tensor
    dtype: str
    ulps: float = 0.51
    bound: torch.Tensor | None = None
    slack: torch.Tensor | float = 0.0


def widened(array):
    kind = np.float64 if array.dtype.name in FLOATS else np.int64
    return torch.from_numpy(np.array(array, kind, order="C"))


def narrowed(data, dtype):
    return data.detach().numpy().astype(dtype)


def with_values(data, values):
    """`values`, with the gradient of `data`."""
    result = data.clone(memory_format=torch.contiguous_format)
    result.detach().copy_(values)
    return result


def require(condition):
    if not condition:
        raise ValueError("the operator refuses these operands")


def _common(*operands):
    names = {x.dtype for x in operands if isinstance(x, Wide)}
    if "bfloat16" in names and "float16" in names:
        names.add("float32")
    dtypes = [np.dtype(name.removeprefix("b") if name == "bfloat16" else name) for name in names]
    found = np.result_type(*dtypes, *(x for x in operands if not isinstance(x, Wide))).name
    return "bfloat16" if found == "float16" and "bfloat16" in names else found


def _float_of(dtype):
    return dtype if dtype in FLOATS else "float32" if dtype in ("uint8", "bool") else "float64"


def _as(x, dtype):
    """The data of an operand that is promoted to `dtype`."""
    if not isinstance(x, Wide):
        require(dtype != "uint8" or 0 <= x < 256)
        return widened(np.array(x).astype(dtype))
    return x.data.double() if dtype in FLOATS else x.data


def _working(dtype):
    return ml_dtypes.finfo("float64" if dtype == "float64" else "float32")


def _bound(size, roundings, dtype):
    """The error of so many roundings of numbers up to `size`, which may also overflow."""
    info, size = _working(dtype), torch.as_tensor(size, dtype=torch.float64).detach()
    error = roundings * (float(info.eps) * size + float(info.smallest_subnormal))
    return torch.where(size < float(info.max) / 4, error, math.inf)


def _finite_size(data):
    return data.detach().nan_to_num(0, 0, 0).abs()


def _largest(data):
    return data.detach().abs().max() if data.numel() else torch.zeros((), dtype=torch.float64)


# Elementwise


def _by_numpy(function, *operands):
    return widened(np.asarray(function(*(x.detach().numpy() for x in operands))))


def _sign(x):
    return torch.where(x != x, x.detach(), x.detach().sign())


def _reaches(x, c):
    return (x >= c) | (x <= -c)


def _gated(x, share):
    return torch.where(x == -math.inf, 0, x * share)


def _round(x):
    whole = x.detach().trunc()
    return whole + _sign(x) * ((x - whole).abs() >= 0.5)


def _power(x, y):
    return x**y if x.is_floating_point() else _by_numpy(np.power, x, y)


def _remainder(x, y):
    return with_values(x - y * _by_numpy(np.floor_divide, x, y), _by_numpy(np.remainder, x, y))


_APPROXIMATE = {
    **{name: getattr(torch, name) for name in ("tanh", "sin", "cos", "tan", "log", "log1p")},
    **{name: getattr(torch, name) for name in ("exp", "expm1", "erf", "sigmoid", "logaddexp")},
    "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "gelu": lambda x: _gated(x, torch.erfc(-x / math.sqrt(2)) / 2),
    "silu": lambda x: _gated(x, x.sigmoid()),
}
_PREDICATES = {
    "equal": torch.eq,
    "not_equal": torch.ne,
    "greater": torch.gt,
    "less": torch.lt,
    "greater_equal": torch.ge,
    "less_equal": torch.le,
}
_BITWISE = {
    **{name: getattr(torch, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    "invert": torch.bitwise_not,
}
_UNARY = {
    **{name: getattr(torch, name) for name in ("abs", "neg", "relu")},
    # PyTorch's own is not correctly rounded.
    "sqrt": lambda x: with_values(x.sqrt(), _by_numpy(np.sqrt, x)),
    "floor": lambda x: x.detach().floor(),
    "ceil": lambda x: x.detach().ceil(),
    "copy": torch.clone,
    "sqr": torch.square,
    "sgn": _sign,
    "round": _round,
    "negate": torch.logical_not,
    "relu_back": lambda x: x > 0,
}
_BINARY = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div")},
    **dict(zip(("eq", "neq", "gt", "lt", "geq", "leq"), _PREDICATES.values(), strict=True)),
    "max": torch.maximum,
    "min": torch.minimum,
    "pow": _power,
    "and_": torch.logical_and,
    "or_": torch.logical_or,
    "clip": lambda x, c: torch.where(_reaches(x, c) | (c != c), _sign(x) * c, x),
    "bump": lambda x, c: ~_reaches(x, c),
    "prelu": lambda x, a: torch.where(x > 0, x, a * x),
    "prelu_back": lambda x, a: torch.where(x > 0, 1, a),
    "floor_divide": functools.partial(_by_numpy, np.floor_divide),
    "remainder": _remainder,
}
_ELEMENTWISE = _APPROXIMATE | _PREDICATES | _BITWISE | _UNARY | _BINARY
ARITY = dict.fromkeys(_ELEMENTWISE, 2) | dict.fromkeys([*_APPROXIMATE, *_UNARY, "invert"], 1)
ARITY |= {"logaddexp": 2, "if_then_else": 3}


def _elementwise(name, *operands):
    dtype = _common(*operands)
    require(dtype != "bool" or name not in ("neg", "sub", "floor_divide", "remainder"))
    require(dtype not in FLOATS or name not in _BITWISE)
    if name in _APPROXIMATE or name == "sqrt":
        dtype = _float_of(dtype)
    elif name == "div" and dtype not in FLOATS:
        dtype = "float64"
    function = torch.logical_not if (name, dtype) == ("invert", "bool") else _ELEMENTWISE[name]
    data = [_as(x, dtype) for x in operands]
    result = Wide(function(*data), "bool" if name in _PREDICATES else dtype)
    result.data = result.data.double() if result.dtype in FLOATS else result.data.long()
    if name in (*_APPROXIMATE, "pow", "floor_divide"):
        result.ulps = {"float32": 3.5, "float64": 7}.get(dtype, 0.51)
    if (dtype == "float64" and name in ("gelu", "silu", "sigmoid")) or name == "logaddexp":
        growth = sum(map(_finite_size, data)).clamp(max=40) ** 2 + 1
        size = _finite_size(result.data) if name != "logaddexp" else 1
        result.slack = size * 2.0**-51 * growth + 1e-300
    return result


def _if_then_else(condition, a, b):
    has_dtype = isinstance(a, Wide) or isinstance(b, Wide) or condition.dtype not in FLOATS
    dtype = _common(a, b) if has_dtype else condition.dtype
    holds = condition.data != 0 if isinstance(condition, Wide) else torch.tensor(bool(condition))
    return Wide(torch.where(holds, _as(a, dtype), _as(b, dtype)), dtype)


def _cast(x, dtype):
    if dtype == "bool" or dtype in FLOATS or x.dtype not in FLOATS:
        return Wide((x.data != 0).long() if dtype == "bool" else _as(x, dtype), dtype)
    info, data = np.iinfo(dtype), x.data.detach().nan_to_num(0)
    whole = data.clamp(min=info.min).long()
    return Wide(torch.where(data >= info.max, info.max, whole), dtype)


# Reductions and products


def _along_rows(function, is_kept=False):
    """A reference over any axes, from one over the last."""

    def reference(x, axis=-1 if is_kept else None, keepdims=False):
        shape, rank = x.data.shape, x.data.ndim
        named = range(rank) if axis is None else np.atleast_1d(axis).tolist()
        axes = sorted(np.lib.array_utils.normalize_axis_tuple(tuple(named), rank))
        order = [a for a in range(rank) if a not in axes] + axes
        moved = x.data.permute(order)
        count = math.prod(shape[a] for a in axes)
        found = function(moved.reshape(*moved.shape[: rank - len(axes)], count), x.dtype)

        def restored(data):
            if is_kept:
                return data.reshape(moved.shape).permute(np.argsort(order).tolist())
            kept = [1 if a in axes else n for a, n in enumerate(shape)]
            return data.reshape(kept) if keepdims else data

        bound = None if found.bound is None else restored(found.bound)
        return Wide(restored(found.data), found.dtype, 1, bound)

    return reference


def _sum(rows, dtype):
    if dtype not in FLOATS:
        return Wide(rows.sum(-1), "int64")
    bound = _bound(_finite_size(rows).sum(-1), rows.shape[-1], "float64")
    return Wide(rows.sum(-1), dtype, bound=bound)


def _mean(rows, dtype):
    total, count = _sum(rows.double(), "float64"), rows.shape[-1]
    bound = total.bound / max(count, 1) + 5e-324
    return Wide(total.data / count, dtype if dtype in FLOATS else "float64", bound=bound)


def _var(rows, dtype):
    mean = _mean(rows, dtype)
    result = _mean((rows - mean.data[..., None]) ** 2, dtype)
    spread = _finite_size(result.data).sqrt()
    result.bound = 4 * result.bound + 4 * mean.bound * (spread + mean.bound)
    result.bound[~(_finite_size(rows).sum(-1) < 1e150)] = math.inf
    return result


def _extreme(function, rows, dtype):
    require(rows.shape[-1])
    data = function(rows, -1)
    # Either zero may be the largest.
    return Wide(data, dtype, bound=torch.zeros_like(data) if dtype in FLOATS else None)


def _argmax(rows, dtype):
    return Wide(_by_numpy(lambda x: x.argmax(-1), rows), "int64")


def _exponential(name, rows, dtype):
    dtype, rows = _float_of(dtype), rows.double()
    data, count = getattr(torch, name)(rows, -1), rows.shape[-1]
    roundings = 8 + math.log(count + 1) + count * (dtype == "float64")
    if name == "logsumexp":
        return Wide(data, dtype, bound=_bound(1 + _finite_size(data), roundings, dtype))
    gap = _finite_size(torch.log_softmax(rows, -1)) + 1
    size = gap * (_finite_size(data) if name == "softmax" else 1)
    return Wide(data, dtype, bound=_bound(size, roundings, dtype))


def _matmul(a, b):
    dtype = _common(a, b)
    a, b = _as(a, dtype), _as(b, dtype)
    if dtype not in FLOATS:
        return Wide(_by_numpy(np.matmul, a, b), dtype)
    return Wide(a @ b, dtype, 1, _bound(_finite_size(a) @ _finite_size(b), a.shape[-1] + 1, dtype))


def _attention(query, key, value, causal=False, lengths=None, key_lengths=None, mask=None):
    dtype = _float_of(_common(query, key, value))
    q, k, v = (x.data.double().transpose(1, 2) for x in (query, key, value))
    require(k.shape[2] and all(0 < x.shape[-1] <= 1024 for x in (k, v)))
    i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    if key_lengths is None and len(i) == len(j):
        key_lengths = lengths
    is_seen = ((j <= i) | (not causal)) & (True if mask is None else mask.data != 0)
    for steps, ends in (i, lengths), (j, key_lengths):
        is_seen = is_seen & (True if ends is None else steps < ends.data[:, None, None, None])
    scores = torch.where(is_seen, q @ k.mT / math.sqrt(q.shape[-1]), -1e300)
    data = ((scores.softmax(-1) * is_seen) @ v).transpose(1, 2)
    reach = _largest(q.abs() @ k.abs().mT) * q.shape[-1]
    bound = _bound(_largest(v) * (reach + len(j) + 16), 2, dtype)
    return Wide(data, dtype, 1, torch.where(reach < 1e4, bound, math.inf))


# Movement


def moved(function, x, *arguments, **options):
    """NumPy's `function`, which only picks elements."""
    positions = np.arange(x.data.numel()).reshape(x.data.shape)
    picked = widened(np.asarray(function(positions, *arguments, **options)))
    return Wide(x.data.reshape(-1)[picked], x.dtype)


def _take(x, indices, axis=None):
    require(axis is None or x.data.ndim)
    extent = x.data.numel() if axis is None else x.data.shape[axis]
    require(((indices.data >= -extent) & (indices.data < extent)).all())
    return moved(np.take, x, indices.data.numpy(), axis)


def _concatenate(parts, axis=0):
    dtype = _common(*parts)
    data = [_as(x, dtype).reshape(-1) if axis is None else _as(x, dtype) for x in parts]
    return Wide(torch.cat(data, axis or 0), dtype)


# Paths and signatures


def _transformed(path, time_aug=False, lead_lag=False, end_time=1.0, basepoint=False):
    if basepoint:
        path = torch.cat([torch.zeros_like(path[..., :1, :]), path], -2)
    if lead_lag:
        doubled = path.repeat_interleave(2, -2)
        path = torch.cat([doubled[..., :-1, :], doubled[..., 1:, :]], -1)
    if time_aug:
        points = path.shape[-2]
        share = torch.arange(points, dtype=torch.float64) / max(points - 1, 1)
        clock = torch.where(share == 0, 0, _as(end_time, "float64") * share)
        path = torch.cat([path, clock[:, None].expand(*path.shape[:-1], 1)], -1)
    return path


def _each_alone(function, path, lengths):
    """`function` of each path without its padding, padded with zeros in its turn."""
    require(all(path.shape[-2:]))
    whole = function(path)
    if lengths is None or not whole.numel():
        return whole
    result = torch.zeros_like(whole)
    for length in lengths.data.unique().tolist():
        rows = lengths.data == length
        part = function(path[rows][..., :length, :])
        result[rows] = torch.cat([part, result[rows][:, part.shape[1] :]], 1)
    return result


def _transform_path(path, lengths=None, **flags):
    data = _each_alone(lambda x: _transformed(x, **flags), path.data.double(), lengths)
    return Wide(data, _float_of(path.dtype))


def _transform_path_backprop(derivs, time_aug=False, lead_lag=False, lengths=None):
    *batch, points, channels = derivs.data.shape
    shape = *batch, (points + lead_lag) // (1 + lead_lag), (channels - time_aug) // (1 + lead_lag)
    path = Wide(torch.zeros(shape, dtype=torch.float64), derivs.dtype)
    options = {"time_aug": time_aug, "lead_lag": lead_lag, "lengths": lengths}
    data, dtype = _pulled_back(_transform_path, [path], derivs, **options), _float_of(path.dtype)
    return Wide(data[0].data, dtype, 1, _bound(4 * _largest(derivs.data.double()), 4, dtype))


def _product(a, b):
    """Of two truncated tensor series, each a list of its levels from 0."""

    def outer(x, y):
        return (x[..., :, None] * y[..., None, :]).flatten(-2)

    return [sum(outer(a[i], b[n - i]) for i in range(n + 1)) for n in range(len(a))]


def _levels(data, channels, degree, first=1.0):
    sizes = [channels**n for n in range(1, degree + 1)]
    return [data.new_full((*data.shape[:-1], 1), first), *data.split(sizes, -1)]


def _plain_signature(path, degree):
    """The exponentials of the steps, multiplied in pairs."""
    steps = torch.cat([torch.zeros_like(path[..., :1, :]), path.diff(dim=-2)], -2)
    levels = [torch.ones_like(steps[..., :1])]
    for n in range(1, degree + 1):
        levels.append((levels[-1][..., :, None] * steps[..., None, :]).flatten(-2) / n)
    while (count := levels[0].shape[-2]) > 1:
        pairs = _product(*([x[..., i : count - count % 2 : 2, :] for x in levels] for i in (0, 1)))
        rest = [x[..., count - count % 2 :, :] for x in levels]
        levels = [torch.cat(both, -2) for both in zip(pairs, rest, strict=True)]
    return torch.cat(levels[1:], -1)[..., 0, :]


def _is_lyndon(word):
    return all(word < word[i:] for i in range(1, len(word)))


def _bracket(word, channels):
    if len(word) == 1:
        return np.eye(channels)[word[0]]
    cut = next(i for i in range(1, len(word)) if _is_lyndon(word[i:]))
    a, b = _bracket(word[:cut], channels), _bracket(word[cut:], channels)
    return np.kron(a, b) - np.kron(b, a)


def _logarithm(data, channels, degree, basis):
    powers = [_levels(data, channels, degree, first=0.0)]
    while len(powers) < degree:
        powers.append(_product(powers[-1], powers[0]))
    parts = []
    for n in range(1, degree + 1):
        level = sum((-1) ** k / (k + 1) * power[n] for k, power in enumerate(powers))
        words = enumerate(itertools.product(range(channels), repeat=n))
        lyndon = {position: word for position, word in words if _is_lyndon(word)}
        parts.append(level[..., list(lyndon)])
        if basis == "brackets" and lyndon:
            matrix = np.array([_bracket(word, channels)[list(lyndon)] for word in lyndon.values()])
            parts[-1] = parts[-1] @ widened(np.linalg.inv(matrix))
    return torch.cat(parts, -1)


def _signature(
    path, degree, lengths=None, prefixes=False, window=0, step=1, dyadic=0, basis=None, **flags
):
    has_parts = prefixes or window or dyadic

    def of_paths(paths):
        whole, start = _transformed(paths, **flags), int(flags.get("basepoint", False))
        segments, copies = paths.shape[-2] - 1 + start, 1 + flags.get("lead_lag", False)
        spans = (
            spans_of(segments, start, prefixes, window, step, dyadic)
            if has_parts
            else [(0, segments)]
        )
        # A path that waits at its ends has the same signature.
        ends = copies * torch.tensor(spans, dtype=torch.int64).reshape(-1, 2)
        points = torch.arange(whole.shape[-2]).clamp(ends[:, :1], ends[:, 1:])
        data = _plain_signature(whole[..., points, :], degree)
        data = _logarithm(data, whole.shape[-1], degree, basis) if basis else data
        return data if has_parts else data[..., 0, :]

    data, dtype = _each_alone(of_paths, path.data.double(), lengths), _float_of(path.dtype)
    whole = _transformed(path.data.double(), **flags)
    travel = 1 + _largest(whole.diff(dim=-2).abs().sum(-2)) + 0 * _largest(whole)
    return Wide(data, dtype, 1, _bound(travel**degree, 16 + whole.shape[-2], dtype))


def _log_signature(path, degree, basis="words", **options):
    return _signature(path, degree, basis=basis, **options)


def _signature_combine(a, b, dimension, degree):
    dtype = _common(*(Wide(x.data, _float_of(x.dtype)) for x in (a, b)))
    both = torch.broadcast_tensors(a.data.double(), b.data.double())
    data = torch.cat(_product(*(_levels(x, dimension, degree) for x in both))[1:], -1)
    size = math.prod(1 + _largest(x) for x in both)
    return Wide(data, dtype, 1, _bound(size, 4 * degree, dtype))


def _pulled_back(forward, inputs, derivs, *arguments, **options):
    """The gradients of `inputs`, from that of the result of `forward`."""
    dtype = _common(*(Wide(x.data, _float_of(x.dtype)) for x in (*inputs, derivs)))
    leaves = [x.data.detach().double().requires_grad_() for x in inputs]
    found = forward(*(Wide(x, dtype) for x in leaves), *arguments, **options)
    require(found.data.shape == derivs.data.shape)
    slopes = gradients(found.data, leaves, derivs.data.double())
    total = derivs.data.detach().double().abs().sum()
    bound = None if found.bound is None else (found.bound * (1 + total)).nan_to_num(math.inf)
    if bound is not None:
        bound = torch.where(bound < 1e20, bound, math.inf)
    return tuple(Wide(x, dtype, 1, bound) for x in slopes)


def _bilinear_backward(name, grad, a, b):
    """The same gradient of the operands' sizes gives the size of its terms."""
    require(grad.dtype == a.dtype == b.dtype and a.dtype in FLOATS)
    slopes = _pulled_back(REFERENCES[name], [a, b], grad)
    *inputs, derivs = (Wide(_finite_size(x.data), x.dtype) for x in (a, b, grad))
    for slope, size in zip(slopes, _pulled_back(REFERENCES[name], inputs, derivs), strict=True):
        slope.bound = _bound(size.data, grad.data.numel() + 1, a.dtype)
        slope.bound += 2 * float(ml_dtypes.finfo(a.dtype).eps) * size.data
        slope.bound[size.data > float(ml_dtypes.finfo(a.dtype).max) / 2] = math.inf
    return slopes


def gradients(result, leaves, grad=None):
    if not result.requires_grad:
        return list(map(torch.zeros_like, leaves))
    return torch.autograd.grad(result, leaves, grad, allow_unused=True, materialize_grads=True)


def _path_gradient(forward):
    return lambda path, *rest, **options: _pulled_back(forward, [path], *rest, **options)[0]


REFERENCES = {name: functools.partial(_elementwise, name) for name in _ELEMENTWISE} | {
    "if_then_else": _if_then_else,
    "cast": _cast,
    "sum_reduce": _along_rows(_sum),
    "mean": _along_rows(_mean),
    "var": _along_rows(_var),
    "max_reduce": _along_rows(functools.partial(_extreme, torch.amax)),
    "min_reduce": _along_rows(functools.partial(_extreme, torch.amin)),
    "argmax": _along_rows(_argmax),
    "logsumexp": _along_rows(functools.partial(_exponential, "logsumexp")),
    "softmax": _along_rows(functools.partial(_exponential, "softmax"), is_kept=True),
    "log_softmax": _along_rows(functools.partial(_exponential, "log_softmax"), is_kept=True),
    "matmul": _matmul,
    "mul.backward": functools.partial(_bilinear_backward, "mul"),
    "matmul.backward": functools.partial(_bilinear_backward, "matmul"),
    "attention": _attention,
    "transpose": functools.partial(moved, np.transpose),
    "T": functools.partial(moved, np.transpose),
    "reshape": functools.partial(moved, np.ndarray.reshape),
    "index": functools.partial(moved, np.ndarray.__getitem__),
    "take": _take,
    "concatenate": _concatenate,
    "transform_path": _transform_path,
    "transform_path_backprop": _transform_path_backprop,
    "signature": _signature,
    "log_signature": _log_signature,
    "signature_combine": _signature_combine,
    "signature_backprop": _path_gradient(_signature),
    "log_signature_backprop": _path_gradient(_log_signature),
    "signature_combine_backprop": lambda a, b, *rest: _pulled_back(
        _signature_combine, [a, b], *rest
    ),
}
