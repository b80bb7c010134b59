"""A stamp notices that weights have changed since they were packed."""

import copy
from collections.abc import Collection, Sequence
from typing import Self

from torch import Tensor

from autotune.torch.fingerprint import Fingerprint


class Stamp:
    """PyTorch counts the writes to a tensor, but not those through `.data` or NumPy, nor a batch
    norm's to its statistics. So unless the weights are frozen, their values are compared too."""

    def __init__(self, tensors: Sequence[Tensor], *, freeze: bool) -> None:
        # The memory is held, so that no new weight can take the same address.
        self._memory = [each.untyped_storage() for each in tensors]
        self._counted = [n for n, each in enumerate(tensors) if not each.is_inference()]
        self._identity = self._identity_of(tensors)
        watched = {} if freeze else {n: each for n, each in enumerate(tensors) if each.numel()}
        self._fingerprints = [
            Fingerprint.take({n: x for n, x in watched.items() if x.device == place}, place)
            for place in {each.device for each in watched.values()}
        ]

    def only(self, positions: Collection[int]) -> Self:
        """Return a stamp that compares the values of just these tensors."""
        narrower = copy.copy(self)
        parts = (each.only(positions) for each in self._fingerprints)
        narrower._fingerprints = [each for each in parts if each]
        return narrower

    def is_of(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether the tensors lie in the same memory, and PyTorch has counted no write."""
        return self._identity_of(tensors) == self._identity

    def has_same_values(self) -> bool:
        self.start_comparing()
        return self.finish_comparing()

    def start_comparing(self) -> None:
        for each in self._fingerprints:
            each.start()

    def finish_comparing(self) -> bool:
        matches = [each.wait() for each in self._fingerprints]
        return all(matches)

    def _identity_of(self, tensors: Sequence[Tensor]) -> object:
        return [tensors[n]._version for n in self._counted], list(map(Tensor.data_ptr, tensors))
