"""Lower the tensor maps that a kernel writes for itself, or finds in global memory.

    make_map(view)                       map = scratch + (the next place in a ring) * 128
    m = kernel_map(view, ...)     ->     map[:] = template; tensormap.replace(map, address, ...)
    TMA copy through m                   fences; m = placed_map(map, ...); TMA copy through m

`lower_tiles` has put a `kernel_map` before each copy of such a view.

A role writes its own maps, in its CTA's part of the scratch memory, from a template that the
launcher encodes. A copy in flight may yet read its map, so each is written to the next place in a
ring. The ring is longer than the copy's channel, which limits how many copies are in flight.

See the PTX ISA's "tensormap.replace".
"""

from collections.abc import Iterator
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx
from tvm.script import tirx as T

from ..backend.cuda.hardware import TMA
from ..ir.build import Code, constant, elected, local, ptx, ptx_result, seq, when
from ..ir.host_queries import Address, Scratch, region
from ..ir.operation import Operation, as_operation
from ..ir.rewrite import map_blocks, op_name, operations, simplify, statements
from ..tile_ir import tensors
from ..tile_ir.addressing import TensorMap
from ..tile_ir.ops import AdoptMap, MakeMap
from .channels import channels_of
from .kernel import Kernel
from .lower_tiles.memory import GlobalMemory
from .lower_tiles.tma import KernelMap


class PlacedMap(Operation):
    """The `address` of a map that is ready for use. Each copy through it brings `box_bytes`."""

    result_dtype = "uint64"
    address: ir.Expr
    box_bytes: int


