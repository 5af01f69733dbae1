"""What a model file holds of a model and of its trainer."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorkit.core.arrays import Array
from tensorkit.core.spec import TensorSpec
from tensorkit.graph.trace import Trace
from tensorkit.nn.component import Component
from tensorkit.nn.description import Decoder, Encoder, UnknownNameError, member, parse
from tensorkit.nn.files import read_file, write_file
from tensorkit.nn.layer import Layer
from tensorkit.nn.layers import ACTIVATIONS
from tensorkit.nn.objective import Objective
from tensorkit.nn.parameter import Store, read, write
from tensorkit.nn.passes import Pass
from tensorkit.nn.rehearsal import rehearse
from tensorkit.nn.trainer import Trainer

__all__ = ["load", "load_trainer", "save"]


@functools.cache
def _built_in() -> dict[str, Any]:
    import tensorkit.nn as nn

    public = {name: getattr(nn, name) for name in dir(nn)}
    classes = {n: x for n, x in public.items() if isinstance(x, type) and issubclass(x, Component)}
    return classes | ACTIVATIONS


def save(path: str | os.PathLike[str], model: Layer, trainer: Trainer | None = None) -> None:
    model._require_built("save")
    tensors = {name: read(each.view) for name, each in model._tensors().items()}
    encode = Encoder(_built_in(), tensors)
    layers = model.named_layers().items()
    content = {
        "model": encode(model),
        "dtype": model.dtype.name,
        "inputs": {n: [x._input.shape, x._input.dtype_name] for n, x in layers if x._input},
        "columns": model._columns,
    }
    if trainer is not None:
        content["trainer"] = {
            "loss": encode(trainer.loss),
            "optimizer": encode(trainer.optimizer),
            **dataclasses.asdict(trainer._clock),
        }
        memory = trainer._memory
        # What no longer fits the model or the settings would be dropped by the next step too.
        if memory and memory.specs == _memory_specs(trainer):
            tensors.update({f"optimizer/{name}": read(view) for name, view in memory.views.items()})
    problem = f"save: {os.fspath(path)!r} was not written, since it would not load"
    restore = _model if trainer is None else _trainer
    _restored(problem, restore, description := json.dumps(content), tensors, encode.custom)
    write_file(path, description, tensors)


def _memory_specs(trainer: Trainer) -> Any:
    return trainer.optimizer.memory(Objective(trainer.model, trainer._loss))


def load(path: str | os.PathLike[str], *, custom: Iterable[Any] = ()) -> Layer:
    """The model in a file that a model or a trainer saved, on the CPU.

    Nothing in the file is run or imported, so `custom` must list your own layer classes and
    functions. It may also be a dict, from the names that they had when they were saved.
    """
    return _load(path, custom, _model)


def load_trainer(path: str | os.PathLike[str], custom: Iterable[Any]) -> Trainer:
    return _load(path, custom, _trainer)


def _load[Loaded](
    path: str | os.PathLike[str], custom: Iterable[Any], restore: Callable[..., Loaded]
) -> Loaded:
    if not isinstance(custom, Mapping):
        listed: Any = [custom] if callable(custom) else custom
        custom = {getattr(each, "__name__", type(each).__name__): each for each in listed}
    return _restored(f"load: cannot use {os.fspath(path)!r}", restore, *read_file(path), custom)


def _restored[Loaded](
    problem: str,
    restore: Callable[..., Loaded],
    description: str,
    tensors: Mapping[str, Array],
    custom: Mapping[str, Any],
) -> Loaded:
    try:
        decode = Decoder(_built_in(), custom, tensors)
        return contextvars.Context().run(restore, parse(description), tensors, decode)
    except UnknownNameError as name:
        raise ValueError(
            f"{problem}: it uses {str(name)!r:.80}, which is not a part of tensorkit; "
            "list it in custom=[...]"
        ) from None
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
    ) as error:
        reason = repr(error) if type(error) is KeyError else error
        raise ValueError(f"{problem}: {reason!s:.500}") from error


def _require_same(what: str, needed: Mapping[str, TensorSpec], found: Mapping[str, Array]) -> None:
    for name in sorted({*needed, *found}):
        held = TensorSpec(found[name].shape, found[name].dtype) if name in found else None
        if needed.get(name) != held:
            raise ValueError(f"for {name!r} the {what} needs {needed.get(name)}, but it has {held}")


def _input(name: str, described: Any) -> TensorSpec:
    match described:
        case [list(shape), str(dtype)]:
            return TensorSpec(shape, dtype)
    raise ValueError(f"the input of layer {name!r} is {described!r:.80}, not a shape and a dtype")


def _model(content: Any, tensors: Mapping[str, Array], decode: Decoder) -> Layer:
    model = decode(member(content, "model"))
    if not isinstance(model, Layer) or member(content, "dtype") not in ("float32", "float64"):
        raise ValueError("it does not describe a model")
    inputs = {name: _input(name, x) for name, x in member(content, "inputs", dict).items()}
    with Trace().active(), Pass(content["dtype"], {}, is_building=True).active() as run:
        # Setting a layer up may make further ones.
        while waiting := [
            (layer, inputs.pop(name))
            for name, layer in model.named_layers().items()
            if name in inputs
        ]:
            for layer, spec in waiting:
                layer._set_up(run, spec)
                decode.restore_attributes(layer)
    if model._input is None:
        raise ValueError("it lacks the shape of the model's input")
    if not all(layer._input for layer in model.named_layers().values()):
        # The first call would give such a layer random weights, if it reached it.
        rehearse(model, model._input)
    columns = member(content, "columns", list | None)
    model._columns = columns and list(map(str, columns))
    parameters = model._tensors()
    own = {
        name: x for name, x in tensors.items() if not name.startswith(("optimizer/", "argument/"))
    }
    _require_same("model", {name: each.spec for name, each in parameters.items()}, own)
    for name, each in parameters.items():
        each.initial = own[name]
    return model.to("cpu")


def _trainer(content: Any, tensors: Mapping[str, Array], decode: Decoder) -> Trainer:
    model = _model(content, tensors, decode)
    if (saved := content.get("trainer")) is None:
        raise ValueError("it holds a model and no trainer; read it with nn.load")
    loss, optimizer = decode(member(saved, "loss")), decode(member(saved, "optimizer", dict))
    trainer = Trainer(model, loss, optimizer, seed=member(saved, "seed", int))
    for names in ("first_step", "steps"), ("first_epoch", "epochs"):
        first, last = counts = [member(saved, name, int) for name in names]
        if not 0 <= first <= last < 2**62:
            raise ValueError(f"its {names} are {counts}, but must be in order, from 0 to 2**62")
        vars(trainer._clock).update(zip(names, counts, strict=True))
    prefix = "optimizer/"
    if held := {n.removeprefix(prefix): x for n, x in tensors.items() if n.startswith(prefix)}:
        specs = _memory_specs(trainer)
        _require_same("optimizer", specs, held)
        trainer._memory = Store(specs, "cpu")
        for name, view in trainer._memory.views.items():
            write(view, held[name])
    return trainer
