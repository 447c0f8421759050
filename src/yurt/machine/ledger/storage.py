"""The accounts of the yurt processes that share a capacity, as they stand now."""

import logging
import os
import shutil
import time
from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from yurt.engines.choose import clear_after
from yurt.engines.members import read_usage
from yurt.machine.ledger import tmpfs
from yurt.policy.capacity.accounts import Account
from yurt.policy.capacity.packing import next_in_line
from yurt.store import owners
from yurt.store.store import Store

SILENT_SECONDS = 5.0  # An owner that has shown no sign of life for this long is suspended.
_ACCOUNT = msgspec.msgpack.Decoder(Account)
_log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, store: Store, share: str, owner: str = "") -> None:
        self.others: dict[str, Account] = {}
        self._store, self._share, self._owner = store, share, owner
        self._stored: dict[str, tuple[bytes, Account]] = {}
        self._leftovers = tmpfs.Leftovers()

    def read(self, *, holders_only: bool = False) -> bool:
        """Bring `others` up to date. True if anything has changed.

        `holders_only` spares a look at each process that only waits.
        """
        blobs = self._store.ledger.others(self._owner, self._share)
        if not (blobs or self.others):
            return False
        known, before = self._stored, self.others
        self._stored = {
            owner: known[owner]
            if owner in known and known[owner][0] == blob
            else (blob, _ACCOUNT.decode(blob))
            for owner, blob in blobs.items()
        }
        self.others = {
            owner: account if holders_only and not account.grants else self._now(owner, account)
            for owner, (_, account) in self._stored.items()
        }
        return self.others != before

    def _now(self, owner: str, account: Account) -> Account:
        """With what its owner cannot write to the store."""
        home = f"{self._store.owners}/{owner}"
        if account.files:
            return self._leftovers.remaining(owner, account)
        if account.holder.run or account.waiting:
            is_silent = time.monotonic() - owners.last_heartbeat(home) > SILENT_SECONDS
            return replace(account, suspended=True) if is_silent else account
        if any(grant.claim.elastic for grant in account.grants.values()):
            used, group = read_usage(home)
            grants = {name: replace(grant, used=used) for name, grant in account.grants.items()}
            return replace(account, grants=grants, limit_group=group)
        return account

    def finished(self) -> list[str]:
        """The holders that are no more: dead processes, and files that have been deleted."""
        return [
            owner
            for owner, account in self.others.items()
            if (account.files and not account.grants)
            or (account.grants and not account.files and not self._is_alive(owner))
        ]

    def _is_alive(self, owner: str) -> bool:
        return owners.is_alive(f"{self._store.owners}/{owner}")

    def write(self, account: Account, owner: str | None = None) -> None:
        """Call inside a transaction."""
        self._store.ledger.put(owner or self._owner, self._share, msgspec.msgpack.encode(account))

    def write_leftover(self, account: Account) -> None:
        self.write(account, f"tmpfs-{os.urandom(6).hex()}")

    def wake_next(self, mine: Account | None = None) -> None:
        """Call after the transaction that changed the ledger."""
        accounts = self.others | ({self._owner: mine} if mine else {})
        for owner in set(next_in_line(accounts)) - {self._owner}:
            _log.debug("waking %s", owner)
            owners.wake(self._store.owners / owner)


def cleared(store: Store, suspects: Collection[str], patience: float) -> list[str]:
    """End what these owners left running, if they are dead. Gives those of whom nothing is left."""
    homes = [store.owners / each for each in suspects]
    return [
        each.name for each in homes if not owners.is_alive(each) and clear_after(each, patience)
    ]


def forget(store: Store, names: Collection[str]) -> None:
    """Free what they held. Call inside a transaction."""
    for name in names:
        _log.debug("freeing what %s held", name)
        store.ledger.delete(name)
        shutil.rmtree(store.owners / name, ignore_errors=True)


def reap_dead_owners(store: Store, patience: float = 2) -> None:
    """End what dead yurt processes left running, and only then free what they held."""
    if names := cleared(store, [home.name for home in owners.dead_owners(store.owners)], patience):
        with store.transaction():
            forget(store, names)
