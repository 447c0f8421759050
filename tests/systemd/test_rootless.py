"""Rootless Podman, for a user who has no cpu controller, as before systemd 252, and keep-id."""

import json
import os
from pathlib import Path

import pytest

from tests.rigs.containers import IMAGE, root_filesystems
from tests.rigs.units import PLACES, UID, systemctl
from tests.rigs.workspace import spike

SETTINGS = """
[containers]
netns = "host"
userns = "keep-id"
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
    limits = "cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/memory.max"
    run = f'touch made; {limits}; echo "${{http_proxy:-no proxy}}"; {spike(30)} 2>/dev/null'
    work.jobs(a={"image": IMAGE, "memory": "20MB", "cpu": 0.5, "cpu_max": 0.5, "run": run})
    output = work.run_in(
        PLACES["terminal"],
        f"""
        export CONTAINERS_CONF=$PWD/containers.conf STORAGE_DRIVER=vfs YURT_RUNTIME=podman
        podman import --quiet --change 'ENV PATH=/bin' {root_filesystems(work.path)[IMAGE]} {IMAGE}
        http_proxy=http://127.0.0.1:9 yurt run --json >run.json
        """,
    )
    attempts = json.loads(work.read("run.json"))["jobs"][0]["attempts"]
    assert [each["outcome"] for each in attempts] == ["oom", "ok"]
    log = Path(attempts[1]["log"]).read_text()
    assert log.splitlines() == ["max", str(40 * 2**20), "no proxy"]
    assert os.stat(work / "made").st_uid == UID
    assert output.count("cpu_max is not enforced in images") == 1
