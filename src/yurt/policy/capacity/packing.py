"""What starts next on a machine that several yurt processes share.

Jobs start in order of priority while they fit. Backfill: capacity is reserved for the job that has
waited longest, and others go ahead only with what it will not need.

CPU is a weight, so it is overcommitted where a wait for it might never end. Memory never is.
"""

import heapq
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from yurt.model.resources import Resources
from yurt.policy.capacity.accounts import Account, Claim, Grant, PendingClaim, grants_of, held

LOOKAHEAD = 64  # How many jobs that do not fit are passed over in search of one that does.
PATIENCE = 8  # How often jobs of higher priority may overtake one that is too big for the gaps.

_Entry = tuple[float, int, int, int, str]  # Sorts by priority, then size, then arrival.


def free_for(capacity: Resources, mine: Account, others: Sequence[Account]) -> Resources:
    """What is not held, plus the CPU of workers that may be waiting for this very process."""
    free = capacity - held(mine.grants.values())
    runs_nothing = bool(others) and all(each.claim.lasting for each in mine.grants.values())
    for account in others:
        for grant in account.grants.values():
            is_stalled = account.suspended or (grant.idle and runs_nothing)
            free -= Resources(0, grant.resources.memory) if is_stalled else grant.resources
    return free


def reachable(capacity: Resources, accounts: Sequence[Account]) -> Resources:
    """What will be free once every job has ended."""
    return capacity - held(grant for grant in grants_of(accounts) if grant.claim.lasting)


