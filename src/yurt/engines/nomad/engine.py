"""The Nomad engine."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path

from yurt.engines.base import Engine, Finding, Running, Say, StartFailed, Worker
from yurt.engines.members import Members
from yurt.engines.nomad import evidence, render
from yurt.engines.nomad.cluster import Cluster, NoNode, Placement
from yurt.engines.nomad.delivery import deliver
from yurt.engines.nomad.exclusion import Exclusions, blocker_of
from yurt.engines.nomad.members import NomadMembers
from yurt.engines.nomad.running import NomadRunning
from yurt.engines.nomad.task import Task, purge_all
from yurt.engines.nomad.transfer import Transfer
from yurt.engines.nomad.watch import Watcher
from yurt.errors import YurtError
from yurt.nomad.api import OUTAGE_SECONDS, Api, NomadError, Unreachable
from yurt.spec.model import WorkerSpec
from yurt.spec.resources import Resources
from yurt.spec.units import counted, format_size

FIRST_POLL, LONGEST_POLL = 2.0, 15.0  # For a job that waits, on top of the blocking query.


class NomadEngine(Engine):
    _api: Api | None = None
    _transfer: Transfer | None = None

    async def connect(self) -> None:
        self._api = self.api = Api(self._say)
        self._watcher = Watcher(self.api)
        self._exclusions = Exclusions()
        self._purges: set[asyncio.Task[None]] = set()
        self._placements: dict[int, tuple[WorkerSpec, Placement]] = {}
        self.api.patience = 2
        self.cluster = await Cluster.fetch(self.api)
        self.api.patience = OUTAGE_SECONDS
        self.elastic = self.cluster.oversubscribes

    async def open(self, home: Path) -> None:
        self._transfer = Transfer(home)

    async def close(self) -> None:
        """Workers whose endings were not stored stay, for `--resume` to take up."""
        await self.tidy()

    async def tidy(self) -> None:
        self.api.patience = min(self.api.patience, 30)
        for failure in await asyncio.gather(*self._purges, return_exceptions=True):
            if failure:
                self.say_once(f"a Nomad job is left behind, and ends within the hour: {failure}")

    async def disconnect(self) -> None:
        if self._api:
            await self._watcher.close()
            await self._api.close()

    def members(self, folder: Path) -> Members:
        return NomadMembers(folder, self.api, self.cluster, self.options.grace)

    def _placement(self, spec: WorkerSpec) -> Placement:
        if id(spec) not in self._placements:
            self._placements[id(spec)] = spec, self.cluster.place(spec)
        return self._placements[id(spec)][1]

    def largest(self, spec: WorkerSpec) -> Resources:
        # A run caches placements, so that a job's limits stay the same. A server must not: it
        # keeps getting new workers, and the nodes change.
        return (self._placement(spec) if self._transfer else self.cluster.place(spec)).largest

    def refusal(self, spec: WorkerSpec) -> str | None:
        render.check_overrides(spec)
        try:
            driver = self.cluster.place(spec).driver
        except NoNode as reason:
            return str(reason)
        for warning in render.lost_guarantees(spec, driver):
            self.say_once(warning)
        return None

    def member_refusal(self, spec: WorkerSpec) -> str | None:
        if self.cluster.place(spec).driver == "exec":
            return "Nomad's exec driver cannot keep a member's data; use an image, or raw_exec"
        return None

    def preview(self, worker: Worker) -> object:
        return {"Job": render.render(worker, self._placement(worker.spec), self.options.grace)}

    async def start(self, worker: Worker, waiting: Say) -> Running:
        placement = self._placement(worker.spec)
        async with self._released_on_failure(worker) as task:
            async with self._exclusions.placing(task, worker, placement.nodes, waiting) as taken:
                await task.register(render.render(worker, placement, self.options.grace, taken))
                await self._await_placement(task, waiting)
            return await self._begin(task, worker, waiting)

    async def recover(self, worker: Worker, waiting: Say) -> Running | None:
        job = await self.api.get(f"/v1/job/{worker.id}")
        if job is None or job["Stop"]:
            return None
        async with self._released_on_failure(worker) as task:
            await task.refresh()
            await self._await_placement(task, waiting)
            if (elapsed := await self._time_since_go(task)) is None:
                return await self._begin(task, worker, waiting)
            return self._running(task, worker, sent=(), elapsed=elapsed)

    async def discard(self, prefix: str, keep: Collection[str] = ()) -> int:
        return await purge_all(self.api, prefix, keep)

    @asynccontextmanager
    async def _released_on_failure(self, worker: Worker) -> AsyncIterator[Task]:
        task = Task(
            self.api, worker.id, self._watcher.follow(worker.id, worker.id_prefix or worker.id)
        )
        try:
            yield task
        except Unreachable:
            raise
        except (StartFailed, YurtError, asyncio.CancelledError):
            self._release(task)
            raise

    def _release(self, task: Task) -> None:
        self._watcher.forget(task.job_id)
        self._exclusions.release(task)
        purging = asyncio.create_task(task.purge())
        self._purges.add(purging)
        purging.add_done_callback(self._purged)

    def _purged(self, purging: asyncio.Task[None]) -> None:
        if purging.cancelled() or not purging.exception():
            self._purges.discard(purging)

    async def _begin(self, task: Task, worker: Worker, waiting: Say) -> Running:
        assert self._transfer
        while not evidence.is_over(task.allocation) and (blocker := await blocker_of(task, worker)):
            waiting(f"waits for {blocker} to leave its node (one_per_node)")
            await task.pause(1)
            await task.refresh()
        return self._running(task, worker, await deliver(task, worker, self._transfer), 0.0)

    def _running(
        self, task: Task, worker: Worker, sent: Collection[str], elapsed: float
    ) -> Running:
        assert self._transfer
        grace = self.options.grace
        return NomadRunning(
            task,
            worker,
            self._transfer,
            grace=grace,
            sent=sent,
            elapsed=elapsed,
            release=self._release,
        )

    async def _await_placement(self, task: Task, waiting: Say) -> None:
        pause = FIRST_POLL
        while task.exists and (not task.allocation or task.allocation["ClientStatus"] == "pending"):
            await task.pause(pause)
            is_overdue = not task.changed.is_set()
            await task.refresh()
            if not is_overdue:
                continue
            pause = min(2 * pause, LONGEST_POLL)
            if task.allocation:
                for latest in evidence.events(task.allocation)[-1:]:
                    if latest["Type"] == "Driver":
                        node = task.allocation["NodeName"]
                        waiting(f"waits on {node}: {latest['DisplayMessage']}")
            elif (job := await self.api.get(f"/v1/job/{task.job_id}")) is None or job["Stop"]:
                task.exists = False
            elif reason := evidence.why_unplaced(
                await self.api.get(f"/v1/job/{task.job_id}/evaluations")
            ):
                waiting(reason)

    async def _time_since_go(self, task: Task) -> float | None:
        """None if the task has yet to be given its job."""
        while task.allocation:
            try:
                if not (go := (await task.files()).get("go")):
                    return None
                return max(0.0, time.time() - datetime.fromisoformat(go["ModTime"]).timestamp())
            except (Unreachable, NomadError):
                if evidence.is_over(task.allocation):
                    break
                await task.pause(1)
                await task.refresh()
        return 0.0  # Following it will find out what became of it.

    async def examine(self) -> list[Finding]:
        nodes = self.cluster.nodes
        findings = [Finding("nomad", True, f"{self.api.address}, namespace {self.api.namespace}")]
        if not nodes:
            return [*findings, Finding("nodes", False, "none is up", "start a Nomad client")]
        largest = format_size(max(node.memory for node in nodes))
        findings.append(
            Finding("nodes", True, f"{counted(len(nodes), 'node')}, the largest with {largest}")
        )
        for topic, drivers in (("commands", ("raw_exec", "exec")), ("images", ("docker",))):
            counts = {name: sum(name in node.drivers for node in nodes) for name in drivers}
            text = ", ".join(
                f"{name} on {counted(count, 'node')}" for name, count in counts.items() if count
            )
            fix = None if text else f"enable the {' or '.join(drivers)} driver on a client"
            findings.append(Finding(topic, bool(text), text or "no node can run them", fix))
        if self.elastic:
            findings.append(Finding("auto", True, "jobs may exceed their reservation"))
        else:
            fix = "nomad operator scheduler set-config -memory-oversubscription=true"
            findings.append(
                Finding("auto", False, "a reservation is a hard limit, doubled when it is hit", fix)
            )
        return findings
