"""A Triton kernel has no reference, so its configs are judged by whether they agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from autotune.measure.effects import Tolerance
from autotune.search.search_space import Candidate
from autotune.triton.clones import Clones, Contents, Region

# These are shares of the largest magnitude written. Float32 allows for `tl.dot`'s use of TF32.
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 2e-2
_ROUNDING_STEPS = 16  # A change of fewer steps of its dtype may be mere rounding.
_MOST_RESULTS = 8  # No more different results are kept in memory.


@dataclass(eq=False)
class Group:
    """These configs give the same result."""

    result: Contents | None
    difference: str  # It says how the result differs from the first config's.
    members: list[Candidate] = field(default_factory=list)


class Agreement:
    def __init__(self, clones: Clones, tolerance: Tolerance) -> None:
        self._clones, self._given = clones, tolerance
        self.groups: list[Group] = []
        self._tolerances = tolerances(clones.regions, tolerance)
        # The kernel updates its tensors by less than the tolerance, as an optimizer's step does.
        self.is_small_update = False

    def add(self, member: Candidate, result: Contents) -> Group:
        """Put a config in the first group whose result it matches, or else in a new one."""
        differences = []
        for group in self.groups:
            if group.result is not None:
                differences.append(self.difference(result, group.result))
                if not differences[-1]:
                    break
        else:
            # Dissenting results are seldom needed again, so they do not hold the GPU's memory.
            kept = {n: block.cpu() for n, block in result.items()} if self.groups else result
            has_room = len(self.groups) < _MOST_RESULTS
            group = Group(kept if has_room else None, differences[0] if differences else "")
            self.groups.append(group)
        group.members.append(member)
        return group

    @property
    def trusted(self) -> Group:
        """Return the group that most configs are in, or else the first config's."""
        count = sum(len(group.members) for group in self.groups)
        return next((g for g in self.groups if 2 * len(g.members) > count), self.groups[0])

    @property
    def dissenters(self) -> int:
        return sum(len(group.members) for group in self.groups[1:])

    def difference(self, actual: Contents, expected: Contents) -> str:
        """Describe the first argument in which two results differ, or return ""."""
        for region in self._clones.regions:
            if region.block in actual or region.block in expected:
                before = self._clones.originals[region.block]
                blocks = [
                    each.get(region.block, before).to(before.device) for each in (actual, expected)
                ]
                if not torch.equal(*blocks) and (found := self._compare(region, *blocks, before)):
                    return found
        return ""

    def _compare(self, region: Region, *blocks: torch.Tensor) -> str:
        if (tolerance := self._tolerances[region]) == float("inf"):
            return ""
        actual, expected, before = (_numbers(region.of(block)) for block in blocks)
        right = (actual == expected) | (actual.isnan() & expected.isnan())
        if tolerance:
            # What neither run wrote may be uninitialised, and must not set the scale.
            is_written = ((actual != before) | (expected != before)) & expected.isfinite()
            wanted = expected if expected.is_floating_point() else expected.double()
            largest = torch.where(is_written, wanted.abs(), 0).max()
            allowed = tolerance * largest
            if self.is_small_update and self._given is None:  # A config must not skip the update.
                update = torch.where(is_written, (wanted - before).abs(), 0).max()
                rounding = _ROUNDING_STEPS * torch.finfo(region.dtype).eps * largest
                allowed = allowed.fmin(update / 2 + rounding)
            right |= (actual - wanted).abs() <= allowed
        if right.all():
            return ""
        first = right.flatten().byte().argmin()
        place = tuple(int(i) for i in torch.unravel_index(first, right.shape)) if right.ndim else ()
        count = f"{int((~right).sum())} of {right.numel()} values differ"
        values = f"{actual[place].item():.7g}, not {expected[place].item():.7g}"
        return f"{count}: {region.name}{list(place)} is {values}"


def tolerances(regions: Sequence[Region], given: Tolerance) -> dict[Region, float]:
    """The narrowest float of a call limits the accuracy of all its results."""
    has_halves = any(each.dtype.is_floating_point and each.dtype.itemsize <= 2 for each in regions)

    def of(region: Region) -> float:
        named = given.get(region.argument) if isinstance(given, Mapping) else given
        if named is not None:
            return named
        if not region.dtype.is_floating_point or _is_packed(region.dtype):
            return 0
        return max(_HALF_TOLERANCE if has_halves else _TOLERANCE, torch.finfo(region.dtype).eps)

    return {region: of(region) for region in regions}


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values in a dtype that has all of PyTorch's arithmetic."""
    if _is_packed(tensor.dtype):
        tensor = tensor.view(torch.uint8)
    if tensor.is_floating_point():
        return tensor if tensor.itemsize == 8 else tensor.float()
    return tensor if tensor.dtype.is_signed else tensor.long()


def _is_packed(dtype: torch.dtype) -> bool:
    return dtype == torch.float4_e2m1fn_x2
