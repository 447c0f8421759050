"""Twenty runs, execs and pools in a small capacity, with their real memory watched from outside."""

import json
import os
import random
import threading
from contextlib import suppress
from pathlib import Path

from tests.rigs.workspace import MIB, hog

CAPACITY = 400
ENV = {"YURT_CAPACITY_MEMORY": f"{CAPACITY}MB", "YURT_CAPACITY_CPU": "4"}


def commands(work, seed):
    """Writes the files that they need."""
    chance, found = random.Random(seed), []
    for number in range(20):
        size = chance.choice([20, 60, 120, 200])
        script = hog(size, "sleep 0.5")
        keys = chance.choice([{}, {}, {"memory": f"{size + 20}MB"}]) | {"cpu": 0.5}
        jobs = {
            "first": {"run": script, **keys},
            "second": {"needs": "first", "run": script, **keys},
        }
        file = {"project": f"p{number}", "jobs": jobs}
        if number % 2:
            flags = f"--memory={keys.get('memory', 'auto')} --memory-max={CAPACITY}MB --cpu=0.5"
            found.append(f"yurt exec {flags} -- sh -c '{script}'")
            continue
        if number % 8 == 2:
            file["pools"] = {
                "db": {"memory": "30MB", "timeout": "20m", "run": hog(20, "sleep 3000")}
            }
            jobs["first"]["needs"] = "db"
        (work / f"{number}.yaml").write_text(json.dumps(file))
        found.append(f"yurt run -f {number}.yaml")
    return found


def script(lines):
    """Runs them at once, and fails if any does. Prints what those said, and all warnings."""
    starts = "".join(f'run {line} & pids="$pids $!"\n' for line in lines)
    return f"""
        run() {{
            said=$("$@" 2>&1) || {{ printf 'status %s of: %s\\n%s\\n' $? "$*" "$said"; return 1; }}
            echo "$said" | grep 'best effort' || :
        }}
        pids=; {starts} failed=0
        for pid in $pids; do wait "$pid" || failed=1; done; exit $failed
    """


class MemoryWatch(threading.Thread):
    """The most that the `dd` processes of one workspace have held at once."""

    def __init__(self, work, every=0.02):
        super().__init__(daemon=True)
        self.mebibytes, self._work, self._every = 0, work, every
        self._is_over = threading.Event()
        self._others = set(os.listdir("/proc"))  # Reading them all would keep a guest's CPU busy.

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self.join()

    def run(self):
        while not self._is_over.wait(self._every):
            hogs = [pid for pid in set(os.listdir("/proc")) - self._others if self._is_ours(pid)]
            # Twice, since one may end and another grow while they are read in turn.
            sizes = zip(*([_anonymous(each) for each in hogs] for _ in range(2)), strict=True)
            self.mebibytes = max(self.mebibytes, sum(map(min, sizes)) // MIB)

    def _is_ours(self, pid):
        with suppress(OSError):
            is_dd = os.readlink(f"/proc/{pid}/exe").endswith("/dd")
            return is_dd and os.readlink(f"/proc/{pid}/cwd") == str(self._work.path)
        return False


def _anonymous(pid):
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_text()
        return 1024 * int(status.partition("RssAnon:")[2].split()[0])
    return 0
