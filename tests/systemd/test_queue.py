"""Detached work outlives a login, or is refused."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.rigs.needs import until
from tests.rigs.units import PLACES, cgroup_of, systemctl
from tests.rigs.workspace import await_file

SUBMIT = f"yurt submit --memory 64MB -- sh -c 'echo $$ >began; {await_file('go')}; echo done'"


@contextmanager
def not_lingering():
    subprocess.run(["loginctl", "disable-linger", "tester"], check=True)
    try:
        yield
    finally:
        subprocess.run(["loginctl", "enable-linger", "tester"], check=True)


def test_a_user_submits_logs_out_and_finds_the_work_done(work):
    """The first login is killed whole, as with KillUserProcesses. The second does not linger."""
    login = work.start_in(PLACES["login"], f"{SUBMIT}; echo $$ >shell; exec sleep 3000")
    systemctl("stop", cgroup_of(int(work.read("shell"))).name)
    login.wait()
    assert (cgroup_of(int(work.read("began"))) / "memory.max").read_text() == f"{64 * 2**20}\n"
    (work / "go").touch()
    until(lambda: not work.background_pids(), "the work to end")
    work.shell("rm began go")
    with not_lingering():
        refusal = work.run_in(PLACES["terminal"], "yurt submit -- true || true")
        assert "enable-linger" in refusal
        work.run_in(PLACES["login"], SUBMIT)
        work.read("began"), (work / "go").touch()
        until(lambda: not work.background_pids(), "the work to end")
    told = work.run_in(PLACES["login"], "yurt runs --json; yurt logs")
    assert (told.count('"status": "succeeded"'), told.count('"resumed": null')) == (2, 2)
    assert told.endswith("done\n")


def test_where_a_logout_kills_processes_the_work_is_refused(work):
    (settings := Path("/run/systemd/logind.conf.d")).mkdir()
    (settings / "kill.conf").write_text("[Login]\nKillUserProcesses=yes\n")
    systemctl("restart", "systemd-logind")
    try:
        with not_lingering():
            refusal = work.run_in(PLACES["login"], "yurt submit -- true || true")
    finally:
        (settings / "kill.conf").unlink()
        systemctl("restart", "systemd-logind")
    assert "systemd kills your processes when you log out" in refusal
