"""Which of the workspace's files go to another machine."""

import os
import re
import tempfile
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from yurt.base.atomic import DRAFT_PREFIX
from yurt.files.git.command import GitError, run_git, top_of_repository
from yurt.files.globs import AnyOf, Globber, Patterns, is_outside, is_within, outside_of
from yurt.files.manifest import Manifest, states_of, walk

_LIST = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")


class Input(NamedTuple):
    """One of a job's `inputs`. With no pattern, it is all that git does not ignore."""

    pattern: str | None
    excluded: tuple[str, ...] = ()


def inputs_from(patterns: Iterable[str] | None, excluded: tuple[str, ...]) -> tuple[Input, ...]:
    if patterns is None:
        return (Input(None, excluded),)
    return tuple(Input(pattern, excluded) for pattern in patterns)


def files_for(
    root: Path,
    wanted: Input,
    globber: Globber,
    ignored: Container[str] = (),
    *,
    with_link_targets: bool = False,
) -> Manifest:
    ignored = AnyOf(ignored, Patterns(wanted.excluded))
    if wanted.pattern is not None:
        files = files_under(root, globber.match(wanted.pattern), ignored)
        return with_targets(root, files, ignored) if with_link_targets else files
    return _sendable(states_of(root, outside_of(_workspace(root), ignored)))


def with_targets(root: Path, files: Manifest, ignored: Container[str]) -> Manifest:
    """The files, and what the links among them lead to in the workspace.

    A link to a folder above itself is not followed, since that would send all there is.
    """
    found = dict(new := files)
    while new:
        links = {path: state.link for path, state in new.items() if state.link}
        targets = {
            target
            for path, link in links.items()
            if (target := os.path.normpath(os.path.join(os.path.dirname(path), link))) not in found
            if not (is_outside(target) or is_within(path, {target}))
            if os.path.lexists(root / target)
        }
        reached = files_under(root, targets, ignored)
        new = {path: state for path, state in reached.items() if path not in found}
        found |= new
    return found


def files_under(root: Path, tops: Iterable[str], ignored: Container[str]) -> Manifest:
    return _sendable(walk(root, outside_of(tops, ignored), without=ignored))


def _sendable(files: Manifest) -> Manifest:
    """The files less yurt's own drafts, and less the workspace's own folder."""
    return {
        path: state
        for path, state in files.items()
        if path != "." and f"/{DRAFT_PREFIX}" not in f"/{path}"
    }


def _workspace(root: Path) -> list[str]:
    """Raises OSError rather than guess, since people keep secrets in ignored files."""
    try:
        top = top_of_repository(root)
        found = list(_not_ignored(root, is_in_repository=top is not None))
        is_ignored = not found and top not in (None, root) and _is_ignored(root)
    except GitError as error:
        raise OSError(
            f"git cannot say what it ignores ({error}); fix that, or list 'inputs'"
        ) from None
    if is_ignored and os.listdir(root):
        raise OSError(
            f"the repository at {top} ignores all of {root}, so nothing would be sent; "
            "run 'git init' there, or list 'inputs'"
        )
    return found


def _not_ignored(folder: Path, *, is_in_repository: bool = False) -> Iterator[str]:
    if is_in_repository or os.path.exists(folder / ".git"):
        listed = run_git(folder, *_LIST)
    elif os.path.exists(folder / ".gitignore"):  # An exported copy of a repository has one.
        with tempfile.TemporaryDirectory() as empty:
            run_git(Path(empty), "init", "--bare", "--template=")
            listed = run_git(folder, f"--git-dir={empty}", "--work-tree=.", *_LIST)
    else:
        yield from _outside_git(folder)
        return
    for path in (name.rstrip("/") for name in listed.split("\0") if name not in ("", "./")):
        yield path
        if os.path.exists(folder / path / ".git") and not os.path.islink(folder / path):
            yield from (f"{path}/{inner}" for inner in _not_ignored(folder / path))


def _outside_git(folder: Path) -> Iterator[str]:
    """List a folder that is no repository, though those inside it may be."""
    _, folders, files = next(os.walk(folder), ("", [], []))
    yield from folders + files
    for name in folders:
        if not os.path.islink(folder / name):
            yield from (f"{name}/{inner}" for inner in _not_ignored(folder / name))


def _is_ignored(folder: Path) -> bool:
    try:
        run_git(folder, "check-ignore", "--quiet", ".")
    except GitError as error:
        if error.status == 1:
            return False
        raise
    return True


def named_folders(root: Path, command: Iterable[str]) -> set[str]:
    """The folders that a command line names. Git lists no folder that is empty or ignored.

    Make and Snakemake create the folder of an output before they run its recipe.
    """
    words = {part for word in command for part in (word, *re.split(r"""[\s=<>;|&'"]+""", word))}
    paths = (Path(os.path.normpath(word)) for word in words if not os.path.isabs(word))
    return {
        str(folder)
        for path in paths
        for folder in (path, *path.parents)
        if folder.parts and {"..", ".git"}.isdisjoint(folder.parts)
        if os.path.isdir(root / folder) and (root / folder).resolve() == root.resolve() / folder
    }
