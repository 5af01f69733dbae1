"""A model in a trace: how its input goes in, and how its output comes out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorkit.graph.trace import Value
from tensorkit.nn.data import require_finite
from tensorkit.nn.passes import Pass
from tensorkit.operators.lengths import checked_lengths, held, masked

if TYPE_CHECKING:
    from tensorkit.nn.layer import Layer

__all__ = ["Misfit", "check_input", "output_of", "series_input", "without_padding"]


class Misfit(ValueError):
    """An input does not suit what a layer was built for."""

    def __init__(self, layer: Any, shape: tuple[int, ...] = ()) -> None:
        super().__init__(layer if isinstance(layer, str) else _misfit(layer, shape))
        self.shape = shape


def _misfit(layer: Layer, shape: tuple[int, ...]) -> str:
    assert layer._input is not None
    expected = ", ".join(["batch", *map(str, layer._input.shape[1:])])
    return (
        f"{type(layer).__name__}: was built for inputs of shape ({expected}), but got {shape}; "
        "the batch axis is first and channels are last"
    )


def check_input(operation: str, model: Layer, x: Value, lengths: Value | None) -> Value | None:
    """Makes the program raise unless any `lengths` fit `x`, and its real steps are finite in the
    dtype in which `model` takes them. Gives the lengths as int32."""
    if lengths is not None:
        x = masked(x, lengths := checked_lengths(operation, lengths, x.shape))
    require_finite(operation, "x", x, x.node.dtype if model.keeps_dtype else model.dtype.name)
    return lengths


def series_input(run: Pass, x: Value, lengths: Value | None) -> Value:
    """`x`, with padding that does no harm, and with its checked lengths known to the pass."""
    return x if lengths is None else run.padding.declare(held(x, lengths), lengths)


def without_padding(run: Pass, output: Any) -> tuple[Any, Value | None]:
    """The output with zeros for padding, and its lengths if it has any."""
    lengths = run.padding.lengths(output)
    return output if lengths is None else masked(output, lengths), lengths


def output_of(model: Layer, x: Value) -> Value:
    try:
        result = model(x)
    except Misfit as error:
        if (
            model._input is None
            or error.shape == x.shape
            or x.shape[2:][-1:] == model._input.shape[2:][-1:]
        ):
            raise
        raise ValueError(f"{_misfit(model, tuple(x.shape))}. Within it, {error}") from None
    if not isinstance(result, Value) or result.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"{type(model).__name__}: a model must give one tensor with a row for each sample, "
            f"but for shape {tuple(x.shape)} it gave {result!r}"
        )
    return result
