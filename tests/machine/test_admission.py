"""Admission, the ledger and the governor, with a real store. Times are on a simulated clock."""

import asyncio
import functools
from contextlib import ExitStack

import msgspec
import pytest

from tests.rigs.simulation import Machine, SimulatedLoop
from tests.rigs.workspace import MIB, spike
from yurt.cli.commands.top import tables
from yurt.machine.admission import MOST_SUBMITTED, MachineAdmission, admission_for
from yurt.machine.gpus import Cards
from yurt.machine.growing_size import GrowingSizes
from yurt.machine.ledger import storage
from yurt.machine.ledger.overview import overview
from yurt.machine.ledger.storage import FRONT_OF_LINE, SILENT_SECONDS
from yurt.model.reasons.reason import Why
from yurt.model.resources import Resources
from yurt.model.specs import WorkerSpec
from yurt.policy.capacity.accounts import Claim, MemberHolder, RunHolder, TmpfsHolder
from yurt.store.owners import Owner
from yurt.store.store import Store

# As the last release stored them, for the members db-0 (64MB, one_per_node) and web-0 (`auto`).
RELEASED_DB = bytes.fromhex(
    "84a5686f6c647381a464622d3095969264ce04000000ac73686f7020706f6f6c206462c2c3c2c2cb4098432e1d2145"
    "6c0000c2a6686f6c64657281a9776f726b7370616365b12f746d702f6c65646765722d6f6c642f77a8636170616369"
    "747992cd07d0ce3e800000a57069706573929090"
)
RELEASED_WEB = bytes.fromhex(
    "84a5686f6c647381a57765622d30959692ccface10000000c0c3c3c3c2cb4098479b3d1737aa0000c2a6686f6c6465"
    "7281a9776f726b7370616365b12f746d702f6c65646765722d6f6c642f77a8636170616369747992cd07d0ce3e8000"
    "00a57069706573929090"
)


class Host:
    """A machine with no cgroups, on which the test plays each yurt's scheduler."""

    share, limit_group, elastic_limit = "", None, None
    capacity, available = Resources(2000, 1000 * MIB), None
    cards = Cards({"YURT_CAPACITY_GPU": ""})

    def __init__(self, store, stack):
        self.store, self._stack, self.sizes = store, stack, GrowingSizes()

    def left_below_limits(self):
        return None

    def available_memory(self):
        return self.available

    def limits_together(self, spec):
        return False

    def limit_groups(self, limits, leftovers, *, may_defer):
        self.limits = limits

    def owner(self):
        owner = Owner(self.store.owners)
        self._stack.callback(owner.leave)
        return owner

    def yurt(self, name, mebibytes, cores=0.1, holder=None, **keys):
        """A process that asks for one job."""
        holder = holder or RunHolder("exec", 1, 1, "/")
        made = MachineAdmission(self.store, self, self.owner().id, "shop", holder)
        size = Resources.of(cores, mebibytes * MIB)
        made.request(name, 0, WorkerSpec(memory=size.memory, **keys), lambda: size)
        return made

    def admit(self, process):
        with self.store.transaction():
            return process.admit()


@pytest.fixture
def host(tmp_path):
    with Store(tmp_path) as store, ExitStack() as stack:
        yield Host(store, stack)


def simulated(test):
    @functools.wraps(test)
    def run(**fixtures):
        with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
            runner.run(test(**fixtures))

    return run


