"""Replaces a file in one step, so that readers see either its old content or all of the new."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT_PREFIX = ".yurt-incoming-"


def draft_in(folder: str | Path, prefix: str = DRAFT_PREFIX) -> Path:
    """A hidden name that no other writer has."""
    return Path(folder, prefix + os.urandom(6).hex())


@contextmanager
def drafting(
    target: str | Path, folder: str | Path | None = None, *, prefix: str = DRAFT_PREFIX
) -> Iterator[Path]:
    """Give the path of a draft, which replaces the target unless the block raises.

    The block creates the draft. It lies beside the target, or in `folder` on the same file system.
    """
    draft = draft_in(folder or os.path.dirname(target), prefix)
    try:
        yield draft
        os.replace(draft, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise


def write_atomically(
    target: str | Path,
    content: bytes | Iterable[bytes],
    *,
    mode: int | None = None,
    fsync: bool = False,
) -> None:
    """`mode` overrides the umask. With `fsync`, a power cut cannot leave half of the content."""
    with drafting(target) as draft, open(draft, "xb") as file:
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        file.writelines([content] if isinstance(content, bytes) else content)
        if fsync:
            file.flush()
            os.fsync(file.fileno())
