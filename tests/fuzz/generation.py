"""Makes a random program from a seed, by the references alone.

An extent is a pair, with a size for each of two calls, and `axes` are a shape made of such pairs.
"""

import itertools
import math
import random
from typing import NamedTuple

import tensorkit as tk
from tensorkit import Ops
from tests.fuzz.programs import FLOATS, INPUT_LAYOUTS, LAYOUTS, Input, Program, names_in, needed
from tests.fuzz.references import ARITY, REFERENCES
from tests.fuzz.stepwise import SYMBOLS, Run

OPERATORS = (*REFERENCES, "scan")
FIRST_SEEDS = range(math.ceil(len(OPERATORS) / 2))
ONE = 1, 1
# Gradients are of first order.
_GRADIENTS = {name for name in OPERATORS if name.endswith(("backprop", "backward"))}
_SIZES = {
    (0,): 1,
    (1,): 3,
    (2, 3, 4, 5, 7): 16,
    (8, 9, 12, 15, 16, 17, 23, 24, 25): 9,
    (31, 32, 33, 48, 63, 64, 65, 100, 129): 5,
}
# Around the sizes at which a schedule changes, and enough for threads.
_LONG = 255, 257, 512, 513, 1024, 1031, 2048, 2051, 4099, 16384, 16385, 70001
_NUMBERS = 0, 1, 2, 3, -1, 7, 0.5, -1.5, 0.1, 2.0, 0.0, True, False
_REDUCTIONS = "sum_reduce", "max_reduce", "min_reduce", "mean", "var", "argmax", "logsumexp"
_SOFTMAXES = "softmax", "log_softmax"
_WEIGHTS = dict.fromkeys(OPERATORS, 1.0) | dict.fromkeys(_REDUCTIONS + _SOFTMAXES, 3)
_WEIGHTS |= {"add": 10, "mul": 10, "sub": 4, "sum_reduce": 8, "matmul": 16, "index": 12, "cast": 5}
_WEIGHTS |= {"reshape": 6, "T": 3, "transpose": 4, "concatenate": 7, "take": 5, "scan": 4}
_WEIGHTS |= {"if_then_else": 3} | {name: 0.4 for name in OPERATORS if "signature" in name}

# These end a gradient, and leave little for later operators to get wrong.
_FLAT = """equal not_equal greater less greater_equal less_equal eq neq gt lt geq leq and_ or_
negate bitwise_and bitwise_or bitwise_xor invert sgn floor ceil round bump relu_back prelu_back"""
_WEIGHTS |= dict.fromkeys(_FLAT.split(), 0.35)

# Faults lie where a few kinds of operator meet again and again, so most programs keep to a few.
_BASICS = "add", "mul", "sub", "max", "tanh"
_FAMILIES = (
    ("sum_reduce", "max_reduce", "mean", "softmax"),
    _REDUCTIONS + _SOFTMAXES,
    ("matmul",),
    ("index", "T", "reshape", "transpose"),
    ("concatenate", "index"),
    ("take", "cast", "if_then_else"),
    ("scan", "matmul"),
)


class Value(NamedTuple):
    code: str
    dtype: str
    axes: tuple


def _size(axes):
    return max(math.prod(max(axis[call], 1) for axis in axes) for call in (0, 1))


def _spelled(name, *arguments, **options):
    given = [*map(str, arguments), *(f"{key}={value}" for key, value in options.items())]
    return f"{'Ops' if name in list(Ops) else 'tk'}.{name}({', '.join(given)})"


