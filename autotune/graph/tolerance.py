"""`tolerance=` becomes a choice for each layer, which the cache keeps."""

import json
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from autotune import devices
from autotune.disk_cache import stamp
from autotune.errors import Error
from autotune.graph import layer_search, samples
from autotune.graph.compiler import Compiler, Shapes
from autotune.graph.numerics import Numerics
from autotune.graph.packing import digest
from autotune.runtime.choice import Choice

if TYPE_CHECKING:
    from autotune.graph.trials import Trials

_ASIDE = 4  # One sample in so many takes no part in the search.
# Other kernels round differently. That may use this much of the margin before a choice is dropped.
_SLACK = 1.15


def resolved(compiler: Compiler, specialised: Shapes) -> Numerics:
    """Return the compiler's numerics, with the layers that its tolerance allows, if it has one.

    The first choice for a model and its samples is kept while it holds, so that `compile` asks for
    the workloads that `tune` has tuned. It is measured again for other logs and shapes.
    """
    numerics, linker = compiler.numerics, compiler.linker
    if (tolerance := numerics.tolerance) is None or numerics.choice:
        return numerics
    given = samples.distinct(numerics.samples, compiler.signature)
    if not linker.info:
        raise Error(
            f"a tolerance is met by running the model, and no device here is {linker.target}"
        )
    devices.require_device(linker.target, linker.info.id)
    everything = range(len(given))
    split = len(given) - max(len(given) // _ASIDE, 1)
    searched, aside = everything[:split], everything[split:]

    @cache
    def trials() -> "Trials":
        from autotune.graph.trials import Trials  # A choice that is cached needs no onnx.

        return Trials(compiler, list(given.values()), specialised)

    def measured(layers: dict[str, str], *, must_gain: bool) -> str:
        seconds, float32_seconds, is_faster = trials().seconds(layers)
        if must_gain and not is_faster:
            layers, seconds = {}, float32_seconds
        errors = [max(trials().errors(layers, each)) for each in (everything, aside)]
        return json.dumps([tolerance, layers, len(given), *errors, seconds, float32_seconds])

    def new_choice() -> str:
        from autotune.graph.trials import OPTIONS

        gains = {option: trials().gains(option) for option in OPTIONS}
        layers = layer_search.search(trials(), gains, tolerance, searched, everything)
        return measured(layers, must_gain=True)

    def current_choice() -> str:
        first = str(compiler.cached(key, new_choice, is_text=True))
        if trials.cache_info().currsize:  # It has only now been made.
            return first
        layers = Choice(*json.loads(first)).layers
        errors = trials().errors(layers, everything)
        if max(*errors, layer_search.predicted(errors) / _SLACK) > tolerance:
            return new_choice()
        return measured(layers, must_gain=False)

    key = (
        f"choice {tolerance} {numerics.precision} {linker.target} {digest(''.join(given).encode())}"
    )
    logs = [(each.origin, stamp(each.files)) for each in linker.sources]
    whole_key = f"{key} {sorted(specialised.items())} {logs}"
    found = compiler.cached(whole_key, current_choice, is_text=True)
    choice = Choice(*json.loads(str(found)))
    return replace(numerics, layers=choice.layers, choice=choice, samples={})
