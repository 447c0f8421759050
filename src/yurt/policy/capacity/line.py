"""The order in which waiting processes are served.

The user with the smallest share of the machine goes first, as in dominant resource fairness. Among
one user's processes the highest priority does, and then the one that has waited longest. Every
process must come to the same order, or two could each wait for the other.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from yurt.policy.capacity.accounts import Account, PendingClaim


def ahead_of(own: PendingClaim, mine: Account, others: Sequence[Account]) -> list[PendingClaim]:
    """The pending claims of others that go before this one, the first in line first."""
    waiters = [(it.user, it.pending) for it in others if it.pending and not it.suspended]
    if all(user is None for user, _ in waiters):
        return sorted((claim for _, claim in waiters if claim.rank < own.rank), key=_rank)
    shares, firsts = _shares((mine, *others)), dict[int | None, PendingClaim]()
    for user, claim in sorted([(None, own), *waiters], key=lambda waiter: waiter[1].rank):
        firsts.setdefault(user, claim)

    def place(waiter: tuple[int | None, PendingClaim]) -> tuple[float, float, tuple[int, float]]:
        user, claim = waiter
        return shares[user], firsts[user].since, claim.rank

    return [it[1] for it in sorted(waiters, key=place) if place(it) < place((None, own))]


def _rank(claim: PendingClaim) -> tuple[int, float]:
    return claim.rank


def _shares(accounts: Sequence[Account]) -> dict[int | None, float]:
    """The largest part that each user holds of any resource, by the holder's own capacity."""
    parts = defaultdict[int | None, Counter[str]](Counter)
    for account in accounts:
        whole = account.capacity.amounts()
        for grant in account.grants.values():
            for name, amount in grant.claim.resources.amounts().items():
                if whole.get(name):
                    parts[account.user][name] += amount * 10**9 // whole[name]
    # Round, so that three thirds are equal however they were added up.
    shares = {user: round(max(held.values(), default=0) / 10**9, 6) for user, held in parts.items()}
    return defaultdict(float, shares)
