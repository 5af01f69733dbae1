"""A program as plain data, whose `repr` rebuilds it, and the arrays that it is called with."""

import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np

FLOATS = ("float32", "float64", "float16", "bfloat16")
LAYOUTS = ("plain", "offset", "transposed", "permuted", "padded", "sliced", "reversed")
# An output cannot have these.
INPUT_LAYOUTS = ("broadcast", "misaligned")
_MARGIN = 128


@dataclass(frozen=True)
class Input:
    """A tensor with a shape for each call. `values` is a kind of data, or each call's range."""

    dtype: str
    shapes: tuple
    layout: str = "plain"
    values: str | tuple = "normal"
    seed: int = 0

    def array(self, call):
        random, shape = np.random.default_rng([self.seed, call]), self.shapes[call]
        if self.layout == "broadcast":
            own = [min(n, 1) if random.random() < 0.6 else n for n in shape]
            array = laid_out(own, self.dtype, "plain")
        else:
            array = laid_out(shape, self.dtype, self.layout)
        with np.errstate(all="ignore"):
            array[...] = self._data(random, array.shape, call)
        return np.broadcast_to(array, shape) if self.layout == "broadcast" else array

    def _data(self, random, shape, call):
        if not isinstance(self.values, str):
            return random.integers(*self.values[call], shape)
        if self.dtype == "bool":
            return random.random(shape) < 0.6
        if self.dtype not in FLOATS:
            info = np.iinfo(self.dtype)
            data = random.integers(1 if self.values == "positive" else max(info.min, -9), 10, shape)
            odd = [info.min, info.max, info.max // 3, info.min + 1]
        else:
            info, data = ml_dtypes.finfo(self.dtype), random.normal(size=shape)
            data = {"positive": abs(data) + 0.1, "ties": np.round(2 * data) / 2}.get(
                self.values, data
            )
            limits = info.max, info.min, info.smallest_subnormal
            odd = [np.nan, np.inf, -np.inf, 0.0, -0.0, 100.0, -100.0, 1e6, *map(float, limits)]
        share = random.choice([0.01, 0.3]) * (self.values == "extreme")
        return np.where(random.random(shape) < share, random.choice(odd, shape), data)


@dataclass(frozen=True)
class Program:
    """`lines` compute `results` from `inputs`, each an `Input` or a Python number for each call.

    With `variables`, the one result is a loss, and its gradients in them follow it. `outs` has for
    each of all these a layout, or the name of an input and how the output lies over that.
    """

    inputs: dict
    lines: tuple
    results: tuple
    variables: tuple = ()
    outs: tuple = ()
    calls: tuple = (0, 1)

    def arguments(self, call):
        return [x.array(call) if isinstance(x, Input) else x[call] for x in self.inputs.values()]

    def function(self, namespace):
        """The program as a Python function, for which `namespace` has `tk` and `Ops`."""
        returned = self.results[0] if self.variables else ", ".join(self.results) + ","
        source = [f"def program({', '.join(self.inputs)}):", *self.lines, f"return {returned}"]
        scope = dict(namespace)
        exec("\n    ".join(source), scope)
        return scope["program"]

    def __repr__(self):
        inputs = "".join(f"        {name!r}: {x},\n" for name, x in self.inputs.items())
        lines = "".join(f"        {line!r},\n" for line in self.lines)
        names = "results", "variables", "outs", "calls"
        rest = "".join(f"    {name}={getattr(self, name)},\n" for name in names)
        return f"Program(\n    {{\n{inputs}    }},\n    (\n{lines}    ),\n{rest})"


def names_in(code):
    return re.findall(r"\b[xv]\d+\b", code)


def targets(line):
    return names_in(line.partition(" = ")[0])


def needed(lines, results):
    """The lines that `results` depend on, and all the names in them."""
    names, kept = set(results), []
    for line in reversed(lines):
        if names.intersection(targets(line)):
            names.update(names_in(line))
            kept.insert(0, line)
    return tuple(kept), names


def laid_out(shape, dtype, layout):
    """An array in the middle of `memory_of(it)`, whose other bytes would be NaN as floats."""
    dtype, axes = np.dtype(dtype), list(range(len(shape)))
    order = {"transposed": axes[::-1], "permuted": axes[1:] + axes[:1]}.get(layout, axes)
    whole, index = [shape[axis] for axis in order], [slice(None)] * len(shape)
    if layout == "padded" and shape:
        whole[-1], index[-1] = shape[-1] + 3, slice(1, shape[-1] + 1)
    for axis in {0, len(shape) - 1} if shape else ():
        if layout == "sliced":
            whole[axis], index[axis] = 2 * shape[axis], slice(None, None, 2)
        elif layout == "reversed":
            index[axis] = slice(None, None, -1)
    memory = np.full(int(np.prod(whole)) * dtype.itemsize + 3 * _MARGIN, 255, np.uint8)
    shift = {"offset": dtype.itemsize, "misaligned": 1}.get(layout, 0)
    array = np.ndarray(whole, dtype, memory, _aligned_start(memory) + shift)
    return array[*index, ...].transpose(np.argsort(order))


def _aligned_start(memory):
    return _MARGIN + -memory.ctypes.data % 64


def memory_of(array):
    while array.base is not None:
        array = array.base
    return array


def output(place, like, arguments):
    """An array for the result `like`. One that does not fit over its input gets its own memory."""
    if isinstance(place, str):
        return laid_out(like.shape, like.dtype, place)
    below, how = arguments[place[0]], place[1]
    if how != "shifted" and below.flags.writeable and below.flags.aligned:
        view = {"exactly": below, "flipped": np.flip(below)[...], "transposed": below.T}[how]
        if (view.shape, view.dtype) == (like.shape, like.dtype) and view.flags.writeable:
            return view
    memory = memory_of(below)
    start = _aligned_start(memory) + (how == "shifted") * like.itemsize
    if like.nbytes + 2 * _MARGIN <= memory.size:
        return np.ndarray(like.shape, like.dtype, memory, start)
    return laid_out(like.shape, like.dtype, "plain")
