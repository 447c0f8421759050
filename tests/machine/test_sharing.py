"""Packing, with real processes."""

import itertools
import json
import os
import re
import signal
import subprocess
import tempfile

import pytest

from tests.rigs.needs import until
from tests.rigs.workspace import MIB, YURT, Workspace, hog, is_alive, spike
from yurt.base.procfs import is_stopped
from yurt.store.locks import writer_of

pytestmark = pytest.mark.slow

TRACED = 'echo "+$YURT_JOB" >>trail; sleep 0.2; echo "-$YURT_JOB" >>trail'


def most_at_once(lines):
    return max(itertools.accumulate(1 if line[0] == "+" else -1 for line in lines))


def test_the_longest_chain_goes_first(work):
    note = {"run": "echo $YURT_JOB >>trail"}
    work.jobs(lone=note, a=note, b={**note, "needs": "a"}, c={**note, "needs": "b"})
    work.run("--capacity-cpu=1")
    assert work.lines("trail")[:2] == ["a", "b"]


@pytest.mark.kernel
def test_a_yurt_inside_a_job_divides_that_jobs_share(work, cgroups):
    inner = Workspace(work.root, "work/inner")
    inner.jobs(
        a={"matrix": {"n": [1, 2]}, "memory": "200MB", "run": TRACED},
        b={"memory": "20MB", "grow": False, "run": spike(30)},
    )
    work.jobs(outer={"cpu": 2, "memory": "300MB", "run": f"cd inner; {YURT} run --require-cgroups"})
    result = work.run()
    assert result.outcomes("outer") == ["ok"], result.log("outer")
    assert "b: out of memory at 20 MiB" in result.log("outer")
    assert most_at_once(inner.lines("trail")) == 1


def test_capacity_is_what_the_process_may_really_use(work, sandbox):
    work.prefix = sandbox.prefix
    del work.env["YURT_CAPACITY_CPU"]
    (sandbox.cgroup("memory") / "memory.limit_in_bytes").write_text("700M")
    (sandbox.cgroup("cpu") / "cpu.cfs_quota_us").write_text("150000")
    report = work.yurt("doctor")
    assert "1.5 CPU and 700 MiB" in report.stdout
    assert "reported as out of memory" in report.stdout
    assert report.returncode == 0


def top(work):
    return json.loads(work.yurt("top", "--json").stdout)


def test_top_shows_who_holds_and_who_waits_and_a_dead_process_frees_its_share(work):
    work.env["YURT_CAPACITY_MEMORY"] = "1000MB"
    holder = work.start("exec", "--name=link", "--memory=800MB", "--", "sh", "-c", "echo >up; sleep 3000")  # fmt: skip
    work.read("up")
    work.jobs(a={"matrix": {"n": [1, 2]}, "memory": "500MB", "run": "true"})
    running = work.start("run")
    machine = until(lambda: (seen := top(work))["waiting"] and seen)
    (holding,), (waiting,) = machine["holders"], machine["waiting"]
    assert machine["free"] == {"cpu": 1, "memory_bytes": 200 * MIB}
    assert [holding[key] for key in ("name", "kind", "run", "pid")] == ["link", "exec", "1", holder.pid]  # fmt: skip
    assert (waiting["name"], waiting["behind"]) == ("a[n=1]", 1)
    assert "link (run 1) 800 MiB" in waiting["reason"]
    assert re.search(r"a\[n=1\] and 1 more +run 2 ", work.yurt("top").stdout)
    why = "waits for 500 MiB of memory; 200 MiB is free, and other yurt processes hold 800 MiB"
    until(lambda: why in work.yurt("show").stdout, "the reason")
    holder.kill()
    assert work.finish(running).returncode == 0
    assert top(work)["holders"] == []


def test_a_pipeline_finishes_but_commands_that_only_share_a_pipe_take_turns(work):
    work.env |= {"YURT_CAPACITY_CPU": "1", "YURT_CAPACITY_MEMORY": "300MB"}
    pipeline = "yurt exec -- seq 500000 | tac | yurt exec -- cat | cat | yurt exec -- wc -l"
    # Well within the time after which the CPU of any idle job is lent.
    assert work.shell(f"{pipeline} >count", timeout=25).returncode == 0
    assert work.read("count") == "500000\n"
    numbers = "<(yurt exec -- seq 100000)"
    assert work.shell(f"yurt exec -- diff {numbers} {numbers}", timeout=25).returncode == 0
    work.shell(
        f"yes | {{ for n in 1 2 3; do yurt exec -- sh -c '{TRACED}' <&0 & done; wait; }} | cat"
    )
    assert most_at_once(work.lines("trail")) == 1


@pytest.mark.parametrize("where", ["cgroups", "hiding_cgroups"])
def test_a_nested_yurt_finds_its_share_whatever_the_environment_says(work, where, request):
    work.prefix = request.getfixturevalue(where) or []
    scrubbed = f"env -i YURT_STATE_DIR={work.state} YURT_CAPACITY_CPU=64 {YURT}"
    for command in ("exec -- /bin/true", "top --json --capacity-memory=9GB >top"):
        done = work.shell(f"yurt exec --cpu 2 --memory 300MB -- {scrubbed} {command}", timeout=25)
        assert done.returncode == 0, done.stdout
    assert json.loads(work.read("top"))["capacity"] == {"cpu": 2, "memory_bytes": 300 * MIB}


