"""A convolution is recognised however it is written, and what only looks like one is refused."""

import contextlib
import re

import numpy as np
import pytest
from convolutions import convolution, convolved, from_topi
from hypothesis import given, settings
from hypothesis import strategies as st
from interpreter import run
from loops import check, parse
from machines import poison
from programs import arguments, from_relax
from tvm import relax, tirx, topi

from tvm_tirx.errors import Unsupported
from tvm_tirx.problem import recognise

SEEDED = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@st.composite
def convolutions(draw):
    """The text of a convolution with any geometry, padding and loop order, and its shapes."""
    rank = draw(st.integers(1, 3))
    places, taps = "opq"[:rank], "rst"[:rank]
    sizes = {"n": draw(st.integers(1, 2)), "k": 2, "c": 2}
    image, padded, edges, copied = [], [], [], []
    for place, tap in zip(places, taps, strict=True):
        stride, dilation = draw(st.integers(1, 3)), draw(st.integers(1, 2))
        sizes[tap] = draw(st.integers(1, 3 if rank < 3 else 2))
        reach = (sizes[tap] - 1) * dilation + 1
        before, after = draw(st.integers(0, reach - 1)), draw(st.integers(0, 2))
        size = max(reach - before - after, 0) + draw(st.integers(1, 5 - rank))
        sizes[place] = (size + before + after - reach) // stride + 1
        sizes[place.upper() + "_"] = size + before + after
        image.append(size)
        padded.append(f"{place} * {stride} + {tap} * {dilation}")
        edges.append((f"{padded[-1]} - {before}", size))
        copied.append((f"{place.upper()}_ - {before}", size))

    def nest(axes, *lines):
        order = draw(st.permutations(axes))
        heads = [f"{'    ' * depth}for {x} in range({sizes[x]}):" for depth, x in enumerate(order)]
        return [*heads, *("    " * len(order) + line for line in lines)]

    def inside(axes):
        forms = ["0 <= {} and {} < {}", "{} > -1 and {} + 1 <= {}", "not ({} < 0 or {} >= {})"]
        return [draw(st.sampled_from(forms)).format(at, at, size) for at, size in axes]

    def pixel(axes):
        return f"A[n, {', '.join(at for at, _ in axes)}, c]"

    def guarded(axes, value):
        return f"({value} if {' and '.join(inside(axes))} else 0.0)"

    w_axes = draw(st.sampled_from([f"k{taps}c", f"{taps}ck"]))
    space = f"n{places}k"
    weight, total = f"B[{', '.join(w_axes)}]", f"C[{', '.join(space)}]"
    every, product = f"{space}{taps}c", f"{pixel(edges)} * {weight}"
    match draw(st.sampled_from(["load", "product", "update", "hoisted", "temporary"])):
        case "load":
            lines = nest(every, f"{total} += {weight} * {guarded(edges, pixel(edges))}")
        case "product":
            lines = nest(every, f"{total} += {guarded(edges, product)}")
        case "update":
            lines = nest(every, f"if {' and '.join(inside(edges))}:", f"    {total} += {product}")
        case "hoisted":
            lines = [f"{total} += {product}"]
            for tap, condition in zip(taps, inside(edges), strict=True):
                lines = nest(tap, f"if {condition}:", *(f"    {line}" for line in lines))
            lines = nest(f"{space}c", *lines)
        case "temporary":
            axes = ["n", *(f"{place.upper()}_" for place in places), "c"]
            lines = [
                f"D = T.alloc_buffer({tuple(sizes[axis] for axis in axes)})",
                *nest(axes, f"D[{', '.join(axes)}] = {guarded(copied, pixel(copied))}"),
                *nest(every, f"{total} += D[n, {', '.join(padded)}, c] * {weight}"),
            ]
    lines = [*nest(space, f"{total} = bias[k]"), *lines, *nest(space, f"{total} *= {total}")]
    shapes = {name: tuple(sizes[x] for x in axes) for name, axes in (("B", w_axes), ("C", space))}
    return "\n".join(lines), shapes | {"A": (sizes["n"], *image, 2), "bias": (2,)}


