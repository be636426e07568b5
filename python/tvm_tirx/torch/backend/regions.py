"""Finds the regions of a graph: products with their epilogues, row kernels, and chains of both.

A walk in the graph's order grows each region, as long as no path leaves it and comes back.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, takewhile
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .nodes import (
    CONVOLUTIONS,
    PRODUCTS,
    RESHAPES,
    aten,
    is_call,
    is_free,
    is_fusible,
    is_pointwise,
    is_reduction,
    is_view,
    is_write,
    memory_order,
    operands_of,
    path_to,
    readers_of,
    size_bytes,
    sources_of,
    tensors_of,
    typical,
    value_of,
)

_MOST_PRODUCTS = 2  # of one epilogue, as in a gate
_MOST_SIBLINGS = 3
_GROWTH = 4  # A product's result that is this much larger than its operands is best not stored.
_FEW_ROWS = 16  # of a product, for which a kernel ahead of it takes longer to launch than to run

type Group = list[Node]
type Joining = Callable[[Node, list[Group]], list[Group] | None]


@dataclass(frozen=True, eq=False)
class Region:
    """`steps` are in the graph's order. The free nodes between them belong to it too."""

    steps: Sequence[Node]

    @cached_property
    def products(self) -> list[Node]:
        return [x for x in self.steps if is_call(x, *PRODUCTS)]

    @cached_property
    def writes(self) -> list[Node]:
        return list(filter(is_write, self.steps))

    @property
    def kind(self) -> str:
        return "product" if self.products else "rows"

    @cached_property
    def outputs(self) -> list[Node]:
        return [x for x in self.steps if not set(readers_of(x)).issubset(self.steps)]

    @cached_property
    def sources(self) -> set[Node]:
        return {x for step in self.steps for x in sources_of(step)}.difference(self.steps)

    @cached_property
    def readers(self) -> set[Node]:
        return {y for x in self.outputs for y in readers_of(x)}.difference(self.steps)

    @cached_property
    def nodes(self) -> list[Node]:
        """All that it computes. A view of an input is left out, since strides say as much."""
        found = set(self.steps)
        for path in (path_to(x) for step in self.steps for x in operands_of(step)):
            if path[-1] in self.steps or is_free(path[-1]):
                found.update(path)
            else:
                views = list(takewhile(is_view, path[-2::-1]))
                found.update(path[: -1 - len(views)])
        return sorted(found)

    @cached_property
    def inputs(self) -> list[Node]:
        own = {*self.nodes, *(x.args[0] for x in self.writes)}
        read = (x for node in self.nodes for x in node.all_input_nodes)
        return [x for x in dict.fromkeys(read) if x not in own]

    def declared(self, edge: Node) -> Any:
        """An input's or output's example, as a matrix if it has the elements of a product's.

        Otherwise the reshapes around a linear layer would divide each index in its epilogue.
        """
        x = value_of(edge)
        if not (torch.is_tensor(x) and x.ndim > 2 and x.is_contiguous()):
            return x
        for y in map(value_of, self.products):
            is_matrix = y.ndim == 2 and isinstance(y.shape[1], int)
            if is_matrix and statically_known_true(x.numel() == y.numel()):
                return x.view(y.shape)
        return x


def products_of(graph: Graph, is_claimed: Callable[[Node], bool]) -> list[Region]:
    """Each product that `is_claimed`, with the pointwise steps that are best done in its kernel."""

    def joining(node: Node, groups: list[Group]) -> list[Group] | None:
        if is_call(node, *PRODUCTS):
            return [] if is_claimed(node) else None
        fitting = sorted((x for x in groups if _is_epilogue(node, x)), key=lambda x: x[0])
        products = [Region(x).products for x in fitting]
        operands = [set(sources_of(x[0])) for x in products]
        are_few = sum(map(len, products)) <= _MOST_PRODUCTS
        if len(fitting) > 1 and are_few and set.intersection(*operands):
            return fitting
        return fitting[-1:] or None

    regions = [_trimmed(x) for x in _grown(graph, joining)]
    taken = {x for region in regions for x in region.steps}
    return _with_siblings([_with_side_inputs(x, taken) for x in regions])


