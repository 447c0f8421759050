"""Gives a waiting task its job."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from yurt.base.errors import YurtError
from yurt.engines.nomad import launch
from yurt.engines.nomad.files.shipping import Shipment, Shipping
from yurt.engines.nomad.files.uploads import UploadFailed, Uploads
from yurt.engines.nomad.services import Services
from yurt.engines.nomad.task import evidence
from yurt.engines.nomad.task.task import Task
from yurt.engines.services import ServiceFailed
from yurt.model.starting import StartFailed, Waiting
from yurt.model.states import Outcome
from yurt.model.worker import Worker
from yurt.net.nomad.api import NomadError, Unreachable

log = logging.getLogger(__name__)

DELIVERY_TRIES = 40
# Each delivery takes a connection, and some must be left for everything else.
MOST_AT_ONCE, MOST_OPEN_SESSIONS = 4, 10
_SOMEONE_ELSE_SENDS, _MISSING = 75, 127
_NOT_STARTED = "not started yet"


class CannotReuse(Exception):
    """A task that has run other jobs cannot take this one, which has certainly not begun."""


class Delivery:
    def __init__(self, shipping: Shipping) -> None:
        self._shipping, self._uploads = shipping, Uploads()
        self._slots = asyncio.Semaphore(MOST_AT_ONCE)
        self._listened_to: set[Task] = set()

    def forget(self, task: Task) -> None:
        self._uploads.forget(task)
        self._listened_to.discard(task)
        task.close_session()

    async def deliver(
        self,
        task: Task,
        worker: Worker,
        waiting: Waiting,
        services: Services,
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
        self, task: Task, worker: Worker, waiting: Waiting, services: Services, setup: Sequence[str]
    ) -> None:
        try:
            shipment = await self._shipping.for_job(worker, waiting)
        except OSError as error:
            raise StartFailed(f"cannot pack the workspace: {error}") from None
        unwanted = task.assign(worker.id if worker.is_job else None)
        code = launch.preparation(task, worker, shipment, [*setup, *services.exports()], unwanted)
        if worker.services:  # Services need the files too, and must not lose them to a second try.
            code += '; [ -e "$home/prepared" ] || { prepare && : >"$home/prepared"; }'
            await self._insist(task, worker, shipment, waiting, code)
            await services.start(launch.folder_of(worker, shipment), waiting)
            code = "prepare() { :; }"
        if worker.is_job and worker.log:  # The log tells `recover` that the job may have begun.
            Path(worker.log).touch(0o600)
        await self._insist(task, worker, shipment, waiting, f"{code}; {launch.go(task, worker)}")

    async def _insist(
        self, task: Task, worker: Worker, shipment: Shipment, waiting: Waiting, code: str
    ) -> None:
        may_have_begun, problem = False, ""
        for tries in range(DELIVERY_TRIES):
            is_over = evidence.is_over(task.allocation)
            if task.jobs_given > 1 and not may_have_begun and (tries or is_over):
                raise CannotReuse("it has ended" if is_over else "a delivery to it failed")
            if is_over:
                ending = evidence.ending_without_result(task.allocation, began=may_have_begun)
                raise StartFailed(ending.detail or "", ending.outcome)
            try:
                await self._stock(task, worker, shipment, waiting)
                async with self._slots_for(task):
                    was_in_doubt, may_have_begun = may_have_begun, True
                    status, problem = await self._send(task, code, listen=worker.is_job)
            except UploadFailed as error:
                status, problem = 1, str(error)
            except (Unreachable, NomadError) as error:
                if isinstance(error, NomadError) and error.status == 403:
                    raise forbidden(task, has_image=bool(worker.spec.image)) from None
                status, problem = _SOMEONE_ELSE_SENDS, str(error)
            else:
                if status == 0:
                    return
                may_have_begun = was_in_doubt and status == _SOMEONE_ELSE_SENDS
            log.debug("%s: try %d at a delivery gave the status %d", worker.id, tries + 1, status)
            if tries >= 2 and status != _SOMEONE_ELSE_SENDS:
                raise StartFailed(f"its files could not be unpacked: {problem[-300:] or status}")
            await task.pause(min(0.1 * 2**tries, 2))
            await task.refresh()
        if _NOT_STARTED in problem:  # The fault is this allocation's, so another is tried.
            raise StartFailed("Nomad never finished starting its task", Outcome.LOST)
        raise StartFailed(f"its task could not be reached: {problem}")

    async def _stock(
        self, task: Task, worker: Worker, shipment: Shipment, waiting: Waiting
    ) -> None:
        if task.has_gzip is None:
            async with self._slots_for(task):
                code = "hello cat mkdir mv rm" + (" tar" if worker.spec.transfer else "")
                status, output = await self._send(task, code, listen=worker.is_job)
            if status == _MISSING:
                raise StartFailed(f"'{output}' is missing; on Nomad, a job needs {evidence.NEEDS}")
            if status:
                raise UploadFailed(output)
            task.has_gzip = output == "gzip"
        await self._uploads.stock(task, shipment.packs, waiting)

    def _slots_for(self, task: Task) -> asyncio.Semaphore:
        return asyncio.Semaphore() if task in self._listened_to else self._slots

    async def _send(self, task: Task, code: str, *, listen: bool) -> tuple[int, str]:
        if listen and len(self._listened_to) < MOST_OPEN_SESSIONS:
            self._listened_to.add(task)
        try:
            return await task.session().run(code, is_last=task not in self._listened_to)
        finally:
            if task not in self._listened_to:
                task.close_session()


def forbidden(task: Task, *, has_image: bool) -> YurtError:
    needed = "alloc-exec" if has_image else "alloc-exec (and for raw_exec, alloc-node-exec)"
    node = task.allocation["NodeName"] if task.allocation else "the node"
    return YurtError(
        "Nomad forbids exec, by which a job gets its command and files: the token needs "
        f"{needed} in '{task.api.namespace}', and {node} must not set disable_remote_exec"
    )
