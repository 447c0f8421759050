"""Pool members on Nomad: one job for each generation of each index, to be stopped alone."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from yurt.engines import rotation
from yurt.engines.checks import LIVE, READY
from yurt.engines.masking import masker_of
from yurt.engines.members import Load, Member, Members, Reservation, digest, ended
from yurt.engines.nomad import launch, member_health, render
from yurt.engines.nomad.cluster.nodes import Cluster, NoNode
from yurt.engines.nomad.delivery import Delivery
from yurt.engines.nomad.exclusion import blocker_of
from yurt.engines.nomad.files import archives
from yurt.engines.nomad.files.archives import ROSTERS
from yurt.engines.nomad.files.shipping import Shipping
from yurt.engines.nomad.running import STOP
from yurt.engines.nomad.services import Services
from yurt.engines.nomad.task import evidence, registry
from yurt.engines.nomad.task.task import Task, deregister, purge, purge_all
from yurt.engines.services import ServiceFailed
from yurt.model.ids import MemberId
from yurt.model.observations import Host, Observation, Stage
from yurt.model.specs import MemberSpec, WorkerSpec
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Worker
from yurt.net.nomad import deadlines
from yurt.net.nomad.api import Api, NomadError, Unreachable
from yurt.net.nomad.variables import Variables

KEPT_LOG_BYTES = 1 << 20  # Of a generation that has ended.
WIPE_SECONDS = 60
# In an image the folder itself is a mount, and stays.
_WIPE = 'cd "$YURT_DATA_DIR" && rm -rf ./* ./.[!.]* ./..?* && { rmdir "$PWD" "${PWD%/*}" || :; }'


class NomadMembers(Members):
    def __init__(self, folder: Path, api: Api, cluster: Cluster, grace: float) -> None:
        super().__init__(folder)
        self._api, self._cluster, self._grace = api, cluster, grace
        self.scope = api.namespace
        self._variables = Variables(api)
        self._tasks: dict[str, tuple[Task, object]] = {}
        self._refused: dict[str, Observation] = {}  # Nomad keeps no trace of these.
        self._tries = Counter[str]()
        self._launching: dict[str, asyncio.Task[None]] = {}
        self._deliveries: dict[str, tuple[float, Delivery | None]] = {}

    async def load(self, key: str) -> tuple[bytes | None, int]:
        return await self._variables.get_blob(ROSTERS + key)

    async def save(self, key: str, roster: bytes, version: int) -> bool:
        return await self._variables.put_blob(ROSTERS + key, roster, version)

    async def keys(self) -> list[str]:
        keys = (path.removeprefix(ROSTERS) for path in await self._variables.paths(ROSTERS))
        return [key for key in keys if "/" not in key]

    def runs_on_a_copy(self, spec: MemberSpec) -> bool:
        return spec.worker.transfer

    async def share_archive(self, archive: Path) -> str | None:
        return await archives.share(self._variables, archive)

    async def fetch_archive(self, archive: Path, holders: Sequence[str]) -> None:
        placed = (task for each in holders if (task := self._task(each)).allocation)
        await archives.fetch(self._variables, archive, placed)

    async def drop_archive(self, archive: Path) -> None:
        await super().drop_archive(archive)
        await self._variables.delete_parts(archives.variables_of(archive))

    async def hosts(self, spec: WorkerSpec) -> list[Host]:
        await self._cluster.refresh(self._api)
        matching, able = set(), set()
        with suppress(NoNode):
            matching = {node.id for node in self._cluster.matching(spec)}
            able = {node.id for node in self._cluster.place(spec).nodes}
        # A member stays while its node's agent restarts, or a driver is briefly not detected.
        return [
            Host(
                node.id,
                node.name,
                node.address,
                accepts=node.id in able and node.is_settled and node.is_eligible,
                suits=node.id in matching or not node.is_settled,
                is_draining=node.is_draining,
            )
            for node in self._cluster.nodes
        ]

    async def observe(self, id_prefix: str, members: dict[str, Member]) -> dict[str, Observation]:
        jobs = await self._api.get("/v1/jobs", prefix=f"{id_prefix}-")
        seen = await asyncio.gather(
            *(self._observe_one(job, members.get(job["ID"])) for job in jobs)
        )
        refused = {name: x for name, x in self._refused.items() if name.startswith(f"{id_prefix}-")}
        return {job["ID"]: each for job, each in zip(jobs, seen, strict=True)} | refused

    async def _observe_one(self, job: dict[str, Any], member: Member | None) -> Observation:
        task, summary = self._task(job["ID"]), (job["JobSummary"]["ModifyIndex"], job["Stop"])
        # The summary does not change when a task starts after its sidecars.
        is_settled = task.allocation and not evidence.is_pending(task.allocation)
        if not is_settled or self._tasks[job["ID"]][1] != summary:
            await task.refresh()
            self._tasks[job["ID"]] = task, summary
        if (allocation := task.allocation) is None:
            if job["Stop"] or not task.exists:
                return ended(Ending(outcome=Outcome.LOST, detail="its Nomad job was stopped"), None)
            evaluations = await self._api.get(f"/v1/job/{task.job_id}/evaluations") or []
            note, lacks_room = evidence.why_unplaced(evaluations), evidence.lacks_room(evaluations)
            return Observation(stage=Stage.PLACING, note=note, lacks_room=lacks_room)
        if evidence.is_over(allocation):
            ending = await self._ending(task, member)
            if member and member.worker.services:
                services = Services(task, member.worker, self._grace)
                services.take_up()
                if ending.outcome is Outcome.START_FAILED:
                    ending = await services.failure() or ending
                else:
                    ending = await services.conclude(ending)
            return ended(ending, member.worker.limit if member else None)
        node = allocation["NodeID"]
        if evidence.is_pending(allocation):
            latest = [event["DisplayMessage"] for event in evidence.events(allocation)[-1:]]
            return Observation(stage=Stage.PLACING, node=node, note="".join(latest) or None)
        try:
            files = await task.files()
            if "go" not in files:
                return Observation(stage=Stage.WAITING, node=node)
            is_ending = "status" in files
            troubles = {READY: "ending"} if is_ending else {}
            if member and not is_ending:
                troubles = await member_health.troubles(task, member, files)
        except (Unreachable, NomadError) as error:
            return Observation(
                stage=Stage.PLACING, node=node, note=f"its node does not answer: {error}"
            )
        peers = next(
            (name.removeprefix("peers-") for name in files if name.startswith("peers-")), None
        )
        return Observation(
            stage=Stage.RUNNING,
            node=node,
            ready=READY not in troubles,
            busy="busy" in files,
            is_warned="drain" in files,
            unhealthy=troubles.get(LIVE),
            note=troubles.get(READY),
            peers=peers,
        )

    async def _ending(self, task: Task, member: Member | None) -> Ending:
        assert task.allocation
        if member and task.allocation["ClientStatus"] in ("complete", "failed"):
            with suppress(Unreachable, NomadError):
                files = await task.files()
                text = (
                    await task.text("result", files["result"]["Size"]) if "result" in files else ""
                )
                if result := evidence.parse_result(text):
                    ending = evidence.ending_from(result, member.worker, Outcome.CANCELLED)
                    if result.get("evicted") and result["stopped"]:
                        return evidence.stopped_ending(task.allocation, ending)
                    return ending
                return evidence.ending_without_result(task.allocation, began="go" in files)
        has_run = any(event["Type"] == "Started" for event in evidence.events(task.allocation))
        return evidence.ending_without_result(task.allocation, began=has_run)

    async def load_of(self, worker_id: str) -> Load | str:
        return await member_health.load_of(self._task(worker_id))

    async def log_span(self, worker_id: str) -> range:
        parts = (await self._log_parts(self._task(worker_id))).values()
        return range(min(x.start for x in parts), max(x.stop for x in parts)) if parts else range(0)

    async def _log_parts(self, task: Task) -> dict[str, range]:
        """The wrapper names the older file by the position at which it ends."""
        await task.refresh()
        parts, start = {}, 0
        if task.allocation and task.allocation["ClientStatus"] != "lost":
            with suppress(Unreachable, NomadError, KeyError):
                files = await task.files()
                if start := max((int(x[4:]) for x in files if x.startswith("log-")), default=0):
                    older = f"log-{start}"
                    parts[older] = range(start - files[older]["Size"], start)
                parts["log"] = range(start, start + files["log"]["Size"])
        return parts

    async def fetch_log(self, worker_id: str, start: int, secrets: Collection[str]) -> bytes:
        task, data = self._task(worker_id), bytearray()
        if not (parts := await self._log_parts(task)):
            return b""
        first, size = min(x.start for x in parts.values()), max(x.stop for x in parts.values())
        start = max(first, size + start if start < 0 else start)
        # A secret may lie across `start`, so the bytes before it are read and masked too.
        overlap = max((len(os.fsencode(secret)) for secret in secrets), default=0)
        overlap, end = min(overlap, start - first), min(size, start + 8 * KEPT_LOG_BYTES)
        is_whole = False
        with suppress(Unreachable, NomadError):
            for name, part in parts.items():
                low, high = max(start - overlap, part.start), min(end, part.stop)
                await task.copy(name, low - part.start, high - part.start, data.extend)
            is_whole = end == size and evidence.is_over(task.allocation)
        log = bytes(data)
        if masker := masker_of(secrets):
            # What may be the start of a secret is left for the next call, if more can follow.
            log = masker.mask(log) if is_whole else masker.feed(log)
        return log[overlap:]

    async def prepare(self, member: Member) -> None:
        try:
            placement = self._cluster.place(member.worker.spec)
            job = render.render_member(member, placement, self._grace)
            await self._task(member.worker.id).register(*render.secrets_apart(job, member.worker))
        except (StartFailed, NoNode) as error:
            self._refuse(member, error)

    async def launch(self, member: Member, reservation: Reservation | None) -> None:
        if not member.worker.services:
            # One that hangs must not hold up its pool. It is still waiting, so it is tried again.
            with suppress(Unreachable, TimeoutError):
                async with asyncio.timeout(self._patience_for(member.worker)):
                    await self._launch(member)
        elif not (launching := self._launching.get(member.worker.id)):
            # They may take minutes to get ready, and the caller has other members to see to.
            self._launching[member.worker.id] = asyncio.create_task(self._launch(member))
        elif launching.done():
            self._launching.pop(member.worker.id).result()

    def _patience_for(self, worker: Worker) -> float:
        """Longer each time, since many files or a slow link may really take that long."""
        self._tries[worker.id] += 1
        return float(deadlines.ANSWER_SECONDS * 2 ** self._tries[worker.id])

    async def _launch(self, member: Member) -> None:
        task, worker = self._task(member.worker.id), member.worker
        if not await blocker_of(task, worker):
            services, setup = Services(task, worker, self._grace), launch.member_setup(member)
            try:
                await self._delivery(member).deliver(task, worker, lambda _: None, services, setup)
            except StartFailed as error:
                self._refuse(member, error)
                await self._stop(worker.id)

    def _refuse(self, member: Member, error: Exception) -> None:
        ending = Ending(outcome=Outcome.START_FAILED, detail=str(error))
        ending = error.ending if isinstance(error, ServiceFailed) else ending
        self._refused[member.worker.id] = ended(ending, None)

    def _delivery(self, member: Member) -> Delivery:
        """With no archive, those launched together share one snapshot, and later ones get new."""
        made, delivery = self._deliveries.get(member.id.prefix, (0.0, None))
        if delivery is None or (not member.worker.archive and time.monotonic() - made > 1):
            self.folder.mkdir(parents=True, exist_ok=True)
            delivery = Delivery(Shipping(self.folder))
            self._deliveries[member.id.prefix] = time.monotonic(), delivery
        return delivery

    async def publish(self, id_prefix: str, peers: str, outdated: Collection[str]) -> None:
        async def content() -> AsyncIterator[bytes]:
            for start in range(0, len(peers), 65536):
                yield peers[start : start + 65536].encode()

        async def send(worker_id: str) -> None:
            with suppress(Unreachable):  # It stays outdated, so it is tried again.
                await self._task(worker_id).shell(
                    launch.REPLACE_PEERS, digest(peers), stdin=content(), is_quick=True
                )

        await asyncio.gather(*map(send, outdated))

    async def warn(self, worker_id: str, *, is_due: bool) -> None:
        with suppress(Unreachable):  # It is tried again.
            await self._task(worker_id).tell(': >"$box/drain"' if is_due else 'rm -f "$box/drain"')

    async def stop(self, worker_id: str) -> None:
        self._stop_launching(worker_id)
        await self._stop(worker_id)

    def _stop_launching(self, worker_id: str) -> None:
        if launching := self._launching.pop(worker_id, None):
            launching.cancel()

    async def _stop(self, worker_id: str) -> None:
        task = self._task(worker_id)
        with suppress(Unreachable, NomadError):
            if "go" in (files := await task.files() if task.allocation else {}):
                if "stop" not in files:
                    await task.tell(STOP, "")
                return
        await deregister(self._api, worker_id)

    async def remove(self, worker_id: str, secrets: Collection[str]) -> None:
        self._stop_launching(worker_id)
        member_id = MemberId.parse(worker_id)
        if tail := await self.fetch_log(worker_id, -KEPT_LOG_BYTES, secrets):
            rotation.append(self.log_file(member_id.prefix, member_id.index), tail)
        await registry.delete_secrets(self._api, worker_id)  # First: only the job tells of them.
        await purge(self._api, worker_id)
        if delivery := self._deliveries.get(member_id.prefix, (0.0, None))[1]:
            delivery.forget(self._task(worker_id))
        self._tasks.pop(worker_id, None)
        self._tries.pop(worker_id, None)
        self._refused.pop(worker_id, None)

    async def wipe(self, id_prefix: str, homes: Sequence[Member]) -> list[str]:
        """Starts one more member on each node, whose command deletes its own data."""
        up = {node.id for node in self._cluster.nodes if node.is_settled and node.is_eligible}
        # Under a prefix of their own, since a server removes what is not in the roster.
        prefix = f"{id_prefix}wipe"
        cleaners = {
            (name := str(replace(each.id, prefix=prefix))): replace(
                each,
                ports={},
                checks={},
                worker=replace(
                    each.worker,
                    id=name,
                    command=("/bin/sh", "-c", _WIPE),
                    spec=replace(each.worker.spec, git=False),
                    inputs=(),
                    archive=None,
                ),
            )
            for each in homes
        }
        await asyncio.gather(*(self.prepare(each) for each in cleaners.values() if each.node in up))
        deadline = time.monotonic() + WIPE_SECONDS
        while time.monotonic() < deadline:
            seen = await self.observe(prefix, cleaners)
            if all(each.stage is Stage.ENDED for each in seen.values()):
                break
            waiting = [
                cleaners[name]
                for name in cleaners.keys() & seen
                if seen[name].stage is Stage.WAITING
            ]
            await asyncio.gather(asyncio.sleep(0.3), *(self.launch(each, None) for each in waiting))
        await purge_all(self._api, prefix)
        wiped = {name for name, each in seen.items() if each.outcome is Outcome.OK}
        return [
            f"{launch.data_path(each)} stays in Nomad's data folder on the node {each.node}"
            for name, each in cleaners.items()
            if name not in wiped
        ]

    def _task(self, job_id: str) -> Task:
        if job_id not in self._tasks:
            self._tasks[job_id] = Task(self._api, job_id, asyncio.Event()), None
        return self._tasks[job_id][0]