def writes_after(graph: Graph, products: list[Region]) -> list[Region]:
    """The maps and reductions that follow a region of products, where they end in a write.

    They need not be connected, so the rotation of queries goes with the writes of keys and values.
    """
    if not any(map(is_write, graph.find_nodes(op="call_function", target=aten.index_put.default))):
        return []

    def joining(node: Node, groups: list[Group]) -> list[Group] | None:
        is_step = is_write(node) or is_fusible(node)
        if not (groups and is_step) or any(map(is_write, sources_of(node))):
            return None
        return [max(groups, key=lambda x: max(map(size_bytes, Region(x).products)))]

    taken = {x for region in products for x in region.steps}
    groups = _grown(graph, joining, products, is_open=True)
    tails = [Region([x for x in group if x not in taken]) for group in groups]
    taken = taken.union(*groups)
    return [_with_own_inputs(x, x.steps, taken, is_fusible) for x in tails if x.writes]


def rows_of(graph: Graph, taken: Iterable[Region]) -> list[Region]:
    """The other maps and reductions, as far as they are connected."""
    return list(map(Region, _grown(graph, lambda x, read: read if is_fusible(x) else None, taken)))


def chained(regions: list[Region]) -> list[Region]:
    """Join each region to its only reader where one kernel may do for both.

    That is only an offer: the cost model cuts a region into kernels as it does any graph.
    """
    homes = {x: region for region in regions for x in region.steps}
    for step in sorted(region.steps[-1] for region in regions):
        first = homes[step]
        second, *others = {homes.get(x) for x in first.readers} or [None]
        if second and not others and _is_chain(first, second):
            both = Region(sorted([*first.steps, *second.steps]))
            homes |= dict.fromkeys(both.steps, both)
    return list(dict.fromkeys(homes.values()))


def joined(regions: Iterable[Region], most: int) -> list[Region]:
    """Regions that do not depend on one another, up to so many in each."""
    return [Region(sorted(x for y in batch for x in y.steps)) for batch in batched(regions, most)]


def _grown(
    graph: Graph, joining: Joining, taken: Iterable[Region] = (), is_open: bool = False
) -> list[Group]:
    """`joining` says which of the groups that a node reads it joins, or None for no group.

    With `is_open`, the regions that are `taken` may grow too.
    """
    ahead = sorted((list(region.steps) for region in taken), reverse=True)
    homes = {x: group for group in ahead for x in group}
    others, growing = set(homes), set[Node]()
    latest = next(iter(graph.nodes))
    for node in graph.nodes:
        latest = max(latest, node)  # No path from a later node leads back, even through a group.
        while ahead and ahead[-1][0] <= latest:
            latest = max(latest, ahead.pop()[-1])
        if node.is_impure():  # It may overwrite what a group reads.
            growing.clear()
        if is_open and node in others:
            growing.add(node)
        if is_free(node) or node in others or not (operands_of(node) and tensors_of(node)):
            continue
        read = {id(homes[x]): homes[x] for x in sources_of(node) if x in growing}.values()
        groups = joining(node, [x for x in read if not _has_detour(x, node, homes, latest)])
        if groups is not None:
            group = sorted([node, *(x for group in groups for x in group)])
            homes |= dict.fromkeys(group, group)
            growing.update(group)
    return list({id(group): group for x, group in homes.items() if x not in others}.values())


def _has_detour(group: Group, node: Node, homes: dict[Node, Group], latest: Node) -> bool:
    """Whether a path leaves the group and leads to the node, where each group is one step."""
    seen = set(group)
    todo = [x for step in group for x in readers_of(step) if x is not node and x not in seen]
    while todo:
        if (step := todo.pop()) is node:
            return True
        if step not in seen and step <= latest:
            seen.update(whole := homes.get(step, [step]))
            todo += (x for part in whole for x in readers_of(part))
    return False


