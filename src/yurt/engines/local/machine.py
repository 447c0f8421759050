"""This machine as the local engine has it: its capacity, and the cgroups that hold workers."""

import logging
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from yurt.base.errors import Say, YurtError
from yurt.base.units import MIB, counted, format_size
from yurt.machine import host, placement
from yurt.machine.cgroups import overrides
from yurt.machine.cgroups.base import Cgroup, CgroupLimits, NoCgroups
from yurt.machine.cgroups.find import make_root, memory_cgroup, root_folders
from yurt.machine.cgroups.inherited import memory_limits, pids_limits
from yurt.machine.cgroups.mounts import hierarchies
from yurt.machine.counted import counted_capacity, why_too_few
from yurt.machine.growing_size import GrowingSizes, first_brake
from yurt.machine.lifeline import CleanupProcess
from yurt.machine.limit_group import LimitGroup, set_limit_of
from yurt.machine.nesting import enclosing_job
from yurt.machine.process_limits import free_processes
from yurt.model.resources import Resources
from yurt.model.specs import WorkerSpec
from yurt.model.starting import EngineOptions
from yurt.model.worker import Role, Worker
from yurt.policy.capacity.headroom import Allowance

if TYPE_CHECKING:
    from yurt.machine.gpus import Cards

log = logging.getLogger(__name__)

_FEWEST_PROCESSES = 8  # For yurt's own helpers and threads, and one job under a subreaper.


