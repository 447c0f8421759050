"""Whether a job, a pool or a CI agent could ever start on an engine."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from yurt.base.errors import InputError
from yurt.base.faults import fault_at, place
from yurt.engines.base import Engine
from yurt.model.jobs import Job
from yurt.model.resources import Resources
from yurt.model.specs import WorkerSpec
from yurt.policy.sizing.jobs import AUTO_GUESS
from yurt.sizing.workers import least_for_services, least_memory

if TYPE_CHECKING:
    from yurt.config.project import Project
    from yurt.model.pools import MemberSpec, Pool

_LEAST_CPU = 0.01


def why_unschedulable(engine: Engine, spec: WorkerSpec, pool: Pool | None = None) -> str | None:
    """`pool` is given for a member. Raises InputError if the worker is invalid on this engine."""
    if spec.takes_all_cpu and not engine.machine:
        return "'cpu: all' means all of this machine; on a cluster, give a number of cores"
    reason = engine.refusal(spec) or _why_services_do_not_fit(engine, spec)
    if reason or pool is None:
        return reason
    return _member_refusal(engine, pool.member) or _why_members_do_not_fit(engine, pool)


def why_no_member_can_start(engine: Engine, member: MemberSpec) -> str | None:
    try:
        return engine.refusal(member.worker) or _member_refusal(engine, member)
    except InputError as error:
        return str(error)


def never_whole(project: Project, engine: Engine, pools: Iterable[Pool]) -> list[str]:
    """A line for each pool that can start, but may never reach its quorum, count or maximum."""
    lines = []
    for pool in pools:
        spec = pool.member.worker
        if not engine.pools or why_unschedulable(engine, spec, pool):
            continue
        is_spread = pool.per_node or pool.member.is_one_per_node
        most = engine.pools.most_members(spec, one_per_node=is_spread)
        room = f"there is room for only {most}" + (", one on each node" if is_spread else "")
        wants = {
            "its quorum of": pool.quorum or 0,
            "its count of": 0 if pool.per_node else pool.count,
        }
        if pool.scale:
            wants["its maximum of"] = pool.scale.max
            if (pool.quorum or 0) > pool.scale.max:
                most, room = pool.scale.max, f"its maximum is {pool.scale.max}"
        where = place(project.file or "", pool.line)
        if (pool.quorum or 0) > 1 and not (is_spread or engine.machine):
            lines.append(
                f"{where}: the members of {pool.name} may share a node, whose loss would break "
                "its quorum; add 'one_per_node: true'"
            )
        if want := next((f"{what} {n}" for what, n in wants.items() if n > most), None):
            lines.append(f"{where}: the pool {pool.name} can never reach {want}: {room}")
    return lines


def unschedulable(file: Path | None, jobs: list[Job], engine: Engine) -> list[str]:
    """A line for each job that can never start. Raises InputError for one that is invalid."""
    found: dict[tuple[str, str], str] = {}
    # The jobs of a matrix usually share one worker.
    for job in {id(job.worker): job for job in reversed(jobs)}.values():
        where = f"{place(file, job.line)}: " if file else ""
        try:
            reason = why_unschedulable(engine, job.worker)
        except InputError as error:
            raise (fault_at(file, job.line, str(error)) if file else error) from None
        if reason:
            found[job.family, reason] = f"{where}{job.name} can never start: {reason}"
    return list(found.values())[::-1]


def refuse_unschedulable(file: Path | None, jobs: list[Job], engine: Engine) -> None:
    _refuse(unschedulable(file, jobs, engine), is_located=bool(file))


def unschedulable_pools(project: Project, engine: Engine, pools: Iterable[Pool]) -> list[str]:
    """A line for each pool that can never have all its members."""
    return [
        f"{place(project.file or '', pool.line)}: the pool {pool.name} can never start: {reason}"
        for pool in pools
        if (reason := why_unschedulable(engine, pool.member.worker, pool))
    ]


def refuse_unschedulable_pools(project: Project, engine: Engine, pools: Iterable[Pool]) -> None:
    _refuse(unschedulable_pools(project, engine, pools), is_located=True)


def memory_of_pools(engine: Engine, pools: Iterable[Pool]) -> int:
    """The memory that the pools' members take from any job beside them."""
    if not engine.machine:
        return 0
    total = 0
    for pool in pools:
        spec = pool.member.worker
        size = spec.declared or spec.memory_cap(spec.cpu, AUTO_GUESS)
        total += size * _members_on_one_node(pool)
    return total


def _refuse(problems: list[str], *, is_located: bool) -> None:
    if problems:
        error = InputError("\n".join(problems))
        error.is_located = is_located
        raise error


def _member_refusal(engine: Engine, member: MemberSpec) -> str | None:
    if not engine.pools:
        return f"the {engine.options.engine} engine keeps no pools"
    return engine.pools.refusal(member)


def _why_services_do_not_fit(engine: Engine, spec: WorkerSpec) -> str | None:
    if not spec.services:
        return None
    own = _LEAST_CPU if spec.takes_all_cpu else spec.cpu
    cpu = own + sum(service.reserved_cpu for service in spec.services.values())
    need = Resources.of(cpu, least_memory(spec) + least_for_services(spec))
    if not (largest := engine.largest(spec)).holds(need):
        return f"with its services it asks for {need}, and the most to be had is {largest}"
    return None


def _why_members_do_not_fit(engine: Engine, pool: Pool) -> str | None:
    if not engine.machine:
        return None
    spec, count = pool.member.worker, _members_on_one_node(pool)
    if count > 1 and (spec.one_per_node or any(pool.member.ports.values())):
        cause = "one_per_node" if spec.one_per_node else "a fixed port"
        return f"{count} members with {cause} cannot share this machine"
    capacity = engine.largest(spec)
    if not capacity.holds(Resources.of(count * spec.cpu, count * (spec.declared or 0))):
        return f"{count} members are more than the capacity of {capacity}"
    return None


def _members_on_one_node(pool: Pool) -> int:
    return 1 if pool.per_node else pool.count
