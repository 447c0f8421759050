"""Accounts as other users see them: amounts, and no name, path or command."""

import math
import os
import pwd
from collections.abc import Container
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from yurt.model.resources import Resources
from yurt.policy.capacity.accounts import Account, Claim, Grant, OtherUser, PendingClaim
from yurt.policy.capacity.packing import listed_part
from yurt.store import shared_folder

_Amount = Annotated[int, Meta(ge=0, le=2**60)]
_Time = Annotated[float, Meta(ge=0, le=1e12)]
_Name = Annotated[str, Meta(max_length=100)]


class _Resources(Struct, array_like=True):
    millicores: _Amount
    memory: _Amount
    counts: dict[_Name, _Amount]

    @classmethod
    def of(cls, resources: Resources, capacity: Resources) -> "_Resources":
        """A count that the capacity does not list has a job's name in it."""
        counts = listed_part(resources, capacity).counts
        return cls(max(0, resources.millicores), max(0, resources.memory), counts)

    def plain(self) -> Resources:
        return Resources(self.millicores, self.memory, self.counts)


class _Grant(Struct):
    resources: _Resources
    since: _Time
    measured: _Amount
    lasting: bool = False
    is_held: bool = False
    cards: tuple[_Name, ...] = ()


class _Claims(Struct):
    """Users may have different releases, so add only fields that have defaults."""

    capacity: _Resources
    grants: list[_Grant]
    pending: tuple[_Resources, _Time, int] | None = None


class OtherUsers:
    """The accounts in the shared folder that are not in this state folder's ledger."""

    def __init__(self, folder: Path, own_owners: Path) -> None:
        self._folder, self._own_owners = folder, own_owners

    def read(self, now: float, silent_seconds: float, own: Container[str]) -> list[Account]:
        found = []
        for file in shared_folder.read_all(self._folder):
            is_same_user = file.user == os.geteuid()
            if is_same_user and (file.owner in own or (self._own_owners / file.owner).exists()):
                continue
            with suppress(msgspec.DecodeError):
                account = _account_of(msgspec.msgpack.decode(file.content, type=_Claims), file.user)
                account.user = None if is_same_user else file.user
                if not math.isclose(now, file.touched, abs_tol=silent_seconds):
                    account.pending = None  # It is stopped, and would not take what is kept for it.
                found.append(account)
        return found


def encode(account: Account) -> bytes:
    capacity, pending = account.capacity, account.pending
    grants = [
        _Grant(
            _Resources.of(grant.resources, capacity),
            grant.since,
            account.measured(grant),
            grant.claim.lasting,
            grant.is_held,
            grant.claim.cards,
        )
        for grant in account.grants.values()
    ]
    for growth in (grant.growth for grant in account.grants.values()):
        if growth and growth.held_since is not None:  # A held worker goes before any new one.
            pending = PendingClaim(Resources(0, growth.wish), growth.held_since, account.priority)
    waits = None
    if pending:
        waits = _Resources.of(pending.resources, capacity), pending.since, pending.priority
    return msgspec.msgpack.encode(_Claims(_Resources.of(capacity, capacity), grants, waits))


def _account_of(claims: _Claims, user: int) -> Account:
    grants = {
        str(number): Grant(
            Claim(grant.resources.plain(), lasting=grant.lasting, cards=grant.cards),
            grant.since,
            idle_since=0.0 if grant.is_held else None,
            measured=grant.measured,
        )
        for number, grant in enumerate(claims.grants)
    }
    account = Account(grants, OtherUser(user, _name_of(user)), claims.capacity.plain())
    if claims.pending:
        account.pending = PendingClaim(claims.pending[0].plain(), *claims.pending[1:])
    return account


@cache
def _name_of(user: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(user).pw_name
    return f"the user {user}"
