"""Runs tests/systemd under a real systemd, in an emulated guest."""

import os
import shlex
import subprocess

import pytest

from tests.rigs.guests import assert_passed, boot, pytest_on
from tests.rigs.needs import need, need_programs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1600)]


def test_under_systemd():
    need_programs("systemctl", "dbus-daemon", "podman", "crun", "newuidmap")
    need_programs("gcc", "clang", "cargo", "make", "ninja", "cmake", "ccache")
    need(os.path.exists("/usr/share/pam-configs/systemd"), "libpam-systemd")
    need(os.path.exists("/usr/lib/systemd/user/dbus.socket"), "dbus-user-session")
    # Asked here, since rustup finds no toolchain from the guest's home.
    sysroot = subprocess.check_output(["rustc", "--print=sysroot"], text=True).strip()
    setup = f"export RUST_SYSROOT={shlex.quote(sysroot)}"
    assert_passed(boot("systemd", f"{setup}; {pytest_on('tests/systemd')}"), 19)
