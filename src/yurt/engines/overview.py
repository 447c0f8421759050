"""A cluster as people see it. These are also the shapes of `yurt top --json` on a cluster."""

from msgspec import Struct

from yurt.machine.ledger.overview import Amount


class NodeRow(Struct, kw_only=True):
    name: str
    state: str  # ready, draining, ineligible, or another word of the cluster's.
    capacity: Amount
    held: Amount


class ClusterHolder(Amount, kw_only=True):
    name: str
    id: str  # The cluster's name for its job.
    namespace: str
    project: str | None  # Known only for yurt's own workers.
    node: str
    seconds: float
    state: str


class ClusterWaiter(Struct, kw_only=True):
    name: str
    id: str
    namespace: str
    project: str | None
    count: int  # How many copies wait.
    seconds: float
    reason: str


class ClusterOverview(Struct, kw_only=True):
    """The totals cover the nodes that take work."""

    capacity: Amount
    held: Amount
    free: Amount
    nodes: list[NodeRow]
    holders: list[ClusterHolder]
    waiting: list[ClusterWaiter]
