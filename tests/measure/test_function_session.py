"""A function's trials, in this process."""

import ctypes
import enum
import functools
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

from autotune import Error, tunable
from autotune.measure.function_case import FunctionCase
from autotune.measure.function_session import FunctionSession
from tests.support import require

X = np.arange(1.0, 9.0)


def session_of(function, *arguments, **options):
    workload = tunable(knobs={"k": [0, 1]}, **options)(function).workload(*arguments)
    session = FunctionSession(FunctionCase.of(workload), "python:0")
    list(session.find_outputs())
    session.expect()
    return session


def fault(function, *arguments, **options):
    """`k=0` is right. Return what is wrong with `k=1`."""
    session = session_of(function, *arguments, **options)
    assert session.check({"k": 0}) is None
    return session.check({"k": 1})


@dataclass
class Pair:
    first: object
    second: object


class Slotted:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held


class Mode(enum.Enum):
    UP = 1


@pytest.mark.parametrize(
    ("function", "wrong"),
    [
        (lambda x, k: (x, None, "a", x.sum() + k * 1e-9), None),
        (lambda x, k: (x, x.sum() + k), "result[1] is 37, not 36"),
        (lambda x, k: {"a": [x, x + k]}, "result['a'][1][0] is 2, not 1"),
        (lambda x, k: Pair(1, "ab"[k]), "result.second differs"),
        (lambda x, k: Slotted(x + k), "result.held[0] is 2, not 1"),
        (lambda x, k: (ctypes.c_double * 2)(1, 1 + k), "result[1] is 2, not 1"),
        (lambda x, k: np.ma.masked_less(x, 2 + k), "result.mask[1]"),
        (lambda x, k: np.array([(1 + k * 1e-9, 1)], "f8, i4"), None),
        (lambda x, k: np.array([(1, 1 + k)], "f8, i4"), "result['f1'][0] is 2, not 1"),
        (lambda x, k: 10**9 + k, "result is 1000000001, not 1000000000"),
        (lambda x, k: 10**30 + k, "result differs"),
        (lambda x, k: x[k:], "has the shape (7,), not (8,)"),
        (lambda x, k: (x, x)[k:], "result[1] is missing"),
        (lambda x, k: None if k else x, "result is None"),
        (lambda x, k: x * (1 + 1j * k), "result[0, 1] is 1, not 0"),
        (lambda x, k: x * (1j + 1e-9 * k), None),
        (lambda x, k: x * np.nan + k, None),
        (lambda x, k: x * [1, np.nan][k], "is nan"),
        (lambda x, k: x.fill(k), "x[0] is 1, not 0"),
        (lambda x, k: (k and x.fill(0)) or 0, "x[0] is 0, not 1"),
    ],
)
def test_results_and_changed_arguments_are_compared(function, wrong):
    found = fault(function, X)
    assert wrong in found if wrong else found is None


@pytest.mark.slow
def test_tables_and_sparse_matrices():
    import pandas as pd
    from scipy import sparse

    table = pd.DataFrame({"a": X, "b": list("abcdefgh")})
    assert fault(lambda t, k: t.assign(a=t.a + k * 1e-9), table) is None
    assert "result['a'][0] is 2" in fault(lambda t, k: t.assign(a=t.a + k), table)
    huge = sparse.eye(10**6, format="csr")
    assert fault(lambda m, k: m.asformat(["csr", "csc"][k]), huge) is None
    assert "result.data[0] is 2" in fault(lambda m, k: m * (1 + k), huge)


def test_a_reference_may_give_a_list_or_a_number_for_an_array():
    assert "is 2, not 1" in fault(lambda x, k: x + k, X, reference=lambda x: list(x))
    assert "is 2, not 1" in fault(lambda x, k: x[:1] + k, X, reference=lambda x: 1)


def into(x, out, k):
    out[k:] = 2 * x[k:]


def into_and_back(x, out, k):
    into(x, out, k)
    return out


