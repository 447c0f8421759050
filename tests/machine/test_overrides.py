import os
import subprocess
from pathlib import Path

import pytest

from tests.rigs.needs import IN_GUEST, memory_hierarchy
from tests.rigs.workspace import await_file, is_alive, spike
from yurt.machine.cgroups.mounts import UNIFIED, hierarchies

pytestmark = pytest.mark.slow

WHERE = "cat /proc/self/cgroup"
DAEMON = "(setsid sh -c 'echo $$ >daemon; exec sleep 3000' &)\n" + await_file("daemon")


@pytest.fixture
def lodger():
    """Starts a process of somebody else's in a cgroup."""
    started = []

    def start(folder):
        started.append(subprocess.Popen(["sleep", "3000"]))
        (folder / "cgroup.procs").write_text(str(started[-1].pid))
        return started[-1].pid

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def v1(work, sandbox):
    work.prefix = sandbox.prefix
    for controller in ("memory", "cpu", "pids"):
        (sandbox.cgroup(controller) / "theirs").mkdir()
    return sandbox


@pytest.fixture
def v2(request, work):
    """A v2 cgroup: its folder, and its path from the root of the hierarchy that yurt sees."""
    if not IN_GUEST:
        sandbox = request.getfixturevalue("sandbox")
        work.prefix = sandbox.prefix
        (folder := sandbox.cgroup(UNIFIED) / "theirs").mkdir()
        return folder, "theirs"
    folder = Path(
        memory_hierarchy().own.removesuffix("/yurt-callers"), f"theirs-{os.urandom(4).hex()}"
    )
    folder.mkdir()
    return folder, os.path.relpath(folder, memory_hierarchy().root)


@pytest.mark.kernel
def test_v2_is_joined_and_otherwise_left_alone(work, v2, lodger):
    folder, path = v2
    other, root = lodger(folder), hierarchies()[UNIFIED].root
    work.jobs(
        relative={"cgroup_v2_override": path, "run": f"{WHERE}\n{DAEMON}"},
        absolute={
            "cgroup_v2_override": f"{root}/{path}",
            "run": f"{WHERE}; sleep 3000",
            "timeout": "20s" if IN_GUEST else "1s",
        },
        missing={"cgroup_v2_override": f"{path}/absent", "run": "touch ran"},
    )
    result = work.run()
    for job in ("relative", "absolute"):
        assert f"0::/{path}\n" in result.log(job)
    assert not is_alive(int(work.read("daemon")))
    assert (folder / "cgroup.procs").read_text().split() == [str(other)]
    assert result.outcomes("missing") == ["start_failed"]
    assert f"{path}/absent" in result.last("missing")["detail"]
    assert not (folder / "absent").exists()
    assert not (work / "ran").exists()
    if IN_GUEST:
        assert (folder / "memory.max").read_text() == "max\n"
        assert result.stderr.count("yurt sets no memory limit") == 1


def test_v1_controllers_that_are_not_overridden_keep_yurts_limits(work, v1, lodger):
    other = lodger(v1.cgroup("pids") / "theirs")
    keys = {"cgroup_v1_override": {"pids": "theirs"}, "memory": "50MB", "pids_max": 2}
    work.jobs(a={**keys, "run": f"{WHERE}\n{spike(80)}\n{DAEMON}"})
    result = work.run()
    assert result.outcomes("a") == ["oom", "ok"]
    assert ":pids:/theirs\n" in result.log("a")
    assert result.stderr.count("yurt does not apply pids_max") == 1
    assert (v1.cgroup("pids") / "theirs/pids.max").read_text() == "max\n"
    assert is_alive(other)
    assert not is_alive(int(work.read("daemon")))


def test_with_every_controller_overridden_only_the_jobs_own_processes_are_ended(work, v1, lodger):
    other = lodger(v1.cgroup("memory") / "theirs")
    everything = {"memory": "/sys/fs/cgroup/memory/theirs", "cpu": "theirs", "pids": "theirs"}
    work.jobs(
        a={
            "cgroup_v1_override": everything,
            "memory": "50MB",
            "run": f"{WHERE}\n{spike(80)}\n{DAEMON}",
        }
    )
    result = work.run()
    assert result.outcomes("a") == ["ok"]
    assert result.log("a").count(":/theirs\n") == 3
    assert "yurt sets no memory limit" in result.stderr
    assert is_alive(other)
    assert not is_alive(int(work.read("daemon")))


def test_a_failed_join_means_that_the_job_does_not_run(work, v1):
    (v1.cgroup("cpuset") / "no-cpus").mkdir()  # Takes no process until it is given some.
    work.jobs(a={"cgroup_v1_override": {"cpuset": "no-cpus"}, "run": "touch ran"})
    result = work.run()
    assert result.outcomes("a") == ["start_failed"]
    assert result.last("a")["detail"] == "cannot join the cgroup /sys/fs/cgroup/cpuset/no-cpus"
    assert not (work / "ran").exists()


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_path_outside_the_hierarchy_is_bad_input(work, v1, command):
    work.jobs(a={"cgroup_v1_override": {"pids": "/sys/fs/cgroup/memory/theirs"}, "run": "true"})
    done = work.yurt(command)
    assert done.returncode == 2
    assert "outside the hierarchy" in done.stderr
