"""What is dropped is freed, and caches stop growing. `tools/check_memory.py` is the long run."""

import gc
import sys
import weakref

import numpy as np
import pytest

import tensorkit as tk
from tensorkit import Ops, nn
from tensorkit.graph import compiled, function, kinds, routine
from tensorkit.kernels import cache
from tensorkit.kernels.cpu import jit

X = np.ones((8, 3), "float32")


def alive(make, count=1):
    """How many of the objects that `make(number)` lists are left, of `count` calls."""
    references = [weakref.ref(each) for number in range(count) for each in make(number)]
    gc.collect()
    return sum(each() is not None for each in references)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_that_is_unloaded_leaves_no_memory_and_no_mapping(run_python):
    script = """
        import resource
        from tensorkit.kernels.cpu import jit
        for count in (200, 2000):
            for _ in range(count):
                jit.link(lambda: "define void @run() { ret void }", None, ["run"])
            pages = int(open("/proc/self/statm").read().split()[1])
            print(pages * resource.getpagesize(), len(open("/proc/self/maps").readlines()))
    """
    size, mappings, later_size, later_mappings = map(int, run_python(script).stdout.split())
    assert later_size - size < 2000 * 1024
    assert later_mappings - mappings < 20


def test_a_plan_outlives_the_engine_that_linked_it(monkeypatch):
    monkeypatch.setattr(cache, "_kernels", type(cache._kernels)())
    (cubed := tk.compile(lambda x: x * x * x))(X)
    for _ in range(3 * jit._LIBRARIES_PER_ENGINE):
        jit.link(lambda: "define void @run() { ret void }", None, ["run"])
    gc.collect()
    assert (cubed(2 * X) == 8).all()


def test_plans_of_old_shapes_are_freed():
    double = tk.compile(lambda x: x + x)
    most = function.MAX_PLANS
    assert alive(lambda size: [double.plan(np.ones(size))], most + 50) == most


def test_a_call_keeps_none_of_its_arguments():
    def call(_):
        x, out, indices = X.copy(), X.copy(), np.array([1, 0])
        return x, indices, Ops.add(x, x, out=out), tk.take(x, indices, 0), tk.signature(x, 2)

    assert alive(call) == 0


@pytest.mark.parametrize("transform", [tk.compile, tk.grad])
def test_a_closure_that_is_dropped_takes_its_arrays_and_its_plans_along(transform):
    def call(_):
        weights = X.copy()
        (made := transform(lambda x: Ops.sum_reduce(x * weights)))(X)
        return made, weights, made.plan(X)

    assert alive(call) == 0


def test_only_the_last_static_arguments_are_kept(monkeypatch):
    monkeypatch.setattr(compiled, "_MAX_TAPES", 4)
    apply = tk.compile(lambda function, x: function(x))

    def call(_):
        weights = X.copy()
        apply(lambda x: x * weights, X)
        return [weights]

    assert alive(call, 20) <= 4


def test_only_the_last_scalar_ops_are_kept(monkeypatch):
    monkeypatch.setattr(cache, "MAX_KERNELS", 2)
    monkeypatch.setattr(cache, "_kernels", type(cache._kernels)())

    def call(_):
        tk.scalar_op(formula := lambda x: x + 1, name="next")(X)
        return [formula]

    assert alive(call, 10) <= 2


def test_only_the_last_classes_of_arrays_are_kept():
    def call(_):
        Ops.add(X.view(kind := type("Tagged", (np.ndarray,), {})), X)
        return [kind]

    assert alive(call, 2 * kinds._MOST_TYPES) <= kinds._MOST_TYPES


def used(*layers, optimizer=None):
    trainer = nn.Trainer(model := nn.Sequential(*layers), "mse", optimizer)
    trainer.fit(x := X.copy(), y := X.copy(), epochs=1)
    model.predict(x)
    return [model, *layers, trainer, x, y, model._store.buffer._bytes]


@pytest.mark.parametrize("optimizer", [nn.Adam, nn.LBFGS, nn.LevenbergMarquardt])
def test_the_plans_that_models_share_keep_no_model_and_no_data(optimizer):
    assert alive(lambda _: used(nn.Standardize(), nn.Dense(3), optimizer=optimizer())) == 0


def test_a_users_layer_class_goes_with_its_model():
    def call(_):
        class Twice(nn.Layer):
            def forward(self, x):
                return 2 * x

        return [Twice, *used(Twice(), nn.Dense(3))]

    assert alive(call) == 0


def test_only_the_last_models_plans_are_kept(monkeypatch):
    monkeypatch.setattr(routine, "_MOST_SHARED", 3)
    monkeypatch.setattr(routine, "_shared", {})

    def call(number):
        (model := nn.Dense(20 + number)).predict(X)
        return [model._predictor._routine.known((X,)).plan]

    assert alive(call, 8) == 3
