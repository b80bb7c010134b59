"""GEMMs read and write int8, so a uint8 tensor is kept as the int8 that is 128 less."""

from collections.abc import Callable

from autotune.graph.builder import Builder
from autotune.view import View


def as_signed(b: Builder, x: View) -> View:
    """Return bytes as int8. A uint8 that was made from an int8 is replaced by that one."""
    if x.dtype == "int8":
        return x
    if x.buffer in b.network.signed:
        return x._replace(buffer=b.network.signed[x.buffer], dtype="int8")
    return b.apply("flip", x, dtype="int8")


def as_unsigned(b: Builder, x: View) -> View:
    result = b.apply("flip", x, dtype="uint8")
    if result == x._replace(buffer=result.buffer, dtype="uint8"):  # They lie in the same order.
        b.network.signed[result.buffer] = x.buffer
    return result


def selected(b: Builder, select: Callable[..., View], *views: View) -> View:
    """Have `select` copy some of the elements, in int8 if that is how they were made."""
    if not all(view.buffer in b.network.signed for view in views):
        return select(*views)
    return as_unsigned(b, select(*(as_signed(b, view) for view in views)))
