"""Packing, with real processes."""

import itertools

import pytest

from tests.rigs.needs import until
from tests.rigs.workspace import YURT, Workspace, await_file, spike

TRACED = 'echo "+$YURT_JOB" >>trail; sleep 0.2; echo "-$YURT_JOB" >>trail'


def most_at_once(lines):
    return max(itertools.accumulate(1 if line[0] == "+" else -1 for line in lines))


@pytest.mark.parametrize(
    ("keys", "most"),
    [
        ({"cpu": 1}, 2),
        ({"cpu": 0.1, "memory": "300MB"}, 3),
        ({"cpu": 0.1, "one_per_node": True}, 1),
    ],
    ids=["cpu", "memory", "one_per_node"],
)
def test_jobs_start_as_they_fit(work, keys, most):
    work.jobs(a={"matrix": {"n": list(range(6))}, "run": TRACED, **keys})
    assert work.run("--capacity-memory=1000MB").code == 0
    assert most_at_once(work.lines("trail")) == most


def test_the_longest_chain_goes_first(work):
    note = {"run": "echo $YURT_JOB >>trail"}
    work.jobs(lone=note, a=note, b={**note, "needs": "a"}, c={**note, "needs": "b"})
    work.run("--capacity-cpu=1")
    assert work.lines("trail")[:2] == ["a", "b"]


def test_a_big_job_is_not_starved(work):
    work.jobs(
        small={"matrix": {"n": list(range(12))}, "run": TRACED},
        gate={"run": "true"},
        big={"needs": "gate", "cpu": 2, "run": TRACED},
    )
    work.run()
    assert work.lines("trail").index("+big") <= 4


def test_twelve_execs_share_one_capacity(work):
    flags = ["--capacity-memory=1GB", "--memory=300MB", "--cpu=0.1"]
    script = f"echo + >>trail; {await_file('go')}; echo - >>trail"
    builds = [work.start("exec", *flags, "--", "sh", "-c", script) for _ in range(12)]
    until(lambda: work.yurt("runs").stdout.count("running") == 12 and len(work.lines("trail")) >= 3)
    (work / "go").touch()
    assert [work.finish(build).returncode for build in builds] == [0] * 12
    assert most_at_once(work.lines("trail")) == 3


def test_a_waiting_job_says_why_and_a_dead_process_frees_its_share(work):
    other = Workspace(work.root, "other")
    holder = other.start("exec", "--memory=800MB", "--", "sh", "-c", "echo >holds; sleep 3000")
    other.read("holds")
    work.jobs(a={"memory": "500MB", "run": "true"})
    running = work.start("run", "--json", "--capacity-memory=1000MB")
    why = "waits for 500 MiB of memory; 200 MiB is free, and other yurt processes hold 800 MiB"
    until(lambda: why in work.yurt("show").stdout, "the reason")
    holder.kill()
    assert work.result(running).code == 0
    other.close()


@pytest.mark.kernel
def test_a_yurt_inside_a_job_divides_that_jobs_share(work, cgroups):
    inner = Workspace(work.root, "work/inner")
    inner.jobs(
        a={"matrix": {"n": [1, 2]}, "memory": "200MB", "run": TRACED},
        b={"memory": "20MB", "run": spike(30)},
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
