"""Packed weights are named after all that makes them, so that only equal ones are shared."""

import hashlib
import re
from collections.abc import Iterator

from autotune.plan import Program, compiler_options
from autotune.target import Target

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|\\\n", re.DOTALL)  # or a line's continuation
_BOUNDARY = re.compile(r"^[ \t]*#.*|[{};]", re.MULTILINE)
_DEFINED_NAME = re.compile(
    r"""\s*(?: \#\s*define\s+(\w+)
             | (?:FUNCTION | \w*KERNEL(?:\([^()]*\))? | __attribute__\(\(\w+\)\))
               [\w\s*]*? \b([a-zA-Z]\w*)\(
             | TABLE[\w\s]*?(\w+)\[
             | typedef\s+(?:struct|union)\s*\{.*\}\s*(\w+);\Z )""",
    re.VERBOSE | re.DOTALL,
)


def packed_names(program: Program, target: Target, weight: str) -> dict[str, str]:
    """Return a name for each of the program's constants, given the name of the weight."""
    source = source_of(program.source, {launch.kernel for launch in program.packing})
    options = compiler_options(program.source)
    made_by = f"{weight} {target!r} {options} {program.packing} {program.constants} {source}"
    return {name: digest(f"{name} {made_by}".encode()) for name in program.constants}


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def source_of(source: str, kernels: set[str]) -> str:
    """Return the source without the definitions that these kernels cannot reach.

    The rest changes with the data's shape and the epilogue, and would keep a model's sizes from
    sharing their weights. Text that is not recognised as a definition is kept.
    """
    items = [(_defined_name(text), text) for text in _items(_COMMENT.sub(" ", source))]
    reached: set[str | None] = set()
    new: set[str | None] = {None, *kernels}
    while new:
        reached |= new
        new = {word for name, text in items if name in new for word in re.findall(r"\w+", text)}
        new -= reached
    kept = "\n".join(text.strip() for name, text in items if name in reached)
    return source if "##" in kept else kept  # pasting can make any name


def _items(code: str) -> Iterator[str]:
    """Yield each directive, and each declaration or function at the top level."""
    start = depth = 0
    for boundary in _BOUNDARY.finditer(code):
        mark = boundary[0]
        depth += (mark == "{") - (mark == "}")
        is_directive, text = mark not in "{};", code[start : boundary.end()]
        if is_directive and text.strip() != mark.strip():
            if _defined_name(mark):  # a macro outlives the function that defines it
                yield mark
        elif not depth and (mark != "}" or text.partition("{")[0].rstrip().endswith(")")):
            yield text
            start = boundary.end()
    yield code[start:]


def _defined_name(item: str) -> str | None:
    found = _DEFINED_NAME.match(item)
    return found and next(filter(None, found.groups()))
