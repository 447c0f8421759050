"""Pool members on Nomad: one job for each generation of each index, to be stopped alone."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from yurt.engines import rotation
from yurt.engines.checks import LIVE, OUTPUT_BYTES, READY, command_fails
from yurt.engines.loads import Load
from yurt.engines.members import Condition, Member, Members, Reservation, digest, ended
from yurt.engines.nomad import render
from yurt.engines.nomad.cluster.placement import Cluster, NoNode
from yurt.engines.nomad.exclusion import blocker_of
from yurt.engines.nomad.pool_storage import NodeLogs, RosterVariables
from yurt.engines.nomad.services import Services
from yurt.engines.nomad.task import evidence, registry
from yurt.engines.nomad.task.task import Task, deregister, purge, purge_all
from yurt.engines.remote import launch, results
from yurt.engines.remote.delivery import Delivery
from yurt.engines.remote.files.shipping import Shipping
from yurt.engines.remote.running import STOP
from yurt.engines.remote.task import Listing
from yurt.model.ids import MemberId
from yurt.model.observations import Host, Observation, Stage
from yurt.model.pools import MemberSpec
from yurt.model.specs import WorkerSpec
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Ending
from yurt.net import deadlines
from yurt.net.failures import Unreachable
from yurt.net.nomad.api import Api, NomadError
from yurt.net.nomad.stats import stats_of

log = logging.getLogger(__name__)

KEPT_LOG_BYTES = 1 << 20  # Of a generation that has ended.
WIPE_SECONDS = 60
# In an image the folder itself is a mount, and stays.
_WIPE = 'cd "$YURT_DATA_DIR" && rm -rf ./* ./.[!.]* ./..?* && { rmdir "$PWD" "${PWD%/*}" || :; }'
# USR1 wakes the wrapper, which would otherwise see the file only at its next look.
_STOP_IF_TOLD = (
    f'read -r verdict && [ "$verdict" = stop ] && {STOP} && '
    'read -r pid <"$box/pid" && kill -USR1 "$pid"'
)


class NomadMembers(Members):
    def __init__(self, folder: Path, api: Api, cluster: Cluster, grace: float) -> None:
        rosters, logs = RosterVariables(api, self._task), NodeLogs(folder, self._task)
        super().__init__(folder, api.namespace, rosters, logs)
        self._api, self._cluster, self._grace = api, cluster, grace
        self._tasks: dict[str, tuple[Task, object]] = {}
        self._refused: dict[str, Observation] = {}  # Nomad keeps no trace of these.
        self._tries = Counter[str]()
        self._launching: dict[str, asyncio.Task[None]] = {}
        self._deliveries: dict[str, tuple[float, Delivery | None]] = {}

    def runs_on_a_copy(self, spec: MemberSpec) -> bool:
        return spec.worker.transfer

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
                accepts=node.id in able and node.takes_work,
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
        refused = {
            name: found for name, found in self._refused.items() if name.startswith(f"{id_prefix}-")
        }
        observed = {job["ID"]: found for job, found in zip(jobs, seen, strict=True)} | refused
        self._drop_meters(id_prefix, observed)
        return observed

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
            evaluations = await self._api.get(f"/v1/job/{task.name}/evaluations") or []
            reason = evidence.why_unplaced(evaluations)
            lacks_room = evidence.lacks_room(evaluations)
            note = reason.text if reason else None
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
                troubles = await _troubles(task, member, files)
                await self._gather_load(job["ID"], files)
        except (Unreachable, NomadError) as error:
            note = f"its node does not answer: {error}"
            return Observation(stage=Stage.PLACING, node=node, note=note)
        digests = (name.removeprefix("peers-") for name in files if name.startswith("peers-"))
        return Observation(
            stage=Stage.RUNNING,
            node=node,
            ready=READY not in troubles,
            busy="busy" in files,
            is_warned="drain" in files,
            unhealthy=troubles.get(LIVE),
            note=troubles.get(READY),
            peers=next(digests, None),
        )

    async def _ending(self, task: Task, member: Member | None) -> Ending:
        assert task.allocation
        if member and task.allocation["ClientStatus"] in ("complete", "failed"):
            with suppress(Unreachable, NomadError):
                files = await task.files()
                if result := results.parse_result(await task.text("result", files)):
                    ending = results.ending_from(result, member.worker, Outcome.CANCELLED)
                    if result.get("evicted") and result["stopped"]:
                        return evidence.stopped_ending(task.allocation, ending)
                    return ending
                return evidence.ending_without_result(task.allocation, began="go" in files)
        has_run = any(event["Type"] == "Started" for event in evidence.events(task.allocation))
        return evidence.ending_without_result(task.allocation, began=has_run)

    async def _gather_load(self, worker_id: str, files: Listing) -> None:
        """Go by the wrapper's count, since Nomad's misses short processes."""
        meter, stamp = (
            self._meters.get(worker_id),
            files["load"]["ModTime"] if "load" in files else None,
        )
        if meter and stamp and stamp != meter.stamp:
            with suppress(Unreachable, NomadError, ValueError):
                text = await self._task(worker_id).text("load", files)
                used, elapsed, memory = map(int, text.split()[:3])
                meter.add(Load(max(0, used) / max(1, elapsed), memory, elapsed / 100), stamp)

    async def load_of(self, worker_id: str) -> Load | str:
        task, load = self._task(worker_id), await super().load_of(worker_id)
        if not task.allocation or task.allocation["ClientStatus"] != "running":
            return "it is not running"
        if isinstance(load, str) or load.memory:
            return load
        # Only Nomad can measure the memory of a member whose wrapper cannot see its own cgroup.
        if isinstance(stats := await stats_of(task.api, task.allocation), str):
            return stats
        return replace(load, memory=stats.memory)

    async def answers(self, worker_id: str) -> bool:
        task = self._task(worker_id)
        with suppress(Unreachable, NomadError):
            return bool(task.allocation) and not {"status", "stop"} & (await task.files()).keys()
        return False

    async def prepare(self, member: Member) -> None:
        try:
            placement = self._cluster.place(member.worker.spec)
            job = render.render_member(member, placement, self._grace)
            await self._task(member.worker.id).register(*render.secrets_apart(job, member.worker))
        except StartFailed as error:
            self._refuse(member, error)
        except NoNode as error:
            self._refuse(member, StartFailed(str(error)))

    async def launch(self, member: Member, reservation: Reservation | None) -> None:
        worker_id = member.worker.id
        if not member.worker.services:
            # A launch that hangs must not hold up the pool. The next pass tries it again and allows
            # longer, since many files or a slow link may really take that long.
            self._tries[worker_id] += 1
            with suppress(Unreachable, TimeoutError):
                async with asyncio.timeout(deadlines.ANSWER_SECONDS * 2 ** self._tries[worker_id]):
                    await self._launch(member)
        elif not (launching := self._launching.get(worker_id)):
            # Services may take minutes to get ready, and the caller has other members.
            self._launching[worker_id] = asyncio.create_task(self._launch(member))
        elif launching.done():
            self._launching.pop(worker_id).result()

    async def _launch(self, member: Member) -> None:
        task = self._task(member.worker.id)
        worker = replace(member.worker, command=member.probed_command)
        if not await blocker_of(task, worker):
            services, setup = Services(task, worker, self._grace), launch.member_setup(member)
            try:
                await self._delivery(member).deliver(task, worker, lambda _: None, services, setup)
            except StartFailed as error:
                self._refuse(member, error)
                await self._stop(worker.id)

    def _refuse(self, member: Member, error: StartFailed) -> None:
        log.debug("%s cannot start: %s", member.worker.id, type(error).__name__)
        self._refused[member.worker.id] = ended(error.ending, None)

    def _delivery(self, member: Member) -> Delivery:
        """With no archive, members launched together share a snapshot, and later ones do not."""
        made, delivery = self._deliveries.get(member.id.prefix, (0.0, None))
        if delivery is None or (not member.worker.files.archive and time.monotonic() - made > 1):
            self.folder.mkdir(parents=True, exist_ok=True)
            delivery = Delivery(Shipping(self.folder))
            self._deliveries[member.id.prefix] = time.monotonic(), delivery
        return delivery

    async def publish(self, id_prefix: str, peers: str, outdated: Collection[str]) -> None:
        async def content() -> AsyncIterator[bytes]:
            for start in range(0, len(peers), 65536):
                yield peers[start : start + 65536].encode()

        async def send(worker_id: str) -> None:
            with suppress(Unreachable):  # The member stays outdated, so it is tried again.
                await self._task(worker_id).shell(
                    launch.REPLACE_PEERS, digest(peers), stdin=content(), is_quick=True
                )

        await asyncio.gather(*map(send, outdated))

    async def warn(self, worker_id: str) -> None:
        with suppress(Unreachable):  # The next pass tries again.
            await self._task(worker_id).tell(': >"$box/drain"')

    async def stop(self, worker_id: str, only_if: Condition | None = None) -> None:
        self._stop_launching(worker_id)
        await self._stop(worker_id, only_if)

    def _stop_launching(self, worker_id: str) -> None:
        if launching := self._launching.pop(worker_id, None):
            launching.cancel()

    async def _stop(self, worker_id: str, only_if: Condition | None = None) -> None:
        async def verdict() -> AsyncIterator[bytes]:
            # An exec is slow to start, so the condition is asked once its shell is there.
            yield b"stop\n" if not only_if or await only_if() else b"stay\n"

        task = self._task(worker_id)
        with suppress(Unreachable, NomadError):
            if "go" in (files := await task.files() if task.allocation else {}):
                if "stop" not in files:
                    script = f"box={task.box_path}; {_STOP_IF_TOLD}"
                    await task.shell(script, "", stdin=verdict(), is_quick=True)
                return
        if not only_if or await only_if():
            await deregister(self._api, worker_id)

    async def remove(self, worker_id: str, secrets: Collection[str]) -> None:
        self._stop_launching(worker_id)
        member_id = MemberId.parse(worker_id)
        if tail := await self.logs.fetch(worker_id, -KEPT_LOG_BYTES, secrets):
            rotation.append(self.logs.file(member_id.prefix, member_id.index), tail)
        await registry.delete_secrets(self._api, worker_id)  # Only the job leads to them.
        await purge(self._api, worker_id)
        if delivery := self._deliveries.get(member_id.prefix, (0.0, None))[1]:
            delivery.forget(self._task(worker_id))
        self._tasks.pop(worker_id, None)
        self._tries.pop(worker_id, None)
        self._refused.pop(worker_id, None)

    async def wipe(self, id_prefix: str, homes: Sequence[Member]) -> list[str]:
        """Start one more member on each node, whose command deletes its own data."""
        up = {node.id for node in self._cluster.nodes if node.takes_work}
        # The cleaners have a prefix of their own, as a server removes what is not in the roster.
        prefix = f"{id_prefix}wipe"
        cleaners: dict[str, Member] = {}
        for home in homes:
            worker = replace(
                home.worker,
                id=str(replace(home.id, prefix=prefix)),
                command=("/bin/sh", "-c", _WIPE),
                spec=replace(home.worker.spec, git=False),
            ).with_files(inputs=(), archive=None)
            cleaners[worker.id] = replace(home, ports={}, checks={}, worker=worker)
        await asyncio.gather(*(self.prepare(m) for m in cleaners.values() if m.node in up))
        deadline = time.monotonic() + WIPE_SECONDS
        while time.monotonic() < deadline:
            seen = await self.observe(prefix, cleaners)
            if all(found.stage is Stage.ENDED for found in seen.values()):
                break
            waiting = (name for name in cleaners.keys() & seen if seen[name].stage is Stage.WAITING)
            launches = (self.launch(cleaners[name], None) for name in waiting)
            await asyncio.gather(asyncio.sleep(0.3), *launches)
        await purge_all(self._api, prefix)
        wiped = {name for name, found in seen.items() if found.outcome is Outcome.OK}
        return [
            f"{launch.data_path(home)} stays in Nomad's data folder on the node {home.node}"
            for name, home in cleaners.items()
            if name not in wiped
        ]

    def _task(self, job_id: str) -> Task:
        if job_id not in self._tasks:
            self._tasks[job_id] = Task(self._api, job_id, asyncio.Event()), None
        return self._tasks[job_id][0]


async def _troubles(task: Task, member: Member, files: Listing) -> dict[str, str]:
    """Why each failing check fails, by its name."""
    assert task.allocation
    found, results = {}, []
    if any(check.port for check in member.checks.values()):
        path = f"/v1/client/allocation/{task.allocation['ID']}/checks"
        results = list((await task.api.send_once("GET", path) or {}).values())
    for name, check in member.checks.items():
        if check.port:
            # A check that the user added under `nomad` counts towards readiness.
            own = [result for result in results if (result["Check"] == LIVE) == (name == LIVE)]
            failing = [_said(result) for result in own if result["Status"] != "success"]
            if failing or not own:
                found[name] = f"its check on port {check.port} fails: {''.join(failing)}"
        elif name not in files:
            output = bytearray()
            with suppress(Unreachable, KeyError):  # The file may be rewritten meanwhile.
                end = files[file := f"{name}.out"]["Size"]
                await task.copy(file, max(0, end - OUTPUT_BYTES), end, output.extend)
            found[name] = command_fails(name, bytes(output), member.worker.spec)
    return found


def _said(result: dict[str, Any]) -> str:
    status = f"it answers {code}: " if (code := result.get("StatusCode")) else ""
    return status + "".join(filter(str.isprintable, " ".join(result["Output"].split())))[:200]
