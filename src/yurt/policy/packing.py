"""What starts next on a machine that several yurt processes share.

Jobs start in order of priority while they fit. The job that has waited longest for room is owed
it: others may go ahead, but only so many as would still leave it enough once everything that was
there before it has ended.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from yurt.spec.units import format_size

LOOKAHEAD = 64  # How many jobs that do not fit are passed over in search of one that does.
PATIENCE = 8  # How often jobs of higher priority may overtake one that is too big for the gaps.
CLAIM_EXPIRY = 5.0  # A suspended process must not hold up the others.


class Room(Struct, frozen=True, array_like=True):
    millicores: int
    memory: int

    @staticmethod
    def of(cores: float, memory: int) -> "Room":
        return Room(round(cores * 1000), memory)

    def __sub__(self, other: "Room") -> "Room":
        return Room(self.millicores - other.millicores, self.memory - other.memory)

    def holds(self, other: "Room") -> bool:
        return self.millicores >= other.millicores and self.memory >= other.memory


_Entry = tuple[float, int, int, int, str]  # Sorts by priority, then size, then arrival.


class Claim(Struct, frozen=True, array_like=True):
    room: Room
    exclusion_key: str | None = None  # No two claims with the same key are held at once.
    elastic: bool = False  # May use more memory than it claims, while there is room.
    lasting: bool = False  # A pool member, whose end nobody can wait for.


class Grant(Struct, array_like=True):
    """A claim that has been granted."""

    claim: Claim
    since: float
    used: int = 0  # The memory of an elastic job that has outgrown its claim.

    @property
    def room(self) -> Room:
        room = self.claim.room
        return Room(room.millicores, self.used) if self.used > room.memory else room


class PendingClaim(Struct, frozen=True, array_like=True):
    """The first claim of a process that does not fit."""

    room: Room
    since: float
    renewed: float


class Account(Struct):
    """One process's page in the machine's ledger."""

    holds: dict[str, Grant] = {}
    want: PendingClaim | None = None


def held(holds: Iterable[Grant]) -> Room:
    millicores = memory = 0
    for hold in holds:
        room = hold.room
        millicores, memory = millicores + room.millicores, memory + room.memory
    return Room(millicores, memory)


class Packer:
    """The jobs of one process that are ready to start."""

    def __init__(self, capacity: Room, claim_of: Callable[[str], Claim]) -> None:
        self.capacity = capacity
        self.account = Account()
        # Asked late, since a job's size may be learned from its siblings while it waits.
        self._claim_of = claim_of
        self._waiting: set[str] = set()
        self._queue: list[_Entry] = []
        self._awaiting_turn: dict[str, list[_Entry]] = {}
        self._by_size: list[tuple[float, int, str]] = []
        self._overtaken = ("", 0)
        self._pushed = 0
        self._fewest_millicores = capacity.millicores

    def __len__(self) -> int:
        return len(self._waiting)

    def waiting(self, most: int) -> list[str]:
        """Some of the jobs that wait, the next to start first."""
        fronts = [self._queue[:LOOKAHEAD], *(heap[:most] for heap in self._awaiting_turn.values())]
        entries = sorted(entry for front in fronts for entry in front)
        names = dict.fromkeys(entry[-1] for entry in entries if entry[-1] in self._waiting)
        return list(names)[:most]

    def push(self, name: str, priority: float) -> None:
        room = self._claim_of(name).room
        self._pushed += 1
        self._waiting.add(name)
        self._fewest_millicores = min(self._fewest_millicores, room.millicores)
        heapq.heappush(self._queue, (-priority, -room.millicores, -room.memory, self._pushed, name))
        share = max(room.millicores / self.capacity.millicores, room.memory / self.capacity.memory)
        heapq.heappush(self._by_size, (-share, self._pushed, name))

    def clear(self) -> None:
        for collection in (self._waiting, self._queue, self._awaiting_turn, self._by_size):
            collection.clear()
        self.account.want = None

    def release(self, name: str) -> None:
        self.account.holds.pop(name, None)  # A recovered job was never admitted.

    def admit(self, others: Sequence[Account], now: float) -> dict[str, Claim]:
        """Take the jobs that may start now, and enter them in the account."""
        account = self.account
        holds = [hold for each in (account, *others) for hold in each.holds.values()]
        free = self.capacity - held(holds)
        # Room is kept for no claim that would not fit even when every job has ended.
        lasting = [hold for hold in holds if hold.claim.lasting]
        reachable = self.capacity - held(lasting) if lasting else self.capacity
        rivals = [
            want
            for each in others
            if (want := each.want)
            and reachable.holds(want.room)
            and now - want.renewed < CLAIM_EXPIRY
        ]
        oldest = min(rivals, key=lambda want: want.since) if rivals else None
        turns = {hold.claim.exclusion_key for hold in holds if hold.claim.exclusion_key}
        self._recall(turns)
        starved = self._starved(free)
        since = account.want.since if account.want else now
        spare = self._spare(oldest, holds) if oldest and oldest.since < since else None
        account.want = None
        started: dict[str, Claim] = {}
        passed_over: list[_Entry] = []
        while self._queue and len(passed_over) < LOOKAHEAD:
            entry = heapq.heappop(self._queue)
            if (name := entry[-1]) not in self._waiting:
                continue
            claim = self._claim_of(name)
            if claim.elastic and claim.room.memory > reachable.memory > 0:
                # A reservation is only a guess, and no reason to wait for a pool to end.
                claim = replace(claim, room=Room(claim.room.millicores, reachable.memory))
            if claim.exclusion_key in turns:
                heapq.heappush(self._awaiting_turn.setdefault(claim.exclusion_key, []), entry)
            elif free.holds(claim.room) and (not spare or claim.lasting or spare.holds(claim.room)):
                free, spare = free - claim.room, spare and spare - claim.room
                turns.update([claim.exclusion_key] if claim.exclusion_key else [])
                # A job that goes in its own turn is not one that went ahead of the next.
                account.holds[name] = hold = Grant(claim, now if account.want else now - 1e-6)
                self._waiting.remove(name)
                started[name] = claim
                if not account.want:
                    # Having had its turn, this process goes to the back of the line.
                    since = now
                    holds.append(hold)
                    spare = self._spare(oldest, holds) if oldest and oldest.since < now else None
            else:
                passed_over.append(entry)
                if not account.want and reachable.holds(claim.room):
                    account.want = PendingClaim(claim.room, since, now)
                    spare = spare or self._spare(account.want, holds)
                if account.want and free.millicores < self._fewest_millicores:
                    break
        for entry in passed_over:
            heapq.heappush(self._queue, entry)
        if started and starved:
            self._note_overtaken(starved)
        return started

    def why_waiting(self, name: str, others: Sequence[Account]) -> str:
        claim = self._claim_of(name)
        theirs = {job: hold for account in others for job, hold in account.holds.items()}
        for job, hold in (*self.account.holds.items(), *theirs.items()):
            if claim.exclusion_key and hold.claim.exclusion_key == claim.exclusion_key:
                return f"waits for {job} to end (one_per_node)"
        elsewhere = held(hold for account in others for hold in account.holds.values())
        free = self.capacity - held(self.account.holds.values()) - elsewhere
        if claim.room.memory > free.memory:
            wanted = f"{format_size(claim.room.memory)} of memory"
            have, held_elsewhere = format_size(max(0, free.memory)), format_size(elsewhere.memory)
        elif claim.room.millicores > free.millicores:
            wanted = f"{_cores(claim.room)} CPU"
            have, held_elsewhere = _cores(free), _cores(elsewhere)
        else:
            return "waits behind a job that is ahead of it"
        reason = f"waits for {wanted}; {have} is free"
        return f"{reason}, and other yurt processes hold {held_elsewhere}" if theirs else reason

    def _recall(self, taken: set[str]) -> None:
        """Put back in the queue the first job for each turn that has come free."""
        for turn in self._awaiting_turn.keys() - taken:
            heapq.heappush(self._queue, heapq.heappop(self._awaiting_turn[turn]))
            if not self._awaiting_turn[turn]:
                del self._awaiting_turn[turn]

    def _starved(self, free: Room) -> str | None:
        """The biggest waiting job, if it does not fit."""
        while self._by_size and self._by_size[0][-1] not in self._waiting:
            heapq.heappop(self._by_size)
        if self._by_size and not free.holds(self._claim_of(name := self._by_size[0][-1]).room):
            return name
        return None

    def _note_overtaken(self, name: str) -> None:
        times = self._overtaken[1] + 1 if self._overtaken[0] == name else 1
        self._overtaken = name, times
        if times == PATIENCE:
            heapq.heappush(self._queue, (-float("inf"), 0, 0, 0, name))

    def _spare(self, want: PendingClaim, holds: list[Grant]) -> Room:
        """What may still go ahead of `want` without delaying it."""
        return self.capacity - want.room - held(hold for hold in holds if hold.since >= want.since)


def _cores(room: Room) -> str:
    return f"{max(0, room.millicores) / 1000:g}"
