"""Launches one agent as the server would, and sees whether it connects."""

import asyncio
import re
import time

from msgspec.structs import replace

from yurt.base.errors import YurtError
from yurt.base.units import MIB, format_duration
from yurt.ci.jenkins.controller import Controller
from yurt.ci.jenkins.requests import key_for
from yurt.ci.jenkins.workers import AgentWorkers
from yurt.engines.masking import secrets_of
from yurt.engines.members import Member
from yurt.model.agents import Jenkins
from yurt.model.observations import Stage
from yurt.model.specs import Memory, WorkerSpec
from yurt.model.starting import Finding
from yurt.policy.agents.decide import AgentRecord
from yurt.policy.agents.errors import diagnose
from yurt.pools.controller import PoolController
from yurt.pools.reservations import NoCapacity

POLL_SECONDS = 0.3
CLEAN_UP_SECONDS = 60
MEMORY = 32 * MIB  # A token size for the build, since a trial agent gets none.


def label_to_try(settings: Jenkins, image: str | None) -> str | None:
    """The first worker or image that a build may ask for."""
    if image:
        return f"yurt,image={image}"
    named = [f"yurt,worker={name}" for name in settings.workers]
    images = [f"yurt,image={name}" for name in settings.images if not re.search(r"[*?[]", name)]
    return next(iter(named + images), None)


class Trial:
    def __init__(self, pools: PoolController, controller: Controller) -> None:
        self._pools, self._members, self._controller = pools, pools.members, controller
        self._workers = AgentWorkers(pools, controller, "try")

    async def run(self, label: str) -> Finding:
        async with self._members.rosters.exclusive(self._workers.id_prefix):
            try:
                problem = await self._problem_with(label)
            except (YurtError, OSError, ValueError, NoCapacity) as error:
                problem = f"could not start: {error}"
            finally:
                await self._clean_up()
        return Finding("agent", not problem, f"one for {label} {problem or 'has connected'}")

    def _spec(self, label: str) -> WorkerSpec:
        """Whatever image the administrator names is allowed."""
        project = self._pools.project
        allowed = replace(self._workers.settings, images=("*",))
        spec = key_for(replace(project, jenkins=allowed), label, "").worker
        return replace(spec, memory=Memory(MEMORY), services={})

    async def _problem_with(self, label: str) -> str | None:
        if reason := self._workers.refusal(spec := self._spec(label)):
            return f"is refused: {reason}"
        name = self._workers.new_name()
        record = AgentRecord(label=label, worker=None, item=0, url="", memory=MEMORY, session="")
        await self._controller.create_node(name, "", "Made by 'yurt doctor'.")
        await self._members.prepare(member := self._workers.member(name, spec, record))
        return await self._await_connection(name, member)

    async def _await_connection(self, name: str, member: Member) -> str | None:
        patience = self._workers.settings.boot_timeout
        deadline = time.monotonic() + patience
        while not ((node := (await self._controller.nodes()).get(name)) and node.connected):
            seen = (await self._members.observe(self._workers.id_prefix, {name: member})).get(name)
            lines = await self._workers.log_of(name, secrets_of(member.worker.spec))
            if found := diagnose(lines):
                return f"could not connect: {found.text}"
            if seen and seen.stage is Stage.ENDED:
                return ": ".join([seen.note or "ended", *lines[-1:]])
            if time.monotonic() > deadline:
                last = lines[-1:] or ([seen.note] if seen and seen.note else [])
                return ": ".join([f"did not connect in {format_duration(patience)}", *last])
            if seen and seen.stage is Stage.WAITING:
                await self._workers.launch(member)
            await asyncio.sleep(POLL_SECONDS)
        return node.closed_for and f"was taken offline by Jenkins: {node.closed_for}"

    async def _clean_up(self) -> None:
        """Remove what a doctor that was killed has left, too."""
        prefix, deadline = self._workers.id_prefix, time.monotonic() + CLEAN_UP_SECONDS
        self._pools.reservations.withdraw(prefix)
        while (found := await self._members.observe(prefix, {})) and time.monotonic() < deadline:
            for name, seen in found.items():
                ended = seen.stage is Stage.ENDED
                await (self._workers.remove if ended else self._members.stop)(name)
            await asyncio.sleep(POLL_SECONDS)
        for name in await self._controller.nodes():
            if name.startswith(f"{prefix}-"):
                await self._controller.delete_node(name)
