"""Interception on aarch64, whose calls and registers differ, in an emulated guest."""

import pytest

from tests.rigs import arm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

SCRIPT = """
printf 'all: a.s b.s\\n%%.s: %%.c\\n\\tgcc -S $<\\n' >Makefile
echo 'int a;' >a.c; echo 'int b;' >b.c
make -s; mkdir plain; mv *.s plain
yurt build --step 'busybox' -- python3 tool.py
cmp a.s plain/a.s; cmp b.s plain/b.s
python3 restart.py
"""
TOOL = """
import os, subprocess
subprocess.run(["make", "-sj2"], check=True)
subprocess.run(["env"], executable="/bin/busybox", env={"odd-name": "kept"}, check=True)
subprocess.run(["sh", "-c", "for _ in 1 2 3 4 5 6 7 8; do sh -c ': & exec /usr/bin/make -v >/dev/null' || exit; done"], check=True)
os.execve(os.open("/bin/busybox", os.O_RDONLY), ["echo", "by descriptor"], {})
"""
RESTART = """
import subprocess
from yurt.builds.intercept.tracee import Tracee
from yurt.builds.tools.command import Program
busy = subprocess.Popen(["sh", "-c", "echo; while :; do :; done"], stdout=subprocess.PIPE, text=True)
busy.stdout.readline()
with Tracee(busy.pid) as tracee:
    tracee.become(Program("/bin/sh", ["sh", "-c", "echo began $HOW"], {"HOW": "again"}))
print(busy.communicate()[0])
"""


def test_steps_are_caught_for_a_user_under_yama():
    output = arm.run({"script": SCRIPT, "tool.py": TOOL, "restart.py": RESTART})
    lines = output.splitlines()
    assert {"odd-name=kept", "by descriptor", "began again", "status 0"} <= set(lines), output
    assert "yurt: 4 steps in " in output
    assert "only gcc" not in output
