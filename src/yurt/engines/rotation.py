"""A member's log is kept in two files: the present one, and the one before it."""

from pathlib import Path

from yurt.base.units import MIB

ROTATE_BYTES = 10 * MIB


def older(log: Path) -> Path:
    return log.with_name(f"{log.name}.1")


def append(log: Path, data: bytes) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        file.write(data)
        if file.tell() >= ROTATE_BYTES:
            log.replace(older(log))