def lower_maps(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    if not kernel.mapped:
        return func
    maps = _Maps(kernel)
    device = seq(maps.lower(seq(kernel.device)))
    kernel = kernel.with_device(device).with_preamble(maps.memory.declarations, maps.preamble())
    return replace(kernel, host=[*kernel.host, *statements(maps.host())]).to_func()


class _Maps:
    """Lowers a kernel's maps, and collects the scratch memory and registers that they need."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.memory = kernel, GlobalMemory(kernel)
        self.scratch = region("maps")
        self.places = 0  # for maps, in each CTA's scratch
        self.places_a_cta = tirx.Var("maps_a_cta", "int32")
        self.cursors: list[tirx.Buffer] = []
        self.templates: list[tirx.DeclBuffer] = []

    def host(self) -> Iterator[Code]:
        if self.places:
            ctas = constant(self.kernel.names["clusters"], "int64") * self.kernel.plan.cluster_size
            yield tirx.Bind(self.scratch, Scratch(ctas * self.places * TMA.map_bytes).call())
            yield self.templates

    def preamble(self) -> Iterator[Code]:
        if self.places:
            yield tirx.Bind(self.places_a_cta, constant(self.places))
        for cursor in self.cursors:
            yield tirx.AllocBuffer(cursor), [tirx.BufferStore(cursor, 0, [i]) for i in (0, 1)]

    def lower(self, block: tirx.Stmt) -> Iterator[Code]:
        """Prepare each map where it is declared, for its uses in the rest of that block."""
        declared, rest = {}, statements(block)
        while rest:
            stmt, *rest = rest
            if isinstance(stmt, tirx.DeclBuffer) and stmt.buffer in self.kernel.mapped:
                declared[stmt.buffer] = stmt.data
            elif isinstance(op := as_operation(stmt), MakeMap | AdoptMap):
                prepare = self._adopt if isinstance(op, AdoptMap) else self._make
                for use in _uses(op.tensor, rest):
                    code, at_copy, address = prepare(use, self._address(declared[op.tensor]))
                    rest = _resolved(rest, use, at_copy, address)
                    yield code
            else:
                yield map_blocks(stmt, self.lower)

    def _address(self, pointer: ir.Expr) -> ir.Expr:
        """A pointer as an int64. TVM would compute an element's offset in 32 bits."""
        name = op_name(pointer)
        if name.endswith(".reinterpret"):
            (inner,) = pointer.args
            if ir.is_prim_expr(inner):
                return self.memory.read_all(inner).astype("int64")
            return self._address(inner)
        if not name.endswith(".address_of"):
            return Address(self.memory.read_all(pointer)).call()
        tensor, indices = pointer.args[0].source, self.memory.read_all(pointer.args[0].indices)
        offset = tensors.element_offset(tensor, indices) * tensor.dtype.bits // 8
        return Address(self.memory.data(tensor)).call() + offset

    def _adopt(self, use: KernelMap, address: ir.Expr) -> tuple[Code, Code, ir.Expr]:
        """Acquire a map that someone else wrote at `address`. Returns what `_make` does."""
        held = tirx.Var("map", "uint64")
        aligned = T.cuda.trap_when_assert_failed(held % TMA.map_alignment_bytes == 0)
        code = tirx.Bind(held, address.astype("uint64")), aligned, _acquire(held, "sys")
        return code, None, held

    def _make(self, use: KernelMap, start: ir.Expr) -> tuple[Code, Code, ir.Expr]:
        """Code that writes a map, code to run at each copy through it, and its address.

        The ring moves on only if a copy has used the last map.
        """
        cursor, held = local("map_cursor", "int32", 2), tirx.Var("map", "uint64")
        place, used, length = cursor[0], cursor[1], channels_of(self.kernel)[use.channel].slots + 1
        number = constant(self.kernel.names["cta"], "int64") * self.places_a_cta + self.places
        address = Address(self.scratch).call() + (number + place) * TMA.map_bytes
        self.places += length
        self.cursors.append(cursor)
        code = (
            tirx.BufferStore(cursor, tirx.Select(place + used == length, 0, place + used), [0]),
            tirx.BufferStore(cursor, 0, [1]),
            tirx.Bind(held, address.astype("uint64")),
            _copy_map(self._template(use.tensor_map), held, self.kernel.lane),
            _describe(use.tensor_map, start, held),
            T.cuda.warp_sync(),
            _acquire(held, "gpu"),
        )
        return code, tirx.BufferStore(cursor, 1, [1]), held

    def _template(self, wanted: TensorMap) -> ir.Expr:
        """A map with the same box, of one row of the scratch memory.

        So small a tensor gets the small allocation class, which is safe for any other.
        """
        shape = (*[1] * (len(wanted.tensor.shape) - 1), TMA.padded_row_values)  # suits any type
        row = tirx.decl_buffer(shape, wanted.tensor.dtype, "template", layout=None)
        self.templates.append(tirx.DeclBuffer(row, data=self.scratch))
        return replace(wanted, tensor=row).call()


def _uses(tensor: tirx.Buffer, block: list[tirx.Stmt]) -> list[KernelMap]:
    own = (use for use in operations(block, KernelMap) if use.tensor_map.tensor.same_as(tensor))
    return list({tvm_ffi.StructuralKey(use.call()): use for use in own}.values())


def _resolved(
    block: list[tirx.Stmt], use: KernelMap, at_copy: Code, address: ir.Expr
) -> list[tirx.Stmt]:
    """The block with `address` in the place of `use`, and `at_copy` before each copy."""

    def resolve(bind: tirx.Bind) -> tirx.Stmt:
        if not tvm_ffi.structural_equal(bind.value, use.call()):
            return bind
        placed = PlacedMap(address, use.tensor_map.box_bytes)
        return seq(at_copy, tirx.Bind(bind.var, placed.call()))

    return statements(tvm_ffi.structural_map(seq(block), (tirx.Bind, resolve)))


def _copy_map(source: ir.Expr, target: ir.Expr, lane: ir.Expr) -> Code:
    """Copy a map with one warp, a word for each lane."""
    offset = constant(lane * 4, "uint64")
    load, word = ptx_result("word", "uint32", "ld.b32", source + offset)
    return load, ptx("st.global.b32", target + offset, word), T.cuda.warp_sync()


def _describe(wanted: TensorMap, start: ir.Expr, held: ir.Expr) -> Iterator[Code]:
    """Write the tensor's address, extents and strides into the map at `held`, or trap on bad ones.

    An empty tensor keeps the template, beyond whose edge its copies then go.
    """
    address, sizes = tirx.Var("address", "int64"), wanted.sizes
    legal = [address % TMA.alignment(wanted.padded) == 0, *wanted.conditions.values()]
    legal += [extent <= tensors.MAX_EXTENT for extent in sizes["dims"]]
    legal += [stride < constant(TMA.stride_limit_bytes, "int64") for stride in sizes["strides"]]

    def set_field(field: str, bits: int, value: ir.Expr | int, *axis: int) -> Code:
        name = f"tensormap_replace.tile.{field}.global.b1024.b{bits}"
        return ptx(name, held, *axis, constant(value, f"uint{bits}"))

    fields = (
        set_field("global_address", 64, address),
        [set_field("global_dim", 32, n, i) for i, n in enumerate(sizes["dims"])],
        [set_field("global_stride", 64, step, i) for i, step in enumerate(sizes["strides"])],
    )
    exists = tensors.has_elements(wanted.tensor)
    yield tirx.Bind(address, start)
    # The whole warp traps. If one lane could, no enclosing loop would have uniform registers.
    yield when(exists, T.cuda.trap_when_assert_failed(simplify(tensors.all_of(legal))))
    yield elected(when(exists, fields), ptx("fence.proxy.tensormap::generic.release.gpu"))


def _acquire(address: ir.Expr, scope: str) -> Code:
    """Make the map at `address` visible to TMA.

    ptxas does not wait for the fence to empty the cache of maps, but does for a bulk group.
    """
    return (
        ptx(f"fence.proxy.tensormap::generic.acquire.{scope}", address),
        ptx("cp.async.bulk.commit_group"),
        ptx("cp.async.bulk.wait_group.read", 0),
    )