@pytest.mark.parametrize(
    ("keys", "most"),
    [("cpu: 1", 2), ("cpu: 0.1, memory: 300MB", 3), ("cpu: 0.1, one_per_node: true", 1)],
)
def test_jobs_start_as_they_fit(tmp_path, keys, most):
    machine = Machine(tmp_path)
    machine.simulate(machine.yurt(f"{{a: {{matrix: {{n: [1, 2, 3, 4, 5, 6]}}, run: sleep 5, {keys}}}}}"))  # fmt: skip
    starts = sorted(round(start / 5) for (start,) in machine.starts.values())
    assert starts == [number // most for number in range(6)]


def test_twelve_yurts_share_one_capacity_in_the_order_they_came(tmp_path):
    machine, job = Machine(tmp_path), "{{j{}: {{cpu: 0.1, memory: 300MB, run: compute 10}}}}"
    machine.simulate(*(machine.yurt(job.format(n), at=n / 100) for n in range(12)))
    assert [round(machine.starts[f"j{n}"][0]) for n in range(12)] == [
        n // 3 * 10 for n in range(12)
    ]


def test_a_big_job_is_not_starved_by_its_own_runs_small_ones(tmp_path):
    machine = Machine(tmp_path)
    small = f"{{matrix: {{n: {list(range(12))}}}, run: compute 2}}"
    machine.simulate(
        machine.yurt(f"{{s: {small}, big: {{cpu: 2, run: 'true'}}}}", later={"big": 1})
    )
    assert round(machine.starts["big"][0]) == 2


def test_the_youngest_job_over_its_reservation_gives_way(tmp_path):
    machine = Machine(tmp_path)
    jobs = f"""{{old: {{cpu: 0.3, run: {spike(500)}; sleep 9}},
        young: {{cpu: 0.2, run: sleep 1; {spike(600)}; sleep 9}},
        modest: {{cpu: 0.1, run: {spike(20)}; sleep 9}}}}"""
    (result,) = machine.simulate(machine.yurt(jobs))
    outcomes = [[attempt.outcome for attempt in job.attempts] for job in result.jobs]
    assert outcomes == [["ok"], ["evicted", "ok"], ["ok"]]
    first, second = result.job("young").attempts
    assert second.memory_bytes >= 2 * first.memory_bytes


class Growing:
    def __init__(self):
        self.used = 0

    def usage(self):
        return self.used

    def held_by_services(self):
        return 0

    def set_oom_score(self, score):
        pass


@simulated
async def test_growing_jobs_are_measured_more_often_only_as_memory_runs_out(host):
    host.capacity = Resources(3000, 4000 * MIB)
    process = MachineAdmission(host.store, host, host.owner().id, "shop", RunHolder("run", 1, 1, "/"))  # fmt: skip
    jobs = {"a": Growing(), "b": Growing()}
    for name in jobs:
        process.request(name, 0, WorkerSpec(), lambda: Resources.of(1, 100 * MIB))
    host.admit(process)
    pauses = []
    for mebibytes in (100, 1500, 1750, 1950):
        jobs["a"].used = jobs["b"].used = mebibytes * MIB
        process.poll(jobs)
        pauses.append(round(process.poll_seconds, 3))
    assert pauses == [0.25, 0.122, 0.061, 0.025]
    jobs["a"].used = jobs["b"].used = 100 * MIB
    host.admit(host.yurt("c", 10))
    for _ in range(3):
        process.poll(jobs)
    assert process.poll_seconds == 0.1  # Another yurt may need this one to act.


@simulated
async def test_the_members_of_the_last_release_are_counted(host):
    db, web = host.owner(), host.owner()
    host.store.ledger.put(db.id, "", RELEASED_DB)
    host.store.ledger.put(web.id, "", RELEASED_WEB)
    (web.folder / "usage").write_text(f"{300 * MIB} 7:/group")
    big, twin = host.yurt("big", 700), host.yurt("db-1", 1, one_per_node="pool db")
    assert host.admit(big) == host.admit(twin) == []
    assert big.why_waiting("big").kind is Why.ROOM_NEVER_FREED
    assert twin.why_waiting("db-1").text == "waits for db-0 to end (one_per_node)"
    assert host.admit(host.yurt("fits", 636)) == ["fits"]
    assert list(host.limits) == ["7:/group"]
    seen = msgspec.to_builtins(overview(host.store, host, is_given=False))
    assert seen["held"] == {"cpu": 0.45, "memory_bytes": 1000 * MIB}
    members = {row["name"]: row["auto"] for row in seen["holders"] if row["kind"] == "member"}
    assert members == {"db-0": False, "web-0": True}


@pytest.mark.parametrize(
    ("stored", "holder"),
    [
        ({}, MemberHolder()),
        (
            {"holder": {"kind": "exec", "run": 2, "pid": 3, "workspace": "/"}, "pipes": [[4], []]},
            RunHolder("exec", 2, 3, "/", ({4}, set())),
        ),
        (
            {"holder": {"kind": "tmpfs", "run": 2}, "files": [[b"/dev/shm/a", 5, 64]]},
            TmpfsHolder(2, [(b"/dev/shm/a", 5, 64)]),
        ),
    ],
    ids=["store format 2", "run", "tmpfs"],
)
def test_each_kind_of_old_account_is_read(stored, holder):
    claim = [[100, 64], None, False, True]
    stored |= {"holds": {"a": [claim, 7.5, 0]}, "want": [[1, 2], 3.0, 4.0]}
    account = storage.decode(msgspec.msgpack.encode(stored | {"first_waiting": ["b", claim]}))
    assert account.grants["a"].claim == Claim(Resources(100, 64), lasting=True)
    assert account.first_waiting == ("b", account.grants["a"].claim)
    assert (account.holder, account.pending.since) == (holder, 3)
    assert storage.decode(storage.encode(account)) == account


@simulated
async def test_a_counted_resource_is_shared_out_and_shown(host):
    host.capacity += Resources(counts={"licence": 3})
    first, second = (host.yurt(name, 1, resources={"licence": 2}) for name in "ab")
    assert (host.admit(first), host.admit(second)) == (["a"], [])
    totals, holders, waiters = tables(overview(host.store, host, is_given=False))
    assert [row[-1] for row in totals] == ["LICENCE", "3", "2", "1"]
    assert holders[1][holders[0].index("LICENCE")] == "2"
    assert second.why_waiting("b").text.startswith("waits for 2 licence; 1 is free")
    assert (waiters[1][0], second.poll({})) == ("b", False)
    first.release("a")
    host.admit(first)
    assert second.poll({})
    assert host.admit(second) == ["b"]


@simulated
async def test_what_other_programs_use_is_not_handed_out_but_one_job_always_runs(host):
    host.available = 350 * MIB
    first, second, small = host.yurt("a", 400), host.yurt("b", 400), host.yurt("c", 10)
    assert (host.admit(first), host.admit(second)) == (["a"], [])
    assert "other programs" in second.why_waiting("b").text
    host.available = 1000 * MIB
    await asyncio.sleep(1)
    assert second.poll({})
    assert (host.admit(second), host.admit(small)) == (["b"], ["c"])


@simulated
async def test_an_engine_with_a_scheduler_gets_a_limited_number_of_jobs_by_priority():
    slots = admission_for(None, None, None)
    for number in range(MOST_SUBMITTED + 2):
        slots.request(str(number), number, WorkerSpec(), pytest.fail)
    assert len(slots.admit()) == MOST_SUBMITTED
    assert slots.waiting(5) == ["1", "0"]
    assert slots.why_waiting("0").kind is Why.ROOM
    slots.withdraw("1")
    slots.release("7")
    assert slots.admit() == ["0"]


@simulated
async def test_suspended_waiters_keep_nobody_from_the_front_of_the_line(host):
    holder = host.yurt("holder", 1000)
    host.admit(holder)
    line = [host.yurt(f"w{number}", 600) for number in range(FRONT_OF_LINE + 3)]
    for waiter in line:
        await asyncio.sleep(0.1)
        host.admit(waiter)
    assert line[0].poll_seconds < line[1].poll_seconds
    await asyncio.sleep(SILENT_SECONDS + 1)
    earlier, later = line[-2:]
    earlier.poll({})
    holder.release("holder")
    host.admit(holder)
    assert (len(host.admit(later)), len(host.admit(earlier))) == (0, 1)


@simulated
async def test_a_waiter_asks_for_less_cpu_once_a_member_has_taken_some_for_good(host):
    holder, waiter = host.yurt("holder", 1, cores=1), host.yurt("all", 1, cores=2)
    assert (host.admit(holder), host.admit(waiter), waiter.poll({})) == (["holder"], [], False)
    assert host.admit(host.yurt("db-0", 1, holder=MemberHolder())) == ["db-0"]
    holder.release("holder")
    host.admit(holder)
    assert waiter.poll({})
    assert host.admit(waiter) == ["all"]
