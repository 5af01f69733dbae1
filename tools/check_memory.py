"""Make and drop many shapes, compiled functions and models, and print what memory stays.

    python tools/check_memory.py [shapes] [closures] [models]

It needs Linux. The exit status is 1 if the process grows by over 5% in the last third of a run.
"""

import argparse
import gc
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import tensorkit as tk
from tensorkit import Ops, nn
from tensorkit.kernels import cache

REPORTS = 9
UNARY = [Ops.tanh, Ops.relu, Ops.abs, Ops.sqr, Ops.neg, Ops.sigmoid]


def normal(random, *shape, dtype="float32"):
    return random.standard_normal(shape).astype(dtype)


@tk.compile
def standardized(x):
    return (x - tk.mean(x, -1, keepdims=True)) / x.shape[-1]


OPERATORS = [
    lambda x: Ops.add(x, x[0]),
    lambda x: Ops.exp(x.T),
    lambda x: Ops.sum_reduce(x, x.size % 3),
    lambda x: tk.softmax(x),
    lambda x: tk.matmul(x, x[0].T),
    lambda x: tk.concatenate([x, x], x.size % 3),
    lambda x: tk.transform_path(x, lead_lag=True),
    lambda x: tk.signature(x[..., :3], 2),
    lambda x: tk.attention(*[x[:, :, None]] * 3),
    standardized,
]


def shapes(random, number):
    """A shape that no other number gives, through three operators."""
    shape = 1 + number % 10, 2 + number // 10 % 40, 1 + number // 400
    x = normal(random, *shape, dtype=random.choice(["float32", "float64"]))
    for operator in random.choice(OPERATORS, 3, replace=False):
        operator(x)


def closures(random, number):
    """A function that captures an array, and a scalar op with a kernel of its own."""
    weights, steps = normal(random, 64, 256), random.choice(UNARY, 3)
    shifted = tk.scalar_op(lambda x: x + number, name="shifted")

    def loss(x):
        for step in steps:
            x = step(x)
        return Ops.sum_reduce(x * weights)

    tk.compile(tk.grad(loss) if number % 2 else loss)(shifted(weights))


def users_layer(ballast):
    class Gain(nn.Layer):
        def setup(self, shape):
            self.gain = self.parameter(shape[-1], 1.0)

        def forward(self, x):
            return x * self.gain + ballast[0, 0]

    return Gain()


def models(random, number):
    """A model of its own widths and layers, which is fitted and predicts."""

    def width():
        return int(random.integers(2, 48))

    of_series = [
        lambda: [nn.Flatten()],
        lambda: [nn.GRU(width())],
        lambda: [nn.Conv1d(width(), 2), nn.MeanPool()],
        lambda: [nn.Signature(2)],
    ]
    of_rows = [
        lambda: nn.Dense(width(), random.choice(UNARY)),
        lambda: nn.Dropout(random.uniform(0.1, 0.5)),
        lambda: users_layer(normal(random, 64, 256)),
        nn.LayerNorm,
    ]
    layers = [*random.choice(of_series)(), *(make() for make in random.choice(of_rows, 2))]
    model = nn.Sequential(*layers, nn.Dense(2))
    x = normal(random, 32, 3 + number % 5, 1 + number % 4)
    optimizer = nn.Adam() if number % 2 else nn.SGD()
    nn.Trainer(model, "mse", optimizer, seed=0).fit(x, x[:, :2, 0], epochs=1, batch_size=16)
    model.predict(x)


RUNS = {"shapes": (shapes, 10_000), "closures": (closures, 10_000), "models": (models, 1000)}


def report(name, done):
    """Prints a row, and gives the resident bytes."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    files = [each.stat().st_size for each in cache.cache_entries(cache.cache_folder())]
    mappings = Path("/proc/self/maps").read_text().count("\n")
    cells = name, done, resident >> 20, sys.getallocatedblocks(), mappings, tk.compilation_count()
    print("|", *(f"{each} |" for each in (*cells, len(files), sum(files) >> 10)), flush=True)
    return resident


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="*", choices=list(RUNS))
    options = parser.parse_args()
    print("| Run | Done | Resident MiB | Python blocks | Mappings | Loads | Files | KiB on disk |")
    print("|---" * 8 + "|")
    has_grown = False
    for name in options.runs or RUNS:
        (run, count), random, sizes = RUNS[name], np.random.default_rng(0), []
        for numbers in np.array_split(np.arange(count), REPORTS):
            for number in numbers.tolist():
                run(random, number)
            sizes.append(report(name, number + 1))
        has_grown |= sizes[-1] > 1.05 * sizes[-1 - REPORTS // 3]
    return has_grown


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TENSORKIT_CACHE_DIR"]:
        sys.exit(main())
