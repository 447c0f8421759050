"""Connects packing and eviction to the machine's ledger."""

import shutil
import time
from collections.abc import Callable, Collection

import msgspec

from yurt.engines.base import Engine
from yurt.engines.choose import clear_after
from yurt.policy import eviction
from yurt.policy.packing import CLAIM_EXPIRY, Account, Claim, Packer, Room
from yurt.scheduler.state import JobState
from yurt.spec.states import Outcome
from yurt.spec.units import MIB
from yurt.store import owners
from yurt.store.store import Store

MOST_SUBMITTED = 200  # To an engine that does its own queueing.
_ACCOUNT = msgspec.msgpack.Decoder(Account)
_ONE_SLOT = Claim(Room(1, 0))


class Admission:
    """Hands out slots in order of priority, for an engine with a scheduler of its own."""

    def __init__(self) -> None:
        self.packer = Packer(Room(MOST_SUBMITTED, 1), lambda _: _ONE_SLOT)

    def admit(self) -> dict[str, Claim]:
        """Call inside a transaction."""
        return self.packer.admit((), time.monotonic())

    def is_stale(self) -> bool:
        """Whether `admit` is due although none of this run's jobs has ended."""
        return False

    def why_waiting(self, name: str) -> str:
        return f"waits its turn; {MOST_SUBMITTED} jobs are submitted at a time"

    def balance(self, active: Collection[JobState]) -> bool:
        """Look after `auto` jobs. True if that should be done again very soon."""
        return False


class MachineAdmission(Admission):
    """Shares one capacity with every other yurt process that uses the same store."""

    def __init__(
        self, store: Store, engine: Engine, owner: str, claim_of: Callable[[str], Claim]
    ) -> None:
        assert engine.capacity
        self.packer = Packer(Room.of(engine.capacity.cpu, engine.capacity.memory), claim_of)
        self._store = store
        self._engine = engine
        self._owner = owner
        self._blobs: dict[str, bytes] = {}
        self._others: list[Account] = []
        self._published: list[object] = []
        self._is_published = True
        self._changed = False
        self._admitted_at = 0.0
        self._scores: dict[JobState, int] = {}
        self._evicting: JobState | None = None

    def admit(self) -> dict[str, Claim]:
        self._read_others()
        self._changed, self._admitted_at = False, time.monotonic()
        started = self.packer.admit(self._others, self._admitted_at)
        # Alone on the machine, one job in place of another of its size is news that can wait.
        self._is_published = False
        if self._others or self._rooms() != self._published:
            self._publish()
        if any(hold.claim.elastic for hold in self.packer.account.holds.values()):
            self._limit_elastic()
        return started

    def is_stale(self) -> bool:
        if not self._is_published:
            self._publish()
        self._read_others()
        if not all(owners.is_alive(self._store.owners / owner) for owner in self._blobs):
            reap_dead_owners(self._store, self._blobs)
            self._read_others()
        is_due = time.monotonic() - self._admitted_at > CLAIM_EXPIRY / 4
        return bool(self.packer) and (self._changed or is_due)

    def why_waiting(self, name: str) -> str:
        return self.packer.why_waiting(name, self._others)

    def balance(self, active: Collection[JobState]) -> bool:
        account = self.packer.account
        elastic = {
            state.name: state
            for state in active
            if state.running
            and state.name in account.holds
            and account.holds[state.name].claim.elastic
        }
        if not elastic:
            return False
        moving = self._measure(elastic)
        if moving:
            self._publish()
            self._changed = True
        self._limit_elastic()
        self._rank(
            [elastic[name] for name in eviction.victims_in_order(account) if name in elastic]
        )
        if not (self._evicting and self._evicting.running):
            name = eviction.victim(self.packer.capacity.memory, account, self._others)
            self._evicting = elastic.get(name or "")
            if self._evicting:
                self._evicting.stop(Outcome.EVICTED, at_once=True)
        return moving and (len(elastic) > 1 or bool(self._others))

    def _measure(self, elastic: dict[str, JobState]) -> bool:
        moving = False
        for name, state in elastic.items():
            hold = self.packer.account.holds[name]
            used = (state.running and state.running.usage()) or 0
            if abs(used - hold.used) > max(4 * MIB, hold.used // 50):
                hold.used, moving = used, True
        return moving

    def _rank(self, offenders: list[JobState]) -> None:
        """Tell the kernel whom to take, for when memory runs out between two samples."""
        scores = {state: 100 if position else 1000 for position, state in enumerate(offenders)}
        for state in self._scores.keys() | scores.keys():
            if state.running and scores.get(state) != self._scores.get(state):
                state.running.set_oom_score(scores.get(state, 0))
        self._scores = scores

    def _limit_elastic(self) -> None:
        capacity = self.packer.capacity.memory
        self._engine.limit_elastic(
            eviction.elastic_room(capacity, self.packer.account, self._others)
        )

    def _rooms(self) -> list[object]:
        account = self.packer.account
        holds = ((hold.claim, hold.used) for hold in account.holds.values())
        return [account.want and account.want.room, *holds]

    def _publish(self) -> None:
        self._published, self._is_published = self._rooms(), True
        self._store.ledger.put(
            self._owner, self._engine.share, msgspec.msgpack.encode(self.packer.account)
        )

    def _read_others(self) -> None:
        blobs = self._store.ledger.others(self._owner, self._engine.share)
        if blobs != self._blobs:
            self._blobs, self._changed = blobs, True
            self._others = [_ACCOUNT.decode(blob) for blob in blobs.values()]


def reap_dead_owners(store: Store, suspects: Collection[str] = ()) -> None:
    """End what dead yurt processes left running, and only then free what they held."""
    homes = {*owners.dead_owners(store.owners), *(store.owners / each for each in suspects)}
    for home in homes:
        if not owners.is_alive(home):
            is_clear = clear_after(home)
            store.ledger.delete(home.name)
            if is_clear:
                shutil.rmtree(home, ignore_errors=True)
