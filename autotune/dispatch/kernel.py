"""A compiled workload, as the caller holds it."""

import copy
from typing import Any, Self

import numpy as np

from autotune.devices.device import Buffer, Device
from autotune.devices.executable import Executable
from autotune.dispatch.lookup import Selection
from autotune.errors import Error, unknown
from autotune.forking import new_lock
from autotune.ops.workload import Workload
from autotune.runtime.arrays import as_numpy, checked, contiguous
from autotune.tensor import Array, Tensor


class Kernel:
    """Call it with the workload's inputs in order, and optionally `out=`.

    NumPy arrays and host DLPack tensors give a NumPy array. Device arrays (on CUDA, anything with
    `__cuda_array_interface__`) give a device array, and the call returns once the work is queued.
    """

    def __init__(
        self, workload: Workload, selection: Selection, device: Device, executable: Executable
    ) -> None:
        self.workload, self.device, self.target = workload, device, selection.template.target
        self.origin, self.template = selection.origin, selection.template.name
        self.config = dict(selection.config)
        self.source = executable.program.source
        self._executable = executable
        self._parameters, self._output = workload.inputs, workload.output
        self._constants: dict[str, Buffer] = {}
        self._scratch: dict[str, Buffer] | None = None
        self._is_packed = not executable.program.packing
        self._lock = new_lock()  # one call's launches must not interleave with another's

    def bind(self, **constants: Any) -> Self:
        """This kernel with some inputs fixed, uploaded and packed once."""
        bound = copy.copy(self)
        bound._parameters, bound._constants = dict(self._parameters), dict(self._constants)
        for name, given in constants.items():
            if name not in bound._parameters:
                raise unknown("input", name, self._parameters)
            tensor = bound._parameters.pop(name)
            if (buffer := self._on_device(name, given, tensor)) is None:
                buffer = self.device.allocate(tensor.nbytes)
                self.device.write(buffer, _on_host(name, given, tensor))
            bound._constants[name] = buffer
        bound._scratch = bound._allocate_scratch()
        known = bound._constants | bound._scratch
        packing = self._executable.program.packing
        bound._is_packed = all(name in known for launch in packing for name in launch.arguments)
        if bound._is_packed:
            with self._lock:
                self._executable.pack(known)
            self.device.synchronize()
        return bound

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        if len(inputs) != len(self._parameters):
            names = ", ".join(self._parameters)
            raise Error(f"this kernel takes the arrays ({names}), but was given {len(inputs)}")
        buffers, hosts = dict(self._constants), []
        for (name, tensor), given in zip(self._parameters.items(), inputs, strict=True):
            if (buffer := self._on_device(name, given, tensor)) is None:
                hosts.append(_on_host(name, given, tensor))
                buffer = self.device.mirror(hosts[-1], copy=True)
            if given is out:
                raise Error(f"out must not be the input {name}")
            buffers[name] = buffer

        if out is None and len(hosts) < len(inputs):
            out = self.device.empty(self._output)
        if out is None or (buffer := self._on_device("out", out, self._output)) is None:
            return self._run_to_host(buffers, hosts, out)
        if buffer in buffers.values():
            raise Error("out must not share its memory with an input")
        buffers["out"] = buffer
        self._run(buffers)
        if hosts:  # the device may be reading them in place
            self.device.synchronize()
        return out

    def __repr__(self) -> str:
        return f"<Kernel {self.workload} on {self.device.info.id}: {self.template}, {self.origin}>"

    def _run(self, buffers: dict[str, Buffer]) -> None:
        with self._lock:
            if self._scratch is None:
                self._scratch = self._allocate_scratch()
            buffers.update(self._scratch)
            self.device.keep_if_captured(self)
            if not self._is_packed:
                self._executable.pack(buffers)
            self._executable.run(buffers)

    def _run_to_host(self, buffers: dict[str, Buffer], hosts: list[Array], out: Any) -> Any:
        destination = None if out is None else checked("out", as_numpy("out", out), self._output)
        if destination is not None and not destination.flags.writeable:
            raise Error("out is read-only")
        result = destination
        if result is None or not result.flags.carray or _overlaps(result, hosts):
            result = np.empty(*self._output)
        buffers["out"] = self.device.mirror(result, copy=False)
        self._run(buffers)
        self.device.read(buffers["out"], result)
        self.device.run_pending_checks()
        if destination is not None and destination is not result:
            destination[...] = result
        return result if out is None else out

    def _allocate_scratch(self) -> dict[str, Buffer]:
        scratch = self._executable.program.scratch
        return {name: self.device.allocate_for(tensor) for name, tensor in scratch.items()}

    def _on_device(self, name: str, given: Any, tensor: Tensor) -> Buffer | None:
        buffer = self.device.buffer_of(given)
        if buffer is not None:
            checked(name, given, tensor)
        return buffer


def _on_host(name: str, given: Any, tensor: Tensor) -> Array:
    return contiguous(checked(name, as_numpy(name, given), tensor))


def _overlaps(array: Array, others: list[Array]) -> bool:
    return any(np.may_share_memory(array, other) for other in others)
