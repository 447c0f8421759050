from hypothesis import given, settings
from hypothesis import strategies as st

from yurt.policy import eviction
from yurt.policy.graph import Graph, still_done
from yurt.policy.packing import CLAIM_EXPIRY, PATIENCE, Account, Claim, Grant, Packer, Room, held
from yurt.spec.model import Job, WorkerSpec

CAPACITY = Room(4000, 100)


def job(name, *needs, family=None):
    return Job(name=name, family=family or name, command=(), worker=WorkerSpec(), needs=needs)


def packer(capacity=CAPACITY, **claims):
    """Each job with its (cores, memory, priority)."""
    made = Packer(capacity, lambda name: Claim(Room(claims[name][0] * 1000, claims[name][1])))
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
        room = Room(draw(st.sampled_from([100, 1000, 2500, 4000])), draw(st.integers(1, 100)))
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
        self.ready(self.graph.roots())

    def ready(self, jobs):
        for each in jobs:
            self.packer.push(each.name, self.priorities[each.name])

    def step(self, now, others):
        for name in [name for name, end in self.ends.items() if end == now]:
            self.packer.release(name)
            self.fates[name] = "succeeded" if self.facts[name][2] else "failed"
            if self.facts[name][2]:
                self.ready(self.graph.succeed(self.jobs[name]))
            else:
                self.fates |= {each.name: "skipped" for each in self.graph.fail(self.jobs[name])}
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
            holds = [hold for each in processes for hold in each.packer.account.holds.values()]
            assert CAPACITY.holds(held(holds))
            turns = [hold.claim.exclusion_key for hold in holds if hold.claim.exclusion_key]
            assert len(turns) == len(set(turns))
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
    assert mine.why_waiting("big", []).startswith("waits for ")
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
    assert list(busy.admit([late.account], 2 + CLAIM_EXPIRY)) == ["a"]


def test_a_changed_job_makes_its_dependents_run_again():
    jobs = [
        job("a"),
        job("m[1]", "a", family="m"),
        job("m[2]", family="m"),
        job("z", "m"),
        job("y", "m[2]"),
    ]
    assert still_done(jobs, ["m[1]", "m[2]", "z", "y"]) == {"m[2]", "y"}


def test_the_youngest_job_over_its_reservation_is_the_victim():
    def hold(since, reserved, used, elastic=True):
        return Grant(Claim(Room(0, reserved), elastic=elastic), since, used)

    mine = Account(
        {
            "old": hold(1, 10, 40),
            "young": hold(2, 10, 20),
            "modest": hold(3, 20, 5),
            "fixed": hold(4, 30, 0, False),
        }
    )
    assert eviction.victim(100, mine, []) is None
    assert eviction.victim(90, mine, []) == "young"
    assert eviction.victim(90, mine, [Account({"theirs": hold(5, 1, 2)})]) is None
    assert eviction.elastic_room(100, mine, []) == 70
