"""Trials run on clones of a call's tensors, so that the caller's own see exactly one run."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

Contents = dict[int, torch.Tensor]  # It maps a block's number to its bytes.
_WHOLE = "the storage of "


class Region(NamedTuple):
    """A region is the place of an argument in a block of memory, counted in elements."""

    name: str
    block: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def argument(self) -> str:
        return self.name.removeprefix(_WHOLE)

    def of(self, block: torch.Tensor) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=block.device)
        return empty.set_(block.untyped_storage(), self.offset, self.shape, self.strides)

    def as_bits(self) -> "Region":
        """PyTorch has few operations for its 8-bit floats."""
        return self._replace(dtype=getattr(torch, f"int{8 * self.dtype.itemsize}"))

    def without_broadcasts(self) -> "Region":
        sizes = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(n if stride else min(n, 1) for n, stride in sizes))


class Clones:
    """Whole storages are cloned, since a kernel may reach past the view that it is given.

    Each clone keeps its strides and offset, and tensors that share memory still share it.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        found: list[tuple[str, torch.Tensor]] = []
        for name, value in arguments.items():
            _with_tensors(value, lambda tensor, name=name: found.append((name, tensor)))  # type: ignore[misc]
        self.originals: list[torch.Tensor] = []
        self.regions: list[Region] = []
        self._blocks: list[torch.Tensor] = []
        clones: dict[int, torch.Tensor] = {}
        for group in _overlapping([each for each in found if each[1].numel()]):
            regions = self._add_block(group)
            for (_, tensor), region in zip(group, regions, strict=True):
                clones[id(tensor)] = region.of(self._blocks[-1])
        self.arguments = {
            name: _with_tensors(value, lambda tensor: clones.get(id(tensor), tensor))
            for name, value in arguments.items()
        }
        self.reset()

    def _add_block(self, group: list[tuple[str, torch.Tensor]]) -> list[Region]:
        spans = {_span(tensor): tensor for _, tensor in group}
        start, end = min(spans)[0], max(end for _, end in spans)
        name, first = group[0]
        is_pinned = first.device.type == "cpu" and first.is_pinned()
        block = torch.empty(
            end - start, dtype=torch.uint8, device=first.device, pin_memory=is_pinned
        )
        original = _bytes(first) if len(spans) == 1 else torch.empty_like(block)
        if len(spans) > 1:
            for (low, high), tensor in spans.items():
                original[low - start : high - start] = _bytes(tensor)
        number = len(self._blocks)
        self._blocks.append(block)
        self.originals.append(original)
        regions = [
            Region(n, number, t.dtype, (t.data_ptr() - start) // t.itemsize, t.shape, t.stride())
            for n, t in group
        ]
        self.regions += [region.without_broadcasts() for region in regions]
        length = len(block) // first.itemsize
        is_uniform = all(tensor.dtype == first.dtype for _, tensor in group)
        if is_uniform and not any(t.numel() == length and all(t.stride()) for _, t in group):
            whole = Region(_WHOLE + name, number, first.dtype, 0, (length,), (1,))
            self.regions.append(whole)
        return regions

    def reset(self, zeroed: Iterable[tuple[Region, torch.Tensor]] = ()) -> None:
        """Copy the caller's values again, and then zero each region where its mask is set."""
        for block, original in zip(self._blocks, self.originals, strict=True):
            block.copy_(original)
        for region, mask in zeroed:
            bits = region.as_bits().of(self._blocks[region.block])
            bits.masked_fill_(mask.to(bits.device), 0)

    def may_hold_addresses(self, region: Region) -> bool:
        if region.dtype not in (torch.int64, torch.uint64):
            return False
        return bool(region.as_bits().of(self.originals[region.block]).max() >= 1 << 32)

    def changes(self) -> Contents:
        """Return a copy of each block that differs from the caller's memory."""
        pairs = enumerate(zip(self._blocks, self.originals, strict=True))
        return {n: block.clone() for n, (block, was) in pairs if not torch.equal(block, was)}


def _with_tensors(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """Return a copy of an argument in which `function` has replaced each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, tuple):
        items = [_with_tensors(item, function) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if hasattr(getattr(value, "base", None), "data_ptr"):  # a descriptor, or `triton.reinterpret`
        wrapper = copy.copy(value)
        for name, held in vars(value).items():
            setattr(wrapper, name, copy.copy(held) if isinstance(held, list) else held)
        wrapper.base = _with_tensors(value.base, function)
        return wrapper
    return value


def _overlapping(named: list[tuple[str, torch.Tensor]]) -> Iterator[list[tuple[str, torch.Tensor]]]:
    """Group the tensors by address, since NumPy or DLPack can give one memory two storages."""
    group: list[tuple[str, torch.Tensor]] = []
    for name, tensor in sorted(named, key=lambda each: (str(each[1].device), _span(each[1])[0])):
        start = _span(tensor)[0]
        if group and not any(t.device == tensor.device and start < _span(t)[1] for _, t in group):
            yield group
            group = []
        group.append((name, tensor))
    if group:
        yield group


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
