"""A job's inputs at one moment, and what has changed since."""

import hashlib
import os
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from yurt.files.contents import open_file
from yurt.files.listing import listing

HASHED_BYTES = 256 * 2**20  # For one job, smallest files first. The rest go by size and times.


class FileState(Struct, array_like=True, gc=False):
    size: int
    modified: int
    changed: int
    digest: bytes | None = None


Manifest = dict[bytes, FileState]  # By path, which may be any bytes.


def total_size(manifest: Manifest) -> int:
    return sum(each.size for each in manifest.values())


class Inputs:
    """Reads each file once for as long as it stays the same."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._digests: dict[tuple[bytes, int, int], bytes | None] = {}

    def scan(self, patterns: Iterable[str]) -> Manifest:
        """Without digests."""
        manifest = {}
        for path in sorted(listing(self._workspace, patterns)):
            with suppress(OSError):
                if stat.S_ISREG((facts := os.stat(self._workspace / path)).st_mode):
                    state = FileState(facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
                    manifest[os.fsencode(path)] = state
        return manifest

    def record(self, patterns: Iterable[str]) -> Manifest:
        manifest, budget = self.scan(patterns), HASHED_BYTES
        for path, state in sorted(manifest.items(), key=lambda item: item[1].size):
            if (budget := budget - state.size) < 0:
                break
            state.digest = self._digest(path, state)
        return manifest

    def changes(self, patterns: Iterable[str], before: Manifest) -> dict[str, str]:
        """How each path differs. A file that was only touched, or checked out again, does not."""
        now = self.scan(patterns)
        found = {path: "is gone" for path in before if path not in now}
        for path, state in now.items():
            if path not in before:
                found[path] = "is new"
            elif not self._is_same(path, before[path], state):
                found[path] = "changed"
        return {os.fsdecode(path): how for path, how in found.items()}

    def changed_since(self, patterns: Iterable[str], moment: int) -> dict[str, str]:
        """For want of a manifest. A file that was only touched counts too."""
        now = self.scan(patterns)
        return {os.fsdecode(path): "changed" for path in now if now[path].changed > moment}

    def changed_behind_links(self, patterns: Collection[str], moment: int) -> dict[str, str]:
        """In the folders that links among the inputs lead to, which no manifest covers."""
        root = self._workspace.resolve()
        seen = listing(self._workspace, patterns)
        unvisited, found = set(seen), {}
        while unvisited:
            links = (root / path for path in unvisited if os.path.islink(root / path))
            # A named link has been followed already, and one to a parent would lead everywhere.
            targets = (
                link.resolve()
                for link in links
                if os.path.isdir(link) and os.path.relpath(link, root) not in patterns
            )
            tops = [
                os.path.relpath(each, root) for each in targets if not root.is_relative_to(each)
            ]
            unvisited = listing(root, tops) - seen
            seen |= unvisited
            for path in unvisited:
                with suppress(OSError):
                    if os.stat(root / path).st_ctime_ns > moment:
                        found[path] = "changed"
        return found

    def is_as(self, path: bytes, old: FileState) -> bool:
        with suppress(OSError):
            facts = os.stat(self._workspace / os.fsdecode(path))
            now = FileState(facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
            return self._is_same(path, old, now)
        return False

    def _is_same(self, path: bytes, old: FileState, new: FileState) -> bool:
        if old.size != new.size:
            return False
        if old.digest is None or old.changed == new.changed:
            return (old.modified, old.changed) == (new.modified, new.changed)
        return old.digest == self._digest(path, new)

    def _digest(self, path: bytes, state: FileState) -> bytes | None:
        if (key := (path, state.size, state.changed)) not in self._digests:
            self._digests[key] = None
            with suppress(OSError), open_file(self._workspace / os.fsdecode(path)) as file:
                self._digests[key] = hashlib.file_digest(file, "sha256").digest()[:16]
        return self._digests[key]
