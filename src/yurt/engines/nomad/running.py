"""A job that has begun on Nomad: its log, its stop, its result and its outputs."""

import asyncio
import os
import select
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from yurt.engines.base import Ending, Running, Say, Worker
from yurt.engines.masking import masker_for
from yurt.engines.nomad import evidence
from yurt.engines.nomad.launch import has_input
from yurt.engines.nomad.services import Services
from yurt.engines.nomad.shipping import Shipping
from yurt.engines.nomad.task import Task
from yurt.engines.nomad.uploads import Progress
from yurt.errors import YurtError
from yurt.nomad.api import CHUNK, NomadError, Unreachable
from yurt.spec.states import Outcome
from yurt.workspace.unpack import BadArchive

FIRST_POLL, LONGEST_POLL = 0.1, 1.5
REFRESH_EVERY = 10.0
STOP_TIMEOUT = 15.0  # Beyond the grace period, before the Nomad job is simply removed.
STOP = 'printf %s "$1" >"$box/stop"'
_CANCEL = f': >"$box/pack"; {STOP}'  # Nobody wants to wait for its outputs.
_RELEASE = 'cd "$NOMAD_ALLOC_DIR/data" && : >released && read -r pid <pid && kill -USR1 "$pid"'
_SIGNAL = 'echo "$1 $2" >"$box/signal"'
_NO_GIT = b"not a git repository"


