"""Rendered source is wrapped for people to read. Only its white space changes."""

import textwrap
from itertools import pairwise

_WIDTH = 100


def wrapped(source: str) -> str:
    """Break the long lines, and keep one blank line of each run."""
    pairs = pairwise(["", *source.lstrip().splitlines()])
    lines = (
        _wrapped(line.rstrip(), before.endswith("\\"))
        for before, line in pairs
        if line.strip() or before.strip()
    )
    return "".join(line + "\n" for line in lines)


def _wrapped(line: str, continues_macro: bool) -> str:
    code, slashes, comment = line.partition("//")
    is_directive = code.lstrip().startswith("#")
    if len(code) <= _WIDTH or '"' in code or (is_directive and not code.startswith("#define")):
        return line
    indent = " " * (len(code) - len(code.lstrip()) + 8)
    options = {"break_long_words": False, "break_on_hyphens": False}
    pieces = textwrap.wrap(code, _WIDTH - 2, subsequent_indent=indent, **options)  # type: ignore[arg-type]
    joint = " \\\n" if is_directive or continues_macro else "\n"
    return joint.join(pieces) + (f"  //{comment}" if slashes else "")
