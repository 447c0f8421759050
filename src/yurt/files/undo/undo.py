"""Puts a job's outputs back as they were before an attempt."""

import os
import shutil
import stat
import struct
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import Struct

from yurt.files.ownership import Patterns, Writer, writer_of
from yurt.files.sending import STAGING_PREFIX
from yurt.files.undo.copies import COPIED_BYTES, chunks
from yurt.files.undo.journals import database_of, holds_data
from yurt.files.undo.outputs import Change, Entry, Outputs, looks_same, parents_of

SAVED_BYTES = 256 * 2**20
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800


class UndoPlan(Struct):
    steps: dict[bytes, Change] = {}  # From `after`, which is there now, to `before`.
    obstacles: dict[bytes, str] = {}  # Why each cannot be put back.
    edited: list[bytes] = []  # Changed after the attempt, and so left alone.
    #: Files that stay, but may hold what the attempt wrote, if they contain this text.
    leftovers: dict[bytes, bytes] = {}


def plan_undo(
    outputs: Outputs,
    changes: Mapping[bytes, Change],
    began: int,
    own: Patterns,
    others: Patterns,
    half_undone: Container[bytes] = (),
) -> UndoPlan:
    """`others` are the outputs of the jobs that ran at the same time, and whose work stands.

    `half_undone` are the paths that have just been put back for a job that ran at the same time.
    """
    plan = UndoPlan()
    inodes = {change.before.inode for change in changes.values() if change.before}
    links = {path for path, change in changes.items() if change.after and change.after.target}
    for path, change in sorted(changes.items()):
        name, before, now = os.fsdecode(path), change.before, outputs.entry(path)
        if links and (through := links.intersection(parents_of(path))):
            if not through <= plan.steps.keys():
                continue  # The link stays, so the path leads elsewhere.
            now = None
        if looks_same(before, now) and not looks_same(before, change.after):
            continue
        if (writer := writer_of(name, own, others)) is Writer.OTHER_JOB:
            continue
        is_folder = all(entry.is_folder for entry in (before, now) if entry)
        if is_folder and (writer is not Writer.THIS_JOB or others.lead_into(name)):
            continue
        if path not in half_undone and _is_edited(outputs, path, change, now):
            if not is_folder:
                plan.edited.append(path)
                plan.leftovers[path] = change.tail
        elif writer is Writer.UNKNOWN:
            plan.leftovers[path] = b""
        elif writer is Writer.BOTH:
            plan.obstacles[path] = "another job that ran at the same time has the same output"
        elif before and before.is_file and not _has_copy(outputs, before):
            plan.obstacles[path] = (
                f"yurt has no copy of it, and copies at most {COPIED_BYTES >> 20} MiB for a job"
            )
        elif now and now.inode not in inodes and _was_moved_in(outputs.root + path, now, began):
            plan.obstacles[path] = "the attempt moved it there, and it may be the only copy"
        else:
            plan.steps[path] = Change(before, now)
    plan.leftovers |= dict.fromkeys(plan.obstacles, b"")
    # A database and its journals are put back together, or not at all.
    staying = {database_of(path) for path in plan.leftovers if holds_data(path)}
    for path in [path for path in plan.steps if database_of(path) in staying]:
        del plan.steps[path]
        plan.leftovers[path] = changes[path].tail
    return plan


def _is_edited(outputs: Outputs, path: bytes, change: Change, now: Entry | None) -> bool:
    if change.is_later or not looks_same(change.after, now):
        return True
    return bool(now and change.tail and not outputs.tail(path, now.size).endswith(change.tail))


def _has_copy(outputs: Outputs, entry: Entry) -> bool:
    return bool(entry.copy and (outputs.copies.folder / entry.copy.file).exists())


def _was_moved_in(path: bytes, entry: Entry, began: int) -> bool:
    with suppress(OSError):
        if entry.is_file and os.lstat(path).st_nlink == 1:
            born = _birth_time(path)
            return (entry.modified if born is None else born) < began
    return False


