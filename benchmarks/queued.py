#!/usr/bin/env python3
"""What it costs to submit work, to keep it waiting, and to get through it.

task-spooler (`tsp`) and pueue are measured too, if they are on the PATH.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measuring import YURT, scratch, verdict

from tests.rigs.needs import until
from tests.rigs.workspace import Workspace

WAITING, MOST_MIB = 1000, 100
ROUNDS, MOST_TIMES = 41, 1.2
DRAINED = 200
# Two of these fill each queue's two slots, so that what follows has to wait.
BLOCKER = "while [ ! -e go ]; do sleep 0.05; done"


class Queue(NamedTuple):
    submit: list[str]
    wait: list[str]
    env: dict[str, str]


def seconds_of(command: list[str], folder: Path, env: dict[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run(
        command,
        cwd=folder,
        env=env,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - began


@contextmanager
def yurt(folder: Path) -> Iterator[Queue]:
    env = os.environ | {"YURT_STATE_DIR": str(folder / "state"), "YURT_CAPACITY_CPU": "2"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    yield Queue([YURT, "submit", "--"], [YURT, "wait"], env)


@contextmanager
def tsp(folder: Path) -> Iterator[Queue]:
    env = os.environ | {"TS_SOCKET": str(folder / "socket"), "TMPDIR": str(folder), "TS_SLOTS": "2"}
    try:
        yield Queue(["tsp"], ["tsp", "-w"], env)
    finally:
        seconds_of(["tsp", "-K"], folder, env)


@contextmanager
def pueue(folder: Path) -> Iterator[Queue]:
    homes = ("HOME", "XDG_RUNTIME_DIR", "XDG_DATA_HOME", "XDG_CONFIG_HOME")
    env = os.environ | dict.fromkeys(homes, str(folder))
    env["PUEUE_CONFIG_PATH"] = str(folder / "pueue.yml")
    (folder / "pueue.yml").write_text(f"shared: {{unix_socket_path: {folder / 'socket'}}}\n")
    with subprocess.Popen(["pueued"], env=env, stdout=subprocess.DEVNULL) as daemon:
        try:
            until((folder / "socket").exists, "pueued to listen")
            seconds_of(["pueue", "parallel", "2"], folder, env)
            yield Queue(["pueue", "add", "--escape", "--"], ["pueue", "wait"], env)
        finally:
            daemon.terminate()


def submit_and_drain() -> bool:
    for name, start in {"yurt": yurt, "tsp": tsp, "pueue": pueue}.items():
        if start is not yurt and not shutil.which(name):
            print(f"{name} is not on the PATH")
            continue
        with scratch() as folder, start(folder) as queue:
            for _ in range(2):
                seconds_of([*queue.submit, "sh", "-c", BLOCKER], folder, queue.env)
            commands = ([*queue.submit, "touch", f"done.{n}"] for n in range(DRAINED))
            submit = median(seconds_of(command, folder, queue.env) for command in commands)
            (folder / "go").touch()
            drain = seconds_of(queue.wait, folder, queue.env)
            until(lambda: len(list(folder.glob("done.*"))) == DRAINED, "every command to have run")
        print(f"{name}: a submission takes {1000 * submit:.0f} ms; {DRAINED} end in {drain:.1f} s")
    return True


def block(work: Workspace) -> None:
    """Take all the memory, since cores that a job leaves idle are soon given to others."""
    work.env["YURT_CAPACITY_MEMORY"] = "1GB"
    work.submit(BLOCKER.replace("0.05", "1"), "--memory=1GB")


def submit_beside_exec() -> bool:
    """Into an empty queue, each submission also has to start the background process."""
    verdicts = []
    for case, is_busy in (("a busy queue", True), ("an empty queue", False)):
        with scratch() as folder, closing(Workspace(folder)) as work:
            if is_busy:
                block(work)
            apart = work.env | {"YURT_STATE_DIR": str(folder / "of-exec")}
            ratios = []
            for _ in range(ROUNDS):
                alone = seconds_of([YURT, "exec", "--", "true"], work.path, apart)
                submit = seconds_of([YURT, "submit", "--", "true"], work.path, work.env)
                ratios.append(submit / alone)
                if not is_busy:
                    until(lambda: not work.background_pids(), "the background process to end")
            (work / "go").touch()
            work.yurt("wait").check_returncode()
        text = f"yurt submit into {case} takes {median(ratios):.2f} times as long as yurt exec"
        verdicts.append(verdict(text, is_within=median(ratios) <= MOST_TIMES))
    return all(verdicts)


def mib_of(pids: list[int], field: str) -> float:
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(map(int, re.findall(rf"^{field}: +(\d+)", "".join(texts), re.MULTILINE))) / 1024


def many_waiting() -> bool:
    with scratch() as folder, closing(Workspace(folder)) as work:
        block(work)
        for _ in range(WAITING):
            work.submit("true", "--memory=50MB")
        assert len(json.loads(work.yurt("top", "--json").stdout)["queue"]) == WAITING
        pids = work.background_pids()
        resident, proportional = mib_of(pids, "Rss"), mib_of(pids, "Pss")
        (work / "go").touch()
        drain = seconds_of([YURT, "wait"], work.path, work.env)
    text = (
        f"{WAITING} commands wait behind one that runs: {len(pids)} processes, {resident:.0f} MiB "
        f"resident, {proportional:.0f} MiB proportional; they end in {drain:.0f} s"
    )
    return verdict(text, is_within=resident < MOST_MIB)


PARTS = {"submit": submit_beside_exec, "drain": submit_and_drain, "waiting": many_waiting}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    sys.exit(not all([PARTS[part]() for part in parser.parse_args().parts]))  # noqa: C419
