"""Rendered source as a person would have written it. Its meaning does not change."""

import re
import textwrap
from itertools import pairwise

_WIDTH = 100
# A term of zero goes only where the next token binds no tighter than the sum does.
_IDENTITIES = re.compile(r" [*/] 1(?![\w.])| [+-] 0(?=[),;\]]| [-+<>=&|?:]|$)", re.MULTILINE)
_BLANK_LINES = re.compile(r"\n\s*\n")


def tidied(source: str) -> str:
    source = _BLANK_LINES.sub("\n\n", _IDENTITIES.sub("", source)).lstrip()
    pairs = pairwise(["", *source.splitlines()])
    return "".join(_wrapped(line, before.endswith("\\")) + "\n" for before, line in pairs)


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
