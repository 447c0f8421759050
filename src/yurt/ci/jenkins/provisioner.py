"""Gives each waiting build a node and a worker of its own, and removes both afterwards.

It stores nothing of its own: each step starts from the nodes that Jenkins has and the workers that
the engine has. A node is made before its worker, and deleted before that is removed. So whatever a
crash leaves is either finished or removed by the next step.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from yurt.base.errors import Say, YurtError
from yurt.base.loops import finish_all
from yurt.base.units import MIB, format_size
from yurt.ci.jenkins import label as labels
from yurt.ci.jenkins.controller import RETIRED, Controller, Node, is_build
from yurt.ci.jenkins.notices import Notices
from yurt.ci.jenkins.queue import Labels
from yurt.ci.jenkins.refusals import Refusals
from yurt.ci.jenkins.requests import job_for, name_for
from yurt.ci.jenkins.sizes import BuildSizes
from yurt.ci.jenkins.workers import AgentWorkers
from yurt.engines.masking import secrets_of
from yurt.engines.members import Member
from yurt.model.agents import Jenkins
from yurt.model.ids import MemberId
from yurt.model.observations import Observation
from yurt.model.specs import Job, WorkerSpec
from yurt.model.states import Outcome
from yurt.policy.agents import decide as policy
from yurt.policy.agents.decide import Agent, AgentRecord, Item
from yurt.policy.agents.errors import diagnose
from yurt.policy.sizing.values import SizeKey
from yurt.pools.controller import PoolController
from yurt.pools.reservations import NoCapacity
from yurt.store.store import Store

POLL_SECONDS = 0.5
SMALL_ALLOWANCE = 200 * MIB


class Provisioner:
    def __init__(
        self, store: Store, pools: PoolController, controller: Controller, say: Say
    ) -> None:
        self._pools, self._members = pools, pools.members
        self._controller, self._say = controller, say
        self._workers = AgentWorkers(pools, controller, "ci")
        self._id_prefix = self._workers.id_prefix
        self._notices = Notices(controller, f"{self._id_prefix}-placeholder", say)
        self._reservations = pools.reservations
        self._labels = Labels(say)
        self._sizes = BuildSizes(store, pools.project.name)
        self._jobs: dict[str, Job] = {}  # By node.
        self._have_connected: set[str] = set()
        self._changes: dict[str, tuple[tuple[object, ...], float]] = {}
        self._refusals = Refusals(controller, self._notices, say)
        if self._settings.agent_memory < SMALL_ALLOWANCE and not self._settings.agent_run:
            say(f"agent_memory is small: the agent's JVM may need {format_size(SMALL_ALLOWANCE)}")

    @property
    def _settings(self) -> Jenkins:
        return self._workers.settings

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
        self._forget_all_but(records.keys() | observations.keys())
        uncancelled = self._refusals.review(self._settings, items)
        items = [item for item in items if item not in uncancelled]
        steps = policy.plan(self._settings, items, agents, observations, self._refusals.backing_off)
        if not steps.launch:
            self._reservations.withdraw(self._id_prefix)
        if steps.create:
            await self._members.hosts(WorkerSpec())  # Brings the engine up to date on its nodes.
        by_id = {item.id: item for item in items}
        acting = finish_all(self._actions(steps, nodes, observations, by_id))
        (failure,) = await asyncio.gather(acting, return_exceptions=True)
        held = {by_id[item]: why for item, why in steps.held.items() if item in by_id}
        await self._notices.publish(nodes, held | uncancelled)
        if failure:
            raise failure

    def _actions(
        self,
        steps: policy.Plan,
        nodes: dict[str, Node],
        observations: dict[str, Observation],
        items: dict[int, Item],
    ) -> Iterator[Awaitable[None]]:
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
        yield from (self._check_boot(agent, items) for agent in steps.booting)
        yield from (self._finish(agent, observations.get(agent.name)) for agent in steps.finished)
        yield from map(self._workers.remove, steps.remove)

    # Observing

    def _record_of(self, node: Node) -> AgentRecord | None:
        with suppress(msgspec.DecodeError):
            if node.name.startswith(f"{self._id_prefix}-"):
                return msgspec.json.decode(node.description, type=AgentRecord)
        return None

    def _known_members(self, records: dict[str, AgentRecord]) -> dict[str, Member]:
        found = {}
        for name, record in records.items():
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
        since, reason = self._changes[node.name][1], node.offline_reason or "no reason given"
        self._have_connected |= {node.name} if node.connected else set()
        return Agent(
            name=node.name,
            record=record,
            connected=node.connected,
            busy=node.busy,
            closed=node.marked_offline,
            closed_for=reason if node.marked_offline and RETIRED not in reason else None,
            sized_as=name_for(record.label, node.build or record.url),
            for_seconds=now - since,
            was_connected=node.name in self._have_connected,
            is_awaited=is_awaited,
        )

    def _forget_all_but(self, names: set[str]) -> None:
        self._have_connected &= names
        for table in (self._jobs, self._changes):
            for name in table.keys() - names:
                del table[name]

    def _job(self, name: str, record: AgentRecord) -> Job:
        if name not in self._jobs:
            self._jobs[name] = job_for(self._pools.project, record.label, record.url)
        return self._jobs[name]

    def _member(self, name: str, record: AgentRecord) -> Member:
        return self._workers.member(name, self._job(name, record), record)

    # Starting

    async def _create(self, item: Item) -> None:
        try:
            job = job_for(self._pools.project, item.label, item.url)
        except ValueError as error:
            await self._refusals.refuse(item, str(error))
            return
        if reason := self._workers.refusal(job):
            await self._refusals.refuse(item, reason)
            return
        sizes = self._sizes.first(SizeKey.of(job), self._workers.largest(job))
        record = AgentRecord(
            label=item.label,
            worker=item.worker,
            item=item.id,
            url=item.url,
            memory=sizes.memory,
            services=sizes.services,
            session=self._controller.session_id,
        )
        # An agent's secret follows from its name, so a name is never used again.
        name = str(MemberId(self._id_prefix, secrets.randbelow(10**15), 1))
        await self._controller.create_node(name, item.label, msgspec.json.encode(record).decode())
        await self._prepare(name, record)
        self._say(f"{item.url}: {name} is starting with {format_size(sizes.memory)}")

    async def _prepare(self, name: str, record: AgentRecord) -> None:
        await self._members.prepare(self._member(name, record))

    async def _launch(self, agent: Agent, held: dict[int, str]) -> None:
        try:
            await self._workers.launch(self._member(agent.name, agent.record))
        except NoCapacity as reason:
            held[agent.record.item] = str(reason)

    async def _deleting_on_failure(
        self, agent: Agent, action: Awaitable[None], items: dict[int, Item]
    ) -> None:
        try:
            await action
        except (YurtError, OSError, ValueError) as error:
            await self._controller.delete_node(agent.name)
            await self._refusals.note_failure(items.get(agent.record.item), str(error))

    async def _counting_failure(self, item: Item, action: Awaitable[None]) -> None:
        try:
            await action
        except (YurtError, OSError) as error:
            await self._refusals.note_failure(item, str(error))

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
        """Its node stays until its worker has ended, which may yet be for lack of memory."""
        if not await self._controller.close_if_idle(agent.name):
            # Left offline, a pipeline could not resume on it after Jenkins restarts.
            await self._controller.reopen(agent.name)
        elif agent.record.used:
            await self._members.stop(agent.name)
        else:
            await self._controller.delete_node(agent.name)

    async def _finish(self, agent: Agent, seen: Observation | None) -> None:
        await self._controller.delete_node(agent.name)
        if seen and agent.record.used and (job := self._jobs.get(agent.name)):
            self._sizes.record(SizeKey.of(job), agent.record, seen, self._settings.agent_memory)

    async def _check_boot(self, agent: Agent, items: dict[int, Item]) -> None:
        if found := diagnose(await self._log_of(agent.name)):
            await self._controller.delete_node(agent.name)
            item, reason = items.get(agent.record.item), f"could not connect: {found.text}"
            await self._refusals.note_failure(item, reason, is_lasting=found.is_lasting)

    async def _handle_failure(
        self, agent: Agent, note: str, seen: Observation | None, items: dict[int, Item], node: Node
    ) -> None:
        record, found = agent.record, None
        url = node.build or record.url
        item = None if record.used or agent.busy else items.get(record.item)
        if seen and seen.outcome is Outcome.OOM:
            with suppress(ValueError, KeyError):  # The file may have changed since.
                job = job_for(self._pools.project, record.label, url)
                note, grows = self._learn_shortage(job, record, seen)
                item = None if grows else item  # Growth ends by itself, and so is not counted.
        elif item and not agent.closed and (lines := await self._log_of(agent.name)):
            note += f": {found.text if (found := diagnose(lines)) else lines[-1][:300]}"
        if item is None and (is_build(url) or (seen and seen.outcome is Outcome.OOM)):
            await self._notices.tell(url, f"the worker {note}")
        await self._controller.delete_node(agent.name)
        await self._refusals.note_failure(item, note, is_lasting=bool(found and found.is_lasting))

    def _learn_shortage(self, job: Job, record: AgentRecord, seen: Observation) -> tuple[str, bool]:
        """What to say, and whether the next gets more."""
        name, allowance = seen.failed_service, format_size(self._settings.agent_memory)
        tried = record.services[name] if name else record.memory
        key = SizeKey.of(job)
        self._sizes.after_shortage(key.services[name] if name else key, tried)
        sizes = self._sizes.first(key, self._workers.largest(job))
        size = sizes.services[name] if name else sizes.memory
        grows = size > tried
        advice = f"the next gets {format_size(size)}" if grows else "raise memory or memory_max"
        cause = f"ran out of memory at {format_size(tried)}, plus {allowance} for the agent"
        if name:
            cause = f"lost its service {name}, out of memory at {format_size(tried)}"
        return f"{cause}; {advice}", grows

    async def _log_of(self, name: str) -> list[str]:
        secrets = secrets_of(self._jobs[name].worker) if name in self._jobs else ()
        return await self._workers.log_of(name, secrets)


def _item(raw: dict[str, Any], label: str, settings: Jenkins) -> Item:
    worker = settings.default_worker
    with suppress(ValueError):  # `_create` refuses it later, with the reason.
        worker = labels.parse_label(label).worker or worker
    url = raw["task"]["url"]
    return Item(id=raw["id"], label=label, worker=worker, sized_as=name_for(label, url), url=url)
