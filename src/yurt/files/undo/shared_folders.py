"""Baselines of a folder that is an output of many jobs, at a cost that follows what they change.

The folder is read once, and then only where the kernel reports a change. Each change is added to
a history file, so an attempt's baseline is just that file's size.
"""

import os
import threading
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from yurt.files import codec
from yurt.files.globs import AnyOf, Patterns, fixed_part, is_within, outside_of
from yurt.files.manifest import FileState, Manifest, file_time, state_of, walk, walk_into
from yurt.files.undo.copies import COPIED_BYTES, Copy
from yurt.files.undo.outputs import Baseline, Outputs

if TYPE_CHECKING:
    from yurt.files.inotify import Watcher

MANY_JOBS = 20
FEW_FILES = 16
_LENGTH_BYTES = 4

_Output = tuple[str, tuple[str, ...]]  # A path, and the patterns that the job leaves out.
_Updates = dict[str, tuple[FileState | None, Copy | None]]


class Mark(NamedTuple):
    folder: "SharedFolder"
    position: int
    history: tuple[str, int]

    def end(self) -> tuple[Manifest, dict[str, Copy], Manifest]:
        """The paths touched since: as they were, their copies, and as they are. Call it once."""
        return self.folder.since(self.position)


class SharedFolders:
    """Serves one run."""

    def __init__(self, outputs: Outputs, histories: Path) -> None:
        self._outputs, self._histories = outputs, histories
        self._common: set[_Output] = set()
        self._folders: dict[_Output, SharedFolder] = {}
        self._watcher: Watcher | None = None
        self._lock = threading.Lock()

    def expect(self, outputs: Iterable[_Output]) -> None:
        common = (output for output, count in Counter(outputs).items() if count >= MANY_JOBS)
        self._common = {output for output in common if fixed_part(output[0]) == output[0]}

    def mark(self, outputs: Iterable[str], excluded: tuple[str, ...]) -> dict[str, Mark]:
        """A mark for each output that is a shared folder. The others need a plain baseline."""
        marks = {}
        for path in (path for path in outputs if (path, excluded) in self._common):
            with suppress(OSError):
                if (state := state_of(self._outputs.workspace / path)) and state.is_folder:
                    marks[path] = self._folder(path, excluded).mark()
        return marks

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    def _folder(self, path: str, excluded: tuple[str, ...]) -> "SharedFolder":
        from yurt.files.inotify import CHANGES, Watcher

        with self._lock:
            self._watcher = self._watcher or Watcher(self._outputs.workspace, CHANGES)
            if (path, excluded) not in self._folders:
                history = self._histories / f"{os.urandom(8).hex()}.history"
                folder = SharedFolder(self._outputs, path, excluded, self._watcher, history)
                self._folders[path, excluded] = folder
            return self._folders[path, excluded]


