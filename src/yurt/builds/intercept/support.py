"""Finds out whether programs can be intercepted here, by trying each part of it."""

import errno
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from yurt.base.procfs import path_to
from yurt.builds.intercept import seccomp
from yurt.builds.intercept.tracee import ProcessMemory, Tracee
from yurt.model.starting import Finding

_OLDEST_KERNEL = (5, 8)  # The first to let a call go on and to tell when no process is left.


def obstacle() -> str | None:
    """Why programs cannot be intercepted here."""
    system = os.uname()
    if system.machine not in seccomp.MACHINES or sys.maxsize < 2**32:
        return "this is not a 64-bit x86 or Arm system"
    if tuple(map(int, re.findall(r"\d+", system.release)[:2])) < _OLDEST_KERNEL:
        return "Linux is older than {}.{}".format(*_OLDEST_KERNEL)
    if os.readlink("/proc/self") != str(os.getpid()):
        return "/proc is that of another PID namespace"
    return _seccomp_obstacle() or _ptrace_obstacle()


def examine() -> Finding:
    if why := obstacle():
        text = f"only gcc, cargo and yurt-step make steps, since {why}"
        return Finding("builds", False, text, "put yurt-step before any other compiler")
    return Finding("builds", True, "programs are intercepted, so every known compiler is a step")


def executable(script: str) -> str:
    """A path to the script that lasts as long as this process, and works under noexec mounts."""
    with open(os.memfd_create("step.sh"), "wb") as file:
        file.write(os.fsencode(script))
        # A file that is open for writing cannot be run.
        return path_to(os.open(path_to(file.fileno()), os.O_RDONLY))


def _seccomp_obstacle() -> str | None:
    try:
        with ThreadPoolExecutor(1) as thread:  # The filter ends with its thread.
            os.close(thread.submit(seccomp.install).result())
    except OSError as error:
        if error.errno == errno.EBUSY:
            return "another seccomp listener is in place"
        return f"seccomp is refused: {error.strerror}"
    return None


def _ptrace_obstacle() -> str | None:
    reader, writer = os.pipe()
    try:
        script, stdin = executable("#!/bin/sh\nread -r _"), [(os.POSIX_SPAWN_DUP2, reader, 0)]
        child = os.posix_spawn(script, ["sh"], {}, file_actions=stdin)
    except OSError:
        return "scripts in memory may not run, as under vm.memfd_noexec"
    try:
        with Tracee(child) as tracee, ProcessMemory(child, os.O_RDWR):
            tracee.await_stop()
    except OSError:
        return "ptrace is forbidden, as by kernel.yama.ptrace_scope, or yurt is being traced"
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(reader)
        os.close(writer)
    return None
