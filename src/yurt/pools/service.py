"""Keeps a file's pools running for as long as a server lives, following edits to the file."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from yurt.capacity.fit import why_unschedulable
from yurt.engines.base import Say
from yurt.errors import InputError, YurtError
from yurt.policy.roster import Roster
from yurt.pools import definitions, rosters
from yurt.pools.controller import PoolController
from yurt.pools.loops import describe_failure, run_forever
from yurt.pools.status import PoolStatus
from yurt.spec.load import load
from yurt.spec.model import Pool
from yurt.spec.units import format_duration

BUSY_SECONDS, IDLE_SECONDS = 0.25, 1.0
ADOPT_SECONDS = 10.0  # Between tries at a definition that cannot be used yet.
STALE_SECONDS = 20.0  # With no good pass for this long, a pool's status is not to be trusted.
_SILENCE = (
    f"not seen for {format_duration(STALE_SECONDS)}, so it counts as not ready; "
    "its nodes or their server may not be answering"
)


class PoolService:
    def __init__(
        self, controller: PoolController, consul: str | None, say: Say, *, dry_run: bool = False
    ) -> None:
        self.controller = controller
        self.statuses: dict[str, PoolStatus] = {}
        self.last_good_pass: dict[str, float] = {}
        self._consul, self._say, self._dry_run = consul, say, dry_run
        self._adopt_at: dict[str, float] = {}
        self._passed: dict[str, float] = {}  # On a clock that is never set.
        self._said: dict[tuple[str, str], str | None] = {}
        self._content = self._read_file()

    def is_stale(self, name: str) -> bool:
        return time.monotonic() - self._passed.get(name, 0.0) > STALE_SECONDS

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._name_unlisted())
            while True:
                # A task for each, so that one pool's trouble holds up no other.
                for name in self.controller.project.pools.keys() - self._passed.keys():
                    self._passed[name] = time.monotonic()
                    say = partial(self._say_of, name)
                    group.create_task(run_forever(partial(self._step, name), say))
                await asyncio.sleep(IDLE_SECONDS)
                self._follow_file()
                for name in self._passed:
                    self._say_once(name, "stale", _SILENCE if self.is_stale(name) else None)

    async def _name_unlisted(self) -> None:
        controller, project = self.controller, self.controller.project
        with suppress(YurtError):  # It is only a hint, and the token may not be meant for pools.
            for name in (
                await rosters.names_in(controller.members, project.name) if project.file else ()
            ):
                if name not in project.pools and (await controller.status(name)).members:
                    self._say_of(
                        name,
                        "it is not in the file, so nothing here restarts its members; "
                        f"stop it with: yurt pool down {name}",
                    )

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
        except InputError as error:
            self._say(f"the edited file is not used, and nothing is changed:\n{error}")
            return
        self.controller.project = new
        self._adopt_at.clear()
        self._say("the file has changed")

    async def _step(self, name: str) -> float:
        if time.monotonic() >= self._adopt_at.get(name, 0.0):
            await self._try_to_adopt(name)
        if self._dry_run:
            status = await self.controller.status(name)
        else:
            status = await self.controller.reconcile(name, restarts=True)
        if self._said.get((name, "stale")):
            self._say_of(name, "it is seen again")
            self._said[name, "stale"] = None
        before, self.statuses[name] = self.statuses.get(name), status
        self.last_good_pass[name], self._passed[name] = time.time(), time.monotonic()
        self._say_once(name, "problem", status.problem and f"it is pending: {status.problem}")
        if status.halted and not (before and before.halted):
            self._say(
                f"the update of {name} is halted, and the other members run on: {status.halted}"
            )
        elif status.ready and not (before and before.ready):
            self._say(f"{name} is ready")
        has_changed = before is None or _states(status) != _states(before)
        is_moving = has_changed or (status.updating and not status.halted)
        return BUSY_SECONDS if is_moving and not self._dry_run else IDLE_SECONDS

    async def _try_to_adopt(self, name: str) -> None:
        """If that fails, what runs is still looked after."""
        project, problem = self.controller.project, None
        try:
            await self._adopt(name)
        except Exception as error:
            problem = f"what the file says of it is not used: {describe_failure(error)}"
        self._say_once(name, "definition", problem)
        if self.controller.project is project:
            self._adopt_at[name] = time.monotonic() + (ADOPT_SECONDS if problem else float("inf"))

    async def _adopt(self, name: str) -> None:
        controller, project = self.controller, self.controller.project
        roster = await controller.roster(name)
        if name not in project.pools:
            if roster and not self._dry_run:
                await controller.edit(name, _let_go)
            return
        if roster and roster.mode == "down":
            return
        pool, held = project.pools[name], dict[str, str]()
        if roster and (held := definitions.held_vars(project, roster)):
            pool = definitions.as_deployed(project, roster, own_vars_win=False)
        kept = f"it keeps the --var {', '.join(held)} that it has, until the next 'yurt pool up'"
        self._say_once(name, "vars", kept if held else None)
        changes = definitions.differences(roster.pool.member, pool.member) if roster else []
        is_running = roster and roster.is_active and any(x.is_running for x in roster.slots)
        if self._dry_run:
            would = f"update it, for its {', '.join(changes)}" if is_running else "start it"
            news = f"this is a dry run; otherwise it would {would}"
            self._say_once(name, "dry run", news if changes or not is_running else None)
            return
        if is_running and changes:
            await controller.members.hosts(pool.member.worker)  # For the nodes as they are now.
            if reason := why_unschedulable(controller.engine, pool.member.worker, pool):
                raise InputError(f"it could never start: {reason}")
        pool = await controller.deployments.with_files(project, pool, roster, share=True)
        if (
            is_running
            and roster
            and roster.archives
            and (files := pool.member.files)
            and files.digest not in roster.archives
        ):
            self._say_of(
                name, f"deploying the files in {project.workspace}, which have changed too"
            )
        await controller.edit(name, partial(self._bring_up, pool, held))

    def _bring_up(self, pool: Pool, held: dict[str, str], roster: Roster) -> None:
        self.controller.adopt(roster, pool)
        if roster.vars is None or not roster.is_active:
            roster.vars = held
        roster.mode, roster.consul = roster.mode or "up", self._consul or roster.consul

    def _say_of(self, name: str, text: str) -> None:
        self._say(f"{name}: {text}")

    def _say_once(self, name: str, topic: str, text: str | None) -> None:
        if text and text != self._said.get((name, topic)):
            self._say_of(name, text)
        self._said[name, topic] = text


def _let_go(roster: Roster) -> None:
    """It has left the file. Its data stays."""
    if roster.mode == "up":
        roster.mode = ""


def _states(status: PoolStatus) -> list[tuple[int, str, int]]:
    return [(each.index, each.state, each.generation) for each in status.members]
