"""The text of an exported file: its declarations, tensors, kernels and entry points."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.dtypes import HALVES, dtype_name
from tensorkit.core.spec import TensorSpec
from tensorkit.kernels.c.program import CProgram
from tensorkit.kernels.c.render import PRELUDE
from tensorkit.kernels.c.writer import stored_type
from tensorkit.kernels.kernel import Launch

__all__ = ["Inference", "source_file"]

# In bytes. A larger workspace comes from malloc.
_STACK_WORKSPACE = 32 * 1024
# C has no negative literals, so the least number needs two steps.
_SPELLINGS = {
    "nan": "NAN",
    "inf": "INFINITY",
    "-inf": "-INFINITY",
    f"{-(2**63)}": f"{1 - 2**63} - 1",
}

_FILE = Template("""\
/* A model exported by tensorkit. Compile it as C99 or later, and link it with libm.
 *
 * For the declarations alone, define ${NAME}_HEADER and include this file.
 * Any thread may call the functions. A call needs about $stack KiB of stack$heap.
 */
#ifndef ${NAME}_DECLARED
#define ${NAME}_DECLARED
#include <stddef.h>
#ifdef __cplusplus
extern "C" {
#endif

/* One sample has shape $input_shape, and its output $output_shape. The last axis runs fastest. */
typedef $input_type ${name}_input;
typedef $output_type ${name}_output;
enum { ${NAME}_INPUTS = $inputs, ${NAME}_OUTPUTS = $outputs };

/* What the functions return. The model refuses what it would in Python: an input that is not
 * finite, an index out of range, or a series that is too short for it. */
enum { ${NAME}_OK, ${NAME}_REFUSED, ${NAME}_BAD_STEPS, ${NAME}_NO_MEMORY };

/* From `rows` samples in x to their outputs in y, which must not overlap it. It stops at the
 * first sample that is refused. */
int ${name}_predict(const ${name}_input *x, size_t rows, ${name}_output *y);
$declarations
#ifdef __cplusplus
}
#endif
#endif

#ifndef ${NAME}_HEADER
#include <stdlib.h>
$prelude
#ifdef __GNUC__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#endif

$definitions

typedef struct {
  $members
} ${name}_workspace;

static int ${name}_run(${name}_workspace *work, const ${name}_input *x, const int *steps,
    ${name}_output *y, int *y_steps) {
  (void)work, (void)x, (void)steps, (void)y, (void)y_steps;
$calls
  return ${NAME}_OK;
}

int ${name}_predict(const ${name}_input *x, size_t rows, ${name}_output *y) {
  int steps = $steps, y_steps, status = ${NAME}_OK;
  $acquire
  for (; rows && !status; --rows, x += ${NAME}_INPUTS, y += ${NAME}_OUTPUTS)
    status = ${name}_run(work, x, &steps, y, &y_steps);
  ${release}return status;
}
$series
#ifdef __GNUC__
#pragma GCC diagnostic pop
#endif
#endif
""")

_SERIES_HEAD = (
    "int ${name}_predict_series(const ${name}_input *x, int steps, ${name}_output *y, int *y_steps)"
)
_SERIES_DECLARATION = Template(f"""
/* For one series of 1 to ${{NAME}}_MAX_STEPS steps. y has room for ${{NAME}}_OUTPUTS numbers.
 * If the output is a series too, zeros follow it, and its length goes to y_steps, which may be
 * NULL. Any other output has length 1. */
