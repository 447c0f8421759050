"""Scripts in a task, behind a driver that may report an exec's end before it has begun."""

import asyncio
import subprocess

import pytest

from tests.rigs.nomad_tasks import allocation, task_behind
from yurt.engines.members import Member
from yurt.engines.nomad.members import NomadMembers
from yurt.engines.remote.task import TaskUnusable
from yurt.model.ids import MemberId
from yurt.model.specs import WorkerSpec
from yurt.model.states import Outcome
from yurt.model.worker import Role, Worker
from yurt.net.failures import Unreachable


class HastyDriver:
    """For each exec in turn, `cuts` has the number of chunks after which it reports status 0."""

    def __init__(self, *cuts):
        self.cuts = list(cuts)

    async def exec(self, allocation, task, command, stdin, received, is_quick):
        cut = self.cuts.pop(0) if self.cuts else None
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            if cut != 0:
                received(process.stdout.read(1))
                sent = 0
                async for chunk in stdin:
                    process.stdin.write(chunk)
                    if (sent := sent + 1) == cut:
                        break
            output = process.communicate()[0].decode().strip()
        return (process.returncode, output) if cut is None else (0, "")


class ForgetfulClient:
    namespace = "default"

    async def exec(self, *_, **__):
        raise Unreachable('exec in a Nomad task failed: task "job" not started yet.')

    async def get(self, *_, **__):
        return []

    send = send_once = get


def append(driver, file):
    async def chunks():
        for chunk in (b"one\n", b"two\n"):
            yield chunk

    script = 'echo run >>"$1"; cat >>"$1"; echo done; exit 3'
    return asyncio.run(task_behind(driver).shell(script, str(file), stdin=chunks()))


def test_a_script_runs_once_with_all_its_input(tmp_path):
    assert append(HastyDriver(0, 0), tmp_path / "file") == (3, "done")
    assert (tmp_path / "file").read_text() == "run\none\ntwo\n"


@pytest.mark.parametrize("cuts", [[2], [0] * 9])
def test_input_that_was_cut_off_is_no_success(tmp_path, cuts):
    with pytest.raises(Unreachable, match="before its command had its input"):
        append(HastyDriver(*cuts), tmp_path / "file")


@pytest.mark.parametrize(
    ("status", "state", "failure"),
    [
        ("running", "running", TaskUnusable),
        ("running", "pending", Unreachable),  # Only a sidecar runs.
        ("pending", "pending", Unreachable),
    ],
)
def test_a_client_that_denies_the_start_which_it_reported_is_given_up(status, state, failure):
    task = task_behind(ForgetfulClient(), status, state)
    with pytest.raises(Unreachable) as raised:
        asyncio.run(task.shell("true"))
    assert raised.type is failure


def test_a_member_in_such_a_task_is_lost_and_so_not_blamed(tmp_path):
    names = {"id": "p-0-1", "name": "p", "project": "p", "workspace": tmp_path}
    size = {"memory": 2**25, "limit": 2**25, "cpu": 1}
    spec = WorkerSpec(transfer=False)
    worker = Worker(role=Role.MEMBER, spec=spec, command=("true",), env={}, **names, **size)
    member = Member(id=MemberId("p", 0, 1), worker=worker)

    async def launch():
        members = NomadMembers(tmp_path, ForgetfulClient(), None, 0)
        members._task(worker.id).allocation = allocation()
        await members.launch(member, None)
        return await members.observe("p", {worker.id: member})

    assert asyncio.run(launch())[worker.id].outcome is Outcome.LOST
