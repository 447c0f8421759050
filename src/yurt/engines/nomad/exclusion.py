"""Keeps `one_per_node` workers apart, which Nomad can do only within one job."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from yurt.engines.nomad.cluster.nodes import Node
from yurt.engines.nomad.task.evidence import is_over
from yurt.engines.nomad.task.task import Task
from yurt.model.reasons import startup
from yurt.model.starting import Waiting
from yurt.model.worker import Worker

META_KEY = "yurt_one_per_node"


class Exclusions:
    """Steers this process's workers to different nodes."""

    def __init__(self) -> None:
        self._placing = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._holders: dict[Task, str] = {}
        self._freed = defaultdict[str, asyncio.Event](asyncio.Event)

    @asynccontextmanager
    async def placing(
        self, task: Task, worker: Worker, nodes: list[Node], waiting: Waiting
    ) -> AsyncIterator[set[str]]:
        """Yield the nodes to keep away from. The task is to be placed before the block ends."""
        if (key := worker.exclusion_key) is None:
            yield set()
            return
        if self._placing[key].locked():
            waiting(startup.OWN_NODE)
        async with self._placing[key]:
            while {node.id for node in nodes} <= (taken := self._taken(key)):
                waiting(startup.OWN_NODE)
                self._freed[key].clear()
                await self._freed[key].wait()
            self._holders[task] = key
            yield taken

    def release(self, task: Task) -> None:
        if key := self._holders.pop(task, None):
            self._freed[key].set()

    def _taken(self, key: str) -> set[str]:
        tasks = (task for task, held in self._holders.items() if held == key)
        return {task.allocation["NodeID"] for task in tasks if task.allocation}


async def blocker_of(task: Task, worker: Worker) -> str | None:
    """An earlier worker of any yurt process that must leave the node before this one may begin."""
    key, own = worker.exclusion_key, task.allocation
    if key is None or own is None or is_over(own):
        return None
    for other in await task.api.get(f"/v1/node/{own['NodeID']}/allocations") or ():
        meta = other["Job"]["Meta"] or {}
        if (
            meta.get(META_KEY) == key
            and other["CreateIndex"] < own["CreateIndex"]
            and not is_over(other)
        ):
            return str(meta["yurt_job"])
    return None
