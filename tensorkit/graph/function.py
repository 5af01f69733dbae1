"""`Function`: the one path from a call to machine code, with a cached dispatch in front of it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from tensorkit.core.arrays import Array, detached, needs_gradient
from tensorkit.core.dtypes import FLOATS
from tensorkit.core.errors import DTypeError
from tensorkit.core.nesting import Structure, flatten, static_key, unflatten
from tensorkit.core.pickling import Defined
from tensorkit.core.views import unwrap
from tensorkit.graph.entry import Entry, touch
from tensorkit.graph.gradient import gradients
from tensorkit.graph.kinds import (
    NUMBER,
    as_arguments,
    as_output,
    result_kind,
)
from tensorkit.graph.layout import regularize
from tensorkit.graph.parameters import Parameters
from tensorkit.graph.plan import Plan
from tensorkit.graph.primitives import aliased
from tensorkit.graph.trace import Trace, Value, active_trace, current_trace
from tensorkit.kernels.cpu.dispatch import Warm
from tensorkit.kernels.cpu.keys import MAX_ARGUMENTS
from tensorkit.kernels.cpu.runtime import runtime

__all__ = ["Function", "function", "remember"]

MAX_PLANS = 512
# In a whole process. So many take as long as reading the dispatch from the disk cache.
COLD_REPEATS = 200
_repeats = itertools.count()


def remember(plans: dict[Any, Any], key: Hashable, value: Any, most: int = MAX_PLANS) -> None:
    """Stores `value`, first dropping the oldest entry if there are `most`."""
    if len(plans) >= most:
        # Another thread may be doing the same.
        with contextlib.suppress(KeyError, RuntimeError, StopIteration):
            del plans[next(iter(plans))]
    plans[key] = value


def _starts_with(whole: Sequence[Any], start: Sequence[Any]) -> bool:
    return len(whole) >= len(start) and all(map(operator.is_, whole, start))


def _check_keys(operation: str, out: Structure, results: Structure) -> None:
    """Outputs are matched with results by position, so their dicts must agree in order."""
    if out is None or results is None:
        return
    if out[1] and out[1] != results[1]:
        raise ValueError(
            f"{operation}: out has the keys {out[1]}, but the results have {results[1]}"
        )
    for pair in zip(out[2], results[2], strict=False):
        _check_keys(operation, *pair)


class Function(Defined):
    """Something that is called on tensors and runs as a compiled program.

    `build(*inputs, **options)` says what it computes, from traced values. Its positional
    parameters without a default are tensors or numbers. The rest are options, which are hashable.
    """

    # Whether an int among the inputs is a constant of the plan, rather than data.
    _ints_by_value: bool | None = None
    # Any further arguments are options. It is known once a call has been bound.
    _most_inputs = sys.maxsize
    # If what it computes can change: forgets the plans if that has, and says whether it did.
    _refresh: Callable[[], bool] | None = None

    def __init__(self, name: str, build: Callable[..., Any]) -> None:
        functools.update_wrapper(self, build, updated=())
        self.name = self.__name__ = name
        self._build = build
        self._entries: dict[Hashable, Entry] = {}
        self._warm: dict[Hashable, Warm] = {}
        self._dispatch: Callable[..., Any] = self._first_call

    if TYPE_CHECKING:

        def __call__(self, *inputs: Any, out: Any = None, **options: Any) -> Any: ...

    else:
        # A method would put a Python frame before the native dispatch, and double its time.
        __call__ = property(operator.attrgetter("_dispatch"))

    def backward(self, grad: Any, *inputs: Any, out: Any = None, **options: Any) -> Any:
        """The gradient of each float tensor among `inputs`, given that of the result.

        Gives a tuple if there are several. `grad` is a tuple if the results are several.
        """
        inputs, options = self._bind(inputs, options)
        grads = grad if isinstance(grad, tuple) else (grad,)
        return self._backward(*grads, *inputs, out=out, count=len(grads), options=options)

    def plan(self, *inputs: Any, out: Any = None, **options: Any) -> Plan:
        """The plan of this call, which is not run."""
        inputs, options = self._bind(inputs, options)
        outputs = self._outputs(out)
        return self._prepare(self._arguments(inputs, outputs), outputs, options)[0].plan

    def explain(self, *inputs: Any, out: Any = None, **options: Any) -> str:
        """The kernels and the memory plan of this call, which is not run."""
        return self.plan(*inputs, out=out, **options).explain()

    def _parts(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.name, self._build), {}

    def __repr__(self) -> str:
        return f"<tensorkit {type(self).__name__} {self.name}>"

    @functools.cached_property
    def _backward(self) -> Function:
        name = f"{self.name}.backward"

        def build(*values: Value, count: int, options: dict[str, Any]) -> Any:
            inputs = [aliased(x) if x.number is None else x for x in values[count:]]
            results = flatten(self._build(*inputs, **options))[0]
            wanted = [each for each in inputs if each.number is None and each.node.dtype in FLOATS]
            if not wanted:
                raise DTypeError(f"{name}: no input is a float tensor, so none has a gradient")
            found = gradients(name, results, values[:count], wanted)
            return found[0] if len(found) == 1 else tuple(found)

        backward = Function(name, build)
        backward._ints_by_value = self._ints_by_value
        return backward

    @functools.cached_property
    def _parameters(self) -> Parameters:
        parameters = Parameters(self.name, self._build)
        self._most_inputs = parameters.most_inputs
        return parameters

    def _bind(
        self, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Sorts a call's arguments into inputs and options."""
        return self._parameters.bind(arguments, options)

    def _admit(self, arguments: Sequence[Any], outputs: Sequence[Array] | None) -> None:
        """Raises unless these layouts are acceptable. Called before each plan is made."""

    def _traced(self, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        trace = active_trace()
        return self._build(*(trace.lift(each, self.name) for each in inputs), **options)

    def _forget(self) -> None:
        self._entries = {}
        self._warm.clear()
        vars(self).pop("_backward", None)

    def _first_call(self, /, *given: Any, out: Any = None, **options: Any) -> Any:
        """Stands in for the native dispatch until enough calls repeat to repay loading it."""
        if not self._entries or current_trace.get() is not None or next(_repeats) < COLD_REPEATS:
            return self._call(given, out, options)
        settings = self._most_inputs, bool(self._ints_by_value), current_trace
        self._dispatch = runtime().dispatcher(self._warm, self._cold_call, *settings)
        return self._dispatch(*given, out=out, **options)

    def _cold_call(self, key: Hashable, given: tuple[Any, ...], keywords: Any) -> Any:
        if key is None:
            runtime().admit_torch()
        options = dict(keywords or ())
        return self._call(given, options.pop("out", None), options, key)

    def _call(
        self, given: tuple[Any, ...], out: Any, given_options: dict[str, Any], key: Hashable = None
    ) -> Any:
        """Any call, however its arguments come. `key` is what the native dispatch made of it."""
        inputs, options = self._bind(given, given_options)
        if (trace := current_trace.get()) is not None:
            if out is not None:
                raise ValueError(
                    f"{self.name}: cannot write to out= inside a compiled function; "
                    "return the result, and pass out= to the compiled function"
                )
            return trace.step(self._traced, inputs, options)
        outputs = self._outputs(out)
        read = self._arguments(inputs, outputs)
        entries = self._entries
        entry, arguments = self._prepare(read, outputs, options)
        if needs_gradient(operands := inputs + entry.captured):
            if out is not None:
                raise ValueError(
                    f"{self.name}: a PyTorch tensor requires a gradient, which a result that is "
                    "written in place or to out= would lose; take the result that it returns"
                )
            return entry.track(operands, arguments)
        if isinstance(out, (dict, list, tuple)):
            _check_keys(self.name, flatten(out)[1], entry.structure)
        elif out is None:
            kind = result_kind(operands, arguments, entry.plan.device)
            outputs = tuple([allocate() for allocate in entry.plan.allocators(kind)])
        if status := entry.plan.run(arguments, outputs):
            entry.refuse(status, arguments)
        if key and self._are_direct(given, inputs, read, arguments):
            all_options = given[len(inputs) :], given_options
            warm = entry.warm(inputs, out, kind if out is None else None, self._ints_by_value)
            self._keep_warm(key, warm, all_options, entries)
        if out is not None:
            touch(out)
            return out
        try:
            results = list(map(kind.wrap, outputs))
        except DTypeError as error:
            raise DTypeError(f"{self.name}: {error}") from None
        if kind is NUMBER:
            results = [r.item() if n else r for r, n in zip(results, entry.numbers, strict=True)]
        return results[0] if entry.structure is None else unflatten(entry.structure, results)

    def _are_direct(self, given: Any, inputs: Any, read: Any, arguments: Any) -> bool:
        """Whether the plan can take the first of `given` as they are, which the dispatch does:
        they are the `inputs`, and none was copied to be `read` or to become one of `arguments`."""
        describe = runtime().describe
        return (
            len(inputs) == min(len(given), self._most_inputs)
            and _starts_with(given, inputs)
            and describe(inputs, None, None) in (None, describe(read, None, None))
            and _starts_with(arguments, read)
        )

    def _keep_warm(self, key: Hashable, warm: Warm | None, options: Any, entries: Any) -> None:
        """`entries` are those that the call found. Another thread may have forgotten them since."""
        if warm:
            kept = options, flatten(options)
            remember(self._warm, key, warm._replace(has_changed=self._refresh, kept=kept))
        if self._entries is not entries:
            self._warm.pop(key, None)

    def _arguments(self, inputs: Sequence[Any], outputs: Any, others: Any = ()) -> tuple[Any, ...]:
        name = self.name
        if Value in map(type, inputs):
            next(each for each in inputs if type(each) is Value).require_trace(name)
        inputs = list(map(detached, inputs)) if "torch" in sys.modules else inputs
        return as_arguments(inputs, name, outputs, others)

    def _outputs(self, out: Any) -> Any:
        """`None`, one output or a flat tuple of them."""
        if isinstance(out, (tuple, list, dict)):
            return tuple([as_output(each, self.name) for each in flatten(out)[0]])
        return None if out is None else as_output(out, self.name)

    def _prepare(
        self, arguments: tuple[Any, ...], outputs: Any, options: dict[str, Any]
    ) -> tuple[Entry, tuple[Any, ...]]:
        """The entry for a call, and all that it reads: these arguments, then what it captured."""
        try:
            entry = self._entries.get(self._key(arguments, outputs, options))
        except TypeError as error:
            message = f"{self.name}: an option must be a plain value, not an {error}"
            raise TypeError(message) from None
        if entry is not None and not entry.captured:
            return entry, arguments
        if entry is not None:
            everything = arguments + regularize(
                self.name, self._arguments(entry.captured, outputs, arguments)
            )
            if self._key(everything, outputs, {}) == entry.captured_key:
                return entry, everything
        arrays = None if outputs is None else list(map(unwrap, flatten(outputs)[0]))
        self._admit(list(map(unwrap, arguments)), arrays)
        regular = regularize(self.name, arguments)
        if regular is not arguments:
            return self._prepare(regular, outputs, options)
        return self._plan(arguments, outputs, arrays, options)

    def _key(self, arguments: tuple[Any, ...], outputs: Any, options: dict[str, Any]) -> Hashable:
        key = runtime().describe(arguments, outputs, self._ints_by_value)
        return (key, static_key(options)) if options else key

    def _plan(
        self,
        given: tuple[Any, ...],
        outputs: Any,
        arrays: list[Array] | None,
        options: dict[str, Any],
    ) -> tuple[Entry, tuple[Any, ...]]:
        trace = Trace()
        with trace.active():
            leaves, structure = flatten(self._build(*map(trace.argument, given), **options))
            results = [trace.lift(leaf, f"{self.name}, in what it returns") for leaf in leaves]
        captured = tuple(tensor for tensor, _ in trace.captured.values())
        arguments = given + regularize(self.name, self._arguments(captured, outputs, given))
        whole_key = self._key(arguments, outputs, {})
        if whole_key is None or len(arguments) + len(results) > MAX_ARGUMENTS:
            raise ValueError(
                f"{self.name}: {len(arguments)} inputs and {len(results)} results are too many; "
                f"one call takes at most {MAX_ARGUMENTS}, and fewer if most have a high rank"
            )
        nodes = [each.node for each in results]
        plan = Plan(self.name, trace, nodes, list(map(unwrap, arguments)), arrays)
        entry = Entry(plan, results, structure, captured, whole_key)
        remember(self._entries, self._key(given, outputs, options), entry)
        return entry, arguments


def function(build: Callable[..., Any]) -> Function:
    """Makes an operator of a function that is written with other operators."""
    return Function(build.__name__, build)
