"""Gives a waiting task its job."""

from collections.abc import AsyncIterator, Collection, Sequence

from yurt.engines.base import StartFailed, Worker
from yurt.engines.nomad import evidence, launch, render
from yurt.engines.nomad.task import Task
from yurt.engines.nomad.transfer import Transfer
from yurt.errors import YurtError
from yurt.nomad.api import NomadError, Unreachable

DELIVERY_TRIES = 40
_SOMEONE_ELSE_SENDS = 75


async def deliver(
    task: Task, worker: Worker, transfer: Transfer, setup: Sequence[str] = ()
) -> Collection[str]:
    """Send the job and its files, which sets it going. Gives the paths that were sent."""
    try:
        upload = await transfer.pack_for(worker) if worker.spec.transfer else None
    except OSError as error:
        raise StartFailed(f"cannot pack the workspace: {error}") from None

    async def content() -> AsyncIterator[bytes]:
        yield launch.preamble(worker, setup)
        if upload:
            async for chunk in upload.chunks():
                yield chunk

    flags = ("1" if upload else "", "1" if launch.has_input(worker) else "")
    problem = ""
    for tries in range(DELIVERY_TRIES):
        if evidence.is_over(task.allocation):
            ending = evidence.ending_without_result(task.allocation, began=False)
            raise StartFailed(ending.detail or "", ending.outcome)
        try:
            async with transfer.uploads:
                status, output = await task.shell(
                    render.script("receive.sh"), *flags, stdin=content()
                )
        except Unreachable as error:
            problem = str(error)
        except NomadError as error:
            if error.status == 403:
                raise _forbidden(task, worker) from None
            problem = str(error)
        else:
            if status == 0:
                return upload.paths if upload else ()
            if status == 127:
                raise StartFailed(f"'{output}' is missing; on Nomad, a job needs {evidence.NEEDS}")
            if tries >= 2 and status != _SOMEONE_ELSE_SENDS:
                raise StartFailed(f"its files could not be unpacked: {output[-300:] or status}")
            problem = output
        await task.pause(min(0.1 * 2**tries, 2))
        await task.refresh()
    raise StartFailed(f"its task could not be reached: {problem}")


def _forbidden(task: Task, worker: Worker) -> YurtError:
    needed = "alloc-exec" if worker.spec.image else "alloc-exec (and for raw_exec, alloc-node-exec)"
    node = task.allocation["NodeName"] if task.allocation else "the node"
    return YurtError(
        "Nomad forbids exec, by which a job gets its command and files: the token needs "
        f"{needed} in '{task.api.namespace}', and {node} must not set disable_remote_exec"
    )
