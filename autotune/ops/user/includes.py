"""This module writes a user's headers into their source.

The one text then stands for them all: in hashes and caches, on another machine, and in an export.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from autotune.errors import Error

MAX_CHARACTERS = 16 << 20
_MAX_DEPTH = 64
_COMMENT = r"//[^\n]*|/\*.*?\*/"
# Comments and strings are matched too, so that no directive is seen inside one.
_DIRECTIVE = re.compile(
    rf'^[ \t]*#[ \t]*(\w+)(?:[ \t]*("[^"\n]*"|<[^>\n]*>|once\b))?|{_COMMENT}|"(?:\\.|[^"\\\n])*"',
    re.MULTILINE | re.DOTALL,
)
_GUARDED = re.compile(r"\s*#\s*ifndef\s+(\w+)\s*#\s*define\s+\1\b(.*)#\s*endif\s*", re.DOTALL)

Branches = tuple[object, ...]  # of the conditionals around a line, outermost first


def read_source(path: Path) -> str:
    try:
        # Comments are often in some older encoding, and matter to no compiler.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise Error(f"cannot read the source {path}: {error.strerror}") from None
    if len(text) > MAX_CHARACTERS or "\0" in text:
        raise Error(f"{path} is no source: save it as UTF-8 text of at most 16 MB")
    return text


class Includer:
    """A quoted header is sought beside the file that names it, then in `folders`, then in
    `last_resorts`; one in angle brackets only in `folders`. Any other is left to the compiler."""

    def __init__(self, folders: Sequence[Path], last_resorts: Sequence[Path]) -> None:
        self._folders, self._last_resorts = folders, last_resorts
        self.headers: dict[Path, str] = {}
        self._included: dict[Path, list[Branches]] = {}  # where each guarded header already is
        self._room = MAX_CHARACTERS

    def expanded(
        self, text: str, name: str, folder: Path | None, outer: Branches = (), depth: int = 0
    ) -> str:
        self._room -= len(text)
        if self._room < 0 or depth > _MAX_DEPTH:
            raise Error(f"with its headers the source passes 16 MB, or {name} includes itself")
        branches, guards = list[object](), int(_has_guard(text))

        def replaced(piece: re.Match[str]) -> str:
            word, argument = piece[1], piece[2] or ""
            is_resumed = False
            if word in ("elif", "else", "endif") and branches:
                is_resumed = word != "elif" and bool(self.headers)  # a skipped #line is lost
                branches.pop()
            if word in ("if", "ifdef", "ifndef", "elif", "else"):
                branches.append(object())
            written = "" if (word, argument) == ("pragma", "once") and depth else piece[0]
            if word == "include" and (path := self._found(argument, folder)):
                here = (*outer, *branches[guards:])
                written, is_resumed = self._header(path, argument[1:-1], here, depth + 1), True
            if not is_resumed:
                return written
            line = text.count("\n", 0, piece.start()) + 1
            return f"{written}\n{line_directive(line, name)}"

        return _DIRECTIVE.sub(replaced, text)

    def _found(self, argument: str, beside: Path | None) -> Path | None:
        is_quoted = argument.startswith('"')
        folders = [beside, *self._folders, *self._last_resorts] if is_quoted else self._folders
        paths = (folder / argument[1:-1] for folder in folders if folder)
        return next(filter(Path.is_file, paths), None)

    def _header(self, path: Path, name: str, here: Branches, depth: int) -> str:
        folder, path = path.parent, path.resolve()
        if path not in self.headers:
            self.headers[path] = read_source(path)
        text = self.headers[path]
        is_once = ("pragma", "once") in _DIRECTIVE.findall(text)
        if is_once or _has_guard(text):
            earlier = self._included.setdefault(path, [])
            if any(here[: len(branches)] == branches for branches in earlier):
                return ""  # wherever this line is compiled, so was an earlier one
            earlier.append(here)
        body = line_directive(1, name) + self.expanded(text, name, folder, here, depth) + "\n"
        guard = f"AUTOTUNE_ONCE_{list(self.headers).index(path)}"
        return f"#ifndef {guard}\n#define {guard}\n{body}#endif" if is_once else body


def line_directive(number: int, name: str) -> str:
    """This directive makes the compiler's messages name the user's own file and line."""
    plain = re.sub(r"[^A-Za-z0-9_./ -]", "_", name)
    return f'#line {number} "{plain}"\n'


def _has_guard(text: str) -> bool:
    """Return whether one `#ifndef` encloses the whole text."""
    if not (guarded := _GUARDED.fullmatch(re.sub(_COMMENT, " ", text, flags=re.DOTALL))):
        return False
    depth = 0
    for word, _ in _DIRECTIVE.findall(guarded[2]):
        if not depth and word in ("elif", "else", "endif"):
            return False
        depth += word.startswith("if") - (word == "endif")
    return True
