"""Times come from `timer=`, so that a search's winner is known."""

import functools
import json
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

import autotune
from autotune import Error, Target, devices, read_log, tunable
from autotune.bench.compare import function_comparison
from autotune.dispatch import log_sources
from autotune.measure import worker
from autotune.records import ErrorNumber
from autotune.templates import templates_for
from tests import cuda_standin
from tests.manual import write_examples
from tests.support import ROOT, require

X = np.arange(64.0)


def tune(workload, **options):
    return autotune.tune(workload, tuner="grid", **options)


def defined(source):
    """Define a function as a notebook does, with no file."""
    exec(source, names := {"__name__": "__main__", "np": np, "tunable": tunable})
    return names["f"]


def run(script, *arguments):
    command = [sys.executable, script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=script.parent)


@tunable(knobs={"k": [1, 2]})
def doubled(x, *, k):
    return 2 * x


NOTEBOOK = """
SCALE = 2
def helper(x):
    return SCALE * x
@tunable(
    knobs={"tile": [None, (2, 4)], "fast": [False, True], "dtype": [np.float64, np.longdouble]},
    timer=lambda call, k: 1 + (k["tile"] is None) + (not k["fast"]) + (k["dtype"] is np.float64),
)
def f(x, *, tile, fast, dtype):
    return np.negative(helper(x))
"""


@pytest.mark.slow
def test_a_call_is_default_then_tuned_or_adapted_and_an_edit_is_tuned_afresh(home, cli):
    f, best = defined(NOTEBOOK), {"tile": (2, 4), "fast": True, "dtype": np.longdouble}
    assert (f.config(X).origin, f.config(X)["tile"]) == ("default", None)
    assert not home.exists()
    result = tune(f.workload(X))
    assert result.best.seconds == 1
    with Target("cuda"):
        assert (f.config(X), f.config(X).origin, f.config(x=X).origin) == (best, "tuned", "tuned")
    assert (f.config(X[:9]), f.config(X[:9]).origin) == (best, "adapted")
    assert f.config(X.astype(int)).origin == "default"
    assert f.config(X, fast=False) == best | {"fast": False}
    built = autotune.build(f.workload(X), require="tuned")
    assert built.config == best and (built(X) == -2 * X).all()
    assert len(tune(f.workload(X)).records) == len(result.records)

    # A reader needs no function, and AutoTVM hashes a task's arguments, so they hold no dict.
    assert "f(x=float64[64])" in cli("logs", "best", "--operator", "f")[1]
    line = json.loads((home / "tuned.log").read_text().splitlines()[-1])
    assert line["input"][1:] == ["function", ["f", ["TENSOR", [64], "float64"]], {}]
    assert read_log(home / "tuned.log")[-1].config == result.records[-1].config

    edited = defined(NOTEBOOK.replace("(not k[", "(k["))
    assert edited.config(X).is_stale and not f.config(X).is_stale
    tune(edited.workload(X))
    assert (edited.config(X)["fast"], edited.config(X).is_stale) == (False, False)


@pytest.mark.parametrize(
    ("old", "new", "is_edit"),
    [
        ("    return np", '    """Words."""\n\n    # More.\n    return np', False),
        ("(helper(x))", "(\n        helper(x),\n    )", False),
        ("[False, True]", "[False, True, 7]", False),
        ("SCALE = 2", "import numpy as np\nSCALE = 2", False),
        ("np.negative", "np.positive", True),
        ("SCALE * x", "SCALE + x", True),
        ("SCALE = 2", "SCALE = 3", True),
        ("    timer=", "    tolerance=0.5, timer=", True),
    ],
)
def test_what_is_an_edit(old, new, is_edit):
    before, after = (defined(e).workload(X) for e in (NOTEBOOK, NOTEBOOK.replace(old, new)))
    assert before.key == after.key
    assert (before.code != after.code) == is_edit


