"""Runs some of the tests in an emulated guest, which boots once for them all."""

import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.rigs.needs import ROOT, RUNS_ALL, need, need_programs


def pytest_on(tests):
    flags = "-q --durations=10 -p no:cacheprovider -p pytest_timeout --timeout=900 --basetemp=/tmp/guest"
    return f"{shlex.quote(sys.executable)} -m pytest {tests} {flags}"


def boot(rig, commands):
    need(platform.machine() == "x86_64" and os.geteuid() == 0, "root on x86_64")
    need_programs("qemu-system-x86_64", "busybox", "cpio", "apt-get")
    paths = (ROOT / "tests", Path(sys.executable), Path(sys.executable).resolve())
    script = f"""
        chmod o+rx {shlex.join({str(folder) for path in paths for folder in path.parents})}
        export YURT_TEST_ALL={RUNS_ALL:d} YURT_TEST_GUEST={rig} CI=true HOME=/tmp PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
        {commands}
    """
    size = {f"WITH_{rig.upper()}_MEMORY": "3072", f"WITH_{rig.upper()}_SECONDS": "1500"}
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
    assert sum(map(int, re.findall(r"(\d+) passed", guest.stdout))) >= at_least
