import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from yurt.model.resources import Resources
from yurt.model.specs import Job, WorkerSpec
from yurt.policy.capacity import eviction
from yurt.policy.capacity.accounts import Account, Claim, Grant, held
from yurt.policy.capacity.packing import PATIENCE, Packer, next_in_line
from yurt.policy.capacity.waiting import why_waiting
from yurt.policy.jobs.graph import Cause, Graph, still_done

CAPACITY = Resources(4000, 100)


def job(name, *needs, family=None):
    return Job(name=name, family=family or name, command=(), worker=WorkerSpec(), needs=needs)


def packer(capacity=CAPACITY, **claims):
    """Each job with its (cores, memory, priority)."""
    made = Packer(capacity, lambda name: Claim(Resources(claims[name][0] * 1000, claims[name][1])))
    for name, (*_, priority) in claims.items():
        made.push(name, priority)
    return made


@st.composite
def workloads(draw):
    """Jobs, with the claim and the duration of each, and whether it succeeds."""
    jobs, facts = [], {}
    for number in range(draw(st.integers(1, 25))):
        earlier = [each.name for each in jobs]
        jobs.append(
            job(
                f"j{number}",
                *(draw(st.sets(st.sampled_from(earlier), max_size=3)) if earlier else ()),
            )
        )
        room = Resources(draw(st.sampled_from([100, 1000, 2500, 4000])), draw(st.integers(1, 100)))
        claim = Claim(room, draw(st.sampled_from([None, None, "x", "y"])))
        facts[jobs[-1].name] = claim, draw(st.integers(1, 9)), draw(st.integers(0, 9)) > 0
    return jobs, facts


class Simulated:
    def __init__(self, jobs, facts):
        self.jobs, self.facts = {each.name: each for each in jobs}, facts
        self.graph = Graph(jobs)
        self.priorities = self.graph.chain_lengths(lambda each: facts[each.name][1])
        self.packer = Packer(CAPACITY, lambda name: facts[name][0])
        self.ends, self.fates = {}, {}
        self.follow(self.graph.begin())

    def follow(self, verdicts):
        for each, cause in verdicts:
            if cause:
                self.fates[each.name] = "skipped"
            else:
                self.packer.push(each.name, self.priorities[each.name])

    def step(self, now, others):
        for name in [name for name, end in self.ends.items() if end == now]:
            self.packer.release(name)
            self.fates[name] = "succeeded" if self.facts[name][2] else "failed"
            self.follow(self.graph.end(self.jobs[name], None if self.facts[name][2] else Cause("")))
        for name in self.packer.admit([other.packer.account for other in others], now):
            assert name not in self.ends
            assert all(self.fates.get(need) == "succeeded" for need in self.jobs[name].needs)
            self.ends[name] = now + self.facts[name][1]


@settings(max_examples=100)
@given(st.lists(workloads(), min_size=1, max_size=3))
def test_packing_keeps_to_capacity_and_needs_and_always_finishes(loads):
    processes = [Simulated(*load) for load in loads]
    serial = sum(seconds + 1 for _, facts in loads for _, seconds, _ in facts.values())
    for now in range(serial + 1):
        for process in processes:
            process.step(now, [other for other in processes if other is not process])
            grants = [grant for each in processes for grant in each.packer.account.grants.values()]
            assert CAPACITY.holds(held(grants))
            keys = [grant.claim.exclusion_key for grant in grants if grant.claim.exclusion_key]
            assert len(keys) == len(set(keys))
    for process in processes:
        for name, each in process.jobs.items():
            blocked = any(process.fates[need] != "succeeded" for need in each.needs)
            assert (process.fates[name] == "skipped") == blocked


def test_the_longest_remaining_chain_comes_first():
    jobs = [
        job("lone"),
        job("m[1]", family="m"),
        job("m[2]", family="m"),
        job("b", "m"),
        job("c", "b"),
    ]
    assert Graph(jobs).chain_lengths(lambda _: 1) == {
        "lone": 1,
        "m[1]": 3,
        "m[2]": 3,
        "b": 2,
        "c": 1,
    }


