#!/usr/bin/env python3
"""Whether the time for each job, and yurt's memory, hold up from 10,000 jobs to 100,000."""

import argparse
import sys
import tempfile
from pathlib import Path

from overhead import YURT_RUN, measure

MOST_GROWTH, MOST_MIB = 1.5, 500
KEYS = 'run: "true", memory: 50MB'


def jobs_of(shape: str, count: int) -> str:
    if shape == "matrix":
        return (
            f"  m: {{{KEYS}, matrix: {{a: {list(range(100))}, b: {list(range(count // 100))}}}}}\n"
        )
    needs = [
        f", needs: j{index - 1}" if shape == "chain" and index else "" for index in range(count)
    ]
    return "".join(f"  j{index}: {{{KEYS}{need}}}\n" for index, need in enumerate(needs))


def main(shapes: list[str], most: int) -> int:
    is_within = True
    for shape in shapes:
        costs = []
        for count in (most // 10, most):
            with tempfile.TemporaryDirectory() as name:
                Path(name, "yurt.yaml").write_text("jobs:\n" + jobs_of(shape, count))
                seconds, peak = measure(YURT_RUN, Path(name))
            costs.append(seconds / count)
            print(
                f"{shape}, {count} jobs: {1000 * costs[-1]:.2f} ms each, {peak:.0f} MiB", flush=True
            )
        is_within &= costs[1] / costs[0] <= MOST_GROWTH and peak <= MOST_MIB
    return int(not is_within)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["wide", "chain", "matrix"])
    parser.add_argument("--most", type=int, default=100_000)
    sys.exit(main(**vars(parser.parse_args())))
