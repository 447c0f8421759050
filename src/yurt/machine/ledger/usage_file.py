"""How the supervisor of an `auto` member tells the ledger of its use, without the store."""

from contextlib import suppress
from pathlib import Path

from yurt.base.atomic import write_atomically


def write_usage(home: Path, used: int, limit_group: str | None) -> None:
    write_atomically(home / "usage", f"{used} {limit_group or ''}".encode())


def read_usage(home: str) -> tuple[int, str | None]:
    with suppress(OSError, ValueError), open(f"{home}/usage") as file:
        used, _, group = file.read().partition(" ")
        return int(used), group or None
    return 0, None