def undo(outputs: Outputs, steps: Mapping[bytes, Change], saved: Path) -> None:
    """Raises OSError.

    What the attempt left may be the only copy of its content, as after `sed -i` and `mv`. So the
    smaller files are kept in `saved`.
    """
    root, modes = outputs.root, dict[bytes, int]()
    try:
        for folder in sorted({os.path.dirname(path) for path in steps}):
            entry = outputs.entry(folder)
            if entry and entry.is_folder and not entry.mode & stat.S_IWUSR:
                os.chmod(root + folder, entry.mode | stat.S_IWUSR)
                modes[folder] = entry.mode
        _save(root, steps, saved)
        for path, step in sorted(steps.items(), reverse=True):  # A folder after its contents.
            if not step.after or (step.before and step.before.is_folder == step.after.is_folder):
                continue
            if step.after.is_folder:
                with suppress(OSError):  # It holds somebody else's files.
                    os.rmdir(root + path)
                    modes.pop(path, None)
            else:
                with suppress(FileNotFoundError):
                    os.unlink(root + path)
        for path, step in sorted(steps.items()):
            if step.before and step.before.is_folder:
                os.makedirs(root + path, exist_ok=True)
                modes[path] = step.before.mode
            elif step.before:
                _put_back(outputs, root + path, step.before)
    finally:
        for folder, mode in sorted(modes.items(), reverse=True):
            os.chmod(root + folder, stat.S_IMODE(mode))


def _save(root: bytes, steps: Mapping[bytes, Change], saved: Path) -> None:
    files = {path: step.after for path, step in steps.items() if step.after and step.after.is_file}
    room = min(SAVED_BYTES, shutil.disk_usage(saved.parent).free // 4)
    for path, entry in sorted(files.items(), key=lambda item: item[1].size):
        if (room := room - entry.size) < 0:
            break
        copy = saved.joinpath(*(part for part in os.fsdecode(path).split("/") if part != ".."))
        copy.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copy2 if steps[path].before else shutil.move)(os.fsdecode(root + path), copy)


def _put_back(outputs: Outputs, path: bytes, old: Entry) -> None:
    os.makedirs(folder := os.path.dirname(path), exist_ok=True)
    with suppress(FileNotFoundError):
        facts = os.lstat(path)
        if old.is_file and facts.st_ino == old.inode and facts.st_nlink > 1:
            _fill(outputs, path, old)  # In place, since its other names were changed with it.
            return
    draft = folder + os.fsencode(f"/{STAGING_PREFIX}{os.urandom(6).hex()}")
    try:
        if old.target:
            os.symlink(old.target, draft)
        else:
            os.mknod(draft, stat.S_IFMT(old.mode) | 0o600)  # It may be a private key.
            _fill(outputs, draft, old)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _fill(outputs: Outputs, path: bytes, old: Entry) -> None:
    if old.copy:
        with open(path, "wb") as file:
            source = outputs.copies.folder / old.copy.file
            file.writelines(chunks(source, old.copy.offset, old.size))
    with suppress(OSError):  # Only root can give a file away.
        os.chown(path, old.user, old.group)
    os.chmod(path, stat.S_IMODE(old.mode))
    os.utime(path, ns=(old.modified, old.modified))


@cache
def _statx() -> Callable[..., int] | None:
    import ctypes

    return getattr(ctypes.CDLL(None), "statx", None)


def _birth_time(path: bytes) -> int | None:
    """Unlike the other times, it survives both `mv` and `cp -p`. Python has no call for it."""
    import ctypes

    statx, answer = _statx(), ctypes.create_string_buffer(256)
    if not statx or statx(_AT_FDCWD, path, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer):
        return None
    (mask,), (seconds, nanoseconds) = (
        struct.unpack_from("I", answer),
        struct.unpack_from("qI", answer, 80),
    )
    return seconds * 10**9 + nanoseconds if mask & _STATX_BTIME else None
