"""A short header for the PoCL of `pocl-binary-distribution`.

For each kernel, that PoCL parses some 15,000 declarations of built-in functions, which can take
longer than all the rest. So its header is switched off, and a source brings along the declarations
of just the names that it mentions.
"""

import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from autotune import disk_cache

_PATH = "pocl_binary_distribution/.libs/share/pocl/include/opencl-c.h"
_GUARD = "_OPENCL_H_"
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_DECLARATION = re.compile(r"^[\w *]*\b__ovld\b[\w\s*]*?(\w+) *\([^;#()]*\);", re.MULTILINE)
_HIDES_NAMES = re.compile(r"##|#\s*include|\w\\\s*\n\w")  # by pasting, including or splicing


def abridged(source: str) -> tuple[str, list[str]]:
    """Return a source and build options that mean what `source` does."""
    if _HIDES_NAMES.search(source):
        return source, []
    # Cutting it takes longer than a cached build. The wheel is pinned, so its header is fixed.
    key = f"the short header by {disk_cache.stamp([Path(__file__)])} of {source}"
    if not (header := disk_cache.get(key)):
        words = set(re.findall(r"\w+", source))
        header = "".join(text for name, text in _pieces() if name is None or name in words).encode()
        disk_cache.put(key, header)
    return f"#undef {_GUARD}\n{header.decode()}\n#line 1\n{source}", [f"-D{_GUARD}"]


@cache
def _pieces() -> list[tuple[str | None, str]]:
    """Split the header into its declarations, with their names, and what lies between them."""
    path = Path(str(distribution("pocl-binary-distribution").locate_file(_PATH)))
    header = _COMMENT.sub("", path.read_text(encoding="utf-8"))
    header = header.replace('#include "opencl-c-base.h"', "")  # PoCL still reads that
    pieces: list[tuple[str | None, str]] = []
    end = 0
    for declaration in _DECLARATION.finditer(header):
        if between := header[end : declaration.start()].strip():
            pieces.append((None, f"\n{between}\n"))
        pieces.append((declaration[1], declaration[0]))
        end = declaration.end()
    return [*pieces, (None, f"{header[end:]}\n#pragma OPENCL EXTENSION all : disable")]
