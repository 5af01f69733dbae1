"""Feeds mutated shapes and model files to their readers, under a cap on memory and on time.

    python -m tests.fuzz.readers {text,bytes,header,description} [--first SEED] [--count N]

It prints each seed that was not either read correctly or refused clearly, and then the outcomes.
"""

import argparse
import copy
import json
import math
import random
import re
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import tensorkit as tk
from tensorkit import nn
from tensorkit.nn.files import read_file, write_file

SPARE_BYTES, SECONDS, LONGEST_MESSAGE = 1 << 30, 5, 700
X = np.random.default_rng(0).integers(0, 5, (4, 6, 2)).astype("float32")
Y = X[:, 0]

NUMBERS = [
    0,
    1,
    2,
    3,
    -1,
    9,
    16,
    31,
    33,
    1000,
    10**6,
    2**31 - 1,
    2**31,
    2**62,
    2**63,
    2**64,
    10**400,
]
NUMBERS += [0.5, 2.0, -0.0, 1e-320, 1e308, math.nan, math.inf, -math.inf]
OTHERS = [None, True, False, "", "same", "relu", "x" * 10_000, "\ud800", [], {}, [[]], [1] * 10_000]
OTHERS += [{"same": 0}, {"same": -1}, {"same": 10**9}, {"tensor": "none"}, {"tensor": "argument/0"}]
OTHERS += [{"list": []}, {"tuple": [1, 2]}, {"dict": [[{"list": []}, 1]]}, {"dict": [1]}]
NAMES = [*nn.__all__, "tanh", "softmax", "__class__", "__dict__", "_input", "forward", "dtype"]
NAMES += ["float64", "bool", "bfloat16", "F64", "BF16", "F8_E4M3", "U8", "C64", "degree", "dyadic"]
# Stands for text that `json.dumps` would not write.
RAW = "<raw>"


class Projected(nn.Layer):
    def __init__(self, matrix):
        self.matrix = matrix

    def setup(self, shape):
        self.inner = nn.Dense(2)

    def forward(self, x):
        return self.inner(x @ self.matrix)


def trainers():
    shared, schedule = nn.Dense(2, nn.PReLU()), nn.CosineDecay(0.1, 8, warmup=1)
    windows = nn.Conv1d(2, 2, stride=1, dilation=1, padding="causal"), nn.MaxPool(2, 1)
    paths = nn.TransformPath(time_aug=True), nn.LogSignature(2, window=3, step=1)
    series = nn.MultiHeadAttention(1, 2), nn.GRU(2, sequences=True), nn.LastStep()
    rows = nn.Standardize(), nn.Residual(shared, nn.BatchNorm(), shared), nn.Dropout(0.1)
    parts = [
        ((*rows, nn.MeanPool()), nn.Huber(0.5), nn.Adam(schedule, (0.9, 0.99), clip_norm=1.0)),
        ((*windows, nn.Flatten(), Projected(np.ones((10, 3)))), "mse", nn.LBFGS(2)),
        ((*paths, nn.MeanPool(), nn.Dense(2)), "mae", nn.SGD(0.1, 0.9)),
        (series, "mse", nn.SGD(nn.ExponentialDecay(0.1, 0.5, epochs=2))),
        ((nn.Embedding(5, 1), nn.Flatten(), nn.Dense(2)), "mse", nn.LevenbergMarquardt()),
    ]
    return [nn.Trainer(nn.Sequential(*layers), *rest, seed=0) for layers, *rest in parts]


class Sample:
    """A trainer's file, and what its model predicts."""

    def __init__(self, trainer, path):
        trainer.fit(X, Y, epochs=1)
        trainer.save(path)
        self.path, self.data, self.expected = path, path.read_bytes(), trainer.model.predict(X)
        self.description, self.tensors = read_file(path)


def places(node):
    """Each container within `node`, with each of its keys."""
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(min(len(node), 20)):
            yield node, key
            yield from places(node[key])


def mutated_json(chance, text):
    root, raw = [json.loads(text)], "null"
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        found = list(places(root))
        numeric = [(node, key) for node, key in found if type(node[key]) in (int, float)]
        match chance.randrange(10), chance.choice(found):
            case 0 | 1 | 2, _ if numeric:
                node, key = chance.choice(numeric)
                node[key] = chance.choice(NUMBERS)
            case 3, (node, key) if node is not root:
                del node[key]
            case 4, (node, key):
                other, name = chance.choice(found)
                node[key] = copy.deepcopy(other[name])
            case 5, (list() as node, key) if node is not root:
                node[key:key] = [copy.deepcopy(node[key])] * chance.choice([1, 2, 100])
            case 5, (dict() as node, key):
                node[chance.choice(NAMES)] = node.pop(key)
            case 6, (node, key):
                layer = '{"class": {"built_in": "Sequential"}, "keywords": {}, "arguments": ['
                start, end = chance.choice([("[", "]"), ('{"list": [', "]}"), (layer, "]}")])
                depth, inner = chance.choice([1, 30, 150, 300, 100_000]), json.dumps(node[key])
                twice = f"{inner}, {json.dumps(key)}: {json.dumps(chance.choice(NUMBERS))}"
                raw = chance.choice([start * depth + inner + end * depth] * 3 + [twice, "9" * 9999])
                node[key] = RAW
            case 7, (node, key):
                node[key] = chance.choice([name := chance.choice(NAMES), {"built_in": name}])
            case _, (node, key):
                node[key] = copy.deepcopy(chance.choice(OTHERS + NUMBERS))
    return json.dumps(root[0]).replace(json.dumps(RAW), raw)


