"""The kernels of attention's forward and backward passes, in their order."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tvm import tirx
from tvm.target import Target

from ...backend.cuda.hardware import TMA
from ...target import architecture
from ...workloads.attention import steps, tiles
from ...workloads.attention.backward import (
    TERM_ROWS,
    key_gradients,
    query_gradient,
    row_terms,
    sum_of_parts,
)
from ...workloads.attention.forward import forward, join
from ...workloads.attention.masks import Captured, with_mask
from ...workloads.attention.sequences import KEYS, QUERIES, Batched, Packed, Paged, Pages
from ...workloads.attention.shape import Shape, padded
from ...workloads.attention.sizes import Sizes
from ...workloads.attention.tiles import WIDEST_SUM, Heads, Tiles
from ...workloads.attention.variant import Mods, Variant
from ..kernels import compact, dtype_of, launch, target_of
from ..programs import for_tiles
from .arguments import Arguments
from .mods import gathers, mods_of

type Launch = tuple[Any, ...]  # the arguments of `_Call.launch`


class _Form(NamedTuple):
    """All that a program depends on but its tiles. `sequences` is a class and its arguments."""

    heads: Heads
    variant: Variant
    sequences: tuple[Any, ...]
    mods: str
    captured: tuple[Captured, ...]
    attn_mask: Captured | None
    is_backward: bool

    @classmethod
    def of(cls, given: Arguments, sequences: tuple[Any, ...], is_backward: bool) -> "_Form":
        masks = [] if given.attn_mask is None else [_unexpanded(given.attn_mask)]
        is_heavy = bool(given.mods or masks or given.dropout_p or given.k.dtype != given.q.dtype)
        sizes = given.q.shape[3], given.v.shape[3]
        mask_bytes = sum(x.element_size() for x in masks if 1 not in x.shape[2:])
        heads = Heads(*sizes, dtype_of(given.q), is_heavy, mask_bytes, *gathers(given.mods))
        captured, mask = tuple(map(_captured_form, given.captured)), None
        for dtype, is_long in map(_captured_form, masks):
            mask = "uint8" if dtype == "bool" else dtype, is_long
        return cls(heads, given.variant, sequences, given.mods, captured, mask, is_backward)

    def shape(self, chosen: Tiles) -> Shape:
        kind, *options = self.sequences
        variant = replace(self.variant, mods=self.all_mods)
        return Shape(*self.heads[:3], variant, kind(*options), *chosen)

    @property
    def is_gathered(self) -> bool:
        """Whether its keys or values are copied row by row."""
        if self.sequences[0] is not Paged:
            return False
        _, slots, _, *pages = self.sequences
        widths = map(padded, self.heads[:2])
        return not all(x.suit_tma(slots, width) for x, width in zip(pages, widths, strict=True))

    @property
    def all_mods(self) -> Mods:
        mods = mods_of(self.mods, self.captured, self.is_backward)
        if self.sequences[0] is Paged:  # Each sequence has a length of its own.
            mods = replace(mods, mask_axes=(True, mods.mask_axes[1]))
        return with_mask(mods, self.attn_mask) if self.attn_mask else mods


class _Call:
    """One call's inputs as the kernels take them. Calls of equal forms share their `memo`."""

    def __init__(self, given: Arguments, memo: dict[Any, Any], is_backward: bool = False) -> None:
        self.given, self.memo, device = given, memo, given.q.device
        captured = [compact(x.to(device)) for x in given.captured]
        masks = [] if given.attn_mask is None else [compact(_unexpanded(given.attn_mask))]
        masks = [x.view(torch.uint8) if x.dtype == torch.bool else x for x in masks]
        self.tables = [compact(x.int()) for x in given[5:7] if x is not None] + captured + masks
        self.tables += [] if given.seed is None else [compact(given.seed)]
        inputs = given[:3] if memo.get("as they are") else tuple(map(_addressable, given[:3]))
        self.q, self.k, self.v = inputs
        if given.layout == "paged":
            (self.k, of_keys), (self.v, of_values) = map(_as_rows, inputs[1:])
        if "form" not in memo:
            sequences: tuple[Any, ...] = (Batched, True) if given.layout == "batched" else (Packed,)
            if given.layout == "paged":
                counts = given.q.shape[1], given.k.shape[1]
                sequences = Paged, given.k.shape[2], counts, of_keys, of_values
            memo["as they are"] = all(map(operator.is_, inputs, given))
            memo["arch"] = architecture(for_tiles(target_of(device)))
            memo["form"] = _Form.of(given, sequences, is_backward)
        self.form: _Form = memo["form"]
        self.arch: str = memo["arch"]
        self._listed: dict[tuple[Tiles, int], Tensor] = {}

    def launch(self, program: Callable, chosen: Tiles, options: tuple, *tensors: Any) -> None:
        if kernel := self.memo.get(key := (program, chosen, options)):
            kernel(*self.tables, *tensors)
        else:
            arguments = *self.tables, *tensors
            self.memo[key] = launch(_program, (program, self.form, chosen, *options), *arguments)

    @property
    def kind(self) -> tuple[Heads, Variant, str]:
        """What the tiles depend on, beside the sizes."""
        return self.form.heads, replace(self.form.variant, mods=self.mods), self.arch

    @property
    def mods(self) -> Mods:
        if "mods" not in self.memo:
            self.memo["mods"] = self.form.all_mods
        return self.memo["mods"]

    @property
    def sizes(self) -> Sizes:
        return _sizes(self.given)

    @property
    def forward_tiles(self) -> tuple[Tiles, int]:
        """With the count of work items that share the keys of each."""
        if "tiles" not in self.memo:
            self.memo["tiles"] = self.sizes.divided(*self.kind, self.form.is_gathered)
        return self.memo["tiles"]

    def lists(self, chosen: Tiles, side: int) -> list[Tensor]:
        """The tiles that each work item visits, if a mask decides that."""
        if not self.mods.mask:
            return []
        if (chosen, side) not in self._listed:  # The keys' and the values' kernels may share them.
            self._listed[chosen, side] = self._list(chosen, side)
        return [self._listed[chosen, side]]

    def _list(self, chosen: Tiles, side: int) -> Tensor:
        *items, blocks = self.sizes.surveyed(self.mods, chosen, side)
        kinds, lists = (self.q.new_empty(*items, blocks + x, dtype=torch.int32) for x in (0, 1))
        self.launch(steps.survey, chosen, (side,), _grouped(self.q, chosen), self.k, kinds)
        launch(_listing, (), kinds.flatten(0, 2), lists.flatten(0, 2))
        return lists