class LocalMachine:
    def __init__(self, options: EngineOptions, warn: Say) -> None:
        self._options, self._warn = options, warn
        self._mounted = hierarchies()
        usable = host.usable(self._mounted)
        cpu, memory = options.capacity_cpu or usable.cpu, options.capacity_memory or usable.memory
        self._outer = outer = enclosing_job(self._mounted)
        if outer:
            cpu = min(cpu, outer.cores)
            memory = min(memory, usable.memory, (outer.memory or memory) // MIB * MIB)
        self.share = outer.worker if outer else ""
        # The outer job has been given what a yurt inside it may use.
        counts = {} if outer else counted_capacity()
        self.capacity = replace(Resources.of(cpu, memory), counts=counts)
        log.debug("the capacity is %s", self.capacity)
        self.elastic_limit: int | None = None
        self.sizes = GrowingSizes()
        self.root: Cgroup | None = None
        self.no_cgroups: NoCgroups | None = None
        self.systemd: str | None = None  # What was done about systemd, in words.
        self._attributes = host.attributes()
        self._cleanup: CleanupProcess | None = None
        self._group: LimitGroup | None = None

    def open(self, home: Path) -> None:
        self.home = home
        processes = self.free_processes()
        if processes and processes.free < _FEWEST_PROCESSES:
            raise YurtError(
                f"there are too few {processes}: {max(0, processes.free)} more may start, "
                f"and yurt needs {_FEWEST_PROCESSES}"
            )
        try:
            try:
                self.systemd = placement.settle(home)
            finally:  # Start the cleanup process only now, in the cgroup that yurt has moved to.
                self._cleanup = CleanupProcess(home)
            self._mounted, name = hierarchies(), f"yurt-{home.name}"
            self._cleanup.register(cgroups=root_folders(self._mounted, name))
            self.root = make_root(self._mounted, name)
            outer = self._outer.cgroup if self._outer else None
            self._group = LimitGroup(self.root, home, self._cleanup, outer)
        except NoCgroups as problem:
            log.debug("no cgroups: %s", problem)
            if self._options.require_cgroups:
                raise YurtError(f"cgroups are required, but {problem}; {problem.fix}") from None
            self.no_cgroups = problem

    def close(self) -> None:
        if self._cleanup:
            self._cleanup.dismiss()
        if self._group:
            self._group.close()

    @property
    def cleanup(self) -> CleanupProcess:
        assert self._cleanup
        return self._cleanup

    def refusal(self, spec: WorkerSpec) -> str | None:
        overrides.check_paths(spec, self._mounted)
        for constraint in spec.constraints:
            if constraint.attribute not in self._attributes:
                self._warn(f"ignored the constraint '{constraint}': only Nomad can answer it")
            elif not constraint.holds(self._attributes):
                actual = self._attributes[constraint.attribute]
                advice = constraint.advice(self._attributes)
                if not constraint.holds_for_the_release(actual):
                    return f"it asks for {constraint}, and this machine has {actual}{advice}"
                self._warn(f"'{constraint}' is met here, but would not be on Nomad{advice}")
        if (spec.declared or 0) > self.capacity.memory:
            wanted, have = format_size(spec.declared or 0), format_size(self.capacity.memory)
            source = "the memory of the job that yurt is in" if self._outer else "--capacity-memory"
            return f"it asks for {wanted} of memory, and the capacity is {have} ({source})"
        # Inside a job, a worker that asks for too much CPU runs by itself.
        if spec.cpu > self.capacity.cpu and not (self._outer or spec.takes_all_cpu):
            have = f"{self.capacity.cpu:g} (--capacity-cpu)"
            return f"it asks for {spec.cpu:g} CPU, and the capacity is {have}"
        if spec.gpu and spec.gpu > (found := len(self.cards.ids)):
            source = "NVIDIA's driver or YURT_CAPACITY_GPU, within CUDA_VISIBLE_DEVICES"
            have = counted(found, "card")
            return f"it asks for {spec.gpu:g} gpu, and yurt has {have} (from {source})"
        if self._outer and any(spec.resources.values()):
            return "inside a job there are no counted resources; give 'resources' to the outer job"
        return why_too_few(spec, self.capacity.counts)

    @cached_property
    def cards(self) -> "Cards":
        from yurt.machine.gpus import Cards

        return Cards(os.environ)

    def free_processes(self) -> Allowance | None:
        of_auto_jobs = self._group.pids_limits if self._group else {}
        return free_processes(pids_limits(self._mounted) | of_auto_jobs)

    # A worker's cgroups

    def overrides_of(self, spec: WorkerSpec) -> tuple[list[str], list[str]]:
        """The files by which to join the user's own cgroups, and the controllers those displace."""
        if not spec.has_override:
            return [], []
        join_files = overrides.join_files(spec, self._mounted)
        for warning in overrides.warnings(spec, self._mounted):
            self._warn(warning)
        return join_files, overrides.displaced(spec, self._mounted)

    def warn_of_missing_limits(self, spec: WorkerSpec) -> None:
        if problem := self.no_cgroups:
            self._warn(
                f"memory limits are best effort, kept by sampling ({problem}); {problem.fix}"
            )
        for key, controller in controllers_of(spec).items():
            if not (self.root and controller in self.root.controllers):
                self._warn(f"{key} is not enforced: there is no {controller} cgroup to use")

    def make_cgroup(self, worker: Worker, displaced: list[str]) -> Cgroup | None:
        if self.root is None or (displaced and self.root.version == 2):
            return None
        if worker.role is Role.BUILD_TOOL:
            return self.root.leaf(worker.id, CgroupLimits(cpu=worker.cpu))
        parent, spec = self.root, worker.spec
        if worker.elastic and self._group and self.limits_together(spec):
            parent = self._group.own_part(self.elastic_limit or self.capacity.memory, self._mounted)
        limits = CgroupLimits(
            memory=worker.limit,
            brake=first_brake(worker),
            cpu=worker.cpu,
            cpu_max=spec.cpu_max,
            pids=spec.pids_max,
        )
        cgroup = parent.leaf(worker.id, limits, displaced)
        return cgroup if cgroup.folders else None

    # For the ledger

    @property
    def limit_group(self) -> str | None:
        return self._group.id if self._group else None

    @property
    def has_cgroups(self) -> bool:
        return self.root is not None

    def left_below_limits(self) -> int | None:
        return host.left_below(self._memory_limits)

    def overhead(self) -> int:
        outer = self._outer
        return memory_cgroup(outer.cgroup).own_usage() if outer and outer.cgroup else 0

    def available_memory(self) -> int | None:
        return host.available_memory(self._memory_limits)

    @cached_property
    def _memory_limits(self) -> dict[str, int]:
        return memory_limits(self._mounted)

    def limits_together(self, spec: WorkerSpec) -> bool:
        # Not in the shared cgroup: containers, which their runtime places; jobs with services,
        # whose claim is more than the group would hold; cgroup overrides; hosts with no cgroups.
        return not (spec.image or spec.services or spec.has_override or self.no_cgroups)

    def limit_groups(self, limits: Mapping[str, int], leftovers: int, *, may_defer: bool) -> None:
        own = self._group
        for group, limit in limits.items():
            is_own = own is not None and group == own.id
            size = own.within_outer(limit) if own and is_own else limit
            if set_limit_of(group, size, leftovers, may_defer=may_defer) and is_own:
                self.elastic_limit = limit


def controllers_of(spec: WorkerSpec) -> dict[str, str]:
    """The optional limits that a worker sets, each with the controller that enforces it."""
    keys = (("cpu_max", spec.cpu_max, "cpu"), ("pids_max", spec.pids_max, "pids"))
    return {key: controller for key, value, controller in keys if value}
