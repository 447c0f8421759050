import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from yurt.base.units import MIB
from yurt.policy.sizing.forecast import Sample
from yurt.policy.sizing.inputs import InputCurve, InputRun
from yurt.policy.sizing.jobs import AUTO_GUESS, FirstRuns, JobHistory, starting_size

SKEWED = [400_000 // rank for rank in random.Random(1).sample(range(1, 301), 300)]


def curve_of(peaks):
    """`peaks` are pairs of bytes of input and MiB."""
    curve = InputCurve()
    for size, peak in peaks:
        curve.learn(InputRun(size, int(peak * MIB)), int(peak * MIB))
    return curve


@pytest.mark.parametrize(
    "need",
    [
        lambda size: 5 + size / 1000,
        lambda size: 5 + (size / 10_000) ** 2,
        lambda size: size**0.5,
        lambda size: min(size / 100, 200),
    ],
    ids=["line", "square", "root", "plateau"],
)
def test_every_part_gets_a_little_more_than_its_need(need):
    curve = curve_of((size, need(size)) for size in SKEWED)
    for size in SKEWED:
        assert need(size) < curve.size_for(size) / MIB < 1.4 * need(size) + 10


def test_inputs_that_do_not_matter_give_no_size():
    chance = random.Random(1)
    assert curve_of((size, chance.uniform(50, 150)) for size in SKEWED).size_for(1000) is None
    assert curve_of([(1, 100), (10, 101), (100, 104)]).size_for(10**9) is None
    assert curve_of([(1000, 10), (1000, 50), (1000, 90)]).size_for(1000) is None


def test_a_line_is_followed_only_so_far():
    curve = curve_of([(10, 10), (20, 20), (40, 40)])
    assert 400 < curve.size_for(400) / MIB < 500
    assert curve.size_for(10**6) == curve.size_for(10**9)


def test_a_declared_size_stands_while_all_fit():
    curve = curve_of([(10, 10), (20, 20), (40, 40)])
    assert curve.size_for(60, 64 * MIB) == 64 * MIB
    assert curve.size_for(100, 64 * MIB) > 100 * MIB


def test_a_shortage_raises_only_parts_as_large_and_only_until_one_succeeds():
    curve = curve_of([(10, 10), (20, 20), (40, 40), (80, 80)])
    before = curve.size_for(20)
    curve.learn_too_small(80, 100 * MIB)
    assert (curve.size_for(20), curve.size_for(80)) == (before, 200 * MIB)
    curve.learn(InputRun(80, 80 * MIB), 100 * MIB)
    assert curve.size_for(80) == 200 * MIB
    curve.learn(InputRun(80, 110 * MIB), 200 * MIB)
    assert 110 * MIB < curve.size_for(80) < 200 * MIB


def test_a_need_that_no_peak_shows_follows_the_inputs_and_gets_no_margin():
    curve = InputCurve()
    for size in (100, 200, 400, 800):
        curve.learn(InputRun(size, 10 * MIB, least=size * MIB), size * MIB)
    assert [curve.size_for(size) / MIB for size in (100, 300, 800)] == [100, 300, 800]


def test_small_parts_do_not_lower_the_guess_for_a_far_larger_one():
    family = JobHistory(by_input=curve_of([(1000, 2), (2000, 3)]))
    family.learn_success(AUTO_GUESS, Sample(3 * MIB, 2000, 1))
    assert starting_size(family, FirstRuns(), 3000) < 20 * MIB
    assert starting_size(family, FirstRuns(), 100_000) == AUTO_GUESS


def test_the_curve_stays_the_same_size():
    runs = [(size, size / 1000) for size in SKEWED]
    kept = [len(msgspec.msgpack.encode(curve_of(runs * nights))) for nights in (6, 9)]
    assert kept[0] == kept[1]


@given(
    st.lists(st.tuples(st.integers(0, 2**50), st.integers(1, 2**20)), max_size=20),
    st.integers(0, 2**60),
)
def test_any_runs_give_a_size_that_holds_the_smallest_or_none(peaks, input_bytes):
    size = curve_of(peaks).size_for(input_bytes)
    assert size is None or size > min(peak for _, peak in peaks) * MIB
