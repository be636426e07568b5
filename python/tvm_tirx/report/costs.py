"""What may make one kernel slow: its grid, padded dots, and copies that take a slow way."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tvm import ir, tirx

from ..ir import proves, simplify
from ..ir.rewrite import operations
from ..problem.problem import as_text
from ..tile_ir.addressing import gathered_by_threads, tma_refusal
from ..tile_ir.ops import Dot, Elementwise, Load, Store, TileOp, shape, tile_ops
from ..tile_ir.program import Program
from ..tile_ir.repack import Repack
from ..tile_ir.scalars import knowing_scalars
from ..transform.blocked_layout import BlockedLayout
from ..transform.kernel import Kernel
from ..transform.legalise import legalise_formats
from ..transform.legalise.fit_operations import fit_operations
from ..transform.tensor_runs import VECTOR_BYTES, Alignment, runs_of
from .anatomy import Anatomy, described


def describe_grid(anatomy: Anatomy) -> str:
    plan, loops = anatomy.placed.plan, Program.of(anatomy.program).grid
    extents = [as_text(simplify(x.extent)) for x in loops if not proves(x.extent == 1)]
    parts = [f"grid [{', '.join(extents)}]" if extents else "grid [1] (most SMs stay idle)"]
    if plan.threads:
        parts.append(f"{plan.threads * plan.items} threads a CTA")
    if plan.items > 1:
        parts.append(f"{plan.items} work items a CTA")
    if plan.cluster_size > 1:
        parts.append(f"clusters of {plan.cluster_size}")
    return ", ".join(parts)


def describe_costs(anatomy: Anatomy) -> list[str]:
    """A line for each kind of cost that the kernel has."""
    kernel = anatomy.placed
    if kernel.plan.threads:
        shared = (described(x) for x in kernel.allocations if x.scope() == "shared")
        found = {
            f"narrower than {VECTOR_BYTES} bytes": _narrow_accesses(kernel),
            "through shared memory": shared,
        }
        return _lines(found)
    plain = Program.of(legalise_formats(anatomy.program, kernel.arch))
    return _lines(
        {
            "padded dots": _padded_dots(anatomy, plain),
            "repacked by a kernel before it": (
                x.source.name for x in operations(kernel.host, Repack)
            ),
            "copied by threads, not TMA": _copies_by_threads(kernel, plain),
        }
    )


def _lines(found: Mapping[str, Iterable[str]]) -> list[str]:
    joined = {title: "; ".join(dict.fromkeys(items)) for title, items in found.items()}
    return [f"{title}: {text}" for title, text in joined.items() if text]


def _narrow_accesses(kernel: Kernel) -> Iterator[str]:
    alignment = Alignment(kernel.func.body)
    for op in (op for op in kernel.ops if isinstance(op, Elementwise | Store)):
        for run in (run for run in runs_of(op) if run.axes):
            width = alignment.width_in(run, BlockedLayout.of(kernel.allocations[op.tile]))
            if (size := width * run.element_bytes) < VECTOR_BYTES:
                yield f"{size}-byte {'stores to' if run.store else 'loads of'} {run.tensor.name}"


def _padded_dots(anatomy: Anatomy, plain: Program) -> Iterator[str]:
    """Each as M x N x K. A product that is smaller than its tile counts too."""

    def sizes(block: tirx.Stmt) -> list[tuple[int, ...]]:
        return [(*shape(op.result), op.depth) for op in tile_ops(block) if isinstance(op, Dot)]

    problem, kernel = anatomy.problem, anatomy.placed
    for wanted, run in zip(
        sizes(plain.body), sizes(fit_operations(plain, kernel.arch)), strict=True
    ):
        if problem:
            axes = (problem.n, problem.m) if kernel.plan.swap else (problem.m, problem.n)
            wanted = (*map(_at_most, wanted, (axis.extent for axis in axes)), wanted[2])
        if wanted != run:
            yield "{} x {} x {} runs as {} x {} x {}".format(*wanted, *run)


def _at_most(size: int, extent: ir.Expr) -> int:
    return min(size, extent.value) if isinstance(extent, tirx.IntImm) else size


def _copies_by_threads(kernel: Kernel, plain: Program) -> Iterator[str]:
    """Each with TMA's refusal, if there is one. Rows and columns, such as a bias, are left out."""
    analyzer = knowing_scalars(plain.nest, plain.stored_by(plain.body) & plain.owners.keys())
    reasons = defaultdict[tuple[str, bool], str](str)
    for op in tile_ops(plain.body):
        if isinstance(op, Store) and isinstance(op.mask, tirx.IntImm) and not op.indices:
            op = replace(op, mask=None)  # Such a mask only records that threads were chosen.
        if isinstance(op, Load | Store) and (reason := tma_refusal(op, kernel.arch, analyzer)):
            reasons[op.tensor.name, isinstance(op, Store)] = f" ({reason})"
    for op in kernel.ops:
        for name, is_store in _tensors_of_threads(op, kernel):
            yield f"{'stores to' if is_store else 'loads of'} {name}{reasons[name, is_store]}"


def _tensors_of_threads(op: TileOp, kernel: Kernel) -> Iterator[tuple[str, bool]]:
    """The name of each tensor whose matrices the operation's threads copy, and if they store."""
    if isinstance(op, Load) and gathered_by_threads(op, kernel.arch, kernel.mapped):
        yield op.tensor.name, False
    for run in (run for run in runs_of(op) if len(run.axes) == 2):
        store = run.store
        by_tma = (
            store
            and store.mask is None
            and (kernel.plan.store_stages or store.tile.scope() == "shared")
        )
        if not by_tma:
            yield run.tensor.name, store is not None
