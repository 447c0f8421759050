#!/usr/bin/env python3
"""Runs a file, and lists its jobs by the memory that they needed: peaks.py ../first-run"""

import sys

import yurt

result = yurt.run(yurt.load(sys.argv[1]))
peaks = {job.name: job.attempts[-1].peak_bytes or 0 for job in result.jobs if job.attempts}
for name in sorted(peaks, key=peaks.__getitem__, reverse=True):
    print(f"{peaks[name] / 2**20:6.0f} MiB  {name}")
sys.exit(0 if result.ok else 1)
