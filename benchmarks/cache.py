#!/usr/bin/env python3
"""A run of cached jobs with nothing to do, beside empty jobs, make and Turborepo, in the same run.

Turborepo is left out unless `turbo` is on the PATH.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

from measuring import YURT_RUN, measure, scratch, verdict
from speed import JOBS, write_jobs

FILES_EACH = 10
# By default it reports to its makers, and asks them for updates.
TURBO = ["env", "TURBO_TELEMETRY_DISABLED=1", "TURBO_NO_UPDATE_NOTIFIER=1", "turbo", "run", "build"]
TURBO += ["--concurrency=2", "--cache=local:rw"]


def write_inputs(folder: Path, number: int) -> None:
    folder.mkdir(parents=True)
    for index in range(FILES_EACH):
        (folder / f"{index}.txt").write_text(f"{number} {index}\n" * 200)


def write_cached(folder: Path) -> None:
    """Each job joins the files of a folder of its own."""
    jobs, rules = ["jobs:"], [f"all: {' '.join(f'made/{number}' for number in range(JOBS))}"]
    for number in range(JOBS):
        write_inputs(folder / f"in/{number}", number)
        keys = f"inputs: [in/{number}], outputs: [out/{number}], cache: true, memory: 50MB"
        jobs.append(f'  job{number}: {{run: "cat in/{number}/* >out/{number}", {keys}}}')
        rules.append(f"made/{number}: $(wildcard in/{number}/*)\n\tcat $^ >$@")
    (folder / "yurt.yaml").write_text("\n".join(jobs) + "\n")
    (folder / "Makefile").write_text("\n".join(rules) + "\n")
    for name in ("out", "made"):
        (folder / name).mkdir()


def write_packages(folder: Path) -> None:
    """The same work as npm workspaces, for Turborepo."""
    top = {"name": "all", "packageManager": "npm@10.0.0", "workspaces": ["packages/*"]}
    files = {"package.json": top, "turbo.json": {"tasks": {"build": {"outputs": ["out"]}}}}
    lock: dict[str, object] = {"": top}
    for number in range(JOBS):
        name, path = f"job{number}", f"packages/{number}"
        write_inputs(folder / path / "in", number)
        files[f"{path}/package.json"] = {"name": name, "scripts": {"build": "cat in/* >out"}}
        lock |= {path: {"name": name}, f"node_modules/{name}": {"resolved": path, "link": True}}
    files["package-lock.json"] = {"name": "all", "lockfileVersion": 3, "packages": lock}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def commit(folder: Path) -> None:
    (folder / ".gitignore").write_text("out\nmade\n.turbo\n/state\n/output\n/peak\n")
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.org"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "all"]):
        subprocess.run(["git", *step], cwd=folder, check=True, capture_output=True)


def nothing_to_do(rounds: int, beside: str | None) -> bool:
    with scratch() as root:
        runs = {
            "yurt": (YURT_RUN, write_cached, f"({JOBS} cached)"),
            f"{JOBS} empty jobs": (YURT_RUN, lambda folder: write_jobs(folder, JOBS), ""),
            "make -r": (["make", "--no-builtin-rules"], write_cached, "Nothing to be done"),
        }
        if beside:
            runs["the other yurt"] = ([beside, *YURT_RUN[1:]], write_cached, f"({JOBS} cached)")
        if shutil.which("turbo"):
            runs["Turborepo"] = (TURBO, write_packages, f"{JOBS} cached")
        for number, (command, write, _) in enumerate(runs.values()):
            (folder := root / str(number)).mkdir()
            write(folder)
            commit(folder)
            measure(command, folder)  # This does the work.
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(rounds):
            for number, (name, (command, _, sign)) in enumerate(runs.items()):
                times[name].append(measure(command, root / str(number)).seconds)
                assert sign in (root / str(number) / "output").read_text(), name
    own = times.pop("yurt")
    print(f"{JOBS} cached jobs over {JOBS * FILES_EACH} files take {median(own):.2f} s")
    verdicts = []
    for name, theirs in times.items():
        ratios = [ours / other for ours, other in zip(own, theirs, strict=True)]
        text = f"{median(ratios):.2f} times {name} ({min(ratios):.2f} to {max(ratios):.2f})"
        is_within = median(ratios) <= 1 or name in ("make -r", "Turborepo")
        verdicts.append(verdict(f"{text}, at {median(theirs):.2f} s", is_within=is_within))
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--beside", metavar="YURT", help="another yurt, such as a release")
    options = parser.parse_args()
    sys.exit(not nothing_to_do(options.rounds, options.beside))
