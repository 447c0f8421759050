"""Imports a library without the parts that yurt seldom uses, to shorten start-up."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

# Libraries import these for features that a plain command does not use.
_SELDOM_USED = (
    *("array", "asyncio.sslproto", "asyncio.staggered", "base64", "binascii", "bz2", "copy"),
    *("hashlib", "ipaddress", "linecache", "locale", "lzma", "msgspec.inspect", "msgspec.toml"),
    *("msgspec.yaml", "shutil", "ssl", "textwrap", "token", "tokenize", "traceback", "zlib"),
)
_compile = re.compile


def import_without(library: str, extra: str) -> None:
    """The library finds the extra missing. Anything else can still import it afterwards."""
    if extra not in sys.modules:
        sys.modules[extra] = None  # type: ignore[assignment]
        try:
            import_module(library)
        finally:
            del sys.modules[extra]


@contextmanager
def replacing(module: ModuleType, name: str, value: object) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


@contextmanager
def deferring(names: tuple[str, ...] = _SELDOM_USED) -> Iterator[None]:
    """Inside the block, these modules and all compiled patterns are stand-ins until first used."""
    stand_ins = [_StandIn(name) for name in names if name not in sys.modules]
    sys.modules.update({each.__name__: each for each in stand_ins})
    try:
        with replacing(re, "compile", _LatePattern):
            yield
    finally:
        for each in stand_ins:
            _withdraw(each)


class _StandIn(ModuleType):
    """Imports its module when that is first used. `LazyLoader` would at the first `import`."""

    def __getattr__(self, name: str) -> object:
        _withdraw(self)
        setattr(self, name, value := getattr(import_module(self.__name__), name))
        return value


class _LatePattern:
    """Modules compile dozens of patterns as they are imported, and a command uses few of them."""

    # The functions of `re` take a pattern or its text, and ask which they have.
    __class__ = re.Pattern  # type: ignore[assignment]

    def __init__(self, pattern: Any, flags: int = 0) -> None:
        self._source = pattern, flags

    def __getattr__(self, name: str) -> object:
        setattr(self, name, value := getattr(_compile(*self._source), name))
        return value


def _withdraw(stand_in: _StandIn) -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        del sys.modules[stand_in.__name__]
