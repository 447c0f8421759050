"""A server's pools and their autoscaler, on a cluster with no processes and the simulated clock."""

import asyncio
import json
import re
import time
from contextlib import ExitStack, asynccontextmanager
from types import SimpleNamespace
from unittest.mock import patch

from tests.rigs.simulation import SimulatedLoop
from yurt.base.loops import every, run_forever
from yurt.base.units import GIB, MIB
from yurt.config.load import load
from yurt.engines.base import Engine
from yurt.engines.checks import LIVE, READY
from yurt.engines.loads import Load
from yurt.engines.members import Members, digest, ended
from yurt.engines.pool_storage import MemberLogs, RosterStore
from yurt.model.observations import Host, Observation, Stage
from yurt.model.resources import Resources
from yurt.model.starting import EngineOptions
from yurt.model.states import Outcome
from yurt.model.worker import Ending
from yurt.net.prometheus import Prometheus
from yurt.pools.controller import PoolController
from yurt.pools.service import PoolService
from yurt.scaling.journal import Journal
from yurt.scaling.pools import PoolScaler
from yurt.store.store import Store

_TELL_THE_TIME = (
    "base.loops",
    "pools.controller",
    "pools.operations",
    "pools.service",
    "scaling.journal",
    "scaling.pools",
    "store.history",
)


class MemoryRosters(RosterStore):
    def __init__(self):
        self._stored = {}

    async def load(self, key):
        return self._stored.get(key, (None, 0))

    async def save(self, key, roster, version):
        if is_current := (await self.load(key))[1] == version:
            self._stored[key] = roster, version + 1
        return is_current

    async def keys(self):
        return list(self._stored)


class MemoryMembers(Members):
    """A member runs for ever unless its script is "[sleep N; ]exit N". A check fails if it is "false"."""

    def __init__(self, folder):
        super().__init__(folder, "", MemoryRosters(), MemberLogs(folder))
        self.nodes = {name: Host(name, name, name) for name in "abc"}
        self.workers, self.trail, self.busy = {}, [], set()
        self.silent = set()  # Nodes that have gone since they were observed.

    def drain(self, node, is_draining=True):
        self.nodes[node] = Host(node, node, node, accepts=not is_draining, is_draining=is_draining)

    def runs_on_a_copy(self, spec):
        return False

    async def hosts(self, spec):
        return list(self.nodes.values())

    async def observe(self, id_prefix, members):
        ours = (key for key in self.workers if key.startswith(id_prefix))
        return {key: self._observation(self.workers[key]) for key in ours}

    def _observation(self, worker):
        if worker.ending:
            return ended(worker.ending, None)
        if not worker.is_launched:
            return Observation(stage=Stage.WAITING, node=worker.node)
        checks = worker.member.checks
        failing = {name for name in checks if checks[name].command[-1] == "false"}
        return Observation(
            stage=Stage.RUNNING,
            node=worker.node,
            ready=READY not in failing,
            note="no leader" if READY in failing else None,
            unhealthy="it hangs" if LIVE in failing else None,
            busy=worker.member.worker.name in self.busy,
            is_warned=worker.is_warned,
            peers=worker.peers,
        )

    async def load_of(self, worker_id):
        return Load(0.1, 10 * MIB)

    async def answers(self, worker_id):
        if self.workers[worker_id].node in self.silent:
            await asyncio.sleep(3600)
        return True

    async def prepare(self, member):
        node = member.node or next(host.id for host in self.nodes.values() if host.accepts)
        facts = {"is_launched": False, "is_warned": False, "ending": None, "peers": None}
        self.workers.setdefault(
            member.worker.id, SimpleNamespace(member=member, node=node, **facts)
        )

    async def launch(self, member, reservation):
        worker = self.workers[member.worker.id]
        worker.is_launched = True
        self.trail.append(f"+{member.worker.name}")
        if exits := re.fullmatch(r"(?:sleep (\d+); )?exit (\d+)", member.worker.command[-1]):
            ending = Ending(outcome=Outcome.EXIT, exit_code=int(exits[2]))
            loop = asyncio.get_running_loop()
            loop.call_later(int(exits[1] or 0), setattr, worker, "ending", ending)

    async def publish(self, id_prefix, peers, outdated):
        for key in outdated:
            self.workers[key].peers = digest(peers)

    async def warn(self, worker_id):
        self.workers[worker_id].is_warned = True

    async def stop(self, worker_id, only_if=None):
        if only_if and not await only_if():
            return
        worker = self.workers[worker_id]
        worker.ending = Ending(outcome=Outcome.CANCELLED)
        self.trail.append(f"-{worker.member.worker.name}")

    async def remove(self, worker_id, secrets):
        del self.workers[worker_id]

    async def wipe(self, id_prefix, homes):
        return []


class MemoryCluster(Engine):
    def __init__(self, members):
        super().__init__(EngineOptions(), print)
        self.pools = SimpleNamespace(refusal=lambda member: None, members=lambda folder: members)

    def largest(self, spec):
        return Resources.of(8, 8 * GIB)

    async def start(self, worker, waiting):
        raise NotImplementedError


class Site:
    """A workspace, a store and a cluster. `said` has the lines of the servers' log."""

    def __init__(self, folder, store):
        self.file, self.store, self.said = folder / "yurt.yaml", store, []
        self.members = MemoryMembers(folder / "pools")
        self.engine = MemoryCluster(self.members)

    def pools(self, **pools):
        defined = {name: {"run": "serve", "memory": "64MB"} | pools[name] for name in pools}
        self.file.write_text(json.dumps({"project": "site", "pools": defined}))

    def controller(self):
        return PoolController(self.store, self.engine, load(self.file), self.said.append)

    async def status(self, name="p"):
        return await self.controller().status(name)

    def lines(self, text):
        return [line for line in self.said if text in line]

    @asynccontextmanager
    async def serving(self, *, dry_run=False):
        controller, history, say = self.controller(), self.store.history, self.said.append
        self.service = PoolService(controller, history, None, say, dry_run=dry_run)
        self.journal = Journal(history, controller.scope, self.service.is_pool, say, lambda _: None)
        scaler = PoolScaler(controller, Prometheus(None), self.journal, 1, dry_run)
        async with asyncio.TaskGroup() as group:
            work = (self.service.run(), run_forever(every(1, scaler.evaluate), say))
            tasks = list(map(group.create_task, work))
            yield
            for task in tasks:
                task.cancel()
        history.flush()


def simulate(folder, scenario):
    """Run `await scenario(site)`, in which sleeping takes no time."""
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner(loop_factory=SimulatedLoop))
        loop, began = runner.get_loop(), time.time()
        clocks = SimpleNamespace(monotonic=loop.time, time=lambda: began + loop.time())
        for module in _TELL_THE_TIME:
            stack.enter_context(patch(f"yurt.{module}.time", clocks))
        runner.run(scenario(Site(folder, stack.enter_context(Store(folder / "state")))))
