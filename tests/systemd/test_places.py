"""In a desktop terminal, over ssh, and as root."""

import json
import os
import signal
import subprocess

import pytest

from tests.rigs.needs import ROOT, until
from tests.rigs.units import PLACES, SCOPE, cgroup_of
from tests.rigs.workspace import is_alive, spike
from yurt.base.kernel_files import read

each_place = pytest.mark.parametrize("place", PLACES)
WHERE = "cat /proc/self/cgroup"


@each_place
def test_the_first_run_and_doctor_have_the_kernels_limits_and_harm_nothing(work, place):
    output = work.run_in(
        PLACES[place],
        f"""
        sleep 3000 &
        cat /proc/$$/cgroup /proc/$!/cgroup >before
        yurt run -f {ROOT}/examples/first-run --json >run.json
        yurt doctor --json >doctor.json
        cat /proc/$$/cgroup /proc/$!/cgroup >after
        kill $!
        """,
    )
    assert "best effort" not in output
    jobs = {job["name"]: job for job in json.loads(work.read("run.json"))["jobs"]}
    assert [(each["outcome"], bool(each["growth"])) for each in jobs["hog"]["attempts"]] == [("ok", True)]  # fmt: skip
    assert work.read("after") == work.read("before")
    found = {line["topic"]: line for line in json.loads(work.read("doctor.json"))["findings"]}
    assert all(found[topic]["ok"] for topic in ("cgroups", "cpu", "pids", "probe"))
    left, scope = os.path.basename(work.lines("before")[0]), found["cgroups"]["text"].split("/")[-1]
    assert found["systemd"]["text"] == f"{left} is not delegated, so yurt moved itself to {scope}"


@each_place
def test_after_kill_9_the_jobs_die(work, place):
    job = "sh -c 'setsid sleep 3000 & echo $! >daemon; wait'"
    os.mkfifo(work / "over")
    shell = work.start_in(
        PLACES[place], f"yurt exec --memory 100MB -- {job} & echo $! >yurt; cat over"
    )
    daemon, yurt = int(work.read("daemon")), int(work.read("yurt"))
    assert cgroup_of(yurt).parent in cgroup_of(daemon).parents
    os.kill(yurt, signal.SIGKILL)
    until(lambda: not is_alive(daemon), "the daemon to die")
    (work / "over").write_text("")
    assert shell.wait() == 0


@each_place
def test_a_member_has_its_limit_and_outlives_the_unit_that_started_it(work, place):
    work.write("pools: {db: {memory: 64MB, run: 'echo $$ >member; exec sleep 3000'}}")
    shell = work.start_in(PLACES[place], "yurt pool up db; echo $$ >shell; exec sleep 3000")
    unit = cgroup_of(shell_pid := int(work.read("shell")))
    member = int(work.read("member"))
    assert (cgroup_of(member) / "memory.max").read_text() == f"{64 * 2**20}\n"
    if place == "login":
        # Logging out must leave the session open, or the user's manager would stop.
        os.kill(shell_pid, signal.SIGKILL)
        shell.wait()
        until(lambda: len(read(f"{unit}/cgroup.procs").split()) < 2, "the login to end")
        (left,) = read(f"{unit}/cgroup.procs").split()
        assert "relay" in read(f"/proc/{left}/cmdline")
    manager = ["in-session", "systemctl", "--user"] if place == "terminal" else ["systemctl"]
    subprocess.run([*manager, "stop", unit.name], check=True, cwd="/")
    shell.wait()
    assert is_alive(member)
    work.run_in(PLACES[place], "yurt pool down db")
    assert not is_alive(member)


def test_a_delegated_scope_that_holds_the_shell_is_left_and_a_nested_yurt_stays_in_its_job(work):
    work.jobs(a={"memory": "20MB", "grow": False, "run": f"{WHERE} >inner; {spike(30)}"})
    script = f"{WHERE} >outer; yurt run --require-cgroups; true"
    # With none of the variables that a login sets, as under cron.
    bare = "env -u XDG_RUNTIME_DIR -u DBUS_SESSION_BUS_ADDRESS"
    output = work.run_in(
        [*PLACES["terminal"], "--property=Delegate=yes"],
        f"{WHERE} >before; {bare} yurt exec --memory=300MB -- sh -c '{script}'; {WHERE} >after",
    )
    assert work.read("before") == work.read("after")
    assert "/app.slice/yurt-" in work.read("outer")
    assert "a: out of memory at 20 MiB" in output
    assert work.read("inner").startswith(work.read("outer").strip() + "/yurt-")


def test_with_no_manager_for_the_user_it_samples_and_says_what_to_do(work):
    as_with_su = [*SCOPE, "setpriv", "--reuid=4243", "--regid=4243", "--clear-groups"]
    shell, warning, job = work.run_in(as_with_su, f"{WHERE}; yurt exec -- {WHERE}").splitlines()
    assert "best effort" in warning
    assert warning.endswith("with 'sudo loginctl enable-linger 4243'")
    assert job == shell