class NomadRunning(Running):
    def __init__(
        self,
        task: Task,
        worker: Worker,
        shipping: Shipping,
        services: Services,
        *,
        grace: float,
        sent: Collection[str],
        elapsed: float,
        waiting: Say,
        warn: Say,
        release: Callable[[Ending, bool], None],
    ) -> None:
        """`release` gets the ending once it is stored, and whether the task could take another."""
        self._task, self._worker, self._shipping = task, worker, shipping
        self._services, self._waiting, self._warn = services, waiting, warn
        self._ending: Ending | None = None
        self._is_reusable = False
        self._grace, self._sent, self._release = grace, sent, release
        self._began = time.monotonic() - elapsed
        self._log = Path(worker.log) if worker.log else None
        self._copied = {
            "log": self._log.stat().st_size if self._log and self._log.exists() else 0,
            "err": 0,
        }
        self._masker = masker_for(worker.spec) if self._log else None
        self._stopped_as = Outcome.CANCELLED
        self._give_up_at: float | None = None
        self._helpers: set[asyncio.Task[None]] = set()
        self._usage: int | None = None
        self._is_watched = False
        self._input_fault: str | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def usage(self) -> int | None:
        self._is_watched = True  # It costs a request, so it is fetched only for someone who looks.
        return self._usage

    def acknowledge(self) -> None:
        assert self._ending
        self._release(self._ending, self._is_reusable and self._give_up_at is None)

    def stop(self, outcome: Outcome, *, at_once: bool = False) -> None:
        if self._give_up_at is None:
            self._stopped_as = outcome
        self._give_up_at = time.monotonic() + (3 if at_once else self._grace + STOP_TIMEOUT)
        script = STOP if outcome is Outcome.TIMEOUT else _CANCEL
        self._helpers.add(asyncio.create_task(self._tell(script, "now" if at_once else "")))

    def pass_on(self, number: int, *, to_group: bool) -> None:
        name, whom = signal.Signals(number).name.removeprefix("SIG"), "all" if to_group else "main"
        self._helpers.add(asyncio.create_task(self._tell(_SIGNAL, name, whom)))

    async def wait(self) -> Ending:
        node = self._task.allocation and self._task.allocation["NodeName"]
        if self._log:
            self._log.touch(0o600)
        if has_input(self._worker):
            self._helpers.add(asyncio.create_task(self._feed_stdin()))
        try:
            ending = await self._follow()
        finally:
            for helper in self._helpers:
                helper.cancel()
        if self._input_fault and ending.outcome in (Outcome.OK, Outcome.EXIT):
            ending.outcome = Outcome.LOST  # It ended before the stop reached it.
        if self._input_fault and ending.outcome is Outcome.LOST:
            ending.detail = f"its input was cut off: {self._input_fault}"
        ending = await self._services.conclude(ending)
        if self._masker:
            self._append_to_log(self._masker.flush())
        ending.node = node or None
        ending.seconds = round(self.elapsed, 2) if ending.seconds is None else ending.seconds
        ending.limit_bytes, self._ending = self._worker.limit, ending
        return ending

    async def _follow(self) -> Ending:
        task, pause, refreshed, failures = self._task, FIRST_POLL, time.monotonic(), 0
        if task.is_listening:
            await task.pause(0 if task.has_result.is_set() else pause)
        while True:
            allocation = task.allocation
            # A lost node's task may run on, but its results must never be used.
            if allocation is None or allocation["ClientStatus"] in ("lost", "unknown"):
                return evidence.ending_without_result(allocation, began=True)
            try:
                if ending := await self._poll():
                    return ending
                failures = 0
            except (Unreachable, NomadError) as error:
                if isinstance(error, NomadError) and error.status == 403:
                    raise YurtError("the Nomad token lacks the capability read-fs") from None
                failures += 1
            if evidence.is_over(allocation) and not 0 < failures < 5:
                return evidence.ending_without_result(allocation, began=True)
            if self._give_up_at and time.monotonic() > self._give_up_at:
                return Ending(
                    outcome=self._stopped_as, detail="its task did not answer, and was removed"
                )
            await task.pause(FIRST_POLL * 2 if self._give_up_at else pause)
            if self._worker.keys is None:  # Else someone waits to see what they type.
                pause = min(1.3 * pause, LONGEST_POLL)
            if failures or task.changed.is_set() or time.monotonic() - refreshed > REFRESH_EVERY:
                refreshed = time.monotonic()
                await task.refresh()

    async def _poll(self) -> Ending | None:
        is_settled = self._task.has_result.is_set()
        files = await self._task.files()
        result = None
        if "result" in files:
            result = evidence.parse_result(await self._task.text("result", files["result"]["Size"]))
            # The listing gives each size at a slightly different moment.
            files = await self._task.files() if result and not is_settled else files
        elif self._is_watched and "seen" in files:
            now = (await self._task.text("seen", files["seen"]["Size"])).partition(" ")[0]
            self._usage = int(now) or None if now.isdigit() else None
        for name in filter(files.__contains__, self._copied):
            await self._task.copy(
                name, self._copied[name], files[name]["Size"], partial(self._write, name)
            )
        await self._services.copy_logs()
        if not result and not is_settled and self._task.has_result.is_set():
            return await self._poll()
        return await self._conclude(result, files) if result else None

    def _write(self, name: str, data: bytes) -> None:
        spec = self._worker.spec
        if _NO_GIT in data and spec.transfer and not spec.git:
            self._warn("on Nomad a job gets git's metadata only if its worker has 'git: true'")
        if self._log:
            self._append_to_log(self._masker.feed(data) if self._masker else data)
        else:
            with open(self._worker.streams[1 if name == "log" else 2], "wb", closefd=False) as out:
                out.write(data)
        self._copied[name] += len(data)

    def _append_to_log(self, data: bytes) -> None:
        assert self._log
        with self._log.open("ab") as file:
            file.write(data)

    async def _conclude(self, result: dict[str, str], files: dict[str, dict[str, Any]]) -> Ending:
        task, worker = self._task, self._worker
        ending = evidence.ending_from(result, worker, self._stopped_as)
        if result.get("can_swap") and task.allocation:
            node = task.allocation["NodeName"]
            self._warn(f"on {node} a job can swap past its memory limit; turn its swap off")
        if result.get("evicted") and result["stopped"]:
            await self._await_reason()
            return evidence.stopped_ending(task.allocation, ending)
        if ending.outcome is Outcome.CANCELLED:
            return ending
        with self._shipping.temporary_file() as archive:
            if result["packed"]:
                await self._fetch_outputs(archive, files.get("outputs", {}).get("Size", 0))
            elif ending.outcome is Outcome.OK and worker.outputs and worker.spec.transfer:
                if result.get("evicted"):
                    return Ending(outcome=Outcome.EVICTED, detail="Nomad stopped it as it ended")
                reason = await task.text("pack.err", files.get("pack.err", {}).get("Size", 0))
                return _without_outputs(ending, " ".join(reason.split())[-300:])
            if not result.get("sees_cgroup") and await self._driver_saw_oom():
                ending.outcome, ending.detail = Outcome.OOM, None
            self._is_reusable = bool(result.get("reusable"))
            return await self._bring_back(ending, archive, files) if archive.tell() else ending

    async def _await_reason(self) -> None:
        """A client stops a task first, and tells the servers why a little later."""
        deadline = time.monotonic() + STOP_TIMEOUT
        await self._task.refresh()
        while not evidence.tells_why_stopped(self._task.allocation) and time.monotonic() < deadline:
            await self._task.pause(FIRST_POLL * 2)
            await self._task.refresh()

    async def _fetch_outputs(self, archive: IO[bytes], size: int) -> None:
        progress = Progress("brings back its outputs", size, self._waiting)
        await self._task.copy("outputs", 0, size, lambda data: progress.add(archive.write(data)))

    async def _bring_back(
        self, ending: Ending, archive: IO[bytes], files: Collection[str]
    ) -> Ending:
        succeeded = ending.outcome is Outcome.OK
        try:
            pack = await self._shipping.bring_back(
                self._worker, archive, self._sent, succeeded=succeeded
            )
        except (BadArchive, OSError) as error:
            return _without_outputs(ending, str(error))
        if pack and "linked" in files:
            self._task.packs.add(pack.id)
        return ending

    async def _driver_saw_oom(self) -> bool:
        """For a task that cannot see its cgroup. The driver tells only once it has ended."""
        while not evidence.is_over(self._task.allocation):
            with suppress(Unreachable):
                await self._task.shell(_RELEASE)
            await self._task.pause(3)
            await self._task.refresh()
        return evidence.driver_saw_oom(self._task.allocation)

    async def _tell(self, script: str, *arguments: str) -> None:
        with suppress(YurtError):
            await self._task.api.patiently(partial(self._task.tell, script, *arguments))

    async def _feed_stdin(self) -> None:
        keys, is_over = self._worker.keys, threading.Event()
        source = self._worker.streams[0] if keys is None else keys
        try:
            chunks = None if os.isatty(source) else _chunks_of(source, is_over)
            await self._task.shell(f"exec cat >{self._task.box_path}/stdin", stdin=chunks)
        except YurtError as error:
            # The command would take a broken connection for the end of its input.
            self._input_fault = str(error)
            self.stop(Outcome.LOST, at_once=True)
        finally:
            is_over.set()


def _without_outputs(ending: Ending, reason: str) -> Ending:
    ending.outcome = Outcome.EXIT if ending.outcome is Outcome.OK else ending.outcome
    ending.detail = f"its outputs could not be brought back: {reason}"
    return ending


async def _chunks_of(source: int, is_over: threading.Event) -> AsyncIterator[bytes]:
    loop, chunks = asyncio.get_running_loop(), asyncio.Queue[bytes](4)

    def read() -> None:
        with suppress(RuntimeError, CancelledError):  # The job has ended without reading it all.
            chunk = b"not empty"
            # The next attempt may read from the same descriptor, so this one must leave off.
            while chunk and not is_over.is_set():
                try:
                    if not select.select([source], [], [], 0.1)[0] or is_over.is_set():
                        continue
                    chunk = os.read(source, CHUNK)
                except OSError:
                    chunk = b""
                asyncio.run_coroutine_threadsafe(chunks.put(chunk), loop).result()

    threading.Thread(target=read, daemon=True).start()
    while chunk := await chunks.get():
        yield chunk
