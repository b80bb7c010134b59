"""Runs an exported CUDA library on the stand-in driver: `python -m ... FOLDER`."""

import ctypes
import json
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from autotune import devices
from autotune.devices import nvrtc
from autotune.measure.check import mismatch
from autotune.ops import catalogue
from tests import cuda_standin
from tests.cuda_standin import driver

HOST, CUDA, STREAM = 1, 2, 0x5150
FATBIN = b"\x50\xed\x55\xba"


class DLTensor(ctypes.Structure):
    _fields_ = (
        *[("data", c_void_p), ("device_type", c_int), ("device_id", c_int), ("ndim", c_int)],
        *[("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)],
        *[("shape", POINTER(c_int64)), ("strides", c_void_p), ("byte_offset", c_uint64)],
    )


def tensor(array, device_type=None, offset=0):
    is_host = isinstance(array, np.ndarray)
    pointer = array.ctypes.data if is_host else array.__cuda_array_interface__["data"][0]
    device_type, rank = device_type or (HOST if is_host else CUDA), len(array.shape)
    shape = (c_int64 * rank)(*array.shape)
    return byref(DLTensor(pointer, device_type, 0, rank, 2, 32, 1, shape, None, offset))


def accept_fatbin(source):
    """The stand-in knows only NVRTC's images, so it gets one of the same source instead."""
    load = driver.cuModuleLoadData

    def cuModuleLoadData(out, image: c_char_p):
        assert image.startswith(FATBIN)
        load(out, nvrtc.compile_cuda(source, 90).cubin)

    driver.cuModuleLoadData = cuModuleLoadData


def main(folder):
    entry = json.loads((folder / "manifest.json").read_text())["entries"][0]
    accept_fatbin((folder / entry["source"]).read_text())
    cuda_standin.install()
    workload = catalogue.from_json(entry["workload"])
    x, w, b = workload.make_inputs(np.random.default_rng(0))
    y = np.zeros(*workload.output)
    device = devices.open_device(devices.discover("cuda")[0][0])
    dx, dy = device.to_device(x), device.to_device(y)

    library = ctypes.CDLL(str(folder / "build/libtuned_kernels.so"))
    library.tuned_last_error.restype = c_char_p
    context, layer = c_void_p(), c_void_p()

    def call(function, *arguments):
        status = getattr(library, f"tuned_{function}")(*arguments)
        assert driver.thread.contexts == []
        return status and (status, library.tuned_last_error().decode())

    assert call("open", 9, None, byref(context)) == (7, "there is no CUDA device 9")
    assert not call("open", 0, c_void_p(STREAM), byref(context))
    assert not call("conv2d", context, tensor(x), tensor(w), tensor(b), tensor(y))
    assert mismatch(y, workload.reference(x, w, b), workload.tolerance) is None

    assert not call("conv2d_bind", context, tensor(w), tensor(b), byref(layer))
    assert not call("run", layer, tensor(dx), tensor(dy))
    assert driver.gpu.queue, "a call on device tensors does not wait"
    assert not call("synchronize", context)
    np.testing.assert_array_equal(dy.get(), y)
    assert set(driver.gpu.streams) == {STREAM}

    misplaced = "conv2d: data does not point into CUDA device 0"
    assert call("run", layer, tensor(x, CUDA, -x.ctypes.data % 16), tensor(dy)) == (5, misplaced)
    assert call("run", layer, tensor(dx, offset=4), tensor(dy))[0] == 6
    library.tuned_release(layer)
    library.tuned_close(context)
    assert len(driver.gpu.memory) == 2, "only dx and dy are left"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
