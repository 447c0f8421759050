"""How many there are of each counted resource, such as a licence."""

import os
from collections.abc import Mapping

from yurt.base.errors import InputError
from yurt.model.specs import WorkerSpec

_PREFIX = "YURT_CAPACITY_"
_NOT_COUNTED = ("CPU", "MEMORY", "GPU")


def counted_capacity() -> dict[str, int]:
    """Raises InputError."""
    counts = {}
    for variable in sorted(name for name in os.environ if name.startswith(_PREFIX)):
        name, text = variable.removeprefix(_PREFIX), os.environ[variable].strip()
        if name.upper() in _NOT_COUNTED or not text:
            continue
        if not (text.isascii() and text.isdecimal() and len(text) < 10):
            raise InputError(f"{variable}: '{text}' is not a whole number")
        counts[name.lower()] = int(text)
    return counts


def why_too_few(spec: WorkerSpec, capacity: Mapping[str, int]) -> str | None:
    for name, count in spec.resources.items():
        variable = _PREFIX + name.upper()
        if count and name not in capacity:
            return f"it asks for {count} {name}; say how many there are, as in {variable}={count}"
        if count > capacity.get(name, 0):
            return f"it asks for {count} {name}, and the capacity is {capacity[name]} ({variable})"
    return None
