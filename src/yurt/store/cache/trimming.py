"""Keeps a cache's folder to a size."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from yurt.store.cache import records
from yurt.store.cache.folder import CacheFolder
from yurt.store.cache.records import CacheEntry, OutputNotes
from yurt.store.tally import TRIMMED_TO, Tally

ABANDONED_SECONDS = 3600

_Files = dict[str, os.stat_result]


def trim_if_grown(cache: CacheFolder, most_bytes: int) -> None:
    """Call this after writing. Raises OSError."""
    if cache.added and Tally(cache.path / "size").is_over(most_bytes, added=cache.added):
        trim(cache, int(most_bytes * TRIMMED_TO))


def trim(cache: CacheFolder, most_bytes: int, *, dry_run: bool = False) -> int:
    """Keep what was used last, as far as it fits. Gives the bytes freed. Raises OSError."""
    # Blobs are listed first, so that one which is stored meanwhile is not taken for unused.
    blobs, entries = _files_in(cache, "blobs"), _files_in(cache, "entries")
    notes, memos = _files_in(cache, "outputs"), _files_in(cache, "workspaces")
    files, kept, room = blobs | entries | notes | memos, set[str](), most_bytes
    for path, digests in _by_worth(notes, entries, memos):
        needed = {path, *map(cache.blob, digests)} - kept
        if (size := sum(files[path].st_size for path in needed if path in files)) <= room:
            room -= size
            kept |= needed
    abandoned = time.time() - ABANDONED_SECONDS
    drafts = _files_in(cache, "drafts").items()
    doomed = {path: facts for path, facts in files.items() if path not in kept}
    doomed |= {path: facts for path, facts in drafts if facts.st_mtime < abandoned}
    if not dry_run:
        for path in reversed(doomed):  # A record goes before its blobs.
            Path(path).unlink(missing_ok=True)
        with suppress(OSError):  # The disk may still be full, or there may be no cache.
            Tally(cache.path / "size").set(most_bytes - room)
            cache.share(cache.path / "size")
    return sum(facts.st_size for facts in doomed.values())


def _by_worth(notes: _Files, entries: _Files, memos: _Files) -> Iterator[tuple[str, set[bytes]]]:
    """Each record of use, with its blobs. What hits displaced comes first: no run makes that."""
    for path in _latest_first(notes):
        if (outputs := records.read(path, OutputNotes)) and os.path.isdir(outputs.workspace):
            yield path, outputs.blobs()
    for path in _latest_first(entries | memos):
        if path in memos:
            yield path, set()
        elif entry := records.read(path, CacheEntry):
            yield path, entry.blobs()


def _latest_first(files: _Files) -> list[str]:
    return sorted(files, key=lambda path: -files[path].st_mtime_ns)


def _files_in(cache: CacheFolder, subfolder: str) -> _Files:
    found = {}
    with suppress(FileNotFoundError), os.scandir(cache.path / subfolder) as files:
        for file in files:
            with suppress(FileNotFoundError):
                found[file.path] = file.stat(follow_symlinks=False)
    return found
