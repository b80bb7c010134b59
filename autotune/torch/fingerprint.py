"""A fingerprint is a hash of every byte of some tensors. One kernel computes it where they lie.

The check reads each byte once, on all cores, and keeps no copy. Its key is random, so a change of
any kind escapes it with a probability of about 2^-32.
"""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autotune import devices
from autotune.devices.device import Command, Device
from autotune.forking import new_lock
from autotune.plan import Launch, Plan
from autotune.templates.render import render
from autotune.tensor import Array
from autotune.torch.tensors import beside_pytorch, host_device

_WORD = 8  # bytes
_PIECE = 2048  # A piece and the key have this many words, so the key stays in the L1 cache.
_WARP = 32


class Fingerprint:
    """All its tensors are on one device, and the caller keeps their memory alive."""

    def __init__(self, pieces: Tensor, owners: Array) -> None:
        """`pieces` is the kernel's table, and `owners` has the number of each piece's tensor."""
        self._pieces, self._owners, self._place = pieces, owners, pieces.device
        self._lock = new_lock()
        # A GPU writes straight into pinned memory, so no copy has to follow the kernel.
        self._changed = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pieces.is_cuda)
        self._is_changed = self._changed.numpy()
        self._finished: Any = torch.cuda.Event() if pieces.is_cuda else None
        self._device, module, key = _hasher(self._place)
        addresses = pieces.data_ptr(), key.data_ptr(), self._changed.data_ptr(), 0
        *known, self._flag, self._no_flag = (self._device.scalar(np.int64(n)) for n in addresses)
        launch = _launch(self._place, len(pieces))
        self._enqueue = self._device.sequence([Command(module, launch, [*known, 0])])

    @staticmethod
    def take(tensors: Mapping[int, Tensor], place: torch.device) -> "Fingerprint":
        """The tensors are given by number, and none is empty."""
        tables = [_pieces(each) for each in tensors.values()]
        owners = np.repeat(list(tensors), list(map(len, tables)))
        fingerprint = Fingerprint(torch.from_numpy(np.concatenate(tables)).to(place), owners)
        fingerprint._run(fingerprint._no_flag)
        fingerprint.wait()
        return fingerprint

    def only(self, numbers: Collection[int]) -> "Fingerprint | None":
        """Return the part that covers those tensors, if there is one."""
        kept = np.isin(self._owners, list(numbers))
        if not kept.any():
            return None
        pieces = torch.from_numpy(self._pieces.numpy(force=True)[kept])
        return Fingerprint(pieces.to(self._place), self._owners[kept])

    def start(self) -> None:
        """Queue a comparison on the current stream. `wait` must follow."""
        self._run(self._flag)

    def wait(self) -> bool:
        """Return whether every comparison so far has matched. It waits for no later GPU work."""
        if self._finished is None:
            self._device.synchronize()
        else:
            self._finished.synchronize()
        return not self._is_changed[0]

    def _run(self, flag: Any) -> None:
        with self._lock, beside_pytorch(self._device, self._place):
            self._enqueue([flag])
            if self._finished is not None:
                self._finished.record(torch.cuda.current_stream(self._place))


def _pieces(tensor: Tensor) -> Array:
    """Return rows of (address, words, mask, hash) that span the tensor's memory.

    Its first and last words are pieces of their own, with masks that hide its neighbours' bytes.
    """
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    end = start + span * tensor.element_size()
    first, last = start // _WORD * _WORD, (end - 1) // _WORD * _WORD
    rows = []
    for address in {first, last}:
        mask = bytes(255 * (start <= address + n < end) for n in range(_WORD))
        rows.append((address, 1, int(np.frombuffer(mask, np.int64)[0]), 0))
    for address in range(first + _WORD, last, _PIECE * _WORD):
        rows.append((address, min(_PIECE, (last - address) // _WORD), -1, 0))
    return np.array(sorted(rows), np.int64)


class _Hasher(NamedTuple):
    device: Device
    module: Any
    key: Tensor


@cache
def _hasher(place: torch.device) -> _Hasher:
    is_cuda = place.type == "cuda"
    target, info = devices.require_device("cuda", str(place)) if is_cuda else host_device()
    device, launch = devices.open_device(info), _launch(place, 1)
    source = render(Plan("fingerprint.c.j2", {"threads": launch.threads}, (launch,)), target)
    key = np.frombuffer(np.random.default_rng().bytes(_PIECE * _WORD), np.int64)
    module = device.compile(source, [launch], target)
    return _Hasher(device, module, torch.tensor(key, device=place))


def _launch(place: torch.device, pieces: int) -> Launch:
    names, threads = ("pieces", "key", "changed"), _WARP if place.type == "cuda" else 1
    scalars = tuple((name, "uint64") for name in names)
    return Launch("fingerprint", names, (pieces, 1, 1), (threads, 1, 1), scalars=scalars)
