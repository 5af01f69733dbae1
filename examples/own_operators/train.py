"""Trains through two operators of our own: `python examples/own_operators/train.py`."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from tensorkit import Ops, nn

FOLDER = Path(__file__).resolve().parent
sys.path.insert(0, str(FOLDER))  # `python -I` leaves it out.
from custom_ops import moving_average, snake  # noqa: E402


class Snake(nn.Layer):
    """Learns a frequency for each channel, as a logarithm so that it stays positive."""

    def setup(self, shape):
        self.logarithm = self.parameter((shape[-1],), "zeros")

    def forward(self, x):
        return snake(x, Ops.exp(self.logarithm))


class MovingAverage(nn.Layer):
    """Learns a decay for each channel, as a logit so that it stays between 0 and 1."""

    def setup(self, shape):
        self.logit = self.parameter((shape[-1],), np.linspace(-1, 3, shape[-1]))

    def forward(self, x):
        # A step sees only earlier ones, so padding never reaches a real step: pass the lengths on.
        return self.with_lengths(moving_average(x, Ops.sigmoid(self.logit)), self.lengths(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=60)
    options = parser.parse_args()

    data = np.load(FOLDER.parent / "japanese_vowels.npz")
    x, y, lengths = data["x_train"], data["y_train"], data["len_train"]
    model = nn.Sequential(
        nn.Standardize(), nn.Dense(32, Snake()), MovingAverage(), nn.LastStep(), nn.Dense(9)
    ).to(options.device)
    trainer = nn.Trainer(model, "cross_entropy", nn.Adam(1e-2), seed=0)
    trainer.fit(x, y, epochs=options.epochs, lengths=lengths)
    scores = model.predict(data["x_test"], lengths=data["len_test"])
    print(f"training loss: {trainer.evaluate(x, y, lengths=lengths):.5f}")
    print(f"test accuracy: {np.mean(scores.argmax(1) == data['y_test']):.1%}")

    # `explain` gives each kernel a line, and its formulas the next.
    lines = trainer.explain(x, y, lengths=lengths).splitlines()
    place = next(number for number, line in enumerate(lines) if "snake(" in line)
    print("the kernel that computes snake:", *lines[place - 1 : place + 1], sep="\n")

    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.safetensors")
        loaded = nn.load(f"{folder}/model.safetensors", custom=[Snake, MovingAverage])
    again = loaded.to(options.device).predict(data["x_test"], lengths=data["len_test"])
    print(f"the same scores after saving and loading: {np.array_equal(again, scores)}")


if __name__ == "__main__":
    main()
