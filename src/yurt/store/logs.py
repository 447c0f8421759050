"""Reading the end of an attempt's log."""

import os
import re

from yurt.store.results import AttemptResult

_ESCAPES = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?)"
    r"|[\x00-\x08\x0b-\x1f\x7f\ufffe\uffff]"
)


def harmless(text: str) -> str:
    """A job's output, without anything that would steer a terminal or break XML."""
    return _ESCAPES.sub("", text)


def tail(attempt: AttemptResult, most_bytes: int) -> tuple[list[str], bool]:
    """The last lines, and whether they are all of it."""
    try:
        with open(attempt.log or "", "rb") as log:
            skipped = log.seek(max(0, log.seek(0, os.SEEK_END) - most_bytes))
            text = log.read(most_bytes).decode(errors="replace").rstrip()
    except OSError:
        return [], True
    # A progress bar rewrites its line, and only the last state is worth showing.
    lines = [harmless(line.rstrip().rpartition("\r")[2]) for line in text.split("\n")]
    return lines if text else [], not skipped
