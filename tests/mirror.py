"""Makes calls on host arrays run on the GPU, so that one test serves both devices.

The memory around each array goes along, at the same alignment and with the same overlaps, and comes
back afterwards. So tests of strides, aliasing and guards keep their meaning.
"""

import ctypes

import numpy as np
from numpy.lib.array_utils import byte_bounds

import tensorkit as tk
from tensorkit.core import storage
from tensorkit.core.nesting import flatten, map_nested
from tensorkit.core.views import unwrap, wrap
from tensorkit.graph.kinds import as_argument, is_tensor, kind_of
from tensorkit.graph.trace import current_trace

# An input that is larger is not fetched to see whether a kernel wrote to it.
_LARGEST_WATCHED = 1 << 16


def _root(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class _Span:
    """Host bytes that hold some of a call's arrays, and their copy on the GPU."""

    def __init__(self, low, high):
        self.low, self.high = low, high
        self.host = np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8)
        self.device = storage.allocate([high - low + 256], "uint8", "cuda")[low % 256 :]
        self.device = self.device[: high - low]
        storage.copy_bytes(self.device, self.host)

    def holds(self, array):
        return array.size and self.low <= array.ctypes.data < self.high


def _spans(arrays):
    merged = []
    for low, high in sorted(
        byte_bounds(x) for each in arrays for x in (each, _root(each)) if each.size
    ):
        if merged and low < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], high)
        else:
            merged.append([low, high])
    return [_Span(*each) for each in merged]


def _host_arrays(leaves):
    """By `id`; or nothing if one of them is on the GPU already, or is of a sort that cannot be."""
    tensors = [each for each in leaves if is_tensor(each) and not isinstance(each, np.generic)]
    try:
        arrays = {id(each): unwrap(as_argument(each, "mirror")) for each in tensors}
    except (TypeError, ValueError):
        return {}
    is_plain = all(
        type(x) is np.ndarray and x.dtype.name in tk.DTYPES and x.dtype.isnative and x.flags.aligned
        for x in arrays.values()
    )
    return arrays if is_plain else {}


def mirrored_call(self, *inputs, out=None, **options):
    """Stands for `Function.__call__`."""
    given, outs = flatten(inputs)[0], flatten(out)[0]
    arrays = {} if current_trace.get() is not None else _host_arrays(given + outs)
    if not arrays:
        return self._dispatch(*inputs, out=out, **options)
    spans = _spans(arrays.values())

    def on_gpu(leaf):
        if (array := arrays.get(id(leaf))) is None:
            return leaf
        if array.size:
            span = next(each for each in spans if each.holds(array))
            layout = array.shape, array.dtype, array.ctypes.data - span.low, array.strides
            twin = storage.window(span.device, *layout)
        else:
            twin = storage.allocate(array.shape, array.dtype.name, "cuda")
        twin.flags.writeable = array.flags.writeable
        return wrap(twin)

    try:
        moved_inputs, moved_out = map_nested(on_gpu, (inputs, out))
        results = self._dispatch(*moved_inputs, out=moved_out, **options)
    finally:
        written = [arrays[id(each)] for each in outs if id(each) in arrays]
        for span in spans:
            held = [each for each in arrays.values() if span.holds(each)]
            is_wanted = span.host.size <= _LARGEST_WATCHED or any(map(span.holds, written))
            if is_wanted and any(each.flags.writeable for each in held):
                storage.copy_bytes(span.host, span.device)
    if out is not None:
        assert results is moved_out
        return out
    assert all(each.device == "cuda" for each in flatten(results)[0])
    kind = kind_of([each for each in given if id(each) in arrays])
    return map_nested(lambda each: kind.wrap(each.to("cpu").numpy()), results)
