import math

import pytest

from autotune import Target, ops
from autotune.dispatch import Lookup, log_sources
from autotune.ops.elementwise import elementwise
from autotune.ops.normalization import layer_norm
from autotune.ops.pooling import pool
from autotune.records import DeviceKey
from tests.logs import CONV, V100, configs, log_line, write_log
from tests.support import CPU

pytestmark = pytest.mark.usefixtures("no_reference_logs")
DIRECT = "conv2d_nchw.cuda"  # which fits in blocks of any size


def lookup(logs=None, workload=CONV, target=V100):
    return Lookup(workload, Target(target), None, log_sources(logs))


def test_each_origin_outranks_the_next_whatever_their_times(
    tmp_path, home, no_reference_logs, monkeypatch
):
    valid = configs()[1]
    assert lookup().first().origin == "default"
    other_device = write_log(tmp_path / "other.log", log_line(1.0, 0, target="cuda -model=t4"))
    monkeypatch.setenv("AUTOTUNE_LOGS", str(other_device))
    steps = [
        (None, "adapted"),
        (no_reference_logs / "cuda_v0.01.log", "reference"),
        (home / "tuned.log", "tuned"),
        (other_device, "tuned"),
        (tmp_path / "given/mine.log", "tuned"),
    ]
    (tmp_path / "given").mkdir()
    for step, (path, origin) in enumerate(steps):
        if path:
            write_log(path, log_line(1.0 + step, step))
        selection = lookup([tmp_path / "given"]).first()
        assert (selection.origin, selection.config) == (origin, valid[step])


def test_the_fastest_record_wins_across_templates_and_serves_a_fused_workload(tmp_path):
    winograd = log_line(1.0, name="conv2d_nchw_winograd.cuda")
    log = write_log(tmp_path / "a.log", log_line(2.0), winograd, log_line(math.inf, 1))
    fused = ops.conv2d(CONV.data, CONV.weight, padding=1, bias=True, activation="relu")
    selection = lookup(log, fused).first()
    assert (selection.origin, selection.record.place, selection.is_stale) == (
        "tuned",
        f"{log}:2",
        False,
    )


def test_times_from_another_number_of_compute_units_are_only_adapted(tmp_path):
    log = write_log(tmp_path / "a.log", log_line(1.0))
    assert lookup(log, target=V100.replace("80", "40")).first().origin == "adapted"
    assert lookup(log, target="opencl -device=cpu -model=v100").first().origin == "default"


def test_cpus_of_one_name_differ_by_their_vector_width():
    keys = [
        DeviceKey.of(Target(f"opencl -device=cpu -model=amd-epyc -vector_width={lanes}"), None)
        for lanes in (8, 16)
    ]
    assert keys[0].could_be(keys[0]) and not keys[0].could_be(keys[1])


@pytest.mark.parametrize("backends", [("llvm", CPU), (CPU, "llvm")])
def test_the_processor_counts_for_more_than_the_backend(backends, tmp_path, no_reference_logs):
    def cpu(backend, model, lanes=8):
        return f"{backend} -model={model} -compute_units=2 -vector_width={lanes}"

    def chosen(target):
        selection = lookup(log, target=target).first()
        assert selection.origin == "adapted" and selection.config == selection.record.config
        return selection.record.seconds

    asked, other = backends
    alike = ops.conv2d((1, 16, 14, 14), CONV.weight)  # only the padding tells it from CONV
    shipped = [cpu(asked, "theirs"), cpu(other, "wide", 16)]
    write_log(
        no_reference_logs / "a.log", *(log_line(n, n, target=t) for n, t in enumerate(shipped, 1))
    )
    log = write_log(
        tmp_path / "mine.log",
        log_line(3, 3, target=cpu(other, "mine")),
        log_line(4, 4, alike, cpu(asked, "mine")),
    )
    assert chosen(cpu(asked, "mine")) == 3
    assert chosen(cpu(asked, "new", 16)) == 2


