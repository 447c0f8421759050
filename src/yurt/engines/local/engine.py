"""The local engine."""

import asyncio
import errno
import logging
import os
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from yurt.base.errors import Say, YurtError
from yurt.base.kernel_files import read
from yurt.base.units import MIB, format_size
from yurt.engines.base import Engine, Running
from yurt.engines.local.exits import Exits
from yurt.engines.local.process import Process, SubreapedProcess
from yurt.machine import host as machine
from yurt.machine import limit_group, placement
from yurt.machine.cgroups import overrides
from yurt.machine.cgroups.base import Cgroup, CgroupLimits, NoCgroups
from yurt.machine.cgroups.find import make_root, memory_cgroup, root_folders
from yurt.machine.cgroups.inherited import memory_limits, pids_limits
from yurt.machine.cgroups.mounts import hierarchies
from yurt.machine.cleanup import CleanupProcess
from yurt.machine.nesting import enclosing_job
from yurt.machine.open_files import open_files
from yurt.machine.process_limits import free_processes
from yurt.machine.sweep import sweep
from yurt.model import odd_variables
from yurt.model.resources import Resources
from yurt.model.specs import WorkerSpec
from yurt.model.starting import SHARE_VARIABLE, EngineOptions, Finding, Shortage, StartFailed
from yurt.model.worker import Worker
from yurt.policy.capacity.headroom import Allowance

if TYPE_CHECKING:
    from yurt.engines.local.build_processes import BuildProcesses
    from yurt.engines.local.runtime import Runtime
    from yurt.engines.members import Members

log = logging.getLogger(__name__)

_FEWEST_PROCESSES = 8  # For yurt's own helpers and threads, and one job under a subreaper.