@st.composite
def damaged_convolutions(draw):
    """A convolution with one of its numbers, comparisons or indices changed."""
    body, shapes = draw(convolutions())
    mistakes = [
        (r"(?<=[-*<=] )\d", "0123"),
        (r"(?<=range\()\d", "12"),
        (r"(?<= )[<>]", "<>"),
        (r"(?<=else )0(?=\.0)", "1"),
        (r"(?<=\d )\+", "-"),
        (r"(?<=, )c(?=\])", "01"),
    ]
    pattern, choices = draw(st.sampled_from(mistakes))
    if places := [match.start() for match in re.finditer(pattern, body)]:
        at = draw(st.sampled_from(places))
        body = body[:at] + draw(st.sampled_from(choices)) + body[at + 1 :]
    return body, shapes


@SEEDED
@given(convolutions())
def test_a_convolution_is_recognised(program):
    body, shapes = program
    assert len(check(body, **shapes).contractions) == 1


@SEEDED
@given(damaged_convolutions())
def test_a_damaged_convolution_is_refused_or_right(program):
    body, shapes = program
    with contextlib.suppress(Unsupported):
        check(body, **shapes)


def check_against_numpy(func, sizes=None, **form):
    *inputs, y = args = arguments(func, sizes or {})
    poison(y)
    problem = run(func, args)
    np.testing.assert_allclose(y, convolved(*inputs, **form), 1e-5, 1e-5, equal_nan=False)
    assert problem.contractions[0].windows
    return problem


@pytest.mark.parametrize(
    ("operator", "x", "w", "options", "geometry"),
    [
        (topi.nn.conv1d_nwc, (2, 9, 3), (3, 3, 4), (2, 1, 1), {"stride": 2, "padding": 1}),
        (
            *(topi.nn.conv2d_nhwc, (2, 9, 8, 3), (3, 2, 3, 4), ((2, 1), (1, 0, 3, 2), 2)),
            {"stride": (2, 1), "padding": [(1, 3), (0, 2)], "dilation": 2},
        ),
        (topi.nn.conv2d_nhwc, (2, 8, 8, 3), (1, 1, 3, 4), (2, 0, 1), {"stride": 2}),
        (topi.nn.conv2d_nhwc, (2, 8, 8, 3), (4, 4, 3, 4), (4, 0, 1), {"stride": 4}),
        (topi.nn.conv3d_ndhwc, (2, 3, 4, 5, 3), (3, 3, 3, 3, 4), (1, 1, 1, 1), {"padding": 1}),
    ],
    ids=["1d", "2d", "pointwise", "patches", "3d"],
)
def test_topi(operator, x, w, options, geometry):
    func = from_topi(operator, x, w, *options, dtype="float32")
    assert not check_against_numpy(func, filters_last=True, **geometry).batch


def test_an_image_may_be_widened_before_it_is_padded():
    def widened(x, w):
        return topi.nn.conv2d_nhwc(topi.cast(x, "float32"), topi.cast(w, "float32"), 1, 1, 1)

    func = from_topi(widened, (2, 5, 4, 3), (3, 3, 3, 4))
    problem = check_against_numpy(func, filters_last=True, padding=1)
    assert problem.contractions[0].a.buffer.dtype == "float16"


@pytest.mark.parametrize("stride", [1, 2])
def test_relax_with_symbolic_sizes_and_an_epilogue(stride):
    def layer(x, w, bias):
        layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI"}
        return relax.op.nn.relu(relax.op.nn.conv2d(x, w, stride, padding=1, **layouts) + bias)

    n, h, w = (tirx.Var(name, "int64") for name in "nhw")
    func = from_relax(layer, "float32", (n, h, w, 3), (4, 3, 3, 3), (4,))
    x, weights, bias, y = args = arguments(func, {"n": 2, "h": 6, "w": 5})
    assert not run(func, args).batch
    expected = convolved(x, weights, bias, np.zeros(1), stride=stride, padding=1)
    np.testing.assert_allclose(y, expected, 1e-5, 1e-5)


def test_guards_that_tvm_has_divided_by_the_stride():
    geometry = {"stride": 2, "dilation": 2, "padding": 3}
    check_against_numpy(convolution((2, 8, 7, 3), (4, 3, 1, 3), "float32", **geometry), **geometry)


@pytest.mark.parametrize("geometry", [{}, {"stride": 3, "padding": (0, 1), "dilation": 2}])
def test_every_size_may_be_symbolic(geometry):
    n, h, w, c, k = (tirx.Var(name, "int32") for name in "nhwck")
    func = convolution((n, h, w, c), (k, 3, 2, c), "float32", fused=True, **geometry)
    check_against_numpy(func, {"n": 2, "h": 9, "w": 7, "c": 3, "k": 4}, **geometry)


