"""Runs the fallback's GPU kernels on the CPU, as loops over their blocks and threads.

They run last to first, so that a false claim of independence shows.
"""

from itertools import groupby

import tvm
import tvm_ffi
from machines import Cpu
from tvm import ir, tirx

from tvm_tirx.driver.pipeline import bind_target
from tvm_tirx.fallback.lower import schedule_fallback
from tvm_tirx.ir import collect, map_blocks, op_name, seq, statements, substitute


def scheduled(program):
    mod = program if isinstance(program, tvm.IRModule) else tvm.IRModule({"main": program})
    exposed = mod["main"].with_attr("global_symbol", "main")
    mod = tvm.IRModule({**mod.functions, mod.get_global_var("main"): exposed})
    return schedule_fallback(bind_target(mod, "sm_90a"))


def build_with_serial_threads(program):
    edits = [(tirx.AttrStmt, _as_loops), (tirx.For, _in_order)]
    functions = {
        name: func.with_body(tvm_ffi.structural_map(func.body, edits)).without_attr("target")
        for name, func in scheduled(program).functions.items()
    }
    mod = tirx.transform.ConvertSSA()(tvm.IRModule(functions))
    return tirx.build(mod, "llvm", pipeline="tvm_tirx")


class SerialThreads(Cpu):
    def build(self, func):
        return build_with_serial_threads(func)["main"]


THREADS = SerialThreads()


def _in_order(loop):
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)


def _as_loops(launch):
    if launch.attr_key != "thread_extent":
        return launch
    thread = launch.node.var

    def backwards(body):
        step = tirx.Var("step", thread.ty)
        body = substitute(seq(body), {thread: launch.value - 1 - step})
        return tirx.For(step, tirx.const(0, step.ty.dtype), launch.value, tirx.ForKind.SERIAL, body)

    def by_phases(block):
        """All the threads finish what stands between two barriers before any goes on."""
        for waits, group in groupby(statements(block), _waits):
            if waits:
                yield [map_blocks(x, by_phases) for x in group if isinstance(x, tirx.For)]
            else:
                yield backwards(group)

    if not _waits(launch.body):
        return backwards(launch.body)
    own = [x.buffer for x in statements(launch.body) if isinstance(x, tirx.AllocBuffer)]
    places = {x: [thread] if x.scope() == "local" else [] for x in own}
    moved = {
        x: tirx.decl_buffer([launch.value] * len(places[x]) + [*x.shape], x.dtype, layout=None)
        for x in own
    }

    def load(old):
        x = old.source
        return moved[x][*places[x], *old.indices] if x in moved else old

    def store(old):
        x = old.buffer
        return (
            tirx.BufferStore(moved[x], old.value, places[x] + [*old.indices]) if x in moved else old
        )

    body = seq(x for x in statements(launch.body) if not isinstance(x, tirx.AllocBuffer))
    body = tvm_ffi.structural_map(body, [(ir.TensorLoad, load), (tirx.BufferStore, store)])
    return seq(map(tirx.AllocBuffer, moved.values()), by_phases(body))


def _waits(stmt):
    return any(op_name(call) == "tirx.tvm_storage_sync" for call in collect(stmt, ir.Call))