class LocalEngine(Engine):
    capacity: Resources

    def __init__(self, options: EngineOptions, say: Say) -> None:
        if sys.platform != "linux":
            raise YurtError("the local engine needs Linux")
        super().__init__(options, say)
        self._mounted = hierarchies()
        usable = machine.usable(self._mounted)
        cpu, memory = options.capacity_cpu or usable.cpu, options.capacity_memory or usable.memory
        self._outer = outer = enclosing_job(self._mounted)
        if outer:
            self.share, cpu = outer.worker, min(cpu, outer.cores)
            memory = min(memory, usable.memory, (outer.memory or memory) // MIB * MIB)
        self.capacity = Resources.of(cpu, memory)
        log.debug("the capacity is %s", self.capacity)
        self._attributes = machine.attributes()
        # A shell drops variables whose names it could not spell, such as exported functions.
        carried, self._restoring = odd_variables.through_a_shell(os.environ)
        # Encoded once, for all the jobs.
        self._environment = dict(os.environb) | {
            k.encode(): os.fsencode(v) for k, v in carried.items()
        }
        self._cleanup: CleanupProcess | None = None
        self._runtime: Runtime | None = None
        self._finding_runtime = asyncio.Lock()
        self._root: Cgroup | None = None
        self._no_cgroups: NoCgroups | None = None
        self._systemd: str | None = None
        self._group: limit_group.LimitGroup | None = None

    async def open(self, home: Path) -> None:
        self._home, self._label = home, f"yurt.owner={home.name}"
        processes = free_processes(pids_limits(self._mounted))
        if processes and processes.free < _FEWEST_PROCESSES:
            raise YurtError(
                f"there are too few {processes}: {max(0, processes.free)} more may start, "
                f"and yurt needs {_FEWEST_PROCESSES}"
            )
        try:
            try:
                self._systemd = placement.settle(home)
            finally:  # Only now, so that the cleanup process is wherever this process has gone.
                self._exits = Exits()
                self._cleanup = CleanupProcess(home)
            self._mounted, name = hierarchies(), f"yurt-{home.name}"
            self._cleanup.register(cgroups=root_folders(self._mounted, name))
            self._root = make_root(self._mounted, name)
            outer = self._outer.cgroup if self._outer else None
            self._group = limit_group.LimitGroup(self._root, home, self._cleanup, outer)
            self.limit_group = self._group.id
        except NoCgroups as problem:
            log.debug("no cgroups: %s", problem)
            if self.options.require_cgroups:
                raise YurtError(f"cgroups are required, but {problem}; {problem.fix}") from None
            self._no_cgroups = problem

    async def close(self) -> None:
        if self._cleanup:
            sweep(str(self._home))
            self._cleanup.dismiss()
            if self._group:
                self._group.close()
            self._exits.close()

    def largest(self, spec: WorkerSpec) -> Resources:
        return self.capacity

    def refusal(self, spec: WorkerSpec) -> str | None:
        overrides.check_paths(spec, self._mounted)
        for constraint in spec.constraints:
            if constraint.attribute not in self._attributes:
                self.say_once(f"ignored the constraint '{constraint}': only Nomad can answer it")
            elif not constraint.holds(self._attributes):
                actual, advice = (
                    self._attributes[constraint.attribute],
                    constraint.advice(self._attributes),
                )
                if not constraint.holds_for_the_release(actual):
                    return f"it asks for {constraint}, and this machine has {actual}{advice}"
                self.say_once(f"'{constraint}' is met here, but would not be on Nomad{advice}")
        if (spec.declared or 0) > self.capacity.memory:
            wanted, have = format_size(spec.declared or 0), format_size(self.capacity.memory)
            source = "the memory of the job that yurt is in" if self._outer else "--capacity-memory"
            return f"it asks for {wanted} of memory, and the capacity is {have} ({source})"
        # In a job, one that asks for too much runs by itself.
        if spec.cpu > self.capacity.cpu and not (self._outer or spec.takes_all_cpu):
            have = f"{self.capacity.cpu:g} (--capacity-cpu)"
            return f"it asks for {spec.cpu:g} CPU, and the capacity is {have}"
        return None

    async def start(self, worker: Worker, waiting: Say) -> Running:
        if worker.services:
            from yurt.engines.local.services import WithServices

            return await WithServices(worker, self._services_home).start(self._start_alone, waiting)
        return await self._start_alone(worker, waiting)

    @cached_property
    def _services_home(self) -> Path:
        from yurt.base.short_paths import link_for, shortened
        from yurt.engines.local.services import home_for_root

        assert self._cleanup
        folder = home_for_root() or self._home / "services"
        try:
            self._cleanup.register(links=[str(link_for(folder))], folders=[str(folder)])
            folder.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise StartFailed(f"cannot start a service: {error}") from None
        return shortened(folder)

    async def _start_alone(self, worker: Worker, waiting: Say) -> Running:
        if worker.peers is not None and "YURT_PEERS_FILE" not in worker.env:
            (folder := self._home / f"{worker.id}.peers").mkdir(exist_ok=True)
            (folder / "peers").write_text(worker.peers)
            env = worker.env | {"YURT_PEERS_FILE": str(folder / "peers")}
            worker = replace(worker, env=env, mounts=(folder,))
        try:
            if worker.spec.image:
                return await self._start_container(worker, worker.spec.image, waiting)
            if worker.launcher:
                return self._build.start_step(worker, self._make_cgroup(worker, []))
            return self._start_process(worker)
        except OSError as error:
            if error.errno == errno.EAGAIN:
                raise Shortage(str(self._free_processes() or "processes")) from None
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise Shortage(str(open_files())) from None
            raise StartFailed(f"cannot start a worker: {error}") from None

    async def _start_container(self, worker: Worker, image_name: str, waiting: Say) -> Running:
        from yurt.engines.local.container import Container, NoShell

        runtime = await self._find_runtime()
        for key in runtime.unenforced(worker.spec):
            self.say_once(f"{key} is not enforced in images: {runtime.name} has no cgroup for it")
        image = await runtime.image(image_name, waiting)
        while True:
            if not image.has_shell and worker.command[:1] == ("/bin/sh",):
                raise StartFailed(
                    f"{image_name} has no /bin/sh for a script; write 'run' as a list, "
                    "with no 'dir' or 'path'"
                )
            container = Container(
                worker, self._home / worker.id, self.options.grace, runtime, image
            )
            try:
                await container.start(self._label)
            except NoShell:
                image.has_shell = False
                continue
            if worker.command and not image.has_shell:
                self.say_once(f"{image_name} has no /bin/sh, so its peaks are only sampled")
            elif container.sampler_enforces:
                self.say_once(
                    f"{runtime.name} gives no cgroup that yurt can read; memory is best effort"
                )
            return container

    async def image_id(self, name: str) -> str:
        return (await (await self._find_runtime()).image(name, lambda _: None)).id

    async def _find_runtime(self) -> "Runtime":
        from yurt.engines.local.runtime import Runtime

        async with self._finding_runtime:
            if self._runtime is None:
                assert self._cleanup
                self._runtime = await Runtime.find(self.options.runtime)
                self._cleanup.register(runtime=self._runtime.program, label=self._label)
        return self._runtime

    def _start_process(self, worker: Worker) -> Running:
        code_file = f"{self._home}/{worker.id}.code"
        paths = {name: each.path for name, each in worker.folders.items() if each.path}
        own = (
            worker.env
            | paths
            | {
                "YURT_CODE_FILE": code_file,
                SHARE_VARIABLE: worker.share,
            }
        )
        env = self._environment | {name.encode(): value for name, value in own.items()}
        if self._restoring and "=" not in worker.command[0]:
            worker = replace(worker, command=(*self._restoring, *worker.command))
        join_files, displaced = [], []
        if worker.spec.has_override:
            join_files = overrides.join_files(worker.spec, self._mounted)
            displaced = overrides.displaced(worker.spec, self._mounted)
            for warning in overrides.warnings(worker.spec, self._mounted):
                self.say_once(warning)
        self._warn_of_missing_limits(worker.spec)
        cgroup = process = None
        try:
            cgroup = self._make_cgroup(worker, displaced)
            if worker.is_build_tool:
                process = self._build.tool(worker, code_file, self.options.grace, cgroup)
            else:
                kind = Process if cgroup else SubreapedProcess
                process = kind(worker, code_file, self.options.grace, cgroup)
                process.sampler_enforces = self._root is None and "memory" not in displaced
            process.start((cgroup.join_files if cgroup else []) + join_files, env, self._exits)
        except OSError:
            if process:
                process.close_log()
            if cgroup:
                cgroup.remove()
            raise
        return process

    @cached_property
    def _build(self) -> "BuildProcesses":
        from yurt.engines.local.build_processes import BuildProcesses

        return BuildProcesses()

    def _make_cgroup(self, worker: Worker, displaced: list[str]) -> Cgroup | None:
        if self._root is None or (displaced and self._root.version == 2):
            return None
        if worker.is_build_tool:
            return self._root.leaf(worker.id, CgroupLimits(cpu=worker.cpu))
        parent = self._root
        if worker.elastic and self._group and self.limits_together(worker.spec):
            parent = self._group.own_part(self.elastic_limit or self.capacity.memory, self._mounted)
            self.limit_group = self._group.id
        spec = worker.spec
        limits = CgroupLimits(
            memory=worker.limit, cpu=worker.cpu, cpu_max=spec.cpu_max, pids=spec.pids_max
        )
        cgroup = parent.leaf(worker.id, limits, displaced)
        return cgroup if cgroup.folders else None

    def _warn_of_missing_limits(self, spec: WorkerSpec) -> None:
        if self._no_cgroups:
            self.say_once(
                f"memory limits are best effort, kept by sampling ({self._no_cgroups}); "
                f"{self._no_cgroups.fix}"
            )
        for key, value, controller in (
            ("cpu_max", spec.cpu_max, "cpu"),
            ("pids_max", spec.pids_max, "pids"),
        ):
            if value and not (self._root and controller in self._root.controllers):
                self.say_once(f"{key} is not enforced: there is no {controller} cgroup to use")

    def members(self, folder: Path) -> "Members":
        from yurt.engines.local.members import LocalMembers

        # A member's supervisor leaves this cgroup, and could not work the capacity out again.
        cpu, memory = self.capacity.cpu, self.capacity.memory
        return LocalMembers(folder, replace(self.options, capacity_cpu=cpu, capacity_memory=memory))

    def allowances(self) -> list[Allowance]:
        processes = self._free_processes()
        return [processes, open_files()] if processes else [open_files()]

    def _free_processes(self) -> Allowance | None:
        of_auto_jobs = self._group.pids_limits if self._group else {}
        return free_processes(pids_limits(self._mounted) | of_auto_jobs)

    def overhead(self) -> int:
        return (
            memory_cgroup(self._outer.cgroup).own_usage()
            if self._outer and self._outer.cgroup
            else 0
        )

    def available_memory(self) -> int | None:
        return machine.available_memory(self._memory_limits)

    @cached_property
    def _memory_limits(self) -> dict[str, int]:
        return memory_limits(self._mounted)

    def limits_together(self, spec: WorkerSpec) -> bool:
        # A runtime places a container's cgroup. A supervisor, if it has no cgroups, tells of none.
        # A claim that includes services is more than the group would hold.
        return not (spec.image or spec.services or spec.has_override or self._no_cgroups)

    def limit_groups(self, limits: Mapping[str, int], leftovers: int, *, may_defer: bool) -> None:
        own = self._group
        for group, limit in limits.items():
            is_own = own is not None and group == own.id
            size = own.within_outer(limit) if own and is_own else limit
            if limit_group.set_limit_of(group, size, leftovers, may_defer=may_defer) and is_own:
                self.elastic_limit = limit

    async def examine(self) -> list[Finding]:
        try:
            images = (await self._find_runtime()).examine()
        except StartFailed as error:
            fix = "install Podman or Docker, if jobs name an image"
            images = Finding("images", False, str(error), fix)
        systemd = [Finding("systemd", True, self._systemd)] if self._systemd else []
        return [
            Finding("capacity", True, str(self.capacity)),
            images,
            *systemd,
            *self._examine_cgroups(),
        ]

    def _examine_cgroups(self) -> list[Finding]:
        if self._root is None:
            assert self._no_cgroups
            text = f"none: {self._no_cgroups}. Memory is kept by sampling, CPU and pids not at all"
            return [Finding("cgroups", False, text, self._no_cgroups.fix)]
        parent = os.path.dirname(self._root.folders[0])
        findings = [Finding("cgroups", True, f"v{self._root.version}, below {parent}")]
        for controller, what in (("cpu", "weights and quotas"), ("pids", "limits")):
            if controller in self._root.controllers:
                findings.append(Finding(controller, True, f"{what} are enforced"))
            else:
                fix = f"enable the {controller} controller for yurt's cgroup"
                if "/user@" in parent:
                    fix = "set Delegate=cpu memory pids in user@.service"
                findings.append(Finding(controller, False, f"{what} are not enforced", fix))
        if self._root.caps_swap() or len(read("/proc/swaps").splitlines()) < 2:
            findings.append(Finding("swap", True, "gives no way round a limit"))
        else:
            findings.append(Finding("swap", False, "is not counted", "boot with swapaccount=1"))
        return findings
