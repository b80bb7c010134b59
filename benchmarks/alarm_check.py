"""Does the regression check hold on real timings? Run it on an idle machine.

    python -m benchmarks.alarm_check FOLDER --target llvm

Ten runs of unchanged code must raise no alarm. Then one kernel is given a worse config through a
log, and by the third run the alarm must name that kernel alone. FOLDER is left with the history,
the logs and the site. `--picture docs/dashboard.png` renews the README's picture from that site.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import autotune
from autotune.bench import history, suite
from tests.dashboard.browser import chromium

UNCHANGED_RUNS, SLOWED_RUNS, TRIALS = 10, 3, 16


def command(*arguments: object) -> subprocess.CompletedProcess[str]:
    words = [sys.executable, "-m", "autotune", *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode and not done.stdout:
        sys.exit(done.stderr)
    return done


def night(options: argparse.Namespace, *more: object) -> list[str]:
    """Make one run and check it. Return the names that raised the alarm."""
    runs = options.folder / "history"
    target = ["--target", options.target] if options.target else []
    command("bench", "--suite", options.suite, "--history", runs, *target, *more)
    checked = command("dashboard", runs, "--check", "--json")
    report = json.loads(checked.stdout)
    if failed := [each for each in report["series"] if each["status"] == "failing"]:
        sys.exit(f"{failed[0]['name']} cannot be judged: {failed[0]['account']}")
    alarms = [each for each in report["series"] if each["status"] in ("regressed", "broken")]
    if bool(alarms) != bool(checked.returncode):
        sys.exit(f"--check exited with {checked.returncode} on {len(alarms)} regressions")
    said = "; ".join(f"{each['name']}: {each['account']}" for each in alarms)
    print(f"run {report['runs']:2}: {said or 'no alarm'}", flush=True)
    return [each["name"] for each in alarms]


def slow_log(options: argparse.Namespace, benchmark: suite.Benchmark) -> Path:
    """Write a log with one real record: the fastest random config that is slow enough."""
    results = [run.results[0] for run in history.read(options.folder / "history").runs]
    median = sorted(result.seconds for result in results)[len(results) // 2]
    search, slow = options.folder / "search.log", options.folder / "slow.log"
    for trials in range(TRIALS, 5 * TRIALS, TRIALS):
        autotune.tune(benchmark.workload, options.target, trials=trials, tuner="random", log=search)
        records = [record for record in autotune.read_log(search) if not record.error]
        if worse := [record for record in records if record.seconds > options.factor * median]:
            chosen = min(worse, key=lambda record: record.seconds)
            slow.write_text(chosen.text + "\n", "utf-8")
            print(f"slowing {benchmark.name} about {chosen.seconds / median:.1f} times", flush=True)
            return slow
    sys.exit(f"no config of {benchmark.name} was {options.factor} times slower; lower --factor")


def screenshot(site: Path, picture: Path) -> None:
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 860})
        page.goto((site / "index.html").resolve().as_uri())
        page.screenshot(path=picture)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder for the results")
    parser.add_argument("--suite", default="quick", help="its first workload is slowed")
    parser.add_argument("--target", help="by default, the best device; llvm is the quickest")
    parser.add_argument("--factor", type=float, default=2, help="the least slowdown")
    parser.add_argument("--picture", type=Path, help="a PNG file for the site's first screen")
    options = parser.parse_args()
    if options.folder.exists() and any(options.folder.iterdir()):
        parser.error(f"{options.folder} is not empty")
    victim = suite.load([options.suite], gpu=True)[0]

    false_alarms = sum(bool(night(options)) for _ in range(UNCHANGED_RUNS))
    print(f"false alarms in {UNCHANGED_RUNS} runs: {false_alarms}", flush=True)
    slow = slow_log(options, victim)
    last_alarms = [night(options, "--logs", slow) for _ in range(SLOWED_RUNS)][-1]
    site, search = options.folder / "site", options.folder / "search.log"
    command("dashboard", options.folder / "history", "--out", site, "--logs", search)

    is_caught = last_alarms == [victim.name]
    print(f"the slowed kernel, and it alone, is flagged: {'yes' if is_caught else 'NO'}")
    print(f"site: {site / 'index.html'}")
    if options.picture:
        screenshot(site, options.picture)
    return 0 if is_caught and not false_alarms else 1


if __name__ == "__main__":
    sys.exit(main())
