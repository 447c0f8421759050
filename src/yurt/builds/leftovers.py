"""Removes what a step that was cut short has left of its output."""

import os
import re
import stat
from contextlib import suppress

from msgspec import Struct


class FileFacts(Struct, frozen=True):
    is_regular: bool
    inode: int
    modified: int
    size: int


def facts_of(path: str | None) -> FileFacts | None:
    """The facts of a file, or None if there is none. A link is not followed."""
    try:
        facts = os.lstat(path or "")
    except OSError:
        return None
    return FileFacts(stat.S_ISREG(facts.st_mode), facts.st_ino, facts.st_mtime_ns, facts.st_size)


def remove_output(path: str, before: FileFacts | None, *, is_only_written: bool) -> None:
    """Remove only a regular file that the step made: one that it changed may be its input too."""
    now = facts_of(path)
    is_its_own = not before or (is_only_written and before.is_regular and now != before)
    if now and now.is_regular and is_its_own:
        with suppress(OSError):
            os.unlink(path)


def remove_drafts(output: str, since: float) -> None:
    """Remove the files that clang and lld write first and then rename, which SIGKILL leaves."""
    folder, name = os.path.split(output)
    stem, suffix = map(re.escape, os.path.splitext(name))
    draft = re.compile(rf"{stem}-[0-9a-f]{{8}}{suffix}\.tmp|{stem}{suffix}\.tmp[0-9a-f]{{7}}")
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            is_draft = draft.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)
            # The kernel stamps files by a clock that lags by up to a tick.
            if is_draft and entry.stat().st_mtime >= since - 0.01:
                os.unlink(entry.path)
