"""The outcomes as a Markdown table, and as JSON."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from benchmarks.case import OURS
from benchmarks.contestants import versions
from benchmarks.devices import Device
from benchmarks.runner import Outcome

__all__ = ["as_json", "as_markdown"]

_COLUMNS = "Work", "Case", "tensorkit", "Fastest peer", "Its time", "Ratio", "Target", "Result"
_SCORE_COLUMNS = "Case", "Splits", "tensorkit", "Peers", "Lead", "As good"
_SCORE_LEGEND = (
    "Mean test scores over the same 80/20 splits: accuracy for classes, and otherwise R². The\n"
    "lead is over the best peer, with the standard error of the paired difference. Ours is as\n"
    "good unless it is more than two of those behind."
)


def _duration(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"
    return f"{seconds:.2f} s"


def _size(count: float) -> str:
    return f"{count / 1e6:.{int(count < 1e7)}f} MB"


def _result(outcome: Outcome) -> str:
    case, parts = outcome.case, []
    if case.target is not None:
        parts.append({True: "met", False: "**missed**", None: "undecided"}[outcome.is_met])
    if case.copy_share is not None and outcome.copy_share is not None:
        parts.append(f"{outcome.copy_share:.0%} of a copy")
    if case.flops and outcome.ours and not outcome.limit:
        parts.append(f"{case.flops / outcome.ours / 1e12:.1f} TFLOP/s")
    parts += [f"{name} **failed**" for name in outcome.failures]
    parts += [f"{name} missing" for name in outcome.missing]
    if outcome.skipped:
        parts.append(f"{len(outcome.skipped)} not run")
    return ", ".join(parts)


def _cells(outcome: Outcome, all_peers: bool) -> list[str]:
    case, peers, limit = outcome.case, outcome.peers, outcome.limit
    show = _size if case.unit == "bytes" else _duration
    ours = show(outcome.ours) if outcome.ours else ""
    fastest = [peers[0][0], show(peers[0][1])] if peers else ["", ""]
    ratio = f"{outcome.ratio:.2f}x" if outcome.ratio else ""
    target = "" if case.target is None else f"{case.target:g}x"
    if case.copy_share is not None:
        target += f" {'and' if case.needs_both else 'or'} {case.copy_share:.0%}"
    cells = [f"{case.group}: {case.work}", case.detail, ours, *fastest, ratio, target]
    cells += [_result(outcome), f"{_duration(limit[0])} {limit[1]}" if limit else ""]
    if all_peers:
        cells.append("; ".join(f"{label} {show(time)}" for label, time in peers[1:]))
    return cells


def _score_cells(outcome: Outcome) -> list[str]:
    means = {label: f"{fmean(scores):.4f}" for label, scores in outcome.scores.items()}
    ours, lead = means.pop(OURS, ""), outcome.score_lead
    return [
        outcome.case.detail,
        str(max(map(len, outcome.scores.values()))),
        ours,
        "; ".join(f"{label} {mean}" for label, mean in means.items()),
        f"{lead[0]:+.4f} ± {lead[1]:.4f}" if lead else "",
        {True: "yes", False: "**no**", None: "undecided"}[outcome.scores_as_well],
    ]


def _table(heading: Sequence[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in (heading, rule, *rows)]


def _behind(outcomes: list[Outcome]) -> tuple[list[Outcome], str]:
    """The rows under 1x or with a failure, and a line about the rest."""
    ratios = [each.ratio for each in outcomes if each.ratio]
    slower = [each for each in outcomes if each.failures or (each.ratio or 1) < 1]
    shown = [each for each in slower if each.failures or not each.is_behind_by_call_cost]
    parts = [
        f"{len(shown)} of {len(outcomes)} rows are behind or failed",
        f"{len(slower) - len(shown)} more lose only to NumPy's cost of a call on tiny arrays",
        f"{len(outcomes) - len(slower)} are not behind",
        *([f"the median ratio is {median(ratios):.2f}x"] if ratios else []),
    ]
    return shown, f"{'; '.join(parts)}."


def as_markdown(
    device: Device,
    outcomes: list[Outcome],
    settings: dict[str, Any],
    *,
    all_peers: bool,
    only_behind: bool = False,
) -> str:
    rates = {outcome.case.dtype: outcome.fma_rate for outcome in outcomes if outcome.fma_rate}
    targeted = [outcome.is_met for outcome in outcomes if outcome.case.target is not None]
    packages = versions(device.contestants.values())
    facts = {
        "Hardware": [device.hardware()],
        "FMA rate": [f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in rates.items()],
        "Copy rate": [
            f"{outcome.case.bytes_moved / outcome.copy_seconds / 1e9:.0f} GB/s, read and written"
            for outcome in outcomes
            if outcome.copy_seconds and device.has_one_copy_rate
        ][:1],
        "Versions": [
            f"Python {platform.python_version()}",
            *(f"{package} {version}" for package, version in packages.items()),
        ],
        "Settings": [f"{name} {value}" for name, value in settings.items() if value is not None],
        "Targets met": [f"{targeted.count(True)} of {len(targeted)}"] * bool(targeted),
    }
    lines = [f"- {title}: {', '.join(values)}" for title, values in facts.items() if values]
    lines += ["", device.legend, ""]
    heading = [*_COLUMNS, "Limit", *["Other peers"] * all_peers]
    shown, rest = _behind(outcomes) if only_behind else (outcomes, "")
    lines += _table(heading, [_cells(outcome, all_peers) for outcome in shown])
    lines += ["", rest] * only_behind
    if scored := [_score_cells(outcome) for outcome in outcomes if outcome.scores]:
        lines += ["", _SCORE_LEGEND, "", *_table(_SCORE_COLUMNS, scored)]
    failures = [
        f"- {name} failed on {outcome.case.name}: {error}"
        for outcome in outcomes
        for name, error in outcome.failures.items()
    ]
    return "\n".join([*lines, "", *failures]).rstrip()


def as_json(device: Device, outcomes: list[Outcome], settings: dict[str, Any]) -> dict[str, Any]:
    """All times are in seconds. The `unit` of a case says if its figures are bytes instead."""
    cases = [
        {
            "name": outcome.case.name,
            "unit": outcome.case.unit,
            "ours": outcome.ours,
            "peers": dict(outcome.peers),
            "missing": outcome.missing,
            "failures": outcome.failures,
            "skipped": outcome.skipped,
            "ratio": outcome.ratio,
            "target": outcome.case.target,
            "met": outcome.is_met,
            "limit": outcome.limit[0] if outcome.limit else None,
            "bytes_moved": outcome.case.bytes_moved,
            "copy_seconds": outcome.copy_seconds,
            "fma_rate": outcome.fma_rate,
            "batches": outcome.batches,
            "scores": outcome.scores,
            "scores_as_well": outcome.scores_as_well,
        }
        for outcome in outcomes
    ]
    packages = versions(device.contestants.values())
    return {
        "device": device.name,
        "hardware": device.hardware(),
        "versions": packages,
        "settings": settings,
        "cases": cases,
    }
