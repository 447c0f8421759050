"""Where programs cannot be intercepted, or a build needs what interception takes away."""

import os
import shutil
import sys

import pytest

from tests.rigs.builds import CRATE, PROGRAM, plainly, source_of, write_tree
from tests.rigs.needs import need, need_programs

pytestmark = pytest.mark.slow
STEPS = {"main.c -g", "part.c -g", "link app"}
# Runs its arguments under a seccomp listener that allows everything.
LISTENING = """
import os, sys, threading
from yurt.builds.intercept import seccomp
from yurt.builds.intercept.listener import Listener

def start():
    descriptors.append(seccomp.install())
    installed.set()
    if not (pid := os.fork()):
        os.execv(sys.argv[1], sys.argv[1:])
    os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

descriptors, installed, listener = [], threading.Event(), Listener(lambda call: listener.allow(call))
threading.Thread(target=start).start()
installed.wait()
listener.start(descriptors[0])
"""
# What version 0.1 wrote for clang, less its function that edits PATH.
RELEASED_SHIM = """#!/bin/sh
yurt_real=/usr/bin/clang
[ -n "${YURT_BUILD-}" ] && [ -r "$YURT_BUILD/step.sh" ] && . "$YURT_BUILD/step.sh" &&
    yurt_step "$yurt_real" "$@"
exec "$yurt_real" "$@"
"""
# Root without CAP_SYS_ADMIN needs no_new_privs for a filter, as any other user does.
UNPRIVILEGED = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]


@pytest.fixture(autouse=True)
def tree(work):
    need_programs("gcc", "clang", "make", "cargo")
    write_tree(work, PROGRAM)


def test_gcc_is_caught_with_nothing_on_the_path_and_one_line_says_what_is_not(work):
    built = work.build("sh", "-c", "make -s; echo $PATH", flags=["--no-intercept", "--quiet"])
    assert (set(built.jobs), built.stdout) == (STEPS, f"{work.env['PATH']}\n")
    said = [line for line in built.stderr.splitlines() if "best effort" not in line]
    assert said == [
        "yurt: only gcc and yurt-step make steps, and no other compiler, since --no-intercept is given"
    ]


def test_cargo_is_caught_and_rustc_keeps_odd_variables(work):
    write_tree(work, CRATE | {"tests/it.rs": 'const _: &str = env!("CARGO_BIN_EXE_my-tool");\n'})
    test = ["cargo", "test", "--offline", "--no-run", "--test=it"]
    built = work.build(*test, flags=["--no-intercept"])
    assert (built.code, len(built.jobs), "only gcc, rustc" in built.stderr) == (0, 2, True), built
    assert "Compiling" not in plainly(work, " ".join(test))


def test_a_compiler_that_is_missed_is_named(work):
    (work / "big.c").write_text(source_of("big", 150))
    built = work.build("clang", "-c", "big.c", flags=["--no-intercept"])
    assert "/clang ran outside any step" in built.stderr


def test_a_shim_that_no_gcc_called_refuses_to_guess_whose_it_is(work):
    built = work.build("sh", "-c", "$(gcc -print-prog-name=cc1) part.c", flags=["--no-intercept"])
    assert (built.code, (work / "part.s").exists()) == (125, False)
    assert "unset COMPILER_PATH for 'gcc -print-prog-name'" in built.stderr


def test_a_glob_is_refused(work):
    refused = work.yurt("build", "--no-intercept", "--step=gen", "--", "touch", "ran")
    assert (refused.returncode, (work / "ran").exists()) == (125, False)
    assert "put yurt-step before the program" in refused.stderr


def test_under_another_listener_it_falls_back_by_itself(work):
    work.prefix = [sys.executable, "-c", LISTENING]
    built = work.build("make")
    assert set(built.jobs) == STEPS
    assert "since another seccomp listener is in place" in built.stderr


def test_under_a_tracer_it_falls_back_by_itself(work):
    need_programs("strace")
    work.prefix = ["strace", "-f", "-etrace=none", "-o/dev/null"]
    built = work.build("gcc", "-c", "part.c")
    assert (set(built.jobs), "ptrace is forbidden" in built.stderr) == ({"part.c"}, True)


@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [("strace -f -o/dev/null", "was tracing it"), ("unshare -rm", "in a sandbox or container")],
)
def test_a_compiler_that_is_out_of_reach_runs_and_is_named(work, wrapper, cause):
    need_programs(wrapper.split()[0])
    built = work.build(*wrapper.split(), "gcc", "-c", "part.c")
    assert (built.code, built.jobs, (work / "part.o").exists()) == (0, {}, True)
    assert "/cc1 ran outside any step" in built.stderr
    assert cause in built.stderr


def test_a_build_that_needs_a_setuid_program_is_told_the_flag(work):
    need(os.geteuid() == 0, "root, to make a setuid program")
    shutil.chown(shutil.copy("/usr/bin/id", work / "sudo"), 4242)
    (work / "sudo").chmod(0o4755)
    work.prefix, command = UNPRIVILEGED, ["sh", "-c", "test $(./sudo -u) = 4242"]
    built = work.build(*command)
    assert built.code == 1
    assert "sudo could not gain privileges" in built.stderr
    assert "give --no-intercept" in built.stderr
    assert work.build(*command, flags=["--no-intercept"]).code == 0


def test_a_tree_that_holds_the_path_of_a_released_shim_keeps_building(work, either_catcher):
    (shim := work / "clang").write_text(RELEASED_SHIM)
    shim.chmod(0o755)
    assert set(work.build("make", f"CC={shim}", flags=either_catcher).jobs) == STEPS


def test_the_doctor_says_which_way_is_in_use(work, sandbox):
    work.prefix = sandbox.prefix
    assert "programs are intercepted" in work.yurt("doctor").stdout
    work.prefix = [*sandbox.prefix, sys.executable, "-c", LISTENING]
    assert "another seccomp listener is in place" in work.yurt("doctor").stdout
