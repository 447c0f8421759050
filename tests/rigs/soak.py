"""Two pools on a real cluster, under seeded drains, lost nodes, rollouts, load and restarts.

The members themselves record what is done to them, so the verdict does not rest on yurt's word.
"""

import json
import math
import random
import signal
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager

from tests.rigs.needs import need_programs, until
from tests.rigs.nomad import Cluster
from tests.rigs.pools import PoolWorkspace

NODES = (1, 2, 3)
MOST_WORKERS, REST_EVERY = 4, 300

_MEMBER = """
note() { echo "$(date +%s.%3N) $YURT_NAME $*" >>"$RECORDS/trail"; }
nap() { sleep "$1" 9>&- & wait $!; }
exec 9>"$RECORDS/$YURT_NAME.lock"
flock -w 0.2 9 || note clash
note start
"""
_DB = """
others() {
    for index in 0 1 2; do
        [ $index = "$YURT_INDEX" ] || flock -n "$RECORDS/db-$index.lock" true || echo
    done | wc -l
}
trap 'note stop "$(others)"; exit' TERM
while :; do nap 3000; done
"""
_WORKER = """
state=idle
trap 'note stop $state; exit' TERM
while :; do
    : >"$YURT_BUSY_FILE"
    [ -e "$YURT_DRAIN_FILE" ] || { state=busy; nap $((2 + YURT_INDEX)); state=idle; }
    rm "$YURT_BUSY_FILE"
    nap 1
done
"""


class Soak:
    def __init__(self, cluster, work, seed):
        self.cluster, self.work, self.chance = cluster, work, random.Random(seed)
        self.records = work.root / "records"
        self.records.mkdir()
        self.done, self.losses = Counter(), []
        self.drained, self.lost, self.versions = set(), set(), Counter()
        self.server = None
        (work / "db").write_text(_MEMBER + _DB)
        (work / "worker").write_text(_MEMBER + _WORKER)
        self._start_prometheus()
        self.change_load()
        self._write_file()
        self.restart_server()

    def run(self, seconds):
        events = [self.drain, self.lose_node, self.roll_out, self.change_load, self.restart_server]
        self.rest()
        began = rested = time.monotonic()
        while time.monotonic() - began < seconds:
            # Every kind once in each round, so that even a short soak has them all.
            for event in self.chance.sample([*events, self.heal], len(events) + 1):
                event()
                self.done[event.__name__] += 1
                time.sleep(self.chance.uniform(1, 7))
            if time.monotonic() - rested > REST_EVERY:
                self.rest()
                rested = time.monotonic()
        self.rest()

    def drain(self):
        if node := self._spare_node():
            self.drained.add(node)
            self.cluster.drain(f"client{node}")

    def lose_node(self):
        if node := self._spare_node():
            self.lost.add(node)
            self.losses.append(time.time())
            self.cluster.machine(f"client{node}").kill_all()

    def heal(self):
        for node in sorted(self.lost):
            until(lambda name=f"client{node}": name not in self.cluster.ready_nodes(), "a loss")
            self.cluster.start_client(node)
        for node in sorted(self.drained):
            self.cluster.drain(f"client{node}", None)
        self.lost, self.drained = set(), set()

    def roll_out(self):
        self.versions[self.chance.choice(["db", "worker"])] += 1
        self._write_file()

    def change_load(self):
        self.load = self.chance.randint(1, MOST_WORKERS)
        (draft := self.records / "draft").write_text(f"backlog {self.load}\n")
        draft.replace(self.records / "load.txt")

    def restart_server(self):
        if self.server:
            self.server.send_signal(self.chance.choice([signal.SIGKILL, signal.SIGTERM]))
            self.server.wait()
        self.server = self.work.serve(
            "--autoscaler-evaluation-interval=2",
            "--metric-provider-prometheus-addr=http://127.0.0.1:9090",
        )

    def rest(self):
        """Each pool must come to its right count, and have nothing else left in Nomad."""
        self.heal()
        for name, count in (("db", 3), ("worker", self.load)):
            self.work.await_members(
                name, patience=240, state=["ready"] * count, current=[True] * count
            )
        until(lambda: len(self.cluster.jobs()) == 3 + self.load, "old generations to go")
        self.done["rest"] += 1

    def trail(self):
        return [line.split() for line in (self.records / "trail").read_text().splitlines()]

    def faults(self):
        logs = "".join(log.read_text() for log in self.work.root.glob("serve-*.log"))
        # Every update here is sound.
        found = [line for line in logs.splitlines() if "was rolled back" in line]
        for at, name, *what in self.trail():
            if what == ["clash"]:
                found.append(f"{at}: {name} had two holders")
            elif what == ["stop", "busy"]:
                found.append(f"{at}: {name} was stopped while busy")
            elif what in (["stop", "0"], ["stop", "1"]):
                lag = min((float(at) - loss for loss in self.losses), key=abs, default=math.inf)
                found.append(f"{at}: the stop of {name} broke the quorum, {lag:+.2f} s from a loss")
        return found

    def _spare_node(self):
        well = sorted(set(NODES) - self.drained - self.lost)
        return self.chance.choice(well) if len(well) > 1 else None

    def _write_file(self):
        def pool(name, **keys):
            env = {"RECORDS": str(self.records), "VERSION": str(self.versions[name])}
            return {"run": f"exec sh {name}", "memory": "32MB", "env": env, **keys}

        scale = {"max": MOST_WORKERS, "cooldown": "2s", "stabilization": "2s"}
        self.work.pools(
            db=pool("db", count=3, quorum=2, one_per_node=True),
            worker=pool("worker", scale=scale | {"demand": {"query": "sum(backlog)"}}),
        )

    def _start_prometheus(self):
        target = {"metrics_path": "/load.txt", "static_configs": [{"targets": ["127.0.0.1:9001"]}]}
        config = {
            "global": {"scrape_interval": "1s"},
            "scrape_configs": [{"job_name": "load", **target}],
        }
        (self.records / "prometheus.yml").write_text(json.dumps(config))
        start, log = self.cluster.sandbox.start, self.records / "daemons.log"
        start(sys.executable, "-m", "http.server", "-b127.0.0.1", 9001, log=log)
        start(
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:9090",
            log=log,
        )


@contextmanager
def soaking(root, seed):
    need_programs("prometheus", "flock")
    with (
        closing(Cluster(clients=len(NODES))) as cluster,
        closing(PoolWorkspace(root, prefix=cluster.sandbox.prefix, env=cluster.env)) as work,
    ):
        yield Soak(cluster, work, seed)
