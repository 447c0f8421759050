"""Stops a thread of another process for a moment, to read and change its registers."""

import ctypes
import os
import signal
from contextlib import suppress
from enum import Enum, auto
from typing import Self

from msgspec import Struct

_DETACH, _GETREGSET, _SETREGSET, _SEIZE, _INTERRUPT = 17, 0x4204, 0x4205, 0x4206, 0x4207
_SYSCALL, _GETSIGINFO = 24, 0x4202
_MARK_CALLS = 1  # PTRACE_O_TRACESYSGOOD
_GENERAL_REGISTERS = 1
ANY_THREAD = 0x40000000  # __WALL
_libc = ctypes.CDLL(None, use_errno=True)


class Stop(Enum):
    ASKED = auto()  # By its tracer.
    GROUP = auto()  # As by Ctrl-Z.
    SIGNAL = auto()  # One is about to be delivered.
    CALL = auto()


class Architecture(Struct, frozen=True, kw_only=True):
    """Where each register is among those that ptrace gives."""

    count: int
    arguments: tuple[int, int, int]
    number: int
    counter: int
    stack: int
    restart: int | None  # The register by which the kernel restarts an interrupted call.
    call: bytes  # The instruction.


_ARCHITECTURES = {
    "x86_64": Architecture(
        count=27,
        arguments=(14, 13, 12),
        number=10,
        counter=16,
        stack=19,
        restart=15,
        call=b"\x0f\x05",
    ),
    "aarch64": Architecture(
        count=34,
        arguments=(0, 1, 2),
        number=8,
        counter=32,
        stack=31,
        restart=None,
        call=b"\x01\x00\x00\xd4",
    ),
}


class Traced:
    """A thread that has been told to stop, and goes on when the `with` block ends."""

    def __init__(self, thread: int) -> None:
        """Raises OSError if the thread has gone, or may not be traced."""
        self.thread, self.machine = thread, _ARCHITECTURES[os.uname().machine]
        self.registers = (ctypes.c_uint64 * self.machine.count)()
        self.signal: int | None = None  # The signal to deliver, known once it has stopped.
        self._ptrace(_SEIZE, 0, _MARK_CALLS)
        with suppress(ProcessLookupError):
            self._ptrace(_INTERRUPT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError):
            self.await_stop()
            self.detach()

    def detach(self) -> None:
        self._ptrace(_DETACH, 0, self.signal or 0)

    def go_on_to_call(self) -> None:
        """Let it run until it enters or leaves a system call."""
        self._ptrace(_SYSCALL, 0, self.signal or 0)

    def poll(self) -> Stop:
        """Why it has stopped. Raises ProcessLookupError if it runs, or has gone."""
        info = (ctypes.c_int * 32)()
        self._ptrace(_GETSIGINFO, 0, ctypes.addressof(info))
        self._transfer(_GETREGSET)
        number, code, self.signal = info[0], info[2], 0
        if code > 0 and code >> 8:
            return Stop.ASKED if number == signal.SIGTRAP else Stop.GROUP
        if code == signal.SIGTRAP | 0x80 and number == signal.SIGTRAP:
            return Stop.CALL
        self.signal = number
        return Stop.SIGNAL

    def await_stop(self) -> None:
        if self.signal is not None:
            return
        # An exit is left for whoever reaps this process's children and tracees.
        options = os.WSTOPPED | os.WEXITED | os.WNOWAIT | ANY_THREAD
        event = os.waitid(os.P_PID, self.thread, options)
        if not event or event.si_code != os.CLD_TRAPPED:
            raise ProcessLookupError
        self.signal = 0 if event.si_status >> 8 else event.si_status
        self._transfer(_GETREGSET)

    def store_registers(self) -> None:
        self._transfer(_SETREGSET)

    def _transfer(self, request: int) -> None:
        registers = self.registers
        vector = (ctypes.c_uint64 * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
        self._ptrace(request, _GENERAL_REGISTERS, ctypes.addressof(vector))

    def _ptrace(self, request: int, address: int = 0, data: int = 0) -> None:
        if _libc.ptrace(request, self.thread, *map(ctypes.c_void_p, (address, data))):
            error = ctypes.get_errno()
            raise OSError(error, os.strerror(error))
