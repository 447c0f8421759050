"""The files by which version managers choose the program that a name stands for."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_VERSION_FILE = re.compile(
    r"\.[a-z]+-versions?|\.nvmrc|\.sdkmanrc|\.bazelversion|\.prototools"
    r"|\.?mise(\.local)?\.toml|rust-toolchain(\.toml)?"
)
_IN_HOME = (".tool-versions", ".config/mise/config.toml", ".rustup/settings.toml")


def names_in(folder: Path) -> list[str]:
    with suppress(OSError, ValueError):
        return list(filter(_VERSION_FILE.fullmatch, os.listdir(folder)))
    return []


def nearest_to(folder: str, names: Callable[[Path], list[str]]) -> list[str]:
    """Of each kind, the first that a search finds on its way up from the folder."""
    found, start = dict[str, str](), Path(os.path.normpath(folder))
    for place in (start, *start.parents):
        for name in names(place):
            found.setdefault(name, f"{place}/{name}")
    return list(found.values())


def defaults(search: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The user's own choices for the managers on PATH: a name for each, and its path."""
    for folder in map(os.path.normpath, search):
        manager, name = os.path.split(folder)
        if name == "shims" or folder.endswith("/.cargo/bin"):
            yield f"{os.path.basename(manager)}/version", f"{manager}/version"
            yield from ((f"~/{file}", os.path.expanduser(f"~/{file}")) for file in _IN_HOME)
