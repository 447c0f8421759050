"""Keeps a hold from changing what a program reads.

A stop signal cuts short a large read of /dev/zero or /dev/urandom, and dd takes what it got for the
whole block. Such a read is safe to repeat, so the thread is set back to its start.
"""

import os
from contextlib import suppress

from yurt.base import procfs
from yurt.base.kernel_files import read

_DEVICES = frozenset({"/dev/zero", "/dev/random", "/dev/urandom"})
_READ, _PREAD = 0, 17
# Elsewhere a call's result takes the place of its first argument, so it cannot be repeated.
_CAN_REPEAT = os.uname().machine == "x86_64"


def may_stop(pid: int) -> bool:
    """False if a read may be cut short that yurt could not repeat."""
    may_trace = _CAN_REPEAT and read(f"/proc/{pid}/syscall")  # The file takes the same right.
    return bool(may_trace) or _path_of(pid, 0) not in _DEVICES


def repeat(pid: int) -> None:
    """Call before a stopped process goes on."""
    if _CAN_REPEAT and not _DEVICES.isdisjoint(procfs.open_files(pid)):
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                _repeat_in(int(thread))


def _repeat_in(thread: int) -> None:
    from yurt.base.ptrace import Traced

    with Traced(thread) as traced:
        traced.await_stop()
        machine, registers = traced.machine, traced.registers
        assert machine.restart is not None
        descriptor, _, wanted = (registers[each] for each in machine.arguments)
        call, got = registers[machine.restart], registers[machine.number]
        is_short = call in (_READ, _PREAD) and 0 < got < wanted
        if is_short and _path_of(thread, descriptor) in _DEVICES:
            registers[machine.counter] -= len(machine.call)
            registers[machine.number] = call
            traced.store_registers()


def _path_of(pid: int, descriptor: int) -> str | None:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return None
