"""The layers that transform a path, and that take its signature."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from tensorkit.core.arguments import real
from tensorkit.core.dtypes import DTypeLike
from tensorkit.nn.layer import Layer
from tensorkit.nn.layers import require_steps
from tensorkit.operators.lengths import held
from tensorkit.operators.paths import transform_path
from tensorkit.operators.signatures.public import Request, check_basis, log_signature, signature

__all__ = ["LogSignature", "Signature", "TransformPath"]


class _OfPaths(Layer):
    """For inputs of shape (batch, ..., length, channels). Lengths are those of axis 1, so with
    more axes each step has whole paths."""

    def _of_paths(self, x: Any, lengths: Any) -> tuple[Any, Any]:
        """The output, and its lengths if it is a series."""
        raise NotImplementedError

    def forward(self, x: Any) -> Any:
        if x.ndim < 3:
            raise ValueError(
                f"{type(self).__name__}: needs inputs of shape (batch, ..., length, channels), "
                f"not {tuple(x.shape)}"
            )
        lengths = self.lengths(x)
        if x.ndim > 3:
            return self.with_lengths(self._of_paths(x, None)[0], lengths)
        y, lengths = self._of_paths(x, lengths)
        return y if lengths is None else self.with_lengths(held(y, lengths), lengths)


class TransformPath(_OfPaths):
    """`tk.transform_path` of each sample."""

    keeps_dtype = _only_rearranges = True

    def __init__(
        self,
        *,
        time_aug: bool = False,
        lead_lag: bool = False,
        end_time: float = 1.0,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(dtype=dtype)
        self.time_aug, self.lead_lag = bool(time_aug), bool(lead_lag)
        self.end_time = real(end_time, "TransformPath", "end_time", "(-inf, inf)")

    def _of_paths(self, x: Any, lengths: Any) -> tuple[Any, Any]:
        flags = {"time_aug": self.time_aug, "lead_lag": self.lead_lag}
        y = transform_path(x, end_time=self.end_time, lengths=lengths, **flags)
        return y, 2 * lengths - 1 if self.lead_lag and lengths is not None else lengths


class Signature(_OfPaths):
    """`tk.signature` of each sample. Prefixes and sliding windows give a series, and the dyadic
    windows lie side by side in one row."""

    def __init__(
        self,
        degree: int,
        *,
        time_aug: bool = False,
        lead_lag: bool = False,
        end_time: float = 1.0,
        basepoint: bool = False,
        prefixes: bool = False,
        window: int | None = None,
        step: int | None = None,
        dyadic: int | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(dtype=dtype)
        options = time_aug, lead_lag, basepoint, prefixes, window, step, dyadic
        request = Request.of(name := type(self).__name__, degree, None, *options)
        self.end_time = real(end_time, name, "end_time", "(-inf, inf)")
        self.degree, self.prefixes, self.dyadic = request.degree, request.prefixes, request.dyadic
        self.time_aug, self.lead_lag = request.time_aug, request.lead_lag
        self.basepoint, self.window, self.step = request.basepoint, request.window, request.step

    def _apply(self, x: Any, **options: Any) -> Any:
        return signature(x, **options)

    def _of_paths(self, x: Any, lengths: Any) -> tuple[Any, Any]:
        names = [each.name for each in dataclasses.fields(Request)][3:]
        options = {name: getattr(self, name) for name in names}
        if self.window and x.ndim == 3:
            require_steps(self, x, self.window - self.basepoint)
        y = self._apply(x, degree=self.degree, end_time=self.end_time, lengths=lengths, **options)
        if self.dyadic:
            return y.reshape(*y.shape[:-2], math.prod(y.shape[-2:])), None
        return y, None if lengths is None else Request("", 0, None, **options).counts(lengths)


class LogSignature(Signature):
    """As `Signature`, for `tk.log_signature`."""

    def __init__(self, degree: int, *, basis: str = "words", **options: Any) -> None:
        super().__init__(degree, **options)
        self.basis = check_basis("LogSignature", basis)

    def _apply(self, x: Any, **options: Any) -> Any:
        return log_signature(x, basis=self.basis, **options)
