"""A service's jobs stay under its limits, and need nobody to be logged in."""

import os
import subprocess

from tests.rigs.units import PLACES, systemctl

SERVICE = ["systemd-run", "--quiet", "--wait", "--pipe", "--collect"]
# The guest has no network but its own loopback.
PROBE = "bash -c 'cat /proc/self/cgroup; echo >/dev/udp/127.0.0.1/9 && echo sent || echo denied'"


def test_an_auto_job_is_denied_the_network_by_the_unit_and_by_its_slice(work):
    systemctl("set-property", "--runtime", "walled.slice", "IPAddressDeny=any")
    script = f"exec yurt exec --memory-max 100MB -- {PROBE}"
    in_unit, in_slice = (
        work.run_in([*SERVICE, flag], script)
        for flag in ("--property=IPAddressDeny=any", "--slice=walled.slice")
    )
    assert "a scope would escape IPAddressDeny" in in_unit
    assert "0::/walled.slice/walled-yurt_auto_" in in_slice
    assert "best effort" not in in_slice
    assert in_unit.endswith("denied\n")
    assert in_slice.endswith("denied\n")


def test_a_users_service_takes_no_scope_from_a_manager_that_a_logout_would_stop(work):
    os.mkfifo(work / "out")
    login = work.start_in(PLACES["login"], "echo >in; cat out")
    work.read("in")
    subprocess.run(["loginctl", "disable-linger", "tester"], check=True)
    try:
        output = work.run_in([*SERVICE, "--unit=ci", "--uid=tester"], f"exec yurt exec -- {PROBE}")
    finally:
        subprocess.run(["loginctl", "enable-linger", "tester"], check=True)
        (work / "out").write_text("")
    assert login.wait() == 0
    assert "runs only while they are logged in" in output
    assert output.endswith("0::/system.slice/ci.service\nsent\n")
