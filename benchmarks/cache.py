#!/usr/bin/env python3
"""A run of cached jobs with nothing to do, beside as many empty jobs and make, in the same run."""

import argparse
import sys
from pathlib import Path
from statistics import median

from measuring import YURT_RUN, measure, scratch, verdict
from speed import JOBS, write_jobs

FILES_EACH = 10


def write_cached(folder: Path) -> None:
    """Each job joins the files of a folder of its own."""
    jobs, rules = ["jobs:"], [f"all: {' '.join(f'made/{number}' for number in range(JOBS))}"]
    for number in range(JOBS):
        (folder / f"in/{number}").mkdir(parents=True)
        for index in range(FILES_EACH):
            (folder / f"in/{number}/{index}.txt").write_text(f"{number} {index}\n" * 200)
        keys = f"inputs: [in/{number}], outputs: [out/{number}], cache: true, memory: 50MB"
        jobs.append(f'  job{number}: {{run: "cat in/{number}/* >out/{number}", {keys}}}')
        rules.append(f"made/{number}: $(wildcard in/{number}/*)\n\tcat $^ >$@")
    (folder / "yurt.yaml").write_text("\n".join(jobs) + "\n")
    (folder / "Makefile").write_text("\n".join(rules) + "\n")
    for name in ("out", "made"):
        (folder / name).mkdir()


def nothing_to_do(rounds: int) -> bool:
    times = []
    with scratch() as cached, scratch() as empty:
        write_cached(cached)
        write_jobs(empty, JOBS)
        runs = [(YURT_RUN, empty), (["make", "--no-builtin-rules"], cached), (YURT_RUN, cached)]
        for number in range(rounds + 1):
            seconds = [measure(*each).seconds for each in runs]
            if number:  # The first does the work.
                assert f"({JOBS} cached)" in (cached / "output").read_text()
                times.append(seconds)
    ratios = [hits / running for running, _, hits in times]
    running, make, hits = map(median, zip(*times, strict=True))
    return verdict(
        f"{JOBS} cached jobs over {JOBS * FILES_EACH} files: {median(ratios):.2f} times {JOBS} "
        f"empty jobs ({min(ratios):.2f} to {max(ratios):.2f}); {hits:.2f} s, against "
        f"{running:.2f} s, and make -r's {make:.2f} s",
        is_within=median(ratios) <= 1,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    sys.exit(not nothing_to_do(parser.parse_args().rounds))
