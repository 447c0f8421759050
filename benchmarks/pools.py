#!/usr/bin/env python3
"""pools.py [update | server]: how long an update takes, and what a server costs. Needs root.

The update is of eight busy members on three real Nomad clients. The large pool that is reconciled
is on a stand-in for Nomad's API, in another process. The idle server is real, and keeps three
local members running.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.rigs import fake_nomad
from tests.rigs.needs import until
from tests.rigs.nomad import Cluster
from tests.rigs.pools import PoolWorkspace
from yurt.config.load import load
from yurt.engines.choose import connected
from yurt.engines.members import digest
from yurt.model.starting import EngineOptions
from yurt.net.nomad.api import Api
from yurt.pools.controller import PoolController
from yurt.store.store import Store

MEMBERS, IDLE_SECONDS = 1000, 30
BUSY_MEMBERS, TASK_SECONDS, TASKS = 8, 30, 24
WORKER = f"""
echo $YURT_NAME >>"$QUEUE/up-$VERSION"
while :; do
    touch "$YURT_BUSY_FILE"
    for task in $(ls "$QUEUE/waiting"); do
        [ ! -e "$YURT_DRAIN_FILE" ] || break
        mkdir "$QUEUE/taken/$task" 2>/dev/null || continue
        sleep {TASK_SECONDS}
        echo $task >>"$QUEUE/done"
    done
    rm "$YURT_BUSY_FILE"
    sleep 2
done
"""


def update_busy_members(work: PoolWorkspace) -> bool:
    """The worst case: the update comes just as every member has begun a task."""
    queue = work.root / "queue"
    for folder in ("new", "waiting", "taken"):
        (queue / folder).mkdir(parents=True)

    def define(version: str) -> None:
        env = {"QUEUE": str(queue), "VERSION": version}
        work.pools(p={"count": BUSY_MEMBERS, "run": WORKER, "memory": "32MB", "env": env})

    def lines(name: str) -> list[str]:
        return (queue / name).read_text().split() if (queue / name).exists() else []

    def taken() -> int:
        return len(list((queue / "taken").iterdir()))

    define("old")
    work.serve()
    nodes = [each["node"] for each in work.await_members("p", state=["ready"] * BUSY_MEMBERS)]
    for task in range(TASKS):
        (queue / f"new/{task}").touch()
    (queue / "new").replace(queue / "waiting")
    until(lambda: taken() >= BUSY_MEMBERS, "every member to be busy")
    began = time.monotonic()
    define("new")
    until(lambda: len(set(lines("up-new"))) == BUSY_MEMBERS, "the update", 20 * TASK_SECONDS)
    work.await_members("p", state=["ready"] * BUSY_MEMBERS, current=[True] * BUSY_MEMBERS)
    seconds = time.monotonic() - began
    until(lambda: taken() == TASKS, "the queue to empty", 10 * TASK_SECONDS)
    work.await_members("p", patience=4 * TASK_SECONDS, busy=[False] * BUSY_MEMBERS)
    once = sum(times == 1 for times in Counter(lines("done")).values())
    print(f"members on each node: {sorted(Counter(nodes).values())}")
    print(
        f"updating {BUSY_MEMBERS} busy members: {seconds:.1f} s, or {seconds / TASK_SECONDS:.2f} "
        f"times a task of {TASK_SECONDS} s; {once} of {TASKS} tasks were done exactly once"
    )
    return seconds <= 2 * TASK_SECONDS and once == TASKS


async def cpu_of_reconciling(work: PoolWorkspace) -> list[float]:
    work.pools(p={"count": MEMBERS, "run": "serve", "ports": ["a"], "ready": {"tcp": "a"}})
    with Store(work.state) as store:
        async with connected(EngineOptions(engine="nomad"), print) as engine:
            controller = PoolController(store, engine, load(work.path), lambda _: None)
            await controller.edit("p", lambda roster: setattr(roster, "mode", "up"))
            await controller.reconcile("p", restarts=True)
            roster = await controller.roster("p")
            for slot in roster.slots:
                slot.address = "127.0.0.1"
            await (api := Api()).send("PUT", "/v1/fake/peers", digest(roster.peers()))
            await api.close()
            seconds = []
            for _ in range(6):
                began = time.process_time()
                assert (await controller.reconcile("p", restarts=True)).ready
                seconds.append(time.process_time() - began)
    return seconds


def idle_server(work: PoolWorkspace) -> tuple[float, float]:
    """Its share of a core, and its peak in MiB."""
    work.pools(p={"count": 3, "run": "sleep 3000"})
    process = Path(f"/proc/{work.serve().pid}")
    work.await_said("p is ready")

    def cpu() -> float:
        return sum(map(int, (process / "stat").read_text().split()[13:15])) / os.sysconf(
            "SC_CLK_TCK"
        )

    before = cpu()
    time.sleep(IDLE_SECONDS)
    peak = (process / "status").read_text().partition("VmHWM:")[2].split()[0]
    return (cpu() - before) / IDLE_SECONDS, int(peak) / 1024


def measure_update() -> bool:
    with (
        tempfile.TemporaryDirectory() as name,
        closing(Cluster(clients=3)) as cluster,
        closing(PoolWorkspace(Path(name), prefix=cluster.sandbox.prefix, env=cluster.env)) as work,
    ):
        return update_busy_members(work)


def measure_server() -> bool:
    with tempfile.TemporaryDirectory() as name:
        with fake_nomad.running(Path(name)) as address:
            os.environ["NOMAD_ADDR"] = address
            first, *later = asyncio.run(cpu_of_reconciling(PoolWorkspace(Path(name, "large"))))
        with closing(PoolWorkspace(Path(name, "idle"))) as work:
            share, peak = idle_server(work)
    usual = statistics.median(later)
    print(f"reconciling {MEMBERS} members: {usual:.2f} s of CPU (median; the first, {first:.2f} s)")
    print(f"an idle server: {share:.2%} of a core, {peak:.0f} MiB")
    return usual < 1 and share < 0.02 and peak < 150


def main(*names: str) -> int:
    parts = {"update": measure_update, "server": measure_server}
    results = [parts[name]() for name in names or parts]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
