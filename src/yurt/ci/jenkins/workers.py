"""An agent's worker: its size, its services, and the Java, jar and certificates that start it."""

import asyncio
import hashlib
import os
import re
from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from secrets import randbelow

from msgspec.structs import replace

from yurt.base.atomic import write_atomically
from yurt.base.errors import InputError, YurtError
from yurt.base.text import refuse_special_files
from yurt.ci.jenkins.controller import Controller
from yurt.engines.members import Member
from yurt.model.agents import Jenkins
from yurt.model.ids import MemberId
from yurt.model.scripts import DEFAULT_SHELL, argv_of
from yurt.model.specs import Memory, WorkerSpec
from yurt.model.worker import EngineLog, Role, Worker
from yurt.policy.agents.decide import AgentRecord
from yurt.policy.agents.errors import least_java
from yurt.pools.controller import PoolController
from yurt.sizing.fit import why_unschedulable
from yurt.sizing.workers import growth_terms, size_variables, with_services
from yurt.store import logs

LOG_BYTES = 32 * 1024
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_FETCH, _START = (
    files(__package__).joinpath(name).read_text() for name in ("fetch_agent.sh", "start_agent.sh")
)

SINGLE_USE = (*DEFAULT_SHELL, "-c", _START)
PERMANENT = (*DEFAULT_SHELL, "-c", _FETCH + _START)


class AgentWorkers:
    def __init__(self, pools: PoolController, controller: Controller, purpose: str) -> None:
        self._pools, self._members, self._controller = pools, pools.members, controller
        identity = f"{pools.project.name} {pools.engine.options.engine} {self._members.scope}"
        digest = hashlib.blake2b(identity.encode(), digest_size=4).hexdigest()
        self.id_prefix = f"yurt-{purpose}-{digest}"
        self._folder = self._members.folder / self.id_prefix / "files"
        self._fetched: tuple[object, tuple[str, ...]] = None, ()
        self._fetching = asyncio.Lock()

    @property
    def settings(self) -> Jenkins:
        if (settings := self._pools.project.jenkins) is None:
            raise YurtError("the file has no 'jenkins' section any more")
        return settings

    def new_name(self) -> str:
        """An agent's secret follows from its name, so a name is never used again."""
        return str(MemberId(self.id_prefix, randbelow(10**15), 1))

    def refusal(self, spec: WorkerSpec) -> str | None:
        engine = self._pools.engine
        total = Memory((spec.declared or 0) + self.settings.agent_memory)
        for library, runtime in self.settings.java.items():
            if engine.machine and not os.path.isdir(runtime.path or ""):
                return f"java.{library} needs a 'path' that is a folder on this machine"
            is_on_node = not (runtime.url or runtime.volume or engine.machine)
            if is_on_node and spec.image:
                return f"java.{library} needs a 'volume' or a 'url', to reach an image on Nomad"
        try:
            reason = why_unschedulable(engine, replace(spec, memory=total))
        except InputError as error:
            reason = str(error)
        return reason and f"no machine can ever take it: {reason}"

    def largest(self, spec: WorkerSpec) -> int:
        """The most memory for a build and its services together."""
        most = self._pools.engine.largest(spec).memory - self.settings.agent_memory
        return min(most, self.settings.memory_max)

    def member(self, name: str, spec: WorkerSpec, record: AgentRecord) -> Member:
        """Raises ValueError if the file has changed too much since the record was made."""
        settings = self.settings
        if spec.services.keys() != record.services.keys():
            raise ValueError("its services have changed in the file")
        total = record.memory + settings.agent_memory  # The build is told only its own share.
        largest = self.largest(spec)
        cap = spec.memory_cap(spec.cpu, largest - sum(record.services.values()))
        cap = max(total, cap + settings.agent_memory)
        spec = replace(spec, memory=Memory(total), memory_max=Memory(cap if spec.grows else total))
        worker = Worker(
            spec=spec,
            memory=total,
            limit=total,
            growth=growth_terms(spec, name, total, cap),
            cpu=spec.cpu,
            id=name,
            id_prefix=self.id_prefix,
            name=name,
            project=self._pools.project.name,
            command=argv_of(settings.agent_run) or SINGLE_USE,
            env=spec.env | settings.agent_variables(name) | size_variables(record.memory, spec.cpu),
            workspace=self._folder,
            io=EngineLog(),
            role=Role.MEMBER,
        )
        folders = {f"YURT_JAVA_{key.upper()}": java for key, java in settings.java.items()}
        worker = with_services(worker, record.services, {}, {}, largest - record.memory)
        worker = worker.with_files(inputs=(), folders=folders)
        return Member(id=MemberId.parse(name), worker=worker, is_disposable=True)

    async def launch(self, member: Member) -> None:
        """Raises NoCapacity."""
        worker = member.worker
        if not self.settings.agent_run:
            least = {"YURT_LEAST_JAVA": str(least_java(self._controller.version))}
            worker = replace(worker, env=worker.env | least).with_files(inputs=await self._files())
        secrets = {"JENKINS_SECRET": await self._controller.secret_of(worker.id)}
        with self._pools.reservations.reserve(worker, self.id_prefix, lasting=False) as granted:
            await self._members.launch(replace(member, worker=worker, secrets=secrets), granted)

    async def _files(self) -> tuple[str, ...]:
        """Fetch the jar again after a restart of Jenkins, which may have been an upgrade."""
        authorities = certificates(self.settings)
        async with self._fetching:
            if self._fetched[0] != (key := (self._controller.session_id, authorities)):
                contents = {f"ca-{n}.pem": pem + b"\n" for n, pem in enumerate(authorities)}
                contents["agent.jar"] = await self._controller.agent_jar()
                self._folder.mkdir(parents=True, exist_ok=True)
                for name, content in contents.items():
                    write_atomically(self._folder / name, content)
                self._fetched = key, tuple(contents)
        return self._fetched[1]

    async def log_of(self, name: str, secrets: Collection[str]) -> list[str]:
        live = logs.lines_of(await self._members.logs.fetch(name, -LOG_BYTES, secrets))
        return logs.tail(self._log_file(name), LOG_BYTES)[0] or live

    async def remove(self, name: str) -> None:
        await self._members.remove(name, secrets=())  # Nothing to mask: the log is deleted.
        self._log_file(name).unlink(missing_ok=True)

    def _log_file(self, name: str) -> Path:
        return self._members.logs.file(self.id_prefix, MemberId.parse(name).index)


def certificates(settings: Jenkins) -> list[bytes]:
    """Split the file, since the agent reads only one from each `-cert`."""
    refuse_special_files(settings.ca_file, may_be_pipe=False)
    return _CERTIFICATE.findall(Path(settings.ca_file).read_bytes()) if settings.ca_file else []
