"""A target is written as `kind -option=value ...`, or as JSON."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from autotune.errors import Error

MAX_CHARACTERS = 4096


def parse(text: str) -> dict[str, Any]:
    """Return the kind and options as written. Values stay text, and a flag with none is True."""
    if len(text) > MAX_CHARACTERS:
        raise Error(f"a target can have at most {MAX_CHARACTERS} characters")
    try:
        if text.lstrip().startswith("{"):
            return dict(json.loads(text, object_pairs_hook=_without_duplicates))
        kind, *tokens = shlex.split(text) or [""]
    except (ValueError, RecursionError) as error:
        raise Error(f"cannot read the target {text!r}: {error}") from None
    pairs: list[tuple[str, Any]] = [("kind", kind)]
    while tokens:
        token = tokens.pop(0)
        name, equals, value = token.lstrip("-").partition("=")
        if not token.startswith("-") or not name or (equals and not value):
            raise Error(f"expected -option=value in the target {text!r}, not {token!r}")
        if not equals and tokens and not tokens[0].startswith("-"):
            value = tokens.pop(0)
        pairs.append((name, value or True))
    return _without_duplicates(pairs)


def write(kind: str, options: Mapping[str, Any]) -> str:
    """Return the canonical text: the kind, the keys, then the other options alphabetically."""
    names = sorted(options, key=lambda name: (name != "keys", name))
    return " ".join([kind, *(f"-{name}={shlex.quote(_text(options[name]))}" for name in names)])


def _text(value: Any) -> str:
    if isinstance(value, tuple) and value and all(_is_plain(item) for item in value):
        return ",".join(map(_text, value))
    if isinstance(value, tuple | dict):
        return json.dumps(value, default=str, sort_keys=True)
    return str(int(value) if isinstance(value, bool) else value)


def _is_plain(item: Any) -> bool:
    return isinstance(item, int | str) and not set(str(item)) & set(",[{")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in pairs:
        if name in options:
            raise Error(f"the target gives {name!r} twice")
        options[name] = value
    return options
