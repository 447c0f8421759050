"""Runs the tests marked `kernel` on a real cgroup v2 kernel, under emulation."""

import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs.needs import ROOT, need, need_programs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

AS_ROOT = ""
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


@pytest.mark.parametrize("setup", [AS_ROOT, AS_USER], ids=["root", "user"])
def test_on_cgroup_v2(setup):
    need(platform.machine() == "x86_64" and os.geteuid() == 0, "root on x86_64")
    need_programs("qemu-system-x86_64", "busybox", "cpio", "apt-get")
    paths = (ROOT / "tests", Path(sys.executable), Path(sys.executable).resolve())
    folders = shlex.join({str(folder) for path in paths for folder in path.parents})
    script = f"""
        {setup.format(folders=folders)}
        cd {shlex.quote(str(ROOT))}
        export YURT_TEST_GUEST=1 CI=true HOME=/tmp PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
        $enter {shlex.quote(sys.executable)} -m pytest tests/local -m kernel -q --durations=5 \
            -p no:cacheprovider -p pytest_timeout --timeout=600 --basetemp=/tmp/guest
    """
    done = subprocess.run(
        [ROOT / "tests/rigs/with-cgroup2", "sh", "-ec", script],
        env=os.environ | {"WITH_CGROUP2_MEMORY": "3072", "WITH_CGROUP2_SECONDS": "1100"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 20
