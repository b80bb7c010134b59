"""The CUDA backend.

pycuda provides devices, contexts and arrays. The rest goes through NVIDIA's own bindings, because
pycuda takes no stream that it did not create.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from autotune.devices import nvrtc
from autotune.devices.device import (
    Buffer,
    Command,
    Device,
    Launcher,
    has_symbolic_grids,
    wrong_parameter,
)
from autotune.devices.image import Facts, Image
from autotune.devices.info import DeviceInfo, model_slug
from autotune.devices.module_api import Memory, ModuleDevice, kernel_parameters
from autotune.errors import CompileError, DeviceError, Error, MachineError
from autotune.plan import Launch
from autotune.target import Target
from autotune.tensor import Tensor, is_float

_ALIGNMENT = 16  # of the widest load
_CALLS_BEFORE_GRAPH = 3  # in a row at one size; making a graph costs several calls' launches
# The driver's errors that no kernel causes: the installation is unsound, or the GPU is.
_MACHINE_FAULTS = {
    *("NO_BINARY_FOR_GPU", "UNSUPPORTED_PTX_VERSION", "JIT_COMPILER_NOT_FOUND"),
    *("JIT_COMPILATION_DISABLED", "SYSTEM_DRIVER_MISMATCH", "CALL_REQUIRES_NEWER_DRIVER"),
    *("DEVICE_UNAVAILABLE", "ECC_UNCORRECTABLE", "NVLINK_UNCORRECTABLE"),
}


def discover() -> list[DeviceInfo]:
    found = present()
    nvrtc.require_driver(_driver_version())
    return found


def present() -> list[DeviceInfo]:
    cuda = _pycuda()
    try:
        cuda.init()
        return [_describe(index, cuda.Device(index)) for index in range(cuda.Device.count())]
    except cuda.Error as error:
        raise DeviceError(f"the NVIDIA driver has no usable GPU ({error})") from None


def misfit(info: DeviceInfo, facts: Facts) -> str | None:
    """A cubin serves the later GPUs of its major version, and PTX serves every later one."""
    ours, theirs, is_ptx = info.target.compute_capability, facts["capability"], facts["is_ptx"]
    if ours < theirs or (ours // 10 != theirs // 10 and not is_ptx):
        return f"it is sm_{ours}, and the code is for sm_{theirs}"
    major, minor = facts["cuda"]
    if _driver_version() < (major, minor if is_ptx else 0):
        return f"its driver is for CUDA {info.driver}, and the code is from CUDA {major}.{minor}"
    return None


def open_device(info: DeviceInfo) -> Device:
    return CudaDevice(info)


def is_open_here(info: DeviceInfo) -> bool:
    """Return whether anything in this process, such as PyTorch, has a context on the device."""
    _, is_active = _results("cuDevicePrimaryCtxGetState", int(info.id.partition(":")[2]))
    return bool(is_active)


class _Graph:
    """A graph chains kernel nodes. It is filled at the first replay, which brings the pointers."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self.commands, self.handle = tuple(commands), _call("cuGraphCreate", 0)
        self.instance: Any = None
        self._readers: dict[int, list[tuple[Any, Command]]] = {}  # of each given buffer
        self._pointers: dict[int, int] = {}  # what the instance holds for those

    def instantiate(self, given: Sequence[Buffer]) -> None:
        last: list[Any] = []
        for command in self.commands:
            parameters = _node_parameters(command, given)
            last = [_call("cuGraphAddKernelNode", self.handle, last, len(last), parameters)]
            for index in {each for each in command.buffers if isinstance(each, int)}:
                self._readers.setdefault(index, []).append((last[0], command))
                self._pointers[index] = given[index].pointer
        self.instance = _call("cuGraphInstantiate", self.handle, 0)

    def update(self, given: Sequence[Buffer]) -> None:
        """Launches that are already queued keep their pointers."""
        for index, readers in self._readers.items():
            if given[index].pointer != self._pointers[index]:
                for node, command in readers:
                    parameters = _node_parameters(command, given)
                    _call("cuGraphExecKernelNodeSetParams", self.instance, node, parameters)
                self._pointers[index] = given[index].pointer


def _node_parameters(command: Command, given: Sequence[Buffer]) -> Any:
    node, launch = _driver().CUDA_KERNEL_NODE_PARAMS(), command.launch
    symbol = command.module.symbols[launch.kernel]
    node.func = _call("cuModuleGetFunction", command.module.handle, symbol.encode())
    node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
    node.blockDimX, node.blockDimY, node.blockDimZ = launch.block
    node.sharedMemBytes = launch.dynamic_shared_bytes
    node.kernelParams = kernel_parameters(command.resolved(given))
    return node


