"""Keeps a file's pools running for as long as a server lives, following edits to the file."""

import asyncio
from functools import partial

from yurt.capacity.fit import refuse_unschedulable_pools
from yurt.engines.base import Say
from yurt.errors import InputError
from yurt.policy.roster import Roster
from yurt.pools.controller import PoolController
from yurt.pools.loops import run_forever
from yurt.pools.status import PoolStatus
from yurt.spec.load import load

BUSY_SECONDS, IDLE_SECONDS = 0.25, 1.0


class PoolService:
    def __init__(self, controller: PoolController, consul: str | None, say: Say) -> None:
        self.controller = controller
        self.statuses: dict[str, PoolStatus] = {}
        self._consul = consul
        self._say = say
        self._adopted: set[str] = set()
        self._content = self._read_file()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            started: set[str] = set()
            while True:
                # A task for each, so that one pool's trouble holds up no other.
                for name in self.controller.project.pools.keys() - started:
                    started.add(name)
                    group.create_task(run_forever(partial(self._step, name), self._say))
                await asyncio.sleep(IDLE_SECONDS)
                self._follow_file()

    def _read_file(self) -> bytes | None:
        file = self.controller.project.file
        try:
            return file.read_bytes() if file else None
        except OSError:
            return None

    def _follow_file(self) -> None:
        old = self.controller.project
        if (content := self._read_file()) == self._content:
            return
        self._content = content
        try:
            new = load(old.file, vars=old.overrides)
            if new.name != old.name:
                raise InputError("the project's name has changed, which takes a restart")
            refuse_unschedulable_pools(new, self.controller.engine, new.pools.values())
        except InputError as error:
            self._say(f"the edited file is not used, and nothing is changed:\n{error}")
            return
        self.controller.project = new
        self._adopted.clear()
        self._say("the file has changed")

    async def _step(self, name: str) -> float:
        if name not in self._adopted:
            project = self.controller.project
            await self.controller.edit(name, self._adopt)
            if self.controller.project is project:
                self._adopted.add(name)
        before = self.statuses.get(name)
        self.statuses[name] = status = await self.controller.reconcile(name, restarts=True)
        if status.halted and not (before and before.halted):
            self._say(
                f"the update of {name} is halted, and the other members run on: {status.halted}"
            )
        elif status.ready and not (before and before.ready):
            self._say(f"{name} is ready")
        has_changed = before is None or status.members != before.members
        return (
            BUSY_SECONDS if has_changed or (status.updating and not status.halted) else IDLE_SECONDS
        )

    def _adopt(self, roster: Roster) -> None:
        if roster.pool.name in self.controller.project.pools:
            self.controller.take_from_file(roster)
            roster.mode, roster.consul = roster.mode or "up", self._consul or roster.consul
        elif roster.mode == "up":  # It has left the file. Its data stays.
            roster.mode = ""
