"""A job's services on this machine: ordinary workers that start before it and end after it."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from yurt.base.errors import Say
from yurt.engines import services
from yurt.engines.base import Running
from yurt.engines.local import ports
from yurt.engines.local.container import Container
from yurt.engines.local.forwarding import Forwarder
from yurt.engines.services import IMAGE_DATA_DIR, LOOPBACK, ServiceFailed
from yurt.model.specs import Check, Service
from yurt.model.starting import Shortage, StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Worker

POLL_SECONDS = 0.1
SAY_AFTER_SECONDS = 2.0
Start = Callable[[Worker, Say], Awaitable[Running]]


def home_for_root() -> Path | None:
    """A new folder that any user may pass through, as none may the state folder, but not list.

    Root's service may become another user, as PostgreSQL must. /tmp may be held in memory.
    """
    if os.geteuid() == 0:
        with suppress(OSError):
            (home := Path(tempfile.mkdtemp(prefix="yurt-", dir="/var/tmp"))).chmod(0o711)
            return home
    return None


class _Service:
    def __init__(self, spec: Service, worker: Worker, home: Path, stack: ExitStack) -> None:
        self.spec, self.folder = spec, Path(tempfile.mkdtemp(prefix="", dir=home))
        # Beside the private folder and not in it, so that the service can give it to another user.
        self.data = Path(tempfile.mkdtemp(prefix="", dir=home))
        self.ports = {name: ports.reserve(stack) for name in spec.ports}
        self._inner = {name: spec.ports[name] or port for name, port in self.ports.items()}
        self.worker, self.has_log = worker, worker.log is not None
        self.running: Running | None = None
        self.ending: asyncio.Task[Ending] | None = None
        self._is_stopped = False
        self._forwarder = Forwarder(() if spec.has_own_network else self.ports.values())
        stack.callback(asyncio.create_task(self._forwarder.keep_up()).cancel)
        self._try_seconds = services.first_try_seconds(spec)
        #: Why it was not ready when it was last asked.
        self.trouble: str | None = None

    async def start(self, start: Start, addresses: dict[str, str], waiting: Say) -> None:
        worker, spec = self.worker, self.spec
        env = services.own_variables(self._inner) | ({} if spec.has_own_network else addresses)
        env |= {"YURT_DATA_DIR": str(self.data) if spec.command else IMAGE_DATA_DIR}
        if spec.command:
            env |= {"YURT_READY_FILE": str(self.folder / "ready")}
        published = {port: self._inner[name] for name, port in self.ports.items()}
        self.worker = replace(
            worker,
            command=worker.command
            and services.with_ready_command(worker.command, self._check, self._try_seconds),
            env=worker.env | env,
            log=worker.log or str(self.folder / "log"),
            entry_point_args=spec.args,
            mounts=(self.folder, self.data),
            published=published if spec.has_own_network else None,
            uses_node_network=not spec.has_own_network,
        )
        try:
            self.running = await start(self.worker, waiting)
        except Shortage:  # The scheduler waits for another job to end, and starts it all again.
            raise
        except StartFailed as failure:
            self.ending = asyncio.create_task(asyncio.sleep(0, failure.ending))
        else:
            self.ending = asyncio.create_task(self._wait(self.running))

    @property
    def _check(self) -> Check | None:
        return self.spec.ready and self.spec.ready.executable()

    async def _wait(self, running: Running) -> Ending:
        ending = await running.wait()
        return (services.stopped_by_yurt if self._is_stopped else services.ended_by_itself)(ending)

    @property
    def is_overdue(self) -> bool:
        """Never before its first try has ended, which may have waited for another service."""
        return bool(self.trouble and self.running and self.running.elapsed > self.spec.timeout)

    async def become_ready(self) -> None:
        while trouble := await self._try():
            self.trouble = trouble
            await asyncio.sleep(POLL_SECONDS)
        await self._forwarder.update()

    async def _try(self) -> str | None:
        await self._forwarder.update()
        try:
            async with asyncio.timeout(seconds := self._try_seconds):
                return await self._trouble()
        except TimeoutError:
            self._try_seconds *= 2
            return f"its check gave no answer in {seconds} s"

    async def _trouble(self) -> str | None:
        if not (check := self.spec.ready):
            return None
        if check.command and isinstance(self.running, Container) and not self.spec.command:
            said = await self.running.try_inside(check.command)
            return None if said is None else services.failing_command(self.worker.spec, said)
        if not check.port:
            is_ready = (self.folder / "ready").exists()
            return (
                None
                if is_ready
                else services.failing_command(self.worker.spec, _end_of(self.folder / "ready.said"))
            )
        port, pids = self._inner[check.port], self.running.own_pids() if self.running else []
        if self.spec.has_own_network and pids and not ports.is_open_to_others(pids[0], port):
            return services.not_listening(self.spec, check.port)
        found = await ports.trouble_with(
            self.ports[check.port],
            check.path,
            is_proxied=self.spec.has_own_network and not pids,
        )
        return found and f"port {check.port} ({port}) {found}"

    def stop(self, *, at_once: bool) -> None:
        """Nothing of a container outlives it, so it has nothing to tidy."""
        if self.running and self.ending and not self.ending.done():
            self._is_stopped = True
            self.running.stop(Outcome.OK, at_once=at_once or bool(self.worker.spec.image))


class WithServices(Running):
    def __init__(self, worker: Worker, home: Path) -> None:
        self._worker, self._home = worker, home
        self._services: dict[str, _Service] = {}
        self._stack = ExitStack()
        self._is_hurried = False

    async def start(self, start: Start, waiting: Say) -> Running:
        try:
            addresses = await self._start_services(start, waiting)
            if unready := await self._await_ready(waiting):
                raise ServiceFailed(await self._conclude(None, unready))
            self._job = await start(
                replace(self._worker, env=self._worker.env | addresses), waiting
            )
        except ServiceFailed:
            raise
        except BaseException:
            await asyncio.shield(self._conclude(None, {}))
            raise
        return self

    async def _start_services(self, start: Start, waiting: Say) -> dict[str, str]:
        addresses: dict[str, str] = {}
        try:
            for name, worker in self._worker.services.items():
                spec = self._worker.spec.services[name]
                self._services[name] = service = _Service(spec, worker, self._home, self._stack)
                addresses |= services.address_variables(name, LOOPBACK, service.ports)
            for service in self._services.values():
                await service.start(start, addresses, waiting)
        except OSError as error:
            raise StartFailed(f"cannot start a service: {error}") from None
        return addresses

    async def _await_ready(self, waiting: Say) -> dict[str, str | None]:
        """Gives those that have ended, or else one that is overdue, with what it lacks."""
        for name, service in self._services.items():
            readiness = asyncio.create_task(service.become_ready())
            try:
                while not (self._ended() or readiness.done()):
                    assert service.running
                    awaited = (readiness, *self._endings())
                    await asyncio.wait(awaited, timeout=POLL_SECONDS, return_when="FIRST_COMPLETED")
                    if not readiness.done() and service.is_overdue:
                        return {name: service.trouble}
                    if not readiness.done() and service.running.elapsed > SAY_AFTER_SECONDS:
                        waiting(services.awaited(name))
                if readiness.done():
                    readiness.result()
            finally:
                readiness.cancel()
        return dict.fromkeys(self._ended())

    def _endings(self) -> list[asyncio.Task[Ending]]:
        return [each.ending for each in self._services.values() if each.ending]

    def _ended(self) -> list[str]:
        return [
            name
            for name, each in self._services.items()
            if not each.running or (each.ending and each.ending.done())
        ]

    async def wait(self) -> Ending:
        job = asyncio.create_task(self._job.wait())
        try:
            await asyncio.wait([job, *self._endings()], return_when=asyncio.FIRST_COMPLETED)
            if not job.done():
                self._job.stop(Outcome.EXIT)
            return await self._conclude(await job, {})
        finally:
            for task in (job, *self._endings()):
                task.cancel()

    async def _conclude(self, job: Ending | None, overdue: dict[str, str | None]) -> Ending:
        for service in self._services.values():
            service.stop(at_once=self._is_hurried)
        endings, last_lines = {}, {}
        for name, service in self._services.items():
            if service.ending:
                endings[name] = await service.ending
            if trouble := overdue.get(name):
                services.never_ready(endings[name], service.spec.timeout, trouble)
            if not service.has_log:
                last_lines[name] = services.last_line(_end_of(service.folder / "log"))
            for folder in (service.folder, service.data):
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        self._stack.close()
        return services.concluded(job, endings, last_lines)

    def _running_services(self) -> list[Running]:
        return [each.running for each in self._services.values() if each.running]

    @property
    def elapsed(self) -> float:
        return self._job.elapsed

    def stop(self, outcome: Outcome, *, at_once: bool = False) -> None:
        self._job.stop(outcome, at_once=at_once)
        self._is_hurried |= at_once
        for service in self._services.values() if at_once else ():
            service.stop(at_once=True)

    def pass_on(self, number: int, *, to_group: bool) -> None:
        self._job.pass_on(number, to_group=to_group)

    def pause(self, *, to_group: bool) -> bool:
        if is_paused := self._job.pause(to_group=to_group):
            for running in self._running_services():
                running.pause(to_group=False)
        return is_paused

    def resume(self) -> None:
        for running in (*self._running_services(), self._job):
            running.resume()

    def usage(self) -> int | None:
        return self._job.usage()

    def held_by_services(self) -> int:
        return sum(each.memory for each in self._worker.services.values())

    def own_pids(self) -> list[int]:
        return self._job.own_pids()

    def cpu_seconds(self) -> float | None:
        used = [each.cpu_seconds() for each in (self._job, *self._running_services())]
        return None if used[0] is None else sum(filter(None, used))

    def set_oom_score(self, score: int) -> None:
        self._job.set_oom_score(score)


def _end_of(path: Path) -> str:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2000))
        return file.read().decode(errors="replace")
    return ""
