"""The headline cases of a run as a bar chart in SVG, for the README."""

from __future__ import annotations

import math
import textwrap
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.contestants import CONTESTANTS

__all__ = ["HEADLINES", "draw"]

# Each case's name, and its label. The choice is fixed, so that a run cannot pick its best.
HEADLINES = {
    "model: fit, 16-32-32-4, batch 32, cross_entropy, a step": "Train a tiny network, 16-32-32-4",
    "model: fit, 64-128-128-10, batch 64, cross_entropy, a step": (
        "Train a small one, 64-128-128-10"
    ),
    "model: fit, 784-256-128-10, batch 128, cross_entropy, a step": (
        "Train a medium one, 784-256-128-10"
    ),
    "model: fit, 28-1024-1024-1, batch 1024, binary_cross_entropy, a step": (
        "Train a large one, 28-1024-1024-1"
    ),
    "series: fit, LSTM of 64 units, 60 steps, batch 32, cross_entropy, a step": (
        "Train an LSTM of 64 units"
    ),
    "series: fit, GRU of 64 units, 60 steps, batch 32, cross_entropy, a step": (
        "Train a GRU of 64 units"
    ),
    "series: fit, Conv1d of 32 filters of size 5, 100 steps, batch 32, cross_entropy, a step": (
        "Train a Conv1d of 32 filters"
    ),
    "estimator: fit, digits": "Fit a default classifier to digits",
    "model: new process, 64-64-10, 1,500 rows, warm cache": "Start Python and train, warm cache",
    "model: predict, 64-128-128-10, one row": "Predict one row",
    "signature: signature, 32x100x8 float32, degree 4": "Signatures of 32 paths",
    "signature: signature_backprop, 32x100x8 float32, degree 4": "Their gradients",
    "fused: tanh gate, 1e5 float32": "A fused expression, 100,000 floats",
    "transcendental: exp, 1e5 float32": "exp of 100,000 floats",
}
_TITLE = "tensorkit: times as fast as the fastest peer"

# In pixels. The axis ends early, to leave room for the note after the longest bar.
_WIDTH, _MARGIN, _AXIS_START, _AXIS_END = 820, 20, 290, 660
_TOP, _PITCH, _BAR, _LINE = 52, 26, 16, 17
_CAPTION_COLUMNS = 115
_INK, _FAINT, _GRID, _FASTER, _SLOWER = "#1f2328", "#59636e", "#d8dee4", "#2f6fbd", "#d1651a"


def _tag(name: str, text: str = "", **attributes: Any) -> str:
    pairs = "".join(
        f' {key.replace("_", "-")}="{round(value, 1) if isinstance(value, float) else value}"'
        for key, value in attributes.items()
    )
    return f"<{name}{pairs}>{escape(text)}</{name}>" if text else f"<{name}{pairs}/>"


def _ticks(ratios: list[float]) -> list[float]:
    """Of 1, 2, 5, 10 and so on, the fewest that span the ratios and 0.5 to 2."""
    low, high = min([0.5, *ratios]), max([2, *ratios])
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [digit * 10.0**power for power in powers for digit in (1, 2, 5)]
    first, last = max(x for x in ticks if x <= low), min(x for x in ticks if x >= high)
    return [x for x in ticks if first <= x <= last]


def _is_partial(case: dict[str, Any]) -> bool:
    return bool(case["missing"] or case["skipped"] or case["failures"])


def _note(case: dict[str, Any]) -> str:
    """The ratio, and the peer without its threads and variant."""
    if not (ratio := case["ratio"]):
        return "no result"
    label = min(case["peers"], key=case["peers"].get)
    peer = max((name for name in CONTESTANTS if label.startswith(name)), key=len)
    digits = 2 if ratio < 1.1 else 1 if ratio < 9.95 else 0
    return f"{ratio:.{digits}f}\N{MULTIPLICATION SIGN} {peer}{' *' * _is_partial(case)}"


def draw(results: dict[str, Any], file: Path) -> None:
    """Writes the headline cases that are among the `results`, which `as_json` gave."""
    found = {case["name"]: case for case in results["cases"]}
    cases = [found[name] for name in HEADLINES if name in found]
    if not cases or results.get("device") != "cpu" or results["settings"]["seed"] is not None:
        raise ValueError("the chart needs a run of its cases on the CPU, with no --seed")
    ticks = _ticks([case["ratio"] for case in cases if case["ratio"]])
    bottom = _TOP + _PITCH * len(cases)

    def place(ratio: float) -> float:
        share = math.log(ratio / ticks[0], ticks[-1] / ticks[0])
        return _AXIS_START + share * (_AXIS_END - _AXIS_START)

    def rule(x: float, colour: str) -> str:
        return _tag("line", x1=x, x2=x, y1=_TOP - 4, y2=bottom + 4, stroke=colour)

    parts = [_tag("text", _TITLE, x=_MARGIN, y=32, font_size=17, font_weight="bold")]
    for tick in ticks:
        x, text = place(tick), f"{tick:g}\N{MULTIPLICATION SIGN}"
        parts += [rule(x, _GRID), _tag("text", text, x=x, y=bottom + 20, text_anchor="middle")]
    for index, case in enumerate(cases):
        ratio, top = case["ratio"] or 1, _TOP + _PITCH * index + (_PITCH - _BAR) // 2
        left, right = sorted([place(1), place(ratio)])
        colour, baseline = _FASTER if ratio >= 1 else _SLOWER, top + _BAR - 3
        parts += [
            _tag("text", HEADLINES[case["name"]], x=_MARGIN, y=baseline),
            _tag("rect", x=left, y=top, width=right - left, height=_BAR, fill=colour),
            _tag("text", _note(case), x=right + 6, y=baseline),
        ]
    parts.append(rule(place(1), _INK))

    caption = "The peer's time over tensorkit's, on a log scale: right of the line is faster."
    caption += " * Not every peer ran." * any(map(_is_partial, cases))
    y = bottom + 30
    for line in (caption, *textwrap.wrap(f"{results['hardware']}.", _CAPTION_COLUMNS)):
        y += _LINE
        parts.append(_tag("text", line, x=_MARGIN, y=y, font_size=12, fill=_FAINT))
    height = y + _MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img" fill="{_INK}" font-size="14" '
        'font-family="Helvetica, Arial, sans-serif">',
        _tag("title", _TITLE),
        # Its own background, so that it reads the same on a dark page.
        _tag("rect", width=_WIDTH, height=height, rx=6, fill="#ffffff"),
        *parts,
        "</svg>\n",
    ]
    file.write_text("\n".join(lines), encoding="utf-8")
