"""Finds the scripts and programs that a command names.

It does not parse the shell's language. Any word may be a program, as after `env`, `xargs` or
`uv run`, and a word too many only makes the key cover one more file.
"""

import os
import re
import stat
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from string import Template
from typing import NamedTuple

from msgspec.structs import replace

from yurt.files.globs import is_outside, is_within
from yurt.files.manifest import FileState, Manifest, state_of
from yurt.files.scanner import Scanner, open_file
from yurt.model.jobs import Job
from yurt.model.scripts import SHEBANG, shell_in
from yurt.runs.cache import versions
from yurt.runs.cache.trees import usual_mode

MOST_SCRIPT_BYTES = 2**18
_WORD = re.compile(r"""(>[>|]?\s*["']?)?([^\s;|&()<>`'"=!]+)""")  # The group marks a redirection.
_QUOTED_WITH_SPACES = re.compile(r"""(?<![>\w])(["'])([^"'\n]+ [^"'\n]+)\1""")
_COMMENT = re.compile(r"(?m)^\s*#(?!!).*")
_INTERPRETER = re.compile(
    r"\.|source|(ba|da|k|z|tcl|pw)?sh|(python|pypy|perl|ruby|php|lua)[\d.]*|[gm]?awk|sed|g?make"
    r"|node|deno|bun|tsx|Rscript|julia|groovy"
)
_SUFFIXES = (
    ".sh",
    ".bash",
    ".py",
    ".pl",
    ".rb",
    ".js",
    ".mjs",
    ".cjs",
    ".ts",
    ".awk",
    ".R",
    ".jar",
)
_UNKNOWN_FOLDER = re.compile(r"^(\$\{?\w+\}?)?/")  # As in "$here/lib.sh" or $(dirname $0)/lib.sh.


class Named(NamedTuple):
    programs: Manifest
    version_files: Manifest
    calls_git: bool


