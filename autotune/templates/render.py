"""A plan's source text, from its file under kernels/."""

import marshal
import re
from importlib.util import MAGIC_NUMBER
from pathlib import Path

import jinja2
from jinja2.bccache import Bucket

from autotune import disk_cache
from autotune.ops.functions import FUNCTIONS, VARIABLES, Operation
from autotune.paths import KERNELS
from autotune.plan import Plan
from autotune.target import Target

_C_TYPES = {"float32": "float", "int32": "int", "int8": "signed char"}


def render(plan: Plan, target: Target) -> str:
    """Besides the plan's variables, a file sees `target` and `dialect`: cuda, hip or opencl."""
    file = _ENVIRONMENT.get_template(plan.file)
    return file.render(plan.variables, target=target, dialect=target.kind.attribute("dialect"))


def _in_c(step: Operation, float_type: str) -> str:
    """Write a step as an expression in C. A tensor NAME has been loaded into NAME_value."""

    def spelled(operand: str | float) -> str:
        if not isinstance(operand, str):
            return f"({float_type})({operand!r}f)"
        return operand if re.fullmatch(r"x|v\d+", operand) else f"{operand}_value"

    operands = dict(zip("xyz", map(spelled, step.operands), strict=False))
    return VARIABLES.sub(lambda name: operands[name[0]], FUNCTIONS[step.function].c)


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
_ENVIRONMENT.filters["c_type"] = _C_TYPES.__getitem__
