"""The public names of `nn` come from its modules."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tensorkit import nn


def test_type_checkers_see_the_same_modules():
    stub = ast.parse(Path(nn.__file__).with_suffix(".pyi").read_text())
    starred = {each.module for each in stub.body if each.names[0].name == "*"}
    assert starred == {f"tensorkit.nn.{each}" for each in nn._MODULES.split()}


def test_only_classes_and_load_are_public():
    names = {}
    exec("from tensorkit.nn import *", names)
    assert {n for n, x in names.items() if not isinstance(x, type)} == {"__builtins__", "load"}
    assert {"Dense", "LSTM", "Trainer"} <= set(dir(nn))
    with pytest.raises(AttributeError, match="has no attribute 'Descent'"):
        _ = nn.Descent


def test_a_dense_network_imports_nothing_for_series_or_files():
    script = "import sys; from tensorkit.nn import Adam, Dense, Trainer; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "tensorkit.nn.trainer" in loaded
    assert not {"tensorkit.nn.saving", "tensorkit.operators.signatures"} & set(loaded)
