"""This module checks the samples on which `tolerance=` measures a model's error."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from autotune.errors import Error, unknown
from autotune.graph.packing import digest
from autotune.runtime import arrays
from autotune.runtime.signature import Signature
from autotune.tensor import Array, Tensor

Sample = dict[str, Array]

FEWEST = 2  # One is searched on, and one is kept aside.
NEEDS_REAL = (
    f"a tolerance needs {FEWEST} or more real inputs of the model as samples, since made-up "
    "ones give other errors"
)


def labelled(given: Any) -> dict[str, Any]:
    """Name each of a caller's samples, for messages. An iterator is read here, once."""
    is_one = isinstance(given, Mapping | str | bytes) or hasattr(given, "shape")
    if is_one or not isinstance(given, Iterable):
        raise Error(f'samples takes a list such as [{{"x": x}}, ...], not {type(given).__name__}')
    # An iterator may fill the same arrays again for each sample.
    return {f"samples[{number}]": _copied(each) for number, each in enumerate(given)}


def distinct(given: Mapping[str, Any], signature: Signature) -> dict[str, Sample]:
    """Return the samples by their digests and in that order, which is as good as random."""
    found = {}
    for label, each in given.items():
        try:
            sample = _checked(each, signature)
        except Error as error:
            raise Error(f"{label}: {error}") from None
        parts = (f"{x.shape} {digest(x.tobytes())}" for x in sample.values())
        found[digest(" ".join(parts).encode())] = sample
    if len(found) < FEWEST:
        repeats = f", but only {len(found)} different" if len(found) < len(given) else ""
        raise Error(f"{NEEDS_REAL}; it was given {len(given)}{repeats}")
    if sum(map(_varies, found.values())) < FEWEST:
        raise Error(f"{NEEDS_REAL}; these are filled with one value, such as zero")
    return dict(sorted(found.items()))


def _copied(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return {name: _copied(each) for name, each in sample.items()}
    if isinstance(sample, tuple | list):
        return [*map(_copied, sample)]
    return arrays.as_numpy("a sample", sample).copy() if hasattr(sample, "shape") else sample


def _checked(given: Any, signature: Signature) -> Sample:
    """A sample holds the inputs as a call takes them: by name, in order, or alone."""
    names = list(signature.shapes)
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list) else [given]
        if len(listed) != len(names):
            raise Error(f"the model takes ({', '.join(names)}), but this holds {len(listed)}")
        given = dict(zip(names, listed, strict=True))
    if strangers := given.keys() - {*names}:
        raise unknown("input", min(map(str, strangers)), names)
    if missing := [name for name in names if name not in given]:
        raise Error(f"it lacks the input {missing[0]!r}")
    sample = {name: arrays.contiguous(arrays.as_numpy(name, given[name])) for name in names}
    signature.sizes({name: array.shape for name, array in sample.items()})
    for name, array in sample.items():
        tensor = Tensor(array.shape, signature.dtypes[name])
        arrays.checked(name, array, tensor)
        if tensor.is_float and np.isnan(array).any():
            raise Error(f"{name} holds NaN, which hides any error")
    return sample


def _varies(sample: Sample) -> bool:
    """A model may take single values, as a decoder takes a token, and then only zeros tell."""
    if large := [each for each in sample.values() if each.size > 1]:
        return any(each.min() != each.max() for each in large)
    return any(each.any() for each in sample.values())
