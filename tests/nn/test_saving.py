"""Models and trainers come back as they were: from a file, from a pickle, and as copies."""

import contextlib
import copy
import pickle

import numpy as np
import pytest

import tensorkit as tk
from tensorkit import Ops, nn
from tests.nn.reference import (
    X,
    Y,
    assert_close,
    assert_holds,
    built,
    fit,
    host,
    noisy,
    normal,
    perceptron,
    tensors,
)

INDICES = np.arange(12).reshape(4, 3) % 7


def every_kind():
    shared = nn.Dense(3, Ops.tanh, use_bias=False)
    return nn.Sequential(
        nn.Embedding(7, 2),
        nn.TransformPath(time_aug=True, lead_lag=True, end_time=2),
        nn.Standardize(),
        nn.Dense(np.int64(3), nn.PReLU(0.1, shared=True)),
        nn.Residual([shared, nn.LayerNorm(0.01), shared]),
        nn.BatchNorm(0.3, epsilon=0.02),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Activation("gelu"),
        tk.softmax,
        dtype=np.float64,
    )


def through_a_file(saved, path, **options):
    saved.save(path)
    return (nn.Trainer.load if isinstance(saved, nn.Trainer) else nn.load)(path, **options)


@pytest.fixture(params=["file", "pickle", "deepcopy"])
def restore(request):
    if request.param == "file":
        path = request.getfixturevalue("path")
        return lambda saved: through_a_file(saved, path)
    return copy.deepcopy if request.param == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x))


def test_every_kind_of_layer_comes_back_with_its_settings_and_tensors(restore):
    model = built(every_kind(), INDICES)
    for view in model.statistics().values():
        view.numpy()[...] += 1
    expected, restored = model.predict(INDICES), restore(model)
    assert_holds(restored, model)
    assert_close(restored.predict(INDICES), expected, 0)
    assert (restored[5].momentum, restored[7].rate) == (0.3, 0.2)
    assert restored[4][0] is restored[4][2]


def test_a_restored_model_has_a_buffer_of_its_own(restore, device):
    model = perceptron(device)
    before, restored = tensors(model), restore(model).to(device)
    views = restored.parameters()
    fit(nn.Trainer(restored))
    assert_holds(model, before)
    assert all((host(views[name]) != values).all() for name, values in before.items())


def test_three_and_three_epochs_equal_six(device):
    halves, whole = (nn.Trainer(noisy(device), seed=0) for _ in range(2))
    assert fit(halves).loss + fit(halves).loss == fit(whole, 6).loss
    assert_holds(halves.model, whole.model)


def assert_resumes(make, restore, **options):
    halves, whole = make(), make()
    first, restored = fit(halves, **options), restore(halves)
    restored.model.to(whole.model.device)
    assert first.loss + fit(restored, **options).loss == fit(whole, 6, **options).loss
    assert (restored.steps, restored.epochs) == (whole.steps, 6)
    assert_holds(restored.model, whole.model)


def test_three_and_three_epochs_equal_six_across_a_save(restore, device):
    assert_resumes(lambda: nn.Trainer(noisy(device), seed=0), restore)


def test_the_rows_set_aside_are_the_same_after_a_save(restore):
    assert_resumes(lambda: nn.Trainer(perceptron(), seed=0), restore, validation=1 / 3)


