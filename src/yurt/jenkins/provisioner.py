"""Gives each waiting build a node and a worker of its own, and removes both afterwards.

It stores nothing of its own: each step starts from the nodes that Jenkins has and the workers that
the engine has. A node is made before its worker and deleted before it, so whatever a crash leaves
is either finished or removed by the next step.
"""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from yurt.capacity.fit import why_unschedulable
from yurt.capacity.reservations import NoCapacity
from yurt.capacity.workers import Size, new_worker
from yurt.engines.base import Say
from yurt.engines.members import Member
from yurt.errors import InputError, YurtError
from yurt.jenkins.controller import Controller, Node, is_build
from yurt.jenkins.notices import Notices
from yurt.jenkins.queue import Labels
from yurt.jenkins.requests import job_for
from yurt.jenkins.sizes import BuildSizes
from yurt.policy import agents as policy
from yurt.policy.agents import Agent, AgentRecord, Item
from yurt.pools.controller import PoolController
from yurt.pools.loops import finish_all
from yurt.spec import label as labels
from yurt.spec.agents import Jenkins
from yurt.spec.ids import MemberId
from yurt.spec.model import Job, Memory, WorkerSpec
from yurt.spec.observations import Observation
from yurt.spec.states import Outcome
from yurt.spec.units import MIB, format_size
from yurt.store import logs
from yurt.store.store import Store

POLL_SECONDS = 0.5
SMALL_ALLOWANCE = 200 * MIB


