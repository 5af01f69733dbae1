"""Products of float matrices as calls of cuBLAS, with copies of whatever it cannot address."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from tensorkit.core.backend import cuda_context
from tensorkit.core.cuda.context import Context
from tensorkit.core.cuda.cublas import Gemm, Matrix
from tensorkit.core.dtypes import FLOATS
from tensorkit.kernels.cuda.program import LibraryCall
from tensorkit.kernels.kernel import Kernel, Launch
from tensorkit.kernels.operand import Operand, merge_axes

__all__ = ["cublas_product", "suits_cublas"]

_LARGEST = 2**31 - 1
_FIRST_WITH_BFLOAT16 = 80


def suits_cublas(a: Operand, shape: tuple[int, ...], dtype: str) -> bool:
    """Whether cuBLAS can multiply `a` into a result of this shape and dtype."""
    counts = math.prod(shape[:-2]), *shape[-2:], a.shape[-1]
    if dtype == "bfloat16" and cuda_context("matmul").capability < _FIRST_WITH_BFLOAT16:
        return False
    return dtype in FLOATS and all(0 < each <= _LARGEST for each in counts)


def _matrix(x: Operand) -> Matrix | None:
    """The last two axes of `x` as cuBLAS sees them, if it can; the others must be one batch."""
    rank = x.ndim - 2
    (batch,) = merge_axes([x], [range(rank)])
    if batch.ndim > 1 or batch.strides[0] < 0 or x.storage is None or x.storage.is_number:
        return None
    layout = list(zip(x.shape[rank:], x.strides[rank:], strict=True))
    for is_transposed, ((lines, pitch), (length, step)) in enumerate((layout, layout[::-1])):
        pitch = pitch if lines > 1 else length
        if (step == 1 or length == 1) and length <= pitch <= _LARGEST:
            return Matrix(bool(is_transposed), pitch, batch.strides[0])
    return None


def _repeated(x: Operand) -> bool:
    return not any(n > 1 and step for n, step in zip(x.shape[:-2], x.strides, strict=False))


def cublas_gemm(context: Context, precision: str, a: int, b: int, out: int, *, gemm: Gemm) -> None:
    context.cublas.multiply(gemm, a, b, out, precision)


_KERNEL = Kernel(cublas_gemm)


def cublas_product(
    a: Operand, b: Operand, out: Operand, copy: Callable[[Operand, Operand], Launch]
) -> Iterator[Launch]:
    """out = a @ b, where all three have the same leading axes. `copy(source, result)` converts."""
    _ = cuda_context("matmul").cublas  # Made now, since that allocates, which a capture may not.
    factors = []
    for factor in (a, b):
        if factor.dtype != out.dtype or _matrix(factor) is None:
            distinct = factor[(0,) * (factor.ndim - 2)] if _repeated(factor) else factor
            yield copy(distinct, packed := Operand.temporary(distinct.shape, out.dtype))
            factor = packed.broadcast_to(factor.shape)
        factors.append(factor)
    result = out if _matrix(out) else Operand.temporary(out.shape, out.dtype)
    operands = [*factors, result]
    if (matrix := _matrix(result)) and matrix.is_transposed:
        operands = [each.swapped() for each in (*factors[::-1], result)]
    left, _, target = operands
    (m, n), k = target.shape[-2:], left.shape[-1]
    gemm = Gemm(
        math.prod(out.shape[:-2]), m, n, k, out.dtype, *filter(None, map(_matrix, operands))
    )
    yield LibraryCall(_KERNEL, tuple(operands), {"gemm": gemm})
    if result is not out:
        yield copy(result, out)
