"""Huge pages for a CPU device's buffers. Linux gives them on request, which NumPy makes for its
arrays and OpenCL runtimes do not; without them a long stream waits for address translation."""

import ctypes
import mmap

import numpy as np

from autotune.errors import DeviceError
from autotune.tensor import Array

_PAGE_BYTES, _LINE_BYTES = 2 << 20, 64
SMALLEST = 2 * _PAGE_BYTES  # a buffer this large holds a whole huge page wherever it starts
AVAILABLE = hasattr(mmap, "MADV_HUGEPAGE")


def allocate(nbytes: int) -> Array:
    """Return bytes that start on a cache line or, if they fill one, on a huge page."""
    alignment = _PAGE_BYTES if nbytes >= _PAGE_BYTES else _LINE_BYTES
    try:
        whole = np.empty(nbytes + alignment, np.uint8)
    except MemoryError:
        raise DeviceError(f"out of memory for {nbytes / 2**30:.1f} GiB") from None
    memory = whole[-whole.ctypes.data % alignment :][:nbytes]
    if alignment == _PAGE_BYTES:
        request(memory)
    return memory


def request(memory: Array) -> None:
    """Ask for huge pages. This is only advice, and counts for pages that are still untouched."""
    skipped = -memory.ctypes.data % mmap.PAGESIZE
    start, length = memory.ctypes.data + skipped, memory.nbytes - skipped
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
