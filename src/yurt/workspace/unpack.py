"""Puts a job's outputs into the workspace: only whole, and nowhere but where they were declared.

tarfile's data filter does not serve here. It refuses links to absolute paths, as in a virtualenv,
and changes modes, so outputs would differ from a local job's. Python 3.11.2 also lacks it.
"""

import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, NamedTuple

from yurt.workspace.globs import alternatives
from yurt.workspace.names import printable
from yurt.workspace.sending import STAGING_PREFIX


class BadArchive(Exception):
    """Nothing in the workspace was changed."""


class Unpacked(NamedTuple):
    paths: set[str]  # Of what the workspace now has from the archive.
    is_exact: bool  # The archive held nothing else.


def unpack(
    archive: IO[bytes],
    workspace: Path,
    outputs: Collection[str],
    *,
    worker_id: str,
    sent: Collection[str],
    run_started: float,
    is_source: Callable[[str], bool] = lambda _: False,
) -> Unpacked:
    """Replace `outputs` by what the archive holds. Raises BadArchive.

    `sent` holds the paths that the job was given. Files that have changed since `run_started` may
    be the outputs of other jobs, and are kept. So is all that it was not given, in a folder that
    holds sources.
    """
    staging = workspace / f"{STAGING_PREFIX}{worker_id}"
    _remove(staging)  # From a yurt that was killed at this step.
    staging.mkdir(0o700)
    try:
        new = staging / "new"
        patterns = tuple(each for output in outputs for each in alternatives(output))
        tops, folders, others = _extract(archive, patterns, new)
        taken = {path for path in others if os.path.lexists(new / path)}
        for top in tops:
            parent = (workspace / top).parent.resolve()
            if not parent.is_relative_to(workspace.resolve()):
                raise BadArchive(
                    f"{printable(top)} lies behind a link that leads out of the workspace"
                )
            taken -= _keep_unseen_files(workspace, top, new, sent, run_started, is_source)
        for number, top in enumerate(tops):
            target = workspace / top
            target.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(target) and (_is_folder(target) or _is_folder(new / top)):
                target.rename(staging / f"old-{number}")
            (new / top).rename(target)
        # Last, since a folder may forbid writing.
        for path, mode in sorted(folders.items(), reverse=True):
            (workspace / path).chmod(mode)
        return Unpacked(taken | folders.keys(), taken == others)
    finally:
        _remove(staging)


def names_in(archive: IO[bytes]) -> set[str]:
    """As far as it can be read."""
    names = set[str]()
    archive.seek(0)
    with suppress(tarfile.TarError, EOFError), tarfile.open(fileobj=archive, mode="r:") as tar:
        names.update(os.path.normpath(member.name) for member in tar if not member.isdir())
    return names


def _extract(
    archive: IO[bytes], outputs: tuple[str, ...], into: Path
) -> tuple[list[str], dict[str, int], set[str]]:
    """Gives the outputs that were found, the mode of each folder, and all other paths."""
    tops: dict[str, None] = {}
    folders: dict[str, int] = {}
    files: set[str] = set()
    others: set[str] = set()  # Links, and anything else that is no folder.
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            for member in tar:
                path = os.path.normpath(member.name)
                tops[_output_holding(path, outputs)] = None
                if any(str(parent) in others for parent in Path(path).parents):
                    raise BadArchive(f"'{printable(path)}' would be written through a link")
                if path in others or path in folders:  # Two outputs may overlap.
                    continue
                (target := into / path).parent.mkdir(parents=True, exist_ok=True)
                if member.isdir():
                    target.mkdir(exist_ok=True)
                    folders[path] = member.mode & 0o777
                    continue
                others.add(path)
                if member.issym():
                    target.symlink_to(member.linkname)
                elif member.islnk():
                    if (source := os.path.normpath(member.linkname)) not in files:
                        raise BadArchive(
                            f"'{printable(path)}' is a hard link to something that is no output"
                        )
                    os.link(into / source, target)
                elif content := member.isfile() and tar.extractfile(member):
                    with target.open("xb") as file:
                        shutil.copyfileobj(content, file)
                    target.chmod(member.mode & 0o777)
                    os.utime(target, (member.mtime, member.mtime))
                    files.add(path)
            # tarfile stops in silence where a header is missing or damaged.
            archive.seek(tar.offset)
            if archive.read(512) != bytes(512):
                raise BadArchive("the archive is cut short")
    except (tarfile.TarError, EOFError) as error:
        raise BadArchive(f"the archive is damaged: {error}") from None
    return [top for top in tops if os.path.lexists(into / top)], folders, others


def _output_holding(path: str, outputs: tuple[str, ...]) -> str:
    """The outermost declared output that `path` is, or lies in."""
    parts = path.split("/")
    if parts[0] not in ("", "..", "."):
        for pattern in sorted((output.split("/") for output in outputs), key=len):
            pairs = zip(parts, pattern, strict=False)
            if len(parts) >= len(pattern) and all(a == b or fnmatchcase(a, b) for a, b in pairs):
                return "/".join(parts[: len(pattern)])
    raise BadArchive(f"'{printable(path)}' is outside the job's outputs")


def _keep_unseen_files(
    workspace: Path,
    top: str,
    new: Path,
    sent: Collection[str],
    run_started: float,
    is_source: Callable[[str], bool],
) -> set[str]:
    """Jobs of one run may fill one folder, as they would on one machine. Gives those kept."""
    kept = set()
    if not (_is_folder(workspace / top) and _is_folder(new / top)):
        old = [top] if os.path.lexists(workspace / top) else []
    else:
        old = [
            os.path.relpath(f"{folder}/{name}", workspace)
            for folder, folders, files in os.walk(workspace / top)
            for name in folders + files
        ]
    has_sources = any(map(is_source, old))
    for path in old:
        here, there = (workspace / path).lstat(), new / path
        is_precious = has_sources and path not in sent and not os.path.lexists(there)
        if stat.S_ISDIR(here.st_mode) or (here.st_ctime < run_started and not is_precious):
            continue
        if there.parent.resolve() != new.resolve() / os.path.dirname(path) or _is_folder(there):
            continue
        if os.path.lexists(there):
            # A copy that went out with the job must not undo what another has brought since.
            if path not in sent or there.lstat().st_mtime >= int(here.st_mtime):
                continue
            there.unlink()
        elif path in sent:  # The job deleted it.
            continue
        there.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(workspace / path, there, follow_symlinks=False)
        kept.add(path)
    return kept


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _remove(folder: Path) -> None:
    for parent, folders, _ in os.walk(folder):
        for each in filter(_is_folder, (Path(parent, name) for name in folders)):
            each.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
