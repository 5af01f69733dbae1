"""Estimators for scikit-learn: `Classifier`, `Regressor` and `SignatureFeatures`."""

try:
    from sklearn.utils.validation import validate_data  # noqa: F401
except ImportError as error:
    raise ImportError(
        "tensorkit.estimators: needs scikit-learn 1.6 or later; install it with "
        "`pip install 'scikit-learn>=1.6'`, or install tensorkit with its extra 'sklearn'"
    ) from error

from tensorkit.estimators.features import SignatureFeatures
from tensorkit.estimators.supervised import Classifier, Regressor

__all__ = ["Classifier", "Regressor", "SignatureFeatures"]
