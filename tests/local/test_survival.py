"""yurt under faults of its own."""

import random
import sqlite3
import subprocess
from contextlib import closing, suppress

import pytest

import yurt
from tests.rigs.needs import until


@pytest.mark.slow
def test_killed_at_random_moments_it_repeats_nothing_that_it_stored(work):
    step = 'echo "$YURT_JOB $YURT_ATTEMPT" >>trail; sleep 0.02'
    work.jobs(a={"matrix": {"n": list(range(120))}, "run": step}, b={"needs": "a", "run": step})
    chance, running = random.Random(0), work.start("run", stderr=subprocess.DEVNULL)
    work.read("trail")
    for _ in range(15):
        with suppress(subprocess.TimeoutExpired):
            running.wait(chance.uniform(0, 0.5))
        running.kill()
        running.wait()
        running = work.start("run", "--resume", stderr=subprocess.DEVNULL)
    assert running.wait() == 0
    result = work.show()
    assert all(
        result.outcomes(job)[:-1] == ["lost"] * (len(result.outcomes(job)) - 1)
        for job in result.jobs
    )
    assert any(len(result.outcomes(job)) > 1 for job in result.jobs)
    stored = {f"{job} {number}" for job in result.jobs for number in result.each(job, "number")}
    assert len(trail := work.lines("trail")) == len(set(trail))
    assert set(trail) <= stored
    until(lambda: subprocess.run(["pgrep", "-f", str(work.state)], capture_output=True).returncode)
    with closing(sqlite3.connect(work.state / "yurt.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert db.execute("SELECT * FROM ledger").fetchall() == []


def test_a_full_disk_gets_a_message_and_loses_nothing(work, sandbox):
    work.prefix = sandbox.prefix
    work.state.mkdir()
    sandbox.run("mount", "-t", "tmpfs", "-o", "size=2m", "state", work.state)
    fill = f"[ $YURT_ATTEMPT = 2 ] || cat /dev/zero >{work.state}/ballast || true"
    work.jobs(
        first={"run": "echo >>trail"}, fills={"needs": "first", "memory": "50MB", "run": fill}
    )
    failed = work.yurt("run")
    assert (failed.returncode, "disk is full" in failed.stderr) == (3, True), failed.stderr
    sandbox.run("rm", work.state / "ballast")
    assert work.run("--resume").code == 0
    assert work.lines("trail") == [""]


def test_more_jobs_at_once_than_the_soft_limit_on_open_files_allows(work, cgroups):
    work.prefix = ["sh", "-c", 'ulimit -Sn 128; exec "$@"', "sh"]
    work.jobs(a={"matrix": {"n": list(range(100))}, "cpu": 0.01, "memory": "8MB", "run": "true"})
    assert work.run().code == 0


def test_on_a_kernel_without_pidfds(work, monkeypatch):
    monkeypatch.delattr("os.pidfd_open")
    work.jobs(a={"run": "sleep 0.05; exit 3"})
    assert yurt.run(yurt.load(work.path), state_dir=work.state).job("a").attempts[0].exit_code == 3