@pytest.mark.parametrize("function", [into, into_and_back])
@pytest.mark.parametrize("out", [np.zeros(8), 2 * X], ids=["empty", "holds the answer"])
@pytest.mark.parametrize("reference", [None, lambda x, out: 2 * x, lambda x, out: into(x, out, 0)])
def test_a_config_that_skips_part_of_an_output_is_wrong(function, out, reference):
    assert "[0] is 0, not 2" in fault(function, X, out, reference=reference)


def test_an_output_that_holds_the_answer_is_checked_beside_other_effects():
    def f(x, out, total, k):
        into(x, out, k)
        total += 1
        return -x

    assert "out[0] is 0, not 2" in fault(f, X, 2 * X, np.zeros(1))


def test_a_config_that_needs_a_zeroed_output_is_wrong_for_one_that_is_not():
    assert "[0] is 4, not 2" in fault(lambda x, out, k: np.add(k * out, 2 * x, out), X, 2 * X)


@pytest.mark.parametrize("reference", [None, lambda out: np.array([1, 1e30])])
def test_what_is_not_written_does_not_widen_the_tolerance(reference):
    def f(out, k):
        out[0] = 1 + k

    assert "out[0] is 2, not 1" in fault(f, np.full(2, 1e30), reference=reference)


@pytest.mark.parametrize("holds_answer", [False, True])
@pytest.mark.parametrize("way", [into, into_and_back])
def test_a_captured_output_is_checked(way, holds_answer):
    out = 2 * X * holds_answer
    assert "[0] is 0, not 2" in fault(lambda k: way(X, out, k))
    assert (out == 2 * X * holds_answer).all()


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([0], "it writes x, not out"),
        ([1, 0], "it changes x, out, but the reference gives result"),
        ([], "it changes nothing, but the reference gives result"),
    ],
)
def test_what_a_reference_returns_belongs_where_the_first_values_put_it(targets, message):
    def f(x, out, k):
        for place in targets if k else [1]:
            (x, out)[place][:] = 2 * x

    assert fault(f, X, 0 * X, reference=lambda x, out: 2 * x) == message


@pytest.mark.filterwarnings("ignore:coroutine")
def test_a_coroutine_is_refused():
    async def f(x, k):
        return x

    with pytest.raises(Error, match="awaitable"):
        session_of(f, X)


def test_captured_scratch_is_not_checked():
    scratch = np.zeros(2)

    def f(x, out, k):
        scratch[k] = 1
        into(x, out, 0)

    assert fault(f, X, 2 * X) is None and fault(f, X, 0 * X) is None


def shifted(source, destination, k):
    """Going forwards is wrong only if the two overlap."""
    for i in range(len(source))[:: 1 if k else -1]:
        destination[i] = source[i]


def test_views_still_overlap():
    assert "is 1, not 2" in fault(shifted, X[:-1], X[1:])
    assert fault(shifted, X[:4], X[4:]) is None


def test_copies_keep_their_layout():
    def layouts(arrays):
        return [(e.strides, e.ctypes.data % 64, e.flags.writeable, e.tolist()) for e in arrays]

    square = np.arange(64, dtype=np.int16).reshape(8, 8)
    given = [square.T, square[::-2, 1::3], np.broadcast_to(X[3:], (2, 5)), X[2, ...]]
    expected = layouts(given)
    assert fault(lambda arrays, k: not k or layouts(arrays) == expected, given) is None


def test_objects_that_all_refer_to_each_other_are_walked_once():
    nodes = [Pair(X, None) for _ in range(30)]
    for each in nodes:
        each.second = list(nodes)
    assert "first[0] is 1, not 0" in fault(lambda node, k: node.first.fill(k), nodes[0])


def test_a_call_on_the_host_waits_for_the_gpu_work_that_it_queued(monkeypatch):
    session = session_of(lambda k: 1)
    session.check({"k": 0})
    monkeypatch.setitem(sys.modules, "torch", torch := mock.Mock(Tensor=Pair))
    session.median({"k": 0}, 1)
    assert torch.cuda.synchronize.called


