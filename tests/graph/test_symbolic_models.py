"""A model with symbolic dimensions is compiled once, and takes any size."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import autotune
from autotune import Error
from autotune.graph.source import Source
from autotune.measure.mismatch import disagreement
from tests.graph import networks
from tests.graph.networks import expected, inputs_for, model
from tests.support import CPU

pytestmark = pytest.mark.usefixtures("shared_kernels")

ADD = model("(float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Add(a, b) }")
BRANCHES = """(float[n] x, bool[1] flag) => (float[m] y) {
    y = If <then_branch = twice () => (float[m] y) { y = Concat <axis = 0> (x, x) },
            else_branch = negated () => (float[m] y) { y = Neg(x) }> (flag)
}"""


def floats(**shapes):
    return inputs_for({name: (shape, "float32") for name, shape in shapes.items()})


def assert_agrees_at(compiled, proto, inputs):
    wanted, results = expected(proto, inputs), compiled(**inputs)
    results = results if isinstance(results, tuple) else (results,)
    assert [each.shape for each in results] == [each.shape for each in wanted.values()]
    assert not results[0].size or disagreement(wanted, results) is None


@pytest.fixture
def reads(monkeypatch):
    """A compile for a new size must read the model."""
    found, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda *given: found.append(given[1]) or read(*given))
    return found


def decoder():
    """One layer of grouped-query attention with a past, written out as exporters write it."""
    graph = """(float[batch, n, 16] x, float[batch, total] mask, float[batch, 1, past, 8] old)
        => (float[batch, n, 16] y, float[batch, 1, total, 8] present) {
        sizes = Shape(x)
        before = Shape <start = 2, end = 3> (old)
        count = Slice(sizes, one, two)
        after = Add(before, count)
        rows = Slice(table, before, after)
        placed = Add(x, rows)
        q = MatMul(placed, wq)
        q4 = Reshape(q, heads)
        queries = Transpose <perm = [0, 2, 1, 3]> (q4)
        k = MatMul(placed, wk)
        new = Unsqueeze(k, one)
        present = Concat <axis = 2> (old, new)
        spread = Unsqueeze(present, two)
        copies = Expand(spread, twice)
        merged = Concat <axis = 0> (zero, two, after, eight)
        keys = Reshape(copies, merged)
        turned = Transpose <perm = [0, 1, 3, 2]> (keys)
        scores = MatMul(queries, turned)
        first = Squeeze(before)
        last = Squeeze(after)
        places = Range(start, last, step)
        own = Range(first, last, step)
        column = Unsqueeze(own, one)
        seen = LessOrEqual(places, column)
        wide = Unsqueeze(mask, middle)
        penalty = Where(seen, wide, lowest)
        masked = Add(scores, penalty)
        weights = Softmax(masked)
        mixed = MatMul(weights, keys)
        beside = Transpose <perm = [0, 2, 1, 3]> (mixed)
        y = Reshape(beside, sizes)
    }"""
    lists = {"zero": [0], "one": [1], "two": [2], "eight": [8], "middle": [1, 2]}
    lists |= {"heads": [0, 0, 2, 8], "twice": [1, 1, 2, 1, 1], "start": 0, "step": 1}
    weights = {"table": (80, 16), "wq": (16, 16), "wk": (16, 8), "lowest": np.float32(-1e9)}
    return model(graph, **lists, **weights)


@pytest.mark.parametrize("target", ["llvm", pytest.param(CPU, marks=pytest.mark.slow)])
def test_a_decoder_runs_from_an_empty_past_without_compiling_again(target, reads):
    compiled = autotune.compile(proto := decoder(), target)
    assert str(compiled.inputs["mask"].shape) == "(batch, n + past)"
    [attention] = [each for each in compiled.workloads if "attention" in each.op]
    assert attention.group == 2  # The keys are not copied for each head.
    reads.clear()
    for batch, n, past in (1, 5, 0), (1, 1, 5), (3, 1, 37), (2, 43, 7), (1, 1, 79), (2, 7, 1):
        inputs = floats(x=(batch, n, 16), mask=(batch, past + n), old=(batch, 1, past, 8))
        assert_agrees_at(compiled, proto, inputs)
    inputs = floats(x=(2, 0, 16), mask=(2, 3), old=(2, 1, 3, 8))
    y, present = compiled(**inputs)
    assert y.shape == (2, 0, 16) and np.array_equal(present, inputs["old"])
    assert not reads
    with pytest.raises(Error, match="placed"):  # Its table of positions is too short.
        compiled(**floats(x=(1, 2, 16), mask=(1, 82), old=(1, 1, 80, 8)))


@pytest.mark.parametrize("target", ["llvm", pytest.param(CPU, marks=pytest.mark.slow)])
def test_a_cache_that_is_fed_back_grows_in_place_and_no_result_changes(target):
    compiled, kept = autotune.compile(proto := decoder(), target), []

    def step(past, seed, n=1):
        shapes = {"x": (2, n, 16), "mask": (2, past.shape[2] + n)}
        inputs = inputs_for({name: (shape, "float32") for name, shape in shapes.items()}, seed)
        results = compiled(**inputs, old=past)
        assert disagreement(expected(proto, inputs | {"old": past.copy()}), results) is None
        kept.append((results[1], results[1].copy()))
        return results[1]

    first = step(np.zeros((2, 1, 0, 8), np.float32), 0, n=3)
    third = step(second := step(first, 1), 2)
    assert first.flags.writeable and not third.flags.writeable
    assert np.shares_memory(second, third)
    branch = step(second, 3)  # Its place after `second` is taken.
    assert not np.shares_memory(branch, third)
    full = step(third, 4, n=63)
    assert np.shares_memory(full, third)
    assert not np.shares_memory(step(step(full, 5), 6), full)
    step(step(branch, 7)[::-1], 8)
    assert all(np.array_equal(*each) for each in kept)


def test_the_cache_of_a_merged_decoder_grows_in_place_too():
    graph = """(float[2, n] past, float[2, 1] x, bool[1] flag) => (float[2, m] y, float[2, m] z) {
        y, z = If <
            then_branch = later () => (float[2, m] a, float[2, m] b) {
                a = Concat <axis = 1> (past, x)
                b = Identity(a)
            },
            else_branch = first () => (float[2, m] c, float[2, m] d) { c = Neg(x) d = Abs(x) }
        > (flag)
    }"""
    compiled, results = autotune.compile(model(graph), "llvm"), [np.zeros((2, 0), np.float32)]
    for n in range(4):
        y, z = compiled(results[-1], np.float32([[n], [-n]]), np.array([True]))
        assert y.tolist() == z.tolist() == [[*range(n + 1)], [*range(0, -n - 1, -1)]]
        results.append(y)
    assert np.shares_memory(*results[-2:]) and not np.shares_memory(y, z)


def test_a_step_chooses_its_kernel_by_the_size_of_the_call():
    compiled = autotune.compile(decoder(), "llvm")

    def kernels(n):
        profile = compiled.profile(**floats(x=(1, n, 16), mask=(1, 9 + n), old=(1, 1, 9, 8)))
        return [name for name in profile.template if "attention" in name]

    assert (kernels(1), kernels(64)) == (["attention_thin.cpu"], ["attention.cpu"])


@pytest.mark.parametrize("preferred", [{}, {"rows": 2}, {"rows": 500}])
def test_a_large_batch_never_gets_the_kernel_of_a_small_one(preferred):
    maker = networks.compiler(networks.layers("rows"))
    maker.preferred_sizes = preferred
    steps = maker.schedule(maker.signature.shapes)[0].at({"rows": 300}).steps
    assert [step.template for step in steps] == ["dense.cpu"] * 2
    assert min(step.config["tile_rows"] for step in steps) > 2


def test_a_transformer_takes_any_length_and_traces_it():
    compiled = autotune.compile(proto := networks.bert("n"), "llvm")
    for n in 1, 7, 67:
        inputs = inputs_for(dict.fromkeys(["ids", "mask"], ((1, n), "int64")))
        assert_agrees_at(compiled, proto, inputs)
        assert compiled.trace(**inputs)["normed"].shape == (1, n, 8)
    with pytest.raises(Error, match=r"out of range.*'embedded'"):
        compiled(np.array([[11]]), np.array([[1]]))


def test_a_given_size_is_specialised_and_shares_the_weights_with_every_other(reads):
    compiled = autotune.compile(proto := networks.layers("rows"), "llvm", shapes={"x": (40, 32)})
    fixed, symbolic = (each.executor.schedule for each in compiled._entry_points)
    assert not fixed.example and set(fixed.constants) == set(symbolic.constants)
    assert compiled.inputs["x"].shape == (40, 32)
    reads.clear()
    for rows in 40, 0, 1, 131:
        assert_agrees_at(compiled, proto, floats(x=(rows, 32)))
        assert compiled.profile(**floats(x=(rows, 32))).empty == (rows == 0)
    assert not reads


def test_the_arena_is_that_of_the_largest_call():
    compiled, largest = (autotune.compile(networks.layers("rows"), "llvm") for _ in range(2))
    for rows in *range(1, 1000, 197), 1000, 5:
        compiled(np.ones((rows, 32), np.float32))
    largest(np.ones((1000, 32), np.float32))
    assert 1000 * 48 * 4 <= compiled.memory <= largest.memory


@pytest.mark.slow
def test_a_running_sum_of_any_length_is_right():
    graph = "(int64[2, n, 3] x) => (int64[2, n, 3] y) { y = CumSum(x, axis) }"
    compiled, random = autotune.compile(model(graph, axis=1), "llvm"), np.random.default_rng(0)
    for n in 0, 1, 31, 32, 33, 1024, 1025, 100_003:
        x = random.integers(-9, 9, (2, n, 3))
        assert np.array_equal(compiled(x), x.cumsum(axis=1))
    assert not compiled._resized


def test_inputs_that_disagree_on_a_symbol_are_both_named():
    words = r"disagree on n: it is 2 in 'a', of shape \(2, 3\), but 1 in 'b'"
    with pytest.raises(Error, match=words):
        autotune.compile(ADD, "llvm")(**floats(a=(2, 3), b=(1, 3)))
    with pytest.raises(Error, match=words):
        autotune.compile(ADD, "llvm", shapes={"a": (2, 3), "b": (1, 3)})


def test_symbols_that_were_taken_as_equal_may_still_broadcast(reads):
    proto = model("(float[n, 3] a, float[m, 3] b) => (float[k, 3] y) { y = Add(a, b) }")
    compiled = autotune.compile(proto, "llvm")
    reads.clear()
    assert_agrees_at(compiled, proto, floats(a=(5, 3), b=(5, 3)))
    assert not reads
    assert_agrees_at(compiled, proto, floats(a=(5, 3), b=(1, 3)))


@pytest.mark.parametrize("name", ["size0", "in", "2 * n /* x", "ширина", "?", "min"])
def test_a_symbol_may_have_any_name(name):
    proto = model("(float[n, m] x) => (float[m, n] y) { y = Transpose(x) }")
    for size in proto.graph.input[0].type.tensor_type.shape.dim:
        size.dim_param = name if size.dim_param == "n" or name == "?" else f"{name}!"
    assert_agrees_at(autotune.compile(proto, "llvm"), proto, floats(x=(2, 5)))


def test_a_size_past_the_limit_is_refused_before_anything_is_allocated():
    graph = (
        "(float[n, 1] a, float[1, n] b) => (float[n, 1] y) { s = Add(a, b) y = ReduceMax(s, last) }"
    )
    compiled = autotune.compile(model(graph, last=[1]), "llvm")
    with pytest.raises(Error, match=r"n=50000.*the limit is"):
        compiled(*map(compiled.device.to_device, floats(a=(50000, 1), b=(1, 50000)).values()))


@pytest.mark.parametrize("shapes", [None, {"x": (3,)}])
def test_an_if_on_an_input_has_both_branches(shapes, reads):
    compiled = autotune.compile(model(BRANCHES), "llvm", shapes=shapes)
    reads.clear()
    for x in np.arange(3, dtype=np.float32), np.ones(8, np.float32):
        assert compiled(x, np.array([True])).tolist() == [*x, *x]
        assert compiled(x, compiled.device.to_device(np.array([False]))).tolist() == [*-x]
    assert not reads


def test_empty_tensors_of_a_fixed_size_are_carried():
    graph = """(float[2, 3] x) => (float[2, 3] y, float[2, 0] none) {
        cut = Slice(x, zero, zero, one)
        none = Exp(cut)
        y = Concat <axis = 1> (none, x)
    }"""
    proto = model(graph, zero=[0], one=[1])
    assert_agrees_at(autotune.compile(proto, "llvm"), proto, floats(x=(2, 3)))


def test_a_second_process_finds_the_symbolic_schedule_in_the_cache(tmp_path, monkeypatch):
    autotune.compile(path := networks.saved(proto := decoder(), tmp_path / "m.onnx"), "llvm")
    monkeypatch.setattr("autotune.graph.reading.parse", None)
    inputs = floats(x=(1, 3, 16), mask=(1, 5), old=(1, 1, 2, 8))
    assert_agrees_at(autotune.compile(path, "llvm"), proto, inputs)


def test_a_node_that_needs_its_sizes_is_named_once_and_each_size_is_compiled_once(caplog, reads):
    with caplog.at_level(logging.WARNING, "autotune"):
        compiled = autotune.compile(proto := networks.padded_layers(), "llvm")
        reads.clear()
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(compiled, [np.ones((3, 32), np.float32)] * 3))
        assert_agrees_at(compiled, proto, floats(x=(3, 32)))
    assert reads == [{"x": (3, 32)}]
    assert caplog.text.count("for each new size, because of the Pad 'padded'") == 1


def test_a_call_at_a_ready_size_does_not_wait_for_a_compile(monkeypatch):
    compiled = autotune.compile(networks.padded_layers(), "llvm", shapes={"x": (2, 32)})
    ready = [np.ones((rows, 32), np.float32) for rows in (2, 3)]
    compiled(ready[1])
    started, may_finish, read = threading.Event(), threading.Event(), Source.read

    def slow_read(*given):
        started.set()
        assert may_finish.wait(60)
        return read(*given)

    monkeypatch.setattr(Source, "read", slow_read)
    with ThreadPoolExecutor(1) as thread:
        new = thread.submit(compiled, np.ones((4, 32), np.float32))
        assert started.wait(60)
        assert [len(compiled(x)) for x in ready] == [3, 4] and not new.done()
        may_finish.set()
        assert len(new.result()) == 5


def test_the_constants_of_a_size_go_when_the_size_does(monkeypatch):
    monkeypatch.setattr("autotune.runtime.model._SIZES_KEPT", 1)
    graph = '(float[n] x) => (float[m] y) { y = Pad <mode = "wrap"> (x, pads) }'
    compiled = autotune.compile(model(graph, pads=[1, 1]), "llvm")
    for n in range(2, 8):
        compiled(np.ones(n, np.float32))
    assert len(compiled._resize.args[0].linker.constants) <= 3
