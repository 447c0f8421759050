"""Where the cache is, how large it may be, and whether this yurt may write to it."""

import os
from pathlib import Path

from msgspec import Struct

from yurt.base.errors import InputError
from yurt.files.manifest import CACHE_NAME, CACHE_VARIABLE
from yurt.store.cache.folder import CacheFolder
from yurt.store.tally import limit_from

_READ_ONLY = "YURT_CACHE_READ_ONLY"
_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True)
_FLAGS |= dict.fromkeys(("", "0", "false", "no", "off"), False)


class CacheSettings(Struct, frozen=True):
    private: CacheFolder  # In the state folder.
    entries: CacheFolder  # The same one, unless the user names another.
    is_read_only: bool
    most_bytes: int

    @classmethod
    def of(cls, state: Path) -> "CacheSettings":
        """Raises InputError."""
        private = entries = CacheFolder(state / "cache")
        if named := os.environ.get(CACHE_VARIABLE):
            if os.path.isfile(top := Path(named).expanduser().absolute()):
                raise InputError(f"{CACHE_VARIABLE}: {top} is a file; name a folder")
            entries = CacheFolder(top / CACHE_NAME)
        # A misspelt value must not let a pull request write.
        if (flag := os.environ.get(_READ_ONLY, "").strip().lower()) not in _FLAGS:
            raise InputError(f"{_READ_ONLY}: '{flag}' is neither true nor false")
        return cls(private, entries, _FLAGS[flag], limit_from("YURT_CACHE_SIZE", "5GB"))

    @property
    def writable(self) -> list[CacheFolder]:
        others = [] if self.entries is self.private else [self.private]
        return others if self.is_read_only else [*others, self.entries]