class Packer:
    """The jobs of one process that are ready to start."""

    def __init__(self, capacity: Resources, claim_of: Callable[[str], Claim]) -> None:
        self.capacity = capacity
        self.account = Account()
        # Asked late, since a job's size may be learned from its siblings while it waits.
        self.claim_of = claim_of
        #: Has the last word on a job that fits. After a no, the jobs behind it wait too.
        self.lets_start: Callable[[str], bool] = lambda _: True
        self._waiting: set[str] = set()
        self._queue: list[_Entry] = []
        self._excluded: dict[str, list[_Entry]] = {}
        self._by_size: list[tuple[float, int, str]] = []
        self._overtaken = ("", 0)
        self._pushed = 0
        self._fewest_millicores = capacity.millicores

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, name: str) -> bool:
        return name in self._waiting

    def waiting(self, most: int) -> list[str]:
        """Some of the jobs that wait, the next to start first."""
        fronts = [self._queue[:LOOKAHEAD], *(heap[:most] for heap in self._excluded.values())]
        entries = sorted(entry for front in fronts for entry in front)
        names = dict.fromkeys(entry[-1] for entry in entries if entry[-1] in self._waiting)
        return list(names)[:most]

    def first(self) -> str | None:
        if self._queue and self._queue[0][-1] in self._waiting:
            return self._queue[0][-1]
        return next(iter(self.waiting(1)), None)

    def push(self, name: str, priority: float) -> None:
        size, capacity = self.claim_of(name).resources, self.capacity
        self._pushed += 1
        self._waiting.add(name)
        self._fewest_millicores = min(self._fewest_millicores, size.millicores)
        heapq.heappush(self._queue, (-priority, -size.millicores, -size.memory, self._pushed, name))
        share = max(size.millicores / capacity.millicores, size.memory / capacity.memory)
        heapq.heappush(self._by_size, (-share, self._pushed, name))

    def clear(self) -> None:
        """The process keeps its place in line until the next `admit`."""
        for collection in (self._waiting, self._queue, self._excluded, self._by_size):
            collection.clear()

    def release(self, name: str) -> None:
        self.account.grants.pop(name, None)  # A recovered job was never admitted.

    def admit(
        self, others: Sequence[Account], now: float, *, is_awaited: bool = False
    ) -> dict[str, Claim]:
        """Take the jobs that may start now, and enter them in the account.

        `is_awaited` says that an admitted worker cannot end before these have run.
        """
        account = self.account
        grants = list(grants_of((account, *others)))
        free = free_for(self.capacity, account, others)
        # Nothing is reserved for a claim that would not fit even when every job has ended.
        most = reachable(self.capacity, (account, *others))
        obtainable = free if is_awaited else most
        oldest = None if is_awaited else _oldest_pending(others, most)
        keys = {grant.claim.exclusion_key for grant in grants if grant.claim.exclusion_key}
        if self._excluded:
            self._recall(keys)
        starved = self._starved(free)
        since = account.pending.since if account.pending else now
        spare = self._spare(oldest, grants) if oldest and oldest.since < since else None
        account.pending = None
        started: dict[str, Claim] = {}
        passed_over: list[_Entry] = []
        while self._queue and len(passed_over) < LOOKAHEAD:
            entry = heapq.heappop(self._queue)
            if (name := entry[-1]) not in self._waiting:
                continue
            claim, need = _cut_down(self.claim_of(name), obtainable)
            if claim.exclusion_key in keys:
                heapq.heappush(self._excluded.setdefault(claim.exclusion_key, []), entry)
            elif free.holds(need) and (not spare or claim.lasting or spare.holds(need)):
                if not self.lets_start(name):
                    passed_over.append(entry)
                    break
                free, spare = free - claim.resources, spare and spare - claim.resources
                keys.update([claim.exclusion_key] if claim.exclusion_key else [])
                # Dated just before now, unless it was backfilled past a claim that is pending.
                account.grants[name] = grant = Grant(claim, now if account.pending else now - 1e-6)
                self._waiting.remove(name)
                started[name] = claim
                if not account.pending:
                    # Having been served, this process goes to the back of the line.
                    since = now
                    grants.append(grant)
                    spare = self._spare(oldest, grants) if oldest and oldest.since < now else None
            else:
                passed_over.append(entry)
                if not account.pending and most.holds(need):
                    account.pending = PendingClaim(need, since)
                    spare = spare or self._spare(account.pending, grants)
                if account.pending and free.millicores < self._fewest_millicores:
                    break
        for entry in passed_over:
            heapq.heappush(self._queue, entry)
        if started and starved:
            self._note_overtaken(starved)
        return started

    def _recall(self, taken: set[str]) -> None:
        """Put back in the queue the first job for each exclusion key that has come free."""
        for key in self._excluded.keys() - taken:
            heapq.heappush(self._queue, heapq.heappop(self._excluded[key]))
            if not self._excluded[key]:
                del self._excluded[key]

    def _starved(self, free: Resources) -> str | None:
        """The biggest waiting job, if it does not fit."""
        while self._by_size and self._by_size[0][-1] not in self._waiting:
            heapq.heappop(self._by_size)
        if self._by_size and not free.holds(self.claim_of(name := self._by_size[0][-1]).resources):
            return name
        return None

    def _note_overtaken(self, name: str) -> None:
        times = self._overtaken[1] + 1 if self._overtaken[0] == name else 1
        self._overtaken = name, times
        if times == PATIENCE:
            heapq.heappush(self._queue, (-float("inf"), 0, 0, 0, name))

    def _spare(self, pending: PendingClaim, grants: list[Grant]) -> Resources:
        """What may still go ahead of `pending` without delaying it."""
        outlasting = (each for each in grants if each.since >= pending.since or each.claim.lasting)
        return self.capacity - pending.resources - held(outlasting)


def _cut_down(claim: Claim, most: Resources) -> tuple[Claim, Resources]:
    """The claim to enter, and what must be free for it, where `most` is all that can be had."""
    need = claim.resources
    if claim.lasting or most.holds(need):
        return claim, need
    if claim.elastic and most.memory >= 0:  # A reservation is only a guess.
        need = Resources(need.millicores, min(need.memory, most.memory))
    cpu = min(need.millicores, most.millicores)
    return replace(claim, resources=need), Resources(cpu, need.memory)


def _oldest_pending(others: Sequence[Account], most: Resources) -> PendingClaim | None:
    pending = (each.pending for each in others if each.pending and not each.suspended)
    possible = (each for each in pending if most.holds(each.resources))
    return min(possible, key=lambda each: each.since, default=None)


def next_in_line(accounts: dict[str, Account]) -> list[str]:
    """The owners to wake after a change: those whose claims may fit now, the oldest first."""
    taken, woken = held(grants_of(accounts.values())), []
    line = sorted((each.pending.since, owner) for owner, each in accounts.items() if each.pending)
    for _, owner in line:
        account = accounts[owner]
        assert account.pending
        need = account.pending.resources
        if account.capacity and (account.capacity - taken).holds(need):
            woken.append(owner)
            taken += Resources(0, 0) if account.suspended else need
    return woken
