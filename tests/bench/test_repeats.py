import pytest

from autotune.bench import wording
from autotune.bench.repeats import combined
from autotune.bench.results import PeerResult, Result


def run(ours, error=None, **peers):
    listed = {name: PeerResult(version="1", samples=each) for name, each in peers.items()}
    described = {"name": "n", "group": "g", "workload": {}, "flops": 0, "bytes": 0}
    return Result(**described, samples=ours, peers=listed, error=error)


def test_a_figure_is_the_median_of_the_runs_medians():
    runs = [run([1, 2, 9], a=[8], b=[1]), run([1, 1, 1], a=[6], b=[1]), run([5, 5, 5], a=[3])]
    result = combined(runs)
    assert (result.seconds, list(result.peers), result.ratio) == (2, ["a"], 3)
    assert combined([*runs, run([], "wrong result")]).error == "wrong result"


@pytest.mark.parametrize(
    ("ratio", "words"),
    [(1.83, "1.8×"), (0.964, "0.96×"), (0.997, "1.0×"), (10.7, "11×"), (123, "120×")],
)
def test_a_published_ratio_has_two_digits(ratio, words):
    assert wording.rounded_ratio(ratio) == words
