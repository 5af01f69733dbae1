"""The leading layers of a model whose output `fit` computes once, rather than in every epoch."""

from __future__ import annotations

from dataclasses import replace

from tensorkit.core.spec import TensorSpec
from tensorkit.nn.batches import Rows
from tensorkit.nn.data import Samples
from tensorkit.nn.layer import Layer
from tensorkit.nn.layers import Sequential
from tensorkit.nn.prediction import Predictor
from tensorkit.nn.rehearsal import rehearse

__all__ = ["MAX_PRECOMPUTED_BYTES", "precomputed", "with_features"]

# For the training data, and again for the validation data.
MAX_PRECOMPUTED_BYTES = 512 << 20


def precomputed(model: Layer, samples: Samples) -> Samples:
    """The samples after the longest run of layers that read no trained parameter, act alike in and
    outside training, keep the samples apart, and give no more than the limit."""
    if type(model) is not Sequential or any(x.is_trained for x in model[0]._tensors().values()):
        return samples
    x = samples.x
    visits = rehearse(model, TensorSpec((2, *x.shape[1:]), x.dtype)).visits
    count = next((i for i, each in enumerate(model.layers) if not visits[each].is_fixed), 0)
    for skipped in range(count, 0, -1):
        if model[skipped - 1]._only_rearranges:
            continue
        front = model[:skipped]
        if x.shape[0] * rehearse(front, x).output.nbytes <= MAX_PRECOMPUTED_BYTES:
            features, lengths = Predictor(front).outputs(x, samples.lengths)
            return replace(samples, x=features, lengths=lengths, skipped=skipped)
    return samples


def with_features(model: Layer, rows: Rows, held: Rows | None) -> tuple[Rows, Rows | None]:
    """Both with what the model's fixed layers make of their inputs, which they may share."""
    features = precomputed(model, rows.samples)
    if held and held.samples.x is rows.samples.x and held.samples.lengths is rows.samples.lengths:
        own = replace(features, y=held.samples.y, weights=held.samples.weights)
        return Rows(features, rows.indices), Rows(own, held.indices)
    return Rows(features, rows.indices), held and Rows(
        precomputed(model, held.samples), held.indices
    )
