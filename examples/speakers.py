"""Tells nine speakers apart by the signature of a vowel: `python examples/speakers.py`.

The utterances have 7 to 29 steps. A logistic regression on all 29 is the baseline.
"""

from pathlib import Path

import numpy as np

from tensorkit import nn

data = np.load(Path(__file__).with_name("japanese_vowels.npz"))
x, y, x_test, y_test = (data[name] for name in ("x_train", "y_train", "x_test", "y_test"))

signature = nn.Signature(2, time_aug=True, basepoint=True)
model = nn.Sequential(
    nn.Standardize(), signature, nn.Standardize(), nn.Dense(64, "relu"), nn.Dense(9)
)
trainer = nn.Trainer(model, loss="cross_entropy", optimizer=nn.Adam(3e-3), seed=0)
trainer.fit(x, y, epochs=100, batch_size=32, lengths=data["len_train"])
scores = model.predict(x_test, lengths=data["len_test"])

linear = nn.Sequential(nn.Flatten(), nn.Standardize(), nn.Dense(9))
nn.Trainer(linear, "cross_entropy", nn.LBFGS(l2=1 / len(x)), seed=0).fit(x, y)
for name, found in ("signature", scores), ("linear baseline", linear.predict(x_test)):
    print(f"{name}: {np.mean(found.argmax(1) == y_test):.1%}")
