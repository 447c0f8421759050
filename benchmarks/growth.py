#!/usr/bin/env python3
"""How much work is lost to memory, when jobs and the programs of a build outgrow their sizes.

The verdicts rest on what the work itself records: each start, its CPU time, and a checksum of
what it had in memory. Memory is measured from outside. Only the count of holds is yurt's word.
"""

import argparse
import hashlib
import json
import os
import resource
import select
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measuring import YURT, limited, scratch

MIB = 2**20
ENCLOSURE_MIB = 4096  # Far above every capacity, so that only yurt keeps the work within that.
INTERPRETER_MIB = 4  # The part of a script's peak that is Python's own.
SHARE_STARTING_ONCE, MOST_THROWN_AWAY, MOST_SLOWER = 19 / 20, 0.03, 0.03
LONGEST_STANDSTILL = 0.25  # Seconds. A virtual machine's lost time looks like a short hold.

# It works in little memory, then takes its peak, and works through that. A line of `record` has
# the name, the process, the event, the CPU seconds so far, and at the end the result.
WORK = """
import hashlib, os, sys, time

def work(name, before, mib, file=None):
    record = os.open("record", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(event, *more):
        words = name, os.getpid(), event, time.process_time(), *more
        os.write(record, " ".join(map(str, words)).encode() + b"\\n")

    def standstill():
        with open("/proc/thread-self/schedstat") as stat:
            return time.monotonic() - sum(map(int, stat.read().split()[:2])) / 1e9

    note("start")
    began, block = standstill(), bytes(2**20)
    for n in range(int(before)):
        hashlib.md5(block)
        if n % 8 == 0:
            note("works")
    blocks = []
    if file:
        blocks.append(os.read(os.open(file, os.O_RDONLY), int(mib) << 20))
    else:
        for n in range(int(mib)):
            blocks.append(bytes([n % 251]) * 2**20)
            hashlib.md5(blocks[-1])
            if n % 8 == 0:
                note("works")
    checksum = hashlib.md5()
    for block in blocks:
        checksum.update(block)
        note("works")
    note("done", checksum.hexdigest(), standstill() - began)

if __name__ == "__main__":
    work(*sys.argv[1:])
"""
NODE_WORK = """
const {appendFileSync} = require("fs"), {createHash} = require("crypto");
const [name, before, mib] = process.argv.slice(2), blocks = [], checksum = createHash("md5");
const note = (event, ...more) => appendFileSync(
  "record", [name, process.pid, event, process.cpuUsage().user / 1e6, ...more].join(" ") + "\\n");
const small = Buffer.alloc(2 ** 20), hash = (block) => createHash("md5").update(block).digest();
note("start");
for (let n = 0; n < before; n++) hash(small);
for (let n = 0; n < mib; n++) hash(blocks[n] = Buffer.alloc(2 ** 20, n % 251));
for (const block of blocks) checksum.update(block);
note("done", checksum.digest("hex"), 0);
"""
TESTS = """
import pytest
from work import work

@pytest.mark.parametrize("name", {names})
def test_it(name):
    work(name, {before}, {mib})
"""


class Scale(NamedTuple):
    tries: int  # Of the job that peaks late.
    repeats: int  # Of each other row.
    timings: int
    before: int  # The MiB that a script hashes before its peak.
    before_timed: int  # The same, in the rows that compare times.
    sample_seconds: float
    patience: float


FULL = Scale(
    tries=20, repeats=3, timings=9, before=300, before_timed=300, sample_seconds=0.005, patience=120
)
# Emulation slows Python's start ten times more than it slows hashing. With ten times as much to
# hash, that start has the weight that it has on a real machine.
SMALL = Scale(
    tries=2, repeats=1, timings=9, before=100, before_timed=3000, sample_seconds=0.25, patience=600
)


class Work(NamedTuple):
    files: dict[str, str]
    arguments: list[str]  # For yurt.
    capacity: int  # MiB.
    names: list[str]
    mib: int  # What each of them takes and sums up.
    has_data: bool = False


class Try(NamedTuple):
    fault: str | None  # Why it did not pass with the right results.
    seconds: float
    cpu_seconds: float  # Of yurt and the work together.
    restarts: int
    thrown_away: float  # CPU seconds of the starts that did not finish.
    useful: float
    standstill: float  # The longest that one neither ran nor waited for a core.
    holds: int
    peak: int  # MiB, without the yurt process. It is 0 if it was not sampled.
    said: str

    @property
    def is_clean(self) -> bool:
        return not (self.fault or self.restarts)

    @property
    def overhead(self) -> float:
        """CPU seconds, less the work's own, which vary by more than yurt adds."""
        return self.cpu_seconds - self.useful


class Finding(NamedTuple):
    text: str
    passes: bool | None  # None if it could not be judged.
    example: Try | None = None  # The try that best shows what went wrong.


