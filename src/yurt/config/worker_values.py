"""A worker's settings as a flag, a label or a key gives them, without the reader of the file."""

import re

from yurt.base import units
from yurt.model.specs import Memory, WorkerSpec

AUTO = "auto"
ALL = "all"


def parse_memory_or_auto(text: str) -> Memory | str:
    return AUTO if text.strip().lower() == AUTO else Memory(units.parse_memory(text))


def parse_cpu_or_all(text: str) -> float | str:
    return ALL if text.strip().lower() == ALL else units.parse_cpu(text)


def parse_image(text: str) -> str:
    if not re.fullmatch(r"\w[\w.:/@+-]*", text, re.ASCII):
        raise ValueError(f"'{text}' is not an image's name; write it like debian:12")
    return text


def conflicts(worker: WorkerSpec) -> list[tuple[str, str]]:
    """Keys that are valid alone but not together, each with the reason."""
    found = []
    declared = worker.declared
    if declared and worker.memory_max and (cap := worker.memory_max.total(worker.cpu)) < declared:
        most, size = units.format_size(cap), units.format_size(declared)
        problem = f"memory_max ({most}) is below memory ({size}); raise it, or lower memory"
        found.append(("memory_max", problem))
    for key, memory in (("memory", worker.memory), ("memory_max", worker.memory_max)):
        if memory and memory.per_cpu and worker.takes_all_cpu:
            found.append((key, f"{key}_per_cpu needs a number under cpu, not 'all'; give {key}"))
        if memory and memory.total(worker.cpu) < units.SMALLEST_MEMORY:
            found.append((key, f"{key}_per_cpu times cpu is too small; give at least 4MB in all"))
    if worker.cgroup_v1_override and worker.cgroup_v2_override:
        problem = "cgroup_v1_override and cgroup_v2_override are both set; keep one"
        found.append(("cgroup_v2_override", problem))
    if worker.image and worker.has_override:
        found.append(("image", "a job in an image cannot have a cgroup override; remove one"))
    return found


def parse_gpu(text: str) -> float:
    amount = float(text) if units.is_number(text.strip()) else -1.0
    if not (amount == 0 or 0.001 <= amount < 1 or (1 <= amount <= 1000 and amount.is_integer())):
        raise ValueError(f"'{text}' is neither a number of cards, such as 2, nor a part, as 0.25")
    return round(amount, 3)


def parse_resource_name(text: str) -> str:
    """As its variable spells it, but in small letters."""
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name := text.strip().lower().replace("-", "_")):
        raise ValueError(f"'{text}' cannot name a resource; use letters, digits and _")
    if name in ("cpu", "memory", "gpu"):
        raise ValueError(f"{name} is no counted resource; it has a setting of its own, '{name}'")
    return name


def parse_resource_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise ValueError(f"'{text}' is not a whole number")
    return int(text)
