"""Describe a problem as a `ProductShape`, or say why the tensor cores or TMA cannot take it."""

from dataclasses import replace
from math import prod

from tvm import ir, sym, tirx

from ...backend.cuda.warps import BLOCK_SIZES, STAGED_DTYPES, has_tensor_memory, mma_rows
from ...errors import Unsupported
from ...ir import collect, constant, proves, simplify, variables
from ...plan import PLAN_ATTRIBUTE
from ...problem import Contraction, Problem, ProblemAxis, Prologue
from ...problem.problem import HAS_IMAGES
from ...problem.windows import channel_unit
from ...tile_ir import tensors
from ...tile_ir.addressing import tma_refusal
from ...tile_ir.float32 import FEWEST_TERMS
from ...tile_ir.mma import MmaScheme, mma_verdict, shared_bits
from ...tile_ir.ops import new_tile
from ...tile_ir.repack import repacked
from ...tile_ir.tensors import LINE_BYTES
from ...tiling import side_inputs
from ...tiling.decoding import decoding_steps
from ...tiling.pixels import Reordered, Tap, in_tile_order, source_of, stores_vectors
from ...tiling.products import by_depth
from ...tiling.schemes import scheme_of
from ...tiling.tables import tables_of
from ...tiling.views import MatrixView, Views
from ..work import Sizes, ceil_div, estimate
from .product import Decoding, Groups, Matrix, ProductShape

_TYPICAL_EXTENT, _TYPICAL_BATCH = 4096, 8  # stand in for sizes known only at launch
_MAX_OUTPUT_ELEMENTS = 2**39  # so that even the smallest tiles can be counted in 32 bits
_LEAST_MACS_IN_PARTS = 32**3  # of one matrix; a smaller one leaves most of any tile empty


def describe(problem: Problem, arch: str, sizes: Sizes) -> ProductShape:
    check_sizes(problem := in_tile_order(problem))
    views, scheme, first = Views(problem), scheme_of(problem, arch), problem.contractions[0]
    operands, loads = _operands(problem, views, scheme, arch), list[ir.Expr]()
    for view, matrix in operands.items():
        conditions = tensors.tma_conditions(
            view.tensor, False, matrix.bits > view.tensor.dtype.bits
        )
        breaches = [x for x, ok in conditions.items() if isinstance(ok, tirx.IntImm) and not ok]
        if breaches and view.tensor.dtype.bits < 8:
            raise Unsupported(f"TMA cannot address {view.name}: {breaches[0]}")
        is_sure = all(map(proves, conditions.values()))
        operands[view] = replace(matrix, addressable=not breaches, surely_addressable=is_sure)
        loads += () if breaches else conditions.values()
        _check_windows(view, problem, arch)
    block = problem.blocks.size if problem.blocks else 0
    if block not in (0, *BLOCK_SIZES):
        raise Unsupported(f"a maximum covers {block} columns, and not one of {BLOCK_SIZES}")
    # Threads store an output that has one element a block.
    whole = [v for v, out in zip(views.outputs, problem.outputs, strict=True) if not out.by_block]
    scattered, in_vectors = _scattering(problem, whole)
    stores_by_tma = all(may_stage(view.tensor) for view in whole) and not scattered
    stores = [tensors.tma_conditions(v.tensor, True).values() for v in whole if stores_by_tma]
    depth, taps = max((_depth(c, sizes), _taps(c)) for c in problem.contractions)
    epilogue = [x.value for x in problem.steps] + [x.value for x in problem.outputs]
    unknown = ({x.name for x in variables(y.extent)} - sizes.keys() for y in (problem.m, problem.n))
    symbolic = [side for side, names in zip("ab", unknown, strict=True) if names]
    product = ProductShape(
        arch,
        *grid_sizes(problem, sizes),
        depth,
        a=tuple(matrix for view, matrix in operands.items() if problem.m in view.axes),
        b=tuple(matrix for view, matrix in operands.items() if problem.n in view.axes),
        results=len(problem.contractions),
        outputs=tuple(_matrix(v.tensor, v.axes[-1] is source_of(problem).m) for v in whole),
        scheme=scheme,
        loads_aligned=simplify(tensors.all_of(loads)),
        stores_aligned=simplify(tensors.all_of([holds for group in stores for holds in group])),
        sparse_side=first.sparsity.side if first.sparsity else "",
        decoded_side=first.prologue.side if first.prologue else "",
        epilogue_loads=len(collect(epilogue, ir.TensorLoad)),
        epilogue_calls=len(collect(epilogue, ir.Call)),
        copies_side_inputs=_copies_side_inputs(problem, scheme, arch),
        stores_by_tma=stores_by_tma,
        block=block,
        taps=taps,
        loops=len(by_depth(problem)),
        symbolic_side=symbolic[0] if len(symbolic) == 1 else "",
        has_images=HAS_IMAGES in problem.func.attrs and PLAN_ATTRIBUTE not in problem.func.attrs,
        scattered_side=scattered,
        scatters_elements=not in_vectors,
        has_phases=bool(first.windows and first.windows.phases > 1),
    )
    if PLAN_ATTRIBUTE not in problem.func.attrs:
        _check_gain(product)
    return product


