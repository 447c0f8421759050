#!/usr/bin/env python3
"""What yurt adds to each job: no-op jobs with a memory limit, beside xargs in the same run."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_RATIO = 4.0
MOST_MIB = 100
YURT_RUN = [
    str(Path(sys.executable).with_name("yurt")),
    "run",
    "--capacity-cpu=2",
    "--require-cgroups",
]


def measure(command: list[str], folder: Path, stdin: bytes = b"") -> tuple[float, float]:
    """Seconds, and the largest process's peak in MiB."""
    env = os.environ | {"YURT_STATE_DIR": str(folder / "state")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with (folder / "output").open("wb") as output:
        began = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output
        )
        assert process.stdin
        with process.stdin:
            process.stdin.write(stdin)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    process.returncode = status
    if status:
        sys.exit((folder / "output").read_text()[-2000:])
    return seconds, usage.ru_maxrss / 1024


def main(jobs: int, rounds: int) -> int:
    xargs = ["xargs", "-P2", "-n1", "sh", "-c", "true"]
    ratios, peaks = [], []
    for number in range(rounds + 1):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            lines = (f'  job{index}: {{run: "true", memory: 50MB}}\n' for index in range(jobs))
            (folder / "yurt.yaml").write_text("jobs:\n" + "".join(lines))
            plain, _ = measure(xargs, folder, b"x\n" * jobs)
            ours, peak = measure(YURT_RUN, folder)
        if number:  # The first round warms the caches.
            ratios.append(ours / plain)
            peaks.append(peak)
            print(f"xargs {plain:.2f} s   yurt {ours:.2f} s   {ratios[-1]:.2f}x   {peak:.0f} MiB")
    ratio = statistics.median(ratios)
    print(f"{jobs} jobs: {ratio:.2f} times xargs (median), at most {max(peaks):.0f} MiB")
    return int(ratio > MOST_RATIO or max(peaks) > MOST_MIB)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=7)
    sys.exit(main(**vars(parser.parse_args())))
