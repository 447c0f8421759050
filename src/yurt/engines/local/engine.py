"""The local engine. What only some runs need is imported when they need it."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from yurt.base.errors import Say, YurtError
from yurt.engines.base import Engine, Running
from yurt.engines.local.machine import LocalMachine
from yurt.engines.local.process import Exits, Process, SubreapedProcess
from yurt.engines.local.supervise import Supervised
from yurt.machine.open_files import open_files
from yurt.model import odd_variables
from yurt.model.environment import for_cached_job
from yurt.model.resources import Resources
from yurt.model.specs import WorkerSpec
from yurt.model.starting import SHARE_VARIABLE, EngineOptions, Shortage, StartFailed, Waiting
from yurt.model.worker import Adopted, BuildStep, Call, Role, Worker
from yurt.policy.capacity.headroom import Allowance

if TYPE_CHECKING:
    from yurt.engines.local.build_processes import BuildProcesses
    from yurt.engines.local.container import LocalImages
    from yurt.engines.local.diagnostics import LocalDiagnostics
    from yurt.engines.local.warm import WarmWorkers
    from yurt.engines.members import Members
    from yurt.model.pools import MemberSpec


class _Environment(NamedTuple):
    encoded: dict[bytes, bytes]
    restoring: tuple[str, ...]  # Goes before the command, to give carried variables their names.

    @classmethod
    def of(cls, env: Mapping[str, str]) -> _Environment:
        # A shell drops variables whose names it could not spell, such as exported functions.
        carried, restoring = odd_variables.through_a_shell(env)
        pairs = (*env.items(), *carried.items())
        return cls({os.fsencode(name): os.fsencode(value) for name, value in pairs}, restoring)


class LocalEngine(Engine):
    machine: LocalMachine

    def __init__(self, options: EngineOptions, say: Say) -> None:
        if sys.platform != "linux":
            raise YurtError("the local engine needs Linux")
        super().__init__(options, say)
        self.machine = LocalMachine(options, self.say_once)
        self.pools = _LocalPools(self.machine.capacity, options)
        self._environment = _Environment.of(os.environ)  # Encoded once, for all the jobs.
        self._small_environment = cache(
            lambda passed: _Environment.of(for_cached_job(os.environ, passed))
        )
        self._exits: Exits | None = None

    @cached_property
    def images(self) -> LocalImages:  # type: ignore[override]
        from yurt.engines.local.container import LocalImages

        return LocalImages(self.machine, self.options, self.say_once)

    @cached_property
    def diagnostics(self) -> LocalDiagnostics:  # type: ignore[override]
        from yurt.engines.local.diagnostics import LocalDiagnostics

        return LocalDiagnostics(self.machine, self.images)

    @cached_property
    def warm(self) -> WarmWorkers:  # type: ignore[override]
        from yurt.engines.local.warm import WarmWorkers

        return WarmWorkers(self._start_process, self.machine.sizes)

    def largest(self, spec: WorkerSpec) -> Resources:
        return self.machine.capacity

    def refusal(self, spec: WorkerSpec) -> str | None:
        return self.machine.refusal(spec)

    async def open(self, home: Path) -> None:
        self.machine.open(home)
        self._exits = Exits()

    async def close(self) -> None:
        self.machine.close()
        if self._exits:
            self._exits.close()

    def allowances(self) -> list[Allowance]:
        processes = self.machine.free_processes()
        return [processes, open_files()] if processes else [open_files()]

    async def start(self, worker: Worker, waiting: Waiting) -> Running:
        if worker.services:
            from yurt.engines.local.services import WithServices

            return await WithServices(worker, self._services_home).start(self._start_alone, waiting)
        return await self._start_alone(worker, waiting)

    @cached_property
    def _services_home(self) -> Path:
        from yurt.engines.local.services import make_home

        return make_home(self.machine)

    @cached_property
    def _build(self) -> BuildProcesses:
        from yurt.engines.local.build_processes import BuildProcesses

        return BuildProcesses()

    async def _start_alone(self, worker: Worker, waiting: Waiting) -> Supervised:
        if worker.peers is not None and "YURT_PEERS_FILE" not in worker.env:
            (folder := self.machine.home / f"{worker.id}.peers").mkdir(exist_ok=True)
            (folder / "peers").write_text(worker.peers)
            env = worker.env | {"YURT_PEERS_FILE": str(folder / "peers")}
            worker = replace(worker, env=env).with_files(mounts=(folder,))
        started: Supervised
        try:
            if worker.spec.image:
                started = await self.images.start(worker, worker.spec.image, waiting)
            elif isinstance(worker.role, Adopted):
                assert self._exits
                started = self._build.adopt(worker, worker.role.pids, self._exits)
            elif isinstance(worker.role, BuildStep):
                cgroup = self.machine.make_cgroup(worker, [])
                started = self._build.start_step(worker, worker.role.launcher, cgroup)
            elif isinstance(worker.role, Call):
                started = self.warm.start(worker, worker.role)
            else:
                started = self._start_process(worker)
        except OSError as error:
            if error.errno == errno.EAGAIN:
                raise Shortage(str(self.machine.free_processes() or "processes")) from None
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise Shortage(str(open_files())) from None
            raise StartFailed(f"cannot start a worker: {error}") from None
        started.sizes = self.machine.sizes
        return started

    def _start_process(self, worker: Worker) -> Supervised:
        assert self._exits
        machine, grace = self.machine, self.options.grace
        code_file = f"{machine.home}/{worker.id}.code"
        paths = {name: folder.path for name, folder in worker.files.folders.items() if folder.path}
        own = worker.env | paths | {"YURT_CODE_FILE": code_file, SHARE_VARIABLE: worker.share}
        inherited, restoring = self._environment
        if not worker.inherits_env:
            inherited, restoring = self._small_environment(worker.spec.pass_env)
        env = inherited | {name.encode(): value for name, value in own.items()}
        if restoring and "=" not in worker.command[0]:
            worker = replace(worker, command=(*restoring, *worker.command))
        join_files, displaced = machine.overrides_of(worker.spec)
        machine.warn_of_missing_limits(worker.spec)
        cgroup = machine.make_cgroup(worker, displaced)
        if worker.role is Role.BUILD_TOOL:
            process = self._build.tool(worker, code_file, grace, cgroup)
        else:
            process = (Process if cgroup else SubreapedProcess)(worker, code_file, grace, cgroup)
            process.sampler_enforces = machine.root is None and "memory" not in displaced
        try:
            process.start((cgroup.join_files if cgroup else []) + join_files, env, self._exits)
        except OSError:
            process.close_log()
            if cgroup:
                cgroup.remove()
            raise
        return process


class _LocalPools:
    def __init__(self, capacity: Resources, options: EngineOptions) -> None:
        self._capacity = capacity
        # A member's supervisor leaves this cgroup, and could not work the capacity out again.
        self._options = replace(options, capacity_cpu=capacity.cpu, capacity_memory=capacity.memory)

    def refusal(self, member: MemberSpec) -> None:
        """Whatever can be a job here can be a member."""

    def most_members(self, spec: WorkerSpec, *, one_per_node: bool) -> int:
        from yurt.engines.members import fitting

        return 1 if one_per_node else fitting(spec, self._capacity)

    def members(self, folder: Path) -> Members:
        from yurt.engines.local.members import LocalMembers

        return LocalMembers(folder, self._options)
