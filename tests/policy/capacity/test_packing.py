import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yurt.base.units import MIB
from yurt.model.reasons.reason import Why
from yurt.model.resources import Resources
from yurt.policy.capacity.accounts import (
    Account,
    Claim,
    Grant,
    PendingClaim,
    RunHolder,
    grants_of,
    held,
    unmanaged,
)
from yurt.policy.capacity.packing import LOOKAHEAD, PATIENCE, Packer, next_in_line
from yurt.policy.capacity.waiting import why_waiting

CAPACITY = Resources(4000, 100 * MIB, {"licence": 3})


def claim(cores, mebibytes, *, elastic=False, lasting=False, **counts):
    return Claim(Resources(round(cores * 1000), mebibytes * MIB, counts), elastic, lasting)


def packer(**claims):
    """The first job has the highest priority."""
    made = Packer(Account(capacity=CAPACITY), claims.__getitem__)
    for position, name in enumerate(claims):
        made.push(name, -position)
    return made


def holding(claim, **fields):
    return Account({"other": Grant(claim, 0)}, RunHolder("run", 7, 1, "/w"), **fields)


CLAIMS = st.builds(
    lambda cores, mebibytes, counts: claim(cores, mebibytes, **counts),
    st.sampled_from([0.1, 1, 2.5, 4]),
    st.integers(1, 100),
    st.sampled_from([{}, {}, {"x": 1}, {"y": 1}, {"licence": 1}, {"licence": 2, "x": 1}]),
)
JOBS = st.tuples(CLAIMS, st.integers(0, 9), st.integers(1, 5), st.integers(0, 3))


@settings(max_examples=60)
@given(st.lists(st.lists(JOBS, min_size=1, max_size=20), min_size=1, max_size=3))
def test_packing_keeps_to_the_capacity_and_always_finishes(loads):
    """A job is its claim, its arrival, its duration and its priority."""
    jobs = {f"{p}.{n}": job for p, load in enumerate(loads) for n, job in enumerate(load)}
    packers = [Packer(Account(capacity=CAPACITY), lambda name: jobs[name][0]) for _ in loads]
    accounts, ends = [process.account for process in packers], {}
    for now in range(10 + sum(seconds + 1 for _, _, seconds, _ in jobs.values())):
        for p, (process, load) in enumerate(zip(packers, loads, strict=True)):
            for n, (_, arrival, _, priority) in enumerate(load):
                if now == arrival:
                    process.push(f"{p}.{n}", priority)
                if now == ends.get(f"{p}.{n}"):
                    del process.account.grants[f"{p}.{n}"]
            for name in process.admit(accounts[:p] + accounts[p + 1 :], now):
                assert name not in ends
                ends[name] = now + jobs[name][2]
            whole = CAPACITY + Resources(counts={"x": 1, "y": 1})
            assert whole.holds(held(grants_of(accounts)))
    assert ends.keys() == jobs.keys()


def test_small_jobs_fill_only_what_the_big_one_will_not_need():
    mine = packer(first=claim(1, 40), big=claim(1, 80), a=claim(1, 15), b=claim(1, 15))
    assert mine.admit([], 1) == ["first", "a"]
    assert mine.admit([], 2) == []
    del mine.account.grants["first"]
    assert mine.admit([], 3) == ["big"]


def test_a_big_job_is_not_starved_by_a_stream_of_more_urgent_ones():
    mine = packer(**{f"s{number}": claim(1, 1) for number in range(100)}, big=claim(4, 1))
    started = mine.admit([], 0)
    while "big" not in started:
        del mine.account.grants[next(iter(mine.account.grants))]
        started += mine.admit([], len(started))
    assert started.index("big") <= 4 + PATIENCE


def test_a_process_that_has_waited_longer_goes_first_unless_it_is_suspended():
    busy, late = packer(a=claim(3, 1)), packer(big=claim(4, 1))
    assert not late.admit([holding(claim(1, 1))], 1)
    assert not busy.admit([late.account], 2)
    late.account.suspended = True
    assert busy.admit([late.account], 2) == ["a"]


def waiter(need, since, priority=0, **fields):
    return Account(pending=PendingClaim(need.resources, since, priority), **fields)


def test_a_freed_slot_goes_to_the_one_that_waits_although_a_longer_job_will_free_another():
    bulk = packer(next=claim(2, 1))
    bulk.account.grants["long"] = Grant(claim(2, 1), 0)
    assert bulk.admit([waiter(claim(2, 1), since=1)], 2) == []


@pytest.mark.parametrize(("mine", "theirs", "started"), [(1, 0, ["a"]), (0, 0, []), (0, 1, [])])
def test_a_higher_priority_goes_before_a_longer_wait(mine, theirs, started):
    made = packer(a=claim(4, 1))
    made.account.priority = mine
    assert made.admit([waiter(claim(4, 1), since=1, priority=theirs)], 2) == started


def test_the_user_who_holds_least_goes_first_whatever_the_others_priority():
    need, fields = claim(1, 1, licence=1), {"capacity": CAPACITY, "user": 7}
    greedy = waiter(need, since=1, priority=100, grants={"0": Grant(claim(1, 1, licence=2), 0)}, **fields)  # fmt: skip
    assert packer(a=need).admit([greedy], 2) == ["a"]
    made = packer(a=need)
    made.account.grants["own"], made.account.priority = Grant(claim(1, 1, licence=2), 0), 100
    assert made.admit([waiter(need, since=3, **fields)], 2) == []


def with_cards(**claims):
    made = packer(**claims)
    made.account.add_cards(("A", "B"))
    return made


