"""Makes some paths of a workspace what they were once before, for the cache and for a retry."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from yurt.base.atomic import DRAFT_PREFIX, drafting
from yurt.files.manifest import Manifest, state_of


def restore(
    workspace: Path,
    unwanted: Manifest,
    wanted: Manifest,
    fill: Callable[[str, Path], None],
    *,
    draft_prefix: str = DRAFT_PREFIX,
) -> None:
    """`fill` writes the content of a wanted path into an empty draft. Raises OSError."""
    with writable_folders(workspace, [*unwanted, *wanted]) as modes:
        for path in sorted(unwanted, reverse=True):  # A folder comes after its contents.
            if not unwanted[path].is_folder:
                (workspace / path).unlink(missing_ok=True)
                continue
            with suppress(OSError):  # A folder that holds somebody else's files stays.
                (workspace / path).rmdir()
                modes.pop(path, None)
        for path, state in sorted(wanted.items()):
            if state.is_folder:
                os.makedirs(workspace / path, exist_ok=True)
                modes[path] = state.mode
                continue
            os.makedirs((workspace / path).parent, exist_ok=True)
            with drafting(workspace / path, prefix=draft_prefix) as draft:
                if state.link:
                    draft.symlink_to(state.link)
                else:
                    os.mknod(draft, stat.S_IFMT(state.mode) | 0o600)  # The file may be a key.
                    fill(path, draft)
                    draft.chmod(stat.S_IMODE(state.mode))


@contextmanager
def writable_folders(workspace: Path, paths: Iterable[str]) -> Iterator[dict[str, int]]:
    """Open the folders that hold the paths. Gives the modes that folders get at the end."""
    modes = {}
    try:
        for folder in sorted({os.path.dirname(path) or "." for path in paths}):
            state = state_of(workspace / folder)
            if state and state.is_folder and not state.mode & stat.S_IWUSR:
                os.chmod(workspace / folder, state.mode | stat.S_IWUSR)
                modes[folder] = state.mode
        yield modes
    finally:
        for folder, mode in sorted(modes.items(), reverse=True):
            os.chmod(workspace / folder, stat.S_IMODE(mode))
