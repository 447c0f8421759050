"""The logs of attempts and of pool members, behind one way to read them."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from yurt.base.errors import InputError, YurtError
from yurt.base.units import MIB
from yurt.engines.masking import masker_for, secrets_of
from yurt.engines.rotation import older
from yurt.model.results import AttemptResult, JobResult, RunResult
from yurt.model.specs import WorkerSpec
from yurt.policy.pools.roster import Roster
from yurt.pools.controller import PoolController
from yurt.server.parameters import Query
from yurt.store.store import Store

NODE_SECONDS = 3.0


class Part(Struct, frozen=True):
    size: int
    read: Callable[[int, int], Awaitable[bytes]]  # Takes an offset and the most bytes to read.


class JoinedLog(Struct, frozen=True):
    parts: list[Part]
    identity: str  # Offsets hold for as long as this stays the same.
    problem: str | None = None  # Why some of it is missing.

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    async def read(self, start: int, end: int) -> bytes:
        return b"".join([data async for data in self.stream(start, end)])

    async def stream(self, start: int, end: int) -> AsyncIterator[bytes]:
        for part in self.parts:
            at, stop = max(0, start), min(end, part.size)
            while at < stop and (data := await part.read(at, min(stop - at, MIB))):
                at += len(data)
                yield data
            start, end = start - part.size, end - part.size


class ChosenLog(Struct, frozen=True):
    """What a request for a job's log names."""

    run: RunResult
    job: JobResult
    attempt: AttemptResult | None  # A job that has not run has none.
    source: AttemptResult | None  # The attempt, or one of its services.

    def log(self) -> JoinedLog:
        path = self.source.log if self.source else self.job.cached_log
        parts = [_file(Path(path))] if path else []
        return JoinedLog(parts, str(self.attempt and self.attempt.number))


def choose(store: Store, query: Query) -> ChosenLog:
    run, name = store.runs.header(query["run"]), query.get("job", "")
    if not (jobs := store.search.jobs_named(run, [name])):
        raise InputError(f"run {run.run} has no job '{name}'")
    wanted, service = query.get("attempt", ""), query.get("service", "")
    attempts = [tried for tried in jobs[0].attempts if wanted in ("", str(tried.number))]
    if wanted and not attempts:
        raise InputError(f"{name} has no attempt {wanted}")
    source = attempt = attempts[-1] if attempts else None
    if attempt and service and not (source := attempt.services.get(service)):
        raise InputError(f"that attempt had no service '{service}'")
    return ChosenLog(run, jobs[0], attempt, source)


async def member_log(controller: PoolController, roster: Roster, index: int) -> JoinedLog:
    """What is kept here of all its generations, and then what its node has of the present one."""
    if why := controller.why_unmasked(roster):
        return JoinedLog([], roster.id_prefix, f"{why}; start the server with that set")
    members, worker = controller.members, roster.worker_id(roster.slots[index])
    kept = members.logs.file(roster.id_prefix, index)
    parts = [_masked(_file(path), roster) for path in (older(kept), kept)]
    span, problem = range(0), None
    try:
        async with asyncio.timeout(NODE_SECONDS):
            span = await members.logs.span(worker)
    except (TimeoutError, YurtError):
        problem = "its node does not answer, so its latest output is missing"

    async def fetch(start: int, most: int) -> bytes:
        with suppress(TimeoutError, YurtError):
            async with asyncio.timeout(10 * NODE_SECONDS):
                secrets = secrets_of(*roster.worker_specs)
                return (await members.logs.fetch(worker, span.start + start, secrets))[:most]
        return b""

    identity = f"{roster.id_prefix}-{parts[0].size}-{span.start}-{worker if span else ''}"
    return JoinedLog([*parts, Part(len(span), fetch)], identity, problem)


def _masked(part: Part, roster: Roster) -> Part:
    """The process that kept a log may have lacked the values to mask."""
    if not (masker := masker_for(WorkerSpec(pass_env=tuple(roster.passed)))):
        return part
    longest = max(len(os.fsencode(os.environ.get(name, ""))) for name in roster.passed)

    async def read(start: int, most: int) -> bytes:
        # A secret may lie across either end.
        before = min(start, longest)
        data = await part.read(start - before, before + most + longest)
        return masker.mask(data)[before : before + most]

    return Part(part.size, read)


def _file(path: Path) -> Part:
    size = 0
    with suppress(FileNotFoundError):
        size = path.stat().st_size
    return Part(size, partial(_read, path))


async def _read(path: Path, start: int, most: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return os.pread(file.fileno(), most, start)
    return b""
