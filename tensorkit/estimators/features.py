"""`SignatureFeatures`: a transformer from series of any lengths to a table of their signatures."""

from __future__ import annotations

import itertools
from typing import Any, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from tensorkit import nn
from tensorkit.core.arrays import Array
from tensorkit.estimators.inputs import Reader
from tensorkit.operators.signatures.words import lyndon_places

__all__ = ["SignatureFeatures"]


def _moments(x: Array, lengths: Array | None) -> tuple[Array, Array]:
    """Each channel's mean and variance over the real steps. `einsum` is quick along short rows."""
    steps = x.reshape(-1, x.shape[-1])
    if lengths is not None:
        steps = steps.compress((np.arange(x.shape[1]) < lengths[:, None]).ravel(), 0)
    steps = steps.astype(np.float64)
    steps -= (centre := np.einsum("ij->j", steps) / len(steps))
    return centre, np.einsum("ij,ij->j", steps, steps) / len(steps)


class SignatureFeatures(TransformerMixin, Reader):  # type: ignore[misc]
    """The signature of each series, or with `log` its entries at the Lyndon words.

    With `standardize`, `fit` learns a mean and a deviation for each channel. The other settings are
    those of `tk.signature`. Each row of a table counts as a series of one channel.

    >>> features = SignatureFeatures(2, time_aug=False, basepoint=False, standardize=False)
    >>> features.fit_transform([[[0, 0], [1, 0], [1, 2], [4, 3]], [[0, 0], [2, 0]]])
    array([[4. , 3. , 8. , 4.5, 7.5, 4.5],
           [2. , 0. , 2. , 0. , 0. , 0. ]])
    >>> features.get_feature_names_out()[:4].tolist()
    ['S(x0)', 'S(x1)', 'S(x0, x0)', 'S(x0, x1)']
    """

    def __init__(
        self,
        degree: int = 2,
        *,
        log: bool = False,
        time_aug: bool = True,
        lead_lag: bool = False,
        basepoint: bool = True,
        dyadic: int | None = None,
        standardize: bool = True,
        device: str = "cpu",
    ) -> None:
        self.degree, self.log, self.dyadic = degree, log, dyadic
        self.time_aug, self.lead_lag, self.basepoint = time_aug, lead_lag, basepoint
        self.standardize, self.device = standardize, device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        self._fit(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """As `fit` and then `transform`, but it reads `X` once."""
        x, lengths = self._fit(X)
        return self.model_.predict(x, lengths=lengths)

    def _fit(self, X: Any) -> tuple[Array, Array | None]:
        """Gives the series as the model takes them, and their lengths if they are padded."""
        x, lengths = self._training_inputs(X)
        x = self._for_model(x)
        options = {n: getattr(self, n) for n in ("time_aug", "lead_lag", "basepoint", "dyadic")}
        signature = (nn.LogSignature if self.log else nn.Signature)(self.degree, **options)
        scaler = nn.Standardize()
        model = nn.Sequential(scaler, signature, dtype=x.dtype)
        model.build(x).to(self.device)
        if self.standardize:
            scaler.adopt(*_moments(x, lengths), x.dtype.name, scaler.FROM_FIT)
        model._columns = self._names if self._rank == 3 else None
        self.model_ = model
        return x, lengths

    def transform(self, X: Any) -> Any:
        """A row for each series, in the dtype of the data that it was fitted on."""
        return self._predicted("transform", X)

    def _for_model(self, x: Any) -> Any:
        return x if self._rank == 3 else x[..., None]

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Each word by the names of its channels, and by its part of the series if `dyadic`."""
        check_is_fitted(self)
        given = (
            [f"x{i}" for i in range(self.n_features_in_)] if self._names is None else self._names
        )
        if input_features is not None:
            if len(input_features) != len(given):
                raise ValueError(
                    f"input_features should have length equal to the number of features, "
                    f"{len(given)}, not {len(input_features)}"
                )
            if self._names not in (None, list(input_features)):
                raise ValueError(f"input_features is not equal to feature_names_in_, {given}")
            given = list(map(str, input_features))
        layer = self.model_.layers[-1]
        letters = given if self._rank == 3 else ["x"]
        if layer.lead_lag:
            letters = [f"{each} {role}" for role in ("lag", "lead") for each in letters]
        letters = letters + ["time"] * layer.time_aug
        is_log = isinstance(layer, nn.LogSignature)
        words = [
            f"{'log ' * is_log}S({', '.join(letters[i] for i in word)})"
            for length in range(1, layer.degree + 1)
            for word in itertools.product(range(len(letters)), repeat=length)
        ]
        if is_log:
            words = [words[i] for i in lyndon_places(len(letters), layer.degree)[0]]
        levels = range(layer.dyadic or 0)
        parts = [f" {i + 1}/{2**level}" for level in levels for i in range(2**level)] or [""]
        return np.array([word + part for part in parts for word in words], object)