@pytest.mark.parametrize(
    ("loss", "optimizer"),
    [
        (nn.Huber(0.3), nn.SGD(nn.CosineDecay(0.1, epochs=6, warmup=1), 0.9, nesterov=True)),
        ("mae", nn.Adam(nn.ExponentialDecay(0.1, 0.5, 4, staircase=True), [0.5, 0.9], l2=0.1)),
        ("mse", nn.LBFGS(2, l2=0.01)),
        ("mse", nn.LevenbergMarquardt(0.1)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_every_optimizer_and_schedule_resumes(loss, optimizer, restore):
    assert_resumes(lambda: nn.Trainer(perceptron(), loss, optimizer, seed=0), restore)


def test_a_file_is_loaded_on_the_cpu_and_a_trainers_file_also_gives_its_model(path, device):
    fit(trainer := nn.Trainer(noisy(device)))
    trainer.save(path)
    assert nn.load(str(path)).device == "cpu"
    assert_holds(nn.load(path), trainer.model)
    trainer.model.save(path)
    with pytest.raises(ValueError, match="a model and no trainer"):
        nn.Trainer.load(path)


def test_settings_that_were_assigned_later_are_saved(restore):
    fit(trainer := nn.Trainer(perceptron(), seed=0))
    trainer.model[1].activation, trainer.optimizer.learning_rate = "tanh", 0.1
    assert fit(restore(trainer)).loss == fit(trainer).loss


def test_a_trainer_saved_just_after_it_was_given_momentum_can_be_loaded(restore):
    fit(trainer := nn.Trainer(perceptron(), "mse", nn.SGD(0.1), seed=0))
    trainer.optimizer.momentum = 0.9
    assert fit(restore(trainer)).loss == fit(trainer).loss


def test_a_save_never_replaces_a_good_file_with_one_that_cannot_be_loaded(path):
    (model := perceptron()).save(path)
    with contextlib.suppress(ValueError):
        model[1].use_bias = False
        model.save(path)
    assert_close(host(nn.load(path)[1].weight), host(model[1].weight), 0)


def test_a_model_is_saved_as_it_is_though_the_list_it_was_made_from_has_grown(path):
    layers = [nn.Dense(2)]
    model = built(nn.Sequential(layers), X)
    layers.append("relu")
    assert_close(through_a_file(model, path).predict(X), model.predict(X), 0)


def test_a_loaded_standardize_keeps_its_statistics_in_the_next_fit(path):
    fit(nn.Trainer(model := noisy()))
    loaded = through_a_file(model, path)
    nn.Trainer(loaded).fit(X + 5, Y, epochs=1, batch_size=4)
    assert loaded[0].mean.tolist() == model[0].mean.tolist()


class Projected(nn.Layer):
    def __init__(self, matrix, options):
        self.matrix, self.options = matrix, options

    def setup(self, shape):
        self.inner = nn.Dense(self.options["sizes"][0], squared)

    def forward(self, x):
        return self.inner(x @ self.matrix)


def squared(x):
    return x * x


def quartic(output, y):
    return (output - y) ** 4


def test_a_users_layer_comes_back_with_its_transposed_array_and_the_layers_of_its_setup(path):
    model = built(Projected(normal(4, 3).T, {"sizes": (2, [None])}), X)
    loaded = through_a_file(model, path, custom=[Projected])
    assert_close(loaded.matrix, model.matrix, 0)
    assert loaded.options == model.options
    assert_close(loaded.predict(X), model.predict(X))


def test_a_layer_whose_constructor_assigns_twice_comes_back_the_same(path):
    class Percent(nn.Layer):
        def __init__(self, share):
            self.share = share
            self.share /= 100

        def forward(self, x):
            return self.share * x

    loaded = through_a_file(Percent(50).build(X), path, custom=[Percent])
    assert_close(loaded.predict(X), X / 2, 0)


def test_users_functions_must_be_listed_and_may_be_renamed(path):
    fit(trainer := nn.Trainer(nn.Dense(2, squared), quartic, seed=0))
    with pytest.raises(ValueError, match=r"uses 'quartic'.*custom=\[...\]"):
        through_a_file(trainer, path, custom=[squared])
    loaded = nn.Trainer.load(path, custom={"squared": lambda x: x * x, "quartic": quartic})
    assert fit(loaded).loss == fit(trainer).loss


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Dense(2), "has seen no data"),
        (lambda: nn.Sequential(lambda x: x, lambda x: -x).build(X), "named '<lambda>'"),
        (lambda: Projected(X.T, {"sizes": [2], "other": {1}}).build(X), "cannot hold.* {1}"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_and_nothing_is_written(make, message, path):
    with pytest.raises(ValueError, match=message):
        make().save(path)
    assert not list(path.parent.iterdir())


def test_a_model_that_is_not_built_can_be_copied_and_pickled():
    model = noisy()
    copies = model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert len({tuple(fit(nn.Trainer(each, seed=0)).loss) for each in copies}) == 1
