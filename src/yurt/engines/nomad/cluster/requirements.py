"""What the settings under a worker's `nomad:` ask of a node.

Whatever is malformed, or cannot be judged from the node alone, is left to Nomad.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from msgspec import Struct

from yurt.model.constraints import Constraint, is_met, resolve


class DeviceGroup(Struct, frozen=True):
    """A node's devices of one model."""

    vendor: str
    type: str
    model: str
    count: int

    def is_called(self, name: str) -> bool:
        """Match TYPE, VENDOR/TYPE or VENDOR/TYPE/MODEL."""
        parts = name.split("/", 2) if "/" in name else ["", name]
        own = self.vendor, self.type, self.model
        return all(part in ("", actual) for part, actual in zip(parts, own, strict=False))


class Offering(Protocol):
    """What a node has."""

    @property
    def attributes(self) -> Mapping[str, str]: ...
    @property
    def devices(self) -> tuple[DeviceGroup, ...]: ...
    @property
    def host_volumes(self) -> Mapping[str, bool]: ...
    @property
    def disk_mb(self) -> int: ...


class Requirement(Struct, frozen=True):
    wording: str  # Follows "no node".
    is_met_by: Callable[[Offering], bool]
    advice: Callable[[Mapping[str, str]], str] = lambda _: ""  # Given a node's attributes.

    @classmethod
    def of(cls, constraint: Constraint) -> "Requirement":
        wording = f"meets the constraint '{constraint}'"
        return cls(wording, lambda node: constraint.holds(node.attributes), constraint.advice)


def requirements_in(job: dict[str, Any]) -> Iterator[Requirement]:
    """`job` is a worker's `nomad`, with its keys in their canonical case."""
    groups = _objects(job, "TaskGroups")[:1]
    tasks = [task for group in groups for task in _objects(group, "Tasks")]
    yield from _datacenters(job.get("Datacenters"))
    for owner in (job, *groups, *tasks):
        yield from filter(None, map(_constraint, _objects(owner, "Constraints")))
    for group in groups:
        if isinstance(volumes := group.get("Volumes"), dict):
            yield from filter(None, map(_host_volume, volumes.values()))
        match group:
            case {"EphemeralDisk": {"SizeMB": int(size)}}:
                yield _disk(size)
        yield from filter(None, (_vault(task.get("Vault"), group) for task in tasks))
    counts: dict[str, list[int]] = {}
    for device in (raw for task in tasks for raw in _objects(task.get("Resources"), "Devices")):
        name, count = device.get("Name"), device.get("Count")
        if name and isinstance(name, str) and isinstance(count, int | None):
            counts.setdefault(name, []).append(1 if count is None else count)
    yield from map(_devices, counts, counts.values())


def _objects(owner: Any, key: str) -> list[dict[str, Any]]:
    items = owner.get(key) if isinstance(owner, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _datacenters(names: Any) -> Iterator[Requirement]:
    if names and isinstance(names, list) and all(isinstance(name, str) for name in names):
        # The only wildcard is *.
        pattern = re.compile("|".join(".*".join(map(re.escape, n.split("*"))) for n in names))
        yield Requirement(
            "is in the datacenter " + " or ".join(f"'{name}'" for name in names),
            lambda node: bool(pattern.fullmatch(node.attributes["node.datacenter"])),
        )


def _constraint(raw: dict[str, Any]) -> Requirement | None:
    left, operand, right = raw.get("LTarget"), raw.get("Operand"), raw.get("RTarget")
    right = "" if right is None else right
    if not (left and isinstance(left, str) and isinstance(operand, str) and isinstance(right, str)):
        return None
    if left.startswith("${"):
        return Requirement.of(Constraint(left[2:].removesuffix("}"), operand, right))
    return Requirement(
        f"meets the constraint '{left} {operand} {right}'",
        lambda node: is_met(left, operand, resolve(right, node.attributes)),
    )


def _host_volume(raw: Any) -> Requirement | None:
    """A node lists its dynamic host volumes with its static ones. CSI volumes are not its own."""
    if not (isinstance(raw, dict) and raw.get("Type") == "host" and raw.get("Source")):
        return None
    name = f"{raw['Source']}[0]" if raw.get("PerAlloc") else str(raw["Source"])
    if raw.get("ReadOnly"):
        return Requirement(f"has the host volume '{name}'", lambda node: name in node.host_volumes)
    return Requirement(
        f"has a writable host volume '{name}'", lambda node: node.host_volumes.get(name, False)
    )


def _disk(size: int) -> Requirement:
    return Requirement(f"has {size} MB of disk", lambda node: not 0 < node.disk_mb < size)


def _vault(raw: Any, group: dict[str, Any]) -> Requirement | None:
    if not isinstance(raw, dict):
        return None
    cluster = raw.get("Cluster")
    is_named = cluster and cluster != "default"
    attribute = f"attr.vault.{cluster}.version" if is_named else "attr.vault.version"
    # A group's own constraint on the attribute takes the place of the one that Nomad would add.
    if any(rule.get("LTarget") == f"${{{attribute}}}" for rule in _objects(group, "Constraints")):
        return None
    # With none named, the namespace may choose any cluster.
    pattern = re.escape(attribute) if cluster else r"attr\.vault\.(.+\.)?version"
    which = f"the Vault cluster '{cluster}'" if is_named else "Vault"
    return Requirement(
        f"is connected to {which}, which a task's 'Vault' needs",
        lambda node: any(re.fullmatch(pattern, name) for name in node.attributes),
    )


def _devices(name: str, counts: list[int]) -> Requirement:
    def is_met_by(node: Offering) -> bool:
        present = [group.count for group in node.devices if group.is_called(name)]
        # One request is never split between models.
        return sum(present) >= sum(counts) and max(present, default=0) >= max(counts)

    total = sum(counts)
    wording = f"has the device '{name}'" if total == 1 else f"has {total} of the device '{name}'"
    return Requirement(wording, is_met_by)
