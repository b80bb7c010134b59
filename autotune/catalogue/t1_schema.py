"""These are the parts of a T1 file that describe a kernel. The rest is ignored.

T1 is the tuning format of Kernel Tuner and KTT. Some keys are Kernel Tuner's additions to it.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_pascal

Formula = int | float | str
FileName = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal)


class Parameter(_Part):
    name: str
    values: str | list[Any]
    default: Any = None


class Condition(_Part):
    expression: str


class ConfigurationSpace(_Part):
    tuning_parameters: list[Parameter]
    conditions: list[Condition] = []


class Sizes(_Part):
    x: Formula
    y: Formula = 1
    z: Formula = 1


class Fill(_Part):
    fill_type: Literal["Constant", "Random", "Generator", "BinaryRaw"] = "Constant"
    fill_value: int | float | None = None
    data_source: FileName = ""


class Argument(Fill):
    name: str | None = None
    type: str
    memory_type: Literal["Scalar", "Vector"]
    size: Formula | None = None
    access_type: Literal["ReadOnly", "WriteOnly", "ReadWrite"] = "ReadWrite"
    output: bool = False
    mem_type: str = ""


class Reference(Fill):
    target_name: str
    validation_method: str = ""
    validation_threshold: float | None = None


class KernelSpecification(_Part):
    language: Literal["CUDA", "HIP", "OpenCL"]
    kernel_name: str
    kernel_file: FileName
    compiler_options: list[str] = []
    global_size_type: Literal["CUDA", "OpenCL", "Vulkan"] | None = None
    global_size: Sizes
    local_size: Sizes
    problem_size: Formula | list[Formula] | None = None
    grid_div_x: list[Formula] | None = None
    grid_div_y: list[Formula] | None = None
    grid_div_z: list[Formula] | None = None
    shared_memory: Formula | None = None
    arguments: list[Argument] = Field(min_length=1)
    reference_arguments: list[Reference] = []


class Problem(_Part):
    configuration_space: ConfigurationSpace
    kernel_specification: KernelSpecification
