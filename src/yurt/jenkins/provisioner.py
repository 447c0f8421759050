"""Gives each waiting build a node and a worker of its own, and removes both afterwards.

It keeps no list of its own: each pass starts from the nodes that Jenkins has and the workers that
the engine has. A node is made before its worker and deleted before it, so whatever a crash leaves
is either finished or removed by the next pass.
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
from yurt.capacity.reservations import NoRoom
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
from yurt.policy.agents import Agent, AgentRequest, Item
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

PASS_SECONDS = 0.5
SMALL_ALLOWANCE = 200 * MIB


class Provisioner:
    def __init__(
        self, store: Store, pool_controller: PoolController, controller: Controller, say: Say
    ) -> None:
        self._store, self._pool_controller, self._members = (
            store,
            pool_controller,
            pool_controller.members,
        )
        self._controller, self._say = controller, say
        project, engine = pool_controller.project, pool_controller.engine
        identity = f"{project.name} {engine.options.engine} {self._members.scope}"
        self._token = f"yurt-ci-{hashlib.blake2b(identity.encode(), digest_size=4).hexdigest()}"
        self._notices = Notices(controller, f"{self._token}-placeholder", say)
        self._reservations = pool_controller.reservations
        self._labels = Labels(say)
        self._sizes = BuildSizes(store, pool_controller.project.name)
        self._jobs: dict[str, Job] = {}  # By node.
        self._retired: dict[str, AgentRequest] = {}  # Until its worker's peak is known.
        self._changes: dict[str, tuple[tuple[object, ...], float]] = {}
        self._failures: dict[int, tuple[int, float]] = {}  # By item: how many, and when to go on.
        if self._settings.agent_memory < SMALL_ALLOWANCE and not self._settings.agent_run:
            say(f"agent_memory is small: the agent's JVM may need {format_size(SMALL_ALLOWANCE)}")

    @property
    def _settings(self) -> Jenkins:
        if (settings := self._pool_controller.project.jenkins) is None:
            raise YurtError("the file has no 'jenkins' section any more")
        return settings

    async def step(self) -> float:
        async with self._members.exclusive(self._token):
            await self._pass()
        return PASS_SECONDS

    async def _pass(self) -> None:
        # The queue last, so that a build that gets its node in between is not counted as waiting.
        nodes = await self._controller.nodes()
        queue = await self._controller.queue()
        requests = {
            name: request for name, node in nodes.items() if (request := self._request_of(node))
        }
        observations = await self._members.observe(self._token, self._known_members(requests))
        # A used node has no label, so an item that names it is a pipeline coming back to it.
        waiting = self._labels.waiting(
            queue, {name: each.label for name, each in requests.items() if not each.used}
        )
        awaited = {label for _, label in waiting}
        agents = [
            await self._agent(nodes[name], request, observations.get(name), name in awaited)
            for name, request in requests.items()
        ]
        items = [
            _item(raw, label, self._settings) for raw, label in waiting if labels.is_ours(label)
        ]
        self._forget_all_but({item.id for item in items}, requests.keys() | observations.keys())
        resting = [item for item, (_, until) in self._failures.items() if time.monotonic() < until]
        steps = policy.plan(self._settings, items, agents, observations, resting)
        if not steps.launch:
            self._reservations.withdraw(self._token)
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
        for item in steps.create:
            yield self._counting(item, self._create(item))
        for agent in steps.prepare:
            yield self._start(agent, self._prepare(agent.name, agent.request), items)
        for agent in steps.launch:
            yield self._start(agent, self._launch(agent, steps.held), items)
        for agent in steps.claim:
            yield self._claim(agent, nodes[agent.name])
        yield from map(self._retire, steps.retire)
        for agent, note in steps.failed:
            yield self._bury(agent, note, observations.get(agent.name), items, nodes[agent.name])
        yield from map(self._members.stop, steps.stop)
        for name in steps.remove:
            yield self._remove(name, observations[name])

    # Looking

    def _request_of(self, node: Node) -> AgentRequest | None:
        with suppress(msgspec.DecodeError):
            if node.name.startswith(f"{self._token}-"):
                return msgspec.json.decode(node.description, type=AgentRequest)
        return None

    def _known_members(self, requests: dict[str, AgentRequest]) -> dict[str, Member]:
        found = {}
        for name, request in (self._retired | requests).items():
            with suppress(ValueError):  # The file may have changed since.
                found[name] = self._member(name, request)
        return found

    async def _agent(
        self, node: Node, request: AgentRequest, seen: Observation | None, is_awaited: bool
    ) -> Agent:
        state = node.connected, node.busy, seen and seen.stage, self._controller.session_id
        now = time.monotonic()
        if self._changes.get(node.name, (None,))[0] != state:
            self._changes[node.name] = state, now
        # After a restart of the controller, a pipeline that has yet to resume looks finished.
        if (
            request.used
            and not node.busy
            and not is_awaited
            and request.session != self._controller.session_id
        ):
            is_awaited = await self._controller.is_building(request.url)
        since = self._changes[node.name][1]
        return Agent(
            name=node.name,
            request=request,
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

    def _job(self, name: str, request: AgentRequest) -> Job:
        if name not in self._jobs:
            self._jobs[name] = job_for(self._pool_controller.project, request.label, request.url)
        return self._jobs[name]

    def _member(self, name: str, request: AgentRequest) -> Member:
        settings, spec = self._settings, self._job(name, request).worker
        size = Size(
            memory=request.memory,
            limit=request.memory,
            cpu=spec.cpu,
            overhead=settings.agent_memory,
        )
        total = Memory(size.limit + size.overhead)
        worker = new_worker(
            replace(spec, memory=total, memory_max=total),
            size,
            id=name,
            id_prefix=self._token,
            name=name,
            project=self._pool_controller.project.name,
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
        engine, allowance = self._pool_controller.engine, self._settings.agent_memory
        try:
            job = job_for(self._pool_controller.project, item.label, item.url)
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
        request = AgentRequest(
            label=item.label,
            worker=item.worker,
            item=item.id,
            url=item.url,
            memory=memory,
            session=self._controller.session_id,
        )
        # An agent's secret follows from its name, so a name is never used again.
        name = str(MemberId(self._token, secrets.randbelow(10**15), 1))
        await self._controller.create_node(name, item.label, msgspec.json.encode(request).decode())
        await self._prepare(name, request)
        self._say(f"{item.url}: {name} is starting with {format_size(memory)}")

    async def _prepare(self, name: str, request: AgentRequest) -> None:
        await self._members.prepare(self._member(name, request))

    async def _launch(self, agent: Agent, held: dict[int, str]) -> None:
        member = self._member(agent.name, agent.request)
        member = replace(
            member, secrets={"JENKINS_SECRET": await self._controller.secret_of(agent.name)}
        )
        try:
            with self._reservations.reserve(member.worker, self._token, lasting=False) as granted:
                await self._members.launch(member, granted)
        except NoRoom as reason:
            held[agent.request.item] = str(reason)

    async def _start(self, agent: Agent, action: Awaitable[None], items: dict[int, Item]) -> None:
        try:
            await action
        except (YurtError, OSError, ValueError) as error:
            await self._controller.delete_node(agent.name)
            await self._note_failure(items.get(agent.request.item), str(error))

    async def _counting(self, item: Item, action: Awaitable[None]) -> None:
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

    async def _claim(self, agent: Agent, node: Node) -> None:
        request = replace(
            agent.request,
            used=True,
            url=node.build or agent.request.url,
            session=self._controller.session_id,
        )
        self._jobs.pop(agent.name, None)
        await self._controller.configure_node(
            agent.name, label="", description=msgspec.json.encode(request).decode()
        )

    async def _retire(self, agent: Agent) -> None:
        if await self._controller.close_if_idle(agent.name):
            await self._controller.delete_node(agent.name)
            self._retired |= {agent.name: agent.request} if agent.request.used else {}
        else:  # Marked offline, it could not be resumed on after a restart of the controller.
            await self._controller.reopen(agent.name)

    async def _bury(
        self, agent: Agent, note: str, seen: Observation | None, items: dict[int, Item], node: Node
    ) -> None:
        request = agent.request
        url = node.build or request.url
        item = None if request.used or agent.busy else items.get(request.item)
        if seen and seen.outcome is Outcome.OOM:
            with suppress(ValueError):
                note = self._learn_shortage(
                    job_for(self._pool_controller.project, request.label, url), request
                )
        elif item and (said := await self._last_words(agent.name)):
            note += f": {said}"
        if item is None and (is_build(url) or (seen and seen.outcome is Outcome.OOM)):
            await self._notices.tell(url, f"the worker {note}")
        await self._controller.delete_node(agent.name)
        await self._note_failure(item, note)

    def _learn_shortage(self, job: Job, request: AgentRequest) -> str:
        self._sizes.note_shortage(job, request.memory)
        following = self._sizes.next_size(job, self._settings.memory_max)
        advice = "raise memory or memory_max"
        if following > request.memory:
            advice = f"the next gets {format_size(following)}"
        allowance = format_size(self._settings.agent_memory)
        size = f"{format_size(request.memory)}, plus {allowance} for the agent"
        return f"ran out of memory at {size}; {advice}"

    async def _last_words(self, name: str) -> str:
        pass_env = self._jobs[name].worker.pass_env if name in self._jobs else ()
        live = logs.lines_of(await self._members.fetch_log(name, -2000, pass_env))
        kept, _ = logs.tail(self._log_file(name), 2000)
        return "".join((kept or live)[-1:])[:300]

    async def _remove(self, name: str, seen: Observation) -> None:
        if (request := self._retired.pop(name, None)) and name in self._jobs:
            peak = seen.peak and max(MIB, seen.peak - self._settings.agent_memory)
            self._sizes.note_success(self._jobs[name], request.memory, peak)
        await self._members.remove(name, pass_env=())  # Nothing to mask: the log is deleted.
        self._log_file(name).unlink(missing_ok=True)

    def _log_file(self, name: str) -> Path:
        return self._members.log_file(self._token, MemberId.parse(name).index)


def _item(raw: dict[str, Any], label: str, settings: Jenkins) -> Item:
    worker = settings.default_worker
    with suppress(ValueError):  # It is refused, with the reason, when its turn comes.
        worker = labels.parse_label(label).worker or worker
    return Item(id=raw["id"], label=label, worker=worker, url=raw["task"]["url"])
