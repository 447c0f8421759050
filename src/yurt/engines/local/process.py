"""A worker that is a plain process of this machine."""

import asyncio
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from shlex import quote
from typing import Any

from yurt.base import procfs
from yurt.base.kernel_files import read_number
from yurt.base.process_tree import ProcessTree
from yurt.base.units import KIB
from yurt.engines.local.supervise import Exit, Supervised
from yurt.machine import subreaper, sweep
from yurt.machine.cgroups.base import Cgroup
from yurt.model.scripts import DEFAULT_SHELL
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Inherit, Io, Terminal, Worker

Environment = Mapping[bytes, str | bytes]

_NOT_STARTED = 125
_LONGEST_INLINE = 16_000
_TREE = ProcessTree()
_SHELL_VARIABLES = ("PWD", "OLDPWD", "SHLVL", "_", "IFS", "OPTIND", "PPID", "LINENO", "PS1", "PS2")


class Exits:
    """Notices when children end, without reaping them and without a handler for SIGCHLD.

    One poller for all is cheaper than adding each child to the event loop's own.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._poller = select.epoll()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._loop.add_reader(self._poller, self._tell)

    def watch(self, pid: int, on_exit: Callable[[], None]) -> None:
        try:
            descriptor = os.pidfd_open(pid)
        except (OSError, AttributeError):  # Before Linux 5.3, and in some sandboxes.
            threading.Thread(target=self._wait_in_thread, args=[pid, on_exit], daemon=True).start()
        else:
            self._callbacks[descriptor] = on_exit
            self._poller.register(descriptor, select.EPOLLIN | select.EPOLLONESHOT)

    def close(self) -> None:
        self._loop.remove_reader(self._poller)
        self._poller.close()
        while self._callbacks:
            os.close(self._callbacks.popitem()[0])

    def _tell(self) -> None:
        for descriptor, _ in self._poller.poll(0, 64):
            os.close(descriptor)
            self._callbacks.pop(descriptor)()

    def _wait_in_thread(self, pid: int, on_exit: Callable[[], None]) -> None:
        with suppress(ChildProcessError):  # The child has been reaped already.
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(on_exit)


@cache
def _signals_to_reset() -> list[int]:
    """The signals that Python ignores. Those that nobody ignores are listed to spare libc calls."""
    own = (signal.SIGPIPE, signal.SIGXFSZ)
    numbers = (*range(1, 32), *range(signal.SIGRTMIN, signal.NSIG))  # libc keeps those between.
    return [n for n in numbers if n in own or signal.getsignal(n) != signal.SIG_IGN]


_our_peak = 0  # yurt's own high-water mark in KiB, as last read.


def _is_own_peak(kibibytes: int) -> bool:
    """A child starts with its parent's high-water mark, so only a higher one is its own."""
    global _our_peak
    if kibibytes > 1.05 * _our_peak:
        # Not from getrusage, whose figure includes the mark of whatever started yurt.
        _our_peak = procfs.status_field("self", "VmHWM")
    return kibibytes > 1.05 * _our_peak


def _stream_actions(log: int | None, io: Io) -> list[tuple[Any, ...]]:
    if isinstance(io, Inherit):
        pairs = (dict(enumerate(io.streams)) | io.descriptors).items()
        return [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in pairs if ours != theirs]
    return [
        (os.POSIX_SPAWN_DUP2, log, 1),
        (os.POSIX_SPAWN_DUP2, log, 2),
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
    ]


def _restoring(env: Environment) -> list[str]:
    """A prefix that undoes what the launching shell does to the environment."""
    values = {name: env.get(name.encode()) for name in _SHELL_VARIABLES}
    unset = [word for name, value in values.items() if value is None for word in ("-u", name)]
    kept = [f"{name}={os.fsdecode(value)}" for name, value in values.items() if value is not None]
    return ["/usr/bin/env", *unset, *kept]


