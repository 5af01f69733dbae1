"""The table that `Layer.summary` gives."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkit.nn.rehearsal import rehearse

if TYPE_CHECKING:
    from tensorkit.nn.layer import Layer

__all__ = ["summarize"]


def summarize(model: Layer) -> str:
    """Before the model is built, it has only the layers."""
    visits = {} if model._input is None else rehearse(model, model._input).visits
    rows = [("Name", "Layer", "Output", "Parameters")]
    for name, layer in model.named_layers().items():
        is_container = len(layer.named_layers()) > 1
        shape = count = "?"
        if layer in visits and (output := visits[layer].output):
            shape = f"({', '.join(['batch', *map(str, output.shape)])})"
            count = f"{sum(x.spec.size for x in layer._parameters.values() if x.is_trained):,}"
        if name or layer._parameters or not is_container:
            rows.append((name, type(layer).__name__ if is_container else repr(layer), shape, count))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    ]
    if model._input is None:
        return "\n".join([*lines, "Not built yet: the sizes come from the first data."])
    total = sum(each.size for each in model.parameters().values())
    nbytes = sum(each.spec.nbytes for each in model._tensors().values())
    return "\n".join(
        [*lines, f"{total:,} parameters of {model.dtype}; {nbytes:,} bytes on {model.device}"]
    )
