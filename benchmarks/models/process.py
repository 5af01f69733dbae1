"""A process that trains a network and ends: `python -m benchmarks.models.process FOLDER`.

It reads `job.pickle` from the folder, and writes the weights and its peak memory to `done.pickle`.
"""

from __future__ import annotations

import pickle
import resource
import sys
from pathlib import Path

from benchmarks.models import library


def _peak_bytes() -> int:
    """On Linux `getrusage` would count the memory that the parent had when it forked."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def main(folder: Path) -> None:
    contestant, arguments, epochs = pickle.loads((folder / "job.pickle").read_bytes())
    learner = library(contestant).Learner(*arguments)
    learner.fit(epochs, shuffle=True)
    (folder / "done.pickle").write_bytes(pickle.dumps((learner.weights(), _peak_bytes())))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
