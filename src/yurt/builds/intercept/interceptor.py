"""Decides what becomes of each `execve` of a build.

Most go on as they are. A step's is turned into one of step.sh, with the same process, folder and
descriptors. For each attempt that shell's child calls `execve` on a path that stands for the step,
and that call is turned back into the original.
"""

import asyncio
import errno
import logging
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import dropwhile
from shlex import quote

from msgspec.structs import replace

from yurt.base import procfs
from yurt.builds.catcher import Catcher, StepRequest
from yurt.builds.channel import Channel, Shell
from yurt.builds.intercept import processes, seccomp
from yurt.builds.intercept.listener import Call, Listener
from yurt.builds.intercept.programs import Candidate, Programs
from yurt.builds.intercept.support import executable
from yurt.builds.intercept.tracee import Environment, ProcessMemory, Tracee, string_at
from yurt.builds.intercept.unmanaged import Unmanaged
from yurt.builds.tools.command import Program
from yurt.builds.tools.paths import Paths
from yurt.builds.tools.table import read_command
from yurt.engines.parts import Processes

# No file can have these paths, so a call that names one is a message to the listener.
_ATTEMPT = "/dev/null/yurt/step/"
_JOIN = "/dev/null/yurt/join"
_JOINED = errno.EALREADY
_AS_STEP = 'printf yurt-step 2>/dev/null >/proc/$$/comm; yurt_step "$@"\n'
_CACHES = ("ccache", "sccache")
_NO_SCRIPT = frozenset({"-c", "-e", "-m"})  # After these, an interpreter's next word is no file.
_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT
_PR_SET_CHILD_SUBREAPER = 36
_log = logging.getLogger(__name__)


def join_outer_build(globs: Sequence[str]) -> bool:
    """Hand the globs to the build that this process is in. Return False if it is in none."""
    try:
        os.execv(_JOIN, ["yurt", *globs])
    except OSError as error:
        return error.errno == _JOINED


