"""Runs the tests marked `kernel`, and tests/systemd, on a real cgroup v2 kernel, under emulation."""

import os
import platform
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tests.rigs.needs import ROOT, need, need_programs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# The user owns a cgroup, and has moved their shell to a leaf of it as docs/cgroups.md says.
AS_USER = """
    (
        cd /sys/fs/cgroup
        echo +memory +cpu +pids >cgroup.subtree_control
        mkdir -p user/yurt-callers
        chown -R 1000 user/yurt-callers
        chown 1000 user user/cgroup.procs user/cgroup.subtree_control user/cgroup.threads
        echo $$ >user/yurt-callers/cgroup.procs
    )
    enter="setpriv --reuid=1000 --regid=1000 --clear-groups"
"""


def boot(rig, tests, setup=""):
    need(platform.machine() == "x86_64" and os.geteuid() == 0, "root on x86_64")
    need_programs("qemu-system-x86_64", "busybox", "cpio", "apt-get")
    paths = (ROOT / "tests", Path(sys.executable), Path(sys.executable).resolve())
    script = f"""
        chmod o+rx {shlex.join({str(folder) for path in paths for folder in path.parents})}
        {setup}
        export YURT_TEST_GUEST={rig} CI=true HOME=/tmp PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
        $enter {shlex.quote(sys.executable)} -m pytest {tests} -q --durations=5 \
            -p no:cacheprovider -p pytest_timeout --timeout=600 --basetemp=/tmp/guest
    """
    size = {f"WITH_{rig.upper()}_MEMORY": "3072", f"WITH_{rig.upper()}_SECONDS": "1100"}
    return subprocess.run(
        [ROOT / f"tests/rigs/with-{rig}", "sh", "-ec", script],
        cwd=ROOT,
        env=os.environ | size,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def assert_passed(guest, at_least):
    print(guest.stdout)
    assert guest.returncode == 0
    assert int(re.search(r"(\d+) passed", guest.stdout)[1]) >= at_least


@pytest.fixture(scope="module")
def guests():
    with ThreadPoolExecutor() as pool:
        booted = pool.map(partial(boot, "cgroup2", "tests/local -m kernel"), ["", AS_USER])
        return dict(zip(["root", "user"], booted, strict=True))


@pytest.mark.parametrize("who", ["root", "user"])
def test_on_cgroup_v2(guests, who):
    assert_passed(guests[who], 20)


def test_under_systemd():
    need_programs("systemctl", "dbus-daemon", "podman", "crun", "newuidmap")
    need(os.path.exists("/usr/share/pam-configs/systemd"), "libpam-systemd")
    need(os.path.exists("/usr/lib/systemd/user/dbus.socket"), "dbus-user-session")
    assert_passed(boot("systemd", "tests/systemd"), 22)
