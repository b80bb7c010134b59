"""An image is a compiled program as a saved model stores it. docs/shipping.md lists its parts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Facts = Mapping[str, Any]


class Image(NamedTuple):
    files: Mapping[str, bytes]
    facts: Facts  # what the code needs of a device and how it is called, in JSON's types