def blocks(mib: int) -> Iterator[bytes]:
    return (bytes([n % 251]) * MIB for n in range(mib))


@cache
def checksum_of(mib: int) -> str:
    checksum = hashlib.md5()
    for block in blocks(mib):
        checksum.update(block)
    return checksum.hexdigest()


def anonymous_bytes(pid: int) -> int:
    with suppress(OSError):
        _, resident, shared = Path(f"/proc/{pid}/statm").read_text().split()[:3]
        return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")
    return 0


def descendants(pid: int) -> Iterator[int]:
    with suppress(OSError):
        for file in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, file.read_text().split()):
                yield child
                yield from descendants(child)


def bytes_below(pid: int, cgroup: Path | None) -> int:
    """The memory of all that a yurt has started, without page cache."""
    if not cgroup:
        return sum(map(anonymous_bytes, descendants(pid)))
    own = anonymous_bytes(pid)
    stat = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    return int(stat["total_rss"]) + int(stat["total_shmem"]) - max(own, anonymous_bytes(pid))


def cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def can_enclose() -> bool:
    """Under systemd on cgroup v2, yurt would leave an enclosing cgroup for a scope of its own."""
    return os.geteuid() == 0 and os.path.exists("/sys/fs/cgroup/memory/memory.stat")


def try_once(yurt: str, work: Work, scale: Scale, *, samples: bool) -> Try:
    """A first run, in a new folder with a new state folder."""
    with scratch() as folder, ExitStack() as stack:
        for name, text in {"work.py": WORK, "record": "", **work.files}.items():
            (folder / name).write_text(text)
        if work.has_data:
            with (folder / "data").open("wb") as data:
                data.writelines(blocks(work.mib))
        env = {name: value for name, value in os.environ.items() if not name.startswith("YURT_")}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        env |= {
            "YURT_STATE_DIR": str(folder / "state"),
            "YURT_CAPACITY_CPU": "2",
            "YURT_CAPACITY_MEMORY": f"{work.capacity}MiB",
            "npm_config_cache": str(folder / "npm"),
            "npm_config_update_notifier": "false",
        }
        sandbox = stack.enter_context(closing(limited(ENCLOSURE_MIB))) if can_enclose() else None
        verb, *rest = work.arguments
        command = [*(sandbox.prefix if sandbox else ()), yurt, verb, "--require-cgroups", *rest]
        output = stack.enter_context((folder / "output").open("wb"))
        began, cpu_before, peak = time.perf_counter(), cpu_of_children(), 0
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        stack.callback(os.close, ended := os.pidfd_open(process.pid))
        while process.poll() is None and time.perf_counter() < began + scale.patience:
            if samples:
                peak = max(peak, bytes_below(process.pid, sandbox and sandbox.cgroup("memory")))
            select.select([ended], [], [], scale.sample_seconds if samples else scale.patience)
        seconds, status = time.perf_counter() - began, process.returncode
        cpu_seconds = cpu_of_children() - cpu_before
        shown = subprocess.run([yurt, "show", "--json"], cwd=folder, env=env, capture_output=True)
        jobs = json.loads(shown.stdout or "{}").get("jobs", [])
        holds = sum(len(attempt.get("holds", ())) for job in jobs for attempt in job["attempts"])
        record = [line.split() for line in (folder / "record").read_text().splitlines()]
        said = (folder / "output").read_text(errors="replace")
    starts = Counter(name for name, _, event, *_ in record if event == "start")
    last = {(name, pid): (event, float(cpu), more) for name, pid, event, cpu, *more in record}
    results = {name: more for (name, _), (event, _, more) in last.items() if event == "done"}
    fault = None
    if status != 0:
        fault = "did not end" if status is None else f"exit {status}"
    elif any(results.get(name, [None])[0] != checksum_of(work.mib) for name in work.names):
        fault = "a wrong or missing result"
    return Try(
        fault=fault,
        seconds=seconds,
        cpu_seconds=cpu_seconds,
        restarts=starts.total() - len(starts),
        thrown_away=sum(cpu for event, cpu, _ in last.values() if event != "done"),
        useful=sum(cpu for event, cpu, _ in last.values() if event == "done"),
        standstill=max((float(more[1]) for more in results.values()), default=0),
        holds=holds,
        peak=-(-peak // MIB),
        said=said,
    )


# The work.


def script(name: str, before: int, mib: int, *file: str) -> str:
    return shlex.join([sys.executable, "-S", "work.py", name, str(before), str(mib), *file])


def run_of(keys: list[dict], peak: int, capacity: int, before: int, *file: str) -> Work:
    """A job for each set of keys."""
    mib, names = peak - INTERPRETER_MIB, [f"job{n}" for n in range(len(keys))]
    jobs = {
        name: own | {"run": script(name, before, mib, *file)}
        for name, own in zip(names, keys, strict=True)
    }
    files = {"yurt.yaml": json.dumps({"jobs": jobs}, indent=1)}
    return Work(files, ["run"], capacity, names, mib, has_data=bool(file))


def late(scale: Scale, *file: str) -> Work:
    return run_of([{"memory": "80MB", "memory_max": "1GB"}], 370, 2048, scale.before, *file)


def pair(scale: Scale) -> Work:
    return run_of([{"memory": "100MB", "memory_max": "500MB"}] * 2, 330, 520, scale.before)


def eight_auto(scale: Scale) -> Work:
    return run_of([{"cpu": 0.25}] * 8, 340, 2048, 2 * scale.before)


def fitting_jobs(scale: Scale) -> Work:
    return run_of([{"memory": "100MB"}, {}] * 4, 60, 2048, scale.before_timed)


def make(scale: Scale, peak: int = 150, capacity: int = 400) -> Work:
    names, mib = list("abcdef"), peak - INTERPRETER_MIB
    rules = [f"{name}:\n\t{script(name, scale.before, mib)}\n" for name in names]
    files = {"Makefile": f"all: {' '.join(names)}\n{''.join(rules)}"}
    return Work(files, ["build", "--", "make", "-j8"], capacity, names, mib)


def pytest(scale: Scale) -> Work:
    names, mib = list("abcdefgh"), 150
    tests = TESTS.format(names=names, before=scale.before // 3, mib=mib)
    command = [sys.executable, "-m", "pytest", "-q", "-n4"]
    return Work({"test_it.py": tests}, ["build", "--", *command], 450, names, mib)


def npm(scale: Scale) -> Work:
    names, mib = list("abcdef"), 140
    scripts = {name: f"node work.js {name} {scale.before} {mib}" for name in names}
    scripts["all"] = f"echo {' '.join(names)} | xargs -n1 -P6 npm run"
    files = {"work.js": NODE_WORK, "package.json": json.dumps({"scripts": scripts})}
    return Work(files, ["build", "--", "npm", "run", "all"], 600, names, mib)


# The requirements. Each judges one yurt's tries, and may compare them with the other's.


def share_thrown_away(tries: list[Try]) -> float:
    return sum(one.thrown_away for one in tries) / (sum(one.useful for one in tries) or 1)


def told(text: str, tries: list[Try]) -> str:
    """The text, with the faults."""
    faults = Counter(one.fault for one in tries if one.fault)
    return "; ".join([text, *(f"{fault} in {count}" for fault, count in faults.items())])


def worst(tries: list[Try]) -> Try:
    return max(tries, key=lambda one: (bool(one.fault), one.restarts, one.peak, one.holds))


def starts_once(tries: list[Try], share: float = 1) -> Finding:
    clean = sum(one.is_clean for one in tries)
    text = f"{clean} of {len(tries)} started once; {share_thrown_away(tries):.0%} thrown away"
    # A kill now and then is allowed, but a wrong result never is.
    passes = clean >= share * len(tries) and not any(one.fault for one in tries)
    return Finding(told(text, tries), passes, worst(tries))


def mostly_starts_once(work: Work, tries: list[Try], others: list[Try]) -> Finding:
    return starts_once(tries, SHARE_STARTING_ONCE)


def always_starts_once(work: Work, tries: list[Try], others: list[Try]) -> Finding:
    return starts_once(tries)


def loses_little(work: Work, tries: list[Try], others: list[Try]) -> Finding:
    share, restarts = share_thrown_away(tries), sum(one.restarts for one in tries)
    text = f"{share:.1%} thrown away, by {restarts} kills in {len(tries)} runs"
    passes = share <= MOST_THROWN_AWAY and not any(one.fault for one in tries)
    return Finding(told(text, tries), passes, worst(tries))


def stays_inside(work: Work, tries: list[Try], others: list[Try]) -> Finding:
    peak, restarts = max(one.peak for one in tries), sum(one.restarts for one in tries)
    text = f"peak {peak} of {work.capacity} MiB; {restarts or 'none'} run twice"
    passes = 0 < peak <= work.capacity and all(one.is_clean for one in tries)
    return Finding(told(text, tries), passes, worst(tries))


def is_no_slower(work: Work, tries: list[Try], others: list[Try]) -> Finding:
    """It compares neighbouring tries, since a shared machine's speed drifts by more than 3%."""
    holds, standstill = sum(one.holds for one in tries), max(one.standstill for one in tries)
    text = f"{holds or 'no'} holds; stood still for {standstill:.2f} s at most"
    passes = not holds and standstill < LONGEST_STANDSTILL and all(one.is_clean for one in tries)
    if not others:
        return Finding(told(text, tries), None if passes else False, worst(tries))
    pairs = list(zip(tries, others, strict=True))
    each = sorted(ours.seconds / theirs.seconds - 1 for ours, theirs in pairs)
    slower, spread = median(each), " ".join(f"{one:+.1%}" for one in each)
    cpu = median(ours.overhead - theirs.overhead for ours, theirs in pairs)
    text = f"{slower:+.1%} in time (the median of {spread}), {cpu:+.2f} s of CPU; {text}"
    return Finding(told(text, tries), passes and slower <= MOST_SLOWER, worst(tries))


class Row(NamedTuple):
    title: str
    work: Callable[[Scale], Work]
    judge: Callable[[Work, list[Try], list[Try]], Finding]
    count: str = "repeats"  # The field of the scale that says how often it is tried.
    needs: str | None = None  # A program or a Python module.


ROWS = {
    "late": Row(
        "A job of 80 MB, allowed 1 GB, that peaks late at 370 MiB: starts once in 19 of 20 tries",
        late,
        mostly_starts_once,
        "tries",
    ),
    "read": Row(
        "The same, with its peak in one read()",
        lambda scale: late(scale, "data"),
        mostly_starts_once,
        "tries",
    ),
    "pair": Row(
        "Two jobs of 100 MB that grow to 330 MiB, in 520 MiB: each starts once",
        pair,
        always_starts_once,
    ),
    "auto": Row(
        "Eight auto jobs that peak late together at 340 MiB, in 2 GiB: at most 3% thrown away",
        eight_auto,
        loses_little,
    ),
    "make": Row(
        "make -j8 over six scripts of 150 MiB: passes inside the capacity, with nothing run twice",
        make,
        stays_inside,
        needs="make",
    ),
    "pytest": Row(
        "pytest -n4 with eight tests that grow by 150 MiB: the same",
        pytest,
        stays_inside,
        needs="xdist",
    ),
    "npm": Row("Six npm scripts of 150 MiB at once: the same", npm, stays_inside, needs="npm"),
    "fits": Row(
        "Eight jobs that fit their sizes: at most 3% slower than the other yurt, and never held",
        fitting_jobs,
        is_no_slower,
        "timings",
    ),
    "fits-build": Row(
        "make -j8 over six scripts that fit: the same",
        lambda scale: make(scale._replace(before=scale.before_timed), 60, 2048),
        is_no_slower,
        "timings",
        needs="make",
    ),
}


def measure_row(name: str, yurts: dict[str, str], scale: Scale, *, explains: bool) -> bool:
    """Print the row. Return whether this yurt, which is the first, did not fail."""
    row = ROWS[name]
    print(f"{name}: {row.title}", flush=True)
    if row.needs and not (shutil.which(row.needs) or find_spec(row.needs)):
        print(f"  skipped, since {row.needs} is not installed", flush=True)
        return True
    work, samples = row.work(scale), row.judge is stays_inside
    tries: dict[str, list[Try]] = {label: [] for label in yurts}
    for number in range(getattr(scale, row.count)):
        for label in sorted(yurts, reverse=bool(number % 2)):  # In turns, to meet the same load.
            tries[label].append(try_once(yurts[label], work, scale, samples=samples))
    findings = {
        label: row.judge(work, own, tries.get("beside", []) if label == "this" else [])
        for label, own in tries.items()
    }
    for label, finding in findings.items():
        word = {True: "pass", False: "FAIL", None: "-"}[finding.passes]
        fastest = min(one.seconds for one in tries[label])
        print(f"  {label:<6}  {word:<4}  {fastest:5.2f} s  {finding.text}", flush=True)
    ours = findings["this"]
    if explains and ours.passes is False and ours.example:
        print(*(f"    > {line}" for line in ours.example.said.splitlines()[-40:]), sep="\n")
    return ours.passes is not False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--beside", metavar="PATH", help="another yurt program to measure")
    parser.add_argument("--small", action="store_true", help="few tries, for an emulated machine")
    parser.add_argument("--explain", action="store_true", help="show a failed row's worst output")
    asked = parser.parse_args()
    if unknown := [name for name in asked.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    yurts = {"this": YURT}
    if asked.beside:
        if not (program := shutil.which(asked.beside)):
            parser.error(f"{asked.beside} is not a program")
        yurts["beside"] = os.path.abspath(program)
    source = "an enclosing cgroup" if can_enclose() else "/proc"
    print(f"Memory is sampled from {source}. Each time is that of the fastest try.")
    if (load := os.getloadavg()[0]) > 1:
        print(f"The load average is {load:.1f}, so the times may say little.")
    scale = SMALL if asked.small else FULL
    passes = [measure_row(name, yurts, scale, explains=asked.explain) for name in asked.rows]
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
