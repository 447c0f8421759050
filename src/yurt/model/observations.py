"""What an engine sees of nodes and pool members, for the policy to decide on."""

from enum import StrEnum

from msgspec import Struct

from yurt.model.states import Outcome


class Host(Struct, frozen=True):
    """A node that is up, as one pool sees it."""

    id: str
    name: str
    address: str
    accepts: bool = True  # A node that does not accept keeps what it runs.
    suits: bool = True  # The node meets the pool's constraints.
    is_draining: bool = False


class Stage(StrEnum):
    PLACING = "placing"  # Not on a node yet, or on one that does not answer.
    WAITING = "waiting"  # On a node, and yet to be launched.
    RUNNING = "running"
    ENDED = "ended"


class Observation(Struct, frozen=True, kw_only=True):
    stage: Stage
    node: str | None = None
    ready: bool = False  # The check passes, or there is none.
    busy: bool = False
    is_warned: bool = False  # The member has its $YURT_DRAIN_FILE.
    lacks_room: bool = False  # Not placed, since every node that suits is full.
    unhealthy: str | None = None  # Why its liveness check fails.
    outcome: Outcome | None = None
    peak: int | None = None
    grown_to: int | None = None  # Its last size, if it ended with more than it was given.
    note: str | None = None  # Why it is not ready, or how it ended.
    peers: str | None = None  # The digest of the peers file that it has.
    failed_service: str | None = None  # The outcome is that service's.
    service_peaks: dict[str, int | None] = {}
    services_grown_to: dict[str, int | None] = {}
