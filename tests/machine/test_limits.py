"""What the kernel enforces, and what yurt makes of it. One run serves all the tests."""

import os
from pathlib import Path

import pytest

from tests.rigs.needs import IN_GUEST, memory_hierarchy
from tests.rigs.workspace import YURT, Workspace, hog, spike
from yurt.machine.cgroups.mounts import hierarchies
from yurt.machine.cgroups.v1 import CgroupV1

pytestmark = pytest.mark.kernel

FIXED = {"memory": "50MB", "memory_max": "50MB"}
SETTING = 'cat "$(sed -n "s/^[0-9]*:[a-z,]*\\bcpu\\b[a-z,]*:/\\/sys\\/fs\\/cgroup\\/cpu/p" /proc/self/cgroup)/cpu.shares"'
SETTING += ' 2>/dev/null || cat "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/cpu.weight"'


@pytest.fixture(scope="module")
def ran(tmp_path_factory, cgroups):
    work = Workspace(tmp_path_factory.mktemp("limits"))
    own = f"{memory_hierarchy().root}$(grep -E ':memory:|^0::/.*yurt' /proc/self/cgroup | cut -d: -f3)"
    swap = f"cd {own}; cat memory.memsw.limit_in_bytes 2>/dev/null || cat memory.swap.max"
    work.jobs(
        grows={"memory": "100MB", "grow": False, "run": spike(300)},
        neighbour={"memory": "100MB", "run": hog(40, "sleep 1")},
        capped={"memory": "20MB", "grow": False, "memory_max": "50MB", "run": spike(80)},
        child_then_0={**FIXED, "run": f"{spike(80)} || true"},
        child_then_2={**FIXED, "run": f"{spike(80)} || exit 2"},
        child_then_hangs={**FIXED, "run": f"{spike(80)} || sleep 3000"},
        exit_137={**FIXED, "run": "echo Killed; echo Out of memory; exit 137"},
        kill_9={**FIXED, "run": "kill -9 $$"},
        stubborn={
            **FIXED,
            "timeout": "5s" if IN_GUEST else "0.5s",
            "run": "trap '' TERM; sleep 3000 & wait",
        },
        spike={"memory": "200MB", "run": spike(100)},
        together={"memory": "200MB", "run": hog(40, hog(40, hog(40)))},
        helpers={"memory": "100MB", "grow": False, "run": hog(60, hog(60))},
        # They last long enough to be sampled, however fast the disk is.
        writes={
            "memory": "200MB",
            "run": "dd if=/dev/zero of=big bs=1M count=120; sleep 1; rm big",
        },
        writes_past_limit={
            **FIXED,
            "run": "dd if=/dev/zero of=bigger bs=1M count=120 conv=fsync; sleep 1; rm bigger",
        },
        forks={**FIXED, "pids_max": 5, "run": "for n in 1 2 3 4 5 6 7 8; do sleep 3000 & done"},
        throttled={**FIXED, "cpu_max": 0.2, "run": "timeout 2 sh -c 'while :; do :; done' || true"},
        weighed={**FIXED, "cpu": 0.5, "run": SETTING},
        swap={**FIXED, "run": swap},
        where={**FIXED, "run": "cat /proc/self/cgroup"},
    )
    return work.run("--require-cgroups", "--grace=0.3s")


def test_a_job_gets_more_until_it_fits_and_its_neighbour_is_undisturbed(ran):
    assert ran.sizes("grows") == [100, 200, 400]
    assert ran.outcomes("grows") == ["oom", "oom", "ok"]
    assert 298 <= ran.peak("grows") <= 315
    assert ran.outcomes("neighbour") == ["ok"]


def test_the_last_step_is_clamped_and_then_it_says_what_to_raise(ran):
    assert ran.sizes("capped") == [20, 40, 50]
    assert "raise memory_max" in ran.jobs["capped"]["reason"]


@pytest.mark.parametrize("job", ["child_then_0", "child_then_2", "child_then_hangs"])
def test_a_child_killed_at_the_limit_is_oom_whatever_the_shell_does(ran, job):
    assert ran.outcomes(job) == ["oom"]


@pytest.mark.parametrize("job", ["exit_137", "kill_9"])
def test_137_and_the_word_killed_are_no_evidence(ran, job):
    assert ran.outcomes(job) == ["exit"]
    assert ran.last(job)["exit_code"] == 137