enum {{ ${{NAME}}_MAX_STEPS = $steps }};
{_SERIES_HEAD};
""")
_SERIES_DEFINITION = Template(f"""
{_SERIES_HEAD} {{
  if (steps < 1 || steps > ${{NAME}}_MAX_STEPS) return ${{NAME}}_BAD_STEPS;
  size_t given = (size_t)steps * (${{NAME}}_INPUTS / ${{NAME}}_MAX_STEPS) * sizeof *x;
  int found = 1;
  $acquire
  memcpy(work->padded, x, given);
  memset((char *)work->padded + given, 0, sizeof work->padded - given);
  int status = ${{name}}_run(work, work->padded, &steps, y, &found);
  if (y_steps && !status) *y_steps = found;
  ${{release}}return status;
}}
""")
_ON_STACK = Template("${name}_workspace work[1];")
_ON_HEAP = Template("""\
${name}_workspace *work = (${name}_workspace *)malloc(sizeof *work);
  if (!work) return ${NAME}_NO_MEMORY;""")


@dataclass(frozen=True)
class Inference:
    """The arguments of `launches` are a `sample`, its length if it `has_lengths`, and `tensors`;
    then the `output`, and its length if it is a series."""

    launches: Sequence[Launch]
    sample: TensorSpec
    has_lengths: bool
    tensors: Sequence[Array]
    output: TensorSpec


def source_file(name: str, inference: Inference, lists: Mapping[str, Sequence[str]]) -> str:
    """`name` is an identifier. Each of `lists` becomes an array of strings."""
    sample, output, has_lengths = inference.sample, inference.output, inference.has_lengths
    tensors = {f"{name}_tensor{i}": each for i, each in enumerate(inference.tensors)}
    arguments = ["x", *["steps"] * has_lengths, *tensors, "y", "y_steps"]
    program = CProgram(name, inference.launches, arguments, f"{name.upper()}_REFUSED")
    used = set(re.findall(r"\w+", program.calls))
    members = program.members + [f"{name}_input padded[{sample.size}];"] * has_lengths
    nbytes = program.workspace_bytes + sample.nbytes * has_lengths
    is_large = nbytes > _STACK_WORKSPACE

    fields = {"name": name, "NAME": name.upper(), "steps": sample.shape[has_lengths]}
    fields["acquire"] = (_ON_HEAP if is_large else _ON_STACK).substitute(fields)
    fields["release"] = "free(work);\n  " * is_large
    heads = {role: f"const char *const {name}_{role}[{len(x)}]" for role, x in lists.items()}
    definitions = [
        *(_array(heads[role], list(map(_string, each))) for role, each in lists.items()),
        *(_tensor(own, each) for own, each in tensors.items() if own in used),
        *program.functions,
    ]
    return _FILE.substitute(
        fields,
        stack=1 + (program.stack_bytes + nbytes * (not is_large)) // 1024,
        heap=f", and {1 + nbytes // 1024} KiB from malloc" * is_large,
        input_shape=tuple(sample.shape[1:]),
        output_shape=tuple(output.shape[1:]),
        input_type=stored_type(sample.dtype_name),
        output_type=stored_type(output.dtype_name),
        inputs=sample.size,
        outputs=output.size,
        declarations=_SERIES_DECLARATION.substitute(fields) * has_lengths
        + "".join(
            f"\n/* The {role} in order, as UTF-8. */\nextern {heads[role]};\n" for role in lists
        ),
        prelude=PRELUDE,
        definitions="\n\n".join(definitions),
        members="\n  ".join(members or ["char unused;"]),
        calls=program.calls,
        series=_SERIES_DEFINITION.substitute(fields) * has_lengths,
    )


def _string(text: str) -> str:
    """A literal in which no character can mean anything to C, as `"`, `\\` and `??/` would."""
    data = text.encode("utf-8", "backslashreplace")
    return '"' + re.sub(rb"[^\w .-]", lambda byte: b"\\%03o" % byte[0][0], data).decode() + '"'


def _array(head: str, items: Iterable[str]) -> str:
    rest = iter(items)
    rows = iter(lambda: ", ".join(itertools.islice(rest, 6)), "")
    return "\n".join([f"{head} = {{", *(f"  {row}," for row in rows), "};"])


def _shortest(number: Any) -> str:
    """Whatever NumPy's print options are."""
    return np.format_float_scientific(number) if isinstance(number, np.floating) else str(number)


def _tensor(name: str, array: Array) -> str:
    dtype = dtype_name(array.dtype)
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).ravel()
    if dtype in HALVES or dtype == "bool":
        flat = flat.view(f"u{flat.itemsize}")
    suffix = "f" * (dtype == "float32")
    items = (_SPELLINGS.get(text) or text + suffix for text in map(_shortest, flat))
    head = f"static const {stored_type(dtype)} {name}[{max(flat.size, 1)}]"
    return _array(head, items if flat.size else ["0"])