def _sizes(given: Arguments) -> Sizes:
    batch, heads, queries, _ = given.q.shape
    packed = len(given.q_table) - 1 if given.layout == "packed" else None
    return Sizes(batch, heads, given.k.shape[1], queries, given.keys, packed)


def translate_mods(given: Arguments, is_backward: bool) -> None:
    """Raises for mods that cannot run on tiles. It takes only the forms of a batch's arguments."""
    _ = _Form.of(given, (Batched, True), is_backward).all_mods


def forward_lists(given: Arguments) -> Tensor:
    """The tiles that a mask leaves to each work item, for `attend` of any call of this form."""
    call = _Call(given, given.memo)
    return call.lists(call.forward_tiles[0], QUERIES)[0]


def new_forward_lists(given: Arguments) -> Tensor:
    """An empty tensor like those of a batch, which takes only the arguments' static sizes."""
    form, sizes = _Form.of(given, (Batched, True), is_backward=False), _sizes(given)
    mods, arch = form.all_mods, architecture(for_tiles(target_of(given.q.device)))
    chosen, _ = sizes.divided(form.heads, replace(form.variant, mods=mods), arch)
    *items, blocks = sizes.surveyed(mods, chosen, QUERIES)
    return given.q.new_empty(*items, blocks + 1, dtype=torch.int32)


def attend(
    given: Arguments, memo: dict[Any, Any], out: Tensor, stats: Tensor, lists: Sequence[Tensor] = ()
) -> None:
    """Fills `out`, and `stats` if they are kept. It makes the `forward_lists` if it lacks them."""
    if given.v.shape[3] > WIDEST_SUM:
        for v, piece in zip(given.v.split(WIDEST_SUM, 3), out.split(WIDEST_SUM, 3), strict=True):
            narrow = given._replace(v=v)
            attend(narrow, memo.setdefault((v.shape[3], "wide"), {}), piece, stats)
        return
    call = _Call(given, memo)
    chosen, splits = call.forward_tiles
    sinks = [] if given.sinks is None else [compact(given.sinks.float())]
    inputs = (
        _grouped(call.q, chosen),
        call.k,
        call.v,
        *(lists or call.lists(chosen, QUERIES)),
        *sinks,
    )
    outputs = [stats] * given.keeps_stats
    if splits == 1:
        call.launch(forward, chosen, (given.keeps_stats,), *inputs, *outputs, _grouped(out, chosen))
        return
    of_parts = stats.new_empty(splits, 3, *out.shape[:3])
    parts = stats.new_empty(splits, *out.shape)
    stacked = _grouped(parts.flatten(0, 1), chosen)
    call.launch(forward, chosen, (True, True), *inputs, of_parts, stacked)
    options = given.keeps_stats, tiles.most_splits(splits)
    call.launch(join, Tiles(*chosen[:2]), options, of_parts, parts, *outputs, out)


