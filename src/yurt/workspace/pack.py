"""Packs the files that a job needs on another machine."""

import os
import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from yurt.workspace.globs import matches

STAGING_PREFIX = ".yurt-incoming-"
# Marks the end, since tar does not notice when an archive is cut off between two members.
_LAST_MEMBER = ".yurt-whole"


def pack(
    archive: IO[bytes], root: Path, inputs: tuple[str, ...] | None, needed_outputs: tuple[str, ...]
) -> set[str]:
    """Write `inputs` and `needed_outputs` as a tar archive.

    With no `inputs`, it takes the whole workspace less what git ignores.
    Returns the paths that went in.
    """
    paths = set(_workspace(root) if inputs is None else _expand(root, inputs))
    paths.update(_expand(root, needed_outputs))
    for path in list(paths):
        while (path := os.path.dirname(path)) and path not in paths:
            paths.add(path)
    paths = {path for path in paths - {"."} if not path.startswith(STAGING_PREFIX)}
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for path in sorted(paths, key=lambda each: each.split("/")):
            # An input reached through a link to a folder needs that folder to be real over there.
            leads_to_inputs = os.path.islink(root / path) and any(
                each.startswith(f"{path}/") for each in paths
            )
            source = os.path.realpath(root / path) if leads_to_inputs else root / path
            with suppress(FileNotFoundError):  # git lists files that have been deleted.
                tar.add(source, path, recursive=False, filter=_ownerless)
        tar.addfile(tarfile.TarInfo(_LAST_MEMBER))
    archive.flush()
    return paths


def _ownerless(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return None if member.isdev() else member


def _workspace(root: Path) -> Iterator[str]:
    listed = _git_files(root)
    if not listed:
        yield from (path for path in _below(root, ".") if path.split("/")[0] != ".git")
        return
    for path in listed:
        yield (path := path.rstrip("/"))
        if os.path.exists(root / path / ".git") and not os.path.islink(root / path):
            yield from (f"{path}/{each}" for each in _workspace(root / path))


def _git_files(root: Path) -> list[str]:
    """Tracked files and new ones. Nothing, outside a repository or in a folder that it ignores."""
    if not any(os.path.exists(folder / ".git") for folder in (root, *root.parents)):
        return []
    # Going on without git would send what it ignores, which is where people keep secrets.
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    done = subprocess.run(command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        reason = os.fsdecode(done.stderr).strip().partition("\n")[0]
        raise OSError(f"git cannot say what it ignores ({reason}); fix that, or list 'inputs'")
    return [path for path in os.fsdecode(done.stdout).split("\0") if path not in ("", "./")]


def _expand(root: Path, patterns: tuple[str, ...]) -> Iterator[str]:
    for match in matches(root, patterns):
        yield match
        if not os.path.islink(root / match):
            yield from _below(root, match)


def _below(root: Path, top: str) -> Iterator[str]:
    for folder, folders, files in os.walk(root / top):
        relative = os.path.relpath(folder, root)
        yield from (os.path.normpath(f"{relative}/{name}") for name in folders + files)
