"""Scripts in a task, behind a driver that may report an exec's end before it has begun."""

import asyncio
import subprocess
from types import SimpleNamespace

import pytest

from yurt.engines.nomad.task.task import Task
from yurt.engines.remote import delivery
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome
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


def append(driver, file):
    async def chunks():
        for chunk in (b"one\n", b"two\n"):
            yield chunk

    script = 'echo run >>"$1"; cat >>"$1"; echo done; exit 3'
    task = Task(driver, "job", asyncio.Event())
    task.allocation = {"ID": "a"}
    return asyncio.run(task.shell(script, str(file), stdin=chunks()))


def test_a_script_runs_once_with_all_its_input(tmp_path):
    assert append(HastyDriver(0, 0), tmp_path / "file") == (3, "done")
    assert (tmp_path / "file").read_text() == "run\none\ntwo\n"


@pytest.mark.parametrize("cuts", [[2], [0] * 9])
def test_input_that_was_cut_off_is_no_success(tmp_path, cuts):
    with pytest.raises(Unreachable, match="before its command had its input"):
        append(HastyDriver(*cuts), tmp_path / "file")


def test_a_task_that_nomad_never_finishes_starting_is_lost_and_so_tried_again(monkeypatch):
    allocation = {"ID": "a", "CreateIndex": 1, "ClientStatus": "pending", "DesiredStatus": "run"}
    allocation |= {"NodeID": "n", "NodeName": "n"}

    async def refuse(*_, **__):
        raise Unreachable('exec in a Nomad task failed: task "job" not started yet.')

    async def allocations(_):
        return [allocation]

    async def deliver():
        task = Task(SimpleNamespace(exec=refuse, get=allocations), "job", asyncio.Event())
        task.allocation = allocation
        worker = SimpleNamespace(id="a", is_job=True, spec=SimpleNamespace(transfer=False))
        await delivery.Delivery(None)._insist(task, worker, None, print, str)

    monkeypatch.setattr(delivery, "DELIVERY_TRIES", 1)
    with pytest.raises(StartFailed) as raised:
        asyncio.run(deliver())
    assert raised.value.outcome is Outcome.LOST
