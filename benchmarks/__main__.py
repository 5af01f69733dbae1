"""Times tensorkit beside its peers and prints one Markdown table."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import chart
from benchmarks.case import OURS, Case
from benchmarks.devices import DEVICES
from benchmarks.report import as_json, as_markdown
from benchmarks.rows import ON_REQUEST
from benchmarks.rows.estimators import AIRFOIL
from benchmarks.rows.transcendental import is_extra
from benchmarks.runner import TurnError, run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "filters",
        nargs="*",
        metavar="FILTER",
        help="run the cases whose name holds every word of any filter, as in 'exp float32 1e5' or "
        f"fused; these groups run only if a filter names them: {', '.join(ON_REQUEST)}",
    )
    add("--device", choices=DEVICES, default="cpu", help="which table to print (default cpu)")
    add("--list", action="store_true", help="print the names of the selected cases and stop")
    add("--quick", action="store_true", help="one short round; with no filter, a few cases a group")
    rounds = ", ".join(f"{device.rounds} on {name}" for name, device in DEVICES.items())
    add("--rounds", type=int, metavar="N", help=f"turns of each contestant (default {rounds})")
    add("--seed", type=int, metavar="N", help="draw odd shapes and other splits from this seed")
    add("--all-functions", action="store_true", help="every transcendental, not the usual six")
    peers = sorted({name for device in DEVICES.values() for name in device.contestants} - {OURS})
    add("--peers", nargs="*", choices=peers, help="run only these peers, or none")
    add("--all-peers", action="store_true", help="show the time of every contestant")
    add("--sort", action="store_true", help="order the rows by ratio, the worst first")
    add("--behind", action="store_true", help="print only the rows under 1x, and count the rest")
    add(
        "--one-thread",
        action="store_true",
        help="run every contestant on one thread and time it by CPU time, for a busy machine",
    )
    add("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    add(
        "--chart",
        type=Path,
        metavar="FILE",
        help="also draw the headline cases as SVG; with no filter, run only those",
    )
    add("--load", type=Path, metavar="FILE", help="run nothing, and --chart this file of --json")
    add(
        "--airfoil",
        type=Path,
        metavar="FILE",
        help="add an estimator's case on UCI's Airfoil Self-Noise, from a table with a header "
        "line, ';' between its columns and the target last",
    )
    return parser


def _is_selected(case: Case, options: argparse.Namespace) -> bool:
    if is_extra(case) and not options.all_functions:
        return False
    if options.chart and not options.filters:
        return case.name in chart.HEADLINES
    if not options.filters:
        return case.is_quick if options.quick else case.group not in ON_REQUEST
    return any(
        all(word in case.name.lower() for word in words)
        and (case.group not in ON_REQUEST or set(case.group.split()) <= set(words))
        for words in (text.lower().split() for text in options.filters)
    )


def _check_files(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Before the run, which may be long."""
    for name in ("json", "chart"):
        if (file := getattr(options, name)) and not file.parent.is_dir():
            parser.error(f"--{name}: there is no folder {file.parent}")
    for name in ("load", "airfoil"):
        if (file := getattr(options, name)) and not file.is_file():
            parser.error(f"--{name}: there is no file {file}")
    if options.load and not options.chart:
        parser.error("--load needs --chart")
    if options.chart and (options.seed is not None or options.device != "cpu"):
        parser.error("--chart: its cases are those of the CPU, with no --seed")


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    _check_files(parser, options)
    if options.load:
        try:
            chart.draw(json.loads(options.load.read_text()), options.chart)
        except ValueError as error:
            parser.error(f"--load: {options.load}: {error}")
        except (KeyError, TypeError):
            parser.error(f"--load: {options.load} is not a file that --json wrote")
        return
    if options.airfoil:
        os.environ[AIRFOIL] = str(options.airfoil.resolve())
    device = DEVICES[options.device]
    rounds = (1 if options.quick else device.rounds) if options.rounds is None else options.rounds
    if rounds < 1:
        parser.error(f"--rounds must be at least 1, not {rounds}")
    if options.one_thread and options.device != "cpu":
        parser.error("--one-thread: CPU time says nothing about a GPU")
    peers = list(device.contestants) if options.peers is None else options.peers
    if absent := [name for name in peers if name not in device.contestants]:
        parser.error(f"--peers: {absent[0]} is not in the table of {device.name}")
    cases = [case for case in device.cases(options.seed) if _is_selected(case, options)]
    if not cases:
        parser.error(f"no case matches {options.filters}; see --list and --all-functions")
    if options.chart and not any(case.name in chart.HEADLINES for case in cases):
        parser.error(f"--chart: none of its cases matches {options.filters}")
    if options.list:
        print("\n".join(case.name for case in cases))
        return
    effort = device.quick_effort if options.quick else device.effort
    effort = replace(effort, is_one_thread=options.one_thread)
    try:
        outcomes = run(device, cases, peers, seed=options.seed, effort=effort, rounds=rounds)
    except TurnError as error:
        sys.exit(str(error))
    settings = {"rounds": rounds, "batches a round": effort.batches, "seed": options.seed}
    settings["threads"] = "1 (CPU time)" if options.one_thread else None
    settings["TENSORKIT_TARGET"] = os.environ.get("TENSORKIT_TARGET") or None
    if options.sort:
        outcomes.sort(key=lambda each: (not each.failures, each.ratio or math.inf))
    print(
        as_markdown(
            device, outcomes, settings, all_peers=options.all_peers, only_behind=options.behind
        )
    )
    results = as_json(device, outcomes, settings)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    if options.chart:
        chart.draw(results, options.chart)
    if any(outcome.failures for outcome in outcomes):
        sys.exit(1)


if __name__ == "__main__":
    main()
