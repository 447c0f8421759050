"""A member's place in the machine's ledger."""

from collections.abc import Iterator
from contextlib import contextmanager

from yurt.capacity.admission import MachineAdmission, reap_dead_owners
from yurt.engines.base import Engine, Worker
from yurt.engines.members import Reservation
from yurt.policy.packing import Claim, Room
from yurt.store.owners import Owner
from yurt.store.store import Store


class NoRoom(Exception):
    """The message says what the member waits for."""


@contextmanager
def reservation_for(
    store: Store, engine: Engine, worker: Worker, *, lasting: bool = True
) -> Iterator[Reservation | None]:
    """The reservation is kept for as long as whatever inherits its lock lives."""
    if engine.capacity is None:
        yield None
        return
    # This also ends whatever is left of a generation whose supervisor was killed.
    reap_dead_owners(store)
    owner = Owner(store.owners)
    try:
        claim = Claim(Room.of(worker.cpu, worker.memory), worker.exclusion_key, lasting=lasting)
        admission = MachineAdmission(store, engine, owner.id, lambda _: claim)
        admission.packer.push(worker.name, 0)
        with store.transaction():
            if not admission.admit():
                raise NoRoom(admission.why_waiting(worker.name))
        yield Reservation(owner.folder, owner.lock)
    finally:
        owner.leave()
