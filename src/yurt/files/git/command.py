"""Calls git so that it answers about a folder, whatever started yurt."""

import os
import re
import subprocess
from pathlib import Path

# The user's own settings. Git gives a hook many other variables, which lead to the hook's
# repository, index and `-c` options from any folder.
_SETTINGS = (
    r"GIT_(CONFIG_(GLOBAL|SYSTEM|NOSYSTEM|COUNT|KEY_\d+|VALUE_\d+)"
    r"|EXEC_PATH|CEILING_DIRECTORIES|DISCOVERY_ACROSS_FILESYSTEM)"
)
_NO_SIDE_EFFECTS = (
    *("-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}"),
    *("-c", "core.splitIndex=false", "-c", "index.sparse=false"),
)


class GitError(OSError):
    """The text is git's own reason."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


def run_git(folder: Path, *arguments: str, stdin: str = "") -> str:
    """Gives its output. Raises GitError."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or re.fullmatch(_SETTINGS, name)
    }
    try:
        done = subprocess.run(
            ["git", "-C", folder, *_NO_SIDE_EFFECTS, *arguments],
            input=os.fsencode(stdin),
            capture_output=True,
            env=env | {"LC_ALL": "C"},
        )
    except FileNotFoundError:
        raise GitError("git is not on the PATH") from None
    if done.returncode:
        reason = os.fsdecode(done.stderr).strip().partition("\n")[0].removeprefix("fatal: ")
        raise GitError(reason, done.returncode)
    return os.fsdecode(done.stdout)


def top_of_repository(folder: Path) -> Path | None:
    """The nearest folder, at or above this one, that has a `.git`."""
    return next((top for top in (folder, *folder.parents) if os.path.exists(top / ".git")), None)
