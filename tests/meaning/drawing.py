"""Draws the text of a loop program, a `te` graph or a tile program, with arguments for it."""

import contextlib
import itertools
import random
from dataclasses import dataclass, field

import numpy as np
import reference
import tvm
import tvm_ffi
from reference import FLOATS, INTEGERS
from tvm import te
from tvm.ir.prim.expr import BinaryOpExpr, CmpExpr
from tvm.script import tirx as T

from tvm_tirx import tile
from tvm_tirx.ir import calls_by_name, op_name

LENGTHS = (0, 1, 1, 2, 3, 3, 5, 8, 17, 24, 33, 70, 130)
NAMES = ("max", "new", "uint", "threadIdx", "half", "NULL", "float4", "this", "expf", "n", "rows")
SPECIAL = (np.nan, np.inf, -np.inf, -0.0, 1e-38, 1e-40, 3e38, 0.1, 12582912.0, 65504.0, 257.0)
CONSTANTS = (2.0, -3.0, 0.5, 0.25, 0.1, 7.0, 1536.0, 384.0)
WIDE_CONSTANTS = (12582912.0, 1e-38, 1e30, 1.3591409142295225)
MOST_STEPS = 60_000


@contextlib.contextmanager
def naming(title):
    """Adds a program's title to any exception."""
    try:
        yield
    except Exception as error:
        error.add_note(title)
        raise


@dataclass
class Drawn:
    """`expected` has each array of the `arguments` as the program must leave it."""

    title: str  # how to draw it again, its sizes and its text
    text: str
    func: tvm.tirx.PrimFunc
    arguments: list
    expected: list

    def check(self, run):
        """`run(arguments)` calls the built program."""
        arguments = [x.copy() if isinstance(x, np.ndarray) else x for x in self.arguments]
        arrays = (x for x in arguments if isinstance(x, np.ndarray))
        with naming(self.title):
            run(arguments)
            for actual, expected in zip(arrays, self.expected, strict=True):
                if str(actual.dtype) in FLOATS:
                    actual, expected = actual.astype("float64"), expected.astype("float64")
                np.testing.assert_array_equal(actual, expected)


def draw(kind, seed):
    """The first program of the seed's that has one right result, and that changes something."""
    rng = random.Random(f"{kind} {seed}")
    while True:
        writer = {"loops": _Loops, "graph": _Graph, "tiles": _Tiles}[kind](rng)
        text, arguments = writer.program(), writer.arguments()
        try:
            expected = reference.run(text, writer.sizes, arguments, MOST_STEPS)
        except (reference.Undefined, ZeroDivisionError):
            continue
        if kind == "graph":
            arguments.append(np.full_like(expected[-1], 77))
        arrays = [x for x in arguments if isinstance(x, np.ndarray)]
        is_idle = all(a.tobytes() == b.tobytes() for a, b in zip(arrays, expected, strict=True))
        if not is_idle or rng.random() < 0.1:
            scalars = [x for x in arguments if not isinstance(x, np.ndarray)]
            title = f"draw({kind!r}, {seed!r}), with {writer.sizes} and {scalars}:\n{text}"
            with naming(title):
                return Drawn(title, text, writer.parse(text), arguments, expected)