def _is_epilogue(node: Node, group: Group) -> bool:
    """Whether it takes the product's elements in their order, and splits none of its axes."""
    if not (is_fusible(node) and is_pointwise(node) and len(tensors_of(node)) == 1):
        return False
    own = [path for path in map(path_to, operands_of(node)) if path[-1] in group]
    if any(is_view(x) and not is_call(x, *RESHAPES, aten.permute) for path in own for x in path):
        return False
    result, product = value_of(node), value_of(Region(group).products[0])
    shape = [product.shape[axis] for axis in memory_order(product)]
    try:
        order = memory_order(value_of(own[0][0] if own else node).expand(result.shape))
        for x in (node, *operands_of(node)):
            value_of(x).expand(result.shape).permute(order).view(shape)
    except (RuntimeError, ValueError):
        return False
    return True


def _trimmed(group: Group) -> Region:
    """The longest start of the group that stores least.

    So `x * x` is left to the norm that sums it. A step that must be stored anyway stays.
    """
    has_two_products = len(Region(group).products) > 1

    def must_stay(node: Node) -> bool:
        joins = has_two_products and len(set(sources_of(node)).intersection(group)) > 1
        return joins or not is_fusible(node) or not all(map(is_fusible, readers_of(node)))

    least = max(at for at, x in enumerate(group, 1) if must_stay(x))
    starts = (Region(group[:count]) for count in range(len(group), least - 1, -1))
    return min(starts, key=lambda region: sum(map(size_bytes, region.outputs)))


def _with_side_inputs(region: Region, taken: set[Node]) -> Region:
    """With the pointwise steps that only its epilogue reads, such as an activation's slope."""

    def fits(node: Node) -> bool:
        is_whole = size_bytes(node) * _GROWTH > size_bytes(region.products[0])
        return is_whole and _is_epilogue(node, region.products)

    epilogue = [x for x in region.steps if x not in region.products]
    return _with_own_inputs(region, epilogue, taken, fits)


def _with_own_inputs(
    region: Region, readers: Iterable[Node], taken: set[Node], fits: Callable[[Node], bool]
) -> Region:
    """With the steps that lead to the `readers`, as far back as nothing else reads them."""
    steps = set(region.steps)
    todo = {x for step in readers for x in sources_of(step)}
    while todo:
        todo.remove(node := max(todo))
        is_own = node not in steps and node not in taken and set(readers_of(node)) <= steps
        if is_own and fits(node):
            steps.add(node)
            todo.update(sources_of(node))
    return Region(sorted(steps))


def _with_siblings(regions: list[Region]) -> list[Region]:
    """Join those that share an operand and read only that beside the graph's inputs."""
    families = defaultdict[object, list[Region]](list)
    for region in regions:
        computed = frozenset(x for x in region.sources if x.op != "placeholder")
        is_alone = len(computed) != 1 or len(region.products) > 1
        shared = frozenset(x for x in _operands(region) if path_to(x)[-1] in computed)
        families[region if is_alone or not shared else shared].append(region)
    return [x for family in families.values() for x in joined(family, _MOST_SIBLINGS)]


def _is_chain(first: Region, second: Region) -> bool:
    if first.writes or second.writes:
        return False
    if any(is_call(x, *CONVOLUTIONS) for x in (*first.products, *second.products)):
        return False
    if not first.products:
        return bool(second.products) and all(_rows(x) <= _FEW_ROWS for x in second.products)
    stored, read = (sum(map(size_bytes, x)) for x in (first.outputs, _operands(first)))
    is_reduced = any(map(is_reduction, [*first.steps, *second.steps]))
    return is_reduced and stored >= _GROWTH * read and len(first.products) == 1


def _operands(region: Region) -> list[Node]:
    return [x for product in region.products for x in operands_of(product)[-2:]]


def _rows(product: Node) -> int:
    result = value_of(product)
    return typical(result.numel()) // max(typical(result.shape[-1]), 1)
