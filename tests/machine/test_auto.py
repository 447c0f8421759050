"""`memory: auto`, with real processes."""

import os

import pytest

from tests.rigs import crowd
from tests.rigs.in_process import with_constant
from tests.rigs.needs import until
from tests.rigs.workspace import MIB, Workspace, await_file, hog, spike

pytestmark = pytest.mark.usefixtures("cgroups")


def test_a_job_that_suddenly_needs_50_times_more_finishes_at_once(work):
    work.jobs(a={"run": spike("${NEED}")})
    for need in ("10", "10", "500"):
        work.env["NEED"] = need
        result = work.run()
    assert result.outcomes("a") == ["ok"]
    assert result.sizes("a")[0] < 50
    assert work.run().sizes("a")[0] >= 500


@pytest.mark.slow
@pytest.mark.kernel
def test_six_jobs_of_400_share_1000_and_a_declared_one_is_never_touched(work):
    together = "echo >>began; until [ $(wc -l <began) -ge 3 ]; do sleep 0.2; done"
    # It waits for the held jobs without polling, which under emulation would count as work.
    ends = "head -n 6 0<>trail >/dev/null"
    os.mkfifo(work / "trail")
    work.prefix = with_constant("yurt.policy.capacity.growth", "IDLE_SECONDS", 2)
    work.jobs(
        declared={"cpu": 0.2, "memory": "100MB", "run": hog(80, ends)},
        auto={
            "cpu": 0.1,
            "matrix": {"n": list(range(6))},
            "run": f"{together}; {hog(400, 'sleep 1; echo 1<>trail')}",
        },
    )
    result = work.run("--capacity-memory=1GB")
    assert result.code == 0, result
    assert result.outcomes("declared") == ["ok"]
    outcomes = {outcome for job in result.jobs for outcome in result.outcomes(job)}
    assert outcomes <= {"ok", "evicted"}
    assert any(attempt["holds"] for job in result.jobs.values() for attempt in job["attempts"])


def test_the_youngest_is_held_across_processes_and_reads_all_that_it_asked_for(work):
    flags = ("--capacity-memory=620MB", "--cpu=0.1", "--", "sh", "-c")
    old = work.start(
        "exec", "--memory=350MB", *flags, hog(300, f"echo >full; {await_file('done')}")
    )
    work.read("full")
    # No hold stops a read that is under way, so this one ends in the margin below the 270 MiB.
    read = f"dd if=/dev/zero bs=250M count=1 status=none | ({await_file(work / 'done')}; wc -c)"
    young = Workspace(work.root, "other").start("exec", *flags, read)
    assert "held for memory" in young.stderr.readline()
    (work / "done").touch()
    assert (work.finish(old).returncode, work.finish(young).stdout) == (0, f"{250 * MIB}\n")


@pytest.mark.parametrize(
    ("keys", "reason"),
    [({}, "300 MiB is all that there is"), ({"memory_max": "100MB"}, "raise memory_max")],
)
def test_a_job_that_cannot_fit_is_oom_once(work, keys, reason):
    work.jobs(a={"run": spike(400), **keys})
    result = work.run("--capacity-memory=300MB")
    assert result.outcomes("a") == ["oom"]
    assert reason in result.jobs["a"]["reason"]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_crowd_of_yurts_stays_within_the_capacity_and_all_finish(work):
    work.env |= crowd.ENV
    with crowd.MemoryWatch(work) as watch:
        done = work.shell(crowd.script(crowd.commands(work, seed=1)), timeout=380)
    assert done.returncode == 0, done.stdout
    assert crowd.CAPACITY / 2 <= watch.mebibytes <= crowd.CAPACITY + 8


@pytest.mark.slow
def test_yurts_in_different_cgroups_get_limits_that_add_up(work, sandbox):
    work.env["YURT_CAPACITY_MEMORY"] = "600MB"
    elsewhere = Workspace(work.root, prefix=sandbox.prefix, env={"YURT_CAPACITY_MEMORY": "600MB"})
    script = f"echo >>up; {await_file('go')}; {hog(400, 'sleep 1')}"
    with crowd.MemoryWatch(work) as watch:
        both = [place.start("exec", "--memory-max=600MB", "--", "sh", "-c", script) for place in (work, elsewhere)]  # fmt: skip
        until(lambda: len(work.lines("up")) >= 2)
        (work / "go").touch()
        assert [work.finish(process).returncode for process in both] == [0, 0]
    assert 390 <= watch.mebibytes <= 616
