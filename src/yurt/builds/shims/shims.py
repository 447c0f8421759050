"""The small scripts that stand in for gcc's compilers and wrap rustc, and the variables for them.

A configure step may store their paths. So they last, need nothing of yurt's, and outside a build
just run the real program.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import join, quote

from yurt.base import procfs
from yurt.base.atomic import write_atomically
from yurt.base.errors import YurtError
from yurt.builds.catcher import Catcher, StepRequest
from yurt.builds.channel import Channel, Shell
from yurt.builds.tools.command import Program
from yurt.builds.tools.paths import Paths
from yurt.builds.tools.table import STEP_COMMAND, read_command, tool_at
from yurt.engines.parts import Processes
from yurt.model.odd_variables import through_a_shell

BUILD_VARIABLE = "YURT_BUILD"
_HIDDEN = "yurt-shims"  # hide.sh knows the folder by this name.
# No `ld`: clang would take it from here even when it links for another machine.
_GCC_PROGRAMS = ("cc1", "cc1plus", "cc1obj", "cc1objplus", "f951", "collect2")
_HEADING = "#!/bin/sh\n# Written by `yurt build`. Outside a build, it runs the real program.\n"
_MOST_READ = 10  # How many processes one look examines.
# Subcommands that read the configuration of the current folder alone.
_CARGO_VERBS = {"build", "b", "check", "c", "clippy", "doc", "d", "test", "t", "bench", "rustc"}


def is_in_build() -> bool:
    return os.path.exists(f"{os.environ.get(BUILD_VARIABLE) or os.devnull}/step.sh")


class Shims(Catcher):
    def __init__(self, channel: Channel, state: Path, workspace: str) -> None:
        super().__init__()
        if ":" in str(state):
            raise YurtError(f"{state} cannot be in a search path; set YURT_STATE_DIR with no colon")
        self._root, self._files, self._workspace = state / "shims", channel.files, workspace
        wrapper = {STEP_COMMAND: _source(f"../{STEP_COMMAND}")}
        self._wrapper = self._install("bin", wrapper) / STEP_COMMAND
        if not os.access(self._wrapper, os.X_OK):
            raise YurtError(f"programs cannot run from {state}; set YURT_STATE_DIR elsewhere")
        # A shim looks for this descriptor, to tell yurt from a later process with the same id.
        witness = os.open(self._files.folder, os.O_RDONLY)
        settings = f"yurt_wrapper={quote(str(self._wrapper))} yurt_witness={witness}\n"
        script = settings + channel.script + _source("hide.sh") + _source("entry.sh")
        (self._files.folder / "step.sh").write_bytes(os.fsencode(script))

    def tool_command(self, command: Sequence[str]) -> tuple[tuple[str, ...], dict[str, str]]:
        script = _HEADING + _source("hide.sh") + _source("gcc.sh")
        gcc = self._install(_HIDDEN, dict.fromkeys(_GCC_PROGRAMS, script))
        paths = filter(None, [f"{gcc}/", os.environ.get("COMPILER_PATH")])
        env = {BUILD_VARIABLE: str(self._files.folder), "COMPILER_PATH": ":".join(paths)}
        if _may_wrap_rustc(command):
            env["RUSTC_WRAPPER"] = str(self._wrapper)
        return tuple(command), env

    def request_of(self, shell: Shell) -> StepRequest:
        argv, env = shell.command(), procfs.environment_of(shell.pid)
        if not argv:
            raise ProcessLookupError
        paths = Paths(procfs.folder_of(shell.pid), self._workspace)
        return StepRequest(Program(argv[0], argv, env), read_command(argv, paths, env))

    def exec_command(self, shell: Shell, asked: Program, program: Program) -> str:
        script = "" if program.argv == asked.argv else f"set -- {join(program.argv)}\n"
        # sh drops variables such as cargo's CARGO_BIN_EXE_my-tool.
        carried, restoring = through_a_shell(program.env)
        changed = {name: value for name, value in program.env.items() if value != asked.env[name]}
        for name, value in (carried | changed).items():
            script += f"export {name}={quote(value)}\n"
        if restoring and "=" not in program.argv[0]:  # `env` would take that for another variable.
            script += f'set -- {join(restoring)} "$@"\n'
        return (self._files.sourcing(f"script-{shell.pid}", script) if script else "") + 'exec "$@"'

    def look(self, tool: Processes) -> None:
        for pid in tool.own_pids()[-_MOST_READ:]:
            # The process may have become a step since it was listed.
            if (program := _compiler_in(pid)) and pid in tool.own_pids():
                self.uncaught[program] = f"without interception it needs {STEP_COMMAND} before it"

    def _install(self, name: str, scripts: Mapping[str, str]) -> Path:
        """Write scripts under a hash of their text, so that none changes under another build."""
        digest = hashlib.blake2b(ascii(sorted(scripts.items())).encode(), digest_size=6).hexdigest()
        folder = self._root / digest / name
        if not all(os.path.exists(folder / program) for program in scripts):
            folder.mkdir(parents=True, exist_ok=True)
            for program, text in scripts.items():
                write_atomically(folder / program, os.fsencode(text), mode=0o755)
        return folder


def _source(name: str) -> str:
    return (Path(__file__).parent / name).read_text()


def _compiler_in(pid: int) -> str | None:
    """The compiler that a process runs, unless it is a probe or ccache's preprocessing."""
    with suppress(OSError, IndexError):
        program = procfs.program_of(pid)
        if tool := tool_at(program):
            argv = procfs.arguments_of(pid)
            if read_command(argv, Paths(procfs.folder_of(pid), "/"), {}, tool.read):
                return program
    return None


def _may_wrap_rustc(command: Sequence[str]) -> bool:
    """Whether cargo has no wrapper of the user's, which is known only if it is the build tool."""
    if os.path.basename(command[0]) != "cargo" or not _CARGO_VERBS.intersection(command[1:3]):
        return False
    if any(word.startswith(("--config", "-C")) for word in command):
        return False
    if "RUSTC_WRAPPER" in os.environ or "CARGO_BUILD_RUSTC_WRAPPER" in os.environ:
        return False
    here = Path.cwd()
    folders = [f"{folder}/.cargo" for folder in (here, *here.parents)]
    folders.append(os.environ.get("CARGO_HOME") or os.path.expanduser("~/.cargo"))
    for file in (f"{folder}/{name}" for folder in folders for name in ("config", "config.toml")):
        # A file that cannot be read is for cargo to report.
        with suppress(OSError, ValueError, TypeError), open(file, "rb") as opened:
            import tomllib

            settings = tomllib.load(opened)
            if "include" in settings or "rustc-wrapper" in settings.get("build", {}):
                return False
    return True
