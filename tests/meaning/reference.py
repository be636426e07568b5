"""Stands in for TVMScript, `te` and `tile`, so that Python itself runs the text of a program.

It shares nothing with TVM or with the compiler. Where the docs allow a program more than one
result, as when a rounded product feeds a sum, it raises `Undefined`.
"""

import itertools
import math
import operator
from collections import Counter
from fractions import Fraction
from functools import partial, reduce
from types import SimpleNamespace

import ml_dtypes
import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
_TYPES = {name: np.dtype(name) for name in FLOATS + INTEGERS}
_RANGES = {name: (int(np.iinfo(name).min), 2 ** np.iinfo(name).bits) for name in INTEGERS}


class Undefined(Exception):
    """The program has no one right result on these arguments."""


class Number:
    """A value of a dtype, with as much of its history as tells whether it is the only right one.

    Attributes:
        is_exact: Nothing was rounded on the way to it.
        is_fusable: It is a rounded product, which a sum may take unrounded.
        addends: The elements that it is a sum of.
    """

    __slots__ = ("addends", "dtype", "is_exact", "is_fusable", "value")

    def __init__(self, dtype, value, is_exact=True, is_fusable=False, addends=()):
        self.dtype, self.is_fusable, self.addends = dtype, is_fusable, addends
        if dtype in FLOATS:
            self.value = float(_TYPES[dtype].type(value))
            self.is_exact = is_exact and (self.value == value or value != value)
        else:
            least, count = _RANGES[dtype]
            self.value, self.is_exact = (int(value) - least) % count + least, True

    def read_from(self, place):
        """The same number, as an element that a sum may count among its addends."""
        read = object.__new__(Number)
        read.dtype, read.value, read.addends = self.dtype, self.value, (place,)
        read.is_exact, read.is_fusable = self.is_exact, self.is_fusable
        return read

    def astype(self, dtype):
        value = self.value
        if dtype == self.dtype:
            return self
        if self.dtype in FLOATS and dtype not in FLOATS:
            if not (math.isfinite(value) and Number(dtype, value).value == int(value)):
                raise Undefined("the integer cannot hold the float")
        elif dtype in FLOATS and dtype != "float64":
            twice = Number(dtype, Number("float32", value).value).value
            if twice != Number(dtype, value).value and value == value:
                raise Undefined("it may be rounded once or twice")
        return Number(dtype, value, self.is_exact, addends=self.addends)

    def apply(self, function, other):
        other = other if isinstance(other, Number) else Number(self.dtype, other)
        assert self.dtype == other.dtype
        a, b, is_exact = self.value, other.value, self.is_exact and other.is_exact
        if self.dtype not in FLOATS:
            by_zero = b == 0 and function in (operator.floordiv, operator.mod)
            return Number(self.dtype, 0 if by_zero else function(a, b))
        is_sum = function in (operator.add, operator.sub)
        if is_sum and (self.is_fusable or other.is_fusable):
            raise Undefined("the multiply may be fused with the add")
        addends = self.addends + other.addends if is_sum else ()
        result = Number(self.dtype, function(np.float64(a), b), is_exact, addends=addends[:8])
        if function is operator.mul and math.isfinite(a) and math.isfinite(b):
            is_kept = math.isfinite(result.value) and Fraction(a) * Fraction(b) == result.value
            result.is_fusable = not is_kept
        if function is operator.truediv:  # By a power of two, it is a product.
            result.is_fusable = abs(math.frexp(b)[0]) == 0.5 and result.value * b != a
        return result

    def __iadd__(self, term):
        return (self + term).as_total()

    def as_total(self):
        """A running sum, which may be added up in any order, and in float32 if it is narrower."""
        if self.dtype in FLOATS and (math.isfinite(self.value) or not self.is_exact):
            is_small = abs(self.value) < 2**11 and (self.value * 64).is_integer()
            if not (self.is_exact and is_small):
                raise Undefined("the sum depends on its order")
        return self

    def __index__(self):
        return self.value

    def __neg__(self):
        result = Number(self.dtype, -self.value, self.is_exact)
        result.is_fusable = self.is_fusable
        return result

    def __invert__(self):
        return Number(self.dtype, ~self.value)


