"""A user's kernel that has no reference is judged by what its default config computes."""

import warnings

import numpy as np

from autotune import devices
from autotune.devices.executable import Executable
from autotune.errors import Error
from autotune.ops.user.kernel import Custom
from autotune.plan import Program
from autotune.process import Subprocess
from autotune.target import Target
from autotune.templates import templates_for
from autotune.tensor import Array, Tensor, is_float, learn_dtype

_TIMEOUT_SECONDS = 120


def default_answer(kernel: Custom, inputs: dict[str, Array]) -> list[Array]:
    """Return the outputs, from a child process on the best device that has a source."""
    for backend in filter(kernel.runs_on, devices.BACKENDS):
        if present := devices.discover(backend)[0]:
            break
    else:
        raise Error(f"{kernel.name} has no reference, and no device here can run its default")
    [template] = templates_for(kernel, present[0].target)
    program, process = template.program(template.default), Subprocess(quiet=True, own_caches=True)
    given = present[0].id, program, template.target, inputs, set(kernel.scalars), kernel.outputs
    try:
        outputs = process.call(_outputs, *given, timeout=_TIMEOUT_SECONDS)
    except Error as error:
        raise Error(f"the default config of {kernel.name} is its reference, but: {error}") from None
    finally:
        process.kill()
    before = (inputs.get(name, 0) for name in kernel.outputs)
    if all((now == then).all() for now, then in zip(outputs, before, strict=True)):
        message = f"the default config of {kernel.name} changes no value, so little is checked"
        warnings.warn(message, stacklevel=1)
    return [each.astype(np.float64) if is_float(each.dtype) else each for each in outputs]


def _outputs(
    device_id: str,
    program: Program,
    target: Target,
    inputs: dict[str, Array],
    scalars: set[str],
    outputs: dict[str, Tensor],
) -> list[Array]:
    device = devices.open_device(devices.require_device(None, device_id)[1])
    blank = {**outputs, **program.scratch}
    for each in blank.values():
        learn_dtype(each.dtype)
    arrays = {name: np.zeros(each.shape, each.dtype) for name, each in blank.items()} | inputs
    buffers = {name: device.scalar(arrays[name].flat[0]) for name in scalars}
    for name in arrays.keys() - scalars:
        buffers[name] = device.allocate(arrays[name].nbytes)
        device.write(buffers[name], arrays[name])
    executable = Executable(device, program, target)
    executable.run(buffers)
    for name in outputs:
        device.read(buffers[name], arrays[name])
    return [arrays[name] for name in outputs]
