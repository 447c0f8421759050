"""A workspace's files in one archive, from which a pool's members start and restart."""

import hashlib
import os
import stat
import tarfile
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from yurt.files.contents import hash_of
from yurt.files.globs import Globber
from yurt.files.sending import files_for
from yurt.files.transfer.pack import Pack, PackFile, stamps_of


def paths_of(root: Path, inputs: Iterable[str] | None, *, without: Path) -> set[str]:
    """Raises OSError, as do the others."""
    globber, inside = Globber(root), os.path.relpath(without, root) + "/"
    patterns: Iterable[str | None] = [None] if inputs is None else inputs
    found = (path for pattern in patterns for path in files_for(root, pattern, globber))
    return {path for path in found if not f"{path}/".startswith(inside)}


def digest_of(root: Path, paths: Iterable[str]) -> str:
    """Of what git would keep of them, so that two checkouts of one commit agree."""
    digest = hashlib.blake2b(digest_size=8)
    for path in sorted(paths):
        with suppress(FileNotFoundError, NotADirectoryError):
            mode = (file := root / path).lstat().st_mode
            if stat.S_ISLNK(mode):
                digest.update(b"%b\0l%b\0" % (os.fsencode(path), os.fsencode(file.readlink())))
            elif stat.S_ISREG(mode):
                kind = b"x" if mode & stat.S_IXUSR else b"f"
                digest.update(b"%b\0%b%b" % (os.fsencode(path), kind, hash_of(str(file))))
    return digest.hexdigest()


def write(archive: Path, root: Path, paths: Iterable[str], *, with_git: bool) -> str:
    """Gives the workspace's place in the archive, which with git is that in its repository."""
    archive.parent.mkdir(0o700, parents=True, exist_ok=True)
    pack, prefix = Pack(PackFile(archive.parent), root, stamps_of(root, paths)), ""
    with tempfile.TemporaryDirectory(dir=archive.parent) as copies:
        if with_git:
            from yurt.files.git.metadata import gather

            git = gather(root, Path(copies))
            prefix = git.prefix
            own = {os.path.join(prefix, path): file for path, file in pack.sources.items()}
            pack.sources = git.files | own
        pack.write()
    save(archive, pack.read(1 << 20, compressed=True))
    return prefix


def save(archive: Path, pieces: Iterable[bytes]) -> None:
    archive.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=archive.parent, prefix=".", delete=False) as draft:
        draft.writelines(pieces)
        draft.flush()
        os.fsync(draft.fileno())
    os.replace(draft.name, archive)


def extract(archive: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with tarfile.open(archive) as tar:
        # It is yurt's own, and a link in it may lead anywhere, as it did in the workspace.
        tar.extraction_filter = lambda member, _: member
        tar.extractall(folder)
