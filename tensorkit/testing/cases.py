"""The calls that `check_operator` makes, from simple to involved."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.testing.memory import INPUT_ONLY
from tensorkit.testing.values import Source

__all__ = ["Alias", "Case", "Family", "Pattern", "parse_pattern"]

# A shape in which an extent may be a name. Equal names are equal extents.
type Pattern = tuple[int | str, ...]

# Around each width that a vector or an unrolled loop can have.
_TAILS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257)
_SMALL = (3, 5, 2, 4)
_MEDIUM = (35, 67, 33)
_LARGE_INPUT = 2**17
_LARGE_PRODUCT = 2**22
_MAX_COMBINATIONS = 5000


def parse_pattern(shape: str | int | Sequence[int | str]) -> Pattern:
    """
    >>> parse_pattern("m 3"), parse_pattern(("m", 3)), parse_pattern("")
    (('m', 3), ('m', 3), ())
    """
    words = shape.replace(",", " ").split() if isinstance(shape, str) else np.atleast_1d(shape)
    if not all(word.isidentifier() or word.isdecimal() for word in map(str, words)):
        raise ValueError(f"check_operator: shape {shape!r} must list names and extents, as 'm 3'")
    return tuple(int(word) if word.isdecimal() else word for word in map(str, words))


@dataclass(frozen=True)
class Alias:
    """An output lies on the memory of input number `position`, `shift` elements further on."""

    position: int
    shift: int = 0


@dataclass(frozen=True, eq=False)
class Case:
    """One call. `out_layout` is `None` for a call without `out=`."""

    patterns: tuple[Pattern, ...]
    inputs: tuple[Array, ...]
    layouts: tuple[str, ...]
    out_layout: str | None
    alias: Alias | None = None

    @property
    def extents(self) -> dict[str, int]:
        pairs = zip(self.patterns, self.inputs, strict=True)
        found = (each for names, x in pairs for each in zip(names, x.shape, strict=True))
        return {name: extent for name, extent in found if isinstance(name, str)}

    def sliced(self, name: str, part: slice) -> Case:
        """The case with only `part` of each axis of this name."""
        indices: list[Any] = [
            [part if n == name else slice(None) for n in p] for p in self.patterns
        ]
        inputs = (x[*index, ...] for x, index in zip(self.inputs, indices, strict=True))
        return replace(self, inputs=tuple(inputs))


@dataclass(frozen=True, eq=False)
class Family:
    """The cases for one pattern of shapes and one dtype for each input."""

    patterns: tuple[Pattern, ...]
    sources: tuple[Source, ...]
    layouts: tuple[str, ...]
    random: np.random.Generator

    @property
    def names(self) -> list[str]:
        found = (each for pattern in self.patterns for each in pattern if isinstance(each, str))
        return list(dict.fromkeys(found))

    def _cycled(self, extents: Sequence[int]) -> dict[str, int]:
        return dict(zip(self.names, itertools.cycle(extents)))

    def _medium(self) -> dict[str, int]:
        """Large enough for tiles, if there are few enough axes."""
        return self._cycled(_MEDIUM if len(self.names) <= len(_MEDIUM) else (2, 3, 9))

    def case(self, extents: Mapping[str, int], layout: str | None = None) -> Case:
        """Ordinary values, all in `layout`. An extent that is not given is small."""
        layout, known = layout or self.layouts[0], self._cycled(_SMALL) | dict(extents)
        shapes = [tuple(known[n] if isinstance(n, str) else n for n in p) for p in self.patterns]
        inputs = [s.draw(self.random, shape) for s, shape in zip(self.sources, shapes, strict=True)]
        out_layout = "contiguous" if layout in INPUT_ONLY else layout
        return Case(self.patterns, tuple(inputs), (layout,) * len(inputs), out_layout)

    def basic(self) -> Iterator[Case]:
        """Each comes with `out=` first, so that a stray write lands on guards."""
        for case in (self.case({}), self.case(self._medium())):
            yield case
            yield replace(case, out_layout=None)

    def tails(self) -> Iterator[Case]:
        """Each named extent is 0, and then goes through the lengths that leave a SIMD tail."""
        for name in self.names:
            yield from (self.case({name: extent}) for extent in (0, *_TAILS))
            yield replace(self.case({name: 0}), out_layout=None)

    def strides(self) -> Iterator[Case]:
        """Each layout for all tensors, and then layouts that differ between the tensors."""
        plain, others = self.layouts[0], self.layouts[1:]
        for layout in others:
            yield from (self.case(extents, layout) for extents in ({}, self._medium()))
        count = len(self.patterns)
        for layout in (each for each in ("transposed", "repeated") if each in others):
            for position in range(count):
                layouts = tuple(layout if i == position else plain for i in range(count))
                yield replace(self.case(self._medium()), layouts=layouts)
        for layout in (each for each in ("padded", "strided") if each in others):
            yield replace(self.case(self._medium()), out_layout=layout)

    def lone_specials(self) -> Iterator[Case]:
        """One NaN, infinity or chosen value, first, last or inside; and only zeros."""
        base = self.case(dict.fromkeys(self.names[-1:], 19))
        for position, source in enumerate(self.sources):
            for value in source.specials():
                places: list[int | slice] = [slice(None)] if value == 0 else []
                is_chosen = source.special is not True
                if base.inputs[position].size and (is_chosen or not np.isfinite(value)):
                    places += [0, base.inputs[position].size // 2, -1]
                for place in places:
                    inputs = [each.copy() for each in base.inputs]
                    inputs[position].reshape(-1)[place] = value
                    yield replace(base, inputs=tuple(inputs))

    def combined_specials(self) -> Iterator[Case]:
        """Every special value of each input against every one of the others, element by element."""
        if not self.names:
            return
        choices = [np.append(s.specials(), s.draw(self.random, (2,))) for s in self.sources]
        counts = [len(each) for each in choices]
        if math.prod(counts) <= _MAX_COMBINATIONS:
            picks = list(np.indices(counts).reshape(len(counts), -1))
        else:
            picks = [self.random.integers(count, size=_MAX_COMBINATIONS) for count in counts]
        side = math.ceil(len(picks[0]) ** (1 / len(self.patterns[0])))
        base = self.case(dict.fromkeys(self.names, side))
        shape = base.inputs[0].shape
        inputs = [each[np.resize(pick, shape)] for each, pick in zip(choices, picks, strict=True)]
        yield replace(base, inputs=tuple(inputs))

    def aliased(self) -> Iterator[Case]:
        """An output on each input: exactly, an element to either side, and in another order."""
        base = self.case(self._medium(), "contiguous")
        for position, shift in itertools.product(range(len(self.patterns)), (0, 1, -1)):
            yield replace(base, alias=Alias(position, shift))
        square = self.case(dict.fromkeys(self.names, min(self._medium().values(), default=1)))
        for layout in (each for each in ("reversed", "transposed") if each in self.layouts):
            yield replace(square, out_layout=layout, alias=Alias(0))

    def large(self, *, aliasing: bool) -> Iterator[Case]:
        """Enough work to be cut into pieces and shared among threads."""
        if not self.names:
            return
        rank = max(sum(isinstance(each, str) for each in pattern) for pattern in self.patterns)
        side = min(_LARGE_INPUT ** (1 / rank), _LARGE_PRODUCT ** (1 / len(self.names)))
        case = self.case(dict.fromkeys(self.names, int(side) | 1))
        yield case
        if aliasing:
            yield replace(case, alias=Alias(0, 1))
