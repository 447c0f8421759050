"""Keeps hold of a job's processes where no cgroup of yurt's does.

Run as a script, with only the standard library:
`subreaper.py SOCKET_FD LOCK OWN_SESSION COMMAND...`.
A subreaper becomes the parent of every daemon that the job leaves, so the job is exactly its
descendants. This one reports the command's end on the socket, and kills the job if that closes.
"""

import contextlib
import os
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
NO_PROCESS = b"no process"  # The report for a command that could not be started.


def descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    zombies = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
            state, parent = stat.read().rpartition(b")")[2].split(None, 2)[:2]
            children.setdefault(int(parent), []).append(int(name))
            if state == b"Z" and len(os.listdir(f"/proc/{name}/task")) == 1:
                zombies.add(int(name))
    found = list(children.get(ancestor, ()))
    for pid in found:
        found += children.pop(pid, ())
    return [pid for pid in found if pid not in zombies]


def _kill_all_when_closed(channel: int) -> None:
    with contextlib.suppress(OSError):
        os.read(channel, 1)
    while True:  # The main thread exits once it has no child left.
        for pid in descendants(os.getpid()):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def main(channel: int, lock: str, own_session: bool, command: list[str]) -> None:
    import _thread
    import ctypes
    import fcntl

    fcntl.flock(os.open(lock, os.O_RDONLY | os.O_CREAT, 0o600), fcntl.LOCK_SH)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(channel, False)
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM"):
        if signal.getsignal(number := signal.Signals[f"SIG{name}"]) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # Python may have added a locale to os.environ.
    with open("/proc/self/environ", "rb") as file:
        env = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0") if entry)
    defaults = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        # The thread comes first, since a job that started without it could outlive yurt.
        _thread.start_new_thread(_kill_all_when_closed, (channel,))
        job = os.posix_spawn(command[0], command, env, setsid=own_session, setsigdef=defaults)
    except (RuntimeError, BlockingIOError):
        os.write(channel, NO_PROCESS)
        return
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status, usage = os.wait4(-1, 0)
            if pid == job:
                report = f"{status} {usage.ru_maxrss} {usage.ru_utime + usage.ru_stime}\n"
                with contextlib.suppress(OSError):
                    os.write(channel, report.encode())


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3] == "1", sys.argv[4:])
