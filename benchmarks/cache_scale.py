#!/usr/bin/env python3
"""What ten times the jobs and files cost yurt, with and without the cache, in the same run."""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from measuring import YURT, scratch, verdict

BOUND = 12
HEADERS_BOUND_MIB = 150
Jobs = dict[str, dict[str, Any]]

# yurt's own cost, without that of its jobs.
_MEASURED = """
import atexit, os, resource, sys
def report(exit=os._exit):
    cost = resource.getrusage(resource.RUSAGE_SELF)
    with open("/proc/self/status") as status, open("../cost", "w") as file:
        peak = next(line for line in status if line.startswith("VmHWM")).split()[1]
        print(cost.ru_utime + cost.ru_stime, int(peak) / 1024, file=file)
os._exit = lambda status, exit=os._exit: (report(), exit(status))
atexit.register(report)
from yurt.cli.main import main
main()
"""
_EACH = {"matrix": {"f": {"glob": "src/*"}}, "inputs": ["${{ matrix.f }}"]}
_COPY = {"outputs": ["out/${{ matrix.f }}"], "run": "mkdir -p out/src; cp $MATRIX_F out/src"}


class Cost(NamedTuple):
    cpu_seconds: float
    mib: float


def shared_inputs(count: int) -> Jobs:
    return {"cc": _EACH | _COPY | {"inputs": ["${{ matrix.f }}", "include/"]}}


def shared_outputs(count: int) -> Jobs:
    """Every job declares the whole folder, so none can be cached."""
    return {"cc": _EACH | _COPY | {"outputs": ["out/"]}}


def late_matrix(count: int) -> Jobs:
    each = {
        "needs": ["split"],
        "matrix": {"f": {"glob": "out/parts/*"}},
        "inputs": ["${{ matrix.f }}"],
        "outputs": ["out/done/${{ matrix.f }}"],
        "run": "mkdir -p out/done/out/parts; cp $MATRIX_F out/done/out/parts",
    }
    split = "rm -rf out/parts; mkdir -p out; cp -r src out/parts"
    merge = "cat out/done/out/parts/* >out/all"
    return {
        "split": {"inputs": ["src/"], "outputs": ["out/parts/"], "run": split},
        "each": each,
        "merge": {"needs": ["each"], "inputs": [], "outputs": ["out/all"], "run": merge},
    }


def chain(count: int) -> Jobs:
    return {
        f"link{n}": {
            "needs": [f"link{n - 1}"] if n else [],
            "inputs": [f"src/{n}"],
            "outputs": [f"out/{n}"],
            "run": f"mkdir -p out; cp src/{n} out",
        }
        for n in range(count)
    }


SHAPES: dict[str, Callable[[int], Jobs]] = {
    "shared-inputs": shared_inputs,
    "shared-outputs": shared_outputs,
    "late-matrix": late_matrix,
    "chain": chain,
}


def costs(yurt: str, jobs: Jobs, count: int, *, cached: bool) -> dict[str, Cost]:
    with scratch() as folder:
        work = folder / "work"
        for name in ("src", "include"):
            (work / name).mkdir(parents=True)
            for number in range(count):
                (work / name / str(number)).write_text(f"{name} {number}\n")
        jobs = {name: job | {"cache": cached, "memory": "50MB"} for name, job in jobs.items()}
        (work / "yurt.yaml").write_text(json.dumps({"jobs": jobs}))
        subprocess.run(["git", "init", "--quiet"], cwd=work, check=True)

        def run() -> Cost:
            python = str(Path(yurt).with_name("python"))
            command = [python, "-c", _MEASURED, "run", "--capacity-cpu=2"]
            env = {"PATH": "/usr/bin:/bin", "YURT_STATE_DIR": str(folder / "state")}
            subprocess.run(command, cwd=work, env=env, capture_output=True, check=True)
            return Cost(*map(float, (folder / "cost").read_text().split()))

        if not cached:
            return {"no cache": run()}
        found = {"first run": run(), "second run": run()}
        shutil.rmtree(work / "out")
        return found | {"outputs deleted": run()}


def scale(yurt: str, shape: str, count: int) -> bool:
    is_within = True
    for cached in (False, True):
        sizes = count // 10, count
        small, large = (costs(yurt, SHAPES[shape](n), n, cached=cached) for n in sizes)
        for phase, cost in large.items():
            cpu, memory = (big / little for big, little in zip(cost, small[phase], strict=True))
            is_small = shape != "shared-inputs" or count != 2000 or cost.mib < HEADERS_BOUND_MIB
            is_within &= verdict(
                f"{shape}, {phase}: {cpu:.1f} times the CPU and {memory:.1f} times the memory; "
                f"{count} jobs take {cost.cpu_seconds:.1f} s and {cost.mib:.0f} MiB",
                is_within=max(cpu, memory) <= BOUND and is_small,
            )
    return is_within


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--jobs", type=int, default=2000, help="the larger of the two sizes")
    parser.add_argument("--yurt", default=YURT, help="another yurt to measure, such as a release")
    options = parser.parse_args()
    verdicts = [scale(options.yurt, shape, options.jobs) for shape in options.shapes or SHAPES]
    sys.exit(not all(verdicts))
