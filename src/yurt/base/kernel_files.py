"""Reads the small files in which the kernel reports: those of /proc and of cgroups."""

import os


def read(path: str) -> str:
    """A small file's text, or nothing if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return ""
    try:
        return os.read(descriptor, 16384).decode(errors="replace")
    except OSError:
        return ""
    finally:
        os.close(descriptor)


def read_number(path: str) -> int | None:
    text = read(path).strip()
    return int(text) if text.isdigit() else None


def read_counters(path: str) -> dict[str, int]:
    words = read(path).split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))
