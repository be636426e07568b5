"""The checks, at each call, that no output shares memory with another tensor.

Threads and reordered loops would otherwise give a result that depends on their timing.
"""

from collections.abc import Iterator
from itertools import dropwhile, product

from tvm import ir, tirx
from tvm.tirx import Buffer, BufferStore, PrimFunc, Stmt

from ..ir import Code, collect, seq, variables
from ..launcher.overlap import inputs_apart, outputs_apart
from . import syntax
from .independence import hoist_independent
from .loops import aliased_buffers


def overlap_checks(func: PrimFunc, aliased: set[Buffer]) -> Iterator[Code]:
    """The checks for a function of plain loops. A private one relies on its caller's."""
    if "global_symbol" not in func.attrs:
        return
    owners = {param: param for param in func.params if tirx.is_buffer_var(param)}
    for view in collect(func.body, tirx.DeclBuffer):
        for source in variables(view.data) & owners.keys():
            owners[view.buffer] = owners[source]
    used = dict.fromkeys(owners[x] for x in syntax.accesses(func.body) if x in owners)
    written = set(map(owners.get, syntax.written(func.body)))
    outputs = [tensor for tensor in used if tensor in written]
    yield outputs_apart(outputs)
    for output, source in product(outputs, (tensor for tensor in used if tensor not in written)):
        is_plain = aliased.isdisjoint([output, source])
        yield inputs_apart(output, source, is_plain and _is_elementwise(func.body, output, source))


def is_read_in_time(func: PrimFunc, output: Buffer, source: Buffer) -> bool:
    """Whether plain loops give the same result if the source is the output itself."""
    nests = list(dropwhile(lambda nest: output not in variables(nest), tirx.stmt_list(func.body)))
    is_plain = aliased_buffers(func).isdisjoint([output, source])
    return is_plain and (
        source not in variables(nests) or _is_elementwise(seq(nests), output, source)
    )


def _is_elementwise(body: Stmt, output: Buffer, source: Buffer) -> bool:
    """Whether each element of the source is read only just before that of the output is set."""
    nest, *others = (stmt for stmt in tirx.stmt_list(body) if {output, source} & variables(stmt))
    _, work = hoist_independent(nest, set())
    *_, last = (stmt for stmt in tirx.stmt_list(work) if {output, source} & variables(stmt))
    if others or not (isinstance(last, BufferStore) and last.buffer.same_as(output)):
        return False
    is_set_once = len(syntax.accesses(work)[output]) == 1
    is_direct = not collect(last.indices, ir.TensorLoad)
    return is_set_once and is_direct and syntax.only_accesses(work, source, last.indices)
