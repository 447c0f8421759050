"""Which file is meant, and which project it belongs to."""

import os
import re
from pathlib import Path

from yurt.base.errors import InputError, YurtError
from yurt.base.faults import describe
from yurt.base.units import MIB

FILE_NAMES = ("yurt.yaml", "yurt.yml")
MAX_FILE_BYTES = 32 * MIB


def current_folder() -> Path:
    try:
        return Path.cwd()
    except OSError as error:
        raise YurtError(describe(error)) from None


def nearest_file() -> Path | None:
    """The file in the current folder, or else the nearest above it."""
    here = current_folder()
    return next(filter(None, map(_file_in, (here, *here.parents))), None)


def find_file(given: str | os.PathLike[str] | None) -> Path:
    if given is None:
        if found := nearest_file():
            return found
        raise InputError(
            "no yurt.yaml here or above; make one with 'yurt init', or name it with -f"
        )
    path = Path(given) if os.path.isabs(given) else current_folder() / given
    if path.is_dir():
        path = _file_in(path) or path / FILE_NAMES[0]
    return path.parent.resolve() / path.name


def _file_in(folder: Path) -> Path | None:
    return next((folder / name for name in FILE_NAMES if os.path.isfile(folder / name)), None)


def default_project_name(file: Path) -> str:
    """The git remote plus the file's path in the repository, or else the folder's path."""
    from yurt.files.git.command import top_of_repository

    top = top_of_repository(file.parent)
    if top and (remote := _remote_of(top)):
        return f"{remote}/{file.relative_to(top)}"
    return str(file.parent)


def _remote_of(repository: Path) -> str | None:
    from yurt.files.git.command import run_git

    try:
        listing = run_git(repository, "config", "--get-regexp", r"^remote\..*\.url$")
    except OSError:
        return None
    listing = os.fsencode(listing).decode(errors="replace")  # The name is stored as text.
    remotes = dict(line.partition(" ")[::2] for line in listing.splitlines())
    url = remotes.get("remote.origin.url") or next(iter(remotes.values()), None)
    return bare_remote(url) if url else None


def bare_remote(url: str) -> str:
    """HOST/PATH, the same over ssh and https, and with no credentials."""
    scheme, separator, rest = url.partition("://")
    if separator:
        rest = re.sub(r"^([^/:]*):[0-9]*/", r"\1/", re.sub(r"^[^?#]*@|[?#].*", "", rest))
    else:
        rest = re.sub(r"^(?:[^/]*@)?([^/:]+):/?", r"\1/", scheme)
    return rest.rstrip("/").removesuffix(".git")
