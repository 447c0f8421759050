"""Runs the tests marked `kernel` on a real cgroup v2 kernel, under emulation."""

import os
import platform
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.rigs.needs import ROOT, need, need_programs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

RIG = ROOT / "tests/rigs/with-cgroup2"
# As systemd delegates: the user owns a cgroup, and the shell that starts yurt lives in it.
AS_USER = """
    cd /sys/fs/cgroup
    echo +memory +cpu +pids >cgroup.subtree_control
    mkdir user
    chown 1000 user user/cgroup.procs user/cgroup.subtree_control user/cgroup.threads
    echo $$ >user/cgroup.procs
    chmod o+rx {folders}
    enter="setpriv --reuid=1000 --regid=1000 --clear-groups"
"""


def boot(setup):
    paths = (ROOT / "tests", Path(sys.executable), Path(sys.executable).resolve())
    folders = shlex.join({str(folder) for path in paths for folder in path.parents})
    script = f"""
        {setup.format(folders=folders)}
        cd {shlex.quote(str(ROOT))}
        export YURT_TEST_GUEST=1 CI=true HOME=/tmp PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
        $enter {shlex.quote(sys.executable)} -m pytest tests/local -m kernel -q \
            -p no:cacheprovider -p pytest_timeout --timeout=600 --basetemp=/tmp/guest
    """
    return subprocess.run(
        [RIG, "sh", "-ec", script],
        env=os.environ | {"WITH_CGROUP2_MEMORY": "3072", "WITH_CGROUP2_SECONDS": "1100"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(scope="module")
def guests():
    need(platform.machine() == "x86_64" and os.geteuid() == 0, "root on x86_64")
    need_programs("qemu-system-x86_64", "busybox", "cpio", "apt-get")
    subprocess.run([RIG, "true"], check=True)  # Fetches the kernel, once for both.
    with ThreadPoolExecutor() as pool:
        return dict(zip(["root", "user"], pool.map(boot, ["", AS_USER]), strict=True))


@pytest.mark.parametrize("who", ["root", "user"])
def test_on_cgroup_v2(guests, who):
    assert guests[who].returncode == 0, guests[who].stdout
    assert int(re.search(r"(\d+) passed", guests[who].stdout)[1]) >= 20