class Provisioner:
    def __init__(
        self, store: Store, pools: PoolController, controller: Controller, say: Say
    ) -> None:
        self._pools, self._members = pools, pools.members
        self._controller, self._say = controller, say
        project, engine = pools.project, pools.engine
        identity = f"{project.name} {engine.options.engine} {self._members.scope}"
        self._id_prefix = f"yurt-ci-{hashlib.blake2b(identity.encode(), digest_size=4).hexdigest()}"
        self._notices = Notices(controller, f"{self._id_prefix}-placeholder", say)
        self._reservations = pools.reservations
        self._labels = Labels(say)
        self._sizes = BuildSizes(store, pools.project.name)
        self._jobs: dict[str, Job] = {}  # By node.
        self._retired: dict[str, AgentRecord] = {}  # Until its worker's peak is known.
        self._changes: dict[str, tuple[tuple[object, ...], float]] = {}
        self._failures: dict[int, tuple[int, float]] = {}  # By item: how many, and when to go on.
        if self._settings.agent_memory < SMALL_ALLOWANCE and not self._settings.agent_run:
            say(f"agent_memory is small: the agent's JVM may need {format_size(SMALL_ALLOWANCE)}")

    @property
    def _settings(self) -> Jenkins:
        if (settings := self._pools.project.jenkins) is None:
            raise YurtError("the file has no 'jenkins' section any more")
        return settings

    async def step(self) -> float:
        async with self._members.exclusive(self._id_prefix):
            await self._reconcile()
        return POLL_SECONDS

    async def _reconcile(self) -> None:
        # Read the queue last, or a build that gets its node in between would count as waiting.
        nodes = await self._controller.nodes()
        queue = await self._controller.queue()
        records = {
            name: record for name, node in nodes.items() if (record := self._record_of(node))
        }
        observations = await self._members.observe(self._id_prefix, self._known_members(records))
        # A used node has no label, so an item that names it is a pipeline coming back to it.
        waiting = self._labels.waiting(
            queue, {name: each.label for name, each in records.items() if not each.used}
        )
        awaited = {label for _, label in waiting}
        agents = [
            await self._agent(nodes[name], record, observations.get(name), name in awaited)
            for name, record in records.items()
        ]
        items = [
            _item(raw, label, self._settings) for raw, label in waiting if labels.is_ours(label)
        ]
        self._forget_all_but({item.id for item in items}, records.keys() | observations.keys())
        backing_off = [
            item for item, (_, until) in self._failures.items() if time.monotonic() < until
        ]
        steps = policy.plan(self._settings, items, agents, observations, backing_off)
        if not steps.launch:
            self._reservations.withdraw(self._id_prefix)
        if steps.create:
            await self._members.hosts(WorkerSpec())  # Brings the engine up to date on its nodes.
        by_id = {item.id: item for item in items}
        acting = finish_all(self._actions(steps, nodes, observations, by_id))
        (failure,) = await asyncio.gather(acting, return_exceptions=True)
        held = {by_id[item]: why for item, why in steps.held.items() if item in by_id}
        await self._notices.publish(nodes, held)
        if failure:
            raise failure

    def _actions(
        self,
        steps: policy.Plan,
        nodes: dict[str, Node],
        observations: dict[str, Observation],
        items: dict[int, Item],
    ) -> Iterator[Awaitable[None]]:
        # Failures first: a retry that is queued already must be sized by the shortage before it.
        for agent, note in steps.failed:
            yield self._handle_failure(
                agent, note, observations.get(agent.name), items, nodes[agent.name]
            )
        for item in steps.create:
            yield self._counting_failure(item, self._create(item))
        for agent in steps.prepare:
            yield self._deleting_on_failure(agent, self._prepare(agent.name, agent.record), items)
        for agent in steps.launch:
            yield self._deleting_on_failure(agent, self._launch(agent, steps.held), items)
        for agent in steps.mark_used:
            yield self._mark_used(agent, nodes[agent.name])
        yield from map(self._retire, steps.retire)
        yield from map(self._members.stop, steps.stop)
        for name in steps.remove:
            yield self._remove(name, observations[name])

    # Observing

    def _record_of(self, node: Node) -> AgentRecord | None:
        with suppress(msgspec.DecodeError):
            if node.name.startswith(f"{self._id_prefix}-"):
                return msgspec.json.decode(node.description, type=AgentRecord)
        return None

    def _known_members(self, records: dict[str, AgentRecord]) -> dict[str, Member]:
        found = {}
        for name, record in (self._retired | records).items():
            with suppress(ValueError):  # The file may have changed since.
                found[name] = self._member(name, record)
        return found

    async def _agent(
        self, node: Node, record: AgentRecord, seen: Observation | None, is_awaited: bool
    ) -> Agent:
        state = node.connected, node.busy, seen and seen.stage, self._controller.session_id
        now = time.monotonic()
        if self._changes.get(node.name, (None,))[0] != state:
            self._changes[node.name] = state, now
        # After a restart of the controller, a pipeline that has yet to resume looks finished.
        if (
            record.used
            and not node.busy
            and not is_awaited
            and record.session != self._controller.session_id
        ):
            is_awaited = await self._controller.is_building(record.url)
        since = self._changes[node.name][1]
        return Agent(
            name=node.name,
            record=record,
            connected=node.connected,
            busy=node.busy,
            closed=node.marked_offline,
            for_seconds=now - since,
            is_awaited=is_awaited,
        )

    def _forget_all_but(self, items: set[int], names: set[str]) -> None:
        self._failures = {item: each for item, each in self._failures.items() if item in items}
        for table in (self._jobs, self._retired, self._changes):
            for name in table.keys() - names:
                del table[name]

    def _job(self, name: str, record: AgentRecord) -> Job:
        if name not in self._jobs:
            self._jobs[name] = job_for(self._pools.project, record.label, record.url)
        return self._jobs[name]

    def _member(self, name: str, record: AgentRecord) -> Member:
        settings, spec = self._settings, self._job(name, record).worker
        size = Size(
            memory=record.memory,
            limit=record.memory,
            cpu=spec.cpu,
            overhead=settings.agent_memory,
        )
        total = Memory(size.limit + size.overhead)
        worker = new_worker(
            replace(spec, memory=total, memory_max=total),
            size,
            id=name,
            id_prefix=self._id_prefix,
            name=name,
            project=self._pools.project.name,
            command=settings.agent_command,
            env=spec.env | settings.agent_variables(name),
            workspace=self._members.folder,
            log=str(self._members.folder),
        )
        return Member(
            id=MemberId.parse(name), worker=replace(worker, inputs=()), is_disposable=True
        )

    # Starting

    async def _create(self, item: Item) -> None:
        engine, allowance = self._pools.engine, self._settings.agent_memory
        try:
            job = job_for(self._pools.project, item.label, item.url)
        except ValueError as error:
            await self._refuse(item, str(error))
            return
        total = Memory((job.worker.declared or 0) + allowance)
        try:
            reason = why_unschedulable(engine, replace(job.worker, memory=total))
        except InputError as error:
            reason = str(error)
        if reason:
            await self._refuse(item, f"no machine can ever take it: {reason}")
            return
        memory = self._sizes.next_size(job, engine.largest(job.worker).memory - allowance)
        record = AgentRecord(
            label=item.label,
            worker=item.worker,
            item=item.id,
            url=item.url,
            memory=memory,
            session=self._controller.session_id,
        )
        # An agent's secret follows from its name, so a name is never used again.
        name = str(MemberId(self._id_prefix, secrets.randbelow(10**15), 1))
        await self._controller.create_node(name, item.label, msgspec.json.encode(record).decode())
        await self._prepare(name, record)
        self._say(f"{item.url}: {name} is starting with {format_size(memory)}")

    async def _prepare(self, name: str, record: AgentRecord) -> None:
        await self._members.prepare(self._member(name, record))

    async def _launch(self, agent: Agent, held: dict[int, str]) -> None:
        member = self._member(agent.name, agent.record)
        member = replace(
            member, secrets={"JENKINS_SECRET": await self._controller.secret_of(agent.name)}
        )
        try:
            with self._reservations.reserve(
                member.worker, self._id_prefix, lasting=False
            ) as granted:
                await self._members.launch(member, granted)
        except NoCapacity as reason:
            held[agent.record.item] = str(reason)

    async def _deleting_on_failure(
        self, agent: Agent, action: Awaitable[None], items: dict[int, Item]
    ) -> None:
        try:
            await action
        except (YurtError, OSError, ValueError) as error:
            await self._controller.delete_node(agent.name)
            await self._note_failure(items.get(agent.record.item), str(error))

    async def _counting_failure(self, item: Item, action: Awaitable[None]) -> None:
        try:
            await action
        except (YurtError, OSError) as error:
            await self._note_failure(item, str(error))

    async def _note_failure(self, item: Item | None, reason: str) -> None:
        if item:
            count = self._failures.get(item.id, (0, 0.0))[0] + 1
            self._failures[item.id] = count, time.monotonic() + min(2 ** (count - 1), 60)
            self._say(f"{item.url}: its agent failed: {reason}")
            if count >= self._settings.attempts:
                await self._refuse(item, f"its agent failed to start {count} times: {reason}")

    async def _refuse(self, item: Item, reason: str) -> None:
        await self._notices.tell(item.url, f"no worker for {item.label[:200]}: {reason}")
        await self._controller.cancel(item.id)

    # Ending

    async def _mark_used(self, agent: Agent, node: Node) -> None:
        record = replace(
            agent.record,
            used=True,
            url=node.build or agent.record.url,
            session=self._controller.session_id,
        )
        self._jobs.pop(agent.name, None)
        await self._controller.configure_node(
            agent.name, label="", description=msgspec.json.encode(record).decode()
        )

    async def _retire(self, agent: Agent) -> None:
        if await self._controller.close_if_idle(agent.name):
            await self._controller.delete_node(agent.name)
            self._retired |= {agent.name: agent.record} if agent.record.used else {}
        else:  # Left offline, a pipeline could not resume on it after Jenkins restarts.
            await self._controller.reopen(agent.name)

    async def _handle_failure(
        self, agent: Agent, note: str, seen: Observation | None, items: dict[int, Item], node: Node
    ) -> None:
        record = agent.record
        url = node.build or record.url
        item = None if record.used or agent.busy else items.get(record.item)
        if seen and seen.outcome is Outcome.OOM:
            with suppress(ValueError):
                note = self._learn_shortage(job_for(self._pools.project, record.label, url), record)
        elif item and (line := await self._last_log_line(agent.name)):
            note += f": {line}"
        if item is None and (is_build(url) or (seen and seen.outcome is Outcome.OOM)):
            await self._notices.tell(url, f"the worker {note}")
        await self._controller.delete_node(agent.name)
        await self._note_failure(item, note)

    def _learn_shortage(self, job: Job, record: AgentRecord) -> str:
        self._sizes.note_shortage(job, record.memory)
        next_size = self._sizes.next_size(job, self._settings.memory_max)
        advice = "raise memory or memory_max"
        if next_size > record.memory:
            advice = f"the next gets {format_size(next_size)}"
        allowance = format_size(self._settings.agent_memory)
        size = f"{format_size(record.memory)}, plus {allowance} for the agent"
        return f"ran out of memory at {size}; {advice}"

    async def _last_log_line(self, name: str) -> str:
        pass_env = self._jobs[name].worker.pass_env if name in self._jobs else ()
        live = logs.lines_of(await self._members.fetch_log(name, -2000, pass_env))
        kept, _ = logs.tail(self._log_file(name), 2000)
        return "".join((kept or live)[-1:])[:300]

    async def _remove(self, name: str, seen: Observation) -> None:
        if (record := self._retired.pop(name, None)) and name in self._jobs:
            peak = seen.peak and max(MIB, seen.peak - self._settings.agent_memory)
            self._sizes.note_success(self._jobs[name], record.memory, peak)
        await self._members.remove(name, pass_env=())  # Nothing to mask: the log is deleted.
        self._log_file(name).unlink(missing_ok=True)

    def _log_file(self, name: str) -> Path:
        return self._members.log_file(self._id_prefix, MemberId.parse(name).index)


def _item(raw: dict[str, Any], label: str, settings: Jenkins) -> Item:
    worker = settings.default_worker
    with suppress(ValueError):  # `_create` refuses it later, with the reason.
        worker = labels.parse_label(label).worker or worker
    return Item(id=raw["id"], label=label, worker=worker, url=raw["task"]["url"])
