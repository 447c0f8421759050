"""Receives the calls that the seccomp filter holds, and answers them."""

import fcntl
import os
import select
import signal
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from yurt.base import procfs
from yurt.builds.intercept import seccomp
from yurt.builds.intercept.tracee import ProcessMemory

_THREADS = 2
_SHELLS = ("dash", "busybox")
_SA_RESTART = 0x10000000
_SYNC_WAKE_UP = 1  # Linux 6.6: caller and listener hand a core to each other.
_RESTART = 513  # ERESTARTNOINTR, which the kernel never lets a process see.
_AT_FDCWD = -100
_BLANK = bytes(seccomp.NOTIFICATION.size)


class Call(Struct, frozen=True):
    """An `execve` that waits for its answer. The addresses are in the caller's memory."""

    id: int
    thread: int
    return_address: int
    folder: int | None  # The descriptor to which `execveat` makes the path relative.
    path: int
    argv: int
    env: int


class Listener:
    """Until a call is received, a signal whose handler lacks SA_RESTART makes it fail with EINTR.

    Two things prevent that. Several threads wait in the kernel, where they receive a call at once,
    however busy Python is. And a shell's handler for SIGCHLD is given SA_RESTART as it is set,
    or `a & exec b` would fail whenever `a` ended at that moment.
    """

    def __init__(self, on_call: Callable[[Call], None]) -> None:
        """`on_call` is called in other threads, and must see to it that each call is answered."""
        self._descriptor, self._on_call = -1, on_call

    def start(self, descriptor: int) -> None:
        self._descriptor = descriptor
        with suppress(OSError):
            fcntl.ioctl(descriptor, seccomp.SET_FLAGS, _SYNC_WAKE_UP)
        for _ in range(_THREADS):  # Nothing can wake them, so they end with this process.
            threading.Thread(target=self._receive, daemon=True).start()

    def allow(self, call: Call) -> None:
        self._answer(call.id, 0, seccomp.CONTINUE)

    def refuse(self, call: Call, error: int) -> None:
        self._answer(call.id, -error, 0)

    def restart(self, call: Call) -> None:
        """Have the kernel repeat the call. Use it only once ptrace has interrupted the caller."""
        self._answer(call.id, -_RESTART, 0)

    def hand_over(self) -> None:
        """Leave a listener behind for processes that outlive the build, or they could not exec."""
        if self._descriptor >= 0 and self._is_in_use():
            os.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-S", seccomp.__file__, "allow", "0"],
                {},
                setsid=True,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, self._descriptor, 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
            )

    def _is_in_use(self) -> bool:
        poller = select.poll()
        poller.register(self._descriptor, select.POLLHUP)
        return not poller.poll(0)

    def _answer(self, id: int, error: int, flags: int) -> None:
        response = seccomp.RESPONSE.pack(id, 0, error, flags)
        while True:
            try:
                fcntl.ioctl(self._descriptor, seccomp.SEND, response)
            except InterruptedError:
                continue
            except FileNotFoundError:  # The caller has been killed, or will call again.
                pass
            return

    def _receive(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            try:
                raw = fcntl.ioctl(self._descriptor, seccomp.RECEIVE, _BLANK)
            except (FileNotFoundError, InterruptedError):
                if self._is_in_use():
                    continue
                return
            id, thread, _, number, _, address, *args = seccomp.NOTIFICATION.unpack(raw)
            if number == seccomp.SIGACTION:
                _restart_after_signal(thread, args[1])
                self._answer(id, 0, seccomp.CONTINUE)
                continue
            folder = None
            if number == seccomp.EXECVEAT:
                (folder,) = struct.unpack("i", struct.pack("I", args.pop(0) & 0xFFFFFFFF))
            self._on_call(
                Call(id, thread, address, None if folder == _AT_FDCWD else folder, *args[:3])
            )


def _restart_after_signal(thread: int, action: int) -> None:
    """`action` is the address of libc's own copy, which has the handler and then the flags."""
    with suppress(OSError):
        if action and os.path.basename(procfs.program_of(thread)) in _SHELLS:
            with ProcessMemory(thread, os.O_RDWR) as memory:
                memory.write(action + 8, struct.pack("Q", memory.word(action + 8) | _SA_RESTART))
