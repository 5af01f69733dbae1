"""The loop of `fit`: when it stops, and which weights it ends with."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkit.nn.history import History
from tensorkit.nn.objective import Objective
from tensorkit.nn.optimizer import Clock, Epoch, Stop
from tensorkit.nn.parameter import Snapshot, Store
from tensorkit.nn.progress import Progress

__all__ = ["run_epochs"]


def run_epochs(
    objective: Objective,
    memory: Store,
    clock: Clock,
    history: History,
    *,
    epoch: Epoch,
    validate: Callable[[], float] | None,
    epochs: int,
    patience: int | None,
    bar: Progress | None,
) -> str:
    """Fills `history`, and gives the reason for stopping. An epoch that does not finish well is
    undone, in the weights, the optimizer's `memory` and the `clock`."""
    last = Snapshot(weights := objective.store, memory)
    best, lowest = Snapshot(weights) if patience else Snapshot(), math.inf
    try:
        for number in range(epochs):
            steps = clock.steps
            if number:
                last.take()
            try:
                losses = [epoch(bar.advance if bar else None)]
                losses += [validate()] if validate else []
                if not (math.isfinite(sum(losses)) and objective.is_finite()):
                    raise Stop("diverged")
            except BaseException:
                clock.steps = steps
                last.restore()
                raise
            clock.epochs += 1
            history.loss.append(losses[0])
            history.validation_loss += losses[1:]
            if bar:
                bar.finish_epoch(history)
            if patience and losses[-1] < lowest:
                history.best_epoch, lowest = number, losses[-1]
                best.take()
            elif patience and number - (history.best_epoch or 0) >= patience:
                return "patience"
    except Stop as stop:
        return str(stop)
    finally:
        best.restore()
    return "epochs"
