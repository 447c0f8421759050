"""Starts a run's attempts in warm or fresh tasks, finds those of a dead yurt, and removes tasks."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path

import msgspec
from msgspec.structs import replace

from yurt.base.errors import Say, YurtError
from yurt.engines.base import Running
from yurt.engines.nomad import render
from yurt.engines.nomad.cluster.nodes import faults_of
from yurt.engines.nomad.cluster.placement import Placement
from yurt.engines.nomad.delivery import CannotReuse, Delivery, forbidden
from yurt.engines.nomad.exclusion import Exclusions, blocker_of
from yurt.engines.nomad.files.shipping import Shipping
from yurt.engines.nomad.running import NomadRunning
from yurt.engines.nomad.services import Services
from yurt.engines.nomad.task import evidence
from yurt.engines.nomad.task.placing import JobQuery, await_start
from yurt.engines.nomad.task.task import DATA, HOME, Task, job_ids
from yurt.engines.nomad.warm import WarmWorkers
from yurt.model.reasons import startup
from yurt.model.specs import WorkerSpec
from yurt.model.starting import StartFailed, Waiting
from yurt.model.worker import Ending, Worker
from yurt.net.nomad import deadlines
from yurt.net.nomad.api import Api, NomadError, Unreachable

log = logging.getLogger(__name__)

NODE_CHECK_SECONDS = 1.0
MOST_SEARCHED_AT_ONCE = 10


class Attempts:
    def __init__(
        self,
        api: Api,
        home: Path,
        placement_of: Callable[[WorkerSpec], Placement],
        grace: float,
        warn: Say,
    ) -> None:
        self._api, self._placement_of, self._grace, self._warn = api, placement_of, grace, warn
        self.shipping = Shipping(home, warn)
        self._running = partial(NomadRunning, shipping=self.shipping, grace=grace, warn=warn)
        self._delivery = Delivery(self.shipping)
        self._query, self._exclusions = JobQuery(api), Exclusions()
        self._warm = WarmWorkers(self._new_task, self._open, self._release, self._is_room_wanted)
        self._tasks: set[Task] = set()
        self._ids: set[str] = set()
        self._found: dict[str, tuple[Task, float]] = {}
        self._purges: dict[asyncio.Task[None], Task] = {}
        self._open_nodes: dict[str, float] = {}  # When each was last seen to take new work.

    async def tidy(self) -> None:
        """Raises YurtError if a job may still run, so that its run stays open to be cleared up."""
        self._api.patience = min(self._api.patience, 30)
        while self._found:  # The jobs of these tasks ended before they could be taken up.
            self._release(self._found.popitem()[1][0])
        await self._warm.close()
        purges = dict(self._purges)
        failures = await asyncio.gather(*purges, return_exceptions=True)
        for task, failure in zip(purges.values(), failures, strict=True):
            if failure and task.is_busy:
                raise YurtError(f"{failure}; a job may still run, until 'yurt cancel' removes it")
        for failure in filter(None, failures):
            self._warn(f"an idle Nomad job is left behind, and ends within the hour: {failure}")

    async def close(self) -> None:
        self.shipping.close()
        self._found.clear()  # After a failure of yurt's own, they are for the next `--resume`.
        with suppress(YurtError):  # The run has failed already, and is still open.
            await self.tidy()
        for task in self._tasks:
            task.close_session()
        await self._query.close()

    async def start(self, worker: Worker, waiting: Waiting) -> Running:
        placement = self._placement_of(worker.spec)
        if render.may_reuse(worker, placement.driver):
            while not (running := await self._start_warm(worker, waiting)):
                pass
            return running
        task = self._new_task(worker)
        with _on_failure(lambda: self._release(task)):
            await self._open(task, worker, waiting)
            while rival := await blocker_of(task, worker):
                waiting(startup.rival_to_leave(rival))
                await task.pause(1)
                await task.refresh()
            return await self._begin(task, worker, waiting, lambda *_: self._release(task))

    async def _start_warm(self, worker: Worker, waiting: Waiting) -> Running | None:
        """Start a worker in a reusable task. Return None if that task could not take it."""
        warm = await self._warm.take(_reuse_key(worker), worker, waiting)
        taken = time.monotonic()

        def give_back(ending: Ending, is_clean: bool) -> None:
            seconds = ending.seconds or 0.0
            overhead = time.monotonic() - taken - seconds
            self._warm.give_back(warm, seconds, overhead, is_clean=is_clean)

        try:
            with _on_failure(lambda: self._warm.retire(warm)):
                await self._check(warm.task)
                sized = replace(worker, limit=warm.sized.limit)
                running = await self._begin(warm.task, sized, waiting, give_back)
        except CannotReuse as reason:
            log.debug("%s cannot take %s: %s", warm.task.job_id, worker.id, reason)
            return None
        self._warm.began(warm)
        return running

    async def _check(self, task: Task) -> None:
        """Reuse no task on a node that drains, since a drain waits for batch tasks to finish."""
        if not task.jobs_given:
            return
        # A task's shell ends with it, sooner than Nomad tells of the change.
        if task.changed.is_set() or not task.is_listening:
            await task.refresh()
        if not (allocation := task.allocation) or allocation["DesiredStatus"] != "run":
            raise CannotReuse("Nomad stops it")
        node = allocation["NodeID"]
        if time.monotonic() - self._open_nodes.get(node, 0) > NODE_CHECK_SECONDS:
            stubs = await self._api.get("/v1/nodes", prefix=node) or ()
            if not any(stub["SchedulingEligibility"] == "eligible" for stub in stubs):
                raise CannotReuse("its node takes no new work")
            self._open_nodes[node] = time.monotonic()

    async def _begin(
        self, task: Task, worker: Worker, waiting: Waiting, release: Callable[[Ending, bool], None]
    ) -> Running:
        log.debug("%s goes to the Nomad job %s", worker.id, task.job_id)
        waiting(startup.PLACED)
        services = Services(task, worker, self._grace)
        # A task that has run other jobs has had room for this one only since the last of them.
        placed_at = time.monotonic() if task.jobs_given else task.placed_at
        await self._delivery.deliver(task, worker, waiting, services)
        running = self._running(task, worker, services, waiting=waiting, release=release)
        running.placed_at = placed_at
        return running

    # After the death of a yurt

    async def find(self, prefix: str, wanted: Collection[str]) -> set[str]:
        """Return the ids of the Nomad jobs that hold those attempts."""
        searches, names = asyncio.Semaphore(MOST_SEARCHED_AT_ONCE), await job_ids(self._api, prefix)

        async def search(task: Task) -> None:
            async with searches:
                held = await _held_attempt(task, wanted)
            if held:
                self._found[held[0]] = task, held[1]

        await asyncio.gather(*(search(self._follow(name, prefix)) for name in names))
        return {task.job_id for task, _ in self._found.values()}

    async def recover(self, worker: Worker, waiting: Waiting) -> Running | None:
        if found := self._found.pop(worker.id, None):
            task, elapsed = found
            log.debug("taking up %s in the Nomad job %s", worker.id, task.job_id)
            services = Services(task, worker, self._grace)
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

    def _new_task(self, worker: Worker) -> Task:
        """Name a task after the attempt that it is opened for, though it may serve others."""
        names = (worker.id if number == 1 else f"{worker.id}-{number}" for number in count(1))
        name = next(name for name in names if name not in self._ids)
        return self._follow(name, worker.id_prefix or worker.id)

    def _follow(self, job_id: str, prefix: str) -> Task:
        self._ids.add(job_id)
        self._tasks.add(task := Task(self._api, job_id, self._query.follow(job_id, prefix)))
        return task

    async def _open(self, task: Task, worker: Worker, waiting: Waiting) -> None:
        placement, worker = self._placement_of(worker.spec), replace(worker, id=task.job_id)
        async with self._exclusions.placing(task, worker, placement.nodes, waiting) as taken:
            job = render.render(worker, placement, self._grace, taken)
            await task.register(*render.secrets_apart(job, worker))
            await await_start(task, waiting, worker.timeout)
        for node in placement.nodes:
            if task.allocation and node.id == task.allocation["NodeID"]:
                for fault in faults_of(node, placement.driver):
                    self._warn(fault)

    def _is_room_wanted(self) -> bool:
        return any(task.is_blocked for task in self._tasks)

    def _release(self, task: Task) -> None:
        self._tasks.discard(task)
        self._query.forget(task.job_id)
        self._exclusions.release(task)
        self._delivery.forget(task)
        purging = asyncio.create_task(task.purge(is_room_wanted=self._is_room_wanted()))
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


async def _held_attempt(task: Task, wanted: Collection[str]) -> tuple[str, float] | None:
    """The id of the attempt in a task, and the seconds since it began. No other will begin."""
    await task.refresh()
    deadline = time.monotonic() + deadlines.WORK_SECONDS
    while allocation := task.allocation:
        try:
            if allocation["ClientStatus"] == "pending" and not await _was_reached(task):
                return None
            if not (name := await _find_box(task, wanted)):
                return None
            began = datetime.fromisoformat((await task.files())["pack"]["ModTime"])
            return name, max(0.0, time.time() - began.timestamp())
        except KeyError:  # The job's folder was emptied.
            return None
        except (Unreachable, NomadError) as error:
            if isinstance(error, NomadError) and error.status == 403:
                raise forbidden(task, has_image=False) from None
            if isinstance(error, NomadError) and error.is_missing_file:
                return None
            if evidence.is_over(allocation):
                break
            if time.monotonic() > deadline:
                raise
        finally:
            task.close_session()
        await task.pause(1)
        await task.refresh()
    return None


async def _was_reached(task: Task) -> bool:
    """A task can be given a job before the servers know that it runs."""
    try:
        return "shells" in await task.files(DATA)
    except NomadError as error:
        # A server that has just started also answers 404, for a node that has yet to reconnect.
        if re.search("no such file|unknown alloc", error.text, re.IGNORECASE):
            return False
        raise


async def _find_box(task: Task, wanted: Collection[str]) -> str | None:
    if evidence.is_over(task.allocation):
        names = list(await task.files(HOME))
    else:
        status, output = await task.session().run("seal", is_last=True)
        if status:
            raise Unreachable(output)
        names = [output]
    if name := next((name for name in names if name in wanted), None):
        task.assign(name)
    return name
