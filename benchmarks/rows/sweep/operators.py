"""The sweep's operators and transforms, and the operands on which each is timed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from benchmarks.case import Case, Sizes
from benchmarks.rows.sweep.work import Work, draw

__all__ = ["WORKS", "cases"]


def _op(name: str, operands: str, *peers: str, **fields: Any) -> Work:
    """A peer is a whole line, or the name of a function of the same operands.

    PyTorch's and JAX's are NumPy's unless they are given.
    """
    numpy, *rest = peers or [name]
    torch, jax = (*rest, numpy, numpy)[:2]
    with_out = f"{operands}, out=out"
    calls = ("np", numpy, with_out), ("torch", torch, with_out), ("jnp", jax, operands)
    lines = [f"{m}.{text}({given})" if text.isidentifier() else text for m, text, given in calls]
    return Work(name, f"Ops.{name}({with_out})", *lines, **fields)


_POSITIVE, _WHOLE = {"span": (0.1, 4)}, {"grain": 1}
_UNARY = (
    *(_op(name, "x") for name in ("abs", "ceil", "floor", "exp", "expm1")),
    *(_op(name, "x") for name in ("sin", "cos", "tan", "tanh")),
    *(_op(name, "x", **_POSITIVE) for name in ("sqrt", "log", "log1p")),
    _op("neg", "x", "negative"),
    _op("sqr", "x", "square"),
    _op("sgn", "x", "sign"),
    # Sevenths, since the peers round halves to even.
    _op("round", "x", "rint", "round", grain=1 / 7),
    _op("negate", "x", "logical_not", "torch.eq(x, 0, out=out)", **_WHOLE),
    _op(
        "relu", "x", "np.maximum(x, 0, out=out)", "torch.clamp_min(x, 0, out=out)", "jax.nn.relu(x)"
    ),
    _op("relu_back", "x", "np.greater(x, 0, out=out)", "torch.gt(x, 0, out=out)", "x > 0"),
    _op(
        "clip",
        "x, 1.5",
        "np.clip(x, -1.5, 1.5, out=out)",
        "torch.clamp(x, -1.5, 1.5, out=out)",
        "jnp.clip(x, -1.5, 1.5)",
    ),
    _op(
        "bump",
        "x, 1.5",
        "np.less(np.abs(x, out=out), 1.5, out=out)",
        "torch.abs(x, out=out).lt_(1.5)",
        "abs(x) < 1.5",
    ),
    _op(
        "prelu",
        "x, 0.25",
        "np.maximum(np.multiply(x, 0.25, out=out), x, out=out)",
        "torch._C._nn.leaky_relu(x, 0.25, out=out)",
        "jax.nn.leaky_relu(x, 0.25)",
    ),
    _op(
        "prelu_back",
        "x, 0.25",
        "np.maximum(np.greater(x, 0, out=out), 0.25, out=out)",
        "torch.gt(x, 0, out=out).clamp_min_(0.25)",
        "jnp.where(x > 0, 1, x.dtype.type(0.25))",
    ),
    _op("erf", "x", "", "erf", "jax.lax.erf(x)", reference="erf(x)"),
    _op("sigmoid", "x", "", "sigmoid", "jax.nn.sigmoid(x)", reference="1 / (1 + np.exp(-x))"),
    _op(
        "softplus",
        "x",
        "np.logaddexp(x, 0, out=out)",
        "F.softplus(x, out=out)",
        "jax.nn.softplus(x)",
    ),
    _op(
        "gelu",
        "x",
        "",
        "F.gelu(x, out=out)",
        "jax.nn.gelu(x, False)",
        reference="x * (1 + erf(x / 2**0.5)) / 2",
    ),
    _op(
        "silu",
        "x",
        "",
        "aten.silu.out(x, out=out)",
        "jax.nn.silu(x)",
        reference="x / (1 + np.exp(-x))",
    ),
)
_BINARY = (
    *(_op(name, "x, y") for name in ("add", "logaddexp")),
    _op("sub", "x, y", "subtract"),
    _op("mul", "x, y", "multiply"),
    _op("div", "x, y", "divide", **_POSITIVE),
    _op("pow", "x, y", **_POSITIVE),
    _op("max", "x, y", "maximum"),
    _op("min", "x, y", "minimum"),
    _op("eq", "x, y", "equal", "eq", **_WHOLE),
    _op("neq", "x, y", "not_equal", **_WHOLE),
    _op("gt", "x, y", "greater"),
    _op("lt", "x, y", "less"),
    _op("geq", "x, y", "greater_equal"),
    _op("leq", "x, y", "less_equal"),
    _op("and_", "x, y", "logical_and", **_WHOLE),
    _op("or_", "x, y", "logical_or", **_WHOLE),
)
_SELECT = _op(
    "if_then_else",
    "x, y, z",
    "np.where(x, y, z)",
    "torch.where(x.bool(), y, z, out=out)",
    "where",
    **_WHOLE,
)
_PLAIN = "100", "30x100", "100000", "900x1100"
_UNARY_LAYOUTS = "300x400T", "900x1100T", "40000x5T", "5x40000T", "100000S", "20x30x40T"
_BINARY_LAYOUTS = (
    *("300x400 400", "300x400 300x1", "40000x5 5", "40000x5 40000x1", "300x1 400"),
    *("300x400T 300x400", "300x400T 300x400T", "100000S 100000", "20x30x40x10 30x1x10"),
)


def _reduction(name: str, ours: str, numpy: str, torch: str, jax: str, **fields: Any) -> Work:
    """NumPy's and PyTorch's are whole lines if they hold a call."""
    return Work(
        name,
        f"{ours}.{name}(x, axis=axis, out=out)",
        numpy if "(" in numpy else f"np.{numpy}(x, axis=axis, out=out)",
        torch if "(" in torch else f"torch.{torch}(x, dim=axis, out=out)",
        f"jax.{jax}(x, axis=axis)",
        **{"span": (-1, 3), "passes": 1} | fields,
    )


_VAR = "torch.var(x, dim=axis, correction=0, out=out)"
_LOGSUMEXP = "torch.logsumexp(x, (0, 1) if axis is None else axis, out=out)"
_REDUCTIONS = (
    _reduction("sum_reduce", "Ops", "add.reduce", "sum", "numpy.sum"),
    _reduction("max_reduce", "Ops", "maximum.reduce", "amax", "numpy.max"),
    _reduction("min_reduce", "Ops", "minimum.reduce", "amin", "numpy.min"),
    _reduction("mean", "tk", "mean", "mean", "numpy.mean"),
    _reduction("var", "tk", "var", _VAR, "numpy.var"),
    _reduction("argmax", "tk", "argmax", "argmax", "numpy.argmax"),
    _reduction("logsumexp", "tk", "logsumexp(x, axis)", _LOGSUMEXP, "nn.logsumexp"),
)
_LOG_SOFTMAX = "np.subtract(x, logsumexp(x, axis, True), out=out)"
_SOFTMAXES = (
    _reduction("softmax", "tk", "softmax(x, axis, out)", "softmax", "nn.softmax", passes=2),
    _reduction("log_softmax", "tk", _LOG_SOFTMAX, "log_softmax", "nn.log_softmax", passes=2),
)
_ALONG = (
    *(("900x1100", 0), ("900x1100", 1), ("30000x8", 0), ("30000x8", 1), ("6000x40", 1)),
    *(("8x30000", 0), ("8x30000", 1), ("300x400T", 1), ("40x50x60", 1), ("32x10", 1)),
)


def _product_flops(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    rows, columns = a[-2] if a[1:] else 1, b[-1] if b[1:] else 1
    return 2 * max(math.prod(a[:-2]), math.prod(b[:-2])) * rows * a[-1] * columns


_MATMUL = Work(
    "matmul",
    *(f"{module}.matmul(x, y, out=out)" for module in ("tk", "np", "torch")),
    "x @ y",
    passes=1,
    flops=_product_flops,
)
_PRODUCTS = (
    *("32x64 64x16", "128x128 128x128", "256x256 256x256", "128x784 784x256"),
    *("1024x1024 1024x1024", "200x300T 300x250", "200x300 300x250T", "200x300T 300x250T"),
)
_ODD_PRODUCTS = (
    *("900x1100 1100", "900x1100T 1100", "900 900x1100", "900 900x1100T", "100000 100000"),
    *("20000x8 8", "20000x8 8x6", "8x20000T 20000x6", "600x1 1x500", "4x900 900x1100"),
    *("10000x3x3 10000x3x3", "10000x4x4 10000x4x1", "2000x8x8 2000x8x8", "60x50x16 60x16x50T"),
    *("60x50x40 40x30", "6x7 7x5"),
)


def _transpose(axes: tuple[int, ...]) -> Work:
    lines = "tk.transpose(x, {}, out=out)", "put(x.transpose({}), out)", "out.copy_(x.permute({}))"
    texts = (text.format(axes) for text in (*lines, "x.transpose({})"))
    return Work(f"transpose {','.join(map(str, axes))}", *texts)


def _cast(dtype: str) -> Work:
    reference = "x" if dtype.startswith("float") else f"x.astype('{dtype}')"
    lines = f"tk.cast(x, '{dtype}', out=out)", "put(x, out)", "out.copy_(x)", "x"
    return Work(f"cast to {dtype}", *lines, reference, span=(0, 200), result=dtype)


def _attention(is_causal: bool) -> Work:
    return Work(
        f"{'causal ' * is_causal}attention",
        f"tk.attention(x, y, z, causal={is_causal}, out=out)",
        "",
        f"attention_in_torch(F, x, y, z, is_causal={is_causal})",
        f"attention(jnp, x, y, z, {is_causal}, jax.nn.softmax)",
        f"attention(np, x, y, z, {is_causal})",
        span=(-1, 1),
        flops=lambda x, *_: 4 * math.prod(x) * x[1] // (1 + is_causal),
    )


def _scan(name: str, cell: str, operands: str) -> Work:
    return Work(
        f"scan of {name}",
        f"f({operands}, out=out)",
        *(f"stepwise({each}, {cell.format(each)}, x, y)" for each in ("np", "torch")),
        f"scan_in_jax(jax, {cell.format('jnp')}, x, y)",
        prepare=f"tk.compile(lambda {operands}: tk.scan({cell.format('Ops')}, x, y)[1])",
        span=(-0.2, 0.2),
    )


def _gradient(name: str, part: str) -> Work:
    return Work(
        f"{name} of sum(tanh(x @ y))",
        f"f(x, y){part}",
        "",
        "gradient_in_torch(torch, lambda y: (x @ y).tanh_().sum(), y)",
        f"jax.{name}(lambda y: jnp.tanh(x @ y).sum())(y){part}",
        "x.T @ (1 - np.tanh(x @ y) ** 2)",
        prepare=f"tk.{name}(lambda x, y: Ops.sum_reduce(Ops.tanh(x @ y)), 1)",
        span=(-0.3, 0.3),
    )


def _transform(name: str, arguments: str, *peers: str) -> Work:
    prepare = f"tk.transforms.{name}({arguments}).apply"
    return Work(name, "f(x, out=out)", *peers, prepare=prepare, span=(0.5, 3))


_TAKE = Work(
    "take",
    "tk.take(x, y, axis, out=out)",
    # It copies through a buffer if it is to raise.
    "np.take(x, y, axis, out=out, mode='clip')",
    "torch.index_select(x, axis, y, out=out)",
    "jnp.take(x, y, axis, mode='clip')",
    passes=1,
)
_CONCATENATE = Work(
    "concatenate",
    *(f"{each}.concatenate((x, y), axis, out=out)" for each in ("tk", "np", "torch")),
    "jnp.concatenate((x, y), axis)",
)
_AFFINE = (
    "np.add(np.multiply(x, 1.5, out=out), 2, out=out)",
    "torch.mul(x, 1.5, out=out).add_(2)",
    "x * 1.5 + 2",
)
_NORMALIZE = (
    "np.divide(np.subtract(x, y, out=out), z, out=out)",
    "torch.sub(x, y, out=out).div_(z)",
    "(x - y) / z",
)
_SAMPLE = (
    "np.divide(np.subtract(x, x.mean(), out=out), x.std(), out=out)",
    "F.layer_norm(x, x.shape, eps=0)",
    "(x - x.mean()) / x.std()",
)
_STEPS = "tk.transforms.Scale(1.5), tk.transforms.ScaleAndTranslate(1, 2)"
# Each work with its operands, which may be paired with an axis.
_TABLE = (
    (_SELECT, ["100000 100000 100000", "300x1 300x400 400"]),
    *((work, [*_ALONG, ("900x1100", None), ("30x100", None)]) for work in _REDUCTIONS),
    *((work, _ALONG) for work in _SOFTMAXES),
    (_MATMUL, _ODD_PRODUCTS),
    (_transpose((1, 0)), ["900x1100", "300x400", "40000x5", "5x40000", "16x24"]),
    *((_transpose(axes), ["40x50x60"]) for axes in ((0, 2, 1), (1, 0, 2), (2, 1, 0))),
    (_transpose((0, 3, 1, 2)), ["16x60x70x3"]),
    (_transpose((0, 2, 1)), ["10000x3x4"]),
    (_TAKE, [("100000 200000<100000", 0), ("5000x64 3000<5000", 0), ("9000x3 40000<9000", 0)]),
    (_TAKE, [("500x600 300<600", 1), ("20000x16 4<16", 1), ("100x10 30<100", 0)]),
    (_CONCATENATE, [("300x400 200x400", 0), ("300x400 300x500", 1), ("30000x3 30000x6", 1)]),
    (_CONCATENATE, [("300x400T 300x500", 1), ("10x12 10x8", 1)]),
    *(
        (
            _attention(is_causal),
            [f"{each} " * 3 for each in ("32x50x4x8", "4x256x4x32", "1x900x2x64")],
        )
        for is_causal in (False, True)
    ),
    (
        _scan("a moving average", "smooth", "x, y"),
        ["32x16 32x200x16", "1x3 1x2000x3", "2000x1 2000x50x1"],
    ),
    (
        _scan("an Elman cell", "elman({}.tanh, z)", "x, y, z"),
        ["32x48 32x100x48 48x48", "1x24 1x500x24 24x24"],
    ),
    (_gradient("grad", ""), ["32x16 16x10", "500x200 200x100"]),
    (_gradient("value_and_grad", "[1]"), ["2000x20 20x6"]),
    (_transform("ScaleAndTranslate", "1.5, 2", *_AFFINE), ["28x28", "300x400"]),
    (_transform("Pipeline", _STEPS, *_AFFINE), ["28x28", "300x400"]),
    (
        _transform("Normalize", "y, z", *_NORMALIZE),
        ["32x32x3 3 3", "220x230x3 3 3", "2000x60 60 60"],
    ),
    (_transform("SampleNormalize", "", *_SAMPLE), ["28x28", "300x400"]),
)
_CASTS = (
    *(("float64", "float32"), ("float32", "float64"), ("float32", "float16")),
    *(("float32", "int32"), ("float64", "int64"), ("float32", "uint8")),
)
WORKS = {work.name: work for work in (*_UNARY, *_BINARY, *(work for work, _ in _TABLE))}


def cases(sizes: Sizes) -> Iterator[Case]:
    """Each elementwise op gets one contiguous size and one other layout, both drawn."""
    for works, layouts, arity in ((_UNARY, _UNARY_LAYOUTS, 1), (_BINARY, _BINARY_LAYOUTS, 2)):
        for work in works:
            choose = draw(sizes, work.name).choice
            yield work.case(sizes, f"{choose(_PLAIN)} " * arity)
            yield work.case(sizes, choose(layouts))
    for shapes in _PRODUCTS:
        yield from (_MATMUL.case(sizes, shapes, dtype=each) for each in ("float32", "float64"))
    for source, target in _CASTS:
        yield _cast(target).case(sizes, "200000", dtype=source)
    for work, operands in _TABLE:
        for each in operands:
            yield work.case(sizes, *([each] if isinstance(each, str) else each))