def mutate_bytes(chance, sample):
    data = bytearray(sample.data)
    for _ in range(chance.randint(1, 3)):
        start, size = chance.randrange(chance.choice([8, len(data) + 1])), chance.choice([1, 8, 99])
        patch = chance.choice([b"", chance.randbytes(size), b"\xff" * size, bytes(size), b"9" * 20])
        data[start : start + chance.choice([0, size, size, len(data)])] = patch
    sample.path.write_bytes(data)


def mutate_header(chance, sample):
    end = 8 + int.from_bytes(sample.data[:8], "little")
    header = mutated_json(chance, sample.data[8:end]).encode()
    sample.path.write_bytes(len(header).to_bytes(8, "little") + header + sample.data[end:])


def mutate_description(chance, sample):
    """The checksum matches, as it would if another program had written the file."""
    tensors = dict(sample.tensors)
    if chance.randrange(8):
        write_file(sample.path, mutated_json(chance, sample.description), tensors)
        return
    x = tensors.pop(name := chance.choice(sorted(tensors)))
    with np.errstate(all="ignore"):
        filled = np.full(x.shape, chance.choice([-1, 2**40, 1e30, math.nan])).astype(x.dtype)
    changed = chance.choice(
        [x[None], x.astype(chance.choice("?hdQF")), filled, filled, x.ravel()[:0]]
    )
    tensors[chance.choice([name, name, name, name + "x"])] = changed
    write_file(sample.path, sample.description, tensors)


def require_clear(error, *named):
    message = str(error)
    assert len(message) <= LONGEST_MESSAGE, f"a message of {len(message)} characters"
    assert all(each in message for each in named) and re.match(r"[\w., ]+: ", message), message
    assert not re.search(r"Error\(", message), message


def try_file(chance, sample, mutate):
    mutate(chance, sample)
    try:
        trainer = nn.Trainer.load(sample.path, custom=[Projected])
    except ValueError as error:
        require_clear(error, sample.path.name)
        return "refused"
    if mutate is not mutate_description:
        assert np.array_equal(trainer.model.predict(X), sample.expected), "was misread"
        return "read"
    try:
        trainer.model.predict(X)
        trainer.fit(X, Y, epochs=1)
    except ValueError as error:
        require_clear(error)
        return "refused when used"
    return "read"


def try_text(chance):
    separator = chance.choice([" ", ",", "x", ", ", "--", "\n"])
    pieces = [separator] * 12 + [*"0123", "17", " ", "\t", "\0", "-", "+", "_", ".", "e", "\ud800"]
    pieces += [*"\u0663\u00b2\u00a0\ufeff", str(2**31), str(2**63 - 1), str(2**63), "0" * 70]
    chosen = chance.choices(pieces, k=chance.randrange(24))
    text = "".join(x * (10**5 if chance.randrange(200) == 0 else 1) for x in chosen)
    tokens = [each.strip() for each in text.split(separator) if each.strip()]
    expected = None
    if len(tokens) <= 8 and all(re.fullmatch("[0-9]{1,64}", each) for each in tokens):
        extents = tuple(map(int, tokens))
        expected = extents if max([math.prod(extents), *extents]) < 2**63 else None
    try:
        found = tk.string_to_shape(text, separator)
    except ValueError as error:
        assert expected is None, f"{text!r:.80} was refused"
        require_clear(error, "string_to_shape")
        return "refused"
    assert found == expected, f"{text!r:.80} gave {found}"
    return "read"


def out_of_time(*_):
    raise TimeoutError(f"took more than {SECONDS} s")


def main(folder):
    import resource  # Windows has none, and pytest imports this file.

    mutations = {"bytes": mutate_bytes, "header": mutate_header, "description": mutate_description}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="+", choices=["text", *mutations])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=10_000)
    options = parser.parse_args()
    tk.Backend.instance().set_threads_number(1)
    samples = [Sample(each, folder / "model.safetensors") for each in trainers()]
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES,) * 2)
    signal.signal(signal.SIGPROF, out_of_time)
    outcomes = Counter()
    for kind in options.kinds:
        for seed in range(options.first, options.first + options.count):
            chance = random.Random(seed)
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            try:
                if kind == "text":
                    outcome = try_text(chance)
                else:
                    outcome = try_file(chance, chance.choice(samples), mutations[kind])
            except Exception as error:
                print(
                    f"{kind} {seed}: {type(error).__name__}: {str(error)!a:.300}", file=sys.stderr
                )
                outcome = "failed"
            outcomes[f"{kind} {outcome}"] += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps(outcomes))
    return any(each.endswith("failed") for each in outcomes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
