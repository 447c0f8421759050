"""Reads and writes the accounts of the yurt processes that share a capacity."""

import logging
import math
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec.structs import replace

from yurt.machine.ledger import tmpfs
from yurt.machine.ledger.usage_file import read_usage
from yurt.machine.sweep import sweep
from yurt.policy.capacity.accounts import Account, QueueHolder, RunHolder, TmpfsHolder
from yurt.policy.capacity.packing import next_in_line
from yurt.store import owners, shared_folder
from yurt.store.store import Store

if TYPE_CHECKING:
    from yurt.machine.ledger.other_users import OtherUsers

HEARTBEAT_SECONDS = 0.9
SILENT_SECONDS = 5.0  # An owner that has shown no sign of life for this long is suspended.
# Only the oldest waiters bear on a decision. Looking at all would make a crowd's cost quadratic.
FRONT_OF_LINE = 3
_log = logging.getLogger(__name__)
_DECODER = msgspec.msgpack.Decoder(tuple[Literal[2], Account] | dict[str, Any])
_ENCODER = msgspec.msgpack.Encoder()


class Ledger:
    """The accounts of one share, as an onlooker sees them."""

    def __init__(
        self, store: Store, share: str, clock: Callable[[], float] = time.monotonic, owner: str = ""
    ) -> None:
        self.others: dict[str, Account] = {}
        #: They bear on what may start or grow, but never on a limit or a kill.
        self.other_users: list[Account] = []
        self.clock = clock
        self._shared: OtherUsers | None = None
        self._store, self._share, self._owner = store, share, owner
        self._stored: dict[str, Account] = {}
        self._decoded: dict[bytes, Account] = {}
        self._tmpfs = tmpfs.RemainingFiles()

    def share_through(self, folder: Path) -> None:
        from yurt.machine.ledger.other_users import OtherUsers

        self._shared = OtherUsers(folder, self._store.owners)

    @property
    def is_shared(self) -> bool:
        return self._shared is not None

    def read_other_users(self) -> bool:
        """True if anything in `other_users` has changed."""
        if not self._shared:
            return False
        before = self.other_users
        self.other_users = self._shared.read(self.clock(), SILENT_SECONDS, (self._owner,))
        return self.other_users != before

    def read(self, most_waiters: int | None = None) -> bool:
        """Bring `others` up to date. True if anything in it has changed.

        Of the processes that hold nothing, keep only the first `most_waiters` that are awake.
        """
        have_users_changed = self.read_other_users()
        blobs = self._store.ledger.others(self._owner, self._share)
        if not (blobs or self._stored):
            return have_users_changed
        known, before = self._decoded, self.others
        self._decoded = {blob: known.get(blob) or decode(blob) for blob in blobs.values()}
        self._stored = {owner: self._decoded[blob] for owner, blob in blobs.items()}
        self.others, waiters = {}, 0
        for owner, stored in sorted(self._stored.items(), key=lambda item: _place(item[1])):
            if not stored.grants and waiters == most_waiters:
                break
            self.others[owner] = account = self._refreshed(owner, stored)
            # One that waits for a card or a count keeps nothing else from those behind it.
            is_in_the_way = not (stored.pending and not stored.pending.resources.memory)
            waiters += is_in_the_way and not (stored.grants or account.suspended)
        return self.others != before or have_users_changed

    def finished(self) -> list[str]:
        """The holders that are no more: dead processes, and files that have been deleted."""
        return [owner for owner, account in self.others.items() if self._is_over(owner, account)]

    def is_alive(self, owner: str) -> bool:
        return owners.is_alive(self._home(owner))

    def runs_in_line(self) -> set[str]:
        """The runs that speak for themselves, and so need no room from the queue any more."""
        holders = (it.holder for it in self._stored.values() if it.grants or it.pending)
        return {str(holder.run) for holder in holders if isinstance(holder, RunHolder)}

    def _refreshed(self, owner: str, account: Account) -> Account:
        """The account with what its holder cannot write to the store."""
        if isinstance(account.holder, TmpfsHolder):
            return self._tmpfs.of(owner, account, account.holder)
        if isinstance(account.holder, QueueHolder):
            taken_over = self.runs_in_line()
            grants = {run: it for run, it in account.grants.items() if run not in taken_over}
            account = replace(account, grants=grants)
        if isinstance(account.holder, RunHolder) or account.waiting:
            is_silent = self.clock() - owners.last_heartbeat(self._home(owner)) > SILENT_SECONDS
            return replace(account, suspended=True) if is_silent else account
        if any(grant.claim.elastic for grant in account.grants.values()):
            used, group = read_usage(self._home(owner))
            grants = {name: replace(grant, used=used) for name, grant in account.grants.items()}
            return replace(account, grants=grants, limit_group=group)
        return account

    def _is_over(self, owner: str, account: Account) -> bool:
        if isinstance(account.holder, TmpfsHolder):
            return not account.grants
        return bool(account.grants) and not self.is_alive(owner)

    def _home(self, owner: str) -> str:
        return f"{self._store.owners}/{owner}"


