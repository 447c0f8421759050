"""Which of the workspace's files go to another machine."""

import os
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from yurt.workspace.globs import Globber

STAGING_PREFIX = ".yurt-incoming-"


def files_for(root: Path, pattern: str | None, globber: Globber) -> set[str]:
    """What one of a job's `inputs` names. None is the whole workspace, less what git ignores."""
    found = _workspace(root) if pattern is None else with_contents(root, globber.match(pattern))
    return {path for path in found if path != "." and not path.startswith(STAGING_PREFIX)}


def _workspace(root: Path) -> Iterator[str]:
    listed = git_files(root)
    if not listed:
        yield from (path for path in _below(root, ".") if path.split("/")[0] != ".git")
        return
    for path in listed:
        yield (path := path.rstrip("/"))
        if os.path.exists(root / path / ".git") and not os.path.islink(root / path):
            yield from (f"{path}/{each}" for each in _workspace(root / path))


def git_files(root: Path) -> list[str]:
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


def with_contents(root: Path, paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        yield path
        if not os.path.islink(root / path):
            yield from _below(root, path)


def _below(root: Path, top: str) -> Iterator[str]:
    for folder, folders, files in os.walk(root / top):
        relative = os.path.relpath(folder, root)
        yield from (os.path.normpath(f"{relative}/{name}") for name in folders + files)
