"""A 4-bit weight as a module, in the layout of `formats/four_bit.py`."""

import hashlib
from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from ...formats import four_bit, tiled_scale_count, tiled_scale_index
from ...formats.four_bit import KINDS, SYMMETRIC_ZERO, VERSION, Coding
from ...problem.scales import LEAST_GROUP
from ..kernels import check

_NAMES = "codes", "scales", "zeros", "factors", "order"
_LARGEST_GROUP = 256  # A larger one is repeated, so that fewer kernels serve all.
_MOST_EXPONENT = 254


class Layer(NamedTuple):
    """A checkpoint's layer, unpacked. Each tensor may start with an axis of experts.

    Attributes:
        codes: uint8 (N, K).
        scales, zeros: (N, groups). The scales of fp4 are the bits of e8m0 or e4m3.
        order: The steps of K, in the order that brings each group together.
        factor: (N,) for all of a row's weights.
    """

    kind: str
    codes: Tensor
    scales: Tensor
    group: int
    zeros: Tensor | None = None
    order: Tensor | None = None
    factor: Tensor | None = None


class Layout(NamedTuple):
    """What is stored beside the tensors. `order` is a digest of any act-order, or else 0."""

    version: int
    kind: int
    experts: int
    n: int
    k: int
    group: int
    has_zeros: int
    is_plain: int
    order: int

    @property
    def coding(self) -> Coding:
        traits = bool(self.has_zeros), bool(self.is_plain)
        return Coding(KINDS[self.kind], self.n, self.k, self.group, *traits)

    @property
    def stack(self) -> tuple[int, ...]:
        return (self.experts,) if self.experts else ()

    def forms(self, scales: torch.dtype) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor."""
        forms = self.coding.tensors(str(scales).removeprefix("torch."))
        forms |= {"order": ((self.k,), "int32")} if self.order else {}
        return {
            x: ((*self.stack, *size), getattr(torch, dtype)) for x, (size, dtype) in forms.items()
        }

    def check(self, tensors: Sequence[Tensor], owner: str) -> None:
        if self.version != VERSION:  # An exported graph holds its layout as numbers.
            raise ValueError(
                f"{owner} has layout version {self.version}, and the kernels read {VERSION}. "
                "Load it into a QuantisedWeight, and export again."
            )
        forms = self.forms(tensors[1].dtype)
        check(len(forms) == len(tensors), lambda: f"{owner} must have the tensors {list(forms)}")
        for (name, (shape, dtype)), x in zip(forms.items(), tensors, strict=True):
            if (x.shape, x.dtype) != (shape, dtype):
                raise ValueError(
                    f"{owner}'s {name} must be {dtype} of {shape}, not {x.dtype} of "
                    f"{tuple(x.shape)}. Make the weight again with load_quantised."
                )


class QuantisedWeight(torch.nn.Module):
    """What `load_quantised` gives. A new one is empty, until it loads a state dict."""

    def __init__(self) -> None:
        super().__init__()
        self.layout: tuple[int, ...] = ()
        self.register_buffer("codes", torch.empty(0, dtype=torch.int32))  # which has the device
        for name in _NAMES[1:]:
            self.register_buffer(name, None)

    @classmethod
    def of(cls, layer: Layer, is_plain: bool) -> Self:
        *experts, n, k = layer.codes.shape
        if is_plain and (layer.kind == "int4" or experts):
            raise ValueError("narrow_inputs needs a single matrix of mxfp4 or nvfp4; leave it out")
        layer = Layer(*(x.to(layer.codes.device) if isinstance(x, Tensor) else x for x in layer))  # type: ignore[arg-type]
        layer = (
            _with_integers_ready(layer)
            if layer.kind == "int4"
            else _with_fp4_ready(layer, is_plain)
        )
        digest = 0
        if layer.order is not None:
            data = hashlib.sha256(layer.order.cpu().numpy().tobytes()).digest()
            digest = int.from_bytes(data[:7]) + 1
        sizes = sum(experts), n, k, layer.group, int(layer.zeros is not None), int(is_plain), digest
        weight, layout = cls(), Layout(VERSION, KINDS.index(layer.kind), *sizes)
        weight.layout = tuple(layout)
        for name, tensor in (_plain if is_plain else _repacked)(layer).items():
            setattr(weight, name, tensor.contiguous())
        return weight

    @property
    def shape(self) -> torch.Size:
        """(N, K), or (experts, N, K)."""
        layout = Layout(*self._checked_layout())
        return torch.Size((*layout.stack, layout.n, layout.k))

    @property
    def device(self) -> torch.device:
        return self.get_buffer("codes").device

    def arguments(self) -> tuple[list[Tensor], list[int]]:
        """Its tensors and its layout, for an operator."""
        tensors = [getattr(self, name) for name in _NAMES]
        return [x for x in tensors if x is not None], list(self._checked_layout())

    def extra_repr(self) -> str:
        if not self.layout:
            return "empty"
        layout = Layout(*self.layout)
        return f"{layout.coding.kind}, {tuple(self.shape)}, groups of {layout.group}"

    def _checked_layout(self) -> tuple[int, ...]:
        if not self.layout:
            raise ValueError("this QuantisedWeight is empty; use load_quantised or load_state_dict")
        return self.layout

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.layout:
            layout, self.codes = _upgraded(self.layout, self.get_buffer("codes"))
            self.layout = tuple(layout)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}layout"] = torch.tensor(self._checked_layout(), device="cpu")

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        """Take the stored weight's form, which need not be this one's, and then its values."""
        state = dict(state)
        if (numbers := state.pop(f"{prefix}layout", None)) is None:
            missing.append(f"{prefix}layout")
            return
        stored = {name: state[prefix + name] for name in _NAMES if prefix + name in state}
        owner = prefix.removesuffix(".") or "the weight"
        is_whole = {"codes", "scales"} <= stored.keys()
        check(is_whole, lambda: f"{owner} has a layout, but no scales or no codes")
        layout, state[f"{prefix}codes"] = _upgraded(numbers.tolist(), stored["codes"])
        layout.check(list(stored.values()), owner)
        if self.layout and (shape := (*layout.stack, layout.n, layout.k)) != self.shape:
            raise ValueError(
                f"{owner} has the shape {tuple(self.shape)}, and the stored one {shape}"
            )
        self.layout, device = tuple(layout), self.device
        for name in _NAMES:
            own, new = getattr(self, name), stored.get(name)
            if (
                own is None
                or new is None
                or own.shape != new.shape
                or own.is_floating_point() != new.is_floating_point()
            ):
                setattr(self, name, None if new is None else torch.empty_like(new, device=device))
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)


def _upgraded(numbers: Sequence[int], codes: Tensor) -> tuple[Layout, Tensor]:
    """A stored layout and its codes, in today's version."""
    if not 1 <= numbers[0] <= VERSION:
        raise ValueError(
            f"this quantised weight has layout version {numbers[0]}, and this tvm_tirx reads up "
            f"to {VERSION}. Upgrade it, or call load_quantised on the checkpoint again."
        )
    layout = Layout(*numbers)
    if layout.version == 1 and not (layout.coding.is_integer or layout.is_plain):
        codes = _with_fields_apart(codes)
    return layout._replace(version=VERSION), codes


