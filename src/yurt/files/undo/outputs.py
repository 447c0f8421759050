"""What lay under a job's `outputs` before an attempt, and what has changed since."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct

from yurt.files.globs import AnyOf, Patterns, folders_of, matches, outside_of, parents_of
from yurt.files.manifest import (
    FileState,
    Manifest,
    file_time,
    looks_same,
    state_of,
    state_paths,
    states_of,
    walk_into,
)
from yurt.files.scanner import has_settled, open_file
from yurt.files.undo.copies import CHUNK, Copies, Copy, chunks
from yurt.files.undo.journals import journals_of

TAIL_BYTES = 64
MOST_TAILS = 1000

Ends = dict[str, tuple[int, bytes]]  # The size and the last bytes of each file.


class Change(Struct, array_like=True, gc=False):
    before: FileState | None
    after: FileState | None
    copy: Copy | None = None  # The content before.
    #: The file's last bytes, which show whether a later edit kept what the attempt wrote.
    tail: bytes = b""
    is_later: bool = False  # The path was last changed after the attempt had died.

    @property
    def is_of_folder(self) -> bool:
        return all(state.is_folder for state in (self.before, self.after) if state)


class Baseline(Struct):
    began: int
    files: Manifest
    copies: dict[str, Copy]
    #: For each folder that many jobs share, the file with its history, and that file's size then.
    histories: dict[str, tuple[str, int]] = {}

    def add(self, files: Manifest, copies: dict[str, Copy]) -> None:
        self.files, self.copies = files | self.files, copies | self.copies


class Outputs:
    def __init__(self, workspace: Path, copies_folder: Path, ignored: Path) -> None:
        self.workspace, self.copies = workspace, Copies(copies_folder)
        self.ignored = {os.path.relpath(ignored, workspace), *state_paths(workspace, ignored)}

    def linked_files(self, patterns: Iterable[str]) -> list[str]:
        """The files that outputs are links to. A job writes to those through the links."""
        paths = (self.workspace / path for path in matches(self.workspace, patterns))
        return [
            os.path.relpath(path.resolve(), self.workspace.resolve())
            for path in paths
            if os.path.islink(path) and os.path.isfile(path)
        ]

    def scan(self, patterns: Iterable[str], excluded: Iterable[str] = ()) -> Manifest:
        without = AnyOf(self.ignored, Patterns(excluded))
        tops = outside_of(matches(self.workspace, patterns), without)
        return walk_into(self.workspace, tops, without=without)

    def journals(self, patterns: Iterable[str]) -> Manifest:
        return states_of(self.workspace, matches(self.workspace, journals_of(patterns)))

    def baseline(self, patterns: Collection[str], excluded: Iterable[str] = ()) -> Baseline:
        """Call `copies.release` with its copies once they are not needed."""
        began, found = file_time(), self.scan(patterns, excluded) | self.journals(patterns)
        files = {path: state for path, state in found.items() if state.is_file}
        return Baseline(began, found, self.copies.take(self.workspace, files, began))

    def changes(
        self, now: Manifest, baseline: Baseline, died: int | None = None
    ) -> dict[str, Change]:
        """`now` has the outputs and their journals. `died` is when a killed attempt ended."""
        paths = baseline.files.keys() | now.keys()
        links, found = self._new_links(paths, baseline), {}
        for path in paths:
            change = Change(baseline.files.get(path), now.get(path), baseline.copies.get(path))
            if links and (through := [folder for folder in parents_of(path) if folder in links]):
                # What the path leads to now lies elsewhere. It comes back once the link is gone.
                if change.before and through[0] in now:
                    found[path], change.after = change, None
            elif not self._is_untouched(path, change, baseline.began):
                found[path] = change
                if change.after and died is not None:
                    change.is_later = change.after.changed > died
        written = (item for item in found.items() if item[1].after and not item[1].is_later)
        for path, change in islice(written, MOST_TAILS):
            if change.after and change.after.is_file:
                grown = change.after.size - (change.before.size if change.before else 0)
                tail = self.tail(path, change.after.size)
                change.tail = tail[-grown:] if grown > 0 else tail
        return found

    def state(self, path: str) -> FileState | None:
        with suppress(OSError):
            return state_of(f"{self.workspace}/{path}")
        return None

    def tail(self, path: str, size: int) -> bytes:
        """The bytes just before that offset, or nothing if they cannot be read."""
        with suppress(OSError):
            start = max(0, size - TAIL_BYTES)
            return b"".join(chunks(self.workspace / path, start, size - start))
        return b""

    def ends_of(self, texts: Mapping[str, bytes]) -> Ends:
        """The ends of the files that still contain the text given for each."""
        return {
            path: (state.size, self.tail(path, state.size))
            for path, text in texts.items()
            if (state := self.state(path)) and state.is_file and self._contains(path, text)
        }

    def extended(self, ends: Ends) -> list[str]:
        """The files that have grown since `ends_of`, and still have their old ends."""
        return [
            path
            for path, (size, tail) in ends.items()
            if (state := self.state(path)) and state.size > size and self.tail(path, size) == tail
        ]

    def _contains(self, path: str, text: bytes) -> bool:
        with suppress(OSError), open_file(self.workspace / path) as file:
            window = b""
            while chunk := file.read(CHUNK):
                if text in (window := window[-TAIL_BYTES:] + chunk):
                    return True
        return False

    def _is_untouched(self, path: str, change: Change, began: int) -> bool:
        old, new = change.before, change.after
        if not looks_same(old, new):
            return False
        if not (old and new and change.copy):
            return True
        if old.stamp == new.stamp and has_settled(old, began):
            return True
        # A write may keep a file's size and time.
        copied = self.copies.read(change.copy, old.size)
        with suppress(OSError):
            return all(map(bytes.__eq__, copied, chunks(self.workspace / path, 0, new.size)))
        return True

    def _new_links(self, paths: Collection[str], baseline: Baseline) -> set[str]:
        """The links that the attempt made, among the folders through which the paths lead."""
        found = set()
        for folder in folders_of(paths):
            if (state := self.state(folder)) and state.link:
                old = baseline.files.get(folder)
                if state.link != old.link if old else state.changed >= baseline.began:
                    found.add(folder)
        return found
