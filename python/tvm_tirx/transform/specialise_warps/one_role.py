"""In the blocked layout there are no roles: each work item has a team whose threads do the same."""

from tvm import tirx

from ...backend.cuda.warps import WARP_THREADS
from ...ir import Code, collect, divide, seq, statements
from ...ir.rewrite import operations
from ...tile_ir.ops import SyncConsumers
from ..channels import INBOX, Channel, Receive, Rendezvous
from ..kernel import Kernel, defined_id, scope_id


def with_one_role(kernel: Kernel) -> Kernel:
    plan, (*definitions, loop) = kernel.plan, kernel.device
    own = scope_id("cta_thread", plan.threads * plan.items, "cta", "thread")
    number, cta = defined_id(own), kernel.names["cta"]
    item, cluster = number // plan.threads, divide(cta, plan.split_k)[0]
    # The masks tell NVRTC a thread's range, so that it drops most checks of bounds.
    thread = (cta & plan.split_k - 1) * plan.threads + (number & plan.threads - 1)
    names = {"lane": number % WARP_THREADS, "warp": number // WARP_THREADS}
    names, work = names | {"item": item, "thread": thread}, cluster * plan.items + item
    start, body = _with_cluster_start(loop.body) if plan.split_k > 1 else (None, loop.body)
    body = seq(tirx.Bind(loop.loop_var, work), body)
    return kernel.with_device(
        definitions,
        own,
        [tirx.Bind(tirx.Var(name, "int32"), value) for name, value in names.items()],
        start,
        # A block of its own keeps the user's names apart from the kernel's.
        tirx.For(tirx.Var("once", "int32"), 0, 1, tirx.ForKind.SERIAL, body),
    )


def _with_cluster_start(block: tirx.Stmt) -> tuple[Code, Code]:
    """No CTA may write to another before that has started. Their first loads need not wait."""
    body, slots = statements(block), len(operations(block, Receive))
    first = next((n for n, stmt in enumerate(body) if _needs_peers(stmt)), None)
    if first is None:
        return None, block
    inbox = Channel(INBOX, slots, "peers", "threads") if slots else None
    start = inbox, Rendezvous(cluster=True, waits=False)
    return start, (body[:first], Rendezvous(cluster=True, arrives=False), body[first:])


def _needs_peers(stmt: tirx.Stmt) -> bool:
    is_shared = (x.buffer.scope() == "shared" for x in collect(stmt, tirx.AllocBuffer))
    return any(is_shared) or bool(operations(stmt, SyncConsumers))