def _give_operators():
    for name in "add sub mul truediv floordiv mod lshift rshift and or xor".split():  # noqa: SIM905
        function = getattr(operator, f"__{name}__")
        setattr(Number, f"__{name}__", lambda a, b, f=function: a.apply(f, b))
        setattr(Number, f"__r{name}__", lambda b, a, f=function: Number(b.dtype, a).apply(f, b))
    for name in "eq ne lt le gt ge".split():  # noqa: SIM905
        test = getattr(operator, name)
        setattr(Number, f"__{name}__", lambda a, b, f=test: f(a.value, getattr(b, "value", b)))


_give_operators()


class Tensor:
    """`elements` has what was written, and those of the `given` array that were read."""

    steps_left = 0

    def __init__(self, shape, dtype, given=None):
        self.shape, self.dtype, self.given, self.elements = tuple(map(int, shape)), dtype, given, {}

    @classmethod
    def of(cls, array):
        return cls(array.shape, str(array.dtype), array)

    def array(self):
        array = np.empty(self.shape, self.dtype) if self.given is None else self.given.copy()
        for index, x in self.elements.items():
            array[index] = x.value
        return array

    def holds(self, index):
        assert len(index) == len(self.shape)
        return min(index) >= 0 and all(map(operator.lt, index, self.shape))

    def _place(self, index):
        index = tuple(map(operator.index, index if isinstance(index, tuple) else (index,)))
        Tensor.steps_left -= 1
        if not (index in self.elements or self.holds(index)) or Tensor.steps_left < 0:
            raise Undefined("it leaves a tensor, or takes too long")
        return index

    def __getitem__(self, index):
        if (x := self.elements.get(index := self._place(index))) is None:
            if self.given is None:
                raise Undefined("it reads what it has not written")
            x = self.elements[index] = Number(self.dtype, self.given.item(index))
        return x.read_from((id(self), index))

    def __setitem__(self, index, value):
        index = self._place(index)
        assert value.dtype == self.dtype
        self.elements[index] = value.as_total() if (id(self), index) in value.addends else value


def cast(dtype, x):
    return x.astype(dtype) if isinstance(x, Number) else Number("int32", x).astype(dtype)


def extreme(choose):
    def function(a, b):
        if not isinstance(a, Number):
            return choose(a, int(b))
        if a.dtype in FLOATS and a.value == b.value == 0 and str(a.value) != str(b.value):
            raise Undefined("it may be either zero")
        return b if a != a else a if b != b else choose(a, b)

    return function


def _of_value(function):
    return lambda x: Number(
        x.dtype, function(np.float64(x.value) if x.dtype in FLOATS else x.value), x.is_exact
    )


def _select(condition, a, b):
    return a if condition else b


def _range(*bounds):
    if len(bounds) == 3 and int(bounds[2]) == 0:
        raise Undefined("Python refuses a step of zero")
    return range(*bounds)


