"""Rootless Podman, for a user who has no cpu controller, as before systemd 252, and keep-id."""

import json
import os
from pathlib import Path

import pytest

from tests.rigs.containers import IMAGE, root_filesystems
from tests.rigs.units import PLACES, UID, systemctl
from tests.rigs.workspace import hog, spike

SETTINGS = """
[containers]
netns = "host"
userns = "keep-id"
seccomp_profile = "unconfined"  # Slow to compile under emulation.
[engine]
runtime = "crun"
events_logger = "none"
"""


@pytest.fixture
def no_cpu_controller():
    def restart():
        systemctl("daemon-reload")
        systemctl("restart", f"user@{UID}")

    (folder := Path("/run/systemd/system/user@.service.d")).mkdir(parents=True, exist_ok=True)
    (folder / "test.conf").write_text("[Service]\nDelegate=\nDelegate=memory pids\n")
    restart()
    yield
    (folder / "test.conf").unlink()
    restart()


def test_rootless_podman(no_cpu_controller, work):
    (work / "containers.conf").write_text(SETTINGS)
    os.mkfifo(work / "go")
    run = f'echo "${{http_proxy:-no proxy}}" >made; cat go; {spike(30)}'
    size = {"memory": "20MB", "memory_max": "20MB", "cpu": 0.5, "cpu_max": 0.5}
    # One sudden read could outrun yurt, so the job first uses enough to have its limit raised.
    stepwise = hog(12, f"sleep 3; {hog(30, 'sleep 1')}")
    grows = {"memory": "20MB", "needs": "a", "when": "always", "run": stepwise}
    work.jobs(a={"image": IMAGE, **size, "run": run}, b={"image": IMAGE, **grows})
    shell = work.start_in(
        PLACES["terminal"],
        f"""
        export CONTAINERS_CONF=$PWD/containers.conf STORAGE_DRIVER=vfs YURT_RUNTIME=podman
        podman import --quiet --change 'ENV PATH=/bin' {root_filesystems(work.path)[IMAGE]} {IMAGE}
        http_proxy=http://127.0.0.1:9 yurt run --json >run.json || true
        """,
    )
    assert work.read("made") == "no proxy\n"
    (scope,) = Path("/sys/fs/cgroup/user.slice").glob(f"**/libpod-{'?' * 64}.scope")
    controllers = (scope / "cgroup.controllers").read_text().split()
    pids_limit = (scope / "container/pids.max").read_text()
    (work / "go").write_text("")
    assert (controllers, pids_limit) == (["memory", "pids"], "max\n")
    output = shell.communicate()[0]
    (attempt,), (grown,) = (job["attempts"] for job in json.loads(work.read("run.json"))["jobs"])
    assert (grown["outcome"], grown["memory_bytes"] >= 40 * 2**20) == ("ok", True), output
    assert attempt["outcome"] == "oom", output
    assert 19 * 2**20 <= attempt["peak_bytes"] <= 21 * 2**20
    assert os.stat(work / "made").st_uid == UID
    assert output.count("cpu_max is not enforced in images") == 1