def test_a_source_file_counts_and_state_does_not(tmp_path):
    source, calls, cache = tmp_path / "kernel.c", 0, {}

    @tunable(knobs={"k": [1]})
    def f(*, k):
        nonlocal calls
        calls, cache[k] = calls + 1, lambda: source.read_text()

    source.write_text("int a;")
    before = f.workload()
    f()
    assert (f.workload().key, f.workload().code) == (before.key, before.code)
    source.write_text("int b;")
    assert f.workload().code != before.code


def test_keys():
    def make(radius, **options):
        @tunable(knobs={"k": [1]}, **options)
        def f(x, scale=1, *, k):
            return radius

        return f

    f, label = make(3), "f(radius=3, x=float64[64], scale=1)"
    assert str(f.workload(X)) == str(f.workload(scale=np.int64(1), x=X + 1)) == label
    others = [
        (X[1:],),
        (X, 2),
        (X, True),
        (X, "a"),
        (X, np.nan),
        ((X, X),),
        ([1, 2],),
        (X, X.dtype),
    ]
    assert (
        len({f.workload(*each).key for each in [(X,), *others]} | {make(4).workload(X).key}) == 10
    )
    assert all(f(*each) == 3 for each in others)
    assert f.workload([1, 2]).key == f.workload([3, 4]).key
    for key in ["x"], lambda x, scale=1: x.shape:
        f = make(3, key=key)
        assert f.workload(X, 2).key == f.workload(X).key != f.workload(X[1:]).key


def test_a_key_may_name_what_follows_any_number_of_arguments():
    f = tunable(knobs={"k": [1]}, key=["xs", "scale"])(lambda *xs, scale=1, k: k)
    assert str(f.workload(2, 3)) == "<lambda>(xs[0]=2, xs[1]=3, scale=1)"


def test_a_captured_word_tells_closures_apart_but_is_not_logged():
    def make(word):
        return tunable(knobs={"k": [1]})(lambda k: word).workload()

    assert make("hunter2").key != make("hunter3").key
    assert "hunter" not in json.dumps(make("hunter2").to_json())


@pytest.mark.parametrize("error", [AttributeError, RuntimeError])
def test_an_array_that_only_might_be_on_a_gpu_is_on_the_host(error):
    class Anywhere:
        shape, dtype = (1,), "float32"

        @property
        def __cuda_array_interface__(self):
            raise error

    assert doubled.workload(Anywhere()).device == "python:0"


def test_an_edit_of_a_knobs_function_concerns_the_configs_that_have_it():
    source = """
def one(x): return x + 1
def other(x): return 1 + x
f = tunable(knobs={"way": [one, other]})(lambda x, way: way(x))
"""

    def digests(text):
        [template] = templates_for(defined(text).workload(X), Target("llvm"))
        return [template.program({"way": way}).digest for way in ("one", "other")]

    before, after = digests(source), digests(source.replace("1 + x", "2 + x"))
    assert before[0] == after[0] and before[1] != after[1]


def test_a_known_call_reads_no_log_and_obeys_restrict(monkeypatch):
    @tunable(knobs={"k": [8, 4, 1]}, restrict=lambda c, x: len(x) % c["k"] == 0, key=lambda x: 0)
    def f(x, *, k):
        return k

    assert [f(X), f(X[:12]), f(X[:7]), f(X, k=5)] == [8, 4, 1, 5]
    monkeypatch.setattr("autotune.dispatch.decorator.select", None)
    assert [f(X + 1), f(X[:12])] == [8, 4]


def test_a_workload_keeps_its_restriction_in_the_process_of_a_benchmark():
    f = tunable(knobs={"k": [8, 7]}, restrict=lambda c, x: len(x) % c["k"] == 0)(lambda x, k: x)
    restrict = pickle.loads(pickle.dumps(f.workload(X))).restrict
    assert (restrict({"k": 8}), restrict({"k": 7})) == (True, False)


