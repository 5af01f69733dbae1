"""The process of one contestant: `python -m benchmarks.worker FOLDER`.

It reads `job.json` from the folder. Once its library has started, it makes `results.jsonl` there,
and adds a line after each case, so that a crash loses none of those before.
"""

from __future__ import annotations

import faulthandler
import json
import sys
import traceback
from pathlib import Path

from benchmarks.devices import DEVICES
from benchmarks.measure import Effort


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    device = DEVICES[job["device"]]
    cases = {case.name: case for case in device.cases(job["seed"])}
    faulthandler.enable()
    contestant, effort = job["contestant"], Effort(**job["effort"])
    measure, wait = device.start(contestant, effort)
    with (folder / "results.jsonl").open("w") as results:
        for name in job["cases"]:
            if device.seconds_a_case:
                faulthandler.dump_traceback_later(device.seconds_a_case, exit=True)
            try:
                if job["is_scoring"]:
                    record = {"scores": cases[name].score(contestant, effort)}
                else:
                    record = {"result": measure(cases[name])}
            except Exception as error:
                traceback.print_exc()
                record = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
            # After a fault in a kernel every call fails, this one included, which ends the process.
            wait()
            print(json.dumps(record), file=results, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
