"""Who holds the nodes and who waits for them, in every namespace that the token may read."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec.structs import asdict

from yurt.base.units import MIB
from yurt.engines.nomad.cluster.nodes import DeviceGroup, Node
from yurt.engines.nomad.cluster.placement import GPU_DEVICE
from yurt.engines.nomad.task.evidence import why_unplaced
from yurt.engines.overview import ClusterHolder, ClusterOverview, ClusterWaiter, NodeRow
from yurt.machine.ledger.overview import Amount
from yurt.model.reasons import startup
from yurt.model.resources import GPU
from yurt.net.nomad.api import Api

_HOLDING = " or ".join(f'ClientStatus == "{state}"' for state in ("pending", "running", "unknown"))
_Raw = dict[str, Any]


async def survey(api: Api, nodes: list[Node]) -> ClusterOverview:
    allocations, jobs, blocked = await asyncio.gather(
        api.get(
            "/v1/allocations", namespace="*", resources="true", task_states="false", filter=_HOLDING
        ),
        api.get("/v1/jobs", namespace="*", meta="true", filter='Status != "dead"'),
        api.get("/v1/evaluations", namespace="*", status="blocked"),
    )
    return overview_of(nodes, allocations or [], jobs or [], blocked or [], time.time())


def overview_of(
    nodes: list[Node], allocations: list[_Raw], jobs: list[_Raw], blocked: list[_Raw], now: float
) -> ClusterOverview:
    by_id = {node.id: node for node in nodes}
    meta = {(job["Namespace"], job["ID"]): job.get("Meta") or {} for job in jobs}
    on_node = defaultdict[str, list[ClusterHolder]](list)
    for allocation in allocations:
        if node := by_id.get(allocation["NodeID"]):
            its_meta = meta.get((allocation["Namespace"], allocation["JobID"]), {})
            on_node[node.id].append(_holder(allocation, node, its_meta, now))
    rows = [
        NodeRow(name=node.name, state=node.state, capacity=_room(node), held=_sum(on_node[node.id]))
        for node in nodes
    ]
    usable = [row for row, node in zip(rows, nodes, strict=True) if node.takes_work]
    evaluations = defaultdict[tuple[str, str], list[_Raw]](list)
    for evaluation in blocked:
        evaluations[evaluation["Namespace"], evaluation["JobID"]].append(evaluation)
    waiters = (_waiter(job, evaluations[job["Namespace"], job["ID"]], now) for job in jobs)
    holders = (holder for its_holders in on_node.values() for holder in its_holders)
    return ClusterOverview(
        capacity=_sum(row.capacity for row in usable),
        held=_sum(row.held for row in usable),
        free=_sum(map(_free, usable)),
        nodes=rows,
        holders=sorted(holders, key=lambda holder: (-holder.memory_bytes, -holder.seconds)),
        waiting=sorted(filter(None, waiters), key=lambda waiter: -waiter.seconds),
    )


def _holder(allocation: _Raw, node: Node, meta: dict[str, str], now: float) -> ClusterHolder:
    tasks = list(((allocation.get("AllocatedResources") or {}).get("Tasks") or {}).values())
    devices = (
        DeviceGroup(device["Vendor"], device["Type"], device["Name"], len(device["DeviceIDs"]))
        for task in tasks
        for device in task.get("Devices") or ()
    )
    mhz = sum(task["Cpu"]["CpuShares"] for task in tasks)
    memory = sum(task["Memory"]["MemoryMB"] for task in tasks) * MIB
    is_stopping = allocation["DesiredStatus"] != "run"
    return ClusterHolder(
        **asdict(_amount(node, mhz, memory, devices)),
        name=meta.get("yurt_job") or allocation["Name"],
        id=allocation["JobID"],
        namespace=allocation["Namespace"],
        project=meta.get("yurt_project"),
        node=node.name,
        seconds=_since(allocation["CreateTime"], now),
        state="stopping" if is_stopping else allocation["ClientStatus"],
    )


def _waiter(job: _Raw, blocked: list[_Raw], now: float) -> ClusterWaiter | None:
    groups = (job.get("JobSummary") or {}).get("Summary") or {}
    count, meta = sum(group["Queued"] for group in groups.values()), job.get("Meta") or {}
    if job["Stop"] or not count:
        return None
    began = min((found["CreateTime"] for found in blocked), default=job["SubmitTime"])
    return ClusterWaiter(
        name=meta.get("yurt_job") or job["ID"],
        id=job["ID"],
        namespace=job["Namespace"],
        project=meta.get("yurt_project"),
        count=count,
        seconds=_since(began, now),
        reason=(why_unplaced(blocked) or startup.NODE).text,
    )


def _since(nanoseconds: int, now: float) -> float:
    return max(0.0, round(now - nanoseconds / 1e9, 1))


def _room(node: Node) -> Amount:
    return _amount(node, node.mhz, node.memory, node.devices)


def _amount(node: Node, mhz: int, memory: int, devices: Iterable[DeviceGroup]) -> Amount:
    cards = sum(group.count for group in devices if group.is_called(GPU_DEVICE))
    cores = round(mhz / node.mhz_per_core, 2)
    return Amount(cpu=cores, memory_bytes=memory, counts={GPU: cards} if cards else {})


def _free(row: NodeRow) -> Amount:
    room, held = row.capacity, row.held
    return Amount(
        cpu=max(0.0, room.cpu - held.cpu),
        memory_bytes=max(0, room.memory_bytes - held.memory_bytes),
        counts={name: max(0, n - held.counts.get(name, 0)) for name, n in room.counts.items()},
    )


def _sum(amounts: Iterable[Amount]) -> Amount:
    cpu, memory, counts = 0.0, 0, Counter[str]()
    for amount in amounts:
        cpu += amount.cpu
        memory += amount.memory_bytes
        counts.update(amount.counts)
    return Amount(cpu=round(cpu, 2), memory_bytes=memory, counts=dict(counts))
