"""A service beside a job that is over before the service's task has caught up."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from yurt.engines.nomad import services
from yurt.engines.nomad.task.task import Task
from yurt.model.specs import Service, WorkerSpec
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Log, Role, Worker

RESULT = b"status=143\nbegan=1\nended=2\nuser=\nsystem=\ncode=\nstopped=1\nend\n"


class SlowTask(Task):
    """The servers have not heard that it runs, and its service acts only on the third look."""

    def __init__(self):
        super().__init__(None, "a", asyncio.Event())
        self.allocation = {"ClientStatus": "pending", "NodeName": "n"}
        self.present, self.coming = {}, []

    async def shell(self, script, *_, stdin=None, **__):
        launched, stopped = {"begun": b"", "log": b"up\n"}, {"log": b"up\nbye\n", "result": RESULT}
        self.coming = [{}, {}, launched if stdin else stopped]
        return 0, ""

    async def files(self, folder=None):
        if self.coming:
            self.present |= self.coming.pop(0)
        return {name: {"Size": len(data), "ModTime": ""} for name, data in self.present.items()}

    async def copy(self, name, start, end, write, folder=None):
        write(self.present.get(name, b"")[start:end])

    async def refresh(self):
        pass


def test_the_job_waits_for_the_services_command_and_its_ending_for_the_whole_log(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(services, "POLL_SECONDS", 0)
    log, spec = tmp_path / "db.log", Service(command=("db",), worker=WorkerSpec())
    sizes = {"memory": 1, "limit": 1, "cpu": 1}
    names = {"id": "a", "name": "a", "project": "p", "workspace": Path()}
    job = Worker(role=Role.JOB, spec=WorkerSpec(), command=("job",), env={}, **sizes, **names)
    service = replace(job, role=Role.SERVICE, io=Log(str(log)))
    job = replace(job, spec=WorkerSpec(services={"db": spec}), services={"db": service})

    async def attempt():
        beside = services.Services(task := SlowTask(), job, grace=60)
        await beside.start(".", print)
        assert "begun" in task.present
        return await beside.conclude(Ending(outcome=Outcome.OK))

    assert asyncio.run(attempt()).services["db"].outcome is Outcome.OK
    assert log.read_text() == "up\nbye\n"
