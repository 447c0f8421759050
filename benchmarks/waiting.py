#!/usr/bin/env python3
"""What it costs to wait for room, and how soon freed room is taken."""

import sys
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median

from measuring import scratch, verdict

from tests.rigs.needs import until
from tests.rigs.workspace import Workspace

WAITERS, SECONDS, MOST_OF_A_CORE = 50, 20, 0.05


def cpu_seconds(pids: list[int]) -> float:
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def main() -> bool:
    flags = ("--capacity-memory=100MB", "--memory=100MB", "--")
    with scratch() as folder, closing(Workspace(folder)) as work:
        holder = work.start("exec", *flags, "sh", "-c", "echo >up; exec sleep 3000")
        work.read("up")
        waiters = [work.start("exec", *flags, "date", "+%s.%N") for _ in range(WAITERS)]
        for each in waiters:
            until(each.stderr.readline, "it to say that it waits")
        pids = [each.pid for each in waiters]
        before = cpu_seconds(pids)
        time.sleep(SECONDS)
        share = (cpu_seconds(pids) - before) / SECONDS
        holder.terminate()
        starts = sorted(float(work.finish(each).stdout) for each in waiters)
    gap = 1000 * median(later - earlier for earlier, later in pairwise(starts))
    text = f"{WAITERS} waiters use {share:.1%} of a core; then one starts every {gap:.0f} ms"
    return verdict(text, is_within=share < MOST_OF_A_CORE)


if __name__ == "__main__":
    sys.exit(not main())
