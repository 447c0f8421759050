"""A group's usage is the mean since the last reading."""

import asyncio

import pytest

from yurt.base.errors import YurtError
from yurt.net.nomad.stats import PAGE_CACHE, Stats
from yurt.policy.scaling.decide import usage_of
from yurt.scaling.groups.jobs import JobView
from yurt.scaling.groups.usage import JUST_BEGUN, GroupUsage

TASK = {"Driver": "raw_exec", "Resources": {"CPU": 300, "MemoryMB": 1}}
JOB = JobView("shop", 1, False, {"web": {"Tasks": [TASK]}})


class Group:
    """Stands in for Nomad. Its clock moves only in `pass_time`."""

    def __init__(self, load):
        self.load, self.now, self.count, self.requests = load, 0.0, 1, 0
        self.busy, self.is_down = 0.0, False
        self.usage = GroupUsage(self, lambda: self.now)

    async def allocations(self, job):
        if self.is_down:
            raise YurtError("no Nomad")
        return [{"ID": n, "TaskGroup": "web", "NodeID": "node"} for n in range(self.count)]

    async def stats(self, allocation):
        self.requests += 1
        return self.load(self.now)

    async def busy_cores(self, node):
        return self.busy

    async def pass_time(self, seconds):
        for _ in range(seconds):
            self.now += 1
            await self.usage.step()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    def read_after(self, seconds):
        async def read():
            await self.pass_time(seconds)
            return usage_of((await self.usage.read(JOB, {"web"}))["web"])

        return asyncio.run(read())


def using(mhz, memory=2**19, pids=()):
    return Stats(mhz, mhz / 1000, memory, frozenset(pids))


def test_a_load_in_bursts_reads_as_its_mean():
    group = Group(lambda now: using(700, 2**20) if now % 7 < 3 else using(0, 0))
    assert group.read_after(0)[0].problem == JUST_BEGUN
    for seconds in (7, 14, 63):
        cpu, memory = group.read_after(seconds)
        assert (cpu.value, memory.value) == pytest.approx((100, 300 / 7))
    assert all(70 <= group.read_after(10)[0].value <= 140 for _ in range(7))


def test_a_reading_forgets_the_time_before_the_last():
    group = Group(lambda now: using(300 if now <= 10 else 30))
    group.read_after(0)
    assert [group.read_after(10)[0].value for _ in range(2)] == [100, 10]


def test_a_new_allocation_counts_from_its_own_start():
    group = Group(lambda _: using(300))
    group.read_after(0)
    asyncio.run(group.pass_time(5))
    group.count = 2
    cpu, _ = group.read_after(5)
    assert (cpu.value, cpu.members, cpu.problem) == (100, 2, None)


@pytest.mark.parametrize("fault", ["node", "server"])
def test_no_sample_stands_for_a_time_that_was_not_measured(fault):
    group = Group(lambda now: "silent" if 1 < now < 60 else using(300 if now < 60 else 0))
    group.read_after(0)
    asyncio.run(group.pass_time(1))
    group.is_down = fault == "server"
    asyncio.run(group.pass_time(58))
    group.is_down = False
    assert group.read_after(1)[0].value == 50


def test_what_cannot_be_measured_is_unknown():
    group = Group(lambda now: "silent" if now == 5 else using(300, None))
    group.read_after(0)
    assert group.read_after(5)[0].problem == "silent"
    cpu, memory = group.read_after(5)
    assert (cpu.value, memory.problem) == (100, PAGE_CACHE)


@pytest.mark.parametrize(("busy", "is_doubted"), [(2.0, True), (None, True), (0.1, False)])
def test_short_processes_earlier_in_the_period_still_forbid_scaling_in(busy, is_doubted):
    group = Group(lambda now: using(0, pids=[str(now)] if now < 8 else []))
    group.busy = busy
    group.read_after(0)
    assert bool(group.read_after(10)[0].problem) == is_doubted
    assert group.read_after(10)[0].problem is None


def test_many_allocations_are_sampled_less_often_and_a_dropped_job_not_at_all():
    group = Group(lambda _: using(0))
    group.count = 2000
    group.read_after(0)
    assert asyncio.run(group.usage.step()) >= 15
    group.usage.keep_only(())
    group.requests = 0
    asyncio.run(group.pass_time(3))
    assert group.requests == 0