def differentiate(
    given: Arguments, found: Sequence[Tensor], d_out: Tensor, d_lse: Tensor | None, into: Any
) -> None:
    """Fills those of the gradients of `q`, `k` and `v` that are not None, given the outputs."""
    call = _Call(given, given.memo.setdefault("backward", {}), is_backward=True)
    (out, stats), (dq, dk, dv) = found, into
    heads, d_out = call.form.heads, _addressable(d_out)
    d_lses = [] if d_lse is None else [compact(d_lse)]
    terms = stats.new_empty(*out.shape[:2], call.sizes.items(QUERIES, TERM_ROWS), 3, TERM_ROWS)
    summarised = call.k, compact(stats), d_out, _addressable(out), *d_lses, terms
    call.launch(row_terms, Tiles(TERM_ROWS, TERM_ROWS), (bool(d_lses),), *summarised)
    # The gradients' kernels overlap, so nothing is allocated, freed or listed between them.
    kernels: list[Launch] = []
    if dq is not None:
        chosen = tiles.query_gradient_tiles(heads, call.arch)
        inputs = call.q, call.k, call.v, *call.lists(chosen, QUERIES), d_out, terms
        kernels.append((query_gradient, chosen, (), *inputs, dq))
    for pair in [(dk, dv)] if tiles.holds_both_gradients(heads) else [(dk, None), (None, dv)]:
        kernels += _key_gradients(call, (d_out, terms), pair, is_beside=bool(kernels))
    for kernel in sorted(kernels, key=lambda x: x[0] is sum_of_parts):
        call.launch(*kernel)


def _key_gradients(call: _Call, given: Any, pair: Any, is_beside: bool) -> list[Launch]:
    """The launches that fill those of the `pair` that are not None."""
    if not (outputs := [x for x in pair if x is not None]):
        return []
    if (wanted := tuple(x is not None for x in pair)) not in call.memo:
        call.memo[wanted] = call.sizes.by_keys(*call.kind, wanted)
    chosen, splits = call.memo[wanted]
    inputs = call.q, call.k, call.v, *call.lists(chosen, KEYS), *given
    first = key_gradients, chosen, (*wanted, splits > 1, is_beside), *inputs
    if splits == 1:
        return [(*first, *outputs)]
    parts = [x.new_empty(splits * len(x), *x.shape[1:], dtype=torch.float32) for x in outputs]
    widths = tuple(x.shape[3] for x in outputs)
    return [(*first, splits, *parts), (sum_of_parts, chosen, widths, *outputs, splits, *parts)]


def _program(_: Target, make: Callable, form: _Form, chosen: Tiles, *options: Any) -> tirx.PrimFunc:
    return make(form.shape(chosen), *options)


def _listing(_: Target) -> tirx.PrimFunc:
    return steps.listing()


def _captured_form(x: Tensor) -> Captured:
    return dtype_of(x), tuple(size != 1 for size in x.shape)


def _unexpanded(mask: Tensor) -> Tensor:
    """The mask with four axes, each of length 1 where it only repeats."""
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask[tuple(slice(None if step else 1) for step in mask.stride())]


def _grouped(x: Tensor, chosen: Tiles) -> Tensor:
    return x if chosen.group == 1 else x.unflatten(1, (-1, chosen.group))


def _addressable(x: Tensor) -> Tensor:
    """The tensor if TMA can address it, or else a copy."""
    *outer, inner = x.stride()
    places = x.data_ptr(), *(step * x.element_size() for step in outer)
    is_aligned = not any(n % TMA.alignment_bytes for n in places) and max(outer) < 2**31
    return x if inner == 1 and is_aligned else x.new_empty(x.shape).copy_(x)


def _as_rows(pages: Tensor) -> tuple[Tensor, Pages]:
    """A matrix among whose rows are all of the pages' slots, and where they are."""
    *sizes, width = pages.shape
    steps = [step * (size > 1) for size, step in zip(sizes, pages.stride(), strict=False)]
    pitch = math.gcd(*steps) or width
    if pitch < width:
        return _as_rows(pages.contiguous())
    count = 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True)) // pitch
    where = Pages(dtype_of(pages), pitch, *(step // pitch for step in steps))
    return pages.as_strided((count, width), (pitch, 1)), where