class _Builder:
    """Each recipe gives the code of one operator, on values that exist or on new inputs."""

    def __init__(self, seed, is_gradient):
        self.random, self.is_gradient = random.Random(seed), is_gradient
        self.inputs, self.lines, self.values, self.is_in_cell = {}, [], [], False
        self.serials = itertools.count()
        self.runs = Run(is_eager=False), Run(is_eager=False)
        self.scopes = [dict(run.namespace) for run in self.runs]
        is_large = self.chance(0.25)
        self.limit = 200_000 if is_large else 6000
        self.extents = [self.extent() for _ in range(4)]
        self.extents += [(self.pick(_LONG), self.pick(_LONG))] * (2 * is_large)
        self.dtype = self.pick(FLOATS[:2] * 3 + (FLOATS if is_gradient else tk.DTYPES))
        self.mixing = self.pick([0, 0.15, 0.6])
        some = sum(
            self.random.sample(_FAMILIES, self.pick([1, 2, 2, 3])), _BASICS[: self.pick([2, 5])]
        )
        self.operators = some if self.chance(0.6) else OPERATORS
        self.kinds = ["normal"] * 3 + ["positive", "ties"]
        self.kinds += ["extreme"] * 3 * (not is_gradient and self.chance(0.3))

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, choices):
        return self.random.choice(list(choices))

    def extent(self):
        first, other = self.random.choices(list(_SIZES), list(_SIZES.values()), k=2)
        return self.pick(first), self.pick(first if self.chance(0.7) else other)

    def axes(self, rank, room=None):
        room, axes = room or self.limit, []
        for _ in range(rank):
            fitting = [x for x in (*self.extents, self.extent()) if _size([*axes, x]) <= room]
            axes.append(self.pick(fitting or [ONE]))
        return tuple(self.random.sample(axes, rank))

    def new(self, axes, dtype=None, values=None):
        dtype = dtype or (self.pick(tk.DTYPES) if self.chance(self.mixing) else self.dtype)
        layout = "plain" if self.chance(0.45) else self.pick(LAYOUTS + INPUT_LAYOUTS)
        shapes = tuple(tuple(axis[call] for axis in axes) for call in (0, 1))
        made = Input(dtype, shapes, layout, values or self.pick(self.kinds), len(self.inputs))
        value = Value(self.declare(made, [made.array(call) for call in (0, 1)]), dtype, tuple(axes))
        self.values.insert(0, value)
        return value

    def declare(self, made, arguments):
        self.inputs[name := f"x{len(self.inputs)}"] = made
        for run, scope, argument in zip(self.runs, self.scopes, arguments, strict=True):
            scope[name] = run.lifted(argument)
        return name

    def existing(self, fits):
        """Mostly one of the latest."""
        found = [x for x in self.values if fits(x)]
        return found[-1 - int(self.random.expovariate(0.7)) % len(found)] if found else None

    def operand(self, ranks=(0, 1, 1, 2, 2, 2, 2, 3, 3, 4, 5), room=None):
        fits = lambda x: len(x.axes) in ranks and _size(x.axes) <= (room or math.inf)  # noqa: E731
        found = self.existing(fits) if self.chance(0.93) else None
        return found or self.new(self.axes(self.pick(ranks), room))

    def shaped(self, axes):
        found = self.existing(lambda x: x.axes == tuple(axes)) if self.chance(0.6) else None
        return found or self.new(axes)

    def thinned(self, axes):
        """Axes that broadcast to `axes`."""
        start = self.random.randint(0, len(axes)) if self.chance(0.4) else 0
        return tuple(ONE if self.chance(0.2) else axis for axis in axes[start:])

    def number(self):
        number = self.pick(_NUMBERS)
        if self.chance(0.7):
            return f"({number})"
        both = number, self.pick(x for x in _NUMBERS if type(x) is type(number))
        return self.declare(both, both)

    def partner(self, x):
        def fits(y):
            pairs = list(zip(x.axes[::-1], y.axes[::-1], strict=False))
            grown = _size(x.axes) * _size(y.axes) // _size([a for a, b in pairs if a == b])
            return all(a == b or ONE in (a, b) for a, b in pairs) and grown <= self.limit

        if self.chance(0.2):
            return self.number()
        found = self.existing(fits) if self.chance(0.6) else None
        return (found or self.new(self.thinned(x.axes))).code

    def axis(self, x):
        return self.random.randrange(-len(x.axes), len(x.axes))

    def counts(self, axes, extent):
        """A new input of lengths."""
        return self.new(axes, self.pick(["int32", "int64"]), tuple((1, n + 1) for n in extent)).code

    def flags(self, *names):
        return {name: True for name in names if self.chance(0.4)}

    def end_time(self):
        return self.pick([1.0, 0.3, f"Ops.tanh(tk.mean({self.operand().code}))"])

    def backward(self, name):
        a = self.operand((1, 2, 3), 400)
        forward = name.removesuffix(".backward")
        b = self.shaped(a.axes if forward == "mul" else (*a.axes[:-2], a.axes[-1], a.axes[-1]))
        call = _spelled(forward, a.code, b.code)
        grad = self.shaped(self.evaluated(call).axes)
        return call.replace("(", f".backward({grad.code}, ", 1) + self.pick(["[0]", "[1]"])

    def elementwise(self, name):
        x = self.operand()
        if name in ("invert", "bitwise_and", "bitwise_or", "bitwise_xor") and x.dtype in FLOATS:
            x = x._replace(code=f"({x.code} > 0)")
        if name in ("log", "log1p", "sqrt", "pow") and self.chance(0.4 + 0.5 * self.is_gradient):
            x = x._replace(code=f"(Ops.abs({x.code}) + 0.5)")
        operands = [x.code, *(self.partner(x) for _ in range(ARITY[name] - 1))]
        if self.chance(0.3):
            self.random.shuffle(operands)
        if name in list(Ops) and (name not in SYMBOLS or self.chance(0.5)):
            return _spelled(name, *operands)
        symbol = SYMBOLS[name][0]
        return f"({f' {symbol} '.join(operands)})" if operands[1:] else f"({symbol}{operands[0]})"

    def cast(self, name):
        dtype = self.pick(FLOATS * self.is_gradient + tk.DTYPES)
        return _spelled(name, self.operand().code, repr(dtype))

    def reduction(self, name):
        x = self.operand()
        some = tuple(self.random.sample(range(len(x.axes)), self.random.randint(0, len(x.axes))))
        axis = self.pick([None, some, some, *([-1, -1, self.axis(x), 0] if x.axes else [])])
        return _spelled(name, x.code, axis, **self.flags(*["keepdims"] * (name in _REDUCTIONS)))

    def matmul(self, name):
        x, is_left = self.operand((1, 2, 2, 2, 3, 4)), self.chance(0.7)
        inner = x.axes[-1 if is_left else -min(2, len(x.axes))]
        batch = self.thinned(x.axes[:-2]) if self.chance(0.8) else self.axes(1, 5) + x.axes[:-2]
        room = min(self.limit * max(*inner, 1) // _size(x.axes), self.limit // _size([inner]))
        other = self.axes(1, max(room // _size(batch), 1))
        axes = (*batch, inner, *other) if is_left else (*batch, *other, inner)
        if self.chance(0.15):
            y = self.shaped([inner]).code
        elif self.chance(0.25):
            order = (*range(len(batch)), len(batch) + 1, len(batch))
            y = _spelled("transpose", self.shaped([axes[a] for a in order]).code, order)
        else:
            y = self.shaped(axes).code
        return f"({x.code} @ {y})" if is_left else _spelled(name, y, x.code)

    def transpose(self, name):
        x = self.operand()
        order = tuple(self.random.sample(range(len(x.axes)), len(x.axes)))
        return f"{x.code}.T" if name == "T" else _spelled(name, x.code, order)

    def reshape(self, name):
        x = self.operand()
        extents = [f"{x.code}.shape[{axis}]" for axis in range(len(x.axes))]
        if self.chance(0.3):
            self.random.shuffle(extents)
        if len(extents) > 1 and self.chance(0.6):
            i = self.random.randrange(len(extents) - 1)
            extents[i : i + 2] = [self.pick(["-1", " * ".join(extents[i : i + 2])])]
        elif extents and self.chance(0.5):
            i = self.random.randrange(len(extents))
            extents[i : i + 1] = self.random.sample(["-1", self.pick("234")], 2)
        else:
            extents.insert(self.random.randint(0, len(extents)), "1")
        return f"{x.code}.reshape({', '.join(extents)})"

    def index(self, name):
        x, entries = self.operand(), []
        for axis in range(len(x.axes)):
            half = f"{x.code}.shape[{axis}] // 2"
            slices = ["::-1", "1:", ":-1", "::2", "1::3", "-2::-2", ":1", f":{half}", f"{half}:"]
            entries.append(self.pick([*slices, "0", "-1", "2:5"]) if self.chance(0.55) else ":")
        if self.chance(0.2) or not entries:
            entries.insert(self.random.randint(0, len(entries)), "None")
        return f"{x.code}[{', '.join(entries)}]"

    def take(self, name):
        x = self.operand()
        axis = self.axis(x) if x.axes and self.chance(0.85) else None
        extent = [math.prod(a[c] for a in x.axes) for c in (0, 1)] if axis is None else x.axes[axis]
        room = max(self.limit * max(extent) // _size(x.axes), 1)
        found = self.existing(lambda y: y.dtype.startswith("int") and _size(y.axes) <= room)
        if found and axis is not None and self.chance(0.4):
            return _spelled(name, x.code, f"{found.code} % {x.code}.shape[{axis}]", axis)
        dtype = self.pick(["int32", "int64", "uint8"])
        ranges = tuple((0, min(n, 256)) if dtype == "uint8" else (-n, n) for n in extent)
        indices = self.new(self.axes(self.pick([0, 1, 1, 2]), room), dtype, ranges)
        return _spelled(name, x.code, indices.code, axis)

    def concatenate(self, name):
        x = self.operand((1, 2, 3, 4))
        axis, parts = self.axis(x), [x.code]
        for _ in range(self.pick([0, 1, 1, 1, 2, 3])):
            axes = list(x.axes)
            if self.chance(0.5):
                (axes[axis],) = self.axes(1, max(self.limit * max(axes[axis]) // _size(axes), 1))
            parts.insert(self.random.randint(0, len(parts)), self.shaped(axes).code)
        return _spelled(name, f"[{', '.join(parts)}]", None if self.chance(0.1) else axis)

    def path(self, channels, room):
        fits = lambda x: len(x.axes) > 1 and max(x.axes[-1]) <= channels  # noqa: E731
        found = self.existing(lambda x: fits(x) and _size(x.axes) <= room)
        last = self.axes(1, channels)
        return found or self.new(self.axes(self.pick([1, 2, 2, 3]), room // _size(last)) + last)

    def transform_path(self, name):
        x, options = self.path(40, self.limit // 4), self.flags("time_aug", "lead_lag")
        if len(x.axes) > 2 and self.chance(0.4):
            options["lengths"] = self.counts(x.axes[:-2], x.axes[-2])
        if name == "transform_path":
            return _spelled(name, x.code, end_time=self.end_time(), **options)
        derivs = self.shaped(self.evaluated(_spelled("transform_path", x.code, **options)).axes)
        return _spelled(name, derivs.code, **options)

    def signature(self, name):
        parts = [{}, {}, {}, {"prefixes": True}, {"dyadic": self.pick([2, 3])}]
        options = self.pick([*parts, {"window": self.pick([2, 3, 6]), "step": self.pick([1, 2])}])
        x = self.path(3, 150 if options else 1500)
        options |= self.flags("time_aug", "lead_lag", "basepoint")
        degree = self.random.randint(1, 3 if "lead_lag" in options else 4)
        if "time_aug" in options:
            options["end_time"] = self.end_time()
        if len(x.axes) > 2 and self.chance(0.4):
            options["lengths"] = self.counts(x.axes[:-2], x.axes[-2])
        if name.startswith("log") and self.chance(0.5):
            options["basis"] = "'brackets'"
        forward = _spelled(name.removesuffix("_backprop"), x.code, degree, **options)
        if not name.endswith("_backprop"):
            return forward
        derivs = self.shaped(self.evaluated(forward).axes)
        return _spelled(name, x.code, derivs.code, degree, **options)

    def signature_combine(self, name):
        sizes = self.pick([(1, 3), (2, 1), (2, 3), (3, 2), (5, 2)])
        words = (sum(sizes[0] ** n for n in range(1, sizes[1] + 1)),) * 2
        batch = self.axes(self.pick([0, 1, 2]), self.limit // words[0])
        a, b = (self.shaped((*axes, words)).code for axes in (batch, self.thinned(batch)))
        if name == "signature_combine":
            return _spelled(name, a, b, *sizes)
        derivs = self.shaped((*batch, words)).code
        return _spelled(name, a, b, derivs, *sizes) + self.pick(["[0]", "[1]"])

    def attention(self, name):
        query = self.operand((4,), 3000)
        batch, queries, heads, depth = query.axes
        keys = queries if self.chance(0.5) else self.axes(1, 130)[0]
        if _size([batch, heads, queries, keys]) > 100_000:
            raise ValueError("too many scores")
        key = self.shaped((batch, keys, heads, depth))
        value = self.shaped((batch, keys, heads, self.pick([depth, *self.axes(1, 33)])))
        options = self.flags("causal")
        for option, steps in ("lengths", queries), ("key_lengths", keys):
            options |= {option: self.counts([batch], steps)} if self.chance(0.3) else {}
        if self.chance(0.3):
            options["mask"] = self.new(self.thinned((batch, heads, queries, keys)), "bool").code
        return _spelled(name, query.code, key.code, value.code, **options)

    def scan(self, name):
        series = self.existing(lambda x: len(x.axes) > 1 and max(x.axes[1]) < 18)
        series = series or self.new(self.axes(1, 130) + self.axes(1, 9) + self.axes(1, 33))
        batch, steps, *rest = series.axes
        states = [self.shaped((batch, *rest)) for _ in range(self.pick([1, 1, 2]))]
        # A cell may read both a tensor and what is computed from it.
        weights = self.shaped(self.thinned(states[0].axes)).code
        forms = "Ops.tanh({})", "{}[..., ::-1]", "tk.concatenate([{}], -1)", "tk.softmax({}, None)"
        self.assign(self.pick(forms).format(weights))
        mixed = f"(s[0] * {self.values[-1].code} + x * {weights})"
        initial = f"({''.join(f'{x.code}, ' for x in states)})"
        options = self.flags("reverse")
        options |= {"lengths": self.counts([batch], steps)} if self.chance(0.4) else {}
        for scope in self.scopes:
            scope["s"] = eval(initial, scope)
            scope["x"] = scope["tk"].cast(scope["s"][0], series.dtype)
        outer, self.is_in_cell = list(self.values), True
        self.values += [x._replace(code=f"s[{i}]") for i, x in enumerate(states)]
        self.values.append(Value("x", series.dtype, states[0].axes))
        try:
            self.values.append(
                self.evaluated(self.pick([mixed, mixed, "(s[0] + x)", "(s[0] * x)"]))
            )
            for _ in range(self.random.randint(1, 4)):
                self.add(self.any_operator())
            inner = [x for x in self.values if x not in outer or self.chance(0.1)]
        finally:
            self.values, self.is_in_cell = outer, False

        def chosen(fits):
            found = [x for x in inner if fits(x)]
            return found[-1] if self.chance(0.6) else self.pick(found)

        def following(state):
            new = chosen(lambda x: x.axes == state.axes)
            if new.dtype == state.dtype and self.chance(0.6):
                return new.code
            return _spelled("cast", f"Ops.tanh({new.code})", repr(state.dtype))

        after = "".join(f"{following(x)}, " for x in states)
        cell = f"lambda s, x: (({after}), {chosen(lambda x: x.axes[:1] == (batch,)).code})"
        return _spelled(name, cell, initial, series.code, **options), len(states)

    def any_operator(self):
        names = [x for x in self.operators if not (self.is_gradient and x in _GRADIENTS)]
        names = [x for x in names if not (self.is_in_cell and x == "scan")]
        return self.random.choices(names, [_WEIGHTS[x] for x in names])[0]

    def recipe(self, name):
        if name in ARITY or name in _REDUCTIONS + _SOFTMAXES:
            return self.elementwise if name in ARITY else self.reduction
        family = name.removeprefix("log_").removesuffix("_backprop").rpartition(".")[2]
        return getattr(self, "transpose" if name == "T" else family)

    def evaluated(self, code):
        return self.described(code, *(eval(code, scope) for scope in self.scopes))

    def described(self, code, first, second):
        axes = tuple(zip(first.shape, second.shape, strict=True))
        if _size(axes) > 4 * self.limit or len(axes) > 6 or len(code) > 600:
            raise ValueError("too large")
        return Value(code, first.dtype, axes)

    def assign(self, code, states=0):
        names = [f"v{next(self.serials)}" for _ in range(1 + states)]
        line = f"[{', '.join(names[:-1])}], " * bool(states) + f"{names[-1]} = {code}"
        for scope in self.scopes:
            exec(line, scope)
        self.values += [self.described(x, *(scope[x] for scope in self.scopes)) for x in names]
        self.lines.append(line)

    def add(self, name):
        """Tries until the references accept the operands."""
        for _ in range(30):
            before = list(self.values)
            try:
                code = self.recipe(name)(name)
                if self.is_in_cell:
                    return self.values.append(self.evaluated(code))
                return self.assign(*code) if name == "scan" else self.assign(code)
            except (ValueError, IndexError, RuntimeError):
                self.values = before
                if self.chance(0.3):
                    self.new(self.axes(self.pick([1, 2, 3])), self.pick(tk.DTYPES))

    def loss(self, ends):
        total = ""
        for x in ends:
            weights = self.new(x.axes, self.dtype, "normal")
            self.assign(f"{total}Ops.sum_reduce({x.code} * {weights.code})")
            total = f"{self.values[-1].code} + "
        return self.values[-1]

    def outs(self, results, inputs):
        free, places = [x for x in self.values if x.code in inputs], []
        for result in results:
            alike = [x for x in free if (x.dtype, x.axes) == (result.dtype, result.axes)]
            if free and self.chance(0.8 if alike else 0.3):
                free.remove(below := self.pick(alike or free))
                how = self.pick(["exactly"] * 4 + ["flipped", "transposed", "shifted"])
                places.append((below.code, how))
            else:
                places.append(self.pick(LAYOUTS))
        return tuple(places)


def generate(seed):
    """The `FIRST_SEEDS` share out all `OPERATORS`, and add others at random."""
    names = list(OPERATORS[seed :: len(FIRST_SEEDS)]) if seed in FIRST_SEEDS else []
    is_gradient = seed % 3 == 2 and _GRADIENTS.isdisjoint(names)
    builder = _Builder(seed, is_gradient)
    names += [builder.any_operator() for _ in range(builder.pick([2, 3, 4, 5, 7, 10]) - len(names))]
    for name in builder.random.sample(names, len(names)):
        builder.add(name)
    read = {name for line in builder.lines for name in names_in(line.partition(" = ")[2])}
    results = [
        x
        for x in builder.values
        if (x.code[0] == "v" and x.code not in read) or (x.code in read and builder.chance(0.1))
    ]
    results = (
        [builder.loss(results)] if is_gradient else builder.random.sample(results, len(results))
    )
    lines, used = needed(builder.lines, [x.code for x in results])
    inputs = {name: x for name, x in builder.inputs.items() if name in used}
    floats = [x for x in builder.values if x.code in inputs and x.dtype in FLOATS]
    variables = [x for x in floats if is_gradient and (x.code in read or len(floats) == 1)]
    variables = [x for x in variables if builder.chance(0.8)] or floats[:is_gradient]
    outs = builder.outs(results + variables, inputs) if builder.chance(0.5) else ()
    return Program(inputs, lines, *(tuple(x.code for x in xs) for xs in (results, variables)), outs)
