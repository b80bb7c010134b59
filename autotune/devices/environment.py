"""Some libraries read their settings only from the environment, once, as they start."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defaulted(name: str, value: str) -> Iterator[None]:
    """Set a variable for a moment, unless the user has set it."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
