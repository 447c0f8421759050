"""Finds out which attempt each task of a dead yurt holds."""

import re
import time
from collections.abc import Collection
from datetime import datetime

from yurt.engines.nomad.delivery import forbidden
from yurt.engines.nomad.task import evidence
from yurt.engines.nomad.task.task import DATA, HOME, Task
from yurt.net.nomad import deadlines
from yurt.net.nomad.api import NomadError, Unreachable


async def held_attempt(task: Task, wanted: Collection[str]) -> tuple[str, float] | None:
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
    for name in filter(wanted.__contains__, names):
        task.assign(name)
        return name
    return None
