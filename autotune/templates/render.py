"""A plan's source text, from its file under kernels/."""

import marshal
from collections.abc import Mapping, Sequence
from importlib.util import MAGIC_NUMBER
from pathlib import Path

import jinja2
from jinja2.bccache import Bucket

from autotune import disk_cache
from autotune.ops.functions import FUNCTIONS, VARIABLES, Operation, result_name
from autotune.paths import KERNELS
from autotune.plan import Plan
from autotune.target import Target

# These are the C types of elements in memory. The kernels define `element` and `int64`.
C_TYPES = {
    "float32": "float",
    "float16": "element",
    "bool": "unsigned char",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int32": "int",
    "int64": "int64",
}


def render(plan: Plan, target: Target) -> str:
    """Besides the plan's variables, a file sees `target` and `dialect`: cuda, hip or opencl."""
    file = _ENVIRONMENT.get_template(plan.file)
    return file.render(plan.variables, target=target, dialect=target.kind.attribute("dialect"))


def _in_c(steps: Sequence[Operation], first: str, types: Mapping[str, str], cast: str = "") -> str:
    """Write steps as the statements of a C function, which returns the last one's result.

    The sum is in the variable x, and a tensor NAME in NAME_value. `types` has the C type that holds
    each dtype, and `cast` names the function that converts a vector of integers to floats.
    """

    def spelled(operand: str | float) -> str:
        if isinstance(operand, str):
            return operand if operand in ("x", *results) else f"{operand}_value"
        if isinstance(operand, int):
            return f"({types['int32']})({operand})"
        return f"({types['float32']})({operand!r}f)"

    def statement(name: str, step: Operation) -> str:
        operands = dict(zip("xyz", map(spelled, step.operands), strict=False))
        value = VARIABLES.sub(lambda found: operands[found[0]], FUNCTIONS[step.function].c)
        if cast and step.function == "cast":
            value = f"{cast}({value})"
        return f"const {types[step.dtype]} {name} = {value};"

    results = [f"v{number}" for number in range(len(steps))]
    last = f"return {spelled(result_name(steps, first))};"
    return "\n    ".join([*map(statement, results, steps), last])


class _BytecodeCache(jinja2.BytecodeCache):
    """Parsing the files would take longer than all the rest of a cached `build`.

    Jinja's own format holds a pickle, so only the code is stored, and the rest is in the key.
    """

    def load_bytecode(self, bucket: Bucket) -> None:
        if stored := disk_cache.get(self._key(bucket)):
            bucket.code = marshal.loads(stored)

    def dump_bytecode(self, bucket: Bucket) -> None:
        disk_cache.put(self._key(bucket), marshal.dumps(bucket.code))

    def _key(self, bucket: Bucket) -> str:
        compiler = disk_cache.stamp([Path(jinja2.__file__), Path(__file__)])
        return f"jinja {MAGIC_NUMBER!r} {compiler} {bucket.key} {bucket.checksum}"


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(KERNELS),
    bytecode_cache=_BytecodeCache(),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_ENVIRONMENT.filters["in_c"] = _in_c
_ENVIRONMENT.filters["c_type"] = C_TYPES.__getitem__
