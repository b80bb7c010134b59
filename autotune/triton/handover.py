"""This module hands a recorded config to `torch.compile`.

Dynamo never calls an autotuner. It traces its `early_config_prune`, and Inductor then times the
configs that are left. So everything here but `shortlist` must be traceable.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Pairs = tuple[tuple[str, Any], ...]
# Given a key's values and dtypes, it ranks the configs by number, and says how many to keep.
Shortlist = Callable[[Pairs, Pairs], tuple[tuple[int, ...], int]]


def pruner(
    shortlist: Shortlist,
    keys: Sequence[str],
    early_config_prune: Callable[..., Any] | None,
    perf_model: Callable[..., float] | None,
    top_k: float,
) -> Callable[..., list[Any]]:
    """Return an `early_config_prune` that does the user's pruning, and then keeps the shortlist."""

    def look_up(values: Pairs, dtypes: Pairs) -> tuple[tuple[int, ...], int]:
        return shortlist(values, dtypes)

    # This is all that `torch.compiler.assume_constant_result` does, which takes seconds to import.
    look_up._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def prune(configs: list[Any], named_args: dict[str, Any], /, **kwargs: Any) -> list[Any]:
        from torch.fx.experimental.symbolic_shapes import has_static_value

        arguments = {**named_args, **kwargs}
        values = []
        for name in keys:
            if name in arguments:
                value = arguments[name]
                # A dynamic size is left out, since to read it would compile for each size.
                is_number = isinstance(value, (int, float))
                if has_static_value(value) if is_number else value is None or type(value) is str:
                    values.append((name, value))
        dtypes = [(n, value.dtype) for n, value in arguments.items() if isinstance(value, Tensor)]
        numbers, count = look_up(tuple(values), tuple(dtypes))
        ranked = [configs[number] for number in numbers]
        if early_config_prune is None and perf_model is None:
            return ranked[:count]

        kept = early_config_prune(configs, named_args, **kwargs) if early_config_prune else configs
        if perf_model is not None:
            most = max(1, int(len(kept) * top_k)) if isinstance(top_k, float) else top_k
            times = [float(perf_model(**arguments, **config.all_kwargs())) for config in kept]
            kept = [kept[n] for _, n in sorted([(time, n) for n, time in enumerate(times)])[:most]]
        allowed = [config.all_kwargs() for config in kept]
        return ([config for config in ranked if config.all_kwargs() in allowed] or kept)[:count]

    return prune
