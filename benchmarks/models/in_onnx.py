"""The network as an ONNX graph, run by ONNX Runtime."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.case import Run
from benchmarks.models.network import Network

__all__ = ["predictors"]


def _serialized(network: Network, rows: int) -> bytes:
    weights, nodes, name = network.initial_weights(), [], "x"
    for index in range(0, len(weights), 2):
        if index:
            nodes.append(helper.make_node(network.activation.title(), [name], [f"a{index}"]))
            name = f"a{index}"
        nodes.append(helper.make_node("Gemm", [name, f"w{index}", f"w{index + 1}"], [f"z{index}"]))
        name = f"z{index}"
    ends = [
        [helper.make_tensor_value_info(end, TensorProto.FLOAT, (rows, width))]
        for end, width in (("x", network.widths[0]), (name, network.widths[-1]))
    ]
    constants = [numpy_helper.from_array(each, f"w{index}") for index, each in enumerate(weights)]
    graph = helper.make_graph(nodes, "network", *ends, constants)
    # Old versions, since the runtime may not know the newest that `onnx` writes.
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()


def predictors(network: Network, x: np.ndarray, _: str) -> Iterator[Run]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    model = _serialized(network, len(x))
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names, feed = [session.get_outputs()[0].name], {"x": x}
    yield Run(lambda: session.run(names, feed)[0])
    out, binding = np.empty((len(x), network.widths[-1]), np.float32), session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output(names[0], "cpu", 0, out.dtype, out.shape, out.ctypes.data)
    yield Run(lambda: session.run_with_iobinding(binding), "bound", out)
