"""Starts a run's attempts in warm or fresh tasks, finds those of a dead yurt, and removes tasks."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import Generic

import msgspec
from msgspec.structs import replace

from yurt.base.errors import Say, YurtError
from yurt.engines.base import Running
from yurt.engines.remote.delivery import CannotReuse, Delivery, NeedsAnotherTask
from yurt.engines.remote.files.node_cache import NodeCache
from yurt.engines.remote.files.shipping import Shipping
from yurt.engines.remote.protocol import HOME, File
from yurt.engines.remote.running import RemoteRunning
from yurt.engines.remote.task import RemoteTask
from yurt.engines.remote.transport import T, Transport
from yurt.engines.remote.warm import WarmWorkers
from yurt.model.reasons import startup
from yurt.model.starting import StartFailed, Waiting
from yurt.model.worker import Ending, Worker
from yurt.net import deadlines
from yurt.net.failures import Refused, Unreachable
from yurt.policy.jobs.reuse import Timing

log = logging.getLogger(__name__)

MOST_SEARCHED_AT_ONCE = 10
MOST_REPLACEMENTS = 2  # Of one attempt's task.


class Attempts(Generic[T]):
    def __init__(self, transport: Transport[T], home: Path, grace: float, warn: Say) -> None:
        self._transport, self._warn = transport, warn
        self.shipping = Shipping(home, warn)
        self._running = partial(RemoteRunning, shipping=self.shipping, grace=grace, warn=warn)
        self._delivery = Delivery(self.shipping, NodeCache(transport.user))
        self._warm = WarmWorkers(
            self._new_task, transport.submit, self._release, self._is_room_wanted
        )
        self._tasks: set[T] = set()
        self._ids: set[str] = set()
        self._found: dict[str, tuple[T, float]] = {}
        self._purges: dict[asyncio.Task[None], T] = {}

    async def tidy(self) -> None:
        """Raises YurtError if a job may still run, so that its run stays open to be cleared up."""
        self._transport.lose_patience()
        while self._found:  # The jobs of these tasks ended before they could be taken up.
            self._release(self._found.popitem()[1][0])
        await self._warm.close()
        purges = dict(self._purges)
        failures = await asyncio.gather(*purges, return_exceptions=True)
        for task, failure in zip(purges.values(), failures, strict=True):
            if failure and task.is_busy:
                raise YurtError(f"{failure}; a job may still run, until 'yurt cancel' removes it")
        for failure in filter(None, failures):
            self._warn(f"an idle task is left behind, and ends within the hour: {failure}")

    async def close(self) -> None:
        self.shipping.close()
        self._found.clear()  # After a failure of yurt's own, they are for the next `--resume`.
        with suppress(YurtError):  # The run has failed already, and is still open.
            await self.tidy()
        for task in self._tasks:
            task.close_session()
        await self._transport.close()

    async def start(self, worker: Worker, waiting: Waiting) -> Running:
        for _ in range(MOST_REPLACEMENTS):
            try:
                return await self._start(worker, waiting)
            except NeedsAnotherTask as reason:
                log.debug("%s needs another task: %s", worker.id, reason)
        return await self._start(worker, waiting)

    async def _start(self, worker: Worker, waiting: Waiting) -> Running:
        if self._transport.may_reuse(worker):
            while not (running := await self._start_warm(worker, waiting)):
                pass
            return running
        task = self._new_task(worker)
        with _on_failure(lambda: self._release(task)):
            await self._transport.submit(task, worker, waiting, self.shipping.node_for(worker))
            return await self._begin(task, worker, waiting, lambda *_: self._release(task))

    async def _start_warm(self, worker: Worker, waiting: Waiting) -> Running | None:
        """Start a worker in a reusable task. Return None if that task could not take it."""
        warm = await self._warm.take(
            _reuse_key(worker), worker, waiting, self.shipping.node_for(worker)
        )
        taken = time.monotonic()

        def give_back(ending: Ending, is_clean: bool) -> None:
            seconds = ending.seconds or 0.0
            overhead = time.monotonic() - taken - seconds
            timing = Timing(seconds / running.crowding, overhead)
            self._warm.give_back(warm, timing, is_clean=is_clean)

        try:
            with _on_failure(lambda: self._warm.retire(warm)):
                await self._check(warm.task)
                sized = replace(worker, limit=warm.sized.limit)
                running = await self._begin(warm.task, sized, waiting, give_back)
        except CannotReuse as reason:
            log.debug("%s cannot take %s: %s", warm.task.name, worker.id, reason)
            return None
        self._warm.began(warm)
        return running

    async def _check(self, task: T) -> None:
        """Reuse no task on a node that drains, since a drain waits for batch tasks to finish."""
        if not task.jobs_given:
            return
        # A task's shell ends with it, sooner than the cluster tells of the change.
        if task.changed.is_set() or not task.is_listening:
            await task.refresh()
        if not (node := task.status.node) or task.status.is_stopped:
            raise CannotReuse("it is being stopped")
        if not await self._transport.takes_work(node):
            raise CannotReuse("its node takes no new work")

    async def _begin(
        self, task: T, worker: Worker, waiting: Waiting, release: Callable[[Ending, bool], None]
    ) -> RemoteRunning:
        log.debug("%s goes to the task %s", worker.id, task.name)
        waiting(startup.PLACED)
        services = self._transport.sidecars(task, worker)
        # A task that has run other jobs has had room for this one only since the last of them.
        placed_at = time.monotonic() if task.jobs_given else task.placed_at
        await self._delivery.deliver(task, worker, waiting, services)
        running = self._running(task, worker, services, waiting=waiting, release=release)
        running.placed_at = placed_at
        return running

    # After the death of a yurt

    async def find(self, prefix: str, wanted: Collection[str]) -> set[str]:
        """Return the names of the tasks that hold those attempts."""
        searches, names = (
            asyncio.Semaphore(MOST_SEARCHED_AT_ONCE),
            await self._transport.names(prefix),
        )

        async def search(task: T) -> None:
            async with searches:
                held = await _held_attempt(task, wanted)
            if held:
                self._found[held[0]] = task, held[1]

        await asyncio.gather(*(search(self._follow(name, prefix)) for name in names))
        return {task.name for task, _ in self._found.values()}

    async def recover(self, worker: Worker, waiting: Waiting) -> Running | None:
        if found := self._found.pop(worker.id, None):
            task, elapsed = found
            log.debug("taking up %s in the task %s", worker.id, task.name)
            services = self._transport.sidecars(task, worker)
            services.take_up()
            release = partial(self._release, task)
            return self._running(
                task, worker, services, elapsed, waiting=waiting, release=lambda *_: release()
            )
        # Delivery makes the log just before the command may begin, so with no log it never began.
        if worker.log and not Path(worker.log).exists():
            return await self.start(worker, waiting)
        return None

    # Tasks

    def _new_task(self, worker: Worker) -> T:
        """Name a task after the attempt that it is opened for, though it may serve others."""
        names = (worker.id if number == 1 else f"{worker.id}-{number}" for number in count(1))
        name = next(name for name in names if name not in self._ids)
        return self._follow(name, worker.id_prefix or worker.id)

    def _follow(self, name: str, prefix: str) -> T:
        self._ids.add(name)
        self._tasks.add(task := self._transport.task(name, prefix))
        return task

    def _is_room_wanted(self) -> bool:
        return any(task.is_blocked for task in self._tasks)

    def _release(self, task: T) -> None:
        self._tasks.discard(task)
        self._delivery.forget(task)
        removal = self._transport.remove(task, is_room_wanted=self._is_room_wanted())
        purging = asyncio.create_task(removal)
        self._purges[purging] = task
        purging.add_done_callback(self._purged)

    def _purged(self, purging: asyncio.Task[None]) -> None:
        if purging.cancelled() or not purging.exception():
            del self._purges[purging]


def _reuse_key(worker: Worker) -> Hashable:
    """All that goes into a task but an `auto` size, which need only suit."""
    spec = worker.spec
    fixed = (spec.image, spec.constraints, spec.nomad, spec.transfer, spec.pids_max, spec.cpu_max)
    size = (spec.memory_max, worker.memory if spec.memory else None, worker.cpu)
    ceiling = worker.limit if worker.limit > worker.memory else None
    login = spec.pass_env if spec.nomad else ()
    return msgspec.msgpack.encode((fixed, size, spec.gpu, ceiling, login, worker.shares_network))


@contextmanager
def _on_failure(release: Callable[[], None]) -> Iterator[None]:
    """During an outage the task stays, for `--resume`."""
    try:
        yield
    except Unreachable:
        raise
    except (StartFailed, CannotReuse, YurtError, asyncio.CancelledError):
        release()
        raise


async def _held_attempt(task: RemoteTask, wanted: Collection[str]) -> tuple[str, float] | None:
    """The id of the attempt in a task, and the seconds since it began. No other will begin."""
    await task.refresh()
    deadline = time.monotonic() + deadlines.WORK_SECONDS
    while (status := task.status).node:
        try:
            if status.is_pending and not await task.was_reached():
                return None
            if not (name := await _find_box(task, wanted)):
                return None
            began = datetime.fromisoformat((await task.files())[File.PACK]["ModTime"])
            return name, max(0.0, time.time() - began.timestamp())
        except KeyError:  # The job's folder was emptied.
            return None
        except (Unreachable, Refused) as error:
            if isinstance(error, Refused) and error.is_forbidden:
                raise task.forbidden("execute") from None
            if isinstance(error, Refused) and error.is_missing_file:
                return None
            if status.is_over:
                break
            if time.monotonic() > deadline:
                raise
        finally:
            task.close_session()
        await task.pause(1)
        await task.refresh()
    return None


async def _find_box(task: RemoteTask, wanted: Collection[str]) -> str | None:
    if task.status.is_over:
        names = list(await task.files(HOME))
    else:
        status, output = await task.session().run("seal", is_last=True)
        if status:
            raise Unreachable(output)
        names = [output]
    if name := next((name for name in names if name in wanted), None):
        task.assign(name)
    return name