class Process(Supervised):
    """A command that starts through a shell, which joins the cgroups and then becomes the command.

    That puts the job inside before its first instruction, at half the cost of forking Python.
    """

    def __init__(self, worker: Worker, code_file: str, grace: float, cgroup: Cgroup | None) -> None:
        super().__init__(worker, code_file, grace)
        self.cgroup = cgroup
        # A command with the caller's streams keeps the caller's terminal too.
        self._has_own_session = not isinstance(worker.io, Inherit)
        self._refusal_file = f"{code_file}.refused"
        self._join_files: list[str] = []
        self._pid = 0
        self._is_removed = False

    def start(self, join_files: list[str], env: Environment, exits: Exits) -> None:
        self._spawn(self._launcher(join_files, env), env)
        exits.watch(self._pid, self._reap)
        self.began()

    def _launcher(self, join_files: list[str], env: Environment) -> list[str]:
        self._join_files = join_files
        refuse = f">{quote(self._refusal_file)}; exit {_NOT_STARTED}"
        steps = [f"echo 0 >{quote(file)}" for file in join_files]
        steps.append(f"cd {quote(str(self.worker.workspace))}")
        prelude = "".join([f"{step} || {{ echo {n} {refuse}; }}; " for n, step in enumerate(steps)])
        if isinstance(self.worker.io, Terminal) and (terminal := self.open_log()):
            # A terminal that the session's leader opens becomes /dev/tty. The leader's end sends
            # HUP, which must not end what the command has left to finish.
            prelude += f"exec <>{os.ttyname(terminal)}; trap '' HUP; "
        command = self.worker.command
        # `env` would take a program with = in its name for a variable.
        if isinstance(self.worker.io, Inherit) and "=" not in command[0]:
            command = (*_restoring(env), *command)
        *shell, script = command
        if shell == [*DEFAULT_SHELL, "-c"] and len(script) < _LONGEST_INLINE:
            # Spare a second shell. The prelude has no newline, to keep the script's line numbers.
            return [*shell, prelude + script]
        return ["/bin/sh", "-c", prelude + 'exec "$@"', "yurt", *command]

    def _spawn(self, argv: list[str], env: Environment) -> None:
        self._pid = os.posix_spawn(
            argv[0],
            argv,
            env,
            file_actions=_stream_actions(self.open_log(), self.worker.io),
            setsid=self._has_own_session,
            setsigdef=_signals_to_reset(),
        )

    def poll(self) -> None:
        event = self._pid and os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if event and event.si_code != os.CLD_TRAPPED:  # A hold is reported too.
            self._reap()

    def _reap(self) -> None:
        if not self._pid:
            return
        _, status, usage = os.wait4(self._pid, 0)
        self._pid = 0
        largest = usage.ru_maxrss * KIB if _is_own_peak(usage.ru_maxrss) else 0
        traffic = 512 * (usage.ru_inblock + usage.ru_oublock)
        self.exited(Exit.of(status, largest, traffic, usage.ru_utime + usage.ru_stime))

    def pids(self) -> list[int]:
        pids = self.cgroup.pids() if self.cgroup else []
        # The launcher may not have joined yet.
        return [self._pid, *pids] if self._pid and self._pid not in pids else pids

    def clear_if_vacant(self) -> bool:
        # The kernel removes only an empty cgroup, which saves listing it first.
        self._is_removed = bool(self.cgroup and self.cgroup.remove_if_empty())
        return self._is_removed

    def kill(self) -> None:
        super().kill()
        if self.cgroup:
            self.cgroup.kill()

    async def release(self, ending: Ending) -> None:
        step = read_number(self._refusal_file) if ending.exit_code == _NOT_STARTED else None
        if step is not None:
            reason = f"cannot enter the workspace {self.worker.workspace}"
            if step < len(self._join_files):
                reason = f"cannot join the cgroup {os.path.dirname(self._join_files[step])}"
            ending.outcome, ending.exit_code, ending.detail = Outcome.START_FAILED, None, reason
            ending.peak_bytes = None
        # The kernel may take a moment to let go of a cgroup whose processes are all dead.
        for _ in range(200):
            if self.cgroup is None or self._is_removed or self.cgroup.remove():
                break
            self.cgroup.kill()
            await asyncio.sleep(0.005)


class SubreapedProcess(Process):
    """A process with no cgroup of yurt's around it, held by a subreaper instead."""

    _lacked_a_process = False

    def start(self, join_files: list[str], env: Environment, exits: Exits) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            script = [
                sys.executable,
                "-I",
                "-S",
                subreaper.__file__,
                str(theirs.fileno()),
                f"{os.path.dirname(self._code_file)}/{sweep.SUBREAPERS}",
                str(int(self._has_own_session)),
            ]
            try:
                self._spawn([*script, *self._launcher(join_files, env)], env)
            except OSError:
                self._channel.close()
                raise
        self._subreaper_gone = self._loop.create_future()
        self._loop.add_reader(self._channel, self._read_report)
        exits.watch(self._pid, self._reap_subreaper)
        self.began()

    def poll(self) -> None:
        with suppress(OSError):
            if self._channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                self._read_report()

    def _read_report(self) -> None:
        self._loop.remove_reader(self._channel)
        with suppress(OSError, ValueError):
            report = self._channel.recv(256, socket.MSG_DONTWAIT)
            self._lacked_a_process = report == subreaper.NO_PROCESS
            status, largest, cpu_seconds = report.split()
            self.exited(Exit.of(int(status), int(largest) * KIB, 0, float(cpu_seconds)))
        self.exited(Exit(None))

    def _reap_subreaper(self) -> None:
        os.waitpid(self._pid, 0)
        self._pid = 0
        self._subreaper_gone.set_result(None)

    def pids(self) -> list[int]:
        return subreaper.descendants(self._pid) if self._pid else []

    def own_pids(self) -> list[int]:
        """For sampling, which comes too often to read every process of the machine each time."""
        return _TREE.below(self._pid) if self._pid else []

    async def wait(self) -> Ending:
        try:
            return await super().wait()
        except asyncio.CancelledError:  # yurt has given up, and the subreaper must end the job.
            if self._channel.fileno() >= 0:
                self._loop.remove_reader(self._channel)
                self._channel.close()
            raise

    async def release(self, ending: Ending) -> None:
        if self._lacked_a_process:
            ending.outcome = Outcome.START_FAILED
            ending.detail = "there are too few processes; raise 'ulimit -u' or TasksMax"
        self._channel.close()
        await asyncio.wait([self._subreaper_gone], timeout=5)
        await super().release(ending)