def test_small_jobs_fill_only_what_the_big_one_will_not_need():
    mine = packer(first=(1, 40, 9), big=(1, 80, 5), a=(1, 15, 1), b=(1, 15, 1))
    assert list(mine.admit([], 1)) == ["first", "a"]
    assert why_waiting(mine.claim_of("big"), CAPACITY, mine.account, []).startswith("waits for ")
    mine.release("first")
    assert list(mine.admit([], 2)) == ["big"]


def test_a_big_job_is_not_starved_by_a_stream_of_more_urgent_ones():
    mine = packer(big=(4, 1, 1), **{f"s{number}": (1, 1, 5) for number in range(100)})
    started = list(mine.admit([], 0))
    for now in range(1, 100):
        mine.release(started[now - 1])
        started += mine.admit([], now)
        if "big" in started:
            break
    assert started.index("big") <= 4 + PATIENCE


def test_a_process_that_has_waited_longer_goes_first_unless_it_is_suspended():
    busy, late = packer(a=(3, 1, 1), b=(3, 1, 1)), packer(big=(4, 1, 1))
    busy.admit([], 0)
    busy.release("a")
    busy.push("a", 0)
    busy.admit([], 1)
    assert not late.admit([busy.account], 0.5)
    busy.release("b")
    assert not busy.admit([late.account], 2)
    late.account.suspended = True
    assert list(busy.admit([late.account], 2)) == ["a"]


def test_a_changed_job_makes_its_dependents_run_again():
    jobs = [
        job("a"),
        job("m[1]", "a", family="m"),
        job("m[2]", family="m"),
        job("z", "m"),
        job("y", "m[2]"),
    ]
    assert still_done(jobs, ["m[1]", "m[2]", "z", "y"]) == {"m[2]", "y"}


def grant(since, reserved, used=0, *, cores=0, **flags):
    flags = {"elastic": True, "grouped": flags.get("elastic", True)} | flags
    return Grant(Claim(Resources(cores * 1000, reserved), **flags), since, used)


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


def test_cpu_is_overcommitted_only_where_the_wait_might_never_end():
    def starts(holder, *, memory=1, suspended=False, **options):
        other = Account({"other": holder}, suspended=suspended)
        return list(packer(a=(4, memory, 1), b=(4, memory, 0)).admit([other], 9, **options))

    busy, idle = (grant(1, 50, cores=1, elastic=False) for _ in range(2))
    member, idle.idle = grant(1, 50, cores=1, elastic=False, lasting=True), True
    assert starts(busy) == []
    for holder, options in (
        (idle, {}),
        (member, {}),
        (busy, {"suspended": True}),
        (busy, {"is_awaited": True}),
    ):
        assert starts(holder, **options) == ["a"]
        assert starts(holder, memory=60, **options) == []


def test_only_those_who_may_fit_are_woken_and_the_oldest_first():
    def waiter(since, cores):
        waiting = packer(job=(cores, 1, 0))
        waiting.admit([Account({"all": grant(0, 1, cores=4)})], since)
        waiting.account.capacity = CAPACITY
        return waiting.account

    accounts = {"new": waiter(3, 2), "old": waiter(1, 2), "big": waiter(2, 4)}
    assert next_in_line(accounts | {"holder": Account({"a": grant(0, 1, cores=1)})}) == ["old"]
    assert next_in_line(accounts) == ["old", "new"]


def test_an_account_of_store_format_2_is_read():
    stored = {
        "holds": {"zk-0": [[[100, 64], None, False, True], 7.5, 0]},
        "want": [[1, 2], 3.0, 4.0],
    }
    account = msgspec.msgpack.decode(msgspec.msgpack.encode(stored), type=Account)
    assert account.grants == {"zk-0": Grant(Claim(Resources(100, 64), lasting=True), 7.5)}
    assert account.pending.since == 3
