import json
import math
from itertools import product

import pytest

from autotune import Target, restricted_space, tunable
from autotune.restricted_space import RestrictedSpace
from autotune.search.search_space import Candidate, TemplateSearchSpace
from autotune.search.tuner import Tuner
from autotune.space import Split
from autotune.templates import templates_for
from tests.kernels import scale

POWERS = [2**n for n in range(7)]
KNOBS = {f"{axis}{i}": POWERS for axis in "MN" for i in range(3)} | {"V": [1, 2]}


def is_split(k):
    """This allows 28 × 28 × 2 of 235,298 configs."""
    return all(math.prod(k[f"{axis}{i}"] for i in range(3)) == 64 for axis in "MN")


def template(**options):
    return templates_for(scale(KNOBS, restrict=is_split, **options), Target("cuda"))[0]


@pytest.mark.parametrize(
    "restrict",
    [
        lambda k: k["a"] * k["b"] == 12 and (k["a"] > 3 or k["c"] == 2),
        lambda k: sum(k.values()) == 6,
        lambda k: (lambda a, b, c: a == b == c)(**k),
        lambda k: k.get("c") == 1 and "a" in k and k.get("absent", 1) == k["b"],
        lambda k: json.dumps(k | {"b": 0}) == '{"a": 9, "b": 0, "c": 9}',
        lambda k: False,
    ],
)
def test_the_listing_holds_each_allowed_config_once(restrict):
    space = RestrictedSpace(restrict, **dict.fromkeys("abc", range(1, 10)))
    every = [dict(zip("abc", each, strict=True)) for each in product(range(1, 10), repeat=3)]
    allowed = [config for config in every if restrict(config)]
    listed = map(space.listing.at, range(space.listing.size))
    assert sorted(listed, key=lambda config: [*config.values()]) == allowed
    assert space.count() == (len(allowed), True)


def test_a_selective_restriction_has_a_default_a_count_and_a_search():
    selective = template()
    assert is_split(selective.default) and selective.space.count() == (28 * 28 * 2, True)
    moves = list(selective.space.neighbours(selective.default))
    assert all(map(is_split, moves)) and len(moves) > 12
    start = Candidate(selective.name, selective.default)
    proposed = Tuner(TemplateSearchSpace([selective]), strategy="random", starts=[start]).propose(
        99
    )
    assert len(set(proposed)) == 99 and all(is_split(each.config) for each in proposed)


def test_the_default_also_fits_the_target():
    fitted = template(launch=lambda k: (1, 1024 if k["M1"] == k["N0"] == 8 else 2048)).default
    assert is_split(fitted) and fitted["M1"] == fitted["N0"] == 8


def test_a_space_too_large_to_walk_is_sampled_and_estimated(monkeypatch):
    monkeypatch.setattr(restricted_space, "_MOST_CALLS", 3000)
    monkeypatch.setattr(restricted_space, "_QUICK_CALLS", 3000)
    space = RestrictedSpace(
        lambda k: sum(k.values()) % 40 == 0, **dict.fromkeys("abcde", range(1, 41))
    )
    count, is_exact = space.count()
    assert not is_exact and count == pytest.approx(40**4, rel=0.3)
    drawn = list(map(space.listing.at, range(50)))
    assert all(map(space.allows, drawn)) and len({config["a"] for config in drawn}) > 20


def test_space_counts_what_is_allowed(cli, tmp_path):
    lines = "from tests.test_restricted_space import template", "k = template().workload"
    (tmp_path / "mine.py").write_text("\n".join(lines))
    flags = "space", "--custom", f"{tmp_path}/mine.py:k", "--target", "cuda"
    assert "1,568 configs that the restriction allows, of 235,298" in cli(*flags)[1]
    assert json.loads(cli(*flags, "--json")[1])["templates"][0]["size"] == 1568


@pytest.mark.parametrize(("length", "parts"), [(1, 3), (97, 2), (360, 3), (512, 4)])
def test_splits_are_counted_without_being_listed(length, parts):
    assert Split(length, parts).size == len(Split(length, parts).values)


def test_a_function_with_a_selective_restriction_has_a_default():
    @tunable(knobs=KNOBS, restrict=is_split)
    def chosen(**config):
        return config

    assert is_split(chosen())
