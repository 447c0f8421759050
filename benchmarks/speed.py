#!/usr/bin/env python3
"""What yurt adds to each job, beside the tools that people use today, in the same run.

A tool that is not installed is left out.
"""

import argparse
import shutil
import sys
from pathlib import Path
from statistics import median

from measuring import YURT, YURT_RUN, measure, scratch, verdict

MOST_TIMES_XARGS, MOST_MIB, MOST_TIMES_PARALLEL = 2.1, 100, 1.2
JOBS = 1000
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


PARTS = {"many": many_jobs, "one": one_job}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=41)
    chosen = parser.parse_args()
    sys.exit(not all([PARTS[part](chosen.rounds) for part in chosen.parts]))  # noqa: C419
