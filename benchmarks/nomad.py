#!/usr/bin/env python3
"""Short jobs through yurt, beside the same jobs submitted plainly to the same cluster.

Starts a cluster as the tests do, so it needs what they need.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.rigs.nomad import Cluster
from tests.rigs.workspace import Workspace

MOST_RATIO = 1.5


def plainly(cluster: Cluster, jobs: int, resources: dict[str, int]) -> float:
    """Until all are complete. No log or result is fetched."""
    began = time.perf_counter()
    for number in range(jobs):
        config = {"command": "/bin/sh", "args": ["-c", f"echo {number}"]}
        task = {"Name": "job", "Driver": "raw_exec", "Config": config, "Resources": resources}
        job = {
            "ID": f"plain-{number}",
            "Type": "batch",
            "TaskGroups": [{"Name": "job", "Tasks": [task]}],
        }
        cluster.api("POST", "/v1/jobs", {"Job": job})
    while any(job["Status"] != "dead" for job in cluster.api("GET", "/v1/jobs")):
        time.sleep(0.25)
    seconds = time.perf_counter() - began
    for name in cluster.jobs():
        cluster.api("DELETE", f"/v1/job/{name}?purge=true")
    return seconds


def main(jobs: int, rounds: int) -> int:
    ratios = []
    with closing(Cluster()) as cluster, tempfile.TemporaryDirectory() as folder:
        work = Workspace(Path(folder), prefix=cluster.sandbox.prefix, env=cluster.env)
        work.jobs(
            a={
                "matrix": {"n": list(range(jobs))},
                "cpu": 0.1,
                "memory": "64MB",
                "run": "echo $MATRIX_N",
            }
        )
        rendered = work.run("--dry-run").jobs["a[n=0]"]["rendered"]
        resources = rendered["Job"]["TaskGroups"][0]["Tasks"][0]["Resources"]
        for _ in range(rounds):
            plain = plainly(cluster, jobs, resources)
            began = time.perf_counter()
            result = work.run()
            ratios.append((ours := time.perf_counter() - began) / plain)
            kept = [(result.outcomes(job), result.log(job)) for job in result.jobs]
            assert kept == [(["ok"], f"{number}\n") for number in range(jobs)], "a log is lost"
            print(f"plain {plain:.1f} s   yurt {ours:.1f} s   {ratios[-1]:.2f}x")
    ratio = statistics.median(ratios)
    print(f"{jobs} jobs: {ratio:.2f} times plain submission (median)")
    return int(ratio > MOST_RATIO)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    sys.exit(main(**vars(parser.parse_args())))
