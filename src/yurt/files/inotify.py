"""What programs do to the files in some folders, as the kernel reports it."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from inotify_simple import INotify, flags

READ_SECONDS = 0.02  # The kernel queues 16,384 events, and drops the rest.
CHANGES = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO | flags.MOVE_SELF
CHANGES |= flags.MODIFY | flags.ATTRIB | flags.CLOSE_WRITE  # Only the last tells of a mapped file.

#: Gets a path and an event's flags. The path is None if events were lost.
Listener = Callable[[str | None, int], None]


class Watcher:
    """One serves a whole run, since a user may have only 128, and closing one takes some ms."""

    def __init__(self, root: Path, events: int) -> None:
        """Raises OSError."""
        self._root, self._events = root, events | flags.ONLYDIR
        self._inotify = INotify(nonblocking=True)
        self._listeners: dict[int, dict[Listener, str]] = {}  # Each with its name for the folder.
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_reading, daemon=True)
        self._thread.start()

    def add(self, folder: str, listener: Listener) -> int:
        """Gives a handle for `remove`. Raises OSError, as when the user has no watches left."""
        with self._lock:
            handle: int = self._inotify.add_watch(self._root / folder, self._events)
            self._listeners.setdefault(handle, {})[listener] = folder
            return handle

    def remove(self, handle: int, listener: Listener) -> None:
        with self._lock:
            listeners = self._listeners.get(handle, {})
            if listeners.pop(listener, None) is not None and not listeners:
                del self._listeners[handle]
                with suppress(OSError):  # The folder is gone.
                    self._inotify.rm_watch(handle)

    def catch_up(self) -> None:
        """Return once the listeners have heard of all that has happened so far."""
        with self._lock:
            for event in self._inotify.read(timeout=0):
                if event.mask & flags.Q_OVERFLOW:
                    for listener in set[Listener]().union(*self._listeners.values()):
                        listener(None, event.mask)
                for listener, folder in list(self._listeners.get(event.wd, {}).items()):
                    listener(os.path.join(folder, event.name).removesuffix("/"), event.mask)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._inotify.close()

    def _keep_reading(self) -> None:
        while not self._closing.wait(READ_SECONDS):
            self.catch_up()