def test_the_nearest_shape_is_refitted_to_this_one_and_to_its_limits(tmp_path):
    far = ops.conv2d((1, 512, 7, 7), (512, 512, 1, 1))
    lines = log_line(1e-6, workload=far, name=DIRECT), log_line(1.0, name=DIRECT)
    log = write_log(tmp_path / "a.log", *lines)
    prime = ops.conv2d((1, 17, 13, 13), (19, 17, 3, 3), padding=1)
    selection = lookup(log, prime, "opencl -max_num_threads=8").first()
    assert (selection.origin, selection.record.workload) == ("adapted", CONV)
    assert selection.program.launches[0].threads <= 8


AVX512 = "llvm -model=any -vector_width=16 -compute_units=2"


def layer(channels, side):
    return ops.conv2d((1, channels, side, side), (channels, channels, 3, 3), padding=1)


def tried(seconds, workload, **changes):
    default = configs(workload, AVX512)[0].default
    return log_line(seconds, default | changes, workload, AVX512)


def test_a_value_that_the_other_shape_could_not_vary_is_not_adapted(tmp_path):
    assert configs(layer(128, 28), AVX512)[0].space.knobs["depth"].values == [128]
    log = write_log(tmp_path / "a.log", tried(1.0, layer(128, 28), tile_rows=4))
    selection = lookup(log, layer(512, 7), AVX512).first()
    assert selection.template.default["depth"] == 512
    assert selection.config == selection.template.default | {"tile_rows": 4}


@pytest.mark.parametrize(("seconds", "prefetch"), [(0.98, 2), (0.9, 0)])
def test_another_shape_lends_a_gain_but_not_the_winner_of_a_tie(seconds, prefetch, tmp_path):
    lines = tried(1.0, layer(128, 28)), tried(seconds, layer(128, 28), prefetch=0)
    log = write_log(tmp_path / "a.log", *lines)
    assert lookup(log, layer(256, 14), AVX512).first().config["prefetch"] == prefetch
    assert lookup(log, layer(128, 28), AVX512).first().config["prefetch"] == 0


def test_a_template_that_suits_only_the_other_shape_is_not_adapted(tmp_path):
    log = write_log(tmp_path / "a.log", tried(1.0, layer(128, 28)))
    assert lookup(log, layer(128, 14), AVX512).first().template.name == "conv2d_winograd.cpu"
    assert lookup(log, layer(128, 2), AVX512).first().template.name == "conv2d_direct.cpu"


def test_a_record_beyond_the_limits_is_passed_over_with_the_reason(tmp_path):
    steps = lookup(
        write_log(tmp_path / "a.log", log_line(1.0, name=DIRECT)),
        target=f"{V100} -max_num_threads=2",
    )
    assert steps.first().origin == "adapted"
    assert "a.log:1: it needs" in steps.passed_over[0]


def test_a_stale_record_is_used_until_there_is_a_fresh_one(tmp_path):
    stale = log_line(1.0, 0, digest="of an older template")
    selection = lookup(write_log(tmp_path / "a.log", stale)).first()
    assert (selection.origin, selection.is_stale) == ("tuned", True)
    selection = lookup(write_log(tmp_path / "a.log", stale, log_line(2.0, 1))).first()
    assert (selection.record.seconds, selection.is_stale) == (2.0, False)


def test_a_pinned_template_finds_its_record_behind_many_faster_ones(tmp_path):
    name = "conv2d_nchw_winograd.cuda"
    faster = [log_line(1.0, n, name="conv2d_nchw.cuda") for n in range(14)]
    log = write_log(tmp_path / "a.log", *faster, log_line(2.0, name=name))
    assert Lookup(CONV, Target(V100), None, log_sources(log), name).first().origin == "tuned"


def test_nearer_records_of_a_template_that_does_not_apply_hide_no_other(tmp_path):
    def conv(channels, taps, **options):
        return ops.conv2d((1, channels, 12, 12), (16, channels, taps, taps), **options)

    name = "conv2d_nchw_winograd.cuda"
    near = [log_line(1.0, workload=conv(n, 3), name=name) for n in (14, 15, 16, 17, 18)]
    log = write_log(tmp_path / "a.log", *near, log_line(1.0, workload=conv(512, 1)))
    selection = lookup(log, conv(16, 3, dilation=2)).first()
    assert (selection.origin, selection.record.workload) == ("adapted", conv(512, 1))


