"""One step, from its request to the last reply: the engine's `Launcher` for each attempt."""

import os
import re
import signal
import stat
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from shlex import join, quote

from yurt.builds.channel import Files, Shell
from yurt.builds.commands import Command
from yurt.builds.inputs import Input, stdin_of
from yurt.builds.jobserver import Jobserver, has_jobserver
from yurt.builds.outputs import HeldOutput

_Facts = tuple[int, int, int] | None

_KILLED = 128 + signal.SIGKILL
_OTHER_INPUT = re.compile(r"/(dev|proc/self)/fd/([3-9]|[0-9]{2,})\b")  # As from <(...).


class Step:
    def __init__(
        self, shell: Shell, command: Command, env: Mapping[str, str], files: Files
    ) -> None:
        self.shell, self.command, self.pid = shell, command, shell.pid
        self.input = stdin_of(shell, files.folder) if command.may_read_stdin else Input()
        self.kills = 0
        self.takes_tokens = command.takes_tokens and has_jobserver(env)
        self.tokens: int | None = None  # Of a jobserver of its own, if it is to have one.
        self._jobserver: Jobserver | None = None
        self._env, self._files = env if self.takes_tokens else {}, files
        self._output = HeldOutput(files, shell.flags, may_reopen=not command.is_compiler)
        self._ended: Callable[[int | None, bool], None] | None = None
        self._output_before: _Facts = None
        self._began: float | None = None  # Of an attempt that has not been undone.
        self._odd_variables = _keep_odd_variables(shell, env, files)
        shell.on_end = self._end

    def launch(self, join_files: list[str], ended: Callable[[int | None, bool], None]) -> None:
        self._ended, self._output_before = ended, _file_facts(self.command.output)
        self._output.discard()
        try:
            setup = self.input.open() + self._odd_variables
        except (FileNotFoundError, ProcessLookupError):
            self._end(None)
            return
        if self.tokens is not None:
            self._jobserver = Jobserver(self.tokens)
            setup += self._files.sourcing(self._jobserver.commands(self._env))
        child = f'yurt_join {join(join_files)}; {setup}exec "$@" {self._output.open()}'
        # Its own stderr is silenced, or sh would announce each kill.
        self._began = time.time()
        if not self.shell.reply(f"{{ ({child}); yurt_status=$?; }} 2>/dev/null"):
            self._began = None
            self._end(None)

    def check_alive(self) -> None:
        """A build tool may kill a step's shell, and then nothing would report the end."""
        if self._ended and not self.shell.is_alive():
            self._end(None)

    def abandon(self) -> None:
        self._end(None)

    def _end(self, status: int | None) -> None:
        if ended := self._ended:
            self._ended = None
            ended(status, bool(status) and (status == _KILLED or b"Killed" in self._output.tail()))

    def close_attempt(self) -> None:
        self.input.close()
        self._output.close()
        if self._jobserver:
            self._jobserver.close()
            self._jobserver = None

    @property
    def obstacle(self) -> str | None:
        """Why it cannot run again."""
        if match := next(filter(None, map(_OTHER_INPUT.search, self.shell.argv)), None):
            return f"yurt cannot replay {match[0]}; give it a file"
        return self.input.obstacle

    def undo(self) -> None:
        """After a kill. A file that was there before goes only if it can have been no input."""
        path, before, doomed = self.command.output, self._output_before, []
        if path and self._began is not None:
            if (not before or self.command.is_compiler) and _file_facts(path) != before:
                doomed.append(path)
            doomed += _drafts_of(path, self._began) if self.command.is_compiler else []
        self._began = None
        for each in doomed:
            with suppress(OSError):
                os.unlink(each)

    def finish(self, status: int) -> None:
        """Let it end as its command did."""
        if problem := self._output.problem:
            self._output.discard()
            self.fail(f"cannot hold back the output of {self.command.name}: {problem}", 125)
            return
        crash = status - 128 if self.command.is_compiler else 0
        die = f"yurt_die {crash}; " if 0 < crash <= signal.SIGTERM else ""
        self._dismiss(f"{self._output.pass_on()}{die}exit {status}")

    def fail(self, message: str, status: int) -> None:
        """Its stdout is dropped, since half of that could pass for the whole."""
        self.undo()
        said = self._output.pass_on(only_stderr=True)
        self._dismiss(f"{said}printf '%s\\n' {quote(f'yurt: {message}')} >&2; exit {status}")

    def cancel(self) -> str:
        """Gives the end of its stderr, since its shell has been ended too, or is about to be."""
        self.undo()
        said = self._output.tail()
        self._output.discard()
        self._dismiss(f"yurt_die {signal.SIGTERM:d}; exit {128 + signal.SIGTERM}")
        return said.decode(errors="replace").rstrip()

    def _dismiss(self, line: str) -> None:
        self.input.release()
        self.shell.reply(line)


def pass_through(shell: Shell, env: Mapping[str, str], files: Files) -> None:
    """It is no step."""
    shell.reply(f'{_keep_odd_variables(shell, env, files)}exec "$@"')


def _keep_odd_variables(shell: Shell, env: Mapping[str, str], files: Files) -> str:
    """Commands that bring back what sh drops, such as cargo's CARGO_BIN_EXE_my-tool."""
    odd = [f"{name}={value}" for name, value in env.items() if not _is_shell_name(name)]
    if not odd or "=" in shell.argv[0]:  # `env` would take that for another variable.
        return ""
    return files.sourcing(f'set -- /usr/bin/env -- {join(odd)} "$@"\n')


def _is_shell_name(name: str) -> bool:
    return not name or (name.isascii() and name.isidentifier())


def _drafts_of(output: str, since: float) -> list[str]:
    """What clang and lld write first, and rename when it is whole. SIGKILL leaves it behind."""
    folder, name = os.path.split(output)
    stem, suffix = map(re.escape, os.path.splitext(name))
    draft = re.compile(rf"{stem}-[0-9a-f]{{8}}{suffix}\.tmp|{stem}{suffix}\.tmp[0-9a-f]{{7}}")
    with suppress(OSError), os.scandir(folder) as entries:
        drafts = [each for each in entries if draft.fullmatch(each.name)]
        # The kernel stamps files by a clock that lags by up to a tick.
        return [each.path for each in drafts if each.stat().st_mtime >= since - 0.01]
    return []


def _file_facts(path: str | None) -> _Facts:
    """None if there is no such file. For what is not a plain file, the same whatever is written."""
    try:
        facts = os.lstat(path or "")
    except OSError:
        return None
    return (
        (facts.st_ino, facts.st_mtime_ns, facts.st_size)
        if stat.S_ISREG(facts.st_mode)
        else (0, 0, 0)
    )
