import importlib.util
import os

# With CI set, a missing Triton fails rather than skips.
if not all(map(importlib.util.find_spec, ("torch", "triton"))) and not os.environ.get("CI"):
    collect_ignore_glob = ["*.py"]
