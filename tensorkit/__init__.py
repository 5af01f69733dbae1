"""A layered tensor framework for small models, compiled at run time.

Each name is imported when it is first used, so that alignment, hashing and `Shape` load neither
NumPy nor LLVM. `__init__.pyi` lists the same names for type checkers.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "core.alignment": (
        "ALIGN_BYTES ALIGN_ELEMENTS align_up get_aligned_bytes get_aligned_size is_aligned"
    ),
    "core.backend": "Backend get_device",
    "core.buffer": "Buffer",
    "core.devices": "CUBLAS_COMPUTE_DTYPE CUDA_REDUCTION_DTYPE",
    "core.dtypes": "DTYPES to_int to_type",
    "core.errors": "BoundsError DTypeError RangeError",
    "core.hashing": "hash_combine",
    "core.shape": "MAX_RANK Shape",
    "core.shape_text": "shape_to_string string_to_shape",
    "core.spec": "TensorSpec",
    "core.views": "TensorView empty view view_at_slot_or zeros",
    "export": "export_c",
    "graph.compiled": "compile",
    "graph.differentiation": "grad value_and_grad",
    "graph.operator": "Operator scalar_op",
    "kernels.cache": "compilation_count",
    "kernels.kernel": "kernel",
    "kernels.operand": "Operand",
    "kernels.target": "scheduled_device",
    "operators.attention": "attention",
    "operators.matmul": "matmul",
    "operators.movement": "concatenate take transpose",
    "operators.ops": "Ops",
    "operators.paths": "transform_path transform_path_backprop",
    "operators.reductions": "argmax log_softmax logsumexp mean softmax var",
    "operators.scalar": "cast",
    "operators.scan": "scan",
    "operators.signatures.public": (
        "log_signature log_signature_backprop log_signature_length signature signature_backprop "
        "signature_combine signature_combine_backprop signature_length"
    ),
}
_SUBMODULES = ("checked", "flat", "nn", "testing", "transforms", "typing")
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}

# A star import leaves Python's own `compile` alone.
__all__ = sorted(_MODULE_OF.keys() - {"compile"})


def __getattr__(name: str) -> Any:
    # `dir` leaves out what needs an extra, since tools import all that it lists.
    if name in (*_SUBMODULES, "estimators"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted([*_MODULE_OF, *_SUBMODULES, "__version__"])
