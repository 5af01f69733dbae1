"""A model file survives accidents, and one that is damaged or foreign is refused."""

import errno
import json
import os
import pickle
import signal
import sys

import numpy as np
import pytest

from tensorkit import nn
from tensorkit.nn.files import read_file, write_file
from tests.nn.reference import X, assert_holds, fit, perceptron

on_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals, links or modes")


@pytest.fixture
def model(path):
    """One that has been saved at `path`."""
    (model := perceptron()).save(path)
    return model


def safetensors():
    return pytest.importorskip("safetensors.numpy")


def test_any_reader_of_safetensors_finds_the_parameters_by_name(model, path):
    assert_holds(model, safetensors().load_file(path))


def test_saving_over_the_file_that_was_loaded_loses_nothing(model, path):
    first, second = nn.load(path), nn.load(path)
    fit(nn.Trainer(second))
    second.save(path)
    assert_holds(first, model)
    assert_holds(nn.load(path), second)
    assert list(path.parent.iterdir()) == [path]


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(model, path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space left.*{path.name}"):
        nn.Dense(1).build(X).save(path)
    assert_holds(nn.load(path), model)
    assert list(path.parent.iterdir()) == [path]


@on_posix
def test_a_process_killed_half_way_through_a_save_leaves_the_old_file(model, path, run_python):
    script = """
        import os, resource, signal, numpy as np
        from tensorkit import nn
        if not (child := os.fork()):
            model = nn.Dense(1000).build(np.zeros((1, 100)))
            model.save(os.environ["MODEL"] + ".whole")
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
            model.save(os.environ["MODEL"])
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert int(run_python(script, MODEL=path).stdout) == -signal.SIGXFSZ
    assert 200_000 in [each.stat().st_size for each in path.parent.iterdir()]
    assert_holds(nn.load(path), model)


@on_posix
def test_saving_through_a_link_keeps_the_link_and_the_files_mode(model, path):
    (link := path.with_name("link")).symlink_to(path)
    path.chmod(0o600)
    (other := nn.Dense(1).build(X)).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert_holds(nn.load(path), other)


def test_a_wrong_path_is_named(model, path):
    for call in (nn.load, model.save):
        with pytest.raises(FileNotFoundError, match=r"missing.model"):
            call(path.parent / "missing" / "model")
    with pytest.raises(ValueError, match="is not a file"):
        model.save(path.parent)


def test_a_file_cut_short_anywhere_is_refused(model, path):
    whole = path.read_bytes()
    for size in [*range(0, len(whole), 7), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="damaged"):
            nn.load(path)


def test_a_flipped_bit_anywhere_is_refused(model, path):
    whole = path.read_bytes()
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"load: .*{path.name}"):
            nn.load(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "tensorkit did not write it"),
        ({"format": "pt"}, "tensorkit did not write it"),
        ({"format": "tensorkit", "version": "2"}, "version '2'.* newer tensorkit"),
        ({"format": "tensorkit", "version": "1"}, "damaged"),
    ],
)
def test_a_foreign_or_newer_file_is_refused(metadata, message, path):
    safetensors().save_file({"weight": X}, path, metadata)
    with pytest.raises(ValueError, match=message):
        nn.load(path)


def test_a_pickle_is_not_taken_for_a_model_file(path):
    path.write_bytes(pickle.dumps(perceptron()))
    with pytest.raises(ValueError, match="not a safetensors file"):
        nn.load(path)


def rewrite(path, parts=(), arrays=()):
    """With a checksum that matches. An array of `None` is left out."""
    description, held = read_file(path)
    held = {name: x for name, x in (held | dict(arrays)).items() if x is not None}
    write_file(path, json.dumps(json.loads(description) | dict(parts)), held)


def call(name, *arguments, **keywords):
    return {"class": name, "arguments": arguments, "keywords": keywords}


@pytest.mark.parametrize("kind", ["built_in", "custom"])
@pytest.mark.parametrize("name", ["open", "builtins.open", "io:open", "load", "Trainer", "tanh"])
def test_a_description_cannot_call_what_is_not_a_component(model, path, kind, name):
    rewrite(path, {"model": call({kind: name}, str(path.with_name("made")), "w")})
    with pytest.raises(ValueError, match="load: "):
        nn.load(path)
    assert list(path.parent.iterdir()) == [path]


def test_a_description_neither_calls_a_listed_function_nor_imports_a_module(model, path):
    calls = []
    rewrite(path, {"model": call({"custom": "note"}, 1)})
    with pytest.raises(ValueError, match="not understood"):
        nn.load(path, custom={"note": calls.append})
    rewrite(path, {"model": call({"custom": "this.s"})})
    with pytest.raises(ValueError, match="not a part of tensorkit"):
        nn.load(path)
    assert not calls
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("parts", "arrays", "message"),
    [
        ({"model": call({"built_in": "Adam"})}, {}, "does not describe a model"),
        ({"model": call({"built_in": "Dense"}, 10**12)}, {}, "the model needs"),
        ({"model": call({"built_in": "Dense"}, 2, colour=1)}, {}, "colour"),
        ({"model": {"same": 3}}, {}, "not understood"),
        ({"dtype": "int32"}, {}, "does not describe a model"),
        ({"inputs": {}}, {}, "lacks the shape of the model's input"),
        ({"inputs": [1]}, {}, "its 'inputs' cannot be"),
        ({"inputs": {"": 1}}, {}, "not a shape and a dtype"),
        ({}, {"1.bias": None}, "'1.bias'"),
        ({}, {"1.bias": np.zeros(1, np.float32)}, "'1.bias'"),
        ({}, {"1.bias": np.zeros(2, np.float64)}, "'1.bias'"),
        ({}, {"2.bias": np.zeros(2, np.float32)}, "'2.bias'"),
    ],
)
def test_a_description_that_does_not_match_its_tensors_is_refused(
    model, path, parts, arrays, message
):
    rewrite(path, parts, arrays)
    with pytest.raises(ValueError, match=message):
        nn.load(path)


def test_a_small_description_of_a_vast_model_is_refused(model, path):
    kind = {"class": {"built_in": "Sequential"}, "keywords": {}}
    nested = kind | {"arguments": []}
    for number in range(60):
        nested = kind | {"arguments": [nested, {"same": number}]}
    rewrite(path, {"model": nested})
    with pytest.raises(ValueError, match="more than 4096 times"):
        nn.load(path)


def test_a_layer_that_the_file_has_no_weights_for_is_not_given_random_ones(model, path):
    described = json.loads(read_file(path)[0])["model"]
    described["arguments"].append(call({"built_in": "Dense"}, 10**9))
    rewrite(path, {"model": described})
    with pytest.raises(ValueError, match=r"for '2.bias' the model needs"):
        nn.load(path)


def test_a_name_that_is_given_twice_is_refused(model, path):
    description, tensors = read_file(path)
    write_file(path, '{"dtype": "float64", ' + description[1:], tensors)
    with pytest.raises(ValueError, match="gives 'dtype' twice"):
        nn.load(path)


def test_a_model_may_nest_up_to_the_limit(path):
    model = nn.Flatten()
    for _ in range(63):
        model = nn.Sequential(model)
    model.build(X).save(path)
    assert np.array_equal(nn.load(path).predict(X), X.astype("float32"))
    with pytest.raises(ValueError, match="more than 64 deep"):
        nn.Sequential(model).build(X).save(path)


def test_depth_that_comes_from_using_a_layer_again_counts_too(model, path):
    kind = {"built_in": "Sequential"}
    layers = [call(kind), *(call(kind, {"same": number}) for number in range(190))]
    rewrite(path, {"model": call(kind, *layers)})
    with pytest.raises(ValueError, match="more than 64 deep"):
        nn.load(path)
