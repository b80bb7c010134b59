"""This module writes one search's records as T4, the results format of Kernel Tuner and KTT."""

import json
from datetime import UTC, datetime
from typing import Any

from autotune.records.ranking import standings
from autotune.records.record import ErrorNumber, Record

_INVALIDITY = {
    ErrorNumber.NONE: "correct",
    ErrorNumber.INVALID_CONFIG: "constraints",
    ErrorNumber.HOST_COMPILE: "compile",
    ErrorNumber.DEVICE_COMPILE: "compile",
    ErrorNumber.WRONG_ANSWER: "correctness",
    ErrorNumber.BUILD_TIMEOUT: "timeout",
    ErrorNumber.RUN_TIMEOUT: "timeout",
}
# Kernel Tuner writes these words in the place of a failure's time.
_FAILURES = {"constraints": "InvalidConfig", "compile": "CompilationFailedConfig"}


def results(records: list[Record]) -> dict[str, Any]:
    """Return each config once, in the order of the trials, with the time that now stands."""
    standing = {record.config_key: record for record in standings(records)}
    trials: dict[str, Record] = {}
    for record in sorted(records, key=lambda record: record.timestamp):
        trials.setdefault(record.config_key, record)
    has_templates = len({record.template for record in records}) > 1
    return {
        "schema_version": "1.0.0",
        "metadata": {"timeunit": "milliseconds"},
        "results": [_result(trials[key], standing[key], has_templates) for key in trials],
    }


def _result(trial: Record, standing: Record, has_templates: bool) -> dict[str, Any]:
    invalidity, time = _INVALIDITY.get(standing.error, "runtime"), 1000 * standing.seconds
    failure = _FAILURES.get(invalidity, "RuntimeFailedConfig")
    return {
        "timestamp": str(datetime.fromtimestamp(trial.timestamp, UTC)),
        "configuration": ({"template": trial.template} if has_templates else {}) | trial.config,
        "times": {"runtimes": [] if standing.error else [time]},
        "invalidity": invalidity,
        "correctness": int(not standing.error),
        "measurements": [
            {"name": "time", "value": failure if standing.error else time, "unit": "ms"}
        ],
        "objectives": ["time"],
    }


def is_results(text: bytes) -> bool:
    try:
        return {"results", "schema_version"} <= set(json.loads(text).keys())
    except (ValueError, AttributeError, RecursionError):
        return False
