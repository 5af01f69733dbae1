"""Training and predicting among threads, signals and terminals, and for a long time."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkit import nn
from tests.nn.reference import X, assert_holds, fit, noisy, normal, perceptron, tensors

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs signals, a pty or /proc")
START = """
    import os, sys, numpy as np
    from tensorkit import nn
    x = np.random.default_rng(0).normal(size=(1000, 3)).astype("float32")
    def make():
        return nn.Trainer(nn.Dense(3), seed=0)
"""


@pytest.mark.parametrize("make", [nn.Adam, nn.LBFGS, nn.LevenbergMarquardt])
def test_any_number_of_threads_gives_the_same_bits(make, threads):
    x, y, found = normal(4096, 20), normal(4096, 1), []
    for count in (1, 3):
        threads(count)
        model = nn.Sequential(nn.Standardize(), nn.Dense(24, "tanh"), nn.Dense(1))
        history = nn.Trainer(model, "mse", make(), seed=0).fit(x, y, epochs=3, batch_size=2048)
        found.append((history.loss, model.predict(x).tobytes()))
    assert found[0] == found[1]


def test_python_threads_calling_one_model_get_the_serial_results(threads):
    threads(2)
    inputs = [normal(300 + 100 * (i % 2), 3, seed=i) for i in range(20)]
    model = nn.Sequential(nn.Dense(200, "tanh"), nn.LayerNorm(), nn.Dense(2))
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda x: model.predict(x).tobytes(), inputs * 20))
    assert found == [model.predict(x).tobytes() for x in inputs] * 20


def test_python_threads_training_models_that_share_plans_get_the_serial_results(device):
    def losses(seed):
        return fit(nn.Trainer(noisy(device), seed=seed), 20).loss

    expected = list(map(losses, range(6)))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(losses, range(6))) == expected


def test_python_threads_sharing_a_trainer_lose_no_step():
    shared, serial = (nn.Trainer(nn.Dense(3), seed=0) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: shared.step(X, X), range(400)))
    assert sorted(found) == sorted(serial.step(X, X) for _ in range(400))
    assert_holds(shared.model, serial.model)


def test_an_error_within_an_epoch_undoes_it_and_keeps_the_history():
    def rate(step):
        if step == 7:
            raise KeyboardInterrupt
        return 1e-3

    broken, whole = (nn.Trainer(perceptron(), "mse", nn.Adam(x), seed=0) for x in (rate, 1e-3))
    with pytest.raises(KeyboardInterrupt):
        fit(broken, 5)
    assert (broken.history.reason, broken.history.loss) == ("interrupted", fit(whole, 2).loss)
    assert_holds(broken.model, tensors(whole.model))


@on_linux
def test_ctrl_c_stops_an_epoch_that_would_take_minutes_and_training_goes_on(run_python):
    script = """
    import signal, threading, time
    def wide():
        return nn.Trainer(nn.Sequential(nn.Dense(700), nn.Dense(700), nn.Dense(3)), seed=0)
    broken, whole = wide(), wide()
    endless = np.broadcast_to(x[:1], (3_000_000, 3))
    for each in (broken, whole):
        each.fit(x[:8], x[:8], epochs=1, batch_size=1)
    def interrupt(last):
        while broken.history is last:
            time.sleep(0.01)
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    threading.Thread(target=interrupt, args=[broken.history], daemon=True).start()
    try:
        broken.fit(endless, endless, epochs=1, batch_size=1)
    except KeyboardInterrupt:
        print(broken.history.reason, broken.steps, broken.epochs)
    losses = [each.fit(x[:8], x[:8], epochs=2, batch_size=1).loss for each in (broken, whole)]
    print(losses[0] == losses[1])
    """
    assert run_python(START + script).stdout.split() == ["interrupted", "8", "1", "True"]


def test_progress_is_quiet_when_piped(run_python):
    script = """
    make().fit(x, x, epochs=3)
    assert "tqdm" not in sys.modules
    """
    done = run_python(START + script)
    assert (done.stdout, done.stderr) == ("", "")


@on_linux
def test_progress_is_shown_on_a_terminal_unless_it_is_turned_off(run_python):
    pytest.importorskip("tqdm")
    script = """
    import termios
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    sys.stderr = open(terminal, "w")
    make().fit(x, x, epochs=7, progress=False)
    history = make().fit(x, x, epochs=3, validation=(x, x))
    print("end", file=sys.stderr, flush=True)
    shown = b""
    while b"end" not in shown:
        shown += os.read(screen, 4096)
    print(f"loss {history.loss[-1]:.4g}, validation {history.validation_loss[-1]:.4g}")
    print(shown.decode())
    """
    last, shown = run_python(START + script, PYTHONUTF8=1).stdout.split("\n", 1)
    assert all(text in shown for text in ("100%", "epoch 3/3", last))
    assert "/7" not in shown


@on_linux
def test_memory_is_flat_over_a_million_steps(run_python):
    script = """
    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
    def train(fits):
        for _ in range(fits):
            trainer.fit(x, x, epochs=10, batch_size=1)
            for _ in range(500):
                trainer.step(x[:4], x[:4])
        return resident()
    trainer = make()
    before = train(5)
    print(train(100) - before, trainer.steps)
    """
    growth, steps = map(int, run_python(START + script).stdout.split())
    assert steps > 10**6
    assert growth < 1 << 20


def test_a_module_of_nn_is_found_before_any_of_its_names(run_python):
    assert "losses" in run_python("from tensorkit import nn; print(nn.losses.__name__)").stdout
