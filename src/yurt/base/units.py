"""Sizes, cores and durations as people write them. Parsers raise ValueError with the fix."""

import math
import re

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
MOST_MEMBERS = 2000
SMALLEST_MEMORY = 4 * MIB  # Less than this cannot start a shell.

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})"
_SIZE = rf"(?i)({_NUMBER})\s*(?:([kmgt])i?b?|b)"
_SIZE_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_CPU = rf"({_NUMBER})\s*(m?)"
_DURATION_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for name in names.split()
}

# Booleans as Go's strconv reads them, and so as Nomad and Sherpa do.
TRUE_WORDS = ("1", "t", "T", "true", "TRUE", "True")
FALSE_WORDS = ("0", "f", "F", "false", "FALSE", "False")


def is_number(text: str) -> bool:
    return re.fullmatch(_NUMBER, text) is not None


def parse_size(text: str) -> int:
    """A number of bytes. Units are binary however they are spelt."""
    text = text.strip()
    if match := re.fullmatch(_SIZE, text):
        return round(float(match[1]) * _SIZE_UNITS[(match[2] or "").lower()])
    if is_number(text):
        unit = "GB" if float(text) < 64 else "MB" if float(text) < MIB else "B"
        raise ValueError(f"'{text}' has no unit; did you mean {text}{unit}?")
    raise ValueError(f"'{text}' is not a size; write it like 512MB or 1.5GB")


def parse_memory(text: str) -> int:
    """A size that a job can live in."""
    size = parse_size(text)
    if size < SMALLEST_MEMORY:
        raise ValueError(f"'{text}' is too small to start a process; give at least 4MB")
    return size


def parse_cpu(text: str) -> float:
    match = re.fullmatch(_CPU, text.strip())
    if not match:
        raise ValueError(f"'{text}' is not a number of cores; write it like 2, 0.5 or 500m")
    cores = round(float(match[1]) / (1000 if match[2] else 1), 3)
    if not 0.01 <= cores <= 100_000:
        raise ValueError(f"'{text}' is out of range; give from 0.01 (10m) to 100000 cores")
    return cores


def parse_duration(text: str) -> float:
    """A number of seconds."""
    rest = text.strip().lower()
    if is_number(rest):
        if float(rest) == 0:
            return 0.0
        raise ValueError(f"'{text}' has no unit; did you mean {rest}s or {rest}m?")
    seconds, position = 0.0, 0
    while (part := _DURATION_PART.match(rest, position)) and part[2] in _SECONDS:
        seconds += float(part[1]) * _SECONDS[part[2]]
        position = part.end()
    if not rest or position < len(rest):
        raise ValueError(f"'{text}' is not a duration; write it like 90s, 10m or 1h30m")
    return seconds


def parse_timeout(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise ValueError(f"'{text}' leaves no time to run; leave it out to have no limit")
    return seconds


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or int(text) < 1:
        raise ValueError(f"'{text}' is not a whole number from 1 up")
    return int(text)


def parse_member_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or int(text) > MOST_MEMBERS:
        raise ValueError(f"'{text}' is not a whole number from 0 to {MOST_MEMBERS}")
    return int(text)


def parse_flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"'{text}' is neither true nor false")
    return text.lower() == "true"


def whole_mib(size: float) -> int:
    """Round bytes up to a whole number of MiB."""
    return math.ceil(size / MIB) * MIB


def format_size(size: float) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB")):
        if size >= unit:
            return f"{round(size / unit, 2):g} {name}"
    if 0 < size < MIB:
        return f"{size / KIB:.0f} KiB"
    return f"{size / MIB:.0f} MiB"


def spell_size(size: int) -> str:
    """A size as it would be typed in yurt.yaml, never less than the given one."""
    mebibytes = whole_mib(size) // MIB
    is_half_gibs = mebibytes >= 1024 and mebibytes % 512 == 0
    return f"{mebibytes / 1024:g}GiB" if is_half_gibs else f"{mebibytes}MiB"


def format_duration(seconds: float) -> str:
    if 0 < seconds < 0.1:
        return f"{max(1, round(seconds * 1000))} ms"
    if seconds < 59.95:
        return f"{round(seconds, 2 if seconds < 1 else 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if minutes else f"{hours} h"


def counted(number: int, noun: str) -> str:
    """The number with its noun, as in '1 job' and '3 processes'."""
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number} {noun}{ending}"
