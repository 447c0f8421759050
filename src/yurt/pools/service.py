"""Keeps a file's pools running for as long as a server lives, following edits to the file."""

import asyncio
from functools import partial

from yurt.capacity.fit import refuse_unschedulable_pools
from yurt.engines.base import Say
from yurt.errors import InputError
from yurt.policy.roster import Roster
from yurt.pools.controller import PoolController
from yurt.pools.loops import keep_doing
from yurt.pools.status import PoolStatus
from yurt.spec.load import load

BUSY_SECONDS, IDLE_SECONDS = 0.25, 1.0


class PoolService:
    def __init__(self, pool_controller: PoolController, consul: str | None, say: Say) -> None:
        self.pool_controller = pool_controller
        self.statuses: dict[str, PoolStatus] = {}
        self._consul = consul
        self._say = say
        self._adopted: set[str] = set()
        self._stamp = self._file_stamp()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            started: set[str] = set()
            while True:
                # A task for each, so that one pool's trouble holds up no other.
                for name in self.pool_controller.project.pools.keys() - started:
                    started.add(name)
                    group.create_task(keep_doing(partial(self._step, name), self._say))
                await asyncio.sleep(IDLE_SECONDS)
                self._follow_file()

    def _file_stamp(self) -> bytes | None:
        try:
            return (
                self.pool_controller.project.file.read_bytes()
                if self.pool_controller.project.file
                else None
            )
        except OSError:
            return None

    def _follow_file(self) -> None:
        old = self.pool_controller.project
        if (stamp := self._file_stamp()) == self._stamp:
            return
        self._stamp = stamp
        try:
            new = load(old.file, vars=old.overrides)
            if new.name != old.name:
                raise InputError("the project's name has changed, which takes a restart")
            refuse_unschedulable_pools(new, self.pool_controller.engine, new.pools.values())
        except InputError as error:
            self._say(f"the edited file is not used, and nothing is changed:\n{error}")
            return
        self.pool_controller.project = new
        self._adopted.clear()
        self._say("the file has changed")

    async def _step(self, name: str) -> float:
        if name not in self._adopted:
            project = self.pool_controller.project
            await self.pool_controller.edit(name, self._adopt)
            if self.pool_controller.project is project:
                self._adopted.add(name)
        before = self.statuses.get(name)
        self.statuses[name] = status = await self.pool_controller.reconcile(name, restarts=True)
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
        if roster.pool.name in self.pool_controller.project.pools:
            self.pool_controller.take_from_file(roster)
            roster.mode, roster.consul = roster.mode or "up", self._consul or roster.consul
        elif roster.mode == "up":  # It has left the file. Its data stays.
            roster.mode = ""
