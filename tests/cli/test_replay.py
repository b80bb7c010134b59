import gzip
import json
import os

import pytest

from autotune.search import recorded
from tests.search.spaces import bowl, cache, write_cache
from tests.support import run_autotune

SMALL = cache(lambda config: 10.0 - config["n"], {"n": [1, 2, 3], "word": ["é"]})
TEXT = json.dumps(SMALL, indent=1, ensure_ascii=False)
GRID = ["--tuner", "grid", "--json"]


def left_open(document):
    """As Kernel Tuner leaves a cache when it is interrupted."""
    head = json.dumps({**document, "cache": {}}).removesuffix("}}")
    lines = [json.dumps({key: entry})[1:-1] for key, entry in document["cache"].items()]
    return head + "".join(f"\n{line}," for line in lines)


def with_entry(**fields):
    entries = {**SMALL["cache"], "4,é": {"n": 4, "word": "é", **fields}}
    return json.dumps({**SMALL, "cache": entries}).encode()


@pytest.fixture
def saved(tmp_path):
    def save(contents, name="cache.json"):
        (tmp_path / name).write_bytes(contents)
        return tmp_path / name

    return save


def test_json_lists_the_keys_visited_by_each_seed(cli, tmp_path):
    path, entries = write_cache(tmp_path / "a.json"), cache()["cache"]
    status, out, _ = cli("replay", path, "--trials", 10, "--seeds", 2, "--json")
    report = json.loads(out)
    assert status == 0 and report["optimum"] == "8,4,2,ji,True"
    assert [run["seed"] for run in report["runs"]] == [0, 1]
    for run in report["runs"]:
        times = [entries[key]["time"] for key in run["visited"]]
        best = min(time for time in times if not isinstance(time, str))
        assert len(set(run["visited"])) == 10
        assert run["fraction_of_optimum"] == pytest.approx(1 / best)


def test_the_table_has_a_row_for_each_milestone(cli, tmp_path):
    out = cli("replay", write_cache(tmp_path / "a.json"), "--trials", 30, "--tuner", "random")[1]
    summary, _, *rows = out.splitlines()
    assert summary == "960 configs; the optimum is 1 ms at 8,4,2,ji,True"
    assert [row.split()[0] for row in rows] == ["10", "25", "30"]


@pytest.mark.parametrize(("best_rows", "first"), [([2], 2), ([16], 16), ([2, 16], 8)])
def test_what_the_histories_agree_on_is_tried_first(cli, tmp_path, best_rows, first):
    flags = ["--trials", 2, "--json"]
    for rows in best_rows:
        flags += ["--history", write_cache(tmp_path / f"{rows}.json", bowl(rows))]
    [run] = json.loads(cli("replay", write_cache(tmp_path / "a.json"), *flags)[1])["runs"]
    assert run["visited"][0] == f"{first},4,2,ji,True"


@pytest.mark.slow
def test_another_process_makes_the_same_trials(tmp_path):
    path, like = write_cache(tmp_path / "a.json"), write_cache(tmp_path / "b.json", bowl(2))
    flags = ["--history", like, "--trials", 24, "--json"]
    one, other = (
        run_autotune("replay", path, *flags, env={**os.environ, "PYTHONHASHSEED": seed}).stdout
        for seed in "12"
    )
    assert one == other and len(json.loads(one)["runs"][0]["visited"]) == 24


