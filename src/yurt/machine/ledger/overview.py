"""The ledger as people see it. These are also the shapes of `yurt top --json`."""

import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from yurt.machine.ledger.storage import Ledger, reap_dead_owners
from yurt.machine.protocols import Machine
from yurt.model.reasons.reason import Reason
from yurt.model.reasons.room import SUSPENDED
from yurt.model.resources import GPU, WHOLE_CARD, Resources
from yurt.policy.capacity.accounts import (
    Account,
    Claim,
    Grant,
    OtherUser,
    Outsiders,
    QueueHolder,
    grants_of,
    held,
)
from yurt.policy.capacity.packing import listed_part
from yurt.policy.capacity.waiting import why_waiting
from yurt.store import shared_folder
from yurt.store.store import Store


class Amount(Struct, kw_only=True, omit_defaults=True):
    cpu: float
    memory_bytes: int
    counts: dict[str, float] = {}  # `gpu` is in cards.


class WorkerRow(Amount, kw_only=True):
    name: str
    kind: str
    run: str | None
    pid: int | None
    workspace: str | None
    auto: bool


class HolderRow(WorkerRow, kw_only=True):
    used_bytes: int | None  # Measured only for `auto`.
    grown_from_bytes: int | None  # The declared size with which it started, if it has grown.
    gpus: list[str] = []
    seconds: float
    state: str  # running, held, idle, suspended, or dead: its workers have yet to be cleared.


class WaiterRow(WorkerRow, kw_only=True):
    seconds: float | None  # Known only if room is reserved for it.
    behind: int  # How many more jobs of the same run are ready.
    reason: str


class Overview(Struct, kw_only=True):
    capacity: Amount
    held: Amount
    free: Amount
    holders: list[HolderRow]
    waiting: list[WaiterRow]


def overview(store: Store, machine: Machine, *, is_given: bool) -> Overview:
    """Unless the capacity `is_given`, it is the largest that a process in the ledger goes by."""
    with suppress(OSError, sqlite3.Error):  # The store may be read-only.
        reap_dead_owners(store, patience=0)
    ledger = Ledger(store, machine.share)
    if not machine.share and (folder := shared_folder.find()):
        ledger.share_through(folder)
    ledger.read()
    dead, accounts = ledger.finished(), dict(ledger.others)
    own = Account(capacity=machine.capacity)
    if cards := machine.cards.ids:
        own.add_cards(cards)
    theirs = [account.capacity for account in accounts.values() if account.capacity.memory]
    capacity = own.capacity
    if theirs and not is_given:
        capacity = max(theirs, key=lambda resources: resources.memory)
    counts = {name: n for it in (*theirs, own.capacity) for name, n in it.counts.items()}
    capacity = Resources(capacity.millicores, capacity.memory, counts)
    accounts |= {f"user {number}": it for number, it in enumerate(ledger.other_users)}
    strangers = machine.cards.taken_by_strangers(list(accounts.values()))
    accounts["outsiders"] = Account(strangers, Outsiders(), capacity)
    taken = held(grants_of(accounts.values()))
    holders = [
        _holding(name, grant, account, ledger.clock(), is_dead=owner in dead)
        for owner, account in accounts.items()
        for name, grant in account.grants.items()
    ]
    waiting = [_waiting(*waiter, ledger.clock()) for waiter in first_waiters(ledger)]
    return Overview(
        capacity=Amount(**_amount(capacity, capacity)),
        held=Amount(**_amount(taken, capacity)),
        free=Amount(**_amount(capacity - taken, capacity)),
        holders=sorted(holders, key=lambda holding: -holding.seconds),
        waiting=sorted(waiting, key=lambda waiter: -(waiter.seconds or 0)),
    )


def first_waiters(ledger: Ledger) -> Iterator[tuple[str, Claim, Account, Reason]]:
    """The first in line of each process and pool, and what it waits for."""
    for owner, account in ledger.others.items():
        if account.first_waiting and ledger.is_alive(owner):
            name, claim = account.first_waiting
            others = [other for key, other in ledger.others.items() if key != owner]
            others += ledger.other_users
            reason = SUSPENDED if account.suspended else why_waiting(claim, account, others)
            yield name, claim, account, reason


def _amount(resources: Resources, capacity: Resources) -> dict[str, Any]:
    listed = listed_part(resources, capacity).counts.items()
    counts = {name: count / WHOLE_CARD if name == GPU else count for name, count in listed}
    return {
        "cpu": max(0.0, resources.cpu),
        "memory_bytes": max(0, resources.memory),
        "counts": {name: max(0, count) for name, count in counts.items()},
    }


def _row(name: str, claim: Claim, account: Account) -> dict[str, Any]:
    holder = asdict(account.holder)
    run = str(holder["run"]) if "run" in holder else None
    return _amount(claim.resources, account.capacity) | {
        "name": account.describe(name)
        if isinstance(account.holder, OtherUser | QueueHolder)
        else name,
        "kind": account.holder.kind,
        "run": name if isinstance(account.holder, QueueHolder) else run,
        "pid": holder.get("pid"),
        "workspace": holder.get("workspace"),
        "auto": claim.elastic,
    }


def _holding(name: str, grant: Grant, account: Account, now: float, *, is_dead: bool) -> HolderRow:
    states = {
        "dead": is_dead,
        "suspended": account.suspended,
        "held": grant.is_held,
        "idle": grant.idle,
    }
    row, claimed = _row(name, grant.claim, account), grant.claim.resources.memory
    has_grown = not grant.claim.elastic and grant.growth and grant.growth.has_grown
    if has_grown or grant.claim.adopted:
        row["memory_bytes"] = grant.committed
    return HolderRow(
        **row,
        grown_from_bytes=claimed if has_grown else None,
        used_bytes=grant.used or None,
        gpus=list(grant.claim.cards),
        seconds=round(now - grant.since, 1) if grant.since else 0.0,
        state=next((state for state, holds in states.items() if holds), "running"),
    )


def _waiting(name: str, claim: Claim, account: Account, reason: Reason, now: float) -> WaiterRow:
    since = account.pending and account.pending.since
    return WaiterRow(
        **_row(name, claim, account),
        seconds=round(now - since, 1) if since else None,
        behind=account.waiting - 1,
        reason=reason.text,
    )
