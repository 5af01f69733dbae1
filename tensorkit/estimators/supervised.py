"""`Classifier` and `Regressor`: a network with its scaling and its training, as an estimator."""

from __future__ import annotations

import copy
import numbers
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from tensorkit import nn
from tensorkit.core.arguments import integer
from tensorkit.core.arrays import Array
from tensorkit.estimators import recipe
from tensorkit.estimators.inputs import Reader
from tensorkit.estimators.rows import canonical, in_whole_batches
from tensorkit.nn.data import Samples, as_weights
from tensorkit.nn.parameter import write
from tensorkit.nn.rehearsal import rehearse
from tensorkit.operators.reductions import log_softmax

__all__ = ["Classifier", "Regressor"]

# Beyond this, further repeats of the same rows need no more training.
_MOST_REPEATS = 1000


@dataclass(eq=False, repr=False)
class _Network(Reader):
    """What the two share. A setting that is `None` is chosen from the shape of the data."""

    layers: Any = None
    _: KW_ONLY
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float = 0.02
    weight_decay: float | None = None
    optimizer: Any = None
    validation: float | None = None
    patience: int | None = None
    standardize: bool = True
    device: str = "cpu"
    random_state: Any = None
    verbose: bool = False

    def _targets(self, y: Any, weights: Array) -> tuple[Array, Array, recipe.Task]:
        """As numbers; the weights of the rows, with any that their targets add; and the task."""
        raise NotImplementedError

    def _learn(
        self, body: list[nn.Layer], task: recipe.Task, samples: Samples, batch: int
    ) -> nn.Layer:
        """The trained model, which is `body` and a head."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains a new network on a table, or on series in a 3-D array or a list."""
        operation = f"{type(self).__name__}.fit"
        if not (self.validation is None or isinstance(self.validation, numbers.Real)):
            raise ValueError(f"{operation}: validation must be a share of the rows, or None")
        body = recipe.as_body(operation, self.layers)
        inner = [layer for each in body for layer in each.named_layers().values()]
        has_tokens = any(isinstance(each, nn.Embedding) for each in inner)
        x, lengths = self._training_inputs(X, has_tokens=has_tokens)
        task, samples, batch = self._samples(operation, x, lengths, y, sample_weight)

        self._seed = check_random_state(self.random_state).randint(2**31 - 1)
        if x.ndim == 3 and recipe.has_only_units(self.layers):
            body = recipe.series_features(x.shape[-1]) + body
        first = next((each for each in inner if type(each) is not nn.Sequential), None)
        if self.standardize and not (has_tokens or isinstance(first, nn.Standardize)):
            body = [nn.Standardize(), *body]
        if x.ndim == 3 or has_tokens:
            front = nn.Sequential(body).build(x, seed=self._seed)
            body += [nn.MeanPool()] * (rehearse(front, x).output.ndim == 2)
        model = self._learn(body, task, samples, batch)
        model._columns = self._names
        self.model_ = model
        return self

    def _samples(
        self, operation: str, x: Array, lengths: Any, y: Any, weights: Any
    ) -> tuple[recipe.Task, Samples, int]:
        """The task, the rows to train on, and the size of a batch."""
        if y is None:
            raise ValueError(f"{operation}: requires y to be passed, but the target y is None")
        if (count := len(np.atleast_1d(np.asarray(y)))) != len(x):
            raise ValueError(
                f"{operation}: X has {len(x)} samples and y has {count}; they must be as many"
            )
        weights = np.ones(count) if weights is None else as_weights(operation, weights, count)
        y, weights, task = self._targets(y, weights)
        if not weights.any():
            raise ValueError(f"{operation}: every sample weight is zero")
        rows, weights = canonical([x, y, *([] if lengths is None else [lengths])], weights)
        batch = recipe.batch_size(len(rows)) if self.batch_size is None else self.batch_size
        batch = min(integer(batch, operation, "batch_size", minimum=1), len(rows))
        if self.validation is None:
            rows, weights = in_whole_batches(rows, weights, batch)
        lengths = None if lengths is None else lengths[rows]
        return task, Samples(x[rows], y[rows], weights, lengths), batch

    def _train(self, model: nn.Layer, task: recipe.Task, samples: Samples, batch: int) -> None:
        rows, features = len(samples.x), samples.x.shape[-1]
        count = min(task.observations, _MOST_REPEATS * rows)
        epochs = recipe.epochs(count, -(-rows // batch)) if self.epochs is None else self.epochs
        epochs = integer(epochs, type(self).__name__, "epochs", minimum=1)
        # A trainer marks what it has traced, and the settings must stay as they are.
        loss, optimizer = copy.deepcopy((task.loss, self.optimizer))
        trainer = nn.Trainer(model.to(self.device), loss, seed=self._seed)

        def run(decay: float) -> nn.History:
            schedule = nn.CosineDecay(self.learning_rate, epochs=epochs)
            trainer.optimizer = (
                nn.Adam(schedule, weight_decay=decay) if optimizer is None else optimizer
            )
            return trainer.fit(
                samples.x,
                samples.y,
                epochs=epochs,
                batch_size=batch,
                validation=self.validation,
                patience=self.patience,
                sample_weight=samples.weights,
                lengths=samples.lengths,
                progress=self.verbose,
            )

        chosen = recipe.weight_decay(count, features, task.outputs, batch)
        self.history_ = history = run(chosen if self.weight_decay is None else self.weight_decay)
        is_free = all(x is None for x in (self.weight_decay, optimizer, self.validation))
        if is_free and history.reason == "epochs":
            stronger = recipe.decay_for_noise(chosen, features, task.unexplained(history.loss[-1]))
            if stronger > chosen:
                self.history_ = run(stronger)

    def _outputs(self, method: str, X: Any) -> Array:
        outputs: Array = self._predicted(method, X)
        if not (is_finite := np.isfinite(outputs).all(1)).all():
            raise ValueError(
                f"{type(self).__name__}.{method}: the network overflows on row "
                f"{is_finite.argmin()} of X, whose values are far beyond those it was fitted on"
            )
        return outputs


@dataclass(eq=False, repr=False)
class Classifier(ClassifierMixin, _Network):  # type: ignore[misc]
    """A neural network for labels of any kind, which needs no scaling and no settings.

    `layers` is the body: numbers of units, or any `nn` layers. The scaling goes before it and the
    head after it. Once fitted, `model_` gives a logit for each of `classes_`.

    >>> from sklearn.datasets import load_iris
    >>> iris = load_iris()
    >>> names = iris.target_names[iris.target]
    >>> print(Classifier(random_state=0).fit(iris.data, names).predict([[5, 3.5, 1.4, 0.2]]))
    ['setosa']
    """

    _: KW_ONLY
    class_weight: Any = None
    label_smoothing: float | None = None

    def _targets(self, y: Any, weights: Array) -> tuple[Array, Array, recipe.Task]:
        labels = column_or_1d(y, warn=True)
        for row, label in enumerate(labels) if labels.dtype.kind in "Of" else ():
            # None, NaN and pandas' NA.
            if label is None or str(label == label) != "True":
                raise ValueError(f"Classifier.fit: y has no label at row {row}, but NaN or None")
        check_classification_targets(labels)
        self.classes_, indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(
                f"Classifier.fit: y has {len(self.classes_)} class, {self.classes_.tolist()}, but "
                "needs two or more"
            )
        totals = np.bincount(indices, weights)
        factors = self._class_factors(labels, totals)
        task = recipe.classifying(weights, totals, factors, self.label_smoothing)
        return indices, weights * factors[indices], task

    def _class_factors(self, labels: Array, totals: Array) -> Any:
        if self.class_weight is None:
            return np.ones(len(totals))
        if self.class_weight == "balanced":
            return totals.mean() / np.where(totals, totals, 1)
        factors = compute_class_weight(self.class_weight, classes=self.classes_, y=labels)
        if not ((factors >= 0) & (factors < np.inf)).all():
            raise ValueError(
                f"Classifier.fit: class_weight is {self.class_weight}, but weights must be finite "
                "and not negative"
            )
        return factors

    def _learn(
        self, body: list[nn.Layer], task: recipe.Task, samples: Samples, batch: int
    ) -> nn.Layer:
        model = nn.Sequential(*body, nn.Dense(len(self.classes_)))
        self._train(model, task, samples, batch)
        return model

    def predict(self, X: Any) -> Any:
        """The likeliest class of each sample."""
        best = self._outputs("predict", X).argmax(1)
        return self.classes_[best]

    def predict_log_proba(self, X: Any) -> Any:
        return log_softmax(self._outputs("predict_proba", X).astype(np.float64))

    def predict_proba(self, X: Any) -> Any:
        """A row for each sample, with the probability of each of `classes_`."""
        return np.exp(self.predict_log_proba(X))


@dataclass(eq=False, repr=False)
class Regressor(RegressorMixin, _Network):  # type: ignore[misc]
    """A neural network for one target or several, which needs no scaling and no settings.

    `layers` is as for `Classifier`. `loss` sees targets that are scaled to a deviation of 1. Once
    fitted, `model_` gives them in their own units.

    >>> x = np.linspace(0, 1, 100)[:, None]
    >>> Regressor(random_state=0).fit(x, 1e6 + 50 * x[:, 0]).predict([[0.5]]).round()
    array([1000025.])
    """

    _: KW_ONLY
    loss: Any = "mse"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _targets(self, y: Any, weights: Array) -> tuple[Array, Array, recipe.Task]:
        y = check_array(y, ensure_2d=False, dtype=np.float64, estimator=self, input_name="y")
        self._target_shape = y.shape[1:]
        return y.reshape(len(y), -1), weights, recipe.Task(self.loss, recipe.observations(weights))

    def _learn(
        self, body: list[nn.Layer], task: recipe.Task, samples: Samples, batch: int
    ) -> nn.Layer:
        centre, deviation = samples.y.mean(0), samples.y.std(0)
        scaled = (samples.y - centre) / np.where(deviation > 0, deviation, 1)
        model = nn.Sequential(*body, nn.Dense(len(centre)))
        self._train(model, task, replace(samples, y=scaled), batch)
        whole = nn.Sequential(*model.layers, units := nn.Rescale()).build(samples.x)
        write(units.scale, deviation)
        write(units.offset, centre)
        return whole

    def predict(self, X: Any) -> Any:
        """The targets of each sample, in float64."""
        return self._outputs("predict", X).reshape(-1, *self._target_shape)
