"""The plans of a problem's products, whose tiles the planner chooses."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product as every

from ...backend.cuda.warps import has_tensor_memory
from ...plan import Plan
from ..cost import copying_us, repack_us
from ..machines import machine_of
from ..work import Fields, Work, ceil_div, options
from .bounds import least_us
from .outlines import outlines
from .product import ProductShape
from .rules import violations
from .work import work_of


@dataclass(frozen=True, eq=False)
class ProductSpace:
    product: ProductShape
    is_lenient = False

    @property
    def arch(self) -> str:
        return self.product.arch

    def outlines(self, fixed: Fields) -> Iterator[tuple[Fields, float]]:
        for swap in options(fixed, "swap", [False, True]):
            product = self.product.turned(swap)
            if "b" in (product.decoded_side, product.scattered_side) and "swap" not in fixed:
                continue
            clips = product.may_clip and not has_tensor_memory(self.arch)
            needed: dict[str, int] = {"swap": swap}
            needed |= {} if product.stores_by_tma else {"store_stages": int(product.stages_stores)}
            copies = list(every(*(options(fixed, f"copy_{x}", product.copies(x)) for x in "ab")))
            found = list(outlines(product, fixed))
            for outline, bound in zip(found, least_us(found, product), strict=True):
                outline["clip"] = clips and 1 in (outline["cluster_m"], outline["cluster_n"])
                for a, b in copies:
                    fields = outline | needed | {"copy_a": a, "copy_b": b}
                    yield fields, bound if a == b == "tma" else _with_copies(bound, fields, product)

    def violations(self, plan: Plan) -> Iterator[str]:
        return violations(plan, self.product.turned(plan.swap))

    def work(self, plan: Plan) -> Work:
        return work_of(plan, self.product.turned(plan.swap))


def _with_copies(bound: float, fields: Fields, product: ProductShape) -> float:
    """A lower bound on the time, raised by the repacks and by what threads must copy."""
    machine, m, n = machine_of(product.arch), product.m, product.n
    a, b = fields["copy_a"], fields["copy_b"]
    rows = m * ceil_div(n, fields["tile_n"]) * (a == "plain")
    rows += n * ceil_div(m, fields["tile_m"]) * (b == "plain")
    copying = copying_us(product.batch * rows * product.k / machine.sms, machine)
    repacked = product.repacked_bytes("a", a) + product.repacked_bytes("b", b)
    return max(bound, copying) + repack_us(repacked, machine)