def test_attention_of_one_query_does_not_adapt_that_of_many(tmp_path):
    target, keys = "llvm -model=any", [(1, 4, 64, 16)] * 2
    many = ops.attention((1, 4, 64, 16), *keys)
    log = write_log(tmp_path / "a.log", log_line(1.0, workload=many, target=target))
    assert lookup(log, ops.attention((1, 4, 50, 16), *keys), target).first().origin == "adapted"
    one = lookup(log, ops.attention((1, 4, 1, 16), *keys), target).first()
    assert one.template.name == "attention_thin.cpu"


@pytest.mark.parametrize(
    "make",
    [
        lambda n: pool((1, 2 * n, 2 * n, 16), (n, 2, 2), (n, 2, 2)),
        lambda n: layer_norm((n, 64)),
        lambda n: elementwise([("float32", 64 * n, 0, [(64 * n, 1)])]),
    ],
    ids=["pool", "layer_norm", "elementwise"],
)
def test_the_lesser_steps_of_a_network_adapt_the_nearest_shape(make, tmp_path):
    target = "llvm -model=any"
    log = write_log(tmp_path / "a.log", *(log_line(1.0, 0, make(n), target) for n in (8, 512)))
    for size, nearest in (12, 8), (400, 512):
        selection = lookup(log, make(size), target).first()
        assert (selection.origin, selection.record.workload) == ("adapted", make(nearest))


A100 = "cuda -model=a100 -arch=sm_80"


def square(size, **options):
    return ops.dense((size, size), (size, size), **options)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        *((square, each) for each in ({"dtype": "float16"}, {"precision": "tf32"})),
        (lambda n, **o: ops.conv2d((1, n, 14, 14), (n, n, 3, 3), **o), {"dtype": "float16"}),
        (lambda n, **o: ops.attention(*[(1, 2, n, 64)] * 3, **o), {"dtype": "bfloat16"}),
    ],
)
def test_a_float32_record_does_not_displace_tensor_cores(make, options, tmp_path):
    log = write_log(tmp_path / "a.log", log_line(1.0, 0, make(128), A100))
    selection = lookup(log, make(128, **options), A100).first()
    assert selection.origin == "default" and selection.template.facts()["tensor_cores"]
    assert lookup(log, make(128, **options), V100).first().origin == "adapted"


def test_only_a_record_that_competed_with_tensor_cores_displaces_them(tmp_path):
    plain = configs(square(128), A100)[0].name
    for target, origin in (V100, "default"), (A100, "adapted"):
        line = log_line(1.0, 0, square(128, dtype="float16"), target, plain)
        log = write_log(tmp_path / "a.log", line)
        assert lookup(log, square(256, dtype="float16"), A100).first().origin == origin


def test_tf32_finds_its_own_records_behind_nearer_shapes_of_float32(tmp_path):
    near = [log_line(1.0, 0, square(n), A100) for n in range(200, 240)]
    far = square(512, precision="tf32")
    log = write_log(tmp_path / "a.log", *near, log_line(1.0, 0, far, A100))
    assert lookup(log, square(256, precision="tf32"), A100).first().record.workload == far


def test_emulated_times_serve_only_an_emulated_target(tmp_path):
    real = "llvm -model=xeon -mcpu=sapphirerapids"
    emulated, timed = f"{real} -emulate=1", square(64, precision="bfloat16")
    log = write_log(tmp_path / "a.log", log_line(1.0, 0, timed, emulated))
    for workload, origin in (timed, "tuned"), (square(128, precision="bfloat16"), "adapted"):
        assert lookup(log, workload, emulated).first().origin == origin
        assert lookup(log, workload, real).first().origin == "default"


@pytest.mark.parametrize(
    ("dilation", "name"), [(1, "conv2d_direct.cpu"), (8, "conv2d_dilated.cpu")]
)
def test_a_record_does_not_displace_a_likelier_template_that_it_never_met(tmp_path, dilation, name):
    timed = ops.conv2d((1, 64, 9, 9), (64, 64, 5, 5), padding=2)
    line = log_line(1.0, workload=timed, target=CPU, name="conv2d_direct.cpu")
    wanted = ops.conv2d((1, 64, 10, 10), timed.weight, padding=2 * dilation, dilation=dilation)
    selection = lookup(write_log(tmp_path / "a.log", line), wanted, CPU).first()
    assert (selection.template.name, selection.origin == "adapted") == (name, dilation == 1)