maximum, minimum = extreme(max), extreme(min)
T = SimpleNamespace(
    **{name: lambda value, name=name: Number(name, value) for name in _TYPES},
    Cast=cast,
    Select=_select,
    if_then_else=_select,
    Not=operator.not_,
    max=maximum,
    min=minimum,
    abs=_of_value(abs),
    sqrt=_of_value(np.sqrt),
    floor=_of_value(np.floor),
    alloc_buffer=Tensor,
    grid=lambda *extents: itertools.product(*map(range, extents)),
    parallel=range,
    ceildiv=lambda a, b: -(-a // b),
    let=None,
    prim_func=lambda function: function,
    Buffer=lambda *_: None,
)


def compute(shape, dtype, element):
    result = Tensor(shape, dtype)
    for index in np.ndindex(result.shape):
        result[index] = element(*index)
    return result


def reduction(shape, dtype, kind, extent, term):
    """As `te.sum`, `te.max` and `te.min`, which start from the extremes of the finite numbers.

    For bfloat16 they write those of float32, which round to infinity.
    """
    limits = (
        ml_dtypes.finfo(dtype.replace("bfloat16", "float32"))
        if dtype in FLOATS
        else np.iinfo(dtype)
    )
    join, start = {
        "sum": (operator.iadd, 0),
        "max": (maximum, limits.min),
        "min": (minimum, limits.max),
    }[kind]
    first = Number(dtype, float(start) if dtype in FLOATS else start)
    return compute(
        shape, dtype, lambda *i: reduce(join, (term(*i, k) for k in range(extent)), first)
    )


class Tile(np.ndarray):
    """An array of `Number`s, or of truths."""

    __array_priority__ = 1

    def astype(self, dtype):
        return _each(lambda x: cast(dtype, x), self)

    def to(self, dtype, bitcast):
        def with_its_bits(x):
            if x.value != x.value:
                raise Undefined("a NaN may have any bits")
            return Number(dtype, np.array(x.value, x.dtype).view(dtype).item(), x.is_exact)

        return _each(with_its_bits, self)

    def __iadd__(self, other):
        return _each(operator.iadd, self, other)


def _each(function, *operands):
    boxed = (np.asarray(x, object) if isinstance(x, np.ndarray) else _boxed(x) for x in operands)
    return np.frompyfunc(function, len(operands), 1)(*boxed).view(Tile)


def _boxed(scalar):
    box = np.empty((), object)
    box[()] = scalar
    return box


def _places(origin, shape):
    """The indices of a copy's elements, from an origin or from tiles of them."""
    if not any(isinstance(index, Tile) for index in origin):
        origin = [int(at) + steps for at, steps in zip(origin, np.indices(shape), strict=True)]
    return [_each(int, index) for index in origin]


def _load(tensor, origin, shape=None, mask=True, other=0):
    def element(is_wanted, *place):
        return tensor[place] if is_wanted and tensor.holds(place) else Number(tensor.dtype, other)

    return _each(element, mask, *_places(origin, shape))


def _store(tensor, origin, value, mask=True, join=None):
    def element(x, is_wanted, *place):
        if is_wanted and tensor.holds(place):
            x = x.astype(tensor.dtype)
            tensor.elements[place] = join(tensor[place], x) if join else x

    _each(element, value, mask, *_places(origin, value.shape))


def _along(join):
    def function(x, axis=None, keepdims=False, dtype=None):
        x = x.astype(dtype) if dtype else x
        if axis is None:
            return reduce(join, x.flat)
        return _by_lines(lambda line: [reduce(join, line)], x, axis)

    return function


def _by_lines(function, x, axis):
    """Apply a function of lists to each line along the axis."""
    lines = [function(list(line)) for line in np.moveaxis(x, axis, -1)]
    result = np.empty((len(lines), len(lines[0])), object)
    for place in np.ndindex(result.shape):
        result[place] = lines[place[0]][place[1]]
    return np.moveaxis(result, -1, axis).view(Tile)


def _scan(given, axis, join, reverse=False):
    tiles = given if isinstance(given, tuple) else (given,)
    steps = list(zip(*(np.split(x, x.shape[axis], axis) for x in tiles), strict=True))

    def joined(left, right):
        return join(*left, *right) if isinstance(given, tuple) else (join(*left, *right),)

    order = -1 if reverse else 1
    running = list(itertools.accumulate(steps[::order], joined))[::order]
    results = tuple(np.concatenate(x, axis).view(Tile) for x in zip(*running, strict=True))
    return results if isinstance(given, tuple) else results[0]


def _order(line, descending, zeros_differ=True):
    """The places of a line's elements in a stable sort that leaves NaN last."""

    def key(place):
        value, sign = line[place].value, -1 if descending else 1
        is_nan, zero = value != value, zeros_differ * math.copysign(1, value)
        return (1, 0, 0) if is_nan else (0, sign * value, sign * zero)

    return sorted(range(len(line)), key=key)


def _topk(x, count, axis, descending, return_indices=True):
    def first(element):
        return lambda line: [element(line, at) for at in _order(line, descending)[:count]]

    parts = operator.getitem, lambda _, at: Number("int32", at)
    return tuple(_by_lines(first(part), x, axis) for part in parts)


def _place_of(descending):
    def place(line, left):
        at = _order(line if left else line[::-1], descending, False)[0]
        return [Number("int32", at if left else len(line) - 1 - at)]

    return lambda x, axis, left, _: _by_lines(lambda line: place(line, left), x, axis)


def _histogram(x, bins, mask):
    counts = Counter(n.value for n, is_in in np.broadcast(x, mask) if is_in)
    return _each(lambda number: Number("int32", counts[number]), np.arange(bins))


def philox(seed, *counter):
    """Philox4x32-10 on Python's integers."""
    key, words = [seed % 2**32, seed >> 32], [word % 2**32 for word in counter]
    for _ in range(10):
        (high, low), (other_high, other_low) = (
            divmod(words[at] * factor, 2**32) for at, factor in ((0, 0xD2511F53), (2, 0xCD9E8D57))
        )
        words = [(other_high ^ words[1] ^ key[0]), other_low, (high ^ words[3] ^ key[1]), low]
        words, key = [word % 2**32 for word in words], [key[0] + 0x9E3779B9, key[1] + 0xBB67AE85]
    return words


def _random_word(seed, offset):
    high = offset.value >> 32 if offset.dtype == "int64" else 0
    return Number("uint32", philox(seed.value, offset.value, high, 0, 0)[0])


def _join(a, b):
    return np.stack([a, b], -1).view(Tile)


tile = SimpleNamespace(
    load=_load,
    store=_store,
    full=lambda shape, value, dtype: _each(lambda _: Number(dtype, value), np.empty(shape)),
    arange=lambda count: _each(lambda i: Number("int32", i), np.arange(count)),
    where=lambda *operands: _each(_select, *operands),
    maximum=lambda a, b: _each(maximum, a, b),
    minimum=lambda a, b: _each(minimum, a, b),
    abs=lambda x: _each(T.abs, x),
    floor=lambda x: _each(T.floor, x),
    sum=_along(operator.iadd),
    max=_along(maximum),
    min=_along(minimum),
    atomic_add=partial(_store, join=operator.add),
    associative_scan=_scan,
    cumsum=lambda x, axis, reverse, _: _scan(x, axis, operator.iadd, reverse),
    reduce=lambda x, axis, join, _: _scan(x, axis, join).take([-1], axis),
    argmax=_place_of(descending=True),
    argmin=_place_of(descending=False),
    topk=_topk,
    sort=lambda x, axis, descending: _topk(x, None, axis, descending)[0],
    histogram=_histogram,
    randint=partial(_each, _random_word),
    flip=np.flip,
    cat=lambda a, b, dim: np.concatenate([a, b], dim).view(Tile),
    join=_join,
    split=lambda x: (x[..., 0], x[..., 1]),
    interleave=lambda a, b: _join(a, b).reshape(len(a), -1),
)


def run(text, sizes, arguments, most_steps):
    """The arrays among the arguments, as the program's `main` leaves them."""
    Tensor.steps_left = most_steps
    names = {"T": T, "tile": tile, "range": _range, "compute": compute, "reduction": reduction}
    names |= sizes
    given = [Tensor.of(x) if isinstance(x, np.ndarray) else x for x in arguments]
    with np.errstate(all="ignore"):
        exec(text, names)
        if (result := names["main"](*given)) is not None:  # A graph returns its output.
            given.append(result)
        return [x.array() for x in given if isinstance(x, Tensor)]
