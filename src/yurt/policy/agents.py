"""Which Jenkins agents to start and to retire, from what Jenkins and the engine show right now."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from yurt.spec.agents import Jenkins
from yurt.spec.observations import Observation, Stage
from yurt.spec.units import format_duration


class Item(Struct, frozen=True, kw_only=True):
    """A build that waits for one of yurt's labels."""

    id: int
    label: str
    worker: str | None
    url: str  # Of its build, or of its job if it has no build yet.


class AgentRecord(Struct, frozen=True, kw_only=True):
    """What a node was made for. It is kept in the node's description, and nowhere else."""

    label: str
    worker: str | None
    item: int
    url: str
    memory: int
    session: str  # Of the controller; it changes with a restart.
    used: bool = False


class Agent(Struct, frozen=True, kw_only=True):
    name: str
    record: AgentRecord
    connected: bool
    busy: bool
    closed: bool = False  # Marked offline, so that it takes no build.
    for_seconds: float  # Since `connected` or `busy` last changed.
    is_awaited: bool = False  # By a pipeline that is resuming.


@dataclass
class Plan:
    create: list[Item] = field(default_factory=list)
    held: dict[int, str] = field(default_factory=dict)  # By item: why it gets no agent yet.
    prepare: list[Agent] = field(default_factory=list)
    launch: list[Agent] = field(default_factory=list)
    mark_used: list[Agent] = field(default_factory=list)  # Has its build, and is to take no other.
    retire: list[Agent] = field(default_factory=list)  # If it is still idle.
    failed: list[tuple[Agent, str]] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)  # Workers whose node is gone.
    remove: list[str] = field(default_factory=list)


def plan(
    jenkins: Jenkins,
    items: Sequence[Item],
    agents: Sequence[Agent],
    observations: Mapping[str, Observation],
    backing_off: Collection[int],
) -> Plan:
    """`backing_off` holds the items whose last agent failed a moment ago."""
    steps, demand = Plan(), Counter(item.label for item in items)
    for agent in agents:
        _plan_for_agent(
            jenkins, agent, observations.get(agent.name), demand[agent.record.label] > 0, steps
        )
    for name in observations.keys() - {agent.name for agent in agents}:
        (steps.remove if observations[name].stage is Stage.ENDED else steps.stop).append(name)

    # An agent that is still starting is supply too.
    free = [agent for agent in agents if not (agent.record.used or agent.busy or agent.closed)]
    supply = Counter(agent.record.label for agent in free)
    served = {agent.record.item for agent in free}
    total = len(agents) + len(steps.stop)
    by_worker = Counter(agent.record.worker for agent in agents)
    for item in sorted(items, key=lambda item: (item.id not in served, item.id)):
        cap = jenkins.workers.get(item.worker or "")
        if supply[item.label] > 0:
            supply[item.label] -= 1
        elif total >= jenkins.max_agents:
            steps.held[item.id] = f"all {jenkins.max_agents} agents are in use (max_agents)"
        elif cap and by_worker[item.worker] >= cap:
            steps.held[item.id] = f"all {cap} agents of the worker {item.worker} are in use"
        elif item.id not in backing_off:
            steps.create.append(item)
            total, by_worker[item.worker] = total + 1, by_worker[item.worker] + 1
    return steps


def _plan_for_agent(
    jenkins: Jenkins, agent: Agent, seen: Observation | None, is_wanted: bool, steps: Plan
) -> None:
    record = agent.record
    if seen and seen.stage is Stage.ENDED:
        steps.failed.append((agent, seen.note or "ended"))
    elif seen is None and (record.used or agent.busy):
        steps.failed.append((agent, "vanished"))
    elif agent.busy:
        steps.mark_used += [] if record.used else [agent]
    elif record.used or agent.closed:
        if not agent.is_awaited or agent.for_seconds > jenkins.boot_timeout:
            steps.retire.append(agent)
    elif agent.connected:
        if not is_wanted and agent.for_seconds >= jenkins.idle_timeout:
            steps.retire.append(agent)
    elif seen and seen.stage is Stage.RUNNING:
        if agent.for_seconds > jenkins.boot_timeout:
            note = f" ({seen.note})" if seen.note else ""
            steps.failed.append(
                (agent, f"did not connect in {format_duration(jenkins.boot_timeout)}{note}")
            )
    elif not is_wanted:
        steps.retire.append(agent)
    elif seen is None:
        steps.prepare.append(agent)
    elif seen.stage is Stage.WAITING:
        steps.launch.append(agent)
    elif seen.note:  # Waiting for capacity is no failure, however long it takes.
        steps.held[record.item] = seen.note
