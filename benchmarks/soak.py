#!/usr/bin/env python3
"""soak.py [MINUTES [SEED]]: pools on a real cluster, under seeded trouble. Needs root."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.rigs.soak import soaking


def main(minutes: str = "60", seed: str = "1") -> int:
    print(f"logs are kept in {(root := Path(tempfile.mkdtemp(prefix='soak-')))}", flush=True)
    with soaking(root, int(seed)) as soak:
        soak.run(60 * float(minutes))
        members = Counter(f"{name.partition('-')[0]} {what}" for _, name, what, *_ in soak.trail())
        faults = soak.faults()
    print(dict(soak.done), dict(members), *faults, f"{len(faults)} faults", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