def test_parts_fill_one_card_so_that_the_other_stays_whole():
    parts = {name: claim(0.1, 1, gpu=300) for name in "abc"}
    made = with_cards(**parts, whole=claim(0.1, 1, gpu=1000), late=claim(0.1, 1, gpu=300))
    assert made.admit([], 1) == ["a", "b", "c", "whole"]
    assert [grant.claim.cards for grant in made.account.grants.values()] == [("A",)] * 3 + [("B",)]


def test_a_part_waits_for_one_card_with_room_and_cpu_jobs_pass_it():
    parts = {name: claim(0.5, 1, gpu=600) for name in "ab"}
    made = with_cards(**parts, c=claim(3, 1, gpu=600), plain=claim(3, 1))
    assert (made.admit([], 1), made.is_pending_due([])) == (["a", "b", "plain"], False)
    del made.account.grants["plain"]
    assert packer(other=claim(3, 1)).admit([made.account], 2) == ["other"]


def test_grants_that_are_not_confirmed_are_taken_back():
    made = packer(a=claim(1, 1))
    assert (made.admit([], 1, confirm=lambda: False), made.account.grants) == ([], {})
    assert (made.account.pending.since, made.admit([], 2, confirm=lambda: True)) == (1, ["a"])


def test_a_no_holds_back_the_jobs_behind_too():
    mine = packer(a=claim(1, 1), b=claim(1, 1), c=claim(1, 1))
    assert mine.admit([], 1, lambda name: name != "b") == ["a"]
    mine.queue.remove("b")
    assert mine.admit([], 2) == ["c"]


@pytest.mark.parametrize(("count", "at_once"), [("licence", 3), ("one_of_a_kind", 1)])
def test_jobs_that_wait_for_a_count_hide_no_others(count, at_once):
    counted = {f"c{number}": claim(0.1, 1, **{count: 1}) for number in range(2 * LOOKAHEAD)}
    mine = packer(**counted, plain=claim(1, 1))
    assert mine.admit([], 1) == [*list(counted)[:at_once], "plain"]
    del mine.account.grants["c0"]
    assert mine.admit([], 2) == [f"c{at_once}"]


def test_a_count_goes_to_the_process_that_has_waited_longest():
    old, new = packer(a=claim(1, 1, licence=3)), packer(b=claim(1, 1, licence=1))
    holder = holding(claim(1, 1, licence=1))
    assert old.admit([holder], 1) == new.admit([holder, old.account], 2) == []
    assert old.admit([new.account], 3) == ["a"]


def test_cpu_is_overcommitted_only_where_the_wait_might_never_end():
    def starts(other, mebibytes, **options):
        return packer(a=claim(4, mebibytes), b=claim(4, mebibytes)).admit([other], 9, **options)

    busy, idle = holding(claim(1, 50)), holding(claim(1, 50))
    idle.grants["other"].idle = True
    assert starts(busy, 1) == []
    for other, options in (
        (idle, {}),
        (holding(claim(1, 50, lasting=True)), {}),
        (holding(claim(1, 50), suspended=True), {}),
        (busy, {"is_awaited": True}),
    ):
        assert starts(other, 1, **options) == ["a"]
        assert starts(other, 60, **options) == []


def test_a_guess_that_wants_everything_gets_what_the_build_tool_leaves():
    mine = packer(link=claim(1, 100, elastic=True))
    mine.account.grants |= unmanaged("tool", 30 * MIB, 0)
    assert mine.admit([], 1) == ["link"]
    assert mine.account.grants["link"].resources.memory == 70 * MIB


def test_only_those_who_may_fit_are_woken_and_the_oldest_first():
    def waiter(since, cores):
        return Account(capacity=CAPACITY, pending=PendingClaim(claim(cores, 1).resources, since))

    accounts = {"new": waiter(3, 2), "old": waiter(1, 2), "big": waiter(2, 4)}
    assert next_in_line(accounts | {"holder": holding(claim(1, 1))}) == ["old"]
    assert next_in_line(accounts) == ["old", "new"]


OTHERS = "is free, and other yurt processes hold"


@pytest.mark.parametrize(
    ("wanted", "theirs", "kind", "text"),
    [
        (claim(1, 1), claim(1, 1), Why.ROOM, "behind a job that is ahead of it"),
        (claim(1, 1, x=1), claim(1, 1, x=1), Why.ROOM, "for other to end (one_per_node)"),
        (claim(2, 1), claim(2.5, 1), Why.ROOM_HELD_BY_OTHERS, f"for 2 CPU; 1.5 {OTHERS} 2.5: other (run 7) 2.5 CPU"),
        (claim(4, 50), claim(1, 80), Why.ROOM_HELD_BY_OTHERS, f"for 50 MiB of memory; 20 MiB {OTHERS} 80 MiB: other (run 7) 80 MiB"),
        (claim(1, 50), claim(1, 80, lasting=True), Why.ROOM_NEVER_FREED, f"for 50 MiB of memory, which no job will free; 20 MiB {OTHERS} 80 MiB: other (run 7) 80 MiB"),
        (claim(1, 1, licence=2), claim(1, 1, licence=2), Why.ROOM_HELD_BY_OTHERS, f"for 2 licence; 1 {OTHERS} 2: other (run 7) 2 licence"),
    ],
)  # fmt: skip
def test_a_wait_names_what_is_short_and_who_holds_it(wanted, theirs, kind, text):
    reason = why_waiting(wanted, Account(capacity=CAPACITY), [holding(theirs)])
    assert (reason.kind, reason.text) == (kind, f"waits {text}")
