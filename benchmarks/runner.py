"""Gives each contestant its turn, round after round, and gathers the times of each case."""

from __future__ import annotations

import json
import math
import operator
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from benchmarks.case import OURS, Case
from benchmarks.contestants import core_count, environment
from benchmarks.devices import LIMITS, Device
from benchmarks.measure import Effort
from benchmarks.shared import sharing

__all__ = ["Outcome", "TurnError", "run"]

_ROOT = Path(__file__).resolve().parent.parent
_WORKER = sys.executable, "-m", "benchmarks.worker"
_SCORES = "scores"
# Times move by up to a half between rounds, so a peer that is this far behind cannot come first.
_OUT_OF_REACH = 2
_TINY_BYTES, _CALL_SECONDS = 64 << 10, 1e-6


class TurnError(Exception):
    """A contestant's process could not start its work, as when it finds no GPU."""


@dataclass
class Outcome:
    """All that was measured for a case. Its dicts are keyed by contestant, threads and variant.

    A figure is `None` if what it needs was not measured. `failures` says what went wrong for whom.
    """

    case: Case
    batches: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    copy_times: list[float] = field(default_factory=list)
    fma_rates: list[float] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    scores: dict[str, list[float]] = field(default_factory=dict)

    def add(self, label: str, record: dict[str, Any]) -> None:
        """Takes in what a worker wrote about the case."""
        if "error" in record:
            self.failures[label] = record["error"]
        elif "scores" in record:
            for variant, scores in record["scores"].items():
                self.scores[f"{label} {variant}".strip()] = scores
        elif label == LIMITS:
            self.copy_times += record["result"].get("copy_seconds", [])
            self.fma_rates += record["result"].get("fma_rate", [])
        else:
            for variant, times in record["result"].items():
                self.batches[f"{label} {variant}".strip()] += times

    @property
    def ours(self) -> float | None:
        """A failure in any round voids the others."""
        return None if OURS in self.failures else median(self.batches[OURS])

    @property
    def peers(self) -> list[tuple[str, float]]:
        """Each peer's median time, the fastest first."""
        times = [(label, median(each)) for label, each in self.batches.items() if label != OURS]
        return sorted(times, key=lambda pair: pair[1])

    @property
    def ratio(self) -> float | None:
        return self.peers[0][1] / self.ours if self.peers and self.ours else None

    def is_out_of_reach(self, label: str) -> bool:
        """Whether a peer's best batch is so far behind the fastest that it need not run again."""
        own = [
            min(each) for name, each in self.batches.items() if f"{name} ".startswith(f"{label} ")
        ]
        peers = self.peers
        return label != OURS and bool(own) and min(own) > _OUT_OF_REACH * peers[0][1]

    @property
    def is_behind_by_call_cost(self) -> bool:
        """Whether NumPy alone is faster, on tiny arrays and by no more than a call costs."""
        ahead = [(label, time) for label, time in self.peers if time < (self.ours or 0)]
        return (
            bool(ahead)
            and self.case.bytes_moved <= _TINY_BYTES
            and all(x.startswith("NumPy") and self.ours - time < _CALL_SECONDS for x, time in ahead)
        )

    @property
    def score_lead(self) -> tuple[float, float] | None:
        """Our mean score less the best peer's, and the standard error of that paired difference."""
        peers = [scores for label, scores in self.scores.items() if label != OURS]
        if OURS not in self.scores or not peers:
            return None
        pairs = zip(self.scores[OURS], max(peers, key=fmean), strict=True)
        leads = [ours - theirs for ours, theirs in pairs]
        return fmean(leads), stdev(leads) / math.sqrt(len(leads))

    @property
    def scores_as_well(self) -> bool | None:
        """Whether we are at most two standard errors behind the best peer."""
        lead = self.score_lead
        return None if lead is None else lead[0] >= -2 * lead[1]

    @property
    def copy_seconds(self) -> float | None:
        """Of the best round, so that a disturbed one cannot make a target easier."""
        return min(self.copy_times, default=None)

    @property
    def fma_rate(self) -> float | None:
        return max(self.fma_rates, default=None)

    @property
    def copy_share(self) -> float | None:
        return self.copy_seconds / self.ours if self.copy_seconds and self.ours else None

    @property
    def limit(self) -> tuple[float, str] | None:
        """The least time that the machine allows, and what sets it."""
        limits = [(self.copy_seconds, "copy")] if self.copy_seconds else []
        if self.fma_rate and self.case.flops:
            limits.append((self.case.flops / self.fma_rate, "FMA"))
        return max(limits, default=None)

    @property
    def is_met(self) -> bool | None:
        """`None` without a target, and where something that did not run could change the answer."""
        case = self.case
        if case.target is None:
            return None
        if self.ours is None:
            return False
        if self.ratio is not None and self.ratio < case.target:
            answers = [False]
        else:
            is_partial = self.missing or self.skipped or self.failures.keys() - {LIMITS}
            answers = [None if is_partial else True]
        if case.copy_share is not None:
            answers.append(self.copy_share and self.copy_share >= case.copy_share)
        return (min if case.needs_both else max)(answers, key=[False, None, True].index)


