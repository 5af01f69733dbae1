"""Models, estimators and compiled functions on the workers of a Dask cluster on loopback."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import dask.array as da
import joblib
import numpy as np
import pytest
from dask.base import tokenize
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, get_worker
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV

import tensorkit as tk
from tensorkit import Ops, nn
from tensorkit.core.cores import usable_cores
from tensorkit.estimators import Classifier, SignatureFeatures
from tests.test_pickling import SCRIPT

# Functions for the workers are lambdas or local, since they cannot import this module.
X, Y = load_iris(return_X_y=True)
PATHS = np.random.default_rng(0).normal(size=(50, 21, 3)).cumsum(1)


@contextlib.contextmanager
def environment_without_a_cap():
    """Also undoes what Dask sets for its workers, which it does in this process."""
    tk.Backend.instance()
    with mock.patch.dict(os.environ):
        os.environ.pop("OMP_NUM_THREADS", None)
        yield


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Of workers whose cache starts empty."""
    cache = {"TENSORKIT_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    with environment_without_a_cap():
        cluster = LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None, env=cache)
    with cluster, Client(cluster) as client:
        yield client


def on_each_worker(client, function, *arguments):
    futures = [
        client.submit(function, *arguments, workers=[each], pure=False)
        for each in client.nthreads()
    ]
    assert len(futures) == 2
    return client.gather(futures)


def test_a_grid_search_runs_on_the_workers(client):
    def search(**scores):
        grid = {"layers": [(), nn.Dense(8, "tanh")], "weight_decay": [0, 1]}
        scores |= {"loss": "neg_log_loss"}
        found = GridSearchCV(Classifier(random_state=0), grid, scoring=scores, refit="loss", cv=3)
        return found.fit(X, Y)

    serial = search()
    with joblib.parallel_config(backend="dask"):
        spread = search(worker=lambda *_: get_worker().name)
    for fold in range(3):
        key = f"split{fold}_test_loss"
        assert np.array_equal(spread.cv_results_[key], serial.cv_results_[key])
    assert np.array_equal(spread.predict_proba(X), serial.predict_proba(X))
    names = {name for fold in range(3) for name in spread.cv_results_[f"split{fold}_test_worker"]}
    assert names <= {0, 1}


def test_signatures_of_a_chunked_array(client):
    paths, width = da.from_array(PATHS, chunks=(16, -1, -1)), tk.signature_length(3, 3)
    found = paths.map_blocks(tk.signature, 3, drop_axis=2, chunks=(paths.chunks[0], width))
    assert found.shape == (50, width) and found.dtype == np.float64
    assert np.array_equal(found.compute(), tk.signature(PATHS, 3))


def test_a_fitted_estimator_on_chunks(client):
    features = SignatureFeatures().fit(PATHS)
    expected, paths = features.transform(PATHS), da.from_array(PATHS, chunks=(16, -1, -1))
    shape = paths.chunks[0], expected.shape[1]
    found = paths.map_blocks(features.transform, drop_axis=2, chunks=shape, dtype=float)
    assert np.array_equal(found.compute(), expected)


def energy():
    return tk.compile(lambda x: Ops.sum_reduce(Ops.tanh(x) * np.arange(4.0)))


MAKERS = {
    "op": lambda: Ops.tanh,
    "compiled": energy,
    "gradient": lambda: tk.grad(energy()),
    "model": lambda: nn.Sequential(nn.Dense(8, "tanh"), nn.Dense(3)).build(X, seed=0),
    "estimator": lambda: Classifier((), random_state=0).fit(X, Y).predict_proba,
}
each_function = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@each_function
def test_a_worker_gives_the_same_bits(client, make):
    expected = (function := make())(X)
    assert all(np.array_equal(x, expected) for x in on_each_worker(client, function, X))


@each_function
def test_a_token_is_repeatable(make):
    (function := make())(X)
    before = tokenize(function, ensure_deterministic=True)
    function(X)
    assert tokenize(function, ensure_deterministic=True) == before


