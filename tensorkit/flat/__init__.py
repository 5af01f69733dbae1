"""C-style entry points over flat arrays. Each returns a status, and never raises.

0 is success. Otherwise the output is untouched, and the status is the first of these that applies:
-2 for sizes; -1 for memory, a dtype or a parameter; -3 for data that is not finite.

>>> import numpy as np
>>> padded, result = np.float32([1, 2, np.nan, 3, 4]), np.zeros(4, np.float32)
>>> transpose_strided_f32_checked(padded, 5, 3, result, 4, 2, rows=2, columns=2), result
(0, array([1., 3., 2., 4.], dtype=float32))
"""

from tensorkit.flat.paths import (
    batch_transform_path_backprop_cuda,
    batch_transform_path_cuda_double,
    batch_transform_path_cuda_float,
    batch_transform_path_cuda_int32,
    batch_transform_path_cuda_int64,
    transform_path_backprop_cuda,
    transform_path_cuda_double,
    transform_path_cuda_float,
    transform_path_cuda_int32,
    transform_path_cuda_int64,
)
from tensorkit.flat.strided import (
    leaky_relu_strided_f32_checked,
    tanh_strided_f32_checked,
    transpose_strided_f32_checked,
)

__all__ = [
    "batch_transform_path_backprop_cuda",
    "batch_transform_path_cuda_double",
    "batch_transform_path_cuda_float",
    "batch_transform_path_cuda_int32",
    "batch_transform_path_cuda_int64",
    "leaky_relu_strided_f32_checked",
    "tanh_strided_f32_checked",
    "transform_path_backprop_cuda",
    "transform_path_cuda_double",
    "transform_path_cuda_float",
    "transform_path_cuda_int32",
    "transform_path_cuda_int64",
    "transpose_strided_f32_checked",
]