def sliding(term, **shapes):
    body = f"for n, p, k, r, c in T.grid(2, 4, 4, 3, 2):\n    C[n, p, k] += {term}"
    return body, {"A": (2, 6, 2), "B": (4, 3, 2), "C": (2, 4, 4)} | shapes


@pytest.mark.parametrize(
    "program",
    [
        sliding("A[n + 1, p + r + 1, c + 2] * B[k, r, c]", A=(4, 8, 5)),
        sliding("A[n, p - r + 2, c] * B[k, r, c]"),
        sliding("A[n, p + r, c] * B[k, 2 - r, c]"),
        sliding("A[p + r, c] * B[n, k, r, c]", A=(6, 2), B=(2, 4, 3, 2)),
        sliding("A[n, p + r, c] * B[n, k, r, c]", B=(2, 4, 3, 2)),
        sliding("A[n, p + r, c] * B[k, r, c] * 0.5 - A[n, p + r, c] * D[r, c, k]", D=(3, 2, 4)),
        (
            "for n, k, p, r, c in T.grid(2, 4, 5, 2, 2):\n"
            "    C[n, k, p] += A[n, p + r, c] * B[k, r, c]",
            {"A": (2, 6, 2), "B": (4, 2, 2), "C": (2, 4, 5)},
        ),
        (
            "for po, ci, k, r, pi, co in T.grid(2, 2, 4, 3, 2, 2):\n"
            "    C[po * 2 + pi, k] += A[po * 2 + pi + r, co * 2 + ci] * B[k, r, co * 2 + ci]",
            {"A": (6, 4), "B": (4, 3, 4), "C": (4, 4)},
        ),
    ],
    ids=[
        "slice",
        "backwards",
        "flipped",
        "one image",
        "weights by image",
        "two sums",
        "filters first",
        "split loops",
    ],
)
def test_other_forms(program):
    body, shapes = program
    assert all(contraction.windows for contraction in check(body, **shapes).contractions)


def padded(condition, value="0.0"):
    return sliding(f"T.if_then_else({condition}, A[n, p + r - 1, c], {value}) * B[k, r, c]")


LOOK_ALIKES = {
    "other than zero": padded("p + r >= 1", "1.0"),
    "other than being inside": padded("p + r >= 2"),
    "read out of bounds": sliding("A[n, p + r - 1, c] * B[k, r, c]"),
    "channels-last": sliding("A[n, c, p + r] * B[k, c, r]", A=(2, 2, 6), B=(4, 2, 3)),
    "grouped": sliding("A[n, p + r, k // 2 * 2 + c] * B[k, r, c]", A=(2, 6, 4)),
    "runs backwards": sliding("A[n, r - p + 3, c] * B[k, r, c]"),
    "weights of a convolution": sliding("A[n, p + r, c] * B[k, c, r]", B=(4, 2, 3)),
    "skips channels": sliding("A[n, p + r, c * 2] * B[k, r, c]", A=(2, 6, 4)),
    "both": sliding("A[n, p + r, c] * B[k + r, c]", B=(6, 2)),
    "scales": sliding("A[n, p + r, c] * B[k, r, c] * D[r]", D=(3,)),
    "both an output and an operand": (
        "D = T.alloc_buffer((4, 8))\n"
        "for p, k in T.grid(4, 8):\n    D[p, k] = 0.0\n"
        "for p, k, r, c in T.grid(4, 8, 2, 8):\n    D[p, k] += C[p + r, c] * B[k, r, c]\n"
        "for p, k in T.grid(4, 8):\n    C[p, k] = D[p, k]",
        {"B": (8, 2, 8), "C": (5, 8)},
    ),
    "pixels do not lie in the order": (
        "for p, q, k, r, c in T.grid(4, 3, 4, 3, 2):\n"
        "    C[q, p, k] += A[p + r, q, c] * B[k, r, c]",
        {"A": (6, 3, 2), "B": (4, 3, 2), "C": (3, 4, 4)},
    ),
}


@pytest.mark.parametrize("reason", LOOK_ALIKES)
def test_look_alike(reason):
    body, shapes = LOOK_ALIKES[reason]
    with pytest.raises(Unsupported, match=reason):
        recognise(parse(body, **shapes))
