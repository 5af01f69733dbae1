"""Estimators for scikit-learn: `Classifier`, `Regressor` and `SignatureFeatures`."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "tensorkit.estimators: needs scikit-learn; install it with "
        "`pip install scikit-learn`, or install tensorkit with its extra 'sklearn'"
    ) from error

from tensorkit.estimators.features import SignatureFeatures
from tensorkit.estimators.supervised import Classifier, Regressor

__all__ = ["Classifier", "Regressor", "SignatureFeatures"]
