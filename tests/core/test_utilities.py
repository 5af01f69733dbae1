import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorkit as tk
from tensorkit import Shape, TensorSpec


@given(st.integers(0, 2**70), st.integers(1, 5000))
def test_align_up_gives_the_next_multiple(value, alignment):
    aligned = tk.align_up(value, alignment)
    assert aligned % alignment == 0
    assert value <= aligned < value + alignment


@pytest.mark.parametrize("arguments", [(-1, 64), (1, 0), (1.5, 64)])
def test_align_up_refuses(arguments):
    with pytest.raises(ValueError, match="align_up"):
        tk.align_up(*arguments)


def test_every_overload_of_the_aligned_sizes():
    specs = [TensorSpec((3,)), TensorSpec((4, 5), "float64")]
    assert (tk.ALIGN_BYTES, tk.ALIGN_ELEMENTS) == (64, 16)
    assert [tk.get_aligned_size(n) for n in (0, 1, 16, 17)] == [0, 16, 16, 32]
    assert tk.get_aligned_size(specs) == 16 + 32
    assert tk.get_aligned_size([specs, [], specs[:1]]) == 64
    assert tk.get_aligned_bytes(65) == 128
    assert tk.get_aligned_bytes(33, "bfloat16") == 128
    assert tk.get_aligned_bytes(specs) == 64 + 192
    assert tk.get_aligned_bytes([specs, specs]) == 512
    assert tk.get_aligned_bytes([Shape(3), (4, 5)], np.float32) == 64 + 128
    assert tk.get_aligned_bytes(specs, "uint8") == 128
    assert tk.get_aligned_bytes([specs, specs], "float16") == 256
    with pytest.raises(ValueError, match="without a dtype"):
        tk.get_aligned_bytes([Shape(3)])


def test_is_aligned_takes_addresses_arrays_and_views():
    x = tk.zeros(40)
    for start, expected in [(0, True), (1, False), (16, True)]:
        part = x[start:]
        kinds = part, part.ptr, np.uint64(part.ptr), part.numpy(), torch.from_dlpack(part)
        assert [tk.is_aligned(each) for each in kinds] == [expected] * 5
    assert tk.is_aligned(tk.Buffer(3))


@given(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=6))
def test_hash_combine_follows_unsigned_machine_arithmetic(values):
    state = np.zeros(1, np.uint64)
    for value in np.array(values, np.int64).view(np.uint64):
        state ^= state * np.uint64(64) + state // np.uint64(4) + value + np.uint64(0x9E3779B9)
    assert tk.hash_combine(*values) == int(state[0])


def test_equal_values_hash_alike_and_others_do_not():
    assert tk.hash_combine(0.0, Shape(2, 3), 7) == tk.hash_combine(-0.0, (2, 3), np.int32(7))
    assert tk.hash_combine(np.float32(0.5), np.True_) == tk.hash_combine(0.5, 1)
    values = ["a", b"a", 1.5, (1, 2), (2, 1), TensorSpec(2), TensorSpec(2, "int32"), None]
    assert len(set(map(tk.hash_combine, values))) == len(values)
    with pytest.raises(TypeError, match="same in every process"):
        tk.hash_combine(object())


def test_hashes_are_the_same_in_every_process(run_python):
    call = "tk.hash_combine('text', b'b', 0.1, float('nan'), tk.TensorSpec((2, 3)), ('x', 1))"
    script = f"import tensorkit as tk; print({call})"
    assert {int(run_python(script, PYTHONHASHSEED=s).stdout) for s in (1, 2)} == {eval(call)}


def test_conversions():
    assert [tk.to_int(n) for n in (2**31 - 1, -(2**31), np.int64(5))] == [2**31 - 1, -(2**31), 5]
    for value in (2**31, -(2**31) - 1, float("nan")):
        with pytest.raises(OverflowError, match="to_int"):
            tk.to_int(value)
    assert tk.to_type(2**24 + 1) == np.float32(2**24)
    assert type(tk.to_type(1)) is np.float32


def test_view_at_slot_or():
    a, b, fallback = tk.zeros(1), tk.zeros(1), tk.zeros(1)
    assert tk.view_at_slot_or([a, b], [1, 0], 0, fallback) is b
    assert tk.view_at_slot_or([[a, b], [b]], [1, 0], 1, fallback) is a
    assert tk.view_at_slot_or([a, b], [1, 0], 2, fallback) is fallback
    for views, slots in [([a], [1]), ([a], [-1]), ([[]], [0])]:
        with pytest.raises(IndexError, match="view_at_slot_or"):
            tk.view_at_slot_or(views, slots, 0, fallback)


def test_the_utilities_load_nothing_heavy(run_python):
    script = """
        import sys
        from tensorkit import align_up, hash_combine, Shape, TensorSpec, get_aligned_bytes
        from tensorkit import is_aligned, string_to_shape, Backend
        hash_combine(align_up(3, 64), Shape(2), TensorSpec(2), get_aligned_bytes([TensorSpec(2)]))
        is_aligned(64), string_to_shape("2"), Backend.instance().threads_number
        print(sorted({"numpy", "llvmlite", "cupy", "ml_dtypes"} & set(sys.modules)))
    """
    assert run_python(script).stdout.strip() == "[]"


def test_the_stub_lists_the_public_names():
    stub = ast.parse(Path(tk.__file__).with_suffix(".pyi").read_text())
    names = {node.name.split(".")[-1] for node in ast.walk(stub) if isinstance(node, ast.alias)}
    assert names == {*dir(tk), "estimators"} - {"__version__"}
    assert all(getattr(tk, name) is not None for name in names)
