"""`Layer`: the base of every layer, each of which is also a model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from tensorkit.core.arguments import integer
from tensorkit.core.devices import check_device
from tensorkit.core.dtypes import DTypeLike, dtype_name
from tensorkit.core.nesting import flatten
from tensorkit.core.shape import Shape, ShapeLike
from tensorkit.core.spec import TensorSpec
from tensorkit.core.views import TensorView
from tensorkit.graph.kinds import is_tensor
from tensorkit.graph.primitives import broadcast, convert
from tensorkit.graph.trace import Value, current_trace
from tensorkit.nn.building import build, gather, tentatively
from tensorkit.nn.component import Component
from tensorkit.nn.data import example_of
from tensorkit.nn.parameter import Parameter, Store
from tensorkit.nn.passes import Pass, current_pass, declared
from tensorkit.nn.prediction import Predictor
from tensorkit.nn.summary import summarize
from tensorkit.nn.tracing import Misfit, series_input, without_padding
from tensorkit.operators.lengths import lengths_for
from tensorkit.operators.scalar import cast

__all__ = ["Layer"]

_PLAIN = frozenset((bool, int, float, str, type(None)))


class Layer(Component):
    """Define `forward`, and `setup` if there are parameters. The batch axis is first.

    >>> class Gain(Layer):
    ...     def setup(self, shape):
    ...         self.gain = self.parameter(shape[-1], 2.0)
    ...     def forward(self, x):
    ...         return x * self.gain
    >>> Gain().predict([[1, 2]])
    array([[2., 4.]], dtype=float32)
    """

    # Whether `forward` gets its input as it comes, rather than in the model's dtype.
    keeps_dtype = False

    # Whether its output has the dtype of its input, so that a later layer decides which that is.
    _only_rearranges = False
    # The settings that decide its parameters.
    _structural: tuple[str, ...] = ()

    _records: ClassVar[dict[str, Any]] = {
        **Component._records,
        **dict.fromkeys(["_dtype", "_seed", "_input", "_columns", "_store", "_predictor"]),
        "_parameters": {},
        "_device": "cpu",
    }
    _parameters: dict[str, Parameter]
    _dtype: str | None
    _device: str
    _seed: int | None
    # What it was built for, with a batch of 1; and the names of the columns, if it had those.
    _input: TensorSpec | None
    _columns: list[str] | None
    _store: Store | None
    _predictor: Predictor | None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        self = super().__new__(cls, *arguments, **keywords)
        self._parameters = {}
        return self

    def __init__(self, *, dtype: DTypeLike = None) -> None:
        if dtype is not None:
            self._dtype = dtype_name(dtype, name := type(self).__name__)
            if self._dtype not in ("float32", "float64"):
                raise ValueError(f"{name}: a model is float32 or float64, not {self._dtype}")

    # What a layer defines, and what it may use there.

    def setup(self, shape: Shape) -> None:
        """Makes the parameters for inputs of this shape. It runs once, on the first data."""

    def forward(self, x: Any) -> Any:
        """The output, from traced values and tensorkit's operators."""
        raise NotImplementedError(f"{type(self).__name__}: a layer must define forward")

    def accepts(self, shape: tuple[int, ...], built_for: tuple[int, ...]) -> bool:
        """Whether an input suits the parameters: by default, if it has as many channels. A row of
        integers that the layer takes as they come is a series of tokens, and has none."""
        has_tokens = self._input and self.keeps_dtype and self._input.dtype.kind in "iu"
        if has_tokens and len(shape) == len(built_for) == 2:
            return True
        return not self._parameters or shape[1:][-1:] == built_for[1:][-1:]

    def parameter(self, shape: ShapeLike, initial: Any = "glorot") -> Any:
        """A trained tensor, to be assigned to an attribute in `setup`. `initial` is a number, an
        array, a function of (random, shape), or "glorot", "normal", "zeros" or "ones"."""
        return Parameter(TensorSpec(shape, self._building("parameter").dtype), initial, True)

    def statistic(self, shape: ShapeLike, initial: Any = 0, dtype: DTypeLike = None) -> Any:
        """As `parameter`, for a tensor that changes only by being assigned while training."""
        dtype = dtype or self._building("statistic").dtype
        return Parameter(TensorSpec(shape, dtype), initial, False)

    @property
    def training(self) -> bool:
        """In `forward`, whether this is a step of training."""
        if (run := current_pass.get()) is not None:
            run.changes, run.reads_mode = run.changes + 1, True
        return run is not None and run.clock is not None

    def lengths(self, x: Any) -> Any:
        """In `forward`, how many real steps each series of `x` has along axis 1, or `None` if `x`
        has no padding. A layer that asks must see to it that the padding decides nothing."""
        run = current_pass.get()
        return run.padding.lengths(x, is_asked=True) if run else None

    def with_lengths(self, y: Any, lengths: Any) -> Any:
        """`y`, as series with these lengths. Work on each step keeps the lengths without this."""
        if lengths is not None:
            lengths = lengths_for(lengths, y, operation=f"{type(self).__name__}.with_lengths")
        return declared(y, lengths)

    def uniform(self, shape: ShapeLike) -> Value:
        """While training, random numbers in [0, 1) that differ at each step and each call."""
        return (current_pass.get() or Pass("float32", {})).uniform(Shape(shape))

    def _building(self, operation: str) -> Pass:
        if (run := current_pass.get()) is None or not run.is_building:
            raise ValueError(f"{type(self).__name__}: call self.{operation} in setup(self, shape)")
        return run

    def __getattr__(self, name: str) -> Any:
        """A parameter is its traced value in `forward`, and its view elsewhere."""
        if (parameter := vars(self).get("_parameters", {}).get(name)) is None:
            hint = "" if self._input or name.startswith("_") else "; it is not built yet"
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")
        return parameter.view if (run := current_pass.get()) is None else run.value(parameter)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            vars(self).pop(name, None)
            self._parameters[name] = value
        elif (parameter := vars(self).get("_parameters", {}).get(name)) is None:
            if name not in self._records:
                self._check_setting(name, value)
            super().__setattr__(name, value)
        elif (run := current_pass.get()) is None:
            parameter.view.fill(value)
        elif parameter.is_trained or run.clock is None:
            raise ValueError(
                f"{type(self).__name__}: cannot assign to {name}; forward can assign only to a "
                "statistic, and only if self.training"
            )
        else:
            spec, value = parameter.spec, run.clock[1].require_trace(name).lift(value, name)
            run.updates[parameter] = broadcast(convert(value, spec.dtype_name), spec.shape, name)

    def _check_setting(self, name: str, value: Any) -> None:
        rule = None
        if any(isinstance(each, Parameter) for each in flatten(value)[0]):
            rule = "each parameter needs an attribute of its own; use setattr for a series of them"
        elif self._input is not None and name in self._structural:
            rule = "it decided the parameters; make a new layer"
        elif self._input is None and self._is_built_in() and is_tensor(value) and np.ndim(value):
            rule = "there are no parameters yet; call build(x) first"
        if rule:
            raise ValueError(f"{type(self).__name__}: cannot assign to {name}: {rule}")

    def __call__(self, x: Any, *others: Any, **options: Any) -> Any:
        """Inside a model or a compiled function, the traced output. Elsewhere it is `predict`."""
        if (run := current_pass.get()) is None:
            if current_trace.get() is None:
                return self.predict(x, *others, **options)
            return self.apply({}, x, *others, **options)
        if "lengths" in options and self._is_built_in():
            x = self.with_lengths(x, options.pop("lengths"))
        x = run.inputs[self] = x if self.keeps_dtype else cast(x, run.dtype)
        if self._input is None and run.is_building:
            self._set_up(run, TensorSpec((1, *x.shape[1:]), x.dtype))
        if self._input is None:
            raise ValueError(
                f"{type(self).__name__}: was not reached when its model was built; make layers in "
                "__init__ or setup, and call each of them on every input"
            )
        if not self.accepts(tuple(x.shape), tuple(self._input.shape)):
            raise Misfit(self, tuple(x.shape))
        before, name = run.changes, type(self).__name__
        result = run.outputs[self] = run.padding.watched(name, self.forward, x, *others, **options)
        if run.changes > before:
            run.changing.add(self)
        return result

    def _set_up(self, run: Pass, spec: TensorSpec) -> None:
        self._input, self._dtype, before = spec, run.dtype, (self._reassigned, self._scratch)
        self.setup(spec.shape)
        self._reassigned, self._scratch = before

    # What a model offers.

    def named_layers(self) -> dict[str, Layer]:
        """This layer, named "", and each one within it, once."""
        found = {self: ""}
        _find_layers(self._members(), "", found)
        return {name: layer for layer, name in found.items()}

    def _members(self) -> list[tuple[Any, Any]]:
        """The attributes that may hold layers."""
        pairs, records = vars(self).items(), self._records
        return [(name, x) for name, x in pairs if name not in records and type(x) not in _PLAIN]

    def _tensors(self) -> dict[str, Parameter]:
        """By name, with the trained ones first."""
        names: dict[Parameter, str] = {}
        for prefix, layer in self.named_layers().items():
            for name, parameter in layer._parameters.items():
                names.setdefault(parameter, f"{prefix}.{name}" if prefix else name)
        return {names[x]: x for x in sorted(names, key=lambda x: not x.is_trained)}

    def _views(self, operation: str, is_trained: bool) -> dict[str, TensorView]:
        self._require_built(operation)
        tensors = self._tensors().items()
        return {n: x.view for n, x in tensors if x.view is not None and x.is_trained == is_trained}

    def _require_built(self, operation: str) -> None:
        if self._input is None:
            raise ValueError(
                f"{operation}: this {type(self).__name__} has seen no data, so its sizes are not "
                "known; call build(x), predict or fit first"
            )

    def parameters(self) -> dict[str, TensorView]:
        """The trained tensors by name, as views of one buffer."""
        return self._views("parameters", is_trained=True)

    def statistics(self) -> dict[str, TensorView]:
        """The tensors that are not trained, such as running means."""
        return self._views("statistics", is_trained=False)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that any of its layers was given, or else float32."""
        given = {layer._dtype for layer in self.named_layers().values()} - {None}
        if len(given) > 1:
            raise ValueError(f"{type(self).__name__}: has layers of both float32 and float64")
        return np.dtype(given.pop() if given else "float32")

    @property
    def device(self) -> str:
        layers = self.named_layers().values()
        tensors = [each for layer in layers for each in layer._parameters.values()]
        views = (each.view for each in sorted(tensors, key=lambda x: not x.is_trained))
        return next((x.device for x in views if x is not None), max(x._device for x in layers))

    def build(self, x: Any, *, seed: int | None = None) -> Layer:
        """Makes the parameters that it lacks, for data like `x` or for a `TensorSpec`."""
        seed = self._seed if seed is None else integer(seed, "build", "the seed", minimum=0)
        example = x if isinstance(x, TensorSpec) else example_of("build", x)
        build(self, x, TensorSpec(example.shape, example.dtype), seed)
        return self

    def to(self, device: str) -> Layer:
        """Moves its buffer, and gives the model. Views from before the move are left behind."""
        gather(self, check_device(device, "to"))
        return self

    def predict(self, x: Any, *, lengths: Any = None) -> Any:
        """The last layer's output for each row of `x`, as an array of the same kind and device.

        Series of unequal lengths come padded and with `lengths`, or in a list. If the output is
        series too, they have zeros for padding, or are a list.
        """
        predictor = self._predictor
        if predictor is None or predictor.revision.is_stale():
            with tentatively(self, x):
                self.build(example_of("predict", x))
                predictor = self._predictor = Predictor(self)
                return predictor.predict(x, lengths)
        return predictor.predict(x, lengths)

    def apply(
        self,
        parameters: Mapping[str, Any],
        x: Any,
        *others: Any,
        lengths: Any = None,
        **options: Any,
    ) -> Any:
        """In a function for `tk.compile` or `tk.grad`, the output with these parameters in the
        place of its own."""
        self._require_built("apply")
        tensors = self._tensors()
        if current_trace.get() is None:
            raise ValueError("apply: belongs inside tk.compile or tk.grad; elsewhere use predict")
        if isinstance(x, list | tuple):
            raise ValueError("apply: takes one array, not a list; pad series, and pass lengths")
        for name, value in parameters.items():
            if name not in tensors or tuple(value.shape) != tensors[name].spec.shape:
                raise ValueError(f"apply: the model has no {name!r} of shape {tuple(value.shape)}")
        values = {
            each: cast(parameters.get(name, each.view), each.spec.dtype_name)
            for name, each in tensors.items()
        }
        with Pass(self.dtype.name, values).active() as run:
            x = x if isinstance(x, Value) else cast(x, x.dtype)
            if lengths is not None:
                x = series_input(run, x, lengths_for(lengths, x, operation="apply"))
            return without_padding(run, self(x, *others, **options))[0]

    def summary(self) -> str:
        """A table of the layers, with their output shapes and numbers of parameters."""
        return summarize(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file that `nn.load` reads."""
        from tensorkit.nn.saving import save

        save(path, self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictor": None, "_store": None, "_owns": self._store is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("_owns"):
            gather(self, self.device)

    def __copy__(self) -> Layer:
        """A model that shares these parameters."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def _find_layers(members: Iterable[tuple[Any, Any]], prefix: str, found: dict[Layer, str]) -> None:
    """Adds the layers among `members` and within them to `found`, with their names."""
    for key, member in members:
        if isinstance(member, Layer):
            if member not in found:
                found[member] = name = f"{prefix}{key}"
                if inner := member._members():
                    _find_layers(inner, f"{name}.", found)
        elif isinstance(member, (list, tuple, dict)):
            parts = member.items() if isinstance(member, dict) else enumerate(member)
            _find_layers(parts, f"{prefix}{key}.", found)
