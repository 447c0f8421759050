"""The seccomp filter that holds each `execve` until a listener answers.

This file needs only the standard library, and runs as a script in two ways:
`seccomp.py start SOCKET_FD COMMAND...` installs the filter, sends its listener down the socket, and
becomes the command. `seccomp.py allow LISTENER_FD` lets every call go on.
"""

import ctypes
import errno
import os
import struct
import sys

# For each machine: its AUDIT_ARCH, and the numbers of seccomp, execve, execveat and rt_sigaction.
MACHINES = {"x86_64": (0xC000003E, 317, 59, 322, 13), "aarch64": (0xC00000B7, 277, 221, 281, 134)}
ARCHITECTURE, SECCOMP, EXECVE, EXECVEAT, SIGACTION = MACHINES.get(os.uname().machine, (0,) * 5)

RECEIVE, SEND, SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
NOTIFICATION = struct.Struct("=QIIiIQ6Q")  # id, thread, flags, call, architecture, address, args
RESPONSE = struct.Struct("=QqiI")  # id, value, error, flags
CONTINUE = 1

_SET_MODE_FILTER = 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1 << 2, 1 << 3, 1 << 5
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_PR_SET_NO_NEW_PRIVS = 38
_SIGINT, _SIGPIPE, _SIGCHLD, _SIGXFSZ, _SIG_DFL, _SIG_IGN = 2, 13, 17, 25, 0, 1

libc = ctypes.CDLL(None, use_errno=True)


def install() -> int:
    """Filter the calling thread and all that it starts, and return the listener."""
    # The columns: code, instructions to skip if a test holds and if it does not, operand.
    instructions = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),  # 32-bit programs number their calls differently.
        (_IF_EQUAL, 0, 8, ARCHITECTURE),
        (_LOAD, 0, 0, _NUMBER_AT),
        (_IF_EQUAL, 7, 0, EXECVE),
        (_IF_EQUAL, 6, 0, EXECVEAT),
        # Also sigaction(SIGCHLD, ..., NULL), as dash calls it: see `Listener`.
        (_IF_EQUAL, 0, 4, SIGACTION),
        (_LOAD, 0, 0, _ARGUMENTS_AT),
        (_IF_EQUAL, 0, 2, _SIGCHLD),
        (_LOAD, 0, 0, _ARGUMENTS_AT + 16),
        (_IF_EQUAL, 1, 0, 0),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOTIFY),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    # Without SPEC_ALLOW, kernels before 5.16 turn on mitigations that slow a compiler down.
    flags, is_unprivileged = _NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE_RECV, False
    while (listener := libc.syscall(SECCOMP, _SET_MODE_FILTER, flags, program)) < 0:
        error = ctypes.get_errno()
        if error == errno.EINVAL and flags & _WAIT_KILLABLE_RECV:  # Before Linux 5.19.
            flags &= ~_WAIT_KILLABLE_RECV
        elif error == errno.EACCES and not is_unprivileged:
            is_unprivileged = True
            prctl(_PR_SET_NO_NEW_PRIVS, 1)
        else:
            raise OSError(error, os.strerror(error))
    return int(listener)


def prctl(option: int, value: int) -> None:
    libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _start(channel: int, command: list[bytes]) -> None:
    import _socket

    # Undo what Python does to signals. Python handles INT only if that was not ignored.
    if libc.signal(_SIGINT, _SIG_DFL) == _SIG_IGN:
        libc.signal(_SIGINT, _SIG_IGN)
    libc.signal(_SIGPIPE, _SIG_DFL)
    libc.signal(_SIGXFSZ, _SIG_DFL)
    os.set_inheritable(channel, False)
    connection, received = _socket.socket(fileno=channel), b""
    while data := connection.recv(1 << 16):
        received += data
    env = received.split(b"\0")[:-1]
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", install()))
    connection.sendmsg([b"%d" % os.getpid()], [rights])
    libc.execvpe(command[0], _array(command), _array(env))
    error = ctypes.get_errno()
    os.write(2, b"yurt: %s: %s\n" % (command[0], os.strerror(error).encode()))
    os._exit(127 if error == errno.ENOENT else 126)


def _array(strings: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(strings) + 1))(*strings, None)


def _allow(listener: int) -> None:
    import contextlib
    import fcntl
    import select

    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while poller.poll()[0][1] & select.POLLIN:  # Anything else means that no process is left.
        with contextlib.suppress(FileNotFoundError, InterruptedError):
            call = NOTIFICATION.unpack(fcntl.ioctl(listener, RECEIVE, bytes(NOTIFICATION.size)))
            fcntl.ioctl(listener, SEND, RESPONSE.pack(call[0], 0, 0, CONTINUE))


if __name__ == "__main__":
    if sys.argv[1] == "start":
        _start(int(sys.argv[2]), list(map(os.fsencode, sys.argv[3:])))
    else:
        _allow(int(sys.argv[2]))
