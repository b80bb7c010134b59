"""This module fits XGBoost's trees. XGBoost is imported late, because that takes a second."""

from collections.abc import Callable
from typing import Any

from autotune.tensor import Array

Predictor = Callable[[Array], Array]

# XGBoost gets one thread, since the other cores may be timing a kernel.
_COMMON = {"nthread": 1, "eta": 0.2, "subsample": 0.8, "colsample_bylevel": 0.4}
_FEW_ROWS = {"tree_method": "exact", "max_depth": 4}
_MANY_ROWS = {"tree_method": "hist", "max_bin": 32, "max_depth": 7}


def fit_trees(rows: Array, values: Array, seed: int) -> Predictor:
    """Fit trees, and return a function that predicts a value for each row."""
    import xgboost

    shape, rounds = (_FEW_ROWS, 24) if len(rows) <= 300 else (_MANY_ROWS, 50)
    parameters: dict[str, Any] = {**_COMMON, **shape, "seed": seed}
    booster = xgboost.train(parameters, xgboost.DMatrix(rows, values, nthread=1), rounds)
    predict: Predictor = booster.inplace_predict
    return predict
