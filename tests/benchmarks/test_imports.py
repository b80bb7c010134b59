"""Most benchmarks take too long for CI, so nothing else notices when a name that they use moves."""

import ast
import importlib
import importlib.util

import pytest

from tests.support import ROOT, require


@pytest.mark.slow
def test_every_name_that_a_benchmark_imports_from_autotune_exists():
    require(importlib.util.find_spec("torch"), "PyTorch")
    wanted = [
        (path.name, node.module, alias.name)
        for path in (ROOT / "benchmarks").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "autotune"
        for alias in node.names
    ]
    assert wanted
    assert [each for each in wanted if not exists(*each[1:])] == []


def exists(module, name):
    imported = importlib.import_module(module)
    is_package = hasattr(imported, "__path__")
    return hasattr(imported, name) or (is_package and importlib.util.find_spec(f"{module}.{name}"))
