"""Holds processes still, in a way that neither they nor their parents can notice.

SIGSTOP would not do: a shell with job control takes it for the command's end, and the kernel hangs
up an orphaned group that has a stopped member. So each thread is stopped with ptrace.

Any stop cuts short a large write to a pipe or socket, and a large read of /dev/zero, and many
programs take the part for the whole. So the write is finished, and the read is repeated.
"""

import asyncio
import os
import signal
from collections.abc import Iterable
from contextlib import suppress

from yurt.base import procfs, ptrace
from yurt.base.kernel_files import read

_ATTEND_SECONDS, _RESTING_SECONDS = 0.002, 0.05
_DEVICES = frozenset({"/dev/zero", "/dev/random", "/dev/urandom"})
_READS, _WRITES = {"x86_64": ((0, 17), (1, 44)), "aarch64": ((63, 67), (64, 206))}.get(
    os.uname().machine, ((), ())
)
_AT_ENTRY = -38  # A call's result is -ENOSYS until it has run.
_INTERRUPTED = range(-516, -511)  # The kernel's own results for a call that it would restart.


class Hold:
    """Threads that may not be traced go on, and then only the kernel's limits hold them."""

    def __init__(self) -> None:
        self._threads: dict[int, _Thread] = {}
        self._is_released = False
        self._timer: asyncio.TimerHandle | None = None

    def add(self, pids: Iterable[int]) -> bool:
        """True if any thread was new."""
        self._is_released, known = False, len(self._threads)
        for thread in (thread for pid in pids for thread in procfs.threads_of(pid)):
            if _READS and thread not in self._threads and _is_safe_to_stop(thread):
                with suppress(OSError):
                    self._threads[thread] = _Thread(thread)
        is_new = len(self._threads) > known
        self._attend()
        return is_new

    def release(self) -> None:
        self._is_released = True
        self._attend()

    def _attend(self) -> None:
        """Call again for as long as any thread is traced, since its end is told to yurt first."""
        if self._timer:
            self._timer.cancel()
        is_moving = False
        for number, thread in list(self._threads.items()):
            try:
                is_moving |= not (is_still := thread.is_still())
                if is_still and self._is_released:
                    thread.detach()
                    del self._threads[number]
            except OSError:  # It has yet to stop, is in its write, or has been killed.
                is_moving = True
                if _has_ended(number):
                    del self._threads[number]
        if self._threads:
            pause = _ATTEND_SECONDS if is_moving else _RESTING_SECONDS
            self._timer = asyncio.get_running_loop().call_later(pause, self._attend)


class _Thread(ptrace.Traced):
    _is_mended = False
    _before_write: list[int] | None = None  # The registers after the write that is being finished.
    _written = 0

    def is_still(self) -> bool:
        """Whether it has stopped with no call cut short. Raises OSError while it runs."""
        stop = self.poll()
        if self._before_write:
            return self._follow_write(stop)
        if self._is_mended or self.machine.restart is None:
            return True
        self._is_mended = True
        call, got = self.registers[self.machine.restart], self._result
        descriptor, _, wanted = (self.registers[each] for each in self.machine.arguments)
        if 0 < got < wanted and call in _READS and _is_device(self.thread, descriptor):
            self._repeat(call)
        elif 0 < got < wanted and call in _WRITES:
            self._before_write, self._written = list(self.registers), got
            return self._follow_write(stop) if self.signal else self._write_the_rest()
        return True

    @property
    def _result(self) -> int:
        return (self.registers[self.machine.number] + 2**63) % 2**64 - 2**63

    def _follow_write(self, stop: ptrace.Stop) -> bool:
        assert self._before_write
        if stop is ptrace.Stop.CALL:
            if self._result == _AT_ENTRY:
                self.go_on_to_call()
                return False
            self._written += max(0, self._result)
            is_short = self._written < self._before_write[self.machine.arguments[2]]
            if is_short and (self._result > 0 or self._result in _INTERRUPTED):
                return self._write_the_rest()
        elif stop is not ptrace.Stop.GROUP and not _is_caught(self.thread, self.signal):
            # A signal with no handler would not have disturbed a thread that nobody traces.
            return self._write_the_rest()
        self.registers[:], self._before_write = [*self._before_write], None
        self.registers[self.machine.number] = self._written
        self.store_registers()
        return True

    def _write_the_rest(self) -> bool:
        assert self._before_write
        assert self.machine.restart is not None
        _, buffer, length = self.machine.arguments
        self.registers[:] = [*self._before_write]
        self.registers[buffer] += self._written
        self.registers[length] -= self._written
        self._repeat(self.registers[self.machine.restart])
        self.go_on_to_call()
        return False

    def _repeat(self, call: int) -> None:
        machine, registers = self.machine, self.registers
        assert machine.restart is not None
        registers[machine.counter] -= len(machine.call)
        registers[machine.number], registers[machine.restart] = call, -1
        self.store_registers()


def _is_safe_to_stop(thread: int) -> bool:
    """On aarch64 a call's result takes the place of its descriptor, so no call can be mended."""
    if os.uname().machine == "x86_64":
        return True
    call = read(f"/proc/{thread}/syscall").partition(" ")[0]
    return not (_is_device(thread, 0) or call in map(str, _WRITES))


def _is_device(thread: int, descriptor: int) -> bool:
    with suppress(OSError):
        return procfs.file_at(thread, descriptor) in _DEVICES
    return False


def _is_caught(thread: int, number: int | None) -> bool:
    return bool(number and procfs.status_field(thread, "SigCgt", 16) >> (number - 1) & 1)


def _has_ended(thread: int) -> bool:
    """Pass on the end of a thread to its parent. The engine reaps yurt's own child."""
    options = os.WEXITED | os.WNOHANG | ptrace.ANY_THREAD
    try:
        event = os.waitid(os.P_PID, thread, options | os.WNOWAIT)
    except ChildProcessError:
        return True
    if not event or event.si_code == os.CLD_TRAPPED:
        return False
    is_leader = procfs.status_field(thread, "Tgid") == thread
    if not (is_leader and procfs.parent_of(thread) == os.getpid()):
        os.waitid(os.P_PID, thread, options)
    return True


def has_ending_signal(pids: Iterable[int]) -> bool:
    """Whether one of these processes has been told to end, and has yet to act on that."""
    mask = sum(1 << (each - 1) for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM))
    return any(procfs.status_field(pid, "ShdPnd", 16) & mask for pid in pids)
