"""The shipped logs."""

import pytest

from autotune import Target, paths, read_log
from autotune.bench import suite
from autotune.dispatch import Lookup, Selection, log_sources
from autotune.graph.builtin import NETWORKS
from autotune.records.log import log_files
from autotune.templates import templates_for
from tests.support import fault

RECORDS = [record for log in log_files(paths.REFERENCE_LOGS) for record in read_log(log)]
ON_CPUS = [record for record in RECORDS if record.target.is_cpu]
DEVICES = list(dict.fromkeys(record.device_key for record in RECORDS))


def name(record):
    return f"{suite.label(record.workload)} on {record.target.kind.name} {record.target.model}"


def test_the_suite_and_the_networks_have_cpu_records():
    wanted = {entry.workload.key for entry in suite.load(["all", *NETWORKS])}
    assert wanted <= {record.workload.key for record in ON_CPUS}


def test_a_workload_has_one_record_for_each_device():
    assert len({(r.workload.key, r.device_key) for r in RECORDS}) == len(RECORDS)


def awaits_timing(device):
    return device.vector_width == 16


def as_parameter(device):
    reason = "these records await re-timing on a processor with AVX-512"
    mark = pytest.mark.xfail(
        awaits_timing(device), reason=reason, raises=AssertionError, strict=True
    )
    return pytest.param(
        device, id=f"{device.kind}-{device.model}-{device.vector_width}", marks=mark
    )


def is_stale(record):
    [template] = templates_for(record.workload, record.target, record.template)
    return Selection("reference", template, record.config, record).is_stale


@pytest.mark.parametrize("device", [as_parameter(each) for each in DEVICES])
def test_no_record_is_stale(device):
    stale = [name(record) for record in RECORDS if record.device_key == device and is_stale(record)]
    assert not stale, "on that device, run benchmarks/reference_logs.py --retime --out LOG"


def test_each_record_is_what_its_own_device_is_given():
    for record in RECORDS:
        selection = Lookup(record.workload, record.target, None, log_sources()).first()
        assert (selection.origin, selection.config) == ("reference", record.config), name(record)


@pytest.mark.parametrize("options", ["-vector_width=16 -compute_units=48", "-vector_width=4"])
def test_another_cpu_adapts_them(options):
    for record in ON_CPUS:
        target = Target(f"{record.target.kind.name} -device=cpu -model=other {options}")
        selection = Lookup(record.workload, target, None, log_sources()).first()
        assert (selection.origin, selection.record.workload) == ("adapted", record.workload), name(
            record
        )


@pytest.mark.slow
@pytest.mark.parametrize("record", ON_CPUS, ids=name)
def test_each_cpu_record_builds_and_is_right(record):
    lanes = f"{record.target.kind.name} -device=cpu -vector_width={record.target.vector_width}"
    assert fault(record.workload, lanes, record.template, record.config) is None
