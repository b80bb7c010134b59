"""This module changes logs so that neither a crash nor another process can lose a record."""

import fcntl
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from autotune import overwriting
from autotune.errors import Error
from autotune.records.log import MAX_LINE_BYTES, opened, parse_line, report, scan

UNREADABLE = b"# unreadable: "
_OPENING = b'{"input": ["'
# A target, a template and its arguments begin a record, be it damaged or of a later release.
_RECORD = re.compile(rb'\{"(input|i)": \["[^"]*", "[^"]*", \[')
_BINARY = re.compile("[\0\ufffd]")

appends = 0  # Whatever remembers a lookup compares this, to learn that the process has tuned since.


def append(path: Path, lines: Iterable[str]) -> None:
    """Add lines in one write. With none, this only proves that the log can be written."""
    global appends
    with _locked(path) as file:
        if text := "".join(f"{line}\n" for line in lines):
            _end_last_line(file)
            file.write(text.encode())
        else:
            overwriting.require_kind(path, "a tuning log", _is_log)
    appends += 1


def rewrite(path: Path, make_lines: Callable[[], list[bytes]]) -> list[bytes]:
    """Replace a log all at once, and return its lines. `make_lines` may read that very log."""
    path = path.resolve()
    existed = path.exists()
    with _locked(path):
        try:
            overwriting.require_kind(path, "a tuning log", _is_log)
            lines = make_lines()
            with _replacement(path) as new:
                new.writelines(line + b"\n" for line in lines)
        except BaseException:
            if not existed:
                path.unlink()
            raise
    return lines


def merged_lines(paths: Iterable[Path]) -> list[bytes]:
    """Return every record and comment once. A line that cannot be read becomes a comment."""
    lines: dict[bytes, None] = {}
    for path in paths:
        problems = []
        with opened(path) as file:
            for line in scan(file, path):
                if len(line.data) > MAX_LINE_BYTES:
                    raise Error(f"{line.problem}; remove it, since merging would cut it short")
                lines |= dict.fromkeys(record.text.encode() for record in line.records)
                text = line.data.removeprefix(b"\xef\xbb\xbf").strip()
                if line.problem:
                    problems.append(line.problem)
                    lines[UNREADABLE + text] = None
                elif text.startswith(b"#"):
                    lines[text] = None
        report(problems)
    return list(lines)


def _is_log(path: Path) -> bool:
    """Return whether a file is a log. This is strict, since a model may quote a record."""
    has_only_comments = True
    with opened(path) as file:
        for line in scan(file, path):
            text = line.data.removeprefix(b"\xef\xbb\xbf").strip()
            is_torn = text and not line.data.endswith((b"\n", b"}"))
            if line.records or _RECORD.match(text):
                return True
            if is_torn and _OPENING.startswith(text[: len(_OPENING)]):
                return has_only_comments
            if line.problem or _BINARY.search(line.data.decode(errors="replace")):
                has_only_comments = False
    return has_only_comments


@contextmanager
def _replacement(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces the locked one once it is complete.

    Where the system allows, it has no name until then, so that a kill leaves nothing behind.
    Elsewhere it always has the same name, so that the next rewrite removes it.
    """
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    try:
        unnamed = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY)
    except (AttributeError, OSError):
        unnamed = None
    try:
        with draft.open("xb") if unnamed is None else os.fdopen(unnamed, "wb") as new:
            os.fchmod(new.fileno(), path.stat().st_mode)
            yield new
            new.flush()
            os.fsync(new.fileno())
            if unnamed is not None:  # Passing src_dir_fd makes Python follow the link.
                os.link(f"/proc/self/fd/{unnamed}", draft, src_dir_fd=unnamed)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            with path.open("a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                # While we waited, a merge may have put another file in its place.
                if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    yield file
                    return
    except OSError as error:
        raise Error(f"cannot write the log {path}: {error.strerror or error}") from None


def _end_last_line(file: BinaryIO) -> None:
    """Finish a last line that has no newline. One that a crash tore becomes a comment."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - MAX_LINE_BYTES))
    if last := file.read().rpartition(b"\n")[2]:
        records, problem = parse_line(last, "")
        if problem and not records and len(last) < MAX_LINE_BYTES:
            file.truncate(size - len(last))
            file.write(b"# torn: " + last)
        file.write(b"\n")
