"""Keeps a large file's Project in the state folder, as Python keeps a module's bytecode."""

import os
import sys
import zlib
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from yurt.base.atomic import write_atomically
from yurt.base.digests import short_digest
from yurt.base.imports import deferring
from yurt.base.text import read_text
from yurt.config.locate import MAX_FILE_BYTES, default_project_name, find_file
from yurt.config.project import Project
from yurt.files.manifest import Stamp, state_of

LEAST_CHARACTERS = 8000  # A smaller file is parsed in a few milliseconds.
# These bound the room that is taken. Files that share a slot replace each other.
SLOTS, MOST_JOBS = 16, 20_000
_PARSERS = ("yurt", "yaml", "msgspec")
_SUM_BYTES = 16


def load_with_memo(file: str | None, overrides: dict[str, str], state: Path) -> Project:
    """Gives what `load` does. The state folder is used only if it exists."""
    path = find_file(file)
    text = read_text(path, limit=MAX_FILE_BYTES, may_be_pipe=True)
    slot = state / f"parsed-{zlib.crc32(bytes(path)) % SLOTS}"
    source = f"{(sys.version, __file__, path, overrides)!a} {text}".encode(errors="surrogatepass")
    is_large = len(text) >= LEAST_CHARACTERS
    if is_large and (project := _read(slot, source)):
        name = project.name if project.is_named else default_project_name(path)
        return replace(project, name=name, text=text)
    with deferring():
        from yurt.config.load import parse_project  # Slow to import.
    project = parse_project(text, path, overrides)
    if is_large and project.is_of_text_alone and len(project.jobs) <= MOST_JOBS:
        with suppress(OSError):
            _write(slot, source, replace(project, text=""))
    return project


def _read(slot: Path, source: bytes) -> Project | None:
    """Unpickling can run code, so only a file that is the user's alone is trusted."""
    import pickle

    with suppress(OSError), slot.open("rb") as file:
        facts = os.fstat(file.fileno())
        is_private = facts.st_uid == os.geteuid() and not facts.st_mode & 0o077
        checksum, _, body = file.read().partition(b"\n")
        if is_private and checksum == _checksum(source, body):
            code, pickled = pickle.loads(body)
            if code == _stamps_of(list(code)):
                project: Project = pickle.loads(pickled)
                return project
    return None


def _write(slot: Path, source: bytes, project: Project) -> None:
    """The stamps of the loaded modules tell an upgrade, and also an edit of yurt's own source."""
    import pickle

    modules = (sys.modules[name] for name in list(sys.modules) if name.startswith(_PARSERS))
    files = [file for module in modules if (file := getattr(module, "__file__", None))]
    body = pickle.dumps((_stamps_of(files), pickle.dumps(project)))
    write_atomically(slot, [_checksum(source, body), b"\n", body], mode=0o600)


def _stamps_of(files: list[str]) -> dict[str, Stamp | None]:
    return {file: state.stamp if (state := state_of(file)) else None for file in files}


def _checksum(source: bytes, body: bytes) -> bytes:
    return short_digest(source + body, _SUM_BYTES).encode()