def test_it_still_serves_as_a_function():
    class Filter:
        @tunable(knobs={"k": [3]})
        def apply(self, x, k):
            return k * x

    assert Filter().apply(2) == 6
    assert str(Filter().apply.workload(X)) == "Filter.apply(self=Filter, x=float64[64])"
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert tunable(knobs={"ndigits": [1]})(round)(0.26) == 0.3
    assert tunable(knobs={"k": [1]})(functools.partial(doubled.__wrapped__, 4))() == 8


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"knobs": {"k": []}}, "takes a list"),
        ({"knobs": {"k": "abc"}}, "takes a list"),
        ({"knobs": {"k": {1, 2}}}, "no first value"),
        ({"knobs": {"k": [1, True]}}, "could not tell"),
        ({"knobs": {"k": [lambda: 1, lambda: 2]}}, "could not tell"),
        ({"knobs": {"j": [1]}}, "must take the knob j"),
        ({"key": ["y"]}, "unknown argument"),
        ({"tolerance": -1}, "at least 0"),
        ({"reference": X}, "takes a function"),
        ({"flops": lambda: 1}, "flops= of"),
        ({"restrict": lambda k: k["j"]}, "restrict= of"),
    ],
)
def test_mistakes_are_named(options, hint):
    with pytest.raises(Error, match=hint):
        tunable(**{"knobs": {"k": [1]}} | options)(lambda x, k: x)(X)


@pytest.mark.slow
def test_a_crash_a_hang_and_an_exception_are_records(monkeypatch):
    monkeypatch.setattr(worker, "_COMPILE_GRACE", 1)
    modes = ["fine", "compiles", "raises", "exits", "wrong", "crashes", "hangs", "also fine"]

    @functools.cache
    def pause(mode):
        time.sleep({"compiles": 0.5, "hangs": 60}.get(mode, 0))

    @tunable(knobs={"mode": modes})
    def f(x, *, mode):
        pause(mode)
        {"raises": lambda: 1 / 0, "exits": sys.exit, "crashes": os.abort}.get(mode, int)()
        x += 1 + (mode == "wrong")

    x = X.copy()
    trials = {r.config["mode"]: r for r in tune(f.workload(x), timeout=0.4).records}
    assert (x == X).all()
    assert [trials[mode].error.label for mode in modes] == [
        *("none", "none", "runtime", "runtime", "wrong answer", "runtime", "run timeout", "none")
    ]
    assert "ZeroDivisionError" in trials["raises"].message
    assert trials["compiles"].seconds < 0.5


