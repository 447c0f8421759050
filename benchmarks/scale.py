#!/usr/bin/env python3
"""Whether yurt holds up under many jobs, huge logs, a long history, and files past its limits."""

import argparse
import shutil
import sqlite3
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

from measuring import YURT, YURT_RUN, measure, scratch, verdict

MANY = 100_000
MOST_GROWTH, MOST_MIB, MOST_LOG_MIB = 1.5, 500, 5
MOST_REFUSAL_SECONDS, MOST_REFUSAL_MIB = 2, 200
KEYS = 'run: "true", memory: 50MB'


def jobs_of(shape: str, count: int) -> str:
    if shape == "matrix":
        axes = f"a: {list(range(100))}, b: {list(range(count // 100))}"
        return f"  m: {{{KEYS}, matrix: {{{axes}}}}}\n"
    return "".join(
        f"  j{index}: {{{KEYS}{f', needs: j{index - 1}' if shape == 'chain' and index else ''}}}\n"
        for index in range(count)
    )


def many_jobs(shape: str) -> bool:
    costs = []
    with scratch() as root:
        for count in (MANY // 10, MANY):
            (folder := root / str(count)).mkdir()
            (folder / "yurt.yaml").write_text("jobs:\n" + jobs_of(shape, count))
            seconds, mib = measure(YURT_RUN, folder)
            costs.append(1000 * seconds / count)
    text = f"{shape}: {costs[0]:.2f} ms a job at {MANY // 10}, {costs[1]:.2f} ms at {MANY}"
    is_within = costs[1] <= MOST_GROWTH * costs[0] and mib <= MOST_MIB
    return verdict(f"{text}; {mib:.0f} MiB", is_within=is_within)


def huge_logs() -> bool:
    """Each job fails, so that the summary and the reports read its log too."""
    scripts = {
        "nothing": "true",
        "5 GiB of lines": "yes 'a line of some length' | head -c 5G",
        "one line of 5 GiB": "tr '\\0' x </dev/zero | head -c 5G",
    }
    peaks, results = [], []
    for name, script in scripts.items():
        with scratch() as folder:
            (folder / "yurt.yaml").write_text(f"jobs:\n  a:\n    run: {script}; exit 1\n")
            run = measure([*YURT_RUN, "--junit=junit", "--report=report"], folder, status=1)
            logs = measure(["sh", "-c", '"$0" logs a | wc -c', YURT], folder)
            size = int((folder / "output").read_text())
        peaks.append(max(run.mib, logs.mib))
        is_within = peaks[-1] <= peaks[0] + MOST_LOG_MIB and size in (0, 5 << 30)
        text = f"a job that prints {name}: {size} bytes kept, {peaks[-1]:.0f} MiB"
        results.append(verdict(text, is_within=is_within))
    return all(results)


def copy_first_run(state: Path, times: int) -> None:
    """The rows of a real run with one job, again and again."""
    with closing(sqlite3.connect(state / "yurt.db")) as db, db:
        for table, keys in (("runs", ["id"]), ("jobs", ["id", "run"]), ("attempts", ["job"])):
            db.row_factory = sqlite3.Row
            row = dict(db.execute(f"SELECT * FROM {table}").fetchone())
            db.executemany(
                f"INSERT INTO {table} VALUES ({', '.join(f':{name}' for name in row)})",
                (row | dict.fromkeys(keys, number) for number in range(2, times + 1)),
            )


def long_history() -> bool:
    commands = ["run", "runs", "runs --all", "show", "logs a", "sizes", "exec -- true"]
    results = []
    with scratch() as root:
        short, long = folders = [root / "short", root / "long"]
        for folder in folders:
            folder.mkdir()
            (folder / "yurt.yaml").write_text(f"jobs:\n  a: {{{KEYS}}}\n")
            measure(YURT_RUN, folder)
        copy_first_run(long / "state", MANY)
        for command in commands:
            rounds = [[measure([YURT, *command.split()], each) for each in folders] for _ in "123"]
            few, many = (min(column).seconds for column in zip(*rounds, strict=True))
            text = f"yurt {command} with {MANY} runs stored: {many:.2f} s, {many / few:.2f} times"
            results.append(verdict(text, is_within=many <= MOST_GROWTH * few))
        shutil.rmtree(short)
        seconds, mib = measure([YURT, "gc"], long)
        print(f"yurt gc, removing them: {seconds:.1f} s, {mib:.0f} MiB")
    return all(results)


def past_the_limits() -> bool:
    tens = f"x-ten: &ten {list(range(10))}\n"
    axes = ", ".join(f"k{number}: *ten" for number in range(5))
    files = {
        "size": "#" * (33 << 20),
        "nesting": "x-a: " + "[" * (30 << 20),
        "aliases": "x-0: &a0 [x]\n"
        + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
        "placeholders": "vars:\n  v0: x\n"
        + "".join(f"  v{n + 1}: " + f"${{{{ vars.v{n} }}}}" * 2 + "\n" for n in range(60)),
        "one matrix": f"{tens}jobs:\n  a: {{run: x, matrix: {{{axes}, last: *ten}}}}\n",
        "all matrices": f"{tens}jobs:\n"
        + "".join(f"  a{n}: {{run: x, matrix: {{{axes}}}}}\n" for n in range(100)),
    }
    results = []
    with scratch() as folder:
        for limit, text in files.items():
            (folder / "yurt.yaml").write_text(text)
            seconds, mib = measure([YURT, "check"], folder, status=2)
            is_within = seconds < MOST_REFUSAL_SECONDS and mib < MOST_REFUSAL_MIB
            said = f"past the limit on {limit}: refused in {seconds:.2f} s, {mib:.0f} MiB"
            results.append(verdict(said, is_within=is_within))
    return all(results)


PARTS = {
    **{shape: partial(many_jobs, shape) for shape in ("wide", "chain", "matrix")},
    "logs": huge_logs,
    "history": long_history,
    "limits": past_the_limits,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    sys.exit(not all([PARTS[part]() for part in parser.parse_args().parts]))  # noqa: C419