def _with_integers_ready(layer: Layer) -> Layer:
    """Groups of a power of two, each in one run of K, and zero points only if they differ."""
    k, codes, zeros = layer.codes.shape[-1], layer.codes, layer.zeros
    group = gcd(layer.group, _LARGEST_GROUP) if layer.group < k else _LARGEST_GROUP
    group = even if (even := gcd(group, k)) >= LEAST_GROUP else group
    own = torch.arange(0, k, group, device=codes.device) // layer.group
    zeros = None if zeros is None or (zeros == SYMMETRIC_ZERO).all() else zeros[..., own]
    if layer.order is not None:
        codes = codes.gather(-1, layer.order[..., None, :].expand(codes.shape))
    return layer._replace(codes=codes, scales=layer.scales[..., own], group=group, zeros=zeros)


def _with_fp4_ready(layer: Layer, is_plain: bool) -> Layer:
    """Scales with no sign. Unless it stays plain, they and the codes are as `Coding` says."""
    codes, scales = layer.codes.unflatten(-1, (-1, layer.group)), layer.scales
    factor = codes.new_ones(codes.shape[:-2], dtype=torch.float64)
    factor = factor if layer.factor is None else layer.factor
    if layer.kind == "nvfp4":
        codes, scales = codes ^ (scales >> 7 << 3)[..., None], scales & 127
    if is_plain:
        return layer._replace(codes=codes.flatten(-2), scales=scales, factor=factor)
    if layer.kind == "nvfp4":
        values = scales.view(torch.float8_e4m3fn).half()
        codes, scales = codes * (values > 0)[..., None], (values.view(torch.int16) >> 7) + 7 * 8
        factor = factor * 2.0**-7
    else:  # A row's largest scale becomes 1, of those that scale anything.
        scales = scales.int() * (codes & 7).any(-1)
        largest = scales.amax(-1, keepdim=True)
        scales, factor = scales + (_MOST_EXPONENT - largest), 2 ** (largest[..., 0] - 127).double()
    codes = (codes & 7) << 1 | codes >> 3
    return layer._replace(codes=codes.flatten(-2), scales=scales.byte(), factor=factor)


def _repacked(layer: Layer) -> dict[str, Tensor]:
    *_, n, k = layer.codes.shape
    word, place = four_bit.place_of(torch.arange(four_bit.PERIOD))
    steps = (word * four_bit.CODES_A_WORD + place).argsort().tolist()
    periods = functional.pad(layer.codes, (0, -k % four_bit.K_UNIT)).unflatten(-1, (-1, len(steps)))
    words = _as_bytes(periods[..., steps].flatten(-2)).view(torch.int32)
    tensors = {"codes": words if layer.kind == "int4" else _with_fields_apart(words)}
    for name, x in ("scales", layer.scales), ("zeros", layer.zeros):
        if x is not None:
            tensors[name] = functional.pad(x.mT, (0, -n % four_bit.N_UNIT)).clone()
    return tensors | _side_tensors(layer)


def _with_fields_apart(words: Tensor) -> Tensor:
    """From fp4 codes of four bits each, with the sign lowest, as version 1 stored them."""
    moved = torch.zeros_like(words)
    for place in range(four_bit.CODES_A_WORD):
        code, (magnitude, sign) = words >> 4 * place, four_bit.fields_of(place)
        moved |= (code >> 1 & 7) << magnitude | (code & 1) << sign
    return moved


def _plain(layer: Layer) -> dict[str, Tensor]:
    n, groups = layer.scales.shape
    row, group = (torch.arange(size, device=layer.codes.device) for size in (n, groups))
    scales = layer.scales.new_zeros(tiled_scale_count(n, groups))
    scales[tiled_scale_index(row[:, None], group, groups)] = layer.scales
    return {"codes": _as_bytes(layer.codes), "scales": scales} | _side_tensors(layer)


def _side_tensors(layer: Layer) -> dict[str, Tensor]:
    tensors = {} if layer.order is None else {"order": layer.order.int()}
    if layer.factor is not None:
        tensors["factors"] = layer.factor.float().contiguous().view(torch.int32)
    return tensors


def _as_bytes(codes: Tensor) -> Tensor:
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
