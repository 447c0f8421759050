"""Growth and holds, with real processes. test_holding.py has the decisions."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs.needs import IN_GUEST, memory_hierarchy, until
from tests.rigs.workspace import MIB, YURT, Workspace, await_file, hog, is_alive, ramp
from yurt.machine import sampler
from yurt.machine.subreaper import descendants

pytestmark = pytest.mark.slow
only_on_v2 = pytest.mark.skipif(not IN_GUEST, reason="only cgroup v2 has it")
only_as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes root")


def own_cgroup():
    line = "$(grep -E ':memory:|^0::/.*yurt' /proc/self/cgroup | cut -d: -f3)"
    return f"{memory_hierarchy().root}{line}"


def limit():
    return f"$(cd {own_cgroup()}; cat memory.limit_in_bytes 2>/dev/null || cat memory.max)"


@pytest.fixture(scope="module")
def ran(tmp_path_factory, cgroups):
    work = Workspace(tmp_path_factory.mktemp("growth"))
    lent = f"until [ {limit()} -gt {300 * MIB} ]; do sleep 0.05; done"
    one_read = "dd if=/dev/zero bs=150M count=1 status=none | wc -c"
    work.jobs(
        grows={"memory": "80MB", "run": f"echo {limit()}; {ramp(150)}"},
        one_read={"memory": "80MB", "memory_max": "1GB", "run": hog(50, f"{lent}; {one_read}")},
        capped={"memory": "60MB", "memory_max": "90MB", "run": ramp(150)},
        cache={"memory": "40MB", "run": "true" if IN_GUEST else "dd if=/dev/zero of=big bs=1M count=120 conv=fsync; sleep 0.5"},
    )  # fmt: skip
    return work.run("--require-cgroups")


@pytest.mark.kernel
def test_a_job_grows_in_place_and_a_runtime_would_see_its_declared_size(ran):
    assert (ran.outcomes("grows"), ran.log("grows")) == (["ok"], f"{80 * MIB}\n")
    assert 150 <= ran.sizes("grows")[0] <= 230
    assert ran.last("grows")["growth"][0]["from_bytes"] == 80 * MIB


@pytest.mark.kernel
def test_a_job_grows_inside_one_read(ran):
    assert (ran.outcomes("one_read"), ran.log("one_read")) == (["ok"], f"{150 * MIB}\n")


@pytest.mark.kernel
def test_the_cap_is_hard_and_is_not_tried_twice(ran):
    assert (ran.outcomes("capped"), ran.sizes("capped")) == (["oom"], [90])


@pytest.mark.skipif(IN_GUEST, reason="the guest's files are in memory, which is not cache")
def test_page_cache_is_no_reason_to_grow(ran):
    assert (ran.outcomes("cache"), ran.sizes("cache")) == (["ok"], [40])


def holders(work):
    return {row["name"]: row for row in json.loads(work.yurt("top", "--json").stdout)["holders"]}


def start_two(work):
    """Returns once the younger is held. The older keeps its memory until there is a file `done`."""
    work.jobs(
        old={"memory": "200MB", "run": "echo >up; until [ -e done ]; do :; done"},
        young={"memory": "80MB", "run": f"echo $$ >>pid; {await_file('up')}; {ramp(150)}"},
    )
    process = work.start("run", "--json", "--capacity-memory=300MB")
    until(lambda: holders(work).get("young", {}).get("state") == "held")
    return process


@pytest.mark.kernel
def test_a_job_is_held_until_another_ends(work, cgroups):
    process = start_two(work)
    shown = work.show().jobs["young"]
    assert (shown["status"], shown["reason_kind"]) == ("running", "memory")
    (work / "done").touch()
    result = work.result(process)
    assert (result.outcomes("young"), len(work.lines("pid"))) == (["ok"], 1)
    assert (result.last("young")["waits"]["memory"] > 0, result.last("old")["holds"]) == (True, [])


def test_without_cgroups_a_job_is_held_and_grows_too(work, hiding_cgroups):
    work.prefix = hiding_cgroups
    process = start_two(work)
    (work / "done").touch()
    result = work.result(process)
    assert (result.outcomes("young"), result.sizes("young")[0] >= 150) == (["ok"], True)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_held_job_ends_with_its_yurt(work, cgroups, number):
    process = start_two(work)
    process.send_signal(number)
    work.finish(process)
    until(lambda: not is_alive(int(work.read("pid"))))


def test_a_held_command_gets_the_signal_that_exec_is_sent(work, cgroups):
    flags = ("--capacity-memory=300MB", "--memory-max=300MB")
    work.start("exec", *flags, "--memory=200MB", "--", "sh", "-c", "echo >up; while :; do :; done")
    work.read("up")
    script = f"trap 'kill $!; echo tidied; exit 7' TERM; {ramp(150)} & wait"
    young = work.start("exec", *flags, "--memory=80MB", "--", "sh", "-c", script)
    assert "held for memory" in young.stderr.readline()
    young.terminate()
    assert ((done := work.finish(young)).returncode, done.stdout) == (7, "tidied\n")


def test_a_service_grows_before_it_is_ready_and_is_learned(work, cgroups):
    database = {"memory": "80MB", "run": ramp(120, "touch ready; sleep 3000"), "ready": {"command": "test -e ready"}}  # fmt: skip
    work.jobs(a={"memory": "20MB", "services": {"db": database}, "run": "rm ready"})
    (first,), (second,) = (work.run().jobs["a"]["attempts"] for _ in range(2))
    assert first["services"]["db"]["growth"][-1]["to_bytes"] >= 120 * MIB
    assert (second["services"]["db"]["growth"], second["memory_bytes"]) == ([], 20 * MIB)


def test_a_pool_member_grows_and_the_ledger_knows(work, cgroups):
    member = {"memory": "80MB", "run": f"echo >>starts; {ramp(150, 'echo >full; sleep 3000')}"}
    work.write(json.dumps({"pools": {"db": member}}))
    try:
        assert work.yurt("pool", "up", "db").returncode == 0
        work.read("full")
        until(lambda: holders(work)["db-0"]["memory_bytes"] >= 150 * MIB)
        assert len(work.lines("starts")) == 1
    finally:
        work.yurt("pool", "down", "db")


@only_on_v2
@pytest.mark.kernel
def test_in_a_container_that_dies_whole_yurt_acts_before_the_kernel(work, cgroups):
    assert work.yurt("exec", "--", "true").returncode == 0  # It passes the controllers down.
    (box := Path(memory_hierarchy().own.removesuffix("/yurt-callers"), "pod")).mkdir()
    for name, value in {"max": 220 * MIB, "swap.max": 0, "oom.group": 1}.items():
        (box / f"memory.{name}").write_text(str(value))
    work.jobs(
        two={"matrix": {"n": [1, 2]}, "memory": "30MB", "memory_max": "200MB", "run": ramp(100)},
        endless={"needs": "two", "run": ramp(400)},
    )
    work.env["RAMP_PAUSE"] = "0.12"  # Only samples stand between the jobs and the kernel.
    done = work.shell(f"echo $$ >{box}/cgroup.procs; {YURT} run; echo survived", timeout=600)
    assert ("best effort" in done.stdout, done.stdout.splitlines()[-1]) == (True, "survived")
    assert "oom_kill 0" in (box / "memory.events").read_text()
    shown = work.show()
    assert [shown.outcomes(job)[-1] for job in shown.jobs] == ["ok", "ok", "oom"]


@only_on_v2
@only_as_root
@pytest.mark.kernel
def test_a_kill_by_oomd_is_a_kill_for_memory(work, cgroups):
    """The test does what systemd-oomd does: it marks the cgroup, and kills all that is in it."""
    work.jobs(a={"memory": "50MB", "run": f"[ -e where ] || {{ echo {own_cgroup()} >where; sleep 3000; }}"})  # fmt: skip
    process = work.start("run", "--json")
    os.setxattr(folder := work.read("where").strip(), "user.oomd_ooms", b"1")
    Path(folder, "cgroup.kill").write_text("1")
    assert work.result(process).outcomes("a") == ["evicted", "ok"]


@pytest.fixture
def swap():
    script = "insmod /brd.ko rd_nr=1 rd_size=262144; mkswap /dev/ram0; swapon /dev/ram0"
    subprocess.run(["/busybox", "sh", "-ec", script], check=True)
    yield
    subprocess.run(["/busybox", "swapoff", "/dev/ram0"], check=True)


@only_on_v2
@only_as_root
@pytest.mark.kernel
def test_with_swap_a_held_job_is_paged_out_and_not_killed(work, cgroups, swap):
    cap = {"memory_max": "150MB"}
    work.jobs(
        old={"memory": "40MB", **cap, "run": f"{await_file('full')}; {ramp(110)}"},
        young={"memory": "100MB", **cap, "run": ramp(70, f"touch full; {ramp(50)}")},
    )
    result = work.run("--capacity-memory=150MB")
    assert (result.outcomes("old"), result.outcomes("young")) == (["ok"], ["ok"])
    assert result.last("young")["holds"]


def test_a_child_of_vfork_is_not_counted_with_its_parents_memory(tmp_path):
    """The child stays in its parent's memory for as long as it waits to open the pipe."""
    os.mkfifo(pipe := tmp_path / "pipe")
    script = f"import os; x = b'x' * 60 * 2**20; os.posix_spawn('/bin/true', ['true'], {{}}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, '{pipe}', os.O_RDONLY, 0)])"
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            (child,) = until(lambda: descendants(parent.pid))
            until(
                lambda: 60 * MIB < sampler.memory_of([parent.pid, child], exact_above=0) < 80 * MIB
            )
            assert not sampler.OwnMemory(child).is_above(MIB)
        finally:
            pipe.write_text("")