class Interceptor(Catcher):
    def __init__(
        self, channel: Channel, unmanaged: Unmanaged, workspace: str, globs: Sequence[str]
    ) -> None:
        super().__init__()
        self._programs = Programs(globs)
        self._unmanaged, self._workspace, self._on_error = unmanaged, workspace, channel.on_error
        self._loop = asyncio.get_running_loop()
        self._script = executable(f"#!/bin/sh\n{channel.script}{_AS_STEP}")
        self._socket, self._their_socket = socket.socketpair()
        self._listener = Listener(self._screen)
        self._engines_child = 0  # The tool, or the subreaper above it. The engine reaps that one.
        self._requests: dict[
            int, StepRequest
        ] = {}  # Keyed by the process that is becoming a shell.
        self._attempts: dict[int, Program] = {}  # What each shell's next child is to become.
        self._shells: set[int] = set()
        self._redirected: set[int] = set()  # Threads whose next call is of yurt's own making.
        self._is_closed = self._lacks_privileges = False

    @property
    def unmanaged_count(self) -> int:
        return self._unmanaged.count

    def remarks(self) -> list[str]:
        remarks = super().remarks()
        if self._programs.privileged and self._lacks_privileges:
            remarks.append(
                f"{' and '.join(sorted(self._programs.privileged))} could not gain privileges, "
                "since yurt intercepts the build's programs; if the build needs them, give "
                "--no-intercept"
            )
        if self._programs.has_sccache and processes.is_running("sccache"):
            remarks.append(
                "sccache's server was started outside the build, so its compilers were no steps; "
                "run 'sccache --stop-server' first"
            )
        return remarks

    def tool_command(self, command: Sequence[str]) -> tuple[tuple[str, ...], dict[str, str]]:
        self._their_socket.set_inheritable(True)
        script = (sys.executable, "-I", "-S", seccomp.__file__)
        return (*script, "start", str(self._their_socket.fileno()), *command), {}

    def tool_started(self) -> None:
        """Give the tool the caller's environment, with nothing that the engine or a shell adds."""
        self._their_socket.close()
        with suppress(BrokenPipeError, ConnectionResetError):
            self._socket.sendall(b"".join(b"%s=%s\0" % entry for entry in os.environb.items()))
            self._socket.shutdown(socket.SHUT_WR)
        self._loop.add_reader(self._socket, self._take_listener)

    def _take_listener(self) -> None:
        self._loop.remove_reader(self._socket)
        with self._socket, suppress(ConnectionResetError):
            pid, descriptors, _, _ = socket.recv_fds(self._socket, 32, 1)
            if not descriptors:  # The tool was ended before it began.
                return
            os.set_inheritable(descriptors[0], False)
            could_gain = not procfs.status_field("self", "NoNewPrivs")
            can_gain = not procfs.status_field(int(pid), "NoNewPrivs")
            self._lacks_privileges = could_gain and not can_gain
            parent = procfs.parent_of(int(pid))
            self._engines_child = int(pid) if parent == os.getpid() else parent
            # Yama lets yurt look only into its descendants, which a daemon would cease to be.
            seccomp.prctl(_PR_SET_CHILD_SUBREAPER, 1)
            self._listener.start(descriptors[0])

    def request_of(self, shell: Shell) -> StepRequest:
        return self._requests.pop(shell.pid)

    def exec_command(self, shell: Shell, asked: Program, program: Program) -> str:
        self._attempts[shell.pid] = program
        name = os.path.basename(program.path).replace("\n", " ")  # The shell's errors show it.
        return f"exec {quote(f'{_ATTEMPT}{shell.pid}/{name}')}"

    def look(self, tool: Processes) -> None:
        self._reap_orphans()
        self._forget_ended_shells()
        for pid in self._unmanaged.outgrown():
            with suppress(OSError):
                self._restart_as_step(pid)

    def is_unmanaged(self, pid: int) -> bool:
        return pid in self._unmanaged or procfs.parent_of(pid) in self._unmanaged

    def _restart_as_step(self, pid: int) -> None:
        if obstacle := processes.out_of_reach(processes.identity_of(pid)):
            self.uncaught[procfs.program_of(pid)] = obstacle
            return
        _log.debug("the unmanaged process %d has grown, so it begins again as a step", pid)
        with Tracee(pid) as tracee:
            tracee.await_stop()
            request = self._unmanaged.cut_short(pid)
            tracee.become(Program(self._script, request.program.argv, {}))
            self._expect(pid, pid, request)

    def close(self) -> None:
        self._is_closed = True
        self._reap_orphans()
        self._listener.hand_over()

    def _forget_ended_shells(self) -> None:
        """Keep a shell until it has gone, since it starts programs to pass on its step's output."""
        for pid in [pid for pid in self._shells if not procfs.exists(pid)]:
            self._shells.remove(pid)
            self._requests.pop(pid, None)
            self._attempts.pop(pid, None)

    def _reap_orphans(self) -> None:
        with suppress(ChildProcessError):
            while self._engines_child and (ended := os.waitid(os.P_ALL, 0, _PEEK)):
                if ended.si_pid == self._engines_child:
                    return
                os.waitpid(ended.si_pid, 0)

    # In the listener's threads

    def _screen(self, call: Call) -> None:
        """Let all that needs no managing go on, without waiting for the event loop."""
        try:
            if call.thread in self._redirected:
                self._redirected.discard(call.thread)
            elif not self._is_closed and (action := self._action_for(call)):
                self._loop.call_soon_threadsafe(self._attend, call, action)
                return
        except OSError as error:  # The process hides its memory, or has ended.
            _log.debug("cannot look at the call of thread %d: %s", call.thread, error)
        except Exception as error:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._on_error, error)
        self._listener.allow(call)

    def _action_for(self, call: Call) -> Callable[[], bool] | None:
        path = string_at(call.thread, call.path)
        if path.startswith(_ATTEMPT):
            return partial(self._start_attempt, call, path[len(_ATTEMPT) :].partition("/")[0])
        if path == _JOIN:
            return partial(self._join, call)
        if call.folder is not None and path[:1] != "/":
            folder = procfs.file_at(call.thread, call.folder)
            path = os.path.join(folder, path) if path else folder
        if not (candidate := self._programs.candidate(_whole(call.thread, path))):
            return None
        with ProcessMemory(call.thread) as memory:
            argv = words = memory.strings(call.argv)
            if not candidate.is_step:  # An interpreter.
                words = list(dropwhile(lambda word: word[:1] == "-", argv[1:]))
                if not words or _NO_SCRIPT.intersection(argv[1 : -len(words)]):
                    return None
                candidate = self._programs.script(_whole(call.thread, words[0]))
            program = Program(path, argv, Environment(memory, call.env))
            return self._consider(call, candidate, program, words) if candidate else None

    def _consider(
        self, call: Call, candidate: Candidate, program: Program, words: list[str]
    ) -> Callable[[], bool] | None:
        """`words` are those of the tool: all its arguments, or those from its script on."""
        paths = Paths(procfs.folder_of(call.thread), self._workspace)
        request = _read(candidate, program, words, paths)
        if not request.command:
            return None
        identity = processes.identity_of(call.thread)
        # What a step starts is part of it. Were it another step, each could wait for the other.
        if identity.parent in self._unmanaged or identity.pid in self._unmanaged:
            return None
        if self._shells and processes.descends_from(identity, self._shells):
            return None
        if self._unmanaged.takes_at_once(identity.pid, request):
            return None
        request = replace(request, program=replace(request.program, env=dict(request.program.env)))
        return partial(self._make_step, call, candidate, identity, request)

    # In the event loop. An action returns False if the call is to go on as it is.

    def _attend(self, call: Call, action: Callable[[], bool]) -> None:
        try:
            if not self._is_closed and action():
                return
        except OSError as error:
            _log.debug("cannot take the call of thread %d: %s", call.thread, error)
        except Exception as error:
            self._on_error(error)
        self._listener.allow(call)

    def _join(self, call: Call) -> bool:
        with ProcessMemory(call.thread) as memory:
            self._programs.add_globs(memory.strings(call.argv)[1:])
        self._listener.refuse(call, _JOINED)
        return True

    def _make_step(
        self, call: Call, candidate: Candidate, identity: processes.Identity, request: StepRequest
    ) -> bool:
        if self._unmanaged.takes(identity.pid, request):
            return False
        if obstacle := processes.out_of_reach(identity):
            self.uncaught[candidate.real_path] = obstacle
            return False
        try:
            tracee = Tracee(call.thread)
        except PermissionError:
            self.uncaught[candidate.real_path] = "another program was tracing it"
            return False
        with tracee:
            self._listener.restart(call)
            tracee.swap_path(call.return_address, self._script, call.argv)
            self._expect(call.thread, identity.pid, request)
        return True

    def _expect(self, thread: int, pid: int, request: StepRequest) -> None:
        self._requests[pid] = request
        self._shells.add(pid)
        self._redirected.add(thread)

    def _start_attempt(self, call: Call, shell: str) -> bool:
        if not (shell.isdecimal() and (program := self._attempts.pop(int(shell), None))):
            return False
        with Tracee(call.thread) as tracee:
            self._listener.restart(call)
            tracee.become(program, call.return_address)
            self._redirected.add(call.thread)
        return True


def _whole(thread: int, path: str) -> str:
    return path if path[:1] == "/" else f"{procfs.folder_of(thread)}/{path}"


def _read(candidate: Candidate, program: Program, words: list[str], paths: Paths) -> StepRequest:
    if candidate.is_step_command:
        words = words[2:] if words[1:2] == ["--"] else words[1:]
        # The compiler that a cache starts is a step by itself, and a hit needs none.
        if not words or words[0] in ("-h", "--help") or os.path.basename(words[0]) in _CACHES:
            return StepRequest(program, None)
        if "=" not in words[0]:  # Unlike the script's shell, env passes on every variable.
            program = Program("/usr/bin/env", ["env", "--", *words], program.env)
        return StepRequest(program, read_command(words, paths, program.env))
    if candidate.tool:
        words = [candidate.real_path, *words[1:]]
        return StepRequest(program, read_command(words, paths, program.env, candidate.tool.read))
    return StepRequest(program, read_command(words or [program.path], paths, program.env))
