import tensorkit.checked as checked  # noqa: F401
import tensorkit.estimators as estimators  # noqa: F401
import tensorkit.flat as flat  # noqa: F401
import tensorkit.nn as nn  # noqa: F401
import tensorkit.testing as testing  # noqa: F401
import tensorkit.transforms as transforms  # noqa: F401
import tensorkit.typing as typing  # noqa: F401

from .core.alignment import ALIGN_BYTES as ALIGN_BYTES
from .core.alignment import ALIGN_ELEMENTS as ALIGN_ELEMENTS
from .core.alignment import align_up as align_up
from .core.alignment import get_aligned_bytes as get_aligned_bytes
from .core.alignment import get_aligned_size as get_aligned_size
from .core.alignment import is_aligned as is_aligned
from .core.backend import Backend as Backend
from .core.backend import get_device as get_device
from .core.buffer import Buffer as Buffer
from .core.devices import CUBLAS_COMPUTE_DTYPE as CUBLAS_COMPUTE_DTYPE
from .core.devices import CUDA_REDUCTION_DTYPE as CUDA_REDUCTION_DTYPE
from .core.dtypes import DTYPES as DTYPES
from .core.dtypes import to_int as to_int
from .core.dtypes import to_type as to_type
from .core.errors import BoundsError as BoundsError
from .core.errors import DTypeError as DTypeError
from .core.errors import RangeError as RangeError
from .core.hashing import hash_combine as hash_combine
from .core.shape import MAX_RANK as MAX_RANK
from .core.shape import Shape as Shape
from .core.shape_text import shape_to_string as shape_to_string
from .core.shape_text import string_to_shape as string_to_shape
from .core.spec import TensorSpec as TensorSpec
from .core.views import TensorView as TensorView
from .core.views import empty as empty
from .core.views import view as view
from .core.views import view_at_slot_or as view_at_slot_or
from .core.views import zeros as zeros
from .export import export_c as export_c
from .graph.compiled import compile as compile
from .graph.differentiation import grad as grad
from .graph.differentiation import value_and_grad as value_and_grad
from .graph.operator import Operator as Operator
from .graph.operator import scalar_op as scalar_op
from .kernels.cache import compilation_count as compilation_count
from .kernels.kernel import kernel as kernel
from .kernels.operand import Operand as Operand
from .kernels.target import scheduled_device as scheduled_device
from .operators.attention import attention as attention
from .operators.matmul import matmul as matmul
from .operators.movement import concatenate as concatenate
from .operators.movement import take as take
from .operators.movement import transpose as transpose
from .operators.ops import Ops as Ops
from .operators.paths import transform_path as transform_path
from .operators.paths import transform_path_backprop as transform_path_backprop
from .operators.reductions import argmax as argmax
from .operators.reductions import log_softmax as log_softmax
from .operators.reductions import logsumexp as logsumexp
from .operators.reductions import mean as mean
from .operators.reductions import softmax as softmax
from .operators.reductions import var as var
from .operators.scalar import cast as cast
from .operators.scan import scan as scan
from .operators.signatures.public import log_signature as log_signature
from .operators.signatures.public import log_signature_backprop as log_signature_backprop
from .operators.signatures.public import log_signature_length as log_signature_length
from .operators.signatures.public import signature as signature
from .operators.signatures.public import signature_backprop as signature_backprop
from .operators.signatures.public import signature_combine as signature_combine
from .operators.signatures.public import signature_combine_backprop as signature_combine_backprop
from .operators.signatures.public import signature_length as signature_length

__version__: str
