"""Removes what a step that was cut short has left of its output."""

import os
import re
from contextlib import suppress

from yurt.files.manifest import FileState, state_of


def output_state(path: str | None) -> FileState | None:
    """What is at the path, if there is one and it can be read. A link is not followed."""
    with suppress(OSError):
        return state_of(path or "")
    return None


def remove_output(path: str, before: FileState | None, *, is_only_written: bool) -> None:
    """Remove only a regular file that the step made: one that it changed may be its input too."""
    now = output_state(path)
    if not (now and now.is_file):
        return
    if not before or (is_only_written and before.is_file and now.stamp != before.stamp):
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
