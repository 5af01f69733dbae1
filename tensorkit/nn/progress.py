"""The progress bar of `fit`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorkit.nn.history import History

__all__ = ["Progress", "progress_bar"]

_FORMAT = "{percentage:3.0f}%|{bar}| epoch {n:.0f}/{total} [{elapsed}<{remaining}{postfix}]"


class Progress:
    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def advance(self, share: float) -> None:
        self._bar.update(min(share, self._bar.total - self._bar.n))

    def finish_epoch(self, history: History) -> None:
        text = f"loss {history.loss[-1]:.4g}"
        if history.validation_loss:
            text += f", validation {history.validation_loss[-1]:.4g}"
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(history.epochs - self._bar.n)


@contextmanager
def progress_bar(epochs: int, is_wanted: bool) -> Iterator[Progress | None]:
    """A bar on a terminal or in a notebook. Elsewhere there is none, and tqdm is not imported."""
    is_seen = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
    if not (is_wanted and is_seen and epochs):
        yield None
        return
    from tqdm import tqdm

    with tqdm(total=epochs, bar_format=_FORMAT, miniters=0) as bar:
        yield Progress(bar)
