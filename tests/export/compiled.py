"""Exports a model, compiles it with gcc, and calls it."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest

import tensorkit as tk

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
OK, REFUSED, BAD_STEPS = range(3)
_DTYPES = {"float": "f4", "double": "f8", "int": "i4", "long long": "i8", "unsigned char": "u1"}


def run(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _pointer(array):
    return array.ctypes.data_as(ctypes.c_void_p)


class Exported:
    def __init__(self, model, folder, flags=(*STRICT, "-O1"), **options):
        self.path = folder / f"model{len(list(folder.iterdir()))}.c"
        tk.export_c(model, self.path, **options)
        self.text = self.path.read_text("ascii")
        binary = self.path.with_suffix(".so")
        run("gcc", *flags, "-shared", "-fPIC", "-Wl,--no-undefined", self.path, "-o", binary, "-lm")
        self.library = ctypes.CDLL(str(binary))
        self.takes, self.gives = (
            np.dtype(_DTYPES[re.search(rf"typedef (.*) model_{role};", self.text)[1]])
            for role in ("input", "output")
        )
        self.outputs = int(re.search(r"MODEL_OUTPUTS = (\d+)", self.text)[1])

    def predict(self, x, status=OK):
        x, y = np.ascontiguousarray(x, self.takes), np.full((len(x), self.outputs), 7, self.gives)
        rows = ctypes.c_size_t(len(x))
        assert self.library.model_predict(_pointer(x), rows, _pointer(y)) == status
        return y

    def predict_series(self, x, status=OK):
        """The output with its padding, and its length."""
        x, y = np.ascontiguousarray(x, self.takes), np.full(self.outputs, 7, self.gives)
        steps = ctypes.c_int(-1)
        call = self.library.model_predict_series
        assert call(_pointer(x), len(x), _pointer(y), ctypes.byref(steps)) == status
        return y, steps.value

    def strings(self, role, count):
        found = (ctypes.c_char_p * count).in_dll(self.library, f"model_{role}")
        return [each.decode() for each in found]