class OwnLedger(Ledger):
    """The ledger as one of its owners sees it. Change `mine` freely: `save` finds out."""

    def __init__(
        self, store: Store, share: str, clock: Callable[[], float], owner: str, mine: Account
    ) -> None:
        super().__init__(store, share, clock, owner)
        self.mine = mine
        self.new_leftovers: list[Account] = []
        self._saved = b""
        self._saved_sizes: object = None
        self._cleared: list[str] = []
        self._may_defer, self._has_news = True, False
        self._next_heartbeat = 0.0
        self._published = b""
        # The job that a nested yurt is in has been published already.
        self._shared_file = None if share else shared_folder.file_of(self._home(owner))
        if self._shared_file:
            self.share_through(self._shared_file.parent)

    def runs_in_line(self) -> set[str]:
        own = self.mine.holder
        return super().runs_in_line() | ({str(own.run)} if isinstance(own, RunHolder) else set())

    def publish(self) -> None:
        """Show other users this account as it is now."""
        if self._shared_file:
            from yurt.machine.ledger import other_users

            if (content := other_users.encode(self.mine)) != self._published:
                shared_folder.publish(self._shared_file, content)
                self._published, self._next_heartbeat = content, 0.0
                self._beat()

    @property
    def accounts(self) -> list[Account]:
        return [self.mine, *self.others.values()]

    def begin(self) -> None:
        """Store what has been found since the last transaction, and read. Call inside one."""
        if self._cleared:
            forget(self._store, self._cleared)
            self._cleared, self._has_news = [], True
        while self.new_leftovers:
            blob = encode(self.new_leftovers.pop())
            self._store.ledger.put(f"tmpfs-{os.urandom(6).hex()}", self._share, blob)
        self._beat()
        self.read(FRONT_OF_LINE)

    def save(self, *, may_defer: bool = True) -> None:
        """Call inside a transaction. With no other yurt, a change of job names waits for `look`."""
        mine = self.mine
        self.publish()
        grants = [
            (it.claim, it.used, it.idle, it.committed, it.is_held) for it in mine.grants.values()
        ]
        sizes = mine.pending and mine.pending.resources, bool(mine.waiting), grants, mine.priority
        if sizes != self._saved_sizes:
            _log.debug("holding %s; pending: %s", list(mine.grants), mine.pending)
            self._saved_sizes, self._has_news = sizes, True
        elif may_defer and self._may_defer and not self.others:
            return
        self._may_defer = True
        if (blob := encode(mine)) != self._saved:
            self._store.ledger.put(self._owner, self._share, blob)
            self._saved = blob

    def announce(self) -> None:
        """Wake the waiters for which the last transaction has made room."""
        if self._has_news and self.others:
            self._wake_next({self._owner: self.mine})
        self._has_news = False

    def look(self) -> bool:
        """Read between transactions, and end what dead holders left. True on any change."""
        self._beat()
        has_changed = self.read(FRONT_OF_LINE)
        self._cleared = cleared(self._store, self.finished(), patience=0)
        return has_changed

    def needs_transaction(self) -> bool:
        self._may_defer = encode(self.mine) == self._saved
        return bool(not self._may_defer or self._cleared or self.new_leftovers)

    def step_aside(self) -> None:
        """Show as suspended at once, by a heartbeat that is as old as can be."""
        owners.heartbeat(self._home(self._owner), 0.0)
        self._next_heartbeat = 0.0
        self._wake_next({})

    def _beat(self) -> None:
        if (now := self.clock()) >= self._next_heartbeat:
            self._next_heartbeat = now + HEARTBEAT_SECONDS
            owners.heartbeat(self._home(self._owner), now)
            if self._shared_file:
                with suppress(OSError):
                    os.utime(self._shared_file, (now, now), follow_symlinks=False)

    def _wake_next(self, own: dict[str, Account]) -> None:
        for owner in next_in_line(self._stored | self.others | own):
            if owner != self._owner:
                _log.debug("waking %s", owner)
                owners.wake(self._store.owners / owner)


def _place(account: Account) -> tuple[bool, tuple[float, float], bool]:
    """Holders first, and then the line of waiters."""
    rank = account.pending.rank if account.pending else (math.inf, math.inf)
    return not account.grants, rank, not account.waiting


def cleared(store: Store, suspects: Collection[str], patience: float) -> list[str]:
    """End what these owners left running, if they are dead. Gives the owners that are gone."""
    homes = {name: f"{store.owners}/{name}" for name in suspects}
    dead = [name for name in suspects if not owners.is_alive(homes[name])]
    return [name for name in dead if sweep(homes[name], patience)]


def forget(store: Store, names: Collection[str]) -> None:
    """Free what these owners held. Call inside a transaction."""
    for name in names:
        _log.debug("freeing what %s held", name)
        store.ledger.delete(name)
        owners.remove(store.owners / name)


def reap_dead_owners(store: Store, patience: float = 2) -> None:
    """End what dead yurt processes left running, and only then free what they held."""
    if names := cleared(store, [home.name for home in owners.dead_owners(store.owners)], patience):
        with store.transaction():
            forget(store, names)


def encode(account: Account) -> bytes:
    return _ENCODER.encode((2, account))


def decode(blob: bytes) -> Account:
    stored = _DECODER.decode(blob)
    return _from_format_1(stored) if isinstance(stored, dict) else stored[1]


def _from_format_1(old: dict[str, Any]) -> Account:
    """An account of the first format lasts as long as the member that stored it."""
    holder = old.get("holder", {})
    kind = holder.get("kind", "member")
    holder |= {key: old[key] for key in ("pipes", "files") if key in old}
    holder["type"] = "run" if kind in ("exec", "build") else kind
    grants = {name: [_claim(claim), *rest] for name, (claim, *rest) in old.get("holds", {}).items()}
    new = old | {"holder": holder, "grants": grants}
    if want := old.get("want"):
        new["pending"] = want[:2]
    if first := old.get("first_waiting"):
        new["first_waiting"] = first[0], _claim(first[1])
    return msgspec.convert(new, Account)


def _claim(old: list[Any]) -> list[Any]:
    resources, exclusion_key, *flags = old
    return [[*resources, {exclusion_key: 1} if exclusion_key else {}], *flags]