def _scattering(problem: Problem, outputs: list[MatrixView]) -> tuple[str, bool]:
    """Any side whose rows each have a place of their own, and whether stores take vectors."""
    if not isinstance(problem, Reordered):
        return "", True
    return problem.side, all(stores_vectors(problem, x.tensor, x.axes) for x in outputs)


def _check_gain(product: ProductShape) -> None:
    """Refuse what threads do more quickly."""
    is_tiny = product.k < FEWEST_TERMS or product.m * product.n * product.k < _LEAST_MACS_IN_PARTS
    if product.scheme.in_parts and is_tiny:
        raise Unsupported("its float32 matrices are too small to gain from the tensor cores")
    if product.scheme.in_parts and min(product.m, product.n) == 1:
        raise Unsupported("reading float32 values for one vector is quicker than splitting them")
    for side, other_rows in ("a", product.n), ("b", product.m):
        if other_rows == 1 and not product.suits_tma(side):
            raise Unsupported("TMA cannot address the matrix, and one vector is not worth a copy")


def grid_sizes(problem: Problem, sizes: Sizes) -> tuple[int, int, int]:
    """The batches, rows and columns to plan for."""
    m, n = (estimate(axis.extent, sizes, _TYPICAL_EXTENT) for axis in (problem.m, problem.n))
    return prod(estimate(axis.extent, sizes, _TYPICAL_BATCH) for axis in problem.batch), m, n


def check_sizes(problem: Problem) -> None:
    space = *problem.batch, problem.m, problem.n
    for axis in (*space, *(c.k for c in problem.contractions)):
        if isinstance(axis.extent, tirx.IntImm) and not 0 < axis.extent.value <= tensors.MAX_EXTENT:
            raise Unsupported(f"an axis has {axis.extent.value} elements, outside TMA's range")
    if prod(estimate(axis.extent, {}, 1) for axis in space) > _MAX_OUTPUT_ELEMENTS:
        raise Unsupported(f"the output has more than {_MAX_OUTPUT_ELEMENTS} elements")
    for tensor in (output.target.buffer for output in problem.outputs):
        if tensor.dtype.bits < 8:
            raise Unsupported(f"the output {tensor.name} is narrower than a byte")


