"""The folder through which several users' yurts see each other's claims.

Each owner has one file there, and holds a lock on it for as long as it lives. Anyone may have
written anything into that folder, so a file is only ever read, with care, and removed by its owner.
"""

import fcntl
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from yurt.base.errors import InputError
from yurt.store.database import FILE_NAME

VARIABLE = "YURT_SHARED_DIR"
DEFAULT = "/var/lib/yurt"
MOST_BYTES = 2**18
_SUFFIX = ".claims"
_LINK = "shared"  # In an owner's folder, it leads to the owner's file.
_HEADER_BYTES = 8


class Published(NamedTuple):
    owner: str
    user: int
    touched: float  # Its last heartbeat.
    content: bytes


def find() -> Path | None:
    """Raises InputError if the folder that the user names cannot be used."""
    if (named := os.environ.get(VARIABLE)) is None:
        # A service may have its own state folder at that path.
        is_usable = os.access(DEFAULT, os.W_OK) and not os.path.exists(f"{DEFAULT}/{FILE_NAME}")
        return Path(DEFAULT) if is_usable else None
    if named and not (os.path.isdir(named) and os.access(named, os.R_OK | os.W_OK | os.X_OK)):
        fix = f"make it with 'sudo install -d -m 1777 {named}'"
        raise InputError(f"{VARIABLE}: {named} is no folder that you may write to; {fix}")
    return Path(named).absolute() if named else None


def join(folder: Path, home: Path, owner: str) -> int:
    """Create an owner's file. Gives the descriptor that holds its lock."""
    path = folder / f"{owner}{_SUFFIX}"
    (home / _LINK).symlink_to(path)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_EX)  # Before others can open it, and take the lock.
    os.fchmod(descriptor, 0o644)
    return descriptor


def file_of(home: Path | str) -> Path | None:
    with suppress(OSError):
        return Path(os.readlink(f"{home}/{_LINK}"))
    return None


def publish(file: Path, content: bytes) -> None:
    """Write in place, which keeps the lock. A reader tells a half-written file by its checksum."""
    header = len(content).to_bytes(4) + zlib.crc32(content).to_bytes(4)
    # Without the sticky bit, somebody else could put a link or a file of theirs in its place.
    with suppress(OSError), open(file, "r+b", 0, opener=_open) as opened:
        facts = os.fstat(opened.fileno())
        if facts.st_uid == os.geteuid() and facts.st_nlink == 1:
            opened.write(header + content)


def read_all(folder: Path) -> Iterator[Published]:
    """The files that are whole, and whose owners live."""
    names: list[str] = []
    with suppress(OSError):
        names = os.listdir(folder)
    for name in (name for name in names if name.endswith(_SUFFIX)):
        with suppress(OSError), open(folder / name, "rb", 0, opener=_open) as file:
            facts = os.fstat(file.fileno())
            if not (stat.S_ISREG(facts.st_mode) and facts.st_size and _is_locked(file.fileno())):
                continue
            # A second read finds whole what was being written during the first.
            if content := _content(file.fileno()) or _content(file.fileno()):
                yield Published(name.removesuffix(_SUFFIX), facts.st_uid, facts.st_mtime, content)


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _content(descriptor: int) -> bytes | None:
    data = os.pread(descriptor, MOST_BYTES, 0)
    content = data[_HEADER_BYTES : _HEADER_BYTES + int.from_bytes(data[:4])]
    return content if zlib.crc32(content).to_bytes(4) == data[4:_HEADER_BYTES] else None