def run(
    device: Device,
    cases: list[Case],
    peers: list[str],
    *,
    seed: int | None,
    effort: Effort,
    rounds: int,
) -> list[Outcome]:
    """One process at a time. Each round starts new ones, so that drift is spread over them all."""
    invited = {OURS, *peers}
    missing = {name for name, each in device.contestants.items() if not each.is_installed}
    outcomes = {
        case.name: Outcome(case, skipped=[name for name in case.entries if name not in invited])
        for case in cases
    }
    turns = [
        (name, threads, [case.name for case in cases if name in case.entries])
        for name, contestant in device.contestants.items()
        if name in invited
        for threads in contestant.thread_settings
        if threads in (None, 1) or not effort.is_one_thread
    ]
    turns = [(LIMITS, None, list(outcomes)), *(turn for turn in turns if turn[2])]
    settings = {"device": device.name, "seed": seed, "effort": asdict(effort)}

    def take(stage: str, contestant: str, threads: int | None, names: list[str]) -> None:
        label = contestant if threads is None else f"{contestant} [{threads}]"
        if stage != _SCORES:
            names = [name for name in names if not outcomes[name].is_out_of_reach(label)]
        if contestant in missing or not names:
            return
        variables = environment(device.name, 1 if effort.is_one_thread else threads) | sharing(
            folder, threads
        )
        job = {"contestant": contestant, "is_scoring": stage == _SCORES, **settings}
        start, count = time.perf_counter(), len(names)
        try:
            # A process that dies costs one case, and a new one takes the rest.
            while names:
                records = _take_turn(job | {"cases": names}, variables)
                for name, record in zip(names, records, strict=False):
                    outcomes[name].add(label, record)
                names = names[len(records) :]
        except TurnError as error:
            if contestant in (LIMITS, OURS):
                raise
            print(error, file=sys.stderr)
            missing.add(contestant)
        seconds = time.perf_counter() - start
        print(f"{stage}: {label}, {count} of the cases, {seconds:.0f} s", file=sys.stderr)

    with tempfile.TemporaryDirectory(prefix="tensorkit-benchmark-") as folder:
        for number, turn in product(range(1, rounds + 1), turns):
            take(f"round {number} of {rounds}", *turn)
        # Scores take many fits and are not timed, so they are found once, on a core for each case.
        scorings = [
            partial(take, _SCORES, name, threads, [case])
            for name, threads, names in turns[1:]
            for case in names
            if threads in (None, 1) and outcomes[case].case.score
        ]
        with ThreadPoolExecutor(1 if effort.is_one_thread else core_count()) as pool:
            list(pool.map(operator.call, scorings))
    for outcome in outcomes.values():
        outcome.missing = [name for name in outcome.case.entries if name in missing]
    return list(outcomes.values())


def _take_turn(job: dict[str, Any], variables: dict[str, str]) -> list[dict[str, Any]]:
    """A record for each case, up to and including any during which the process died."""
    with tempfile.TemporaryDirectory(prefix="tensorkit-benchmark-") as folder:
        Path(folder, "job.json").write_text(json.dumps(job))
        process = subprocess.run(
            [*_WORKER, folder],
            cwd=_ROOT,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if not (file := Path(folder, "results.jsonl")).exists():
            raise TurnError(f"{process.stdout}{job['contestant']} could not start")
        records = [json.loads(line) for line in file.read_text().splitlines()]
    if len(records) < len(job["cases"]):
        records.append({"error": f"its process ended with status {process.returncode}"})
    if process.returncode or any("error" in record for record in records):
        print(process.stdout, end="", file=sys.stderr)
    return records
