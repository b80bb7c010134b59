"""What may change without orphaning a record, or making it stale."""

import json
from dataclasses import dataclass, replace

import pytest

from autotune import Target, catalogue, disk_cache, ops, read_log
from autotune.dispatch import Lookup, log_sources
from autotune.ops.elementwise import elementwise
from autotune.ops.normalization import layer_norm
from autotune.ops.pooling import pool
from autotune.ops.reductions import Softmax
from autotune.ops.scaled_attention import StridedAttention, strided_attention
from autotune.plan import Launch, Program
from autotune.records import index
from autotune.templates import templates_for
from tests.kernels import scale
from tests.logs import log_line, write_log
from tests.support import ROOT


@dataclass(frozen=True, repr=False)
class LaterSoftmax(Softmax):
    temperature: float = 1.0


def test_a_broadcast_over_a_batch_of_one_keeps_its_key_in_a_log():
    row = elementwise([("float32", 8, 0, [(8, 1)])])
    at_batch_one = replace(row, operands=(row.operands[0].with_axes([(1, 0), (8, 1)]),))
    assert catalogue.from_json(at_batch_one.to_json()).key == at_batch_one.key


def test_a_key_is_the_operator_and_what_differs_from_the_defaults():
    workload = ops.reduce((2, 3), op="max")
    assert json.loads(workload.key) == {"operator": "reduce", "data": [2, 3], "op": "max"}
    fused = ops.dense((2, 3), (4, 3), epilogue=[("add", "per_element")])
    assert fused.key == ops.dense((2, 3), (4, 3)).key


def test_a_new_keyword_changes_no_key_and_no_series_until_it_is_used():
    today, later = ops.softmax((2, 3)), LaterSoftmax((2, 3))
    assert (later.key, later.to_json()) == (today.key, today.to_json())
    used = replace(later, temperature=2.0)
    assert used.key != today.key and used.to_json() != today.to_json()


SIZES = 1, 4, 8, 8, 16, 16
HEADS = [(1, 4, 8, 16)] * 3
PACKED = [(1536, offset, 0, 16, 192) for offset in (0, 64, 128)]  # by one projection for all three
UNALIGNED = [(1540, offset, 0, 16, 192) for offset in (4, 68, 132)]
KEY_MASK = (8, 0, 0, 0, 0)


def stepped(function, number, size=64, offset=0, stride=1):
    operand = ("float32", size, offset, [(64, stride)])
    return elementwise([operand], [(function, ("a0", number), "float32")])


def mean_pool(*counted):
    return pool((1, 8, 8, 8), *[(8, 3, 1, 1, 1, *counted)] * 2, reducer="mean")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (ops.attention(*HEADS, scale=0.3), ops.attention(*HEADS)),
        (strided_attention(SIZES, PACKED, scale=0.2499, zeroes_nan=True), ops.attention(*HEADS)),
        (strided_attention(SIZES, UNALIGNED), ops.attention(*HEADS)),
        (strided_attention(SIZES, [*PACKED, KEY_MASK]), ops.attention(*HEADS, mask=(8,))),
        (
            strided_attention(SIZES, PACKED, group=2, causal=True, dtype="float16"),
            ops.attention(HEADS[0], *[(1, 2, 8, 16)] * 2, causal=True, dtype="float16"),
        ),
        (layer_norm((8, 16), epsilon=1e-12), layer_norm((8, 16))),
        (stepped("mul", 0.125, size=256, offset=64), stepped("mul", 3)),
        (stepped("add", 1, size=99, offset=70, stride=-1), stepped("add", 2, 64, 63, -1)),
        (mean_pool(1, 1), mean_pool()),
        (ops.reduce((4, 8), axis=1, keepdims=True), ops.reduce((4, 8), axis=1)),
    ],
    ids=repr,
)
def test_accidents_are_no_part_of_a_key(one, other):
    canonical = one.canonical()
    assert one != other and one.key == other.key == canonical.key
    assert catalogue.from_json(canonical.to_json()) == canonical
    for target in Target("cuda -arch=sm_80"), Target("opencl"):
        ours, tuned = (
            [(each.name, each.space.size, each.default) for each in templates_for(w, target)]
            for w in (one, canonical)
        )
        assert ours == tuned


