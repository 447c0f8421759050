"""How a job on Nomad ends when its task cannot be read, or answers late."""

import asyncio
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from yurt.engines.nomad.services import Services
from yurt.engines.nomad.task.task import Task
from yurt.engines.remote import running, stdio
from yurt.engines.remote.files.shipping import Shipping
from yurt.model.specs import WorkerSpec
from yurt.model.states import Outcome
from yurt.model.worker import Log, Role, Worker
from yurt.net import deadlines
from yurt.net.failures import Unreachable
from yurt.net.nomad.api import NomadError

RESULT = b"status=0\nbegan=1\nended=2\nuser=\nsystem=\ncode=\npacked=\nsees_cgroup=1\nend\n"
UNDER_WAY, PACKING = {"pack": b""}, {"pack": b"", "status": b"0\n"}
ENDED = PACKING | {"result": RESULT}
SILENT = Unreachable("no answer")
MISSING = NomadError(404, "stat alloc/data/yurt/a: no such file or directory", "ls")


class ScriptedTask(Task):
    """Each look gives the next of `looks`, and the last one lasts."""

    def __init__(self, looks, on_refresh):
        super().__init__(SimpleNamespace(patiently=self.pause), "a", asyncio.Event())
        self.allocation = {
            "ClientStatus": "running",
            "DesiredStatus": "run",
            "NodeName": "n",
            "NodeID": "n",
        }
        self.looks, self.on_refresh = list(looks), on_refresh

    async def files(self):
        self.seen = self.looks.pop(0) if len(self.looks) > 1 else self.looks[0]
        if isinstance(self.seen, Exception):
            raise self.seen
        return {name: {"Size": len(data)} for name, data in self.seen.items()}

    async def copy(self, name, start, end, write, folder=None):
        write(self.seen[name][start:end])

    async def refresh(self):
        self.allocation = self.allocation | self.on_refresh

    async def pause(self, _):
        await asyncio.sleep(0)


@pytest.fixture
def ending_after(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "STOP_TIMEOUT", 0)
    size = {"memory": 1, "limit": 1, "cpu": 1}
    names = {"id": "a", "name": "a", "project": "p", "workspace": Path()}
    worker = Worker(
        spec=WorkerSpec(),
        command=(),
        env={},
        io=Log(f"{tmp_path}/log"),
        role=Role.JOB,
        **size,
        **names,
    )

    async def follow(*looks, stopped_as=None, on_refresh=None):
        task, shipping = ScriptedTask(looks, on_refresh or {}), Shipping(tmp_path)
        job = running.RemoteRunning(
            task,
            worker,
            Services(task, worker, 0),
            shipping=shipping,
            grace=0,
            waiting=print,
            warn=print,
            release=print,
        )
        if stopped_as:
            job.stop(stopped_as)
        try:
            return await asyncio.wait_for(job.wait(), 15)
        finally:
            shipping.close()

    return lambda *looks, **options: asyncio.run(follow(*looks, **options))


@pytest.mark.parametrize("hidden_by", [SILENT, PACKING])
def test_a_job_that_ended_in_time_has_not_timed_out(ending_after, hidden_by):
    assert ending_after(*[hidden_by] * 9, ENDED, stopped_as=Outcome.TIMEOUT).outcome is Outcome.OK


@pytest.mark.parametrize("says_so", [True, False])
def test_a_job_has_left_no_outputs_only_if_its_task_says_so(ending_after, monkeypatch, says_so):
    brought = []

    async def bring_back(*_, succeeded):
        brought.append(succeeded)

    monkeypatch.setattr(Shipping, "bring_back", bring_back)
    look = ENDED | {"outputs": b"", "result": RESULT.replace(b"packed=", b"packed=1")}
    ending = ending_after(look | {"none": b""} if says_so else look, stopped_as=Outcome.CANCELLED)
    assert (ending.outcome, brought) == (
        (Outcome.OK, [True]) if says_so else (Outcome.CANCELLED, [])
    )


def test_one_that_is_seen_to_run_on_has(ending_after):
    assert ending_after(SILENT, UNDER_WAY, stopped_as=Outcome.TIMEOUT).outcome is Outcome.TIMEOUT


def test_one_that_is_never_seen_again_is_lost(ending_after, monkeypatch):
    monkeypatch.setattr(deadlines, "WORK_SECONDS", 0.001)
    assert ending_after(SILENT, stopped_as=Outcome.TIMEOUT).outcome is Outcome.LOST


def test_a_cancelled_one_is_not_waited_for(ending_after):
    assert ending_after(SILENT, stopped_as=Outcome.CANCELLED).outcome is Outcome.CANCELLED


@pytest.mark.parametrize("look", [MISSING, {}])
def test_an_emptied_folder_fails_the_attempt_unless_nomad_stopped_the_task(ending_after, look):
    ending = ending_after(UNDER_WAY, look)
    assert (ending.outcome, "was emptied" in ending.detail) == (Outcome.EXIT, True)
    stopped = {"ClientStatus": "complete", "DesiredStatus": "stop"}
    assert ending_after(look, on_refresh=stopped).outcome is Outcome.EVICTED


@pytest.mark.parametrize("has_lasted", [True, False])
def test_a_jobs_input_counts_as_whole_only_once_its_connection_is_heard_again(has_lasted):
    async def confirm(source):
        has_job_ended = asyncio.Event()

        async def shell(*_, on_output, **__):
            on_output()
            await has_job_ended.wait()
            if not has_lasted:
                raise SILENT
            on_output()
            await asyncio.Event().wait()

        feeder = stdio.Feeder(SimpleNamespace(shell=shell, box_path="box"), source, print)
        await asyncio.sleep(0)
        has_job_ended.set()
        await feeder.confirm()
        return feeder.fault

    with open(os.devnull) as source:
        assert asyncio.run(confirm(source.fileno())) == (None if has_lasted else "no answer")