@pytest.mark.kernel
def test_nested_auto_jobs_take_turns_and_the_outer_job_lives(work, cgroups):
    inner = f"{YURT} exec --memory-max 600MB -- sh -c '{hog(400, 'sleep 1')}'"
    work.jobs(outer={"cpu": 2, "memory": "600MB", "run": f"{inner} & {inner}; wait $!"})
    result = work.run()
    assert result.outcomes("outer") == ["ok"], result.log("outer")


def test_a_pipeline_that_does_not_fit_says_so(work):
    flags = ("exec", "--capacity-memory=500MB", "--memory=300MB", "--")
    first = work.start(*flags, "yes")
    first.stdout.readline()
    second = work.start(*flags, "cat", stdin=first.stdout)
    assert "which no job will free while its pipeline waits" in second.stderr.readline()


def test_nested_yurts_leave_room_for_themselves(work, cgroups):
    inner = f"{YURT} exec --memory 100MB --cpu 0.1 -- sh -c '{hog(90, 'sleep 0.5')}'"
    script = f"for n in 1 2 3 4 5 6; do {inner} & done; wait"
    work.jobs(outer={"cpu": 2, "memory": "350MB", "run": script})
    assert work.run().outcomes("outer") == ["ok"]


def test_a_pool_is_not_starved_by_its_run_and_does_not_block_a_job_that_needs_every_core(work):
    file = {
        "pools": {"db": {"memory": "20MB", "run": "sleep 3000"}},
        "jobs": {
            "unit": {"matrix": {"n": list(range(40))}, "run": "echo unit >>trail; [ -e seeded ] || sleep 1.5"},
            "seed": {"needs": "db", "run": "echo seed >>trail; touch seeded"},
            "build": {"needs": "seed", "cpu": 2, "run": "true"},
            "test": {"needs": ["build", "db"], "cpu": 2, "run": "true"},
        },
    }  # fmt: skip
    work.write(json.dumps(file))
    assert work.run().code == 0
    assert work.lines("trail").index("seed") < 30


def test_an_auto_member_is_seen_to_grow(work, cgroups):
    work.write(f"pools: {{db: {{run: '{hog(300, 'sleep 3000')}'}}}}")
    work.env["YURT_CAPACITY_MEMORY"] = "500MB"
    try:
        assert work.yurt("pool", "up", "db").returncode == 0
        until(lambda: top(work)["held"]["memory_bytes"] >= 290 * MIB)
        waiter = work.start("exec", "--memory=230MB", "--", "true")
        assert "which no job will free" in waiter.stderr.readline()
    finally:
        work.yurt("pool", "down", "db")
    assert work.finish(waiter).returncode == 0


def test_files_left_in_a_tmpfs_are_named_and_held_until_they_are_gone(work, cgroups):
    work.env["YURT_CAPACITY_MEMORY"] = "300MB"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        work.jobs(
            stage={"run": f"dd if=/dev/zero of={folder}/staged bs=1M count=200"},
            small={"needs": "stage", "run": spike(60)},
            large={"needs": "small", "run": spike(200)},
        )
        result = work.run()
        assert (result.outcomes("small"), result.outcomes("large")) == (["ok"], ["oom"])
        assert f"200 MiB is taken by {folder}/staged" in result.last("large")["detail"]
        assert top(work)["held"]["memory_bytes"] == 200 * MIB
    assert top(work)["holders"] == []
    assert work.run("--resume").code == 0


def test_a_yurt_that_is_stopped_inside_a_transaction_stops_no_other(work):
    work.jobs(a={"matrix": {"n": list(range(20000))}, "memory": "20MB", "run": "echo >began"})
    stuck = work.start("run", stderr=subprocess.DEVNULL)
    work.read("began")

    def is_caught():
        stuck.send_signal(signal.SIGCONT)
        until(lambda: not is_stopped(stuck.pid))
        stuck.send_signal(signal.SIGSTOP)
        until(lambda: is_stopped(stuck.pid))
        return writer_of(work.state / "yurt.db") == stuck.pid

    try:
        until(is_caught)
        assert work.yurt("exec", "--cpu=2", "--", "true").returncode == 0
        until(lambda: is_stopped(stuck.pid))
    finally:
        stuck.send_signal(signal.SIGCONT)


def test_a_dead_yurts_room_is_freed_only_once_its_workers_are_gone(work, hiding_cgroups):
    work.prefix = hiding_cgroups
    holder = work.start("exec", "--", "sh", "-c", "echo $PPID $$ >pids; exec sleep 3000")
    subreaper, command = map(int, work.read("pids").split())
    os.kill(subreaper, signal.SIGSTOP)  # So that nothing ends the command yet.
    try:
        holder.kill()
        holder.wait()
        assert [row["state"] for row in top(work)["holders"]] == ["dead"]
        assert is_alive(command)
    finally:
        os.kill(subreaper, signal.SIGCONT)
    until(lambda: not top(work)["holders"])
    assert not is_alive(command)