@pytest.mark.slow
def test_without_a_right_answer_only_the_failure_of_the_first_values_is_logged(home):
    f = tunable(knobs={"k": [0, 1]})(lambda x, k: 1 // k)
    with pytest.raises(Error, match=r"first values.*ZeroDivisionError"):
        tune(f.workload(X))
    with pytest.raises(Error, match=r"first values.*died"):
        tune(tunable(knobs={"k": [0, 1]})(lambda y, k: k or os.abort()).workload(X))
    with pytest.raises(Error, match="reference= failed"):
        tune(tunable(knobs={"k": [1]}, reference=lambda z: 1 // 0)(lambda z, k: z).workload(X))
    with pytest.raises(Error, match="copies of the arguments"):
        tune(f.workload(iter(each for each in X)))
    with pytest.raises(Error, match="tune it separately"):
        tune([f.workload(X), autotune.ops.softmax((2, 2))])
    logged = [(each.config, each.error) for each in read_log(home / "tuned.log")]
    assert logged == [({"k": 0}, ErrorNumber.RUNTIME)] * 2


@pytest.mark.slow
def test_a_function_that_cannot_bear_zeros_is_still_checked_and_benchmarked(monkeypatch):
    monkeypatch.setattr(worker, "_PROBE_SECONDS", 0.5)

    @tunable(knobs={"skip": [0, 1]})
    def f(x, out, *, skip):
        while not x.any():
            time.sleep(0.01)
        out[skip:] = x[skip:]

    workload = f.workload(X + 1, X + 1)
    assert "out[0] is 0" in tune(workload).records[1].message
    comparison = function_comparison(mock.Mock(), workload, None, log_sources(None))
    assert comparison.result.origin == "tuned"


LOADED = """
import ctypes, autotune
library = ctypes.CDLL(None)
@autotune.tunable(knobs={"k": [1, 2]}, timer=lambda call, k: 1 / k["k"])
def f(n, *, k):
    return library.abs(n)
if __name__ == "__main__":
    print(autotune.tune(f.workload(-3), tuner="grid").best.config)
"""


@pytest.mark.slow
def test_a_function_that_cannot_be_pickled_is_read_from_its_file(tmp_path):
    (script := tmp_path / "script.py").write_text(LOADED)
    assert run(script).stdout == "{'k': 2}\n"
    script.write_text(LOADED.replace('__name__ == "__main__"', "True").replace("-3", "-4"))
    assert "put its tuning under" in run(script).stderr
    with pytest.raises(Error, match="cannot be sent"):
        tune(defined(LOADED.partition("if __")[0]).workload(1))


@pytest.mark.slow
def test_the_manuals_first_example_and_commands(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(write_examples("functions.md", tmp_path))
    assert run(tmp_path / "sums.py").stdout == "tuned\nadapted\n"
    chosen = json.loads(cli("explain", "--custom", "sums.py:sample", "--json")[1])
    assert (chosen["origin"], chosen["stale"]) == ("tuned", False)
    page = (ROOT / "docs/functions.md").read_text().splitlines()
    said = {}
    for _, *words in (shlex.split(line) for line in page if line.startswith("autotune ")):
        status, said[words[0]], errors = cli(*words)
        assert status == 0, errors
    assert "8 trials" in said["tune"] and "8 configs" in said["space"]
    target = said["space"].splitlines()[0].removeprefix("target ")
    assert target == str(devices.discover("python")[0][0].target)
    assert "sums.log:" in said["explain"]
    assert "column_sums 4096x64" in said["bench"] and "tuned" in said["bench"]
    assert "trial 8" in "".join(e.read_text() for e in tmp_path.glob("site/**/*") if e.is_file())
    assert ".workload(...)" in cli("tune", "--custom", "sums.py:column_sums")[2]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "trials"), [("transpose", 9), ("dot", 6)])
def test_the_manuals_compiled_examples(name, trials, tmp_path, cli, home):
    require(find_spec("numba") and shutil.which("cc"), "Numba and cc")
    flag = f"{write_examples('functions.md', tmp_path)}/{name}.py:sample"
    status, out, errors = cli("tune", "--custom", flag, "--json", "--tuner", "grid")
    assert status == 0, errors
    assert json.loads(out)["results"][0]["trials"] == trials
    assert {record.error for record in read_log(home / "tuned.log")} == {ErrorNumber.NONE}


ON_A_GPU = """
import numpy as np, autotune
from unittest import mock
from autotune import devices
from autotune.measure.function_session import FunctionCase, FunctionSession
device = devices.open_device(devices.require_device("cuda", "cuda:1")[1])

@autotune.tunable(knobs={"count": [4, 3]}, timer=lambda call, config: 1)
def f(x, out, *, count):
    values = out.get()
    values[:count] = 2 * x.get()[:count]
    out.set(values)

x, out = device.to_device(np.ones(4, "f")), device.to_device(np.full(4, 2, "f"))
result = autotune.tune(f.workload(x, out), tuner="grid")
print(result.best.target.kind.name, f.config(x, out).origin, result.records[1].message)

by_events = autotune.tunable(knobs={"count": [4]})(f.__wrapped__)
session = FunctionSession(FunctionCase.of(by_events.workload(x, out)), "cuda:1")
session.expect()
session.check({"count": 4})
with mock.patch.object(device, "call", wraps=device.call) as driver:
    assert session.median({"count": 4}, 1) > 0
assert "cuEventElapsedTime" in [each.args[0] for each in driver.call_args_list]
"""


@pytest.mark.slow
def test_gpu_arrays_are_copied_and_timed_on_their_device():
    done = cuda_standin.python("-c", ON_A_GPU)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "cuda tuned 1 of 4 values are wrong: out[3] is 0, not 2\n", done.stderr