def test_yurts_own_kill_is_not_oom(ran):
    assert ran.outcomes("stubborn") == ["timeout"]
    assert (ran.last("stubborn")["exit_code"], ran.last("stubborn")["detail"]) == (
        137,
        "2 processes killed",
    )


def test_the_peak_catches_a_spike(ran):
    assert 99 <= ran.peak("spike") <= 112


def test_the_peak_and_the_limit_are_of_all_processes_together(ran):
    assert 118 <= ran.peak("together") <= 135
    assert ran.outcomes("helpers") == ["oom", "ok"]


@pytest.mark.skipif(IN_GUEST, reason="the guest's files are in memory, which is not cache")
@pytest.mark.parametrize("job", ["writes", "writes_past_limit"])
def test_page_cache_is_not_need(ran, job):
    assert ran.outcomes(job) == ["ok"]
    assert ran.peak(job) < 20


def test_pids_max(ran):
    assert ran.outcomes("forks") == ["exit"]
    assert ran.last("forks")["detail"] == "it reached pids_max (5)"


def test_cpu_quota_and_weight(ran):
    attempt = ran.last("throttled")
    assert 0 < attempt["cpu_seconds"] < 0.3 * attempt["seconds"]
    assert ran.log("weighed").strip() == (
        "50" if "cgroup.controllers" in os.listdir("/sys/fs/cgroup") else "512"
    )


def test_the_cgroups_are_gone(ran):
    line = next(
        line for line in ran.log("where").splitlines() if "/yurt-" in line and ":cpu" not in line
    )
    root = os.path.dirname(line.split(":")[2])
    assert os.path.basename(root).startswith("yurt-")
    assert not os.path.exists(memory_hierarchy().root + root)
    assert os.path.exists(memory_hierarchy().root + os.path.dirname(root))


def test_swap_gives_no_way_round(ran):
    assert ran.log("swap").strip() in (str(50 * 2**20), "0")


@pytest.mark.skipif(not IN_GUEST, reason="on cgroup v1 no process is ever in the way")
def test_in_a_cgroup_with_a_shell_it_samples_and_alone_there_it_moves_only_itself(work, ran):
    root = memory_hierarchy().root
    folder = Path(memory_hierarchy().own.removesuffix("/yurt-callers"), "container")
    folder.mkdir()
    here, where = f"0::/{folder.relative_to(root)}", "cat /proc/self/cgroup"
    command = f"{YURT} exec --memory=50MB -- {where}"
    done = work.shell(f"echo $$ >{folder}/cgroup.procs; {command}; {where}; exec {command}")
    warning, sampled, shell, limited = done.stdout.splitlines()
    assert f"{folder} holds processes that yurt did not start" in warning
    assert warning.endswith(f"first move them to {folder}/yurt-callers")
    assert sampled == shell == here
    assert limited.startswith(f"{here}/yurt-")


def test_a_cgroup_that_has_vanished_has_nothing_to_tell(tmp_path):
    gone = CgroupV1({"memory": str(tmp_path / "gone")})
    assert (gone.memory_kill(), gone.usage(), gone.peak(), gone.pids()) == (None, None, None, [])


def test_a_job_gets_nothing_from_the_short_one_before_it(work, cgroups):
    """On cgroup v1 both jobs have the same memory cgroup."""
    if "memory" not in hierarchies():
        pytest.skip("on cgroup v2 each job has a new cgroup")
    own = f"{memory_hierarchy().own}/yurt-*/${{YURT_SHARE%% *}}"
    raises = f"cd {own}; for f in memory.memsw.limit_in_bytes memory.limit_in_bytes; do [ ! -e $f ] || echo 1G >$f; done"
    work.jobs(
        short={**FIXED, "run": "true"},
        larger={"memory": "200MB", "needs": "short", "run": spike(80)},
        small_again={**FIXED, "needs": "larger", "run": "true"},
        meddles={**FIXED, "needs": "small_again", "run": raises},
        limited={**FIXED, "needs": "meddles", "run": spike(80)},
    )
    result = work.run()
    assert [result.outcomes(job) for job in result.jobs] == [["ok"]] * 4 + [["oom"]]
    assert result.peak("small_again") < 2