def _operands(
    problem: Problem, views: Views, scheme: MmaScheme, arch: str
) -> dict[MatrixView, Matrix]:
    matrices = {}
    for contraction, pair in views.operands.items():
        scales, axes = (contraction.a_scale, contraction.b_scale), (problem.m, problem.n)
        for view, other, scale, rows in zip(pair, pair[::-1], scales, axes, strict=True):
            dtypes = str(view.tensor.dtype), str(other.tensor.dtype)
            matrices[view] = replace(
                _matrix(view.tensor, view.axes[-1] is rows),
                bits=shared_bits(*dtypes, scaled=bool(scheme.scale_dtype)),
                scale_rows=side_inputs.rows_sharing(scale, rows) if scale else 0,
                reuse=_reuse(view),
                windowed=bool(contraction.windows),
            )
            if (prologue := contraction.prologue) and prologue.stored in view.axes:
                matrices[view] = replace(
                    matrices[view],
                    dtype=dtypes[1],
                    bits=max(view.tensor.dtype.bits // prologue.packing // prologue.row_packing, 1),
                    decoding=_decoding(prologue, views, rows),
                )
            if view.tensor.dtype.bits < 8 and view.axes[-1] is rows:
                raise Unsupported(f"{view.name} is narrower than a byte, and K is not contiguous")
        order = -1 if contraction.sparsity and contraction.sparsity.side == "b" else 1
        a, b = (matrices[view] for view in pair[::order])
        form = (a.dtype, b.dtype), (a.transposed, b.transposed)
        _, refusal = mma_verdict(arch, scheme, *form, columns=128)
        if refusal:
            raise Unsupported(f"{arch} has no MMA for these operands: {refusal}")
    return matrices


def _decoding(prologue: Prologue, views: Views, rows: ProblemAxis) -> Decoding:
    scales, tables = prologue.groups.values(), tables_of(prologue, rows).values()
    groups = tuple(Groups(x.block, x.value.ty.dtype.bits, x in views.groups) for x in scales)
    bits = (sum(x.bits for x in tables if x.along == axis) for axis in ("rows", "k"))
    return Decoding(decoding_steps(prologue), int(prologue.place.extent), groups, *bits)


def _check_windows(view: MatrixView, problem: Problem, arch: str) -> None:
    """TMA limits a window's stride, padding and reach, which the last tap tries in full."""
    if not (view.pixels and view.pixels.windows):
        return
    if view.tensor.dtype.bits < 8:
        raise Unsupported(f"{view.name} is narrower than a byte, and is read in windows")
    tile = new_tile(view.name, mma_rows(arch), LINE_BYTES, view.tensor.dtype)
    starts = dict.fromkeys((*problem.batch, problem.m, problem.n), constant(0))
    windows = view.pixels.windows
    reach = (
        (x.start + x.phases - 1 + (x.taps - 1) * max(x.dilation, 0)) // x.phases
        for x in windows.slides
    )
    furthest = tuple(map(constant, reach))
    load = replace(view.load(tile, starts, Tap(constant(0)), constant(0)), offsets=furthest)
    unit = channel_unit(tile.dtype.bits)
    if load.taps and getattr(view.tensor.shape[-1], "value", 1) % unit:
        raise Unsupported(f"the channels of {view.name} are not a static multiple of {unit}")
    # Any strides can be repacked, so they are not the question.
    if refusal := tma_refusal(replace(load, tensor=repacked(view.tensor)), arch, sym.Analyzer()):
        raise Unsupported(f"TMA cannot load the windows of {view.name}: {refusal}")


def _depth(contraction: Contraction, sizes: Sizes) -> int:
    taps = _taps(contraction)
    return taps * estimate(contraction.channels, sizes, _TYPICAL_EXTENT // taps)


def _taps(contraction: Contraction) -> int:
    """Those of an average phase."""
    return ceil_div(contraction.taps, contraction.tapped.phases if contraction.tapped else 1)


def _reuse(view: MatrixView) -> float:
    slides = view.pixels.windows.slides if view.pixels and view.pixels.windows else ()
    return prod(max(1, slide.taps / slide.step) for slide in slides)


def _copies_side_inputs(problem: Problem, scheme: MmaScheme, arch: str) -> bool:
    contraction = problem.contractions[0]
    if sparsity := contraction.sparsity:
        rows = problem.m if sparsity.side == "a" else problem.n
        view = side_inputs.positions_view(sparsity, problem.batch, rows)
        return has_tensor_memory(arch) or not side_inputs.is_sure_to_load(view, sparsity)
    return bool(scheme.scale_dtype) and not all(
        side_inputs.loads_as_words(scale, scheme, contraction.k)
        for scale in (contraction.a_scale, contraction.b_scale)
    )


def _matrix(tensor: tirx.Buffer, transposed: bool) -> Matrix:
    bits = max(tensor.dtype.bits, 8)
    return Matrix(str(tensor.dtype), bits, transposed, tensors.row_alignment(tensor))


def may_stage(output: tirx.Buffer) -> bool:
    """Whether a TMA store may be able to write the output."""
    conditions = tensors.tma_conditions(output, written=True).values()
    possible = all(not isinstance(holds, tirx.IntImm) or holds.value for holds in conditions)
    return possible and str(output.dtype) in STAGED_DTYPES
