"""`History`: what one call of `fit` did."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

__all__ = ["History"]


@dataclass(repr=False)
class History:
    """Each finished epoch's mean `loss`, and its `validation_loss` if there was validation data.

    `reason` is why it stopped: "epochs", "patience", "converged", "stalled", "diverged" or
    "interrupted". With `patience`, `best_epoch` is the index of the epoch whose weights were kept.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    reason: str = "interrupted"
    best_epoch: int | None = None

    @property
    def epochs(self) -> int:
        return len(self.loss)

    def __repr__(self) -> str:
        curves = {"loss": self.loss, "validation_loss": self.validation_loss}
        last = "".join(f", {name}={values[-1]:.4g}" for name, values in curves.items() if values)
        return f"History(epochs={self.epochs}{last}, reason={self.reason!r})"

    def plot(self, axes: Any = None) -> Any:
        """Draws the losses on matplotlib's `axes`, or on new ones, and gives the axes."""
        if axes is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError(
                    "plot: needs matplotlib; install it with `pip install matplotlib`, or install "
                    "tensorkit with its extra 'plot'"
                ) from error
            axes = pyplot.subplots()[1]
        for label, values in (("training", self.loss), ("validation", self.validation_loss)):
            if values:
                marker = "o" if len(values) == 1 else None
                axes.plot(range(1, len(values) + 1), values, label=label, marker=marker)
        if self.best_epoch is not None:
            axes.axvline(self.best_epoch + 1, color="grey", linestyle=":", label="kept")
        losses = self.loss + self.validation_loss
        is_wide = losses and max(losses) > 10 * min(losses) > 0
        axes.set(xlabel="epoch", ylabel="loss", yscale="log" if is_wide else "linear")
        axes.locator_params(axis="x", integer=True)
        if losses:
            axes.legend()
        return axes
