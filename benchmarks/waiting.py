#!/usr/bin/env python3
"""What a wait for room costs, how soon freed room is taken, and what a crowd of yurts costs."""

import argparse
import resource
import subprocess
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
FEW, MANY, MOST_TIMES = 5, 50, 12
CROWDS = {"yurt exec -- true": ["exec", "--", "true"], "yurt run of 10 jobs": ["run"]}


def cpu_seconds(pids: list[int]) -> float:
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def idle_waiters() -> bool:
    flags = ("--capacity-memory=100MB", "--memory=100MB", "--")
    with scratch() as folder, closing(Workspace(folder)) as work:
        holder = work.start("exec", *flags, "sh", "-c", "echo >up; exec sleep 3000")
        work.read("up")
        waiters = [work.start("exec", *flags, "date", "+%s.%N") for _ in range(WAITERS)]
        for waiter in waiters:
            until(waiter.stderr.readline, "it to say that it waits")
        pids = [waiter.pid for waiter in waiters]
        before = cpu_seconds(pids)
        time.sleep(SECONDS)
        share = (cpu_seconds(pids) - before) / SECONDS
        holder.terminate()
        starts = sorted(float(work.finish(waiter).stdout) for waiter in waiters)
    gap = 1000 * median(later - earlier for earlier, later in pairwise(starts))
    text = f"{WAITERS} waiters use {share:.1%} of a core; then one starts every {gap:.0f} ms"
    return verdict(text, is_within=share < MOST_OF_A_CORE)


def cpu_of_crowd(count: int, words: list[str]) -> float:
    """The CPU seconds of that many yurts that start at once on two cores, with their jobs."""
    with scratch() as folder, closing(Workspace(folder)) as work:
        work.jobs(a={"matrix": {"n": list(range(10))}, "memory": "50MB", "run": "true"})
        work.yurt(*words).check_returncode()  # Makes the store.
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        crowd = [work.start(*words, stdout=subprocess.DEVNULL) for _ in range(count)]
        for process in crowd:
            work.finish(process).check_returncode()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def crowds() -> bool:
    verdicts = []
    for name, words in CROWDS.items():
        few, many = median(cpu_of_crowd(FEW, words) for _ in range(3)), cpu_of_crowd(MANY, words)
        text = f"{MANY} of {name} take {many:.1f} s of CPU, {many / few:.1f} times as much as {FEW}"
        verdicts.append(verdict(text, is_within=many <= MOST_TIMES * few))
    return all(verdicts)


PARTS = {"idle": idle_waiters, "crowd": crowds}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    sys.exit(not all([PARTS[part]() for part in parser.parse_args().parts]))  # noqa: C419
