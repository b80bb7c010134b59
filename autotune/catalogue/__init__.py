"""The catalogue turns data into workloads: a flag, a log's record or a line of a suite file."""

from autotune.catalogue.operators import OPERATORS, from_json, given_arguments, operator

__all__ = ["OPERATORS", "from_json", "given_arguments", "operator"]
