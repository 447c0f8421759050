"""Gives a waiting task its job."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from yurt.engines.remote import launch
from yurt.engines.remote.files.node_cache import NodeCache
from yurt.engines.remote.files.shipping import Shipment, Shipping
from yurt.engines.remote.files.uploads import Stock, UploadFailed, Uploads, spare_pieces
from yurt.engines.remote.protocol import NEEDS, PROGRAM_MISSING, TRY_AGAIN
from yurt.engines.remote.task import RemoteTask, TaskUnusable
from yurt.engines.remote.transport import Sidecars
from yurt.engines.services import ServiceFailed
from yurt.model.starting import StartFailed, Waiting
from yurt.model.states import Outcome
from yurt.model.worker import Worker
from yurt.net.failures import Refused, Unreachable

log = logging.getLogger(__name__)

DELIVERY_TRIES = 40
# Each delivery takes a connection, and some must be left for everything else.
MOST_AT_ONCE, MOST_OPEN_SESSIONS = 4, 10
_PREPARE_ONCE = '[ -e "$home/prepared" ] || { prepare && : >"$home/prepared"; }'


class CannotReuse(Exception):
    """A task that has run other jobs cannot take this one, which has certainly not begun."""


class NeedsAnotherTask(StartFailed):
    """The cluster has spoiled a fresh task, and the job has certainly not begun."""


class Delivery:
    def __init__(self, shipping: Shipping, cache: NodeCache | None = None) -> None:
        self._shipping, self._uploads = shipping, Uploads(cache)
        self._slots = asyncio.Semaphore(MOST_AT_ONCE)
        self._listened_to: set[RemoteTask] = set()

    def forget(self, task: RemoteTask) -> None:
        self._uploads.forget(task)
        self._listened_to.discard(task)
        task.close_session()

    async def deliver(
        self,
        task: RemoteTask,
        worker: Worker,
        waiting: Waiting,
        services: Sidecars,
        setup: Sequence[str] = (),
    ) -> None:
        """Send the job and its files, and set it going. Raises StartFailed or CannotReuse."""
        try:
            await self._deliver(task, worker, waiting, services, setup)
        except ServiceFailed:
            raise
        except StartFailed:
            if failure := await services.failure():
                raise ServiceFailed(failure) from None
            raise

    async def _deliver(
        self,
        task: RemoteTask,
        worker: Worker,
        waiting: Waiting,
        services: Sidecars,
        setup: Sequence[str],
    ) -> None:
        try:
            shipment = await self._shipping.for_job(worker, waiting)
        except OSError as error:
            raise StartFailed(f"cannot pack the workspace: {error}") from None
        last, setup = (
            task.assign(worker.id if worker.is_job else None),
            [*setup, *services.exports()],
        )

        def preparation(stock: Stock) -> str:
            unwanted = [f"packs/{name}" for name in spare_pieces(task, stock)]
            if last:
                unwanted += [last] if last in task.pieces else [last, f"packs/{last}"]
            return launch.preparation(task, worker, shipment, stock, setup, unwanted)

        def start(stock: Stock) -> str:
            prepare = "prepare() { :; }" if worker.services else preparation(stock)
            return f"{prepare}; {launch.go(task, worker)}"

        insist = partial(self._insist, task, worker, shipment, waiting)
        if worker.services:  # Services need the files too, and must not lose them to a second try.
            await insist(lambda stock: f"{preparation(stock)}; {_PREPARE_ONCE}")
            await services.start(launch.folder_of(worker, shipment), waiting)
        if worker.is_job and worker.log:  # The log tells `recover` that the job may have begun.
            Path(worker.log).touch(0o600)
        await insist(start)

    async def _insist(
        self,
        task: RemoteTask,
        worker: Worker,
        shipment: Shipment,
        waiting: Waiting,
        code: Callable[[Stock], str],
    ) -> None:
        may_have_begun, problem = False, ""
        for tries in range(DELIVERY_TRIES):
            is_over = task.status.is_over
            if task.jobs_given > 1 and not may_have_begun and (tries or is_over):
                raise CannotReuse("it has ended" if is_over else "a delivery to it failed")
            if is_over:
                ending = task.ending_without_result(began=may_have_begun)
                raise StartFailed(ending.detail or "", ending.outcome)
            status = None  # It stays so if the connection fails.
            was_in_doubt = may_have_begun
            try:
                stock = await self._stock(task, worker, shipment, waiting)
                async with self._slots_for(task):
                    may_have_begun = True
                    status, problem = await self._send(task, code(stock), listen=worker.is_job)
            except UploadFailed as error:
                status, problem = 1, str(error)
            except TaskUnusable as error:
                failure = StartFailed if was_in_doubt else NeedsAnotherTask
                raise failure(str(error), Outcome.LOST) from None
            except (Unreachable, Refused) as error:
                if isinstance(error, Refused) and error.is_forbidden:
                    raise task.forbidden("execute") from None
                problem = str(error)
            else:
                if status == 0:
                    return
                may_have_begun = was_in_doubt and status == TRY_AGAIN
            log.debug("%s: try %d at a delivery gave the status %s", worker.id, tries + 1, status)
            if tries >= 2 and status not in (None, TRY_AGAIN):
                raise StartFailed(f"its files could not be unpacked: {problem[-300:] or status}")
            await task.pause(min(0.025 * 2**tries, 2))
            await task.refresh()
        raise StartFailed(f"its task could not be reached: {problem}")

    async def _stock(
        self, task: RemoteTask, worker: Worker, shipment: Shipment, waiting: Waiting
    ) -> Stock:
        if task.has_gzip is None:
            async with self._slots_for(task):
                code = "hello cat mkdir mv rm" + (" tar" if worker.spec.transfer else "")
                status, output = await self._send(task, code, listen=worker.is_job)
            if status == PROGRAM_MISSING:
                raise StartFailed(f"'{output}' is missing; on {task.system}, a job needs {NEEDS}")
            if status:
                raise UploadFailed(output)
            task.has_gzip = output == "gzip"
        return await self._uploads.stock(task, shipment.packs, waiting)

    def _slots_for(self, task: RemoteTask) -> asyncio.Semaphore:
        return asyncio.Semaphore() if task in self._listened_to else self._slots

    async def _send(self, task: RemoteTask, code: str, *, listen: bool) -> tuple[int, str]:
        if listen and len(self._listened_to) < MOST_OPEN_SESSIONS:
            self._listened_to.add(task)
        try:
            return await task.session().run(code, is_last=task not in self._listened_to)
        finally:
            if task not in self._listened_to:
                task.close_session()
