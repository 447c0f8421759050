"""Runs the tests marked `kernel` on a real cgroup v2 kernel, under emulation."""

import pytest

from tests.rigs.guests import assert_passed, boot

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1600)]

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


def test_as_root():
    assert_passed(boot("cgroup2", "tests/local -m kernel"), 20)


def test_as_a_user():
    # Eviction is slow to emulate, and the systemd guest tries it as a user.
    tests = "tests/local -m kernel -k 'not six_jobs and not nested_auto'"
    assert_passed(boot("cgroup2", tests, AS_USER), 20)
