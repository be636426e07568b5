"""Turn each scaled dot into a plain `Dot`: the block-scaled MMA, or an exact wider one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm import ir, tirx

from ..backend.cuda import hardware
from ..backend.cuda.warps import has_tensor_memory, mma_rows
from ..ir import Code, constant, proves
from ..tile_ir import tensors
from ..tile_ir.copies import loaded_value
from ..tile_ir.ops import (
    SCALE_ROWS,
    Dot,
    Load,
    ScaledDot,
    TileOp,
    as_tile_op,
    elementwise,
    mistake,
    new_tile,
    read_tiles,
    shape,
    tile_ops,
)
from ..tile_ir.program import Uses, map_statements, mapped_tensors
from ..tile_ir.tensors import FP4
from ..tiling.method import E4M3, E8M0, Matrix, MmaScheme, microscaled, mma_verdict, shared_bits
from ..tiling.side_inputs import SCALES_A_WORD, has_negative_scale, scale_words, unit_scale
from .narrow_tiles import decode_narrow_tiles

_E4M3_NAN = 0x7F


@dataclass(frozen=True, eq=False)
class _Operand:
    """One side of a dot, as rows of M or N by steps of K."""

    tile: tirx.Buffer
    scales: tirx.Buffer
    mn_major: bool

    @property
    def dtype(self) -> str:
        return str(self.tile.dtype)

    @property
    def scale_dtype(self) -> str:
        dtype = "" if self.scales is None else str(self.scales.dtype)
        return E8M0 if dtype == "uint8" else dtype

    @property
    def extents(self) -> tuple[int, int]:
        rows, columns = shape(self.tile)
        return (columns, rows) if self.mn_major else (rows, columns)

    @property
    def exact_in(self) -> set[str]:
        """The MMA's formats with the precision and the range of the scaled values."""
        too_narrow = {"bfloat16"} if self.dtype == "float16" else set()
        if self.dtype == "bfloat16" or self.scale_dtype == E8M0:
            too_narrow.add("float16")
        return {"bfloat16", "float16", "float32"} - too_narrow

    def value(self, row: ir.Expr, k: ir.Expr, block: int) -> ir.Expr:
        value = self.tile[(k, row) if self.mn_major else (row, k)].astype("float32")
        if self.scales is None:
            return value
        return value * scale_value(self.scales[row, k // block]).astype("float32")


def scale_value(stored: ir.Expr) -> ir.Expr:
    """uint8 holds the bits of e8m0."""
    return tirx.reinterpret(E8M0, stored) if str(stored.ty) == "uint8" else stored


def lower_scaled_dots(func: tirx.PrimFunc, arch: str) -> tirx.PrimFunc:
    """Afterwards a tile of fp4 is only ever an MMA's operand, and no tile is of e8m0."""
    program = _Program(func.body)
    for side in (side for dot in program.dots for side in _operands(dot)):
        if side.scale_dtype == E4M3 and side.dtype != FP4:
            raise mistake(side.scales, f"only fp4 takes scales of e4m3; use e8m0 for {side.dtype}")
    if program.dots:
        func = func.with_body(_rewritten(program, arch))
    return decode_narrow_tiles(func)


class _Program(Uses):
    def __init__(self, body: tirx.Stmt) -> None:
        super().__init__(body)
        self.body, self.mapped = body, mapped_tensors(body)
        self.dots = [dot for dot in map(_as_scaled_dot, self.ops) if dot]

    def only_load(self, tile: tirx.Buffer) -> Load | None:
        """The load that is all that ever writes the tile."""
        writers = self.writers[tile]
        return writers[0] if len(writers) == 1 and isinstance(writers[0], Load) else None


def _as_scaled_dot(op: TileOp | None) -> ScaledDot | None:
    """A plain dot of fp4 may need widening too."""
    if isinstance(op, Dot) and FP4 in (str(op.a.dtype), str(op.b.dtype)) and not op.scale_dtype:
        return ScaledDot(op.result, op.a, op.b, op.accumulate, op.transpose_a, op.transpose_b)
    return op if isinstance(op, ScaledDot) else None


def _operands(dot: ScaledDot) -> tuple[_Operand, _Operand]:
    return (
        _Operand(dot.a, dot.scales_a, dot.transpose_a),
        _Operand(dot.b, dot.scales_b, not dot.transpose_b),
    )


def _rewritten(program: _Program, arch: str) -> tirx.Stmt:
    decoded = _decoded_tiles(program, arch)
    # By tile of scales, the tiles for the MMA that are filled from its tensor where it is loaded.
    fills: dict[tirx.Buffer, list[tuple[tirx.Buffer, Code]]] = {}

    def lower_dot(stmt: tirx.Stmt) -> Code:
        if not (dot := _as_scaled_dot(as_tile_op(stmt))):
            return stmt
        method = _native_method(dot, program, arch)
        if method is None or decoded & {dot.a, dot.b}:
            return _widened(dot)
        return list(_native(dot, method, program, fills))

    body = map_statements(program.body, lower_dot)
    still_read = {tile for op in tile_ops(body) for tile in read_tiles(op)}

    def fill_early(stmt: tirx.Stmt) -> Code:
        op = as_tile_op(stmt)
        if isinstance(stmt, tirx.AllocBuffer) and stmt.buffer in fills:
            tile, added = stmt.buffer, [tirx.AllocBuffer(new) for new, _ in fills[stmt.buffer]]
        elif isinstance(op, Load) and op.tile in fills:
            tile, added = op.tile, [fill for _, fill in fills[op.tile]]
        else:
            return stmt
        return stmt if tile in still_read else None, added

    return map_statements(body, fill_early)


def _decoded_tiles(program: _Program, arch: str) -> set[tirx.Buffer]:
    """The dots' fp4 operands that threads must read. Each makes its dots widen the other too."""
    widths: dict[tirx.Buffer, set[int]] = {}
    for op in program.ops:
        dot = _as_scaled_dot(op)
        method = dot and _native_method(dot, program, arch)
        bits = _shared_bits(dot, method) if dot and method else 0
        for tile in read_tiles(op):
            if str(tile.dtype) == FP4:
                widths.setdefault(tile, set()).add(bits)
    decoded = {tile for tile, bits in widths.items() if 0 in bits or len(bits) > 1}
    for _ in program.dots:
        for pair in ({dot.a, dot.b} & set(widths) for dot in program.dots):
            decoded |= pair if pair & decoded else set()
    return decoded


def _shared_bits(dot: ScaledDot, method: MmaScheme) -> int:
    return shared_bits(str(dot.a.dtype), str(dot.b.dtype), scaled=bool(method.scale_dtype))


def _native_method(dot: ScaledDot, program: _Program, arch: str) -> MmaScheme | None:
    """Hopper's fp8 MMA is never used, as it keeps only about 14 bits of a sum."""
    a, b = operands = _operands(dot)
    method = _method_for_formats(a, b, dot.block) if has_tensor_memory(arch) else None
    if method is None:
        return None
    bits, (rows, columns), depth = _shared_bits(dot, method), shape(dot.result), a.extents[1]
    matrices = (Matrix(side.dtype, bits, side.mn_major) for side in operands)
    step, refusal = mma_verdict(arch, method, *matrices, columns, 1)
    if refusal or depth % step:
        return None
    if not all(_loads_by_tma(side, bits, program) for side in operands if side.tile.dtype.bits < 8):
        return None
    if method.scale_dtype:
        scales = (rows + columns) * depth // method.scale_block
        needed = rows // mma_rows(arch) * columns + scales // SCALE_ROWS
        ragged = (
            rows % SCALE_ROWS,
            columns % SCALE_ROWS,
            depth % (SCALES_A_WORD * method.scale_block),
        )
        if any(ragged) or needed > hardware.limits(arch).tensor_memory_columns:
            return None
    return method


def _method_for_formats(a: _Operand, b: _Operand, block: int) -> MmaScheme | None:
    if max(a.tile.dtype.bits, b.tile.dtype.bits) > 8:
        return None
    scale_dtypes = {a.scale_dtype, b.scale_dtype} - {""}
    return microscaled(scale_dtypes, block, a.dtype, b.dtype) if scale_dtypes else MmaScheme()


def _loads_by_tma(side: _Operand, bits: int, program: _Program) -> bool:
    """Whether TMA can fill an operand narrower than a byte, at `bits` a value. Threads cannot."""
    load, padded = program.only_load(side.tile), bits == 8
    if load is None or side.mn_major or load.rows is not None:
        return False
    unit = 128 if padded else 32
    if side.extents[1] % unit or not proves(load.origin[-1] % unit == 0):
        return False
    if load.box.padded_fp4:
        return padded
    conditions = tensors.tma_conditions(load.tensor, False, padded).values()
    if padded:  # Its rules are stricter than those that the user agreed to.
        return load.tensor not in program.mapped and all(map(proves, conditions))
    return not any(proves(tirx.Not(holds)) for holds in conditions)


def _native(
    dot: ScaledDot,
    method: MmaScheme,
    program: _Program,
    fills: dict[tirx.Buffer, list[tuple[tirx.Buffer, Code]]],
) -> Iterator[Code]:
    plain = Dot(dot.result, dot.a, dot.b, dot.accumulate, dot.transpose_a, dot.transpose_b)
    if not method.scale_dtype:
        yield plain
        return
    tiles = []
    for side in _operands(dot):
        load = None if side.scales is None else program.only_load(side.scales)
        if load and load.tensor in program.mapped:
            load = None
        tile, fill = _mma_scales(side, load, dot.block, method)
        tiles.append(tile)
        if load:
            fills.setdefault(side.scales, []).append((tile, fill))
        else:
            yield tirx.AllocBuffer(tile), fill
    scaled = replace(plain, scale_dtype=method.scale_dtype, scale_block=method.scale_block)
    yield replace(scaled, scales_a=tiles[0], scales_b=tiles[1])


def _mma_scales(
    side: _Operand, load: Load | None, block: int, method: MmaScheme
) -> tuple[tirx.Buffer, Code]:
    """With a `load`, they come straight from its tensor, so that no consumer need wait for them."""

    def byte(row: ir.Expr, k: ir.Expr) -> ir.Expr:
        if side.scales is None:
            return unit_scale(method)
        scale = loaded_value(load, row, k // block) if load else side.scales[row, k // block]
        bits = constant(tirx.reinterpret("uint8", scale), "uint32")
        if method.scale_dtype != E4M3:
            return bits
        # The MMA would drop the sign. Only the author knows which rows count, so it is no error.
        return tirx.Select(has_negative_scale(bits), constant(_E4M3_NAN, "uint32"), bits)

    return scale_words(method, *side.extents, byte)


def _widened(dot: ScaledDot) -> Iterator[Code]:
    a, b = _operands(dot)
    exact = a.exact_in & b.exact_in
    # An operand that is already in a format that serves both needs no copy.
    dtype = next(d for d in (a.dtype, b.dtype, "bfloat16", "float32") if d in exact)
    (a_code, a), (b_code, b) = (_converted(side, dtype, dot.block) for side in (a, b))
    yield (
        a_code,
        b_code,
        Dot(dot.result, a.tile, b.tile, dot.accumulate, a.mn_major, not b.mn_major),
    )


def _converted(side: _Operand, dtype: str, block: int) -> tuple[Code, _Operand]:
    if side.dtype == dtype and side.scales is None:
        return None, side
    if side.tile.dtype.bits == 6:
        raise mistake(side.tile, "only Blackwell's MMA reads fp6, in tiles of multiples of 128")
    mn_major = side.mn_major and dtype != "float32"  # wgmma cannot transpose tf32
    extents = shape(side.tile) if mn_major else side.extents
    tile = new_tile(f"{side.tile.name}_wide", *extents, dtype, span=side.tile.span)

    def element(i: ir.Var, j: ir.Var) -> ir.Expr:
        return (side.value(j, i, block) if mn_major else side.value(i, j, block)).astype(dtype)

    return (tirx.AllocBuffer(tile), elementwise(tile, element)), _Operand(tile, None, mn_major)
