"""`export_c`: traces a model's inference for one sample, and lowers it for C99."""

from __future__ import annotations

import contextvars
import os
import re
from typing import Any

import numpy as np

from tensorkit.core.arguments import integer
from tensorkit.core.dtypes import DTypeLike, computing_dtype, dtype_name
from tensorkit.core.errors import DTypeError
from tensorkit.core.files import write_whole
from tensorkit.core.spec import TensorSpec
from tensorkit.export.source import Inference, source_file
from tensorkit.graph.kinds import as_argument
from tensorkit.graph.lowering import Lowering
from tensorkit.graph.primitives import convert
from tensorkit.graph.trace import Trace
from tensorkit.kernels.operand import Operand, Storage, row_major
from tensorkit.kernels.target import C99, scheduling_for
from tensorkit.nn import Embedding, Layer, Standardize
from tensorkit.nn.parameter import read
from tensorkit.nn.prediction import inference

__all__ = ["export_c"]

# The exported code counts the elements of a sample in an int.
_MOST_ELEMENTS = 2**31 - 1


def export_c(
    model: Any,
    path: str | os.PathLike[str],
    *,
    name: str = "model",
    max_steps: int | None = None,
    dtype: DTypeLike = None,
) -> None:
    """Writes one C99 file that computes `model.predict`, and needs only the C library and libm.

    `model` is a built layer or a fitted estimator. The file defines `<name>_predict` and, for
    series of up to `max_steps`, `<name>_predict_series`. By default those have as many steps as the
    model was built for, and the inputs have the `dtype` that it was.
    """
    classes, model = getattr(model, "classes_", None), getattr(model, "model_", model)
    if not isinstance(model, Layer):
        raise DTypeError(f"export_c: needs a model or a fitted estimator, not {model!r}")
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)):
        raise ValueError(
            f"export_c: the name {name!r} begins the names in the C file, so it must be ASCII "
            "letters, digits and underscores, with a letter first"
        )
    model._require_built("export_c")
    sample = _sample(model, max_steps, dtype)
    has_tokens = any(isinstance(each, Embedding) for each in model.named_layers().values())
    is_series = sample.shape.rank > (1 if has_tokens or max_steps else 2)
    try:
        program = contextvars.Context().run(_lowered, model, sample, is_series)
    except ValueError as error:
        if max_steps or not is_series:
            raise ValueError(f"export_c: for inputs of {sample}, {error}") from error
        # It takes no lengths in Python either.
        program = contextvars.Context().run(_lowered, model, sample, False)
    texts = {"columns": model._columns, "classes": classes}
    lists = {role: list(map(str, each)) for role, each in texts.items() if each is not None}
    write_whole("export_c", path, source_file(name, program, lists).encode("ascii"))


def _sample(model: Layer, max_steps: Any, dtype: DTypeLike) -> TensorSpec:
    """A batch of one."""
    built_for = model._input
    assert built_for is not None
    shape = list(built_for.shape)
    if max_steps is not None:
        if len(shape) < 2:
            raise ValueError("export_c: max_steps is for series, but a sample is one number")
        shape[1] = integer(max_steps, "export_c", "max_steps", minimum=1)
    if dtype is None:
        dtype = built_for.dtype
        scalers = (x for x in model.named_layers().values() if isinstance(x, Standardize))
        # Measurements that happened to be whole numbers need not stay so.
        if dtype.kind in "iub" and any(x._input and x._input.dtype == dtype for x in scalers):
            dtype = np.promote_types(dtype, "float32")
    sample = TensorSpec(shape, computing_dtype(dtype_name(dtype, "export_c")))
    if not 0 < sample.size <= _MOST_ELEMENTS:
        raise ValueError(
            f"export_c: a sample of shape {tuple(shape[1:])} must have from 1 to "
            f"{_MOST_ELEMENTS:,} elements"
        )
    return sample


def _lowered(model: Layer, sample: TensorSpec, has_lengths: bool) -> Inference:
    trace = Trace()
    with scheduling_for(C99):
        with trace.active():
            specs = [sample, TensorSpec(1, "int32")][: 1 + has_lengths]
            inputs = [trace.argument(each) for each in specs]
            state = {x: trace.lift(read(x.view), "export_c") for x in model._tensors().values()}
            output, *counts = inference(model, state, *inputs)
            output = convert(output, computing_dtype(output.node.dtype))
            results = [output.node, *(convert(each, "int32").node for each in counts)]
        first = len(trace.arguments)
        operands = [
            Operand(Storage(i, is_writable=i >= first), x.dtype, x.shape, row_major(x.shape))
            for i, x in enumerate([*trace.arguments, *results])
        ]
        launches = Lowering(results, trace.checks, operands[:first], operands[first:]).launches
    tensors = [read(as_argument(each, "export_c")) for each, _ in trace.captured.values()]
    output_spec = TensorSpec(results[0].shape, results[0].dtype)
    return Inference(launches, sample, has_lengths, tensors, output_spec)
