"""kill -9 at seeded moments. YURT_TEST_KILLS is the number for the whole file."""

import os
import random
import sqlite3
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from tests.rigs import containers
from tests.rigs.needs import until
from tests.rigs.nomad import Cluster
from tests.rigs.pools import PoolWorkspace, holders
from tests.rigs.sandbox import Sandbox
from tests.rigs.workspace import await_file
from yurt.machine.sweep import pids_below

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CASES = 8
KILLS = -(-int(os.environ.get("YURT_TEST_KILLS", "24")) // CASES)
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Victim(PoolWorkspace):
    image = cluster = runtime = None

    def timed(self, *args):
        """How long the command takes when it is left alone."""
        began = time.monotonic()
        done = self.yurt(*args)
        assert done.returncode == 0, done.stderr
        return time.monotonic() - began

    def killed(self, seconds, *args):
        """Whether the command was still running at a random moment within that time."""
        process = self.start(*args, **QUIET)
        with suppress(subprocess.TimeoutExpired):
            process.wait(self.chance.uniform(0, seconds))
        process.kill()
        return process.wait() == -9

    def processes(self):
        """Those with this test's mark, which every job, member and helper inherits."""
        mark, found = f"HERE={self.path}\0".encode(), []
        for pid in pids_below(str(self.sandbox.cgroup("pids"))):
            with suppress(OSError):
                found += [pid] if mark in Path(f"/proc/{pid}/environ").read_bytes() else []
        return found

    def leftovers(self):
        cgroups = [Path(root).rglob("yurt-*") for root in self.sandbox.cgroups.values()]
        return [
            *self.processes(),
            *(folder for found in cgroups for folder in found),
            *(self.runtime.containers() if self.runtime else ()),
            *(self.cluster.jobs() if self.cluster else ()),
            *self.path.glob(".yurt-*"),
        ]

    def assert_clean(self):
        with suppress(AssertionError):
            until(lambda: not self.leftovers(), patience=20)
        assert self.leftovers() == []
        assert not (self / "clash").exists()
        with closing(sqlite3.connect(self.state / "yurt.db")) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.fixture(scope="module")
def cluster():
    with closing(Cluster(clients=2)) as cluster:
        yield cluster


@pytest.fixture
def work(request, tmp_path):
    with ExitStack() as stack:
        cluster = request.getfixturevalue("cluster") if request.param == "nomad" else None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # Short, for sockets.
        sandbox = cluster.sandbox if cluster else stack.enter_context(closing(Sandbox()))
        env = {"HERE": str(tmp_path / "work"), "YURT_GRACE": "2s"}
        work = Victim(tmp_path, prefix=sandbox.prefix, env=env | (cluster.env if cluster else {}))
        work.sandbox, work.cluster = sandbox, cluster
        work.chance = random.Random(request.node.name + os.environ.get("YURT_TEST_SEED", ""))
        if request.param in ("podman", "docker"):
            work.runtime = getattr(containers, request.param)(sandbox, folder)
            work.image, work.env = containers.IMAGE, work.env | work.runtime.env
        with closing(work):
            yield work


def successes(result):
    return {name: job for name, job in result.jobs.items() if job["status"] == "succeeded"}


@pytest.mark.parametrize("work", ["local", "nomad", "podman", "docker"], indirect=True)
def test_runs(work):
    keys = {"pass_env": ["HERE"], "memory": "64MB", "cpu": 0.5, "inputs": []}
    keys |= {"image": work.image} if work.image else {}
    trace = 'echo "$YURT_RUN $YURT_JOB $YURT_ATTEMPT" >>"$HERE/began"; '
    make = "(setsid sleep 3000 &); sleep 0.1; mkdir -p out; echo $YURT_RUN >out/$MATRIX_N"
    check = '[ "$(cat out/*)" = "$(yes $YURT_RUN | head -n 4)" ]'
    service = {key: keys[key] for key in keys.keys() & {"pass_env", "memory", "image"}}
    service |= {"run": "(setsid sleep 3000 &); sleep 3000", "ready": {"command": "sleep 0.2"}}
    jobs = {
        "make": {"matrix": {"n": [1, 2, 3, 4]}, "run": trace + make, "outputs": ["out"]},
        "check": {"needs": "make", "run": trace + check, "services": {"s": service}},
        "borrow": {"needs": ["check", "p"], "run": trace},
    }
    work.pools({name: keys | job for name, job in jobs.items()}, p=holders(count=1))
    seconds, kills = work.timed("run"), 0
    while kills < KILLS:
        command, stored = ["run"], {}
        previous = work.show().json["run"]
        while kills < KILLS and work.killed(seconds, *command):
            kills += 1
            if (now := work.show()).json["run"] != previous:
                assert stored.items() <= successes(now).items(), "a success was lost"
                command, stored = ["run", "--resume"], successes(now)
        result = work.run("--resume") if stored or command[1:] else work.run()
        assert result.code == 0, result
        assert stored.items() <= successes(result).items(), "a success was lost or repeated"
        began = Counter(tuple(line.split()) for line in work.lines("began"))
        assert max(began.values()) == 1
        for job in result.jobs:
            *earlier, last = result.outcomes(job)
            assert (set(earlier) <= {"lost"}, last) == (True, "ok"), result
            ran = [int(each[2]) for each in began if each[:2] == (result.json["run"], job)]
            assert max(ran) == len(earlier) + 1
            assert len(ran) == 1 or not work.cluster, "on Nomad, even a running job is taken up"
        work.assert_clean()


@pytest.mark.parametrize("work", ["local", "nomad"], indirect=True)
def test_pool_commands(work):
    work.pools(p=holders(count=2))
    seconds, kills, version = work.timed("pool", "up", "p"), 0, 1
    while kills < KILLS:
        command = work.chance.choice(["up p", "up p", "scale p 1", "scale p 3", "down p"])
        if work.chance.random() < 0.3:
            work.pools(p=holders(str(version := version + 1), count=2))
        kills += work.killed(1.5 * seconds, "pool", *command.split())
    work.pool("up", "p")
    work.pool("wait", "p")
    assert [(each["index"], each["current"]) for each in work.members("p")] == [(0, 1), (1, 1)]
    work.pool("down", "p")
    work.assert_clean()


@pytest.mark.parametrize("work", ["local", "nomad"], indirect=True)
def test_the_server(work):
    for version in range(KILLS):
        if not version or work.chance.random() < 0.5:
            work.pools(p=holders(str(version), count=(count := work.chance.randint(1, 3))))
        assert work.killed(4, "serve", "--listen=127.0.0.1:8000")
    server = work.serve(listen="127.0.0.1:8000")
    before = work.await_members("p", state=["ready"] * count, current=[True] * count)
    server.kill()
    assert work.members("p") == before
    work.pool("down", "p")
    work.assert_clean()


@pytest.mark.parametrize("work", ["local", "nomad"], indirect=True)
@pytest.mark.parametrize("command", [["run", "--resume"], ["run", "alone"]], ids=" ".join)
def test_a_run_that_is_killed_while_it_stops_its_pool(work, command):
    script = (
        f"""cd "$HERE"; trap 'echo >stopping; {await_file("go")}; exit' TERM; sleep 3000 & wait"""
    )
    jobs = {"a": {"needs": "p", "run": "true"}, "alone": {"run": "true"}}
    work.pools(jobs, p={"run": script, "pass_env": ["HERE"]})
    running = work.start("run", "a", "--grace=1m", **QUIET)
    work.read("stopping")
    running.kill()
    running.wait()
    (work / "go").touch()
    assert work.yurt(*command).returncode == 0
    assert work.members("p") == []
    work.assert_clean()