class CudaDevice(ModuleDevice):
    """It works in the primary context, as PyTorch does, and leaves each thread's own untouched."""

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self._cuda = _pycuda()
        try:
            self._cuda.init()  # `info` may come from another process
            self.context = self._cuda.Device(self._ordinal).retain_primary_context()
        except self._cuda.Error as error:  # such as a GPU that is full, or reserved
            mode = "; it is in exclusive-process mode, and another process may have it"
            raise MachineError(
                f"cannot open {info.id}: {error}{mode * info.is_exclusive}"
            ) from None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this device's context the current one, as pycuda's own functions need."""
        try:
            self.context.push()
            try:
                yield
            finally:
                self.context.pop()
        except self._cuda.Error as error:
            raise DeviceError(str(error)) from error

    def call(self, function: str, *arguments: Any) -> Any:
        return _call(function, *arguments)

    def _attribute(self, function: Any, number: int) -> int:
        return int(_call("cuFuncGetAttribute", _driver().CUfunction_attribute(number), function))

    def _allow_dynamic_shared(self, function: Any, nbytes: int) -> None:
        """A launch has 48 KB unless its function asks for more. That reserves nothing."""
        limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", function, limit, nbytes)

    def _is_pending(self, event: Any) -> bool:
        return bool(_driver().cuEventQuery(event)[0])  # any status but "done" is true

    def empty(self, tensor: Tensor) -> Any:
        memory = self.allocate(tensor.nbytes)
        with self.current():
            array = self._array_class(*tensor, gpudata=memory.pointer, base=memory)
        array._allocated_by = self
        return array

    @cached_property
    def _array_class(self) -> Any:
        from pycuda.gpuarray import GPUArray  # slow to import, and many callers never need it

        def in_context(copy: Callable[..., Any]) -> Callable[..., Any]:
            def method(*arguments: Any, **options: Any) -> Any:
                result = self._copy(lambda: copy(*arguments, **options))
                self.run_pending_checks()
                return result

            return method

        # A plain GPUArray could not even be read back, as no context is left current.
        methods = {name: in_context(getattr(GPUArray, name)) for name in ("get", "set")}
        return type("GPUArray", (GPUArray,), methods)

    def buffer_of(self, array: Any) -> Buffer | None:
        if getattr(array, "_allocated_by", None) is self:  # whole, so there is nothing to check
            return array.base
        interface = getattr(array, "__cuda_array_interface__", None)
        if interface is None:
            return None
        if 0 in interface["shape"]:  # It has no memory, and no kernel will look for any.
            return Memory(0)
        pointer = interface["data"][0]
        if not _is_contiguous(interface):
            raise Error("a device array must be contiguous; copy it first")
        if pointer % _ALIGNMENT:
            raise Error(f"a device array must start at a multiple of {_ALIGNMENT} bytes; copy it")
        with self.current():
            self._require_here(pointer)
            # The interface calls the default stream 1, and None means that nothing is pending.
            if interface.get("stream") not in (None, self._thread.stream or 1):
                _call("cuStreamSynchronize", interface["stream"])
        return Memory(pointer, array)

    def _require_here(self, pointer: int) -> None:
        ask = _driver().CUpointer_attribute
        questions = [ask.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, ask.CU_POINTER_ATTRIBUTE_CONTEXT]
        ordinal, context = _call("cuPointerGetAttributes", 2, questions, pointer)
        # Memory from a pool has a device but no context.
        if ordinal != self._ordinal or int(context) not in (0, self.context.handle):
            raise Error(
                f"the array is not in the primary context of {self.info.id}; "
                "use kernel.device.to_device, or pycuda.autoprimaryctx rather than autoinit"
            )

    def compile(self, source: str, launches: Sequence[Launch], target: Target) -> Any:
        compiled = nvrtc.compile_cuda(source, self.info.target.compute_capability)
        image = compiled.image(_driver_version(), as_ptx=target.kind.name == "nvptx")
        facts = {
            "capability": nvrtc.architecture(self.info.target.compute_capability),
            "cuda": list(nvrtc.version()),
            "is_ptx": image != compiled.cubin,
            "symbols": {name: kernel.symbol for name, kernel in compiled.kernels.items()},
            "parameters": {name: kernel.parameters for name, kernel in compiled.kernels.items()},
        }
        return self.load(Image({"kernels": image}, facts))

    def _prepared(self, module: Any, launch: Launch) -> tuple[Any, ...]:
        _check_signature(module.image.facts["parameters"], launch)
        return super()._prepared(module, launch)

    def record(self, commands: Sequence[Command]) -> Launcher:
        one_by_one = self.sequence(commands)
        if has_symbolic_grids(commands):
            return self._recorded_once_sizes_repeat(commands, one_by_one)
        with self.current():
            graph = _Graph(commands)
        self._release_with(graph, "cuGraphDestroy", graph.handle)

        def replay(given: Sequence[Buffer]) -> None:
            with self.current():
                if self._is_capturing():  # the caller's graph cannot launch ours
                    one_by_one(given)
                    return
                if graph.instance is None:
                    graph.instantiate(given)
                    self._release_with(graph, "cuGraphExecDestroy", graph.instance)
                graph.update(given)
                _call("cuGraphLaunch", graph.instance, self.stream())

        return replay

    def _recorded_once_sizes_repeat(
        self, commands: Sequence[Command], one_by_one: Launcher
    ) -> Launcher:
        """Other sizes mean other launches, and changing a graph's nodes costs what launching does.

        So there is a graph only for sizes that keep coming, as a padded batch's do.
        """
        evaluate: Any = None  # A replay is given the same one for as long as the sizes stay.
        calls, launch = 0, one_by_one

        def replay(given: Sequence[Buffer]) -> None:
            nonlocal evaluate, calls, launch
            if self._is_capturing():  # Dropping a graph would wait for the device.
                one_by_one(given)
                return
            if given[-1] is not evaluate:
                evaluate, calls, launch = given[-1], 0, one_by_one
            calls += 1
            if calls == _CALLS_BEFORE_GRAPH:
                grids = ((each, tuple(map(evaluate, each.launch.grid))) for each in commands)
                sized = [c._replace(launch=replace(c.launch, grid=g)) for c, g in grids if all(g)]
                launch = self.record(sized) if sized else one_by_one
            launch(given)

        return replay


def _describe(index: int, device: Any) -> DeviceInfo:
    ask, modes = _pycuda().device_attribute, _pycuda().compute_mode
    options = {
        "kind": "cuda",
        "model": model_slug(device.name()),
        "arch": "sm_{}{}".format(*device.compute_capability()),
        "compute_units": device.get_attribute(ask.MULTIPROCESSOR_COUNT),
        "max_num_threads": device.get_attribute(ask.MAX_THREADS_PER_BLOCK),
        "thread_warp_size": device.get_attribute(ask.WARP_SIZE),
        "max_shared_memory_per_block": max(
            device.get_attribute(ask.MAX_SHARED_MEMORY_PER_BLOCK),
            device.get_attribute(ask.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),  # 0 on old GPUs
        ),
    }
    driver, memory = "{}.{}".format(*_driver_version()), device.total_memory()
    return DeviceInfo(
        f"cuda:{index}",
        device.name(),
        "CUDA",
        driver,
        Target(options),
        memory,
        memory,
        uuid=_call("cuDeviceGetUuid", index).bytes.hex(),
        is_exclusive=device.get_attribute(ask.COMPUTE_MODE) == modes.EXCLUSIVE_PROCESS,
    )


def _check_signature(kernels: Mapping[str, Sequence[str]], launch: Launch) -> None:
    """The driver would read whatever lies beyond the arguments that it is given."""
    if launch.kernel not in kernels:
        raise CompileError(f"the source has no kernel named {launch.kernel}")
    parameters, passed = kernels[launch.kernel], ", ".join(launch.arguments)
    if len(parameters) != len(launch.arguments):
        raise CompileError(f"{launch.kernel} has {len(parameters)} parameters for ({passed})")
    for position, (declared, dtype) in enumerate(zip(parameters, launch.dtypes, strict=True)):
        bits = 8 * np.dtype(dtype or "uint64").itemsize
        kinds = "fb" if dtype and is_float(dtype) else "usb"
        is_half = bits == 16 and "f" in kinds and declared in ("b8", "u16")  # a struct, or its bits
        if not is_half and declared not in [f"{kind}{bits}" for kind in kinds]:
            raise wrong_parameter(launch, position, f"PTX's .{declared}")


def _is_contiguous(interface: Mapping[str, Any]) -> bool:
    step = np.dtype(interface["typestr"]).itemsize
    strides = interface.get("strides") or ()
    for size, stride in zip(reversed(interface["shape"]), reversed(strides), strict=False):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def _driver_version() -> tuple[int, int]:
    major, rest = divmod(_pycuda().get_driver_version(), 1000)
    return major, rest // 10


def _call(function: str, *arguments: Any) -> Any:
    return next(iter(_results(function, *arguments)), None)


def _results(function: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        _, reason = _driver().cuGetErrorString(status)
        is_the_machines = status.name.removeprefix("CUDA_ERROR_") in _MACHINE_FAULTS
        error = MachineError if is_the_machines else DeviceError
        raise error(f"{function} failed: {reason.decode()}")
    return list(results)


@cache
def _driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


@cache
def _pycuda() -> Any:
    try:
        return importlib.import_module("pycuda.driver")
    except ModuleNotFoundError as error:
        raise DeviceError(
            f"CUDA needs {error.name}: in the clone, pip install '.[cuda]' (or '.[cuda12]'), "
            "which needs the NVIDIA driver and the CUDA toolkit"
        ) from None
    except ImportError as error:  # of libcuda, or of a function that it is too old to have
        raise DeviceError(f"the NVIDIA driver is missing or too old ({error})") from None
