"""Exported models predict as they do in Python."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkit as tk
from tensorkit import Ops, nn
from tensorkit.nn.layers import ACTIVATIONS
from tests.export.compiled import BAD_STEPS, REFUSED, STRICT, Exported, run
from tests.nn.reference import assert_close, built, normal
from tests.nn.series import LAYERS, SERIES, SeriesTwin, around, each_layer, some_series

X = normal(9, 5)
TABLES = {
    "dense": lambda: [nn.Dense(37, "relu"), nn.Dense(300, "tanh"), nn.Dense(1)],
    "softmax": lambda: [nn.Dense(4, "softmax"), nn.Dense(40, "log_softmax", use_bias=False)],
    "norms": lambda: [nn.Standardize(), nn.BatchNorm(), nn.Dense(20), nn.LayerNorm()],
    "units": lambda: [nn.Dense(2), nn.Rescale(), nn.Dense(2)],
    "others": lambda: [nn.PReLU(), nn.Dropout(), nn.Residual(nn.Dense(5, "gelu")), nn.Flatten()],
    "long sums": lambda: [nn.Dense(1100), nn.Dense(3)],
}


def assert_same_series(exported, expected, series, tolerance=2e-5):
    for x, wanted in zip(series, expected, strict=True):
        y, steps = exported.predict_series(x)
        assert_close(y[: wanted.size].reshape(wanted.shape), wanted, tolerance)
        assert steps == (len(wanted) if wanted.ndim > 1 else 1)
        assert not y[wanted.size :].any()


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("layers", TABLES.values(), ids=TABLES)
def test_a_model_of_tables(layers, dtype, tolerance, tmp_path):
    model = built(nn.Sequential(*layers(), dtype=dtype), X)
    exported = Exported(model, tmp_path)
    assert exported.gives == dtype
    assert_close(exported.predict(X), model.predict(X), tolerance)
    assert "predict_series" not in exported.text


@each_layer
def test_a_model_of_series(make, tmp_path):
    model = around(make())
    assert_same_series(exported := Exported(model, tmp_path), model.predict(SERIES), SERIES)
    longest = np.stack(some_series([9, 9]))
    assert_close(exported.predict(longest), model.predict(longest).reshape(2, -1), 2e-5)


@pytest.mark.parametrize("name", ["lstm", "attention", "signature"])
def test_longer_series_against_pytorch(name, tmp_path):
    model, series = around(LAYERS[name]()), some_series([2, 70, 150])
    expected = [each.detach().numpy() for each in SeriesTwin(model).each(series)]
    assert_same_series(Exported(model, tmp_path, max_steps=150), expected, series, 1e-4)


def test_every_layer_of_the_package_is_tested():
    models = [nn.Sequential(*x()) for x in TABLES.values()] + [x() for x in LAYERS.values()]
    tested = {type(layer) for each in models for layer in each.named_layers().values()}
    public = [getattr(nn, name) for name in nn.__all__]
    layers = {x for x in public if isinstance(x, type) and issubclass(x, nn.Layer)}
    # Those have tests of their own.
    assert layers - tested == {nn.Layer, nn.Activation, nn.Embedding, nn.Recurrent}


@pytest.mark.parametrize("dtype, ulps", [("float32", 8), ("float64", 8)])
def test_every_activation(dtype, ulps, tmp_path):
    functions = [f for name, f in ACTIVATIONS.items() if "softmax" not in name]
    model = nn.Activation(lambda x: tk.concatenate([f(x) for f in functions], 1), dtype=dtype)
    x = np.concatenate([3 * normal(200), [0, -0.0, 0.5, 2.5, 1e-40, 100, -100, 1e10, -3e38]])
    found = Exported(model.build(x := x.astype(dtype)[:, None]), tmp_path).predict(x)
    tk.testing.assert_close(found, model.predict(x), ulps=ulps)


@pytest.mark.parametrize("dtype", ["int64", "int32", "float32"])
def test_tokens(dtype, tmp_path):
    tokens = np.array([[3, 0, 9, 4], [1, 1, 2, 8]], dtype)
    model = built(nn.Sequential(nn.Embedding(10, 6), nn.GRU(3)), tokens)
    exported = Exported(model, tmp_path)
    assert exported.takes == dtype
    assert_close(exported.predict(tokens), model.predict(tokens), 2e-5)
    assert_same_series(exported, model.predict(tokens[:, :2]), tokens[:, :2])
    exported.predict(tokens + 1, REFUSED)
    exported.predict(tokens - 1, REFUSED)


class Nested(nn.Recurrent):
    """Its cell has a loop of its own, and reads an array that is neither C-ordered nor float32."""

    table = np.arange(16.0).reshape(4, 4).T[::-1] / 16

    def setup(self, shape):
        self.weight = self.parameter((shape[-1], 4))

    def cell(self, state, x):
        drive = tk.cast((x @ self.weight)[:, None] * self.table, x.dtype)
        return tk.scan(lambda h, row: (Ops.tanh(h + row), None), state, drive)[0]


def test_a_cell_of_ones_own(tmp_path):
    model = around(Nested(4, sequences=True))
    assert_same_series(Exported(model, tmp_path), model.predict(SERIES), SERIES)


@tk.kernel
def _across_lanes(k, x, out, *, lanes):
    for (row,) in k.tasks(x.shape[0], lanes=lanes):
        total, tile = k.variable(0, x.dtype, per_lane=True), k.scratch(k.width, x.dtype)
        for i in k.lanes(x.shape[1]):
            total.value += x[row, i]
        tile[k.lane] = k.reduce_lanes(Ops.add, total.value) + k.lane
        k.barrier()
        square = k.transpose_lanes([tile[k.width - 1 - k.lane] * (i + 1) for i in range(k.width)])
        out[row, k.lane] = square[0] - square[-1]


@pytest.mark.parametrize("lanes", [1, 4, 8])
def test_a_kernel_whose_lanes_work_together(lanes, tmp_path):
    op = tk.Operator(
        "across",
        shape=lambda x: tk.TensorSpec((x.shape[0], lanes), x.dtype),
        kernel=lambda x, out: _across_lanes(x, out, lanes=lanes),
    )
    found = Exported(nn.Activation(op).build(X), tmp_path).predict(X)
    assert_close(found, np.tile((lanes - 1.0) * np.arange(1, lanes + 1), (len(X), 1)), 2e-5)


@tk.kernel
def _with_rare_values(k, x, out):
    for (row,) in k.tasks(x.shape[0], lanes=16):
        total = k.variable(0, x.dtype, per_lane=True)
        for i in k.lanes(x.shape[1]):
            total.value += Ops.sigmoid(x[row, i])
            out[row, i] = Ops.exp(x[row, i])
            out[row, i] += Ops.sigmoid(-out[row, i])
        k.barrier()
        out[row, 0] = k.reduce_lanes(Ops.add, total.value)


@pytest.mark.parametrize("width", [3, 16, 29, 45])
def test_a_rare_value_in_any_lane(width, tmp_path):
    op = tk.Operator("rare", shape=lambda x: x, kernel=_with_rare_values)
    x = np.concatenate([normal(width, width) + extreme * np.eye(width) for extreme in (-500, 500)])
    x = x.astype("float32").astype("float64")
    with np.errstate(over="ignore"):
        expected = np.exp(x) + 1 / (1 + np.exp(np.exp(x)))
        expected[:, 0] = (1 / (1 + np.exp(-x))).sum(1)
        expected = expected.astype("float32")
    found = Exported(nn.Activation(op).build(x), tmp_path, (*STRICT, "-O2")).predict(x)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "uint8", "bool"])
def test_other_dtypes_inside(dtype, tmp_path):
    table = tk.cast(np.array([0, 1, 2.7, 100, 0]), dtype)
    model = nn.Activation(lambda x: tk.transpose(tk.cast(40 * x, dtype)).T * table).build(X)
    assert np.array_equal(Exported(model, tmp_path).predict(X), model.predict(X))


def test_extreme_numbers_keep_their_values(tmp_path):
    floats = np.array([np.inf, -np.inf, np.nan, -0.0, 1e-45, 3.4028235e38, 1e16, 0.1], "float32")
    whole = np.array([-(2**63), 2**63 - 1])
    for table in floats, floats.astype("float64") / 3, whole, whole.astype("int32"):
        model = nn.Activation(lambda x, table=table: Ops.if_then_else(x, table, 1))
        found = Exported(model.build(x := np.ones((1, 1))), tmp_path).predict(x)
        tk.testing.assert_close(found[0], table, ulps=0)


def test_standardize_gets_float64_data_as_it_is(tmp_path):
    x = 1.7e9 + 100 * normal(64, 2).astype("float64")
    for data in x, x.astype("int64"):
        model = nn.Sequential(nn.Standardize(), nn.Dense(1))
        nn.Trainer(model, seed=0).fit(data, x[:, 0] > 1.7e9, epochs=1)
        assert_close(Exported(model, tmp_path).predict(x), model.predict(x), 2e-5)
    assert Exported(model, tmp_path, dtype="float32").takes == "float32"


def test_what_python_refuses_is_refused(tmp_path):
    exported = Exported(around(nn.Conv1d(2, 4), nn.Flatten()), tmp_path)
    x = np.stack(some_series([9, 9, 9]))
    for short in x[0, :3], x[0, :8]:
        y, steps = exported.predict_series(short, REFUSED)
        assert (y == 7).all() and steps == -1
    exported.predict_series(x[0, :0], BAD_STEPS)
    exported.predict_series(x.reshape(-1, 3), BAD_STEPS)
    x[1, 8, 2] = np.nan
    assert (exported.predict(x, REFUSED) == 7).all(1).tolist() == [False, True, True]


def test_a_model_on_the_gpu(cuda, tmp_path):
    tk.export_c(around(nn.LSTM(4), device=cuda), tmp_path / "gpu.c")
    tk.export_c(around(nn.LSTM(4)), tmp_path / "cpu.c")
    assert (tmp_path / "gpu.c").read_text() == (tmp_path / "cpu.c").read_text()


def _everything():
    signatures = nn.Signature(3, prefixes=True, time_aug=True), nn.Dense(5, "gelu")
    series = nn.Conv1d(6, 2, "silu"), nn.MultiHeadAttention(2), nn.LSTM(20, sequences=True)
    return around(*signatures, *series, nn.LogSignature(2), nn.LayerNorm())


@pytest.mark.parametrize("flags", ["-O0", "-O2", "-O3 -march=native -std=gnu11", "-Os"])
def test_with_other_flags(flags, tmp_path):
    exported = Exported(model := _everything(), tmp_path, [*STRICT, *flags.split()])
    assert_same_series(exported, model.predict(SERIES), SERIES, 1e-4)


@pytest.mark.parametrize("max_steps", [9, 300])
def test_under_the_sanitizers(max_steps, tmp_path):
    """With each series in memory of just its size, and workspaces on the stack and the heap."""
    tk.export_c(model := _everything(), tmp_path / "model.c", max_steps=max_steps)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "model.c"
        int main(void) {
          for (int steps = 2; steps < 10; ++steps) {
            float *x = malloc(3 * steps * sizeof *x), y[MODEL_OUTPUTS];
            for (int i = 0; i < 3 * steps; ++i) x[i] = i % 7 / 8.0f;
            if (model_predict_series(x, steps, y, NULL)) return 1;
            printf("%.9g %.9g ", y[0], y[1]);
            free(x);
          }
        }
    """)
    checks = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
    run("gcc", *STRICT, *checks, tmp_path / "main.c", "-o", tmp_path / "main", "-lm")
    printed = run("env", "ASAN_OPTIONS=detect_leaks=0", tmp_path / "main").split()
    series = [np.arange(3 * steps).reshape(-1, 3) % 7 / 8 for steps in range(2, 10)]
    assert_close(np.array(printed, "float32").reshape(-1, 2), model.predict(series), 1e-4)


@settings(max_examples=8)
@given(st.lists(st.sampled_from(sorted(LAYERS)), min_size=2, max_size=2), st.integers(1, 19))
def test_layers_in_any_order(tmp_path_factory, names, width):
    series = some_series([16, 23, 19])
    first = nn.Sequential(nn.Dense(width, "tanh"), LAYERS[names[0]](), nn.Dense(3)).build(series)
    is_series = isinstance(first.predict(series), list)
    model = built(nn.Sequential(first, *[LAYERS[names[1]]()] * is_series), series)
    exported = Exported(model, tmp_path_factory.mktemp("export"))
    assert_same_series(exported, model.predict(series), series, 2e-4)