class Programs:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner, self._root = scanner, f"{scanner.workspace}/"
        self._installed, self._code_in = cache(_installed), cache(self._read_code)
        self._version_files = cache(self._read_version_files)
        self._version_names = cache(versions.names_in)

    def named_by(
        self,
        job: Job,
        env: Mapping[str, str],
        outputs: Container[str],
        *,
        runs_here: bool,
    ) -> Named:
        """Scripts by path, and programs by name, so that it does not matter where those lie.

        `env` has the job's variables. Its `outputs` are passed over, as they were at its first run.
        Only the workspace is looked at unless the job `runs_here`, with this machine's files.
        """
        start = os.path.join(self._root, job.dir or "")
        search = [os.path.join(self._root, os.path.expanduser(folder)) for folder in job.path]
        search += [os.path.join(start, folder) for folder in env.get("PATH", "").split(":")]
        variables, found = {**env, "PWD": start}, Manifest()

        def take(name: str | None, path: str) -> None:
            inside = self._inside(path)
            if inside is None and not runs_here:
                return
            if inside and is_within(inside, outputs):
                return
            if (name := inside or name or path) not in found and (state := self._hashed(path)):
                found[name] = state
                if code := self._code_in(path, state.digest, is_own=inside is not None):
                    texts.append((code, os.path.dirname(path) if inside else start))

        commands = (job.command, *(service.command for service in job.worker.services.values()))
        texts = [(_as_code([*commands[0], *(job.args or ())]), start)]
        texts += [(_as_code(command), start) for command in commands[1:]]
        visited, calls_git = {start}, False
        for text, home in texts:  # The list grows, with the scripts that these call.
            folders = dict.fromkeys([start, home])
            for word, before in _words(Template(text).safe_substitute(variables)):
                calls_git |= os.path.basename(word) == "git"
                if before in ("cd", "pushd"):
                    folders |= dict.fromkeys([os.path.join(folder, word) for folder in folders][:8])
                    visited.update(folders)
                if "/" not in word and (program := self._on_path(word, search, outputs)):
                    take(word, program)
                is_run = bool(_INTERPRETER.fullmatch(os.path.basename(before)))
                for path in _places(word, folders):
                    if _is_script(path, is_run=is_run):
                        take(None, path)
        chosen = self._version_files(frozenset(visited), tuple(search) if runs_here else None)
        chosen = {name: chosen[name] for name in chosen if not is_within(name, outputs)}
        return Named(found, chosen, calls_git)

    def _read_version_files(
        self, folders: frozenset[str], search: tuple[str, ...] | None
    ) -> Manifest:
        """All count, since any program may call a shim. With no `search`, only the workspace's."""
        paths = dict(versions.defaults(search or ()))
        nearest = (versions.nearest_to(folder, self._version_names) for folder in folders)
        for path in sorted(set[str]().union(*nearest)):
            if inside := self._inside(path):
                paths[inside] = path
            elif search is not None:
                paths[f".../{os.path.basename(path)}"] = path
        states = {name: self._hashed(path) for name, path in paths.items() if os.path.isfile(path)}
        return {name: state for name, state in states.items() if state}

    def _on_path(self, name: str, search: Sequence[str], outputs: Container[str]) -> str | None:
        for folder in search:
            # A needed job may have just put a program into the workspace.
            if folder.startswith(self._root):
                inside = self._inside(path := f"{folder}/{name}")
                if _is_program(path) and not (inside and is_within(inside, outputs)):
                    return path
            elif name in self._installed(folder) and _is_program(path := f"{folder}/{name}"):
                return path
        return None

    def _inside(self, path: str) -> str | None:
        if not path.startswith(self._root):
            return None
        relative = os.path.normpath(path.removeprefix(self._root).lstrip("/"))
        return None if is_outside(relative) else relative

    def _hashed(self, path: str) -> FileState | None:
        if not (state := state_of(path, follow_link=True)):
            return None
        try:
            digest = self._scanner.digest(self._inside(path) or path, state)
        except PermissionError:  # A program may be executable, and not readable.
            digest = b"%d %d" % (state.size, state.modified)
        mode = stat.S_IFREG | usual_mode(
            state.mode, umask=0
        )  # Whoever installed it chose the rest.
        return replace(state, mode=mode, link="", digest=digest)

    def _read_code(self, path: str, digest: bytes, *, is_own: bool) -> str:
        """All of a shell script in the workspace, or else its `#!` line. `digest` keys the memo."""
        with suppress(PermissionError), open_file(path) as file:
            text = os.fsdecode(file.read(MOST_SCRIPT_BYTES if is_own else 256))
            line = SHEBANG.match(text)
            is_shell = shell_in(line[1].split()) if line else path.endswith((".sh", ".bash"))
            return text if is_own and is_shell else line[1] if line else ""
        return ""


def _as_code(command: Sequence[str]) -> str:
    return "\n".join(f'"{word}"' if " " in word else word for word in command)


def _words(code: str) -> Iterator[tuple[str, str]]:
    """Each word that is not written to, with the last word before it that is no option."""
    code, before = _COMMENT.sub("", code), ""
    for redirection, word in _WORD.findall(code):
        if not (redirection or word.startswith("-")):
            yield word, before
            before = word
    yield from ((text, "") for _, text in _QUOTED_WITH_SPACES.findall(code))


def _places(word: str, folders: Mapping[str, None]) -> Iterator[str]:
    if word.startswith(("/", "~/")):
        yield os.path.expanduser(word)
    relative = _UNKNOWN_FOLDER.sub("", word)
    yield from (os.path.join(folder, relative) for folder in folders)


def _is_script(path: str, *, is_run: bool) -> bool:
    """Other files that a command names are data, which `inputs` may have left out on purpose."""
    with suppress(OSError, ValueError):
        mode = os.stat(path).st_mode
        return stat.S_ISREG(mode) and bool(is_run or mode & 0o111 or path.endswith(_SUFFIXES))
    return False


def _is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def _installed(folder: str) -> frozenset[str]:
    with suppress(OSError):
        return frozenset(os.listdir(folder))
    return frozenset()
