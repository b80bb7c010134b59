"""Huge pages for a CPU device's buffers. Linux gives them on request, which NumPy makes for its
arrays and OpenCL runtimes do not; without them a long stream waits for address translation."""

import ctypes
import mmap

from autotune.tensor import Array

SMALLEST = 4 << 20  # bytes; a buffer this large holds a whole huge page wherever it starts
AVAILABLE = hasattr(mmap, "MADV_HUGEPAGE")


def request(memory: Array) -> None:
    """It is only advice, and counts for the pages that nothing has touched yet."""
    skipped = -memory.ctypes.data % mmap.PAGESIZE
    start, length = memory.ctypes.data + skipped, memory.nbytes - skipped
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
