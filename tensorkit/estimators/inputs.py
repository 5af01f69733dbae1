"""Tables and series as scikit-learn's users hold them, read by its conventions."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from tensorkit.core.arrays import Array
from tensorkit.nn.data import arrays_of, column_names, in_order, not_finite
from tensorkit.operators.ragged import padded, series_of

__all__ = ["Reader"]

_FLOATS = [np.float64, np.float32]


def _require_numbers(operation: str, frame: Any) -> None:
    for name in column_names(frame) or ():
        with contextlib.suppress(TypeError, ValueError):
            if getattr(frame[name].dtype, "kind", "O") not in "mM":
                check_array(
                    frame[[name]], dtype=float, ensure_all_finite=False, ensure_min_samples=0
                )
                continue
        raise ValueError(
            f"{operation}: the column {name!r} of X holds {frame[name].dtype}, but must hold "
            "numbers; encode it first, as with a ColumnTransformer"
        )


class Reader(BaseEstimator):  # type: ignore[misc]
    """An estimator that takes a table, or series in a 3-D array or a list. The features of a
    series are its channels, and frames are matched by the names of their columns."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _training_inputs(self, given: Any, *, has_tokens: bool = False) -> tuple[Array, Any]:
        """One finite array, and the lengths of its series if it is padded."""
        operation = f"{type(self).__name__}.fit"
        self.__dict__.pop("model_", None)
        self._has_tokens = has_tokens
        x, lengths = self._read(operation, given, None, is_first=True), None
        if isinstance(x, list):
            x, lengths = padded(operation, x)
            x = x if x.dtype in _FLOATS else x.astype(np.float64)
        self._require_finite(operation, x)
        return x, lengths

    def _predicted(self, method: str, given: Any) -> Any:
        check_is_fitted(self)
        operation = f"{type(self).__name__}.{method}"
        x = self._read(operation, given, self._names, is_first=False)
        try:
            return self.model_.predict(self._for_model(x))
        except ValueError:
            if isinstance(x, np.ndarray):
                self._require_finite(operation, x)
            raise

    def _for_model(self, x: Any) -> Any:
        return x

    def _require_finite(self, operation: str, x: Array) -> None:
        if not (is_finite := np.isfinite(x)).all():
            *place, column = index = np.unravel_index(is_finite.argmin(), x.shape)
            name = repr(self._names[column]) if self._names else column
            raise not_finite(operation, "X", x.dtype.name, (*place, name), x[index]) from None

    def _read(self, operation: str, given: Any, names: list[str] | None, *, is_first: bool) -> Any:
        x: Any
        if items := series_of(operation, given, None, 2 - self._has_tokens):
            names = names or column_names(items[0])
            x = arrays_of(operation, "X", items, names)
            rank, table = 1 + x[0].ndim, in_order(operation, items[0], names)
        else:
            table = given = in_order(operation, given, names)
            options = {"dtype": _FLOATS, "ensure_all_finite": False, "allow_nd": True}
            try:
                x = check_array(given, estimator=self, input_name="X", **options)
            except (TypeError, ValueError):
                _require_numbers(operation, given)
                raise
            rank = x.ndim
        if rank > 3 or 0 in x[0].shape:
            raise ValueError(
                f"{operation}: a sample has shape {x[0].shape}, but must be a row of features or "
                "a series of shape (steps, channels), and not empty"
            )
        if is_first:
            self._rank, self._names = rank, column_names(given)
        elif rank != self._rank:
            kinds = {2: "rows of features", 3: "series of shape (steps, channels)"}
            raise ValueError(
                f"{operation}: was fitted on {kinds[self._rank]}, but got {kinds[rank]}"
            )
        if not hasattr(table, "columns"):
            table = x[0] if rank == 3 else x
        # A row of tokens is a series, and may have any length.
        options = {"skip_check_array": True, "ensure_2d": not self._has_tokens}
        validate_data(self, table, reset=is_first, **options)
        return x
