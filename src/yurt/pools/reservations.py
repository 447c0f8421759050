"""Admission for detached workers: pool members and Jenkins agents."""

import os
from collections.abc import Container, Iterator
from contextlib import contextmanager

from yurt.engines.base import Engine
from yurt.engines.members import Reservation
from yurt.machine.ledger.admission import Admission, admission_for, claim_for
from yurt.machine.ledger.overview import who_waits
from yurt.machine.ledger.storage import reap_dead_owners
from yurt.model.worker import Worker
from yurt.policy.capacity.accounts import Claim, Holder
from yurt.store.owners import Owner
from yurt.store.store import Store


class NoCapacity(Exception):
    """The message says what the worker waits for."""


class Reservations:
    """Each worker gets an account of its own, which lasts as long as the worker does.

    A queue is one pool, or one project's agents. After a refusal its account is kept for the next
    try, so that it keeps its priority. If it stops trying, it loses that within seconds.
    """

    def __init__(self, store: Store, engine: Engine) -> None:
        self._store, self._engine = store, engine
        self._refused: dict[str, tuple[Owner, Admission]] = {}
        self._claims: dict[str, Claim] = {}

    @contextmanager
    def reserve(self, worker: Worker, queue: str, *, lasting: bool) -> Iterator[Reservation | None]:
        """It is kept for as long as whatever inherits its lock lives. Raises NoCapacity."""
        if self._engine.capabilities.has_scheduler:
            yield None
            return
        # This also ends whatever is left of a generation whose supervisor was killed.
        reap_dead_owners(self._store)
        if queue not in self._refused:
            self._refused[queue] = self._open(worker, lasting=lasting)
        owner, admission = self._refused[queue]
        size = worker.with_services
        claim = claim_for(self._engine, worker.spec, worker.project, size, lasting=lasting)
        self._claims = {worker.name: claim}
        admission.packer.clear()
        admission.packer.push(worker.name, 0)
        with self._store.transaction():
            is_admitted = admission.admit()
        admission.announce()
        if not is_admitted:
            raise NoCapacity(admission.why_waiting(worker.name))
        del self._refused[queue]
        try:
            yield Reservation(owner.folder, owner.lock, admission.elastic_room())
        finally:
            owner.leave()

    def why_refused(self, workspace: str, names: Container[str]) -> str | None:
        """What one of these members waits for, whichever process is trying to start it."""
        if self._engine.capabilities.has_scheduler:
            return None
        for each in who_waits(self._store, self._engine):
            if (each.kind, each.workspace) == ("member", workspace) and each.name in names:
                return each.reason
        return None

    def withdraw(self, queue: str) -> None:
        """Nothing in that queue waits any more."""
        if refused := self._refused.pop(queue, None):
            refused[0].leave()
            reap_dead_owners(self._store)

    def _open(self, worker: Worker, *, lasting: bool) -> tuple[Owner, Admission]:
        owner = Owner(self._store.owners)
        kind = "member" if lasting else "agent"
        holder = Holder(kind=kind, workspace=os.fsdecode(worker.workspace) if lasting else None)
        return owner, admission_for(
            self._store, self._engine, owner.id, holder, lambda name: self._claims[name]
        )
