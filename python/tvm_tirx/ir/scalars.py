"""Replaces the names of scalars by their values, so that passes can read indices.

row: T.int32 = i * 4; Y[row] = X[row]          becomes          Y[i * 4] = X[i * 4]
"""

from collections import Counter
from collections.abc import Callable, Iterator

import tvm_ffi
from tvm import ir, tirx

from .build import Code, seq
from .rewrite import collect, map_blocks, op_name, statements, variables

# Copying larger expressions into their uses would let a chain of steps grow exponentially.
MOST_COPIED_NODES = 128
LARGEST_INDEX_FACTOR = 2**16
_ADDRESSES = "tirx.address_of", "tirx.buffer_data"

# Whether a value may be computed at each use of a name, given the statements that follow.
type Movable = Callable[[ir.Expr, ir.Var, list[tirx.Stmt]], bool]


def is_register(buffer: tirx.Buffer) -> bool:
    """Whether a buffer is one element in a register, which is how TVMScript holds a variable."""
    return buffer.scope() == "local" and all(extent == 1 for extent in buffer.shape)


def is_hashing(expr: ir.Expr) -> bool:
    """Whether `expr` multiplies by a large odd constant, as hashes do. It is meant to wrap."""
    constants = _constant_factors(expr)
    return any(value % 2 and value.bit_length() > expr.ty.dtype.bits // 2 for value in constants)


def is_large_multiple(expr: ir.Expr) -> bool:
    """Whether `expr` multiplies by so large a constant that, in a stored value, it may wrap."""
    return any(abs(value) > LARGEST_INDEX_FACTOR for value in _constant_factors(expr))


def _constant_factors(expr: ir.Expr) -> list[int]:
    factors = (expr.a, expr.b) if isinstance(expr, tirx.Mul) else ()
    return [x.value for x in factors if isinstance(x, tirx.IntImm)]


def addressed(body: tirx.Stmt) -> set[ir.Var]:
    """The variables that `body` takes addresses with. It may write such buffers by pointer."""
    return variables([x.args for x in collect(body, ir.Call) if op_name(x) in _ADDRESSES])


def node_count(expr: ir.Expr) -> int:
    return len(collect(expr, ir.Expr))


def in_a_register(var: ir.Var, value: ir.Expr) -> tuple[Code, ir.Expr]:
    """Code that keeps a value in a scalar buffer, and the read of it."""
    register = tirx.decl_buffer((1,), value.ty.dtype, var.name, scope="local", layout=None)
    return (tirx.AllocBuffer(register), tirx.BufferStore(register, value, [0])), register[0]


def bindings_in_registers(body: tirx.Stmt, is_wanted: Callable[[ir.Expr], bool]) -> tirx.Stmt:
    """Keeps the wanted values in registers, unless the shape of a buffer names them."""
    shaping, reads = _shaping(body), {}

    def keep(bind: tirx.Bind) -> tirx.Stmt:
        if bind.var in shaping or not (ir.is_prim_expr(bind.value) and is_wanted(bind.value)):
            return bind
        code, reads[bind.var] = in_a_register(bind.var, bind.value)
        return seq(code)

    edits = [(tirx.Bind, keep), (ir.Var, lambda var: reads.get(var, var)), (tirx.SeqStmt, seq)]
    return tvm_ffi.structural_map(body, edits) if collect(body, tirx.Bind) else body


def inline_scalars(body: tirx.Stmt, is_movable: Movable) -> tirx.Stmt:
    """Binds each scalar that is assigned once, and inlines each binding that may move.

    A large value goes to a register instead, since TVM's analyzer would expand even a binding.
    """
    assignments = Counter(store.buffer for store in collect(body, tirx.BufferStore))
    shaping = _shaping(body)
    pointed_at = addressed(body)
    sizes: dict[ir.Var, int] = {}  # of the bindings that stay, when expanded

    def inline(block: tirx.Stmt) -> Iterator[Code]:
        values: dict[ir.Var, ir.Expr] = {}

        def known(load: ir.TensorLoad) -> ir.Expr:
            return values[load.source] if load.source in once else load

        def read(var: ir.Var) -> ir.Expr:
            return var if var in once else values.get(var, var)

        stmts = statements(block)
        assigned = {s.buffer for s in stmts if isinstance(s, tirx.BufferStore)}
        once = set()
        for at, old in enumerate(stmts):
            stmt = tvm_ffi.structural_map(old, [(ir.TensorLoad, known), (ir.Var, read)])
            name = None
            if isinstance(stmt, tirx.DeclBuffer | tirx.AllocBuffer):
                buffer = stmt.buffer
                is_once = buffer in assigned and assignments[buffer] == 1 and is_register(buffer)
                if is_once and buffer not in pointed_at and _is_only_read(buffer, stmts[at + 1 :]):
                    once.add(buffer)
                    continue
                values[old.buffer] = buffer  # which is a new one if its shape has changed
            elif isinstance(stmt, tirx.BufferStore) and stmt.buffer in once:
                name = stmt.buffer
                stmt = tirx.Bind(tirx.Var(name.name, name.dtype), stmt.value)
            elif isinstance(stmt, tirx.Bind):
                name = stmt.var
            if name is None:
                yield map_blocks(stmt, inline)
                continue
            size = sum(sizes.get(node, 1) for node in collect(stmt.value, ir.Expr))
            if size > MOST_COPIED_NODES and name not in shaping and ir.is_prim_expr(stmt.value):
                code, values[name] = in_a_register(stmt.var, stmt.value)
                yield code
            elif is_movable(stmt.value, name, stmts[at + 1 :]):
                values[name] = stmt.value
            else:
                values[name], sizes[stmt.var] = stmt.var, size
                yield stmt

    return seq(inline(body))


def _shaping(body: tirx.Stmt) -> set[ir.Var]:
    return variables([x.buffer.ty for x in collect(body, (tirx.AllocBuffer, tirx.DeclBuffer))])


def _is_only_read(scalar: tirx.Buffer, following: list[tirx.Stmt]) -> bool:
    """Whether the first use of `scalar` is an assignment that does not read it."""
    first = next(stmt for stmt in following if scalar in variables(stmt))
    return isinstance(first, tirx.BufferStore) and scalar not in variables(first.value)
