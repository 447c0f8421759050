"""Scripts in a task, behind a driver that may report an exec's end before it has begun."""

import asyncio
import subprocess
from types import SimpleNamespace

import pytest

from yurt.engines.nomad.task.task import Task
from yurt.engines.remote.task import TaskUnusable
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


def task_behind(driver, status="running", state="running"):
    task = Task(driver, "job", asyncio.Event())
    task.allocation = {"ID": "a", "NodeID": "n", "NodeName": "n", "DesiredStatus": "run"}
    task.allocation |= {"ClientStatus": status, "TaskStates": {"job": {"State": state}}}
    return task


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
    async def refuse(*_, **__):
        raise Unreachable('exec in a Nomad task failed: task "job" not started yet.')

    task = task_behind(SimpleNamespace(exec=refuse), status, state)
    with pytest.raises(Unreachable) as raised:
        asyncio.run(task.shell("true"))
    assert raised.type is failure
