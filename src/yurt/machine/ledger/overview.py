"""The ledger as people see it. These are also the shapes of `yurt top --json`."""

import sqlite3
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

from yurt.engines.base import Engine
from yurt.machine.ledger.storage import Ledger, reap_dead_owners
from yurt.model.resources import Resources
from yurt.policy.capacity.accounts import Account, Claim, Grant, grants_of, held
from yurt.policy.capacity.waiting import why_waiting
from yurt.store.owners import is_alive
from yurt.store.store import Store


class Amount(Struct):
    cpu: float
    memory_bytes: int


class Entry(Struct, kw_only=True):
    name: str
    kind: str
    run: str | None
    pid: int | None
    workspace: str | None
    cpu: float
    memory_bytes: int
    auto: bool


class Holding(Entry, kw_only=True):
    used_bytes: int | None  # Measured only for `auto`.
    seconds: float
    state: str  # running, idle, suspended, or dead: its workers have yet to be cleared.


class Waiting(Entry, kw_only=True):
    seconds: float | None  # None if nothing is reserved for it.
    behind: int  # More jobs of the same run that are ready.
    reason: str


class Overview(Struct, kw_only=True):
    capacity: Amount
    held: Amount
    free: Amount
    holders: list[Holding]
    waiting: list[Waiting]


def overview(store: Store, engine: Engine, *, is_given: bool) -> Overview:
    """Unless the capacity `is_given`, it is the largest that a process in the ledger goes by."""
    assert engine.capacity
    with suppress(OSError, sqlite3.Error):  # The store may be read-only.
        reap_dead_owners(store, patience=0)
    ledger, now = Ledger(store, engine.share), time.monotonic()
    ledger.read()
    accounts, dead = ledger.others, ledger.finished()
    theirs = [each.capacity for each in accounts.values() if each.capacity and not is_given]
    capacity = max(theirs, key=lambda each: each.memory, default=engine.capacity)
    taken = held(grants_of(accounts.values()))
    holders = [
        _holding(name, grant, account, now, is_dead=owner in dead)
        for owner, account in accounts.items()
        for name, grant in account.grants.items()
    ]
    waiting = _all_waiting(store, accounts, now)
    return Overview(
        capacity=_amount(capacity),
        held=_amount(taken),
        free=_amount(capacity - taken),
        holders=sorted(holders, key=lambda each: -each.seconds),
        waiting=sorted(waiting, key=lambda each: -(each.seconds or 0)),
    )


def who_waits(store: Store, engine: Engine) -> list[Waiting]:
    """The first in line of each process and pool."""
    ledger = Ledger(store, engine.share)
    ledger.read()
    return _all_waiting(store, ledger.others, time.monotonic())


def _all_waiting(store: Store, accounts: Mapping[str, Account], now: float) -> list[Waiting]:
    return [
        _waiting(account, [each for each in accounts.values() if each is not account], now)
        for owner, account in accounts.items()
        if account.first_waiting and is_alive(store.owners / owner)
    ]


def _amount(resources: Resources) -> Amount:
    return Amount(max(0.0, resources.cpu), max(0, resources.memory))


def _entry(name: str, claim: Claim, account: Account) -> dict[str, Any]:
    holder, size = account.holder, claim.resources
    return {
        "name": name,
        "kind": holder.kind,
        "run": str(holder.run) if holder.run else None,
        "pid": holder.pid,
        "workspace": holder.workspace,
        "cpu": size.cpu,
        "memory_bytes": size.memory,
        "auto": claim.elastic,
    }


def _holding(name: str, grant: Grant, account: Account, now: float, *, is_dead: bool) -> Holding:
    states = {"dead": is_dead, "suspended": account.suspended, "idle": grant.idle}
    return Holding(
        **_entry(name, grant.claim, account),
        used_bytes=grant.used or None,
        seconds=round(now - grant.since, 1),
        state=next((state for state, holds in states.items() if holds), "running"),
    )


def _waiting(account: Account, others: list[Account], now: float) -> Waiting:
    assert account.first_waiting
    assert account.capacity
    name, claim = account.first_waiting
    reason = why_waiting(claim, account.capacity, account, others)
    return Waiting(
        **_entry(name, claim, account),
        seconds=round(now - account.pending.since, 1) if account.pending else None,
        behind=account.waiting - 1,
        reason="is suspended" if account.suspended else reason,
    )
