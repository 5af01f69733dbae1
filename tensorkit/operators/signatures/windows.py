"""The signatures of the windows of paths: how the work is cut up, scheduled and joined again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorkit.core.dtypes import ITEMSIZE
from tensorkit.core.spec import TensorSpec
from tensorkit.functional.expression import Expr, convert, select
from tensorkit.functional.formula import Formula
from tensorkit.graph import primitives
from tensorkit.graph.joining import joined
from tensorkit.graph.operator import Operator
from tensorkit.graph.schedules.elementwise import copy
from tensorkit.graph.trace import Value
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.operand import Operand
from tensorkit.kernels.target import CUDA, Target, scheduled_target
from tensorkit.operators.ops import Ops
from tensorkit.operators.signatures.algebra import chen
from tensorkit.operators.signatures.blocks import Form
from tensorkit.operators.signatures.pieces import (
    difference_points,
    lanes_for,
    sign_pieces,
    slopes_of_pieces,
)
from tensorkit.operators.signatures.words import word_count

__all__ = ["Windows", "signatures"]

# For the entries of a task's lanes: a part of a CPU's stack, or of a GPU's shared memory.
_TREE_BYTES = {False: 72 * 1024, True: 8 * 1024}
# How many tasks run at once, as far as the choice of a cut goes. It must not follow the threads.
_ABREAST = {False: 2, True: 2048}
_MOST_HALVINGS = {False: 7, True: 10}
_SHORTEST_PIECE = 16
_DEEPEST = 10


class Windows(NamedTuple):
    """The `depth` levels of halves, or else windows of `size` segments that are `stride` apart."""

    depth: int = 1
    size: int = 0
    stride: int = 1


class _Cut(NamedTuple):
    """The arguments of `pieces._Task`, the length of a lane's prefix, and the result's dtype."""

    halvings: int
    size: int
    stride: int
    fixed: int
    dtype: str


def _segments(path: Any, form: Form) -> int:
    return int(path.shape[1] // form.dimension - 1 + form.basepoint)


def _count(path: Any, form: Form, cut: _Cut) -> int:
    """How many signatures each path has."""
    if form.is_running:
        return int(path.shape[1] // form.dimension)
    return (
        max(0, (_segments(path, form) - cut.size) // cut.stride + 1)
        if cut.size
        else 1 << cut.halvings
    )


def _cycles(target: Target, path: Value, form: Form, cut: _Cut, least: int) -> float:
    """A guess at the time of a cut, with that of joining pieces down to `least` halvings."""
    channels, lanes, is_gpu = form.channels, lanes_for(target, form, cut.dtype), target.is_gpu
    words = cut.fixed + word_count(channels, form.degree - cut.fixed)
    if form.degree - cut.fixed > _DEEPEST:
        return math.inf
    if words * lanes * ITEMSIZE[cut.dtype] > _TREE_BYTES[is_gpu] or (
        not cut.fixed and channels > 64
    ):
        return math.inf
    pieces = path.shape[0] * (1 if form.is_running else _count(path, form, cut))
    segments = cut.size or _segments(path, form) / 2**cut.halvings
    tasks = pieces * -(-(channels**cut.fixed) // lanes) if cut.fixed else -(-pieces // lanes)
    letters = cut.fixed * (form.degree + (4 if channels <= 4 else 25))
    step = 0.7 * words + (letters if cut.fixed else 5 * form.dimension) + 4
    results = (3 * words + 400 * (form.degree if cut.fixed else 1)) * (
        segments if form.is_running else 1
    )
    task = segments * (1 + form.lead_lag) * step + results + 300
    joins = path.shape[0] * (2**cut.halvings - 2**least) * (word_count(channels, form.degree) + 60)
    launches = (cut.halvings - least) * (4000 if is_gpu else 600)
    return float(task * -(-tasks // _ABREAST[is_gpu]) + joins / _ABREAST[is_gpu] + launches)


def _best_cut(path: Value, form: Form, windows: Windows, dtype: str) -> _Cut:
    """A long path is cut further than its windows are, so that its pieces fill the lanes."""
    target = CUDA if path.require_trace("signature").is_on_gpu else scheduled_target()
    least, most = windows.depth - 1, (_segments(path, form) // _SHORTEST_PIECE).bit_length() - 1
    most = 0 if windows.size or form.is_running else min(most, _MOST_HALVINGS[target.is_gpu])
    cuts = [
        _Cut(halvings, windows.size, windows.stride, fixed, dtype)
        for halvings in range(least, max(least, most) + 1)
        for fixed in range(form.degree + 1)
    ]
    return min(cuts, key=lambda cut: _cycles(target, path, form, cut, least))


def _arguments(path: Operand, end_time: Operand, lengths: Any, form: Form, cut: _Cut) -> Any:
    whole = Operand(None, "int64", path.shape[:1], (0,), path.shape[1] // form.dimension)
    return path, lengths[0] if lengths else whole, end_time, cut.halvings, cut.size, cut.stride


def _forward(path: Operand, end_time: Operand, *rest: Operand, form: Form, cut: _Cut) -> Any:
    *lengths, out = rest
    if form.is_running and (lengths or not form.basepoint):
        yield copy(0, out if lengths else out[:, 0])
    arguments = _arguments(path, end_time, lengths, form, cut)
    yield sign_pieces(out, *arguments, form=form, fixed=cut.fixed)


def _backward(
    derivs: Operand, path: Operand, end_time: Operand, *rest: Operand, form: Form, cut: _Cut
) -> Iterator[Launch]:
    *lengths, out = rest
    yield copy(0, out)
    arguments = _arguments(path, end_time, lengths, form, cut)
    # Runs of windows that overlap only their neighbours take two turns.
    run = -(-cut.size // cut.stride) if cut.size else 1
    for turn in [(0, 1, 1)] if run == 1 else [(0, run, 2 * run), (run, run, 2 * run)]:
        if turn[0] < derivs.shape[1]:
            yield slopes_of_pieces(derivs, out, turn, *arguments, form=form, fixed=cut.fixed)
    yield difference_points(out, form.dimension)


def _clock_letters(form: Form) -> Formula:
    """How often the word at a place has the last letter. One plus the place is the word as a
    number whose digits run from 1."""

    def count(place: Expr) -> Expr:
        rest, total = place + 1, convert(0, "int64")
        for _ in range(form.degree):
            total += (rest > 0) & ((rest - 1) % form.channels == form.channels - 1)
            rest = select(rest > 0, (rest - 1) // form.channels, 0)
        return total

    return Formula("clock_letters", count, promotion="common")


def _gradients(grad: Value, path: Value, end_time: Value, *rest: Value, **options: Any) -> Any:
    """An entry grows as `end_time` to the number of times that its word has the clock."""
    lengths, slope = rest[:-1], None
    if (form := options["form"]).time_aug:
        powers = primitives.apply(_clock_letters(form), primitives.positions(grad.shape[-1:], [0]))
        factors = powers * primitives.convert(end_time, "float64") ** Ops.max(powers - 1, 0)
        slope = grad * _sign(path, 1.0, *lengths, **options) * factors
    return _slopes(grad, path, end_time, *lengths, **options), slope, *[None] * len(lengths)


_sign: Operator = Operator(
    "signature",
    shape=lambda path, *rest, form, cut: TensorSpec(
        (path.shape[0], _count(path, form, cut), word_count(form.channels, form.degree)), cut.dtype
    ),
    kernel=_forward,
    backward=_gradients,
)
_slopes = Operator(
    "signature_backprop",
    shape=lambda derivs, path, *rest, form, cut: TensorSpec(path.shape, cut.dtype),
    kernel=_backward,
)


def signatures(
    path: Value, end_time: Value, lengths: list[Value], form: Form, windows: Windows, dtype: str
) -> Value:
    """Of shape (paths, windows, words), from a row of points for each path."""
    cut = _best_cut(path, form, windows, dtype)
    levels: list[Value] = [_sign(path, end_time, *lengths, form=form, cut=cut)]
    count, _, words = levels[0].shape
    for halvings in reversed(range(cut.halvings)):
        pairs = levels[0].reshape(count << halvings, 2, words)
        whole = chen(pairs[:, 0], pairs[:, 1], form.channels, form.degree)
        levels.insert(0, whole.reshape(count, 1 << halvings, words))
    return levels[0] if windows.depth == 1 else joined(levels[: windows.depth], 1, dtype)