def test_a_changed_model_is_not_mistaken_for_the_old_one(client):
    """Dask reuses the result of a task that has the same token."""
    model = MAKERS["model"]()
    before = client.submit(model.predict, X)
    before.result()
    model[1].bias.numpy()[:] = 1
    assert np.allclose(client.submit(model.predict, X).result(), before.result() + 1, atol=1e-6)


def test_training_goes_on_from_a_worker(client):
    def train(trainer):
        trainer.fit(X, Y, epochs=2)
        return trainer

    there, here = (nn.Trainer(nn.Dense(3), "cross_entropy", seed=0) for _ in range(2))
    there = train(client.submit(train, train(there)).result())
    here.fit(X, Y, epochs=6)
    assert np.array_equal(there.model.predict(X), here.model.predict(X))


def test_a_worker_compiles_into_its_own_cache_once(client):
    def run(function):
        folder = Path(os.environ["TENSORKIT_CACHE_DIR"])
        before = tk.compilation_count(), len(list(folder.rglob("*")))
        function(X)
        return tk.compilation_count() - before[0], len(list(folder.rglob("*"))) - before[1]

    function = tk.compile(lambda x: Ops.cos(x) / (1 + x * x))
    function(X)
    first, second = client.nthreads()
    counts = [
        client.submit(run, function, workers=[each], pure=False).result()
        for each in (first, first, second)
    ]
    assert min(counts[0]) > 0 and counts[1] == (0, 0) and counts[2][1] == 0


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda model: model.predict(X * np.nan), ValueError, "NaN at row 0"),
        (lambda model: model.predict(X[:, :2]), ValueError, "built for"),
        (lambda model: tk.take(X, [999]), IndexError, "999"),
    ],
)
def test_an_error_comes_back_as_it_was_raised(client, call, error, message):
    with pytest.raises(error, match=message):
        client.submit(call, MAKERS["model"]()).result()


def test_what_a_script_defines(client, run_python):
    """The workers were not started by this script, and have none of its definitions."""
    run_python(
        f"{SCRIPT}\nfrom distributed import Client\n"
        f"with Client({client.scheduler.address!r}) as client:\n"
        "    for f in things:\n"
        "        assert np.array_equal(client.submit(f, x).result(), f(x))\n"
    )


def test_what_a_script_defines_on_its_own_cluster(tmp_path):
    """These workers import the script, so it has used tensorkit before they get a task."""
    script = tmp_path / "script.py"
    script.write_text(
        f"{SCRIPT}\nif __name__ == '__main__':\n"
        "    from distributed import Client\n"
        "    tk.Backend.instance().set_threads_number(3)\n"
        "    with Client(n_workers=1, host='127.0.0.1', dashboard_address=None) as client:\n"
        "        for f in things:\n"
        "            assert np.array_equal(client.submit(f, x).result(), f(x))\n"
        "        print(client.submit(lambda: tk.Backend.instance().threads_number).result())\n"
    )
    with environment_without_a_cap():
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "1", done.stderr


def test_workers_do_not_oversubscribe_the_cores(client):
    """Dask has a thread for each core, so tensorkit must add none."""
    found = on_each_worker(client, lambda: tk.Backend.instance().threads_number)
    assert found == [1, 1]
    # Dask rounds each worker's share up.
    assert sum(client.nthreads().values()) <= CPU_COUNT + 1


def test_nor_does_one_without_a_nanny(run_python):
    with environment_without_a_cap():
        done = run_python("""
            import tensorkit as tk
            from distributed import Client
            address = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
            with Client(processes=False, **address) as client:
                print(client.submit(lambda: tk.Backend.instance().threads_number).result())
        """)
    assert done.stdout == "1\n"


def test_nor_do_joblibs(run_python):
    with environment_without_a_cap():
        cores = usable_cores()
        done = run_python("""
            import joblib, tensorkit as tk
            task = joblib.delayed(lambda: tk.Backend.instance().threads_number)
            print(max(joblib.Parallel(2)(task() for _ in range(4))))
        """)
    assert 2 * int(done.stdout) <= max(cores, 2)
