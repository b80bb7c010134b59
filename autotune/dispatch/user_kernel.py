"""Calling a user's own kernel, which may take scalars, work in place and have several outputs."""

from typing import Any, Self

import numpy as np

from autotune.devices.device import Buffer
from autotune.dispatch.kernel import Kernel
from autotune.errors import Error
from autotune.runtime.arrays import as_numpy, checked, contiguous
from autotune.tensor import Array, Tensor, as_scalar


class UserKernel(Kernel):
    """A call returns the outputs in order, several as a tuple.

    An input that is also an output is changed in place. `out=` takes the other outputs.
    """

    def bind(self, **constants: Any) -> Self:
        if changed := constants.keys() & self.workload.inputs.keys() & self.workload.outputs.keys():
            raise Error(f"{min(changed)} is changed in place, so it cannot be bound")
        return super().bind(**constants)

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        if len(inputs) != len(self._parameters):
            names = ", ".join(self._parameters)
            raise Error(f"this kernel takes ({names}), but was given {len(inputs)}")
        outputs = self.workload.outputs
        given = dict(zip(self._parameters, inputs, strict=True))
        given |= self._destinations(given, out)
        tensors = self._parameters | outputs
        buffers, hosts = dict(self._constants), dict[str, Array]()
        for name, array in given.items():
            if (buffer := self._on_device(name, array, tensors[name])) is not None:
                buffers[name] = buffer
            else:
                hosts[name] = checked(name, as_numpy(name, array), tensors[name])
        self._require_apart(given, buffers, hosts)
        staged = {name: self._staged(name, hosts) for name in hosts}
        for name, array in staged.items():
            buffers[name] = self.device.mirror(array, copy=name not in outputs)
            if name in outputs and name in self._parameters:
                self.device.write(buffers[name], array)
        self._run(buffers)
        for name in staged.keys() & outputs.keys():
            self.device.read(buffers[name], staged[name])
            if staged[name] is not hosts[name]:
                hosts[name][...] = staged[name]
        if hosts:  # the device may be reading them in place
            self.device.synchronize()
        results = tuple(given[name] for name in outputs)
        return results if len(results) > 1 else results[0]

    def _destinations(self, inputs: dict[str, Any], out: Any) -> dict[str, Any]:
        """The outputs that are not inputs: the caller's, or else new ones where the inputs are."""
        wanted = {name: each for name, each in self.workload.outputs.items() if name not in inputs}
        if out is None:
            if any(self.device.buffer_of(each) is not None for each in inputs.values()):
                return {name: self.device.empty(tensor) for name, tensor in wanted.items()}
            return {name: np.empty(*tensor) for name, tensor in wanted.items()}
        listed = out if isinstance(out, tuple | list) else [out]
        if len(listed) != len(wanted):
            raise Error(f"out takes the outputs that are not inputs: ({', '.join(wanted)})")
        return dict(zip(wanted, listed, strict=True))

    def _require_apart(
        self, given: dict[str, Any], buffers: dict[str, Buffer], hosts: dict[str, Array]
    ) -> None:
        """The kernel was checked on separate arrays."""
        outputs, scalars = self.workload.outputs, self.workload.scalars
        for name in outputs:
            for other in given.keys() - {name, *scalars}:
                if name in hosts:  # `_staged` keeps an output from the inputs that it overlaps
                    is_shared = other in outputs and other in hosts
                    is_shared = is_shared and np.shares_memory(hosts[name], hosts[other])
                else:
                    is_shared = buffers[name] == buffers.get(other)
                if is_shared or given[name] is given[other]:
                    raise Error(f"{name} must not share its memory with {other}")

    def _staged(self, name: str, hosts: dict[str, Array]) -> Array:
        """The array itself where the kernel can work on it, and else a copy."""
        array = hosts[name]
        if name not in self.workload.outputs:
            return contiguous(array)
        if not array.flags.writeable:
            raise Error(f"{name} is read-only")
        overlaps = any(np.may_share_memory(array, hosts[each]) for each in hosts.keys() - {name})
        return array.copy() if overlaps else contiguous(array)

    def _on_device(self, name: str, given: Any, tensor: Tensor) -> Buffer | None:
        if name in self.workload.scalars:
            return self.device.scalar(as_scalar(name, given, tensor.dtype))
        return super()._on_device(name, given, tensor)
