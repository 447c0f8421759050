"""Which Jenkins agents to start and to retire, from what Jenkins and the engine show right now."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from yurt.base.units import format_duration
from yurt.model.agents import Jenkins
from yurt.model.observations import Observation, Stage
from yurt.model.states import Outcome

OUTCOME_SECONDS = 15.0  # The longest that a build waits to hear how the one before it ended.


class Item(Struct, frozen=True, kw_only=True):
    """A build that waits for one of yurt's labels."""

    id: int
    label: str
    worker: str | None
    sized_as: str = ""  # The name under which its size is kept.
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
    services: dict[str, int] = {}  # Their sizes.


class Agent(Struct, frozen=True, kw_only=True):
    name: str
    record: AgentRecord
    connected: bool
    busy: bool
    closed: bool = False  # Marked offline, so that it takes no build.
    closed_for: str | None = None  # Jenkins' reason, unless it was yurt that closed it.
    sized_as: str = ""
    for_seconds: float  # Since `connected` or `busy` last changed.
    was_connected: bool = False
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
    booting: list[Agent] = field(
        default_factory=list
    )  # Its log may say that it never will connect.
    finished: list[Agent] = field(default_factory=list)  # Retired, and its worker has ended.
    stop: list[str] = field(
        default_factory=list
    )  # Workers that are retired, or whose node is gone.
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
    total = len({*steps.stop, *(agent.name for agent in agents)})
    ending = {each.sized_as for each in agents if _is_ending(each, observations.get(each.name))}
    by_worker = Counter(agent.record.worker for agent in agents)
    for item in sorted(items, key=lambda item: (item.id not in served, item.id)):
        cap = jenkins.workers.get(item.worker or "")
        if supply[item.label] > 0:
            supply[item.label] -= 1
        elif total >= jenkins.max_agents:
            steps.held[item.id] = f"all {jenkins.max_agents} agents are in use (max_agents)"
        elif cap and by_worker[item.worker] >= cap:
            steps.held[item.id] = f"all {cap} agents of the worker {item.worker} are in use"
        elif item.id not in backing_off and not (item.sized_as and item.sized_as in ending):
            steps.create.append(item)
            total, by_worker[item.worker] = total + 1, by_worker[item.worker] + 1
    return steps


def _is_ending(agent: Agent, seen: Observation | None) -> bool:
    """Jenkins knows of a failure before yurt knows its cause, which may size the retry."""
    if seen and seen.outcome is Outcome.OOM:
        return True
    has_left = agent.record.used and not (agent.busy or agent.is_awaited)
    has_died = (agent.record.used or agent.busy or agent.was_connected) and not agent.connected
    return (has_left or has_died) and agent.for_seconds < OUTCOME_SECONDS


def _plan_for_agent(
    jenkins: Jenkins, agent: Agent, seen: Observation | None, is_wanted: bool, steps: Plan
) -> None:
    record = agent.record
    is_retired = agent.closed and not agent.busy and (record.used or not agent.closed_for)
    if (
        is_retired
        and (seen is None or seen.stage is Stage.ENDED)
        and not (seen and seen.outcome is Outcome.OOM)
    ):
        steps.finished.append(agent)
    elif seen and seen.stage is Stage.ENDED:
        steps.failed.append((agent, seen.note or "ended"))
    elif seen is None and (record.used or agent.busy):
        steps.failed.append((agent, "vanished"))
    elif agent.busy:
        steps.mark_used += [] if record.used else [agent]
    elif agent.closed_for and not record.used:
        steps.failed.append((agent, f"was taken offline by Jenkins: {agent.closed_for}"))
    elif record.used or agent.closed:
        if agent.is_awaited and agent.for_seconds <= jenkins.boot_timeout:
            return
        if is_retired:
            steps.stop.append(agent.name)
        else:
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
        else:
            steps.booting.append(agent)
    elif not is_wanted:
        steps.retire.append(agent)
    elif seen is None:
        steps.prepare.append(agent)
    elif seen.stage is Stage.WAITING:
        steps.launch.append(agent)
    elif seen.note:  # Waiting for capacity is no failure, however long it takes.
        steps.held[record.item] = seen.note
