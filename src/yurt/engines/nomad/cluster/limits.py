"""What the cluster's operator has ruled out: drivers in a namespace, and long grace periods."""

import math
from collections.abc import Sequence
from typing import Any, Self

from msgspec import Struct

from yurt.base.units import format_duration, parse_duration
from yurt.engines.nomad.cluster.nodes import Node

DEFAULT_KILL_SECONDS = 30.0  # A client's max_kill_timeout.
KILL_MARGIN = 5  # Seconds beyond the grace period, for the wrapper to kill the job and report.


class Namespace(Struct, frozen=True):
    name: str = ""
    only_drivers: frozenset[str] = frozenset()  # Empty means all.
    banned_drivers: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> Self:
        capabilities = raw.get("Capabilities") or {}
        only, banned = (
            frozenset(capabilities.get(key) or ())
            for key in ("EnabledTaskDrivers", "DisabledTaskDrivers")
        )
        return cls(raw.get("Name", ""), only, banned)

    def allows(self, driver: str) -> bool:
        is_listed = not self.only_drivers or driver in self.only_drivers
        return is_listed and driver not in self.banned_drivers

    def ban_on(self, drivers: Sequence[str]) -> str:
        return f"the namespace '{self.name}' does not allow the {' or '.join(drivers)} driver"


def kill_timeouts(agent: dict[str, Any]) -> dict[str, float]:
    """The max_kill_timeout of the agent that answers, by its node's id, if it is a client.

    No API gives that of any other client.
    """
    match agent:
        case {
            "stats": {"client": {"node_id": str(node)}},
            "config": {"Client": {"MaxKillTimeout": str(duration)}},
        }:
            try:
                return {node: parse_duration(duration)}
            except ValueError:
                return {}
    return {}


def grace_warning(grace: float, nodes: Sequence[Node], known: dict[str, float]) -> str | None:
    """yurt's own stops go through the task, and always get the whole grace period."""
    limits = {node.id: known.get(node.id, DEFAULT_KILL_SECONDS) for node in nodes}
    if not (short := [node for node in nodes if limits[node.id] < grace]):
        return None
    node = min(short, key=lambda node: limits[node.id])
    limit = format_duration(limits[node.id])
    if node.id in known:
        cause = f"the node {node.name} kills it after its max_kill_timeout of {limit}"
    else:
        cause = f"a client kills it after its max_kill_timeout, which is {limit} by default"
    return (
        f"--grace is {format_duration(grace)}, but when Nomad stops a task, as in a drain or a "
        f'preemption, {cause}; clients need max_kill_timeout = "{math.ceil(grace + KILL_MARGIN)}s"'
    )