SAVED = {
    "plain.json": TEXT.encode(),
    "packed.json.gz": gzip.compress(TEXT.encode()),
    "PACKED.JSON.GZ": gzip.compress(TEXT.encode()),
    "unpacked by a browser.json.gz": TEXT.encode(),
    "packed and renamed.json": gzip.compress(TEXT.encode()),
    "notepad.json": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.json": TEXT.encode("utf-16"),
    "interrupted.json": left_open(SMALL).encode(),
    "cut mid-line.json": (left_open(SMALL) + '\n"4,x": {"n": 4, "wo').encode(),
    "never compiled.json": with_entry(time="InvalidConfig"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_cache_as_people_save_it(cli, saved, name):
    report = json.loads(cli("replay", saved(SAVED[name], name), *GRID)[1])
    assert report["optimum"] == "3,é"
    assert report["runs"][0]["visited"] == ["1,é", "2,é", "3,é"]


@pytest.mark.parametrize("time", ["RuntimeFailedConfig", "", 1e20, None, 0, -1, float("nan")])
def test_a_failure_costs_a_trial_and_is_never_the_optimum(cli, saved, time):
    report = json.loads(cli("replay", saved(with_entry(time=time)), *GRID)[1])
    assert report["optimum"] == "3,é" and len(report["runs"][0]["visited"]) == 4


def test_knobs_may_hold_any_json_value(cli, saved):
    values = [None, [1, 2], [1, [2]], {"a": 1}, 0.5, -3, 10**400, float("inf"), "word", True]
    document = cache(lambda config: 1.0 + len(str(config["a"])), {"a": values, "b": [1, 2]})
    out = cli("replay", saved(json.dumps(document).encode()), "--json")[1]
    assert sorted(json.loads(out)["runs"][0]["visited"]) == sorted(document["cache"])


BAD = {
    "empty": (b"", "it is not JSON"),
    "a table": (b"n,time\n1,2.0\n", "it is not JSON"),
    "a list": (b"[1, 2]", 'it needs "tune_params_keys" and "cache"'),
    "results": (b'{"results": []}', 'it needs "tune_params_keys" and "cache"'),
    "endless nesting": (b"[" * 100_000, "it is not JSON"),
    "binary": (b"\x89PNG\r\n\x1a\n\xff", "cannot read"),
    "cut download": (gzip.compress(TEXT.encode())[:-20], "cannot read"),
    "no time": (with_entry(), "the entry '4,é' lacks 'time'"),
    "no knob": (TEXT.replace('"n": 2,', "").encode(), "the entry '2,é' lacks 'n'"),
    "quoted time": (with_entry(time="6.5"), "the entry '4,é' has the time '6.5'"),
    "decimal comma": (with_entry(time="6,5"), "the entry '4,é' has the time '6,5'"),
    "no entries": (json.dumps({**SMALL, "cache": {}}).encode(), "no config that ran"),
    "only failures": (json.dumps(cache(lambda c: "x", {"n": [1]})).encode(), "no config that ran"),
}


def assert_refused(outcome, cause):
    status, out, err = outcome
    assert (status, out) == (1, "") and cause in err and len(err.splitlines()) == 1


@pytest.mark.parametrize("name", BAD)
def test_a_bad_cache_gets_one_line(cli, saved, name):
    contents, cause = BAD[name]
    outcome = cli("replay", saved(contents))
    assert_refused(outcome, cause)
    assert "cache.json" in outcome[2]


def test_a_cache_that_unpacks_beyond_the_limit_is_refused(cli, saved, monkeypatch):
    monkeypatch.setattr(recorded, "MAX_BYTES", 2**20)
    assert_refused(cli("replay", saved(gzip.compress(b" " * 2**21), "a.json.gz")), "too large")


def test_mistakes_on_the_command_line(cli, saved, tmp_path):
    path = saved(TEXT.encode())
    assert_refused(cli("replay", tmp_path / "absent.json"), "No such file")
    assert_refused(cli("replay", tmp_path), "Is a directory")
    assert_refused(cli("replay", path, "--trials", 0), "--trials must be at least 1")
    assert_refused(cli("replay", path, "--seeds", -1), "--seeds must be at least 1")
    assert_refused(cli("replay", path, "--tuner", "rnadom"), "did you mean 'random'?")
    other = write_cache(tmp_path / "other.json")
    assert_refused(cli("replay", path, "--history", other), "shares no knob")


@pytest.mark.parametrize("depth", [40, 900])
def test_a_deeply_nested_knob_is_refused(cli, tmp_path, depth):
    entry = '{"k": ' + "[" * depth + "]" * depth + ', "time": 1.0}'
    path = tmp_path / "deep.json"
    path.write_text('{"tune_params_keys": ["k"], "cache": {"a": ' + entry + "}}")
    status, out, err = cli("replay", path)
    assert (status, out) == (1, "") and ("nests deeper than 32" in err or "not JSON" in err)
