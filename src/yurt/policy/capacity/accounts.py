"""The entries of the ledger, in which each yurt process says what it holds and waits for.

Running pool members keep the entries that they started with, so fields are only ever added.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct, field

from yurt.model.resources import Resources


class Claim(Struct, frozen=True, array_like=True):
    """What one worker needs."""

    resources: Resources
    exclusion_key: str | None = None  # No two claims with the same key are held at once.
    elastic: bool = False  # May use more memory than it claims, while there is room.
    lasting: bool = False  # Nobody can wait for its end: a pool member, a build tool, a tmpfs.
    grouped: bool = False  # Its memory counts against its account's `limit_group`.
    step: bool = False  # Of a build. It may be evicted even within its reservation.


class Grant(Struct, array_like=True):
    """A claim that has been admitted."""

    claim: Claim
    since: float
    used: int = 0  # The memory of an elastic worker.
    expected: int = 0  # What that will be in a moment, if it goes on growing as it does.
    idle: bool = False  # It has used next to no CPU for a long time, while others waited.

    @property
    def resources(self) -> Resources:
        claimed = self.claim.resources
        return Resources(claimed.millicores, self.used) if self.used > claimed.memory else claimed


class PendingClaim(Struct, frozen=True, array_like=True):
    """The first claim of a process that does not fit."""

    resources: Resources
    since: float


class Holder(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Whose account it is, for people."""

    kind: str = "member"  # Or run, exec, build, agent or tmpfs.
    run: int | None = None
    pid: int | None = None
    workspace: str | None = None


class Account(Struct, omit_defaults=True):
    # `name` is the key under which the ledger stores the field.
    grants: dict[str, Grant] = field(default_factory=dict, name="holds")
    pending: PendingClaim | None = field(default=None, name="want")
    first_waiting: tuple[str, Claim] | None = None
    waiting: int = 0  # How many jobs are ready.
    holder: Holder = Holder()
    capacity: Resources | None = None  # As this process sees it.
    limit_group: str | None = None  # The cgroup whose one limit its `auto` workers share.
    group_limit: int = 0
    pipes: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))  # Read, written.
    files: list[tuple[bytes, int, int]] = []  # In a tmpfs: path, time of change, size.
    suspended: bool = False  # Found by the reader: it has stopped showing signs of life.
    headroom: int = 0  # Kept free while several steps run, for their code in the page cache.


def grants_of(accounts: Iterable[Account]) -> Iterator[Grant]:
    return (grant for account in accounts for grant in account.grants.values())


def held(grants: Iterable[Grant]) -> Resources:
    millicores = memory = 0
    for grant in grants:
        resources = grant.resources
        millicores, memory = millicores + resources.millicores, memory + resources.memory
    return Resources(millicores, memory)
