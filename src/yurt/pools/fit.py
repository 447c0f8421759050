"""Whether a pool could ever be whole on an engine."""

from collections.abc import Iterable

from yurt.engines.base import Engine
from yurt.errors import InputError
from yurt.spec.faults import place
from yurt.spec.model import Pool, Project
from yurt.spec.units import format_size


def unschedulable_pools(project: Project, engine: Engine, pools: Iterable[Pool]) -> list[str]:
    """A line for each pool that never could."""
    return [
        f"{place(project.file or '', pool.line)}: the pool {pool.name} can never start: {reason}"
        for pool in pools
        if (reason := _why_unschedulable(engine, pool))
    ]


def refuse_unschedulable_pools(project: Project, engine: Engine, pools: Iterable[Pool]) -> None:
    if problems := unschedulable_pools(project, engine, pools):
        raise InputError("\n".join(problems))


def _why_unschedulable(engine: Engine, pool: Pool) -> str | None:
    spec, capacity = pool.member.worker, engine.capacity
    reason = engine.refusal(spec) or engine.member_refusal(spec)
    if reason or not capacity:
        return reason
    count = 1 if pool.per_node else pool.count
    if count > 1 and (spec.one_per_node or any(pool.member.ports.values())):
        cause = "one_per_node" if spec.one_per_node else "a fixed port"
        return f"{count} members with {cause} cannot share this machine"
    if round(count * spec.cpu, 3) > capacity.cpu or count * (spec.declared or 0) > capacity.memory:
        size = f"{capacity.cpu:g} CPU and {format_size(capacity.memory)}"
        return f"{count} members are more than the capacity of {size}"
    return None
