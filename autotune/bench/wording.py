"""These functions format figures alike for the terminal, the summary and the site."""

import math
from datetime import datetime

from autotune.bench.results import GroupMean, Machine


def ratio(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}×"


def rounded_ratio(value: float | None) -> str:
    """Format a ratio to publish. Only two digits come out the same from one day to the next."""
    if value is None:
        return "none"
    rounded = float(f"{value:.2g}")
    return f"{rounded:.{max(0, 1 - math.floor(math.log10(rounded)))}f}×"


def change(logarithm: float) -> str:
    """Format a change of time, given as a logarithm. "+20%" means slower."""
    return f"{math.expm1(logarithm):+.0%}".replace("-", "−")


def share(of_peak: tuple[float, str] | None) -> str:
    return f"{of_peak[0]:.0%} of {of_peak[1]}" if of_peak else ""


def flops(per_second: float) -> str:
    return f"{per_second / 1e9:.0f} GFLOP/s"


def bandwidth(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.1f} GB/s"


def counted(mean: GroupMean) -> str:
    return f"{mean.counted} of {mean.rows}"


def machine(device: Machine) -> str:
    units = "cores" if device.is_cpu else "units"
    return f"{device.name}, {device.compute_units} {units}, {device.runtime} {device.driver}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def moment(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M} UTC"
