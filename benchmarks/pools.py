#!/usr/bin/env python3
"""The CPU of reconciling a large pool once, and what an idle server costs.

The large pool is on a stand-in for Nomad's API, in another process. The idle server is real, and
keeps three local members running.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.rigs import fake_nomad
from tests.rigs.pools import PoolWorkspace
from yurt.config.load import load
from yurt.engines.choose import connected
from yurt.engines.members import digest
from yurt.model.starting import EngineOptions
from yurt.pools.controller import PoolController
from yurt.store.store import Store

MEMBERS, IDLE_SECONDS = 1000, 30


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
            await engine.api.send("PUT", "/v1/fake/peers", digest(roster.peers()))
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


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        with fake_nomad.running(Path(name)) as address:
            os.environ["NOMAD_ADDR"] = address
            first, *later = asyncio.run(cpu_of_reconciling(PoolWorkspace(Path(name, "large"))))
        with closing(PoolWorkspace(Path(name, "idle"))) as work:
            share, peak = idle_server(work)
    usual = statistics.median(later)
    print(f"reconciling {MEMBERS} members: {usual:.2f} s of CPU (median; the first, {first:.2f} s)")
    print(f"an idle server: {share:.2%} of a core, {peak:.0f} MiB")
    return int(usual >= 1 or share >= 0.02 or peak >= 150)


if __name__ == "__main__":
    sys.exit(main())