@dataclass
class _Writer:
    rng: random.Random
    sizes: dict = field(default_factory=dict)  # the symbolic ones
    lengths: dict = field(default_factory=dict)  # of each axis, by its spelling
    tensors: dict = field(default_factory=dict)  # the axes and the dtype of each
    params: list = field(default_factory=list)
    scalars: dict = field(default_factory=dict)  # the dtype of each that is in scope
    counters: dict = field(default_factory=dict)  # the axis that each runs over, if any
    count: int = 0

    def __post_init__(self):
        self.names = self.rng.sample(NAMES, 4)
        self.dtypes = [self.rng.choice(FLOATS), *self.rng.choices(FLOATS + INTEGERS, k=2)]
        self.step = self.rng.choice((0, 1, 2, 3, -1, -2))

    def chance(self, probability):
        return self.rng.random() < probability

    def one_of(self, *choices):
        """A function among the choices is called only if it is chosen."""
        choice = self.rng.choice(choices)
        return choice() if callable(choice) else choice

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def axis(self, length):
        spelling = str(length)
        if self.names and self.chance(0.35):
            self.sizes[spelling := self.names.pop()] = length
        self.lengths[spelling] = length
        return spelling

    def parameter(self, axes, dtype, prefix="X"):
        self.params.append(name := self.fresh(prefix))
        self.tensors[name] = tuple(axes), dtype
        return name

    def arguments(self):
        rng, share = np.random.default_rng(self.rng.getrandbits(32)), self.one_of(0, 0, 0.02, 0.2)

        def data(name):
            axes, dtype = self.tensors[name]
            shape = [self.lengths[axis] for axis in axes]
            if name[0] == "L":
                return rng.integers(-1, 6, shape).astype(dtype)
            if dtype in INTEGERS:
                limits = np.iinfo(dtype)
                any_value = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
                small = rng.integers(-9, 10, shape).astype(dtype)
                return np.where(rng.random(shape) < 3 * share, any_value, small)
            values = rng.integers(-8, 9, shape) / 2
            return np.where(rng.random(shape) < share, rng.choice(SPECIAL, shape), values).astype(
                dtype
            )

        with np.errstate(over="ignore"):
            return [data(name) if name in self.tensors else self.step for name in self.params]

    def symbols(self, dtype="int32"):
        return {name: tvm.tirx.Var(name, dtype) for name in self.sizes}

    def parse(self, text):
        return tvm.script.from_source(text, {"T": T, "tile": tile, **self.symbols()})

    def function(self, lines):
        def declared(name):
            if name not in self.tensors:
                return f"{name}: T.int32"
            axes, dtype = self.tensors[name]
            return f'{name}: T.Buffer(({", ".join(axes)},), "{dtype}")'

        head = f"def main({', '.join(map(declared, self.params))}):"
        return "\n".join(["@T.prim_func", head, *_indented(lines), ""])

    def constant(self, dtype):
        if dtype in INTEGERS:
            large = (np.iinfo(dtype).max // 3,)
            return self.rng.choice((2, 3, 5, 7, 100, *large, *(-3,) * (dtype[0] == "i")))
        return self.rng.choice(CONSTANTS + WIDE_CONSTANTS * (dtype in ("float32", "float64")))

    def value(self, dtype, depth):
        """Never a constant, since TVMScript folds those as it parses."""
        if depth <= 0 or self.chance(0.15):
            return self.leaf(dtype)
        a, c = self.value(dtype, depth - 1), self.literal(dtype)

        def b():
            return self.one_of(a, c, *[lambda: self.value(dtype, depth - 1)] * 3)

        library, select = self.library, self.one_of(*self.selects)
        forms = [
            *(lambda sign=sign: f"({a} {sign} {b()})" for sign in "++-*"),
            lambda: f"(({a} + {c}) - {c})",
            lambda: f"{library}.{self.one_of(*self.extremes)}({a}, {self.value(dtype, depth - 1)})",
            lambda: f"{select}({self.condition(depth - 1)}, {a}, {b()})",
            lambda: self.converted(
                dtype, other := self.rng.choice(self.dtypes), self.value(other, depth - 1)
            ),
        ]
        if dtype in FLOATS:
            function = self.one_of(*self.functions)
            return self.one_of(*forms, lambda: f"({a} / {b()})", f"{library}.{function}({a})")
        shift = self.typed(dtype, self.rng.randrange(1, 8))
        return self.one_of(
            *forms,
            lambda: f"({a} {self.one_of('//', '%', '&', '|', '^')} {b()})",
            lambda: f"({a} {self.one_of('<<', '>>')} {shift})",
            f"(({a} << {shift}) >> {shift})",
            f"(({a} * {c}) // {c})",
            f"(~{a})",
        )

    def literal(self, dtype):
        return self.typed(dtype, self.constant(dtype))

    def converted(self, dtype, source, text):
        if source in FLOATS and dtype in INTEGERS:
            size, limit, zero = (
                f"{self.library}.abs({text})",
                *(self.typed(source, x) for x in (99, 0)),
            )
            text = f"{self.selects[0]}({size} < {limit}, {size}, {zero})"
        return text if source == dtype else self.cast(dtype, text)

    def condition(self, depth):
        dtype = self.rng.choice(self.dtypes)
        a = self.value(dtype, depth)
        b = self.one_of(a, self.typed(dtype, 0), lambda: self.value(dtype, depth))
        test = f"({a} {self.one_of('<', '<=', '>', '>=', '==', '!=')} {b})"
        return self.one_of(test, test, self.negation.format(test))


def _indented(lines):
    return [f"    {line}" for line in lines]


class _Scalars(_Writer):
    """Writes the expressions of single elements."""

    library, negation = "T", "T.Not({})"
    selects, extremes, functions = (
        ("T.Select", "T.if_then_else"),
        ("max", "min"),
        ("abs", "sqrt", "floor"),
    )

    def typed(self, dtype, value):
        return f"T.{dtype}({value})"

    def cast(self, dtype, text):
        return f'T.Cast("{dtype}", {text})'

    def leaf(self, dtype):
        if self.scalars and self.chance(0.4):
            name = self.rng.choice([*self.scalars])
            return self.converted(dtype, self.scalars[name], name)
        if self.counters and self.chance(0.08):
            return self.cast(dtype, self.cast("int32", self.rng.choice([*self.counters])))
        name = self.rng.choice(self.readable())
        return self.converted(dtype, self.tensors[name][1], self.element(name))

    def readable(self):
        return [*self.tensors]

    def element(self, name):
        return f"{name}[{', '.join(map(self.index, self.tensors[name][0]))}]"

    def index(self, axis):
        own = [name for name, over in self.counters.items() if over == axis]
        if own and self.chance(0.85):
            return self.one_of(*[own[-1]] * 4, *own, f"{axis} - 1 - {own[-1]}")
        if not self.counters or axis == "0":
            return "0"
        i, j = self.rng.choices([*self.counters], k=2)
        forms = (i, f"{i} + 1", f"{i} // 2", f"{i} * 2 + {j}", f"{i} - {j}", f"{i} % 2 % 4 + {i}")
        forms += f"({i} % 4 + 2) // 4", f"({axis} - 1 - {i}) // 2"
        return f"({self.one_of(*forms, *self.irregular(i))}) % {axis}"

    def irregular(self, counter):
        return []


class _Loops(_Scalars):
    def program(self):
        axes = [self.axis(self.rng.choice(LENGTHS)) for _ in range(3)]
        self.lengths["6"] = 6
        self.parameter(axes[:2], self.dtypes[0])
        self.parameter([axes[2], axes[1]], self.rng.choice(self.dtypes))
        self.bounds = self.parameter(["6"], "int32", "L")
        shapes = [self.rng.sample(axes, self.one_of(1, 2, 2)) for _ in range(3)]
        self.outputs = [self.parameter(x, self.rng.choice(self.dtypes), "Y") for x in shapes[:2]]
        self.params.append(scalar := self.names.pop())
        self.scalar, self.axes, self.mutable, lines = scalar, axes, [], []
        if self.chance(0.4):
            name, dtype = self.fresh("S"), self.rng.choice(self.dtypes)
            lines.append(f'{name} = T.alloc_buffer(({", ".join(shapes[2])},), "{dtype}")')
            lines += self.nest(
                shapes[2], lambda: [f"{name}[{', '.join(self.counters)}] = {self.value(dtype, 2)}"]
            )
            self.tensors[name] = tuple(shapes[2]), dtype
            self.outputs += [name] * self.chance(0.5)
        for _ in range(self.one_of(1, 1, 2, 3)):
            target = self.rng.choice(self.outputs)
            over = self.rng.sample(own := self.tensors[target][0], len(own))
            lines += self.one_of(
                *[lambda: self.nest(over, lambda: self.block(target, 2))] * 4,  # noqa: B023
                lambda: self.block(target, 3),  # noqa: B023
            )
        return self.function(lines)

    def irregular(self, counter):
        return f"{counter} * {self.scalar}", f"{self.bounds}[{counter} % 6]"

    def scoped(self, write):
        saved = dict(self.counters), dict(self.scalars), list(self.mutable)
        lines = write()
        self.counters, self.scalars, self.mutable = saved
        return lines

    def nest(self, axes, body):
        return (
            self.loop(f"range({axes[0]})", axes[0], lambda: self.nest(axes[1:], body))
            if axes
            else body()
        )

    def loop(self, values, axis, body):
        def write():
            self.counters[name := self.fresh("i")] = axis
            return [f"for {name} in {values}:", *_indented(body())]

        return self.scoped(write)

    def any_range(self):
        axis, loaded = self.rng.choice(self.axes), f"{self.bounds}[{self.index('6')}]"
        outer = self.rng.choice([*self.counters, "2"])
        forms = (
            *[axis] * 6,
            f"1, {axis}",
            f"{self.rng.randrange(3)}, {axis}, {self.one_of(2, 3, 64)}",
            f"{axis} - 1, -1, {self.one_of(-1, -2, -5)}",
            f"{outer}, {axis}",
        )
        others = (
            loaded,
            f"{loaded}, 7",
            f"{outer} + 1",
            f"3, {loaded}, {self.scalar}",
            f"-2, 5, {self.scalar}",
        )
        return (
            (f"range({self.one_of(*forms)})", axis)
            if self.chance(0.75)
            else (f"range({self.one_of(*others)})", None)
        )

    def block(self, target, depth):
        def write():
            lines = [line for _ in range(self.one_of(0, 0, 1, 2)) for line in self.declaration()]
            for _ in range(self.one_of(1, 1, 1, 2, 3)):
                lines += self.statement(target, depth)
            return lines

        return self.scoped(write)

    def declaration(self):
        name, dtype = self.fresh("v"), self.rng.choice(self.dtypes)
        value, kind = self.value(dtype, 2), self.one_of("T.let", f"T.{dtype}")
        self.scalars[name] = dtype
        self.mutable += [name] * (kind != "T.let")
        return [f"{name}: {kind} = {value}"]

    def statement(self, target, depth):
        if depth and self.chance(0.4):
            return self.loop(*self.any_range(), lambda: self.block(target, depth - 1))
        if depth and self.chance(0.25):
            tests = [f"{name} {self.one_of('== 0', '< 2', '% 3 != 1')}" for name in self.counters]
            first, second = (self.one_of(lambda: self.condition(1), *tests[-2:]) for _ in "ab")
            test = self.one_of(
                first, first, f"not ({first})", f"{first} and {second}", f"{first} or {second}"
            )
            lines = [f"if {test}:", *_indented(self.block(target, depth - 1))]
            return lines + ["else:", *_indented(self.block(target, 0))] * self.chance(0.4)
        if self.counters and self.chance(0.06):
            return [f"if {self.condition(0)}:", f"    {self.one_of('break', 'continue')}"]
        if self.mutable and self.chance(0.4):
            place = self.rng.choice(self.mutable)
            dtype = self.scalars[place]
        else:
            name = self.one_of(*[target] * 8, *self.outputs, self.bounds)
            place, dtype = self.element(name), self.tensors[name][1]
            if name == self.bounds:
                return [f"{place} = ({place} + 2) % 7"]
        product = f"{self.leaf(dtype)} * {self.leaf(dtype)}"
        forms = [
            f"{place} += {self.one_of(product, lambda: self.value(dtype, 1))}",
            f"{place} = T.{self.one_of('max', 'min')}({place}, {self.value(dtype, 1)})",
        ]
        if place not in self.mutable or dtype in INTEGERS:
            forms += [f"{place} = {self.value(dtype, 3)}"] * 2
        return [self.one_of(*forms)]


class _Graph(_Scalars):
    def program(self):
        is_product = self.chance(0.3)
        lengths = (1, 8, 17, 24, 40) if is_product else LENGTHS
        m, n, k = axes = [self.axis(self.rng.choice(lengths)) for _ in range(3)]
        self.lengths["1"] = 1
        a, b = (self.parameter(shape, self.dtypes[0]) for shape in ([m, k], [n, k]))
        self.parameter(self.rng.sample(axes, self.one_of(1, 2, 3)), self.rng.choice(self.dtypes))
        lines = []
        if is_product:
            dtype = self.one_of("float32", "float32", self.dtypes[0])
            term = " * ".join(
                self.converted(dtype, self.dtypes[0], x) for x in (f"{a}[i, k]", f"{b}[j, k]")
            )
            lines.append(
                self.stage([m, n], dtype, f'"sum", {k}, lambda i, j, k: {term}', "reduction")
            )
        for _ in range(self.one_of(1, 1, 2, 3, 4)):
            lines.append(self.any_stage(axes))
        head = f"def main({', '.join(self.params)}):"
        return "\n".join([head, *_indented([*lines, f"return {[*self.tensors][-1]}"]), ""])

    def readable(self):
        return [*self.tensors, *[[*self.tensors][-1]] * 5]

    def stage(self, axes, dtype, rest, function):
        self.tensors[name := self.fresh("S")] = tuple(axes), dtype
        return f'{name} = {function}(({", ".join(axes)},), "{dtype}", {rest})'

    def any_stage(self, all_axes):
        last, (axes, dtype) = [*self.tensors.items()][-1]
        axes, dtype = list(axes), self.one_of(dtype, dtype, *self.dtypes)
        kind = self.one_of("map", "map", "reduce", "reduce", "pad", "reshape")
        if kind == "reduce":
            axes.append(extent := axes.pop(self.rng.randrange(len(axes))))
            shape = axes[:-1] + ["1"] * (len(axes) == 1 or self.chance(0.3))
            axes = [*shape, extent]
        elif kind == "reshape":
            axes = self.one_of(
                self.rng.sample(axes, len(axes)),
                axes[1:] or axes,
                [*axes[:2], self.rng.choice(all_axes)],
            )
        names = "ijkl"[: len(axes)]
        self.counters = dict(zip(names, axes, strict=True))
        head, value = f"lambda {', '.join(names)}: ", self.value(dtype, self.one_of(0, 1, 2, 3))
        if kind == "reduce":
            rest = f'"{self.one_of("sum", "sum", "max", "min")}", {extent}, {head}{value}'
            return self.stage(shape, dtype, rest, "reduction")
        if kind == "pad":
            length = self.lengths[axes[0]] + 2
            self.lengths[longer := f"({axes[0]} + 2)"] = length
            inside = ", ".join([f"T.max(T.min(i - 1, {axes[0]} - 1), 0)", *names[1:]])
            padded = self.converted(dtype, self.tensors[last][1], f"{last}[{inside}]")
            value = f"T.if_then_else((i >= 1) & (i <= {axes[0]}), {padded}, {self.literal(dtype)})"
            axes = [longer, *axes[1:]]
        return self.stage(axes, dtype, head + value, "compute")

    def parse(self, text):
        def compute(shape, _, element):
            return te.compute(shape, lambda *i: _kept(element(*i)))

        def reduction(shape, _, kind, extent, term):
            k = te.reduce_axis((0, extent))
            return te.compute(shape, lambda *i: getattr(te, kind)(_kept(term(*i, k)), k))

        names = {"T": T, "reduction": reduction, "compute": compute}
        exec(text, names := names | self.symbols(self.one_of("int32", "int64")))
        inputs = [
            te.placeholder(
                [eval(axis, names) for axis in self.tensors[x][0]], self.tensors[x][1], x
            )
            for x in self.params
        ]
        func = te.create_prim_func([*inputs, names["main"](*inputs)])
        unwrap = tvm.ir.Call, lambda call: call.args[1] if calls_by_name(call, "kept") else call
        return tvm_ffi.structural_map(func, unwrap)


def _kept(value):
    """`te` simplifies each stage as if floats were reals, so this wraps its steps until then."""

    serial = itertools.count()

    def wrap(node, mutator):
        is_read = op_name(node) == "te.tensor_load"
        node = node if is_read else mutator.default_mutate(node)
        is_step = is_read or isinstance(node, tvm.tirx.Cast | BinaryOpExpr | CmpExpr)
        return tvm.tirx.call_extern(node.ty.dtype, "kept", node, next(serial)) if is_step else node

    return tvm_ffi.structural_mutate(tvm.tirx.convert(value), (tvm.ir.Expr, wrap))


class _Tiles(_Writer):
    library, negation = "tile", "tile.where({}, 0, 1) == 1"
    selects, extremes, functions = ("tile.where",), ("maximum", "minimum"), ("abs", "floor")

    def typed(self, dtype, value):
        return f'tile.full({self.shape}, {value}, "{dtype}")'

    def cast(self, dtype, text):
        return f'{text}.astype("{dtype}")'

    def leaf(self, dtype):
        if self.scalars and self.chance(0.5):
            name = self.rng.choice([*self.scalars])
            return self.converted(dtype, self.scalars[name], name)
        if self.chance(0.1):
            factor, one = self.one_of(1, 3, 1103515245), self.typed("int32", 1)
            ramp = f"(tile.arange({self.shape[1]}) * {factor} + {one})"
            return self.converted(dtype, "int32", ramp)
        name, column = (
            self.rng.choice(self.params[:2]),
            self.one_of("0", "16", *[*self.counters] * 2),
        )
        own, (rows, columns) = self.tensors[name][1], self.shape
        place = f"[m * {rows}, {column}], {self.shape}"
        if self.chance(0.25):
            across = self.one_of(*[f"{column} + tile.arange({columns})"] * 2, self.indices)
            place = f"[{self.row_numbers()}, {across}]"
        mask = self.one_of("", "", "", lambda: f", mask={self.mask(column)}")
        other = self.one_of("", "", "", lambda: f", other={self.constant(own)}")
        return self.converted(dtype, own, f"tile.load({name}, {place}{mask}{other})")

    def row_numbers(self):
        own = f"m * {self.shape[0]} + tile.arange({self.shape[0]})[:, None]"
        return self.one_of(own, own, f"{own} - 1", f"({own}) * 3 % 7")

    def indices(self):
        """Small integers, of which some are negative."""
        dtype = self.one_of("int32", "int32", "int8", "int64")
        return f"({self.leaf(dtype)} % 23 - 2)"

    def mask(self, column="0"):
        rows, columns = (f"tile.arange({extent})" for extent in self.shape)
        return self.one_of(
            lambda: self.condition(0),
            f"m * {self.shape[0]} + {rows}[:, None] < {self.rows}",
            f"{column} + {columns} < {self.columns} - {self.one_of(0, 0, 1, 17)}",
            f"({rows}[:, None] <= {columns}) & ({columns} < {self.columns} - {column})",
        )

    def across(self, dtype):
        """A value whose elements come from other places along an axis."""
        axis, either = self.one_of(0, 1, 1), self.one_of(False, True)
        extent, x, y = self.shape[axis], self.value(dtype, 1), self.leaf(dtype)
        count, half = self.one_of(1, 2, extent // 2), self.shape[1] // 2
        lead, whole = ":, " * axis, self.typed("int32", 0)
        joins = ["tile.maximum", "tile.minimum", *["lambda a, b: a ^ b"] * (dtype in INTEGERS)]
        join, extreme = self.rng.choice(joins), self.one_of("argmax", "argmin")

        def of_integers(text, source="int32"):
            return self.converted(dtype, source, f"({text} + {self.typed(source, 0)})")

        def first(part):
            found = f"tile.topk({x}, {count}, {axis}, {either}, return_indices=True)[{part}]"
            rest = f"{whole if part else y}[{lead}{count}:]"
            return f"tile.cat({found}, {rest}, dim={axis})"

        forms = [
            f'tile.cumsum({x}, {axis}, {either}, "{dtype}")',
            f"tile.associative_scan({x}, {axis}, {join}, {either})",
            f"({y} - tile.reduce({x}, {axis}, {join}, True))",
            lambda: of_integers(f"tile.{extreme}({x}, {axis}, {either}, True)"),
            f"tile.sort({x}, {axis}, {either})",
            lambda: first(0),
            lambda: self.converted(dtype, "int32", first(1)),
            f"tile.flip({x}, {axis})",
            f"tile.interleave({x}[:, :{half}], {y}[:, {half}:])",
            f"tile.split(tile.join({x}, {y}))[{axis}]",
            f"({y} + {x}[{lead}{self.one_of(0, -1, f'm % {extent}')}, None])",
            lambda: of_integers(
                f"tile.histogram({self.indices()}, {self.shape[1]}, {self.mask()})"
            ),
            lambda: of_integers(
                f"(tile.randint({self.bounds}[0], {self.indices()}) >> 26)", "uint32"
            ),
        ]
        if dtype in INTEGERS:
            affine = "lambda a, b, c, d: (a * c, b * c + d)"
            forms += [f"tile.associative_scan(({x}, {y}), {axis}, {affine}, {either})[1]"] * 2
        else:
            bits = f"int{8 * np.dtype(dtype).itemsize}"
            forms += [f'({x}.to("{bits}", bitcast=True) & -4).to("{dtype}", bitcast=True)']
        return self.one_of(*forms)

    def from_a_tile(self):
        """A scalar from 0 to 3."""
        x = self.leaf("int32")
        return self.one_of(f"tile.max({x} & 3) ^ 1", f"{x}[1, -2] % 4", f"tile.sum({x} & 1) % 3")

    def program(self):
        self.shape = self.one_of(4, 16, 24), self.one_of(16, 32)
        self.rows = self.axis(self.one_of(0, 1, 5, 20, 40))
        self.columns = self.axis(self.one_of(16, 48, 80, 208))
        self.lengths["6"] = 6
        for _ in range(2):
            self.parameter([self.rows, self.columns], self.rng.choice(self.dtypes))
        self.bounds = self.parameter(["6"], "int32", "L")
        width, lines = self.axis(self.shape[1]), []
        for _ in range(self.one_of(1, 2)):
            lines += self.declaration()
        carried = [*self.scalars]
        self.scalar = self.names.pop()
        self.sums = self.parameter(["6", width], "int32", "Y")
        lines += self.block(carried, 2)
        for name in carried:
            output = self.parameter([self.rows, width], self.scalars[name], "Y")
            rows, columns = (f"tile.arange({extent})" for extent in self.shape)
            top, moved = f"m * {self.shape[0]}", self.one_of("", " ^ 5", " + 1")
            place = self.one_of(f"{top}, 0", f"{top} + {rows}[:, None], {columns}{moved}")
            mask = self.one_of("", "", lambda: f", mask={self.mask()}")
            lines.append(f"tile.store({output}, [{place}], {name}{mask})")
        self.params.append(self.scalar)
        grid = f"for m in T.parallel(T.ceildiv({self.rows}, {self.shape[0]})):"
        return self.function([grid, *_indented(lines)])

    def declaration(self):
        name, dtype = self.fresh("v"), self.rng.choice(self.dtypes)
        line = f"{name} = {self.value(dtype, 1)}"
        self.scalars[name] = dtype
        return [line]

    def block(self, carried, depth):
        saved = dict(self.counters), dict(self.scalars)
        lines = self.declaration() if self.chance(0.3) else []
        for _ in range(self.one_of(1, 1, 2)):
            lines += self.statement(carried, depth)
        self.counters, self.scalars = saved
        return lines

    def statement(self, carried, depth):
        loaded = f"{self.bounds}[{self.one_of('0', 'm % 6')}]"
        if depth and self.chance(0.6):
            values = self.one_of(
                f"16, {self.columns}, 64",
                f"0, {self.columns}, {self.one_of(32, 48)}",
                f"{self.columns} - 16, -1, -64",
                f"{loaded} * 16, 64, 32",
                f"1, {loaded}, {self.scalar}",
                loaded,
                "m + 1",
                self.from_a_tile,
            )
            self.counters[name := self.fresh("k")] = None
            lines = [f"for {name} in range({values}):", *_indented(self.block(carried, depth - 1))]
            del self.counters[name]
            return lines
        test = self.one_of(
            f"{loaded} > 1",
            "m % 2 == 0",
            lambda: f"({self.from_a_tile()}) > 1",
            *(f"{k} != 16" for k in self.counters),
        )
        if depth and self.chance(0.3):
            return [f"if {test}:", *_indented(self.block(carried, depth - 1))]
        if self.chance(0.15):
            jump = self.one_of("continue", *["break", "continue"] * len(self.counters))
            return [f"if {test}:", f"    {jump}"]
        if self.chance(0.1):
            columns = self.one_of(f"tile.arange({self.shape[1]})", self.indices)
            update = f"[{self.indices()}, {columns}], {self.leaf('int32')}, {self.mask()}"
            return [f"tile.atomic_add({self.sums}, {update})"]
        name = self.rng.choice(carried)
        dtype = self.scalars[name]
        if self.chance(0.4):
            return [f"{name} = {self.across(dtype)}"]
        if self.chance(0.25):
            function, axis = self.one_of("sum", "max", "min"), self.one_of(0, 1, 1)
            reduced = f'tile.{function}({self.value(dtype, 1)}, {axis}, True, "{dtype}")'
            return [f"{name} = {self.leaf(dtype)} - {reduced}"]
        return [
            f"{name} = {self.one_of(f'{name} + {self.leaf(dtype)}', lambda: self.value(dtype, 2))}"
        ]