@pytest.mark.parametrize("size", [8, 4096])
def test_the_last_answer_does_not_linger_in_an_empty_array(size):
    def f(x, k):
        out = np.empty_like(x)
        np.multiply(x[: size - k], 2, out=out[: size - k])
        return out

    assert f"1 of {size} values" in fault(f, np.ones(size))


def test_the_tolerance_follows_the_results_dtype():
    def f(x, k, dtype):
        return (x * (1 + 0.004 * k)).astype(dtype)

    assert fault(lambda x, k: f(x, k, "float32"), X, reference=lambda x: x)
    assert not fault(lambda x, k: f(x, k, "float16"), X, reference=lambda x: x)
    assert not fault(lambda x, k: f(x, k, "float32"), X, tolerance=0.01)


def test_each_timed_call_starts_from_the_arguments_as_given():
    def f(view, items, mode, k):
        assert (view.strides, view[0], items, mode) == ((-16,), 8, [2, 1], Mode.UP)
        view += 1
        items.sort()

    session = session_of(f, X[::-2], [2, 1], Mode.UP)
    assert session.check({"k": 1}) is None
    assert session.median({"k": 1}, 5) > 0 and session.median({"k": 1}, 5) > 0


def test_a_cache_in_an_argument_is_no_fault_and_is_filled_before_timing():
    def f(owner, k):
        was_cached = k in owner.first
        owner.first[k] = "compiled"
        return was_cached

    session = session_of(f, Pair({}, 0), timer=lambda call, config: 2 - call())
    assert session.check({"k": 1}) is None
    assert session.median({"k": 1}, 1) == 1


def test_a_config_that_does_not_set_an_attribute_is_wrong():
    def setting(name):
        return lambda owner, k: None if k else setattr(owner, name, (X, X))

    assert fault(setting("answer"), Pair(0, 0)) == "owner.answer is missing"
    assert fault(setting("_plan"), Pair(0, 0)) is None


def test_copies_of_an_argument_share_the_caches_of_its_class():
    @functools.cache
    def compiled():
        return []

    class Owner:
        def count(self):
            compiled().append(1)
            return len(compiled())

    assert (
        fault(lambda owner, k: owner.count() > 0 if k == 0 else owner.count() > 1, Owner()) is None
    )


def test_what_cannot_be_timed_is_refused():
    with pytest.raises(Error, match="iterator"):
        session_of(lambda x, k: (each for each in x), X)
    session = session_of(lambda x, k: x, X, timer=lambda call, config: None)
    session.check({"k": 0})
    with pytest.raises(Error, match="timer= must return seconds"):
        session.median({"k": 0}, 1)


@pytest.mark.slow
def test_torch_tensors():
    require(find_spec("torch"), "PyTorch")
    import torch

    x = torch.arange(1.0, 9.0, dtype=torch.bfloat16)
    assert "out[0] is 0, not 2" in fault(into, x, 2 * x)
    weight = torch.ones(4, requires_grad=True)
    assert fault(lambda w, k: w * (1 + k * 1e-6), weight, reference=lambda w: np.ones(4)) is None
    assert "values()[0] is 2" in fault(lambda m, k: m * (1 + k), torch.eye(3).to_sparse())
    assert "is 1, not 2" in fault(shifted, x[:-1], x[1:])
    assert "w.grad[0] is 2" in fault(lambda w, k: (w * (1 + k)).sum().backward(), weight)

    def layouts(tensors):
        return [(type(e), e.dtype, e.stride(), e.requires_grad, e.tolist()) for e in tensors]

    given = [x[1::3], x.expand(2, 8).T, x[0], x > 3, x[:0], torch.nn.Parameter(x.float()[::2])]
    expected = layouts(given)
    assert fault(lambda tensors, k: not k or layouts(tensors) == expected, given) is None
    workload = tunable(knobs={"k": [0]})(into).workload(x, weight)
    assert str(workload) == "into(x=bfloat16[8], out=float32[4])"
