import math
from random import Random

import pytest

from autotune import Error
from autotune.space import Space, Split

SPACE = Space(tile=Split(56, 3), unroll=[0, 512, 1500])


def test_splits_are_listed_in_autotvms_order():
    expected = [[4, 1, 1], [2, 2, 1], [1, 4, 1], [2, 1, 2], [1, 2, 2], [1, 1, 4]]
    assert Split(4, 3).values == expected


def test_index_and_at_are_inverses_with_the_first_knob_least_significant():
    assert [SPACE.index(SPACE.at(index)) for index in range(SPACE.size)] == list(range(SPACE.size))
    assert SPACE.at(1) == {"tile": [28, 2, 1], "unroll": 0}


def test_a_vast_space_is_sampled_and_walked_without_being_listed():
    space = Space(**{f"axis{n}": Split(5040, 4) for n in range(6)})
    assert space.size > 10**20
    for neighbour in space.neighbours(space.at(Random(0).randrange(space.size))):
        assert all(math.prod(factors) == 5040 for factors in neighbour.values())


def test_nearest_keeps_the_inner_factors_where_it_can():
    assert SPACE.nearest({"tile": [99, 8, 6], "unroll": 1024}) == {
        "tile": [1, 8, 7],
        "unroll": 1500,
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"unroll": 512.0}, "unroll must be one of"),
        ({"unroll": False}, "unroll must be one of"),
        ({"tile": [-56, -1, 1]}, "3 factors whose product is 56"),
        ({"tile": "56); evil("}, "3 factors"),
        ({"unrol": 0}, "did you mean 'unroll'"),
    ],
)
def test_only_a_knobs_own_values_pass(change, cause):
    with pytest.raises(Error, match=cause):
        SPACE.check(SPACE.at(0) | change)
