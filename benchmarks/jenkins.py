#!/usr/bin/env python3
"""How soon twenty builds that are queued at once all have a worker submitted, on each engine."""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.ci.jenkins.conftest import Site
from tests.rigs.needs import until
from tests.rigs.nomad import Cluster

BUILDS, MOST_SECONDS = 20, 2.0


def measure(site: Site) -> float:
    site.configure()
    site.serve()
    until(site.jenkins.notices)
    began = time.perf_counter()
    for _ in range(BUILDS):
        site.jenkins.build("many", "yurt,worker=host", "sleep 60")
    until(lambda: len(site.workers()) == BUILDS)
    return time.perf_counter() - began


def main() -> int:
    slowest = 0.0
    for engine in ("local", "nomad"):
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            closing(Cluster()) as cluster,
        ):
            on_nomad = (cluster.env, cluster) if engine == "nomad" else ({},)
            with closing(Site(Path(folder), cluster.sandbox, *on_nomad)) as site:
                slowest = max(slowest, seconds := measure(site))
        print(f"{engine}: all {BUILDS} submitted {seconds:.2f} s after the first was queued")
    return int(slowest > MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