class SharedFolder:
    def __init__(
        self, outputs: Outputs, top: str, excluded: Iterable[str], watcher: "Watcher", history: Path
    ) -> None:
        self._root, self._store, self._top = outputs.workspace, outputs.copies, top
        self._without = AnyOf(outputs.ignored, Patterns(excluded))
        self._watcher, self._history, self._lock = watcher, history, threading.Lock()
        self._files, self._copies = Manifest(), dict[str, Copy]()
        self._touched = deque([top])  # The watcher's thread adds to it.
        self._is_watched = True  # If not, all of the folder is read each time.
        #: Each change: the path, with the state and the copy that it replaced.
        self._log: list[tuple[str, FileState | None, Copy | None]] = []
        self._unsaved: set[str] = set()  # Changed since the last mark.
        self._open_marks, self._released = Counter[int](), 0
        self._copied_bytes, self._uses = 0, Counter[str]()  # How many copies lie in each file.

    def mark(self) -> Mark:
        """Raises OSError."""
        with self._lock:
            now = file_time()
            self._refresh()
            self._copy([path for path in self._unsaved if path not in self._copies], now)
            updates = {
                path: (self._files.get(path), self._copies.get(path)) for path in self._unsaved
            }
            encoded = codec.encode(updates)
            with self._history.open("ab") as history:
                history.write(len(encoded).to_bytes(_LENGTH_BYTES) + encoded)
                size = history.tell()
            self._unsaved.clear()
            self._open_marks[len(self._log)] += 1
            return Mark(self, len(self._log), (self._history.name, size))

    def since(self, position: int) -> tuple[Manifest, dict[str, Copy], Manifest]:
        """The copies are held for the caller, who releases them."""
        with self._lock:
            self._refresh()
            first = {path: (state, copy) for path, state, copy in reversed(self._log[position:])}
            first.setdefault(self._top, (self._files.get(self._top), None))
            before = {path: state for path, (state, _) in first.items() if state}
            copies = {path: copy for path, (_, copy) in first.items() if copy}
            self._store.hold(copies.values())
            self._open_marks -= Counter([position])
            self._release_up_to(min(self._open_marks, default=len(self._log)))
            return (
                before,
                copies,
                {path: self._files[path] for path in first if path in self._files},
            )

    def _hear(self, path: str | None, event: int) -> None:
        self._touched.append(path or self._top)

    def _refresh(self) -> None:
        self._watcher.catch_up()
        touched = {self._touched.popleft() for _ in range(len(self._touched))}
        # No watch reports that the folder itself was made again, or is a link now.
        known, top = self._files.get(self._top), state_of(self._root / self._top)
        if not (self._is_watched and known and top and top.is_folder and known.inode == top.inode):
            touched = {self._top}
        found = self._read(touched := outside_of(touched, self._without))
        folders = {
            path for path in touched if path in self._files and not self._files[path].is_file
        }
        below = (path for path in self._files if is_within(path, folders)) if folders else ()
        for path in touched.union(found, below):
            old, new = self._files.get(path), found.get(path)
            # A write may keep a file's stamp, so a file that was reported counts as changed.
            if old != new or (old and old.is_file and path in touched):
                self._log.append((path, old, copy := self._copies.pop(path, None)))
                self._copied_bytes -= old.size if old and copy else 0
                self._unsaved.add(path)
                self._files.pop(path, None)
                if new:
                    self._files[path] = new

    def _read(self, paths: set[str]) -> Manifest:
        """Read a folder again once it is watched, since files may have come in between."""
        watched = set[str]()
        while True:
            found = walk(self._root, paths - {self._top}, without=self._without)
            found |= walk_into(self._root, paths & {self._top}, without=self._without)
            folders = {path for path, state in found.items() if state.is_folder} - watched
            if not (folders and self._is_watched):
                return found
            watched |= folders
            for folder in folders:
                try:
                    self._watcher.add(folder, self._hear)
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except OSError:
                    self._is_watched = False

    def _copy(self, paths: Iterable[str], now: int) -> None:
        files = {
            path: state for path in paths if (state := self._files.get(path)) and state.is_file
        }
        wanted, room = Manifest(), COPIED_BYTES - self._copied_bytes
        for path, state in sorted(files.items(), key=lambda item: item[1].size):
            if (room := room - state.size) >= 0:
                wanted[path] = state
        # Copies that share a file are freed together, and a log that all jobs add to must be freed.
        groups = [{path: wanted[path]} for path in wanted] if len(wanted) <= FEW_FILES else [wanted]
        for group in groups:
            taken = self._store.take(self._root, group, now)
            for name in {copy.file for copy in taken.values()} & self._uses.keys():
                self._store.release([Copy(name, 0)])  # This folder holds each file once.
            self._copies |= taken
            self._uses.update(copy.file for copy in taken.values())
            self._copied_bytes += sum(group[path].size for path in taken)

    def _release_up_to(self, position: int) -> None:
        for _, _, copy in self._log[self._released : position]:
            if copy:
                self._uses[copy.file] -= 1
                if not self._uses[copy.file]:
                    del self._uses[copy.file]
                    self._store.release([copy])
        self._released = max(self._released, position)


def complete(baseline: Baseline, histories: Path) -> bool:
    """Add its shared folders to a killed attempt's baseline. False if a power cut lost one."""
    for name, size in baseline.histories.values():
        updates, start = _Updates(), 0
        try:
            history = (histories / name).read_bytes()
            while start < size:
                body = start + _LENGTH_BYTES
                start = body + int.from_bytes(history[start:body])
                updates |= codec.decode(history[body:start], _Updates)
        except (FileNotFoundError, msgspec.DecodeError):
            return False
        files = {path: state for path, (state, _) in updates.items() if state}
        baseline.add(files, {path: copy for path, (_, copy) in updates.items() if copy})
    return True
