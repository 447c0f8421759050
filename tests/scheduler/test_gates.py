"""What a gate can rely on. Times are seconds on a simulated clock."""

import asyncio

from tests.rigs.simulation import Machine, now
from yurt.model.reasons import causes, waits
from yurt.model.states import Status
from yurt.policy.jobs.lifecycle import Concluded
from yurt.scheduler.gates import Gate, Hold


class Scripted(Gate):
    def __init__(self, seconds=0, answer=None):
        self.seconds, self.answer, self.calls = seconds, answer, []

    def enter(self, job, tell):
        self.calls.append(("enter", now()))
        return Hold(waits.FILES, asyncio.sleep(self.seconds, self.answer))

    def leave(self, job):
        self.calls.append(("leave", now()))


def test_gates_are_passed_in_order_before_each_attempt_and_left_at_the_end(tmp_path):
    machine, gates = Machine(tmp_path), [Scripted(1), Scripted(10)]
    jobs = "{a: {run: exit 1, retry: [{when: 1, attempts: 2}]}}"
    machine.simulate(machine.yurt(jobs, gates=gates))
    assert machine.starts == {"a": [11, 22]}
    assert gates[1].calls == [("enter", 1), ("enter", 12), ("leave", 22)]


def test_a_job_can_end_at_a_gate(tmp_path):
    machine, gates = Machine(tmp_path), [Scripted(1, Concluded(Status.SUCCEEDED, causes.CACHED)), Scripted()]  # fmt: skip
    (result,) = machine.simulate(machine.yurt("{a: {run: exit 1}}", gates=gates))
    assert (result.ok, result.job("a").reason_kind, machine.starts) == (True, "cached", {})
    assert gates[1].calls == [("leave", 1)]


def test_cancelling_ends_a_hold_and_keeps_its_reason(tmp_path):
    def cancel_later(scheduler):
        asyncio.get_running_loop().call_later(5, scheduler.cancel)

    machine, gate = Machine(tmp_path), Scripted(3600)
    (result,) = machine.simulate(machine.yurt("{a: {run: 'true'}}", gates=[gate], script=cancel_later))  # fmt: skip
    assert gate.calls == [("enter", 0), ("leave", 5)]
    assert (result.status, result.job("a").last_wait.reason) == ("cancelled", waits.FILES.text)
