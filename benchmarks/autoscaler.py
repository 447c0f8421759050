#!/usr/bin/env python3
"""One evaluation of many groups; and fixed steps beside target tracking, on bursty load.

The groups are on a stand-in for Nomad's API, in another process.
"""

import asyncio
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.rigs import fake_nomad
from yurt.model.scaling import Reading, ScalingPolicy, Usage
from yurt.net.nomad.api import Api
from yurt.net.prometheus import Prometheus
from yurt.policy.scaling.decide import Situation, decide
from yurt.scaling.groups.scaler import Scaler, ScalerOptions
from yurt.scaling.journal import Journal
from yurt.store.store import Store

GROUPS, ALLOCATIONS, LATENCY = 1000, 5, 0.02
STEPS = ScalingPolicy(max=40, cpu=Usage(out_above=80, in_below=20))
TRACKING = ScalingPolicy(max=40, cooldown=60, cpu=Usage(target=60))
POLICIES = {
    "Sherpa's steps (80% out, 20% in, 1 each 3 min)": STEPS,
    "the same steps each minute": ScalingPolicy(max=40, cooldown=60, cpu=STEPS.cpu),
    "a target of 60%, each minute": TRACKING,
}


async def evaluate(store: Store) -> tuple[float, int]:
    """Seconds, and the most connections that were open at once."""
    api, prometheus = Api(), Prometheus(None)
    journal = Journal(store.history, "", lambda _: False, lambda _: None, lambda _: None)
    scaler = Scaler(api, prometheus, journal, ScalerOptions(), "here", "here", lambda _: None)
    await scaler.leadership.step()
    group = {
        "Name": "web",
        "Count": ALLOCATIONS,
        "Tasks": [{"Resources": {"CPU": 100, "MemoryMB": 64}}],
    }
    jobs = [
        {"ID": f"job{number}", "Type": "service", "TaskGroups": [group]} for number in range(GROUPS)
    ]
    await asyncio.gather(*(api.send("POST", "/v1/jobs", {"Job": job}) for job in jobs))
    scaler.stored.values = {job["ID"]: {"web": STEPS} for job in jobs}
    await scaler.leadership.step()
    await scaler.evaluate()  # A mean needs an earlier reading.
    await scaler.leadership.step()
    began = time.perf_counter()
    await scaler.evaluate()
    seconds = time.perf_counter() - began
    assert [each.reason for each in journal.statuses()] == ["cpu 50.0% is not below 20%"] * GROUPS
    connections = await api.get("/v1/fake/connections")
    await asyncio.gather(api.close(), prometheus.close())
    return seconds, connections


def bursty_week() -> list[float]:
    """The load of each minute, in members' worth."""
    chance, loads = random.Random(1), []
    while len(loads) < 7 * 24 * 60:
        loads += [1.0] * chance.randrange(30, 180) + [chance.uniform(4, 20)] * chance.randrange(
            10, 60
        )
    return [load * chance.uniform(0.9, 1.1) for load in loads[: 7 * 24 * 60]]


def simulate(policy: ScalingPolicy, loads: list[float]) -> tuple[float, float]:
    """Hours overloaded, and member-hours. A new count takes effect a minute later."""
    count, last_scaled, wishes, overloaded, member_minutes = policy.min, None, [], 0, 0
    for minute, load in enumerate(loads):
        overloaded += load > count
        member_minutes += count
        cpu = Reading(min(100.0, 100 * load / count))  # A member that is flat out can show no more.
        decision = decide(
            policy,
            Situation(count=count, cpu=cpu, last_scaled=last_scaled, wishes=wishes),
            60 * minute,
        )
        last_scaled = 60 * minute if decision.desired != count else last_scaled
        count, wishes = decision.desired, decision.wishes
    return overloaded / 60, member_minutes / 60


def main() -> int:
    with tempfile.TemporaryDirectory() as name, fake_nomad.running(Path(name), LATENCY) as address:
        os.environ["NOMAD_ADDR"] = address
        with Store(Path(name)) as store:
            seconds, connections = asyncio.run(evaluate(store))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{GROUPS} groups: {seconds:.1f} s, {peak:.0f} MiB, {connections} connections")
    for label, policy in POLICIES.items():
        print(
            "{}: {:.1f} hours overloaded, {:.0f} member-hours".format(
                label, *simulate(policy, bursty_week())
            )
        )
    return int(seconds > 10 or peak > 200 or connections > 100)


if __name__ == "__main__":
    sys.exit(main())
