"""Short paths to deep folders, since a socket's path may have only 107 bytes.

The folder stays where it is, because /tmp may be small or held in memory. Its own mode keeps other
users out, and they cannot replace a link in /tmp.
"""

import asyncio
import hashlib
import os
from contextlib import suppress
from pathlib import Path

LONGEST_DATA_DIR = 80  # This leaves room for a name such as .s.PGSQL.20000.
_REFRESH_SECONDS = 3600


def link_for(folder: Path) -> Path:
    """A fixed path, since a program may store it. $TMPDIR is avoided, as it may be deep too."""
    digest = hashlib.blake2b(b"%d %b" % (os.getuid(), bytes(folder)), digest_size=8)
    return Path(f"/tmp/yurt-{digest.hexdigest()}")


def shortened(folder: Path) -> Path:
    """A link to the folder; or the folder itself, if this user can make none."""
    link = link_for(folder)
    with suppress(OSError):
        link.symlink_to(folder.absolute())
    with suppress(OSError):
        if link.lstat().st_uid == os.geteuid() and link.readlink() == folder.absolute():
            return link
    return folder


async def keep_fresh(path: Path) -> None:
    """Touch a link from time to time, so that cleaners of /tmp do not take it for old."""
    while path.is_symlink():
        with suppress(OSError):
            os.utime(path, follow_symlinks=False)
        await asyncio.sleep(_REFRESH_SECONDS)