def test_what_can_change_the_best_config_stays_in_a_key():
    workloads = [
        *(strided_attention(SIZES, rows, dtype="float16") for rows in (PACKED, UNALIGNED)),
        *(strided_attention(SIZES, PACKED, **o) for o in ({}, {"causal": True}, {"group": 2})),
        *(strided_attention(SIZES, [*PACKED, m]) for m in (KEY_MASK, (64, 0, 0, 0, 8))),
        *(stepped("pow", 2), stepped("pow", 2.5), stepped("mul", 2), stepped("mul", 2, 128, 0, 2)),
    ]
    assert len({each.key for each in workloads}) == len(workloads)


def test_a_released_record_serves_the_same_layer_from_another_exporter():
    log = ROOT / "tests/released/0.1.0/internal.log"
    record = next(each for each in read_log(log) if each.workload.op == "strided_attention")
    packed = [(384, offset, 0, 0, 48) for offset in (0, 16, 32)]
    exported = strided_attention(record.workload.sizes, packed, scale=0.25, zeroes_nan=True)
    for workload in exported, ops.attention(*[(1, 1, 8, 16)] * 3):
        sources = log_sources(log, only_logs=True)
        selection = Lookup(workload, record.target, None, sources).first()
        assert (selection.origin, selection.record.workload) == ("tuned", record.workload)


def test_a_record_that_holds_accidents_is_stale_only_if_its_own_kernel_has_changed(tmp_path):
    timed, target = strided_attention(SIZES, PACKED, scale=0.2499), "llvm -model=any"
    for fields, is_stale in ({}, False), ({"digest": "of an older template"}, True):
        log = write_log(tmp_path / "a.log", log_line(1.0, 0, timed, target, **fields))
        selection = Lookup(ops.attention(*HEADS), Target(target), None, log_sources(log)).first()
        assert (selection.origin, selection.is_stale) == ("tuned", is_stale)


def test_an_index_that_was_stored_under_other_keys_is_not_used(tmp_path, monkeypatch):
    timed = strided_attention(SIZES, PACKED, scale=0.2499)
    log = write_log(tmp_path / "a.log", *[log_line(1.0, 0, timed, "llvm")] * 60)

    def found_by_a_new_process():
        index._TABLES.clear()
        index._described.cache_clear()
        return index.LogIndex(log).records(ops.attention(*HEADS).key)

    with monkeypatch.context() as earlier:
        earlier.setattr(StridedAttention, "key", property(lambda self: str(self.to_json())))
        earlier.setattr(index, "_code_stamp", lambda: "of an earlier release")
        assert not found_by_a_new_process() and disk_cache.get(index._cache_key(log))
    assert len(found_by_a_new_process()) == 60


def digest(source, name="f", grid=(1, 1, 1)):
    return Program(source, (Launch(name, (), grid),), {}, ()).digest


def test_the_hash_ignores_comments_white_space_and_the_names_of_entry_points():
    plain = digest("void f(int a) { a = a + 1; }")
    assert digest("// Adds.\nvoid g (int a) {\n  a = a+ /* one */ \\\n 1;\n}\n", "g") == plain
    assert digest("void f(int a) { a = a + 2; }") != plain
    assert digest("void f(int a) { a = a + 1; }", grid=(2, 1, 1)) != plain


def test_a_released_record_of_a_users_kernel_is_still_current():
    record = read_log(ROOT / "tests/released/format-1/tuned.log")[-1]
    [template] = templates_for(scale(), Target("opencl"))
    assert template.program(record.config).digest == record.digest
