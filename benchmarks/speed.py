#!/usr/bin/env python3
"""What yurt adds to each job, beside the tools that people use today, in the same run.

A tool that is not installed is left out. The Nomad part starts a cluster as the tests do.
"""

import argparse
import shutil
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from measuring import YURT, YURT_RUN, measure, scratch, verdict

from tests.rigs.nomad import Cluster
from tests.rigs.workspace import Workspace

MOST_TIMES_XARGS, MOST_MIB, MOST_TIMES_PARALLEL, MOST_TIMES_PLAIN = 2.7, 100, 2.0, 1.5
JOBS, NOMAD_JOBS = 1000, 200
# Each runs `true` in a shell, two at a time. The ; keeps make from doing without the shell.
TOOLS = {
    "xargs": ["xargs", "-a", "lines", "-P2", "-n1", "sh", "-c", "true"],
    "yurt": YURT_RUN,
    "yurt, second run": YURT_RUN,
    "make": ["make", "-j2"],
    "ninja": ["ninja", "-j2"],
    "parallel": ["parallel", "--will-cite", "-j2", "-a", "lines", "true"],
    "snakemake": ["snakemake", "--cores", "2"],
}
FEWER_ROUNDS = {"parallel": 5, "snakemake": 1}  # They take long, and are far from any bound.
NOMAD_ROUNDS = 3


def write_jobs(folder: Path, count: int) -> None:
    names = [f"job{index}" for index in range(count)]
    files = {
        "lines": names,
        "yurt.yaml": ["jobs:", *(f'  {name}: {{run: "true", memory: 50MB}}' for name in names)],
        "Makefile": [f"all: {' '.join(names)}", f"{' '.join(names)}:", "\ttrue;"],
        "build.ninja": ["rule run", "  command = true", *(f"build {name}: run" for name in names)],
        "Snakefile": [
            f"rule all:\n  input: {names}",
            'rule one:\n  output: touch("job{n}")\n  shell: "true"',
        ],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")


def many_jobs(rounds: int) -> bool:
    tools = {name: command for name, command in TOOLS.items() if shutil.which(command[0])}
    ratios: dict[str, list[float]] = {name: [] for name in tools}
    peak = 0.0
    with scratch() as root:
        for number in range(rounds + 1):
            (folder := root / str(number)).mkdir()
            write_jobs(folder, JOBS)
            costs = {
                name: measure(command, folder)
                for name, command in tools.items()
                if number > rounds - FEWER_ROUNDS.get(name, rounds + 1)
            }
            for name, cost in costs.items() if number else ():  # The first warms the caches.
                ratios[name].append(cost.seconds / costs["xargs"].seconds)
            peak = max(peak, costs["yurt"].mib)
    print(f"{JOBS} jobs, in times xargs (last round: {costs['xargs'].seconds:.2f} s)")
    for name in list(TOOLS)[1:]:
        found = ratios.get(name)
        figure = found and f"{median(found):.2f} ({min(found):.2f} to {max(found):.2f})"
        print(f"  {name:17} {figure or 'not installed'}")
    ratio = median(ratios["yurt"])
    text = f"{JOBS} jobs: yurt takes {ratio:.2f} times xargs, in {peak:.0f} MiB"
    return verdict(text, is_within=ratio <= MOST_TIMES_XARGS and peak <= MOST_MIB)


def one_job(rounds: int) -> bool:
    if not shutil.which("parallel"):
        return verdict("one job: needs GNU parallel", is_within=False)
    commands = [YURT, "exec", "--", "true"], ["parallel", "--will-cite", ":::", "true"]
    with scratch() as folder:
        pairs = [[measure(each, folder).seconds for each in commands] for _ in range(rounds)]
    ratio = median(ours / theirs for ours, theirs in pairs)
    ours, theirs = (1000 * median(column) for column in zip(*pairs, strict=True))
    text = f"one job: yurt exec {ours:.0f} ms, parallel {theirs:.0f} ms: {ratio:.2f} times"
    return verdict(text, is_within=ratio <= MOST_TIMES_PARALLEL)


def submit_plainly(cluster: Cluster, resources: dict[str, int]) -> float:
    """Seconds until all are complete. No log or result is fetched."""
    began = time.perf_counter()
    for number in range(NOMAD_JOBS):
        config = {"command": "/bin/sh", "args": ["-c", f"echo {number}"]}
        task = {"Name": "job", "Driver": "raw_exec", "Config": config, "Resources": resources}
        groups = [{"Name": "job", "Tasks": [task]}]
        job = {"ID": f"plain-{number}", "Type": "batch", "TaskGroups": groups}
        cluster.api("POST", "/v1/jobs", {"Job": job})
    while any(job["Status"] != "dead" for job in cluster.api("GET", "/v1/jobs")):
        time.sleep(0.25)
    seconds = time.perf_counter() - began
    for name in cluster.jobs():
        cluster.api("DELETE", f"/v1/job/{name}?purge=true")
    return seconds


def on_nomad(rounds: int) -> bool:
    if not shutil.which("nomad"):
        return verdict("on Nomad: needs nomad", is_within=False)
    ratios = []
    with closing(Cluster()) as cluster, scratch() as folder:
        work = Workspace(folder, prefix=cluster.sandbox.prefix, env=cluster.env)
        matrix = {"n": list(range(NOMAD_JOBS))}
        work.jobs(a={"matrix": matrix, "cpu": 0.1, "memory": "64MB", "run": "echo $MATRIX_N"})
        rendered = work.run("--dry-run").jobs["a[n=0]"]["rendered"]
        resources = rendered["Job"]["TaskGroups"][0]["Tasks"][0]["Resources"]
        for _ in range(min(rounds, NOMAD_ROUNDS)):
            plain, began = submit_plainly(cluster, resources), time.perf_counter()
            result = work.run()
            ratios.append((time.perf_counter() - began) / plain)
            kept = [(result.outcomes(job), result.log(job)) for job in result.jobs]
            assert kept == [(["ok"], f"{number}\n") for number in matrix["n"]], result
    text = f"{NOMAD_JOBS} jobs on Nomad: {median(ratios):.2f} times plain submission"
    return verdict(text, is_within=median(ratios) <= MOST_TIMES_PLAIN)


PARTS = {"many": many_jobs, "one": one_job, "nomad": on_nomad}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=41)
    chosen = parser.parse_args()
    sys.exit(not all([PARTS[part](chosen.rounds) for part in chosen.parts]))  # noqa: C419
