#!/usr/bin/env python3
"""A real C++ build and its tests in little memory: examples/re2, beside the library's own Makefile.

Each build runs in a cgroup with that limit and no swap.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from measuring import limited, scratch

from tests.rigs.needs import ROOT
from tests.rigs.workspace import Result, Workspace
from yurt.base.kernel_files import read_counters

# The same tests as the example's, built with the same flags and run as they are linked.
MAKEFILE = "check: $(TESTS:=.ran)\n%.ran: %\n\t$<\n"
DEBIAN = {"PATH": "/usr/bin:/usr/sbin"}  # Its scripts need Debian's own python3.


def with_make(example: Path, mib: int, jobs: str) -> None:
    with scratch() as folder, closing(limited(mib)) as sandbox:
        source = shutil.copytree(example / "source", folder / "source")
        (source / "check.mk").write_text(MAKEFILE)
        command = ["make", jobs, "-fMakefile", "-fcheck.mk", "REBUILD_TABLES=1", "check"]
        began = time.perf_counter()
        try:
            done = sandbox.run(
                *command, cwd=source, env=DEBIAN, check=False, timeout=600, errors="replace"
            )
            ending = "failed" if done.returncode else "succeeded"
        except subprocess.TimeoutExpired:
            ending = "was still thrashing"
        seconds = time.perf_counter() - began
        kills = read_counters(f"{sandbox.cgroup('memory')}/memory.oom_control")["oom_kill"]
    print(f"make {jobs}: {ending} after {seconds:.0f} s; {kills} killed for memory", flush=True)


def with_yurt(example: Path, where: str, prefix: list[str], env: dict[str, str]) -> list[float]:
    """The seconds of a first run and of a second. Exits if one fails."""
    times = []
    with scratch() as folder:
        work = Workspace(folder, prefix=prefix, env=env)
        for name in ("first", "second"):
            shutil.rmtree(work.path)
            shutil.copytree(example, work.path)
            began = time.perf_counter()
            with (folder / "progress").open("w") as progress:
                running = work.start("run", "--json", stderr=progress)
                running.stdout = running.communicate()[0]
            seconds = time.perf_counter() - began
            result = Result(running)
            times.append(seconds)
            again = [each for job in result.jobs for each in result.outcomes(job) if each != "ok"]
            print(
                f"yurt {where}, {name} run: {result.json['status']} after {seconds:.0f} s; "
                f"{len(again)} retried {sorted(set(again))}",
                flush=True,
            )
            if result.code:
                sys.exit((folder / "progress").read_text()[-2000:])
    return times


@contextmanager
def fetched() -> Iterator[Path]:
    with scratch() as folder:
        example = shutil.copytree(ROOT / "examples/re2", folder / "re2")
        if not (example / "source").exists():
            subprocess.run(["./fetch"], cwd=example, check=True)
        yield example


def main(mib: int) -> None:
    with fetched() as example:
        for jobs in ("-j", "-j2", "-j1"):
            with_make(example, mib, jobs)
        with closing(limited(mib)) as sandbox:
            with_yurt(example, "locally", sandbox.prefix, {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=320)
    main(parser.parse_args().mib)
