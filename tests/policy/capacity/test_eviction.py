from hypothesis import given
from hypothesis import strategies as st

from yurt.model.resources import Resources
from yurt.policy.capacity import eviction
from yurt.policy.capacity.accounts import Account, Claim, Grant, unmanaged


def grant(since, reserved, used=0, *, elastic=True, step=False):
    return Grant(Claim(Resources(0, reserved), elastic, grouped=elastic, step=step), since, used)


def test_the_youngest_job_over_its_reservation_is_the_victim():
    mine = Account(
        {
            "old": grant(1, 10, 40),
            "young": grant(2, 10, 20),
            "modest": grant(3, 20, 5),
            "fixed": grant(4, 30, elastic=False),
        }
    )
    theirs = Account({"theirs": grant(5, 1, 2)})
    assert eviction.victim(100, mine, []) is None
    assert eviction.victim(90, mine, []) == "young"
    assert (eviction.victim(90, mine, [theirs]), eviction.victim(90, theirs, [mine])) == (
        None,
        "theirs",
    )
    assert eviction.oom_scores(mine, [theirs]) == {"young": 700, "old": 400}
    theirs.suspended = True
    assert eviction.victim(90, mine, [theirs]) == "young"


def test_one_group_has_all_that_declared_jobs_leave_even_what_idle_ones_reserved():
    accounts = [
        Account({"idle": grant(1, 40, 1), "fixed": grant(2, 30, elastic=False)}, limit_group="g"),
        Account({"grows": grant(3, 10, 65)}, limit_group="g"),
    ]
    assert eviction.group_limits(100, accounts) == {"g": 70}


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 20), st.booleans()), max_size=5))
def test_the_limits_of_separate_groups_add_up(jobs):
    accounts = [
        Account({"job": grant(1, size, elastic=elastic)}, limit_group=group)
        for group, size, elastic in jobs
    ]
    limits = eviction.group_limits(100, accounts)
    assert sum(limits.values()) + sum(size for _, size, elastic in jobs if not elastic) <= 100
    for group, limit in limits.items():
        assert limit >= sum(size for own, size, elastic in jobs if elastic and own == group)


def test_a_group_takes_no_room_that_another_has_yet_to_give_up():
    old = Account({"a": grant(1, 10)}, limit_group="old", group_limit=100)
    new = Account({"b": grant(2, 10)}, limit_group="new")
    assert eviction.group_limits(100, [old, new]) == {"old": 50, "new": 10}
    old.group_limit = 50
    assert eviction.group_limits(100, [old, new]) == {"old": 50, "new": 50}


def test_the_youngest_step_gives_way_even_within_its_reservation():
    build = Account({"old": grant(1, 30, 70, step=True), "young": grant(2, 40, 20, step=True)})
    build.grants |= unmanaged("tool", 5, 0)
    assert eviction.victim(100, build, []) is None
    build.grants |= unmanaged("tool", 15, 0)
    assert eviction.victim(100, build, []) == "young"


def test_a_job_over_its_reservation_goes_before_steps_that_are_not():
    build, run = Account({"step": grant(2, 40, 40, step=True)}), Account({"job": grant(1, 30, 70)})
    assert (eviction.victim(100, build, [run]), eviction.victim(100, run, [build])) == (None, "job")


def test_a_step_that_is_alone_may_use_the_headroom():
    build = Account({"big": grant(1, 50, 96, step=True)}, headroom=5)
    assert eviction.victim(100, build, []) is None
    build.grants["small"] = grant(2, 10, 1, step=True)
    assert eviction.victim(100, build, []) == "small"
