"""Puts a job's outputs back as they were before an attempt."""

import os
import shutil
import stat
import struct
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from pathlib import Path

from msgspec import Struct

from yurt.files.globs import Patterns, parents_of
from yurt.files.manifest import FileState, looks_same
from yurt.files.restore import restore, writable_folders
from yurt.files.undo.copies import COPIED_BYTES
from yurt.files.undo.journals import database_of, holds_data
from yurt.files.undo.outputs import Change, Outputs

SAVED_BYTES = 256 * 2**20
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800


class Writer(Enum):
    """Whose a path is, when jobs that ran at the same time have outputs that overlap."""

    THIS_JOB = auto()
    OTHER_JOB = auto()
    BOTH = auto()  # Both jobs name this very path.
    UNKNOWN = auto()  # The path is in a folder, or matches a pattern, that both name.


def writer_of(path: str, own: Patterns, others: Patterns) -> Writer:
    """A job that names a path inside another job's folder has it to itself."""
    theirs = others.depth(path, globs=True)
    if theirs < 0 or own.depth(path, globs=False) > theirs:
        return Writer.THIS_JOB
    if others.depth(path, globs=False) > own.depth(path, globs=True):
        return Writer.OTHER_JOB
    return Writer.BOTH if path in own.names and path in others.names else Writer.UNKNOWN


class UndoPlan(Struct):
    steps: dict[str, Change] = {}  # From `after`, which is there now, to `before`.
    obstacles: dict[str, str] = {}  # Why each cannot be put back.
    edited: list[str] = []  # Changed after the attempt, and so left alone.
    #: Files that stay, but may hold what the attempt wrote, if they contain this text.
    leftovers: dict[str, bytes] = {}


def plan_undo(
    outputs: Outputs,
    changes: Mapping[str, Change],
    began: int,
    own: Patterns,
    others: Patterns,
    half_undone: Container[str] = (),
) -> UndoPlan:
    """`others` are the outputs of the jobs that ran at the same time, and whose work stands.

    `half_undone` are the paths that have just been put back for a job that ran at the same time.
    """
    plan, root = UndoPlan(), outputs.workspace
    inodes = {change.before.inode for change in changes.values() if change.before}
    links = {path for path, change in changes.items() if change.after and change.after.link}
    for path, change in sorted(changes.items()):
        before, now = change.before, outputs.state(path)
        if links and (through := links.intersection(parents_of(path))):
            if not through <= plan.steps.keys():
                continue  # The link stays, so the path leads elsewhere.
            now = None
        if looks_same(before, now) and not looks_same(before, change.after):
            continue
        if (writer := writer_of(path, own, others)) is Writer.OTHER_JOB:
            continue
        step = Change(before, now, change.copy)
        if step.is_of_folder and (writer is not Writer.THIS_JOB or others.lead_into(path)):
            continue
        if path not in half_undone and _is_edited(outputs, path, change, now):
            if not step.is_of_folder:
                plan.edited.append(path)
                plan.leftovers[path] = change.tail
        elif writer is Writer.UNKNOWN:
            plan.leftovers[path] = b""
        elif writer is Writer.BOTH:
            plan.obstacles[path] = "another job that ran at the same time has the same output"
        elif before and before.is_file and not outputs.copies.has(change.copy):
            plan.obstacles[path] = (
                f"yurt has no copy of it, and copies at most {COPIED_BYTES >> 20} MiB for a job"
            )
        elif now and now.inode not in inodes and _was_moved_in(root / path, now, began):
            plan.obstacles[path] = "the attempt moved it there, and it may be the only copy"
        else:
            plan.steps[path] = step
    plan.leftovers |= dict.fromkeys(plan.obstacles, b"")
    # A database and its journals are put back together, or not at all.
    staying = {database_of(path) for path in plan.leftovers if holds_data(path)}
    for path in [path for path in plan.steps if database_of(path) in staying]:
        del plan.steps[path]
        plan.leftovers[path] = changes[path].tail
    return plan


def _is_edited(outputs: Outputs, path: str, change: Change, now: FileState | None) -> bool:
    if change.is_later or not looks_same(change.after, now):
        return True
    return bool(now and change.tail and not outputs.tail(path, now.size).endswith(change.tail))


def _was_moved_in(path: Path, state: FileState, began: int) -> bool:
    with suppress(OSError):
        if state.is_file and path.lstat().st_nlink == 1:
            born = _birth_time(path)
            return (state.modified if born is None else born) < began
    return False


def undo(outputs: Outputs, steps: Mapping[str, Change], saved: Path) -> None:
    """Raises OSError.

    What the attempt left may be the only copy of its content, as after `sed -i` and `mv`. So the
    smaller files are kept in `saved`.
    """
    root = outputs.workspace
    with writable_folders(root, steps):
        _save(root, steps, saved)
    wanted = {path: step.before for path, step in steps.items() if step.before}
    unwanted = {
        path: step.after
        for path, step in steps.items()
        if step.after and (path not in wanted or wanted[path].is_folder != step.after.is_folder)
    }

    def fill(path: str, file: Path) -> None:
        old = wanted[path]
        if copy := steps[path].copy:
            with file.open("wb") as opened:
                opened.writelines(outputs.copies.read(copy, old.size))
        with suppress(OSError):  # Only root can give a file away.
            os.chown(file, old.user, old.group)
        os.utime(file, ns=(old.modified, old.modified))

    for path, step in steps.items():
        if step.before and step.after and _has_other_names(root / path, step.before):
            fill(path, root / path)  # In place, since its hard links were changed with it.
            os.chmod(root / path, stat.S_IMODE(wanted.pop(path).mode))
    restore(root, unwanted, wanted, fill)


def _save(root: Path, steps: Mapping[str, Change], saved: Path) -> None:
    files = {path: step.after for path, step in steps.items() if step.after and step.after.is_file}
    room = min(SAVED_BYTES, shutil.disk_usage(saved.parent).free // 4)
    for path, state in sorted(files.items(), key=lambda item: item[1].size):
        if (room := room - state.size) < 0:
            break
        copy = saved.joinpath(*(part for part in path.split("/") if part != ".."))
        copy.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copy2 if steps[path].before else shutil.move)(root / path, copy)


def _has_other_names(path: Path, old: FileState) -> bool:
    with suppress(OSError):
        facts = path.lstat()
        is_same_file = old.is_file and stat.S_ISREG(facts.st_mode) and facts.st_ino == old.inode
        return is_same_file and facts.st_nlink > 1
    return False


@cache
def _statx() -> Callable[..., int] | None:
    import ctypes

    return getattr(ctypes.CDLL(None), "statx", None)


def _birth_time(path: Path) -> int | None:
    """The one time that tells `mv` from `cp -p`. Python has no call for it."""
    import ctypes

    statx, answer = _statx(), ctypes.create_string_buffer(256)
    if not statx or statx(_AT_FDCWD, bytes(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer):
        return None
    mask, seconds, nanoseconds = struct.unpack_from("=I76xqI", answer)  # stx_mask and stx_btime
    return seconds * 10**9 + nanoseconds if mask & _STATX_BTIME else None
