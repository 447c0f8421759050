"""What a suite needs from the machine, and waiting for things to become true."""

import os
import shutil
import time
from pathlib import Path

import pytest

from yurt.machine.cgroups.mounts import UNIFIED, hierarchies

ROOT = Path(__file__).parents[2]
IN_GUEST = "YURT_TEST_GUEST" in os.environ
IN_SYSTEMD_GUEST = os.environ.get("YURT_TEST_GUEST") == "systemd"
RUNS_ALL = os.environ.get("YURT_TEST_ALL") == "1"
PATIENCE = 600 if IN_GUEST else 60  # An emulated machine is some thirty times slower.


def need(condition, what):
    """Skip a test that cannot run here. CI must have everything."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def need_programs(*names):
    for name in names:
        need(shutil.which(name), f"the program {name}")


def memory_hierarchy():
    mounted = hierarchies()
    return mounted.get("memory") or mounted.get(UNIFIED)


def has_cgroups():
    hierarchy = memory_hierarchy()
    return bool(hierarchy) and os.access(hierarchy.own, os.W_OK)


def until(condition, what="the condition", patience=PATIENCE):
    """The first true value of `condition()`."""
    deadline = (asked := time.monotonic()) + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # One that starts a process must leave time for what it waits for.
        time.sleep(max(0.25 if IN_GUEST else 0.02, min(2 * (time.monotonic() - asked), 1)))
        asked = time.monotonic()
    return value
