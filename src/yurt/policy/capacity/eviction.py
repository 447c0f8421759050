"""How much memory `auto` workers may use together, and who goes if they outrun their holds.

Every process decides from the whole ledger, so all of them come to the same victim.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from yurt.policy.capacity.accounts import Account, Grant, grants_of

# The kernel adds a job's size, in thousandths of the limit, so these lie far enough apart to win.
_OOM_SCORES = (1000, 700, 400, 100)


class _Group(Struct):
    reserved: int = 0
    needed: int = 0  # Each worker's reservation, or its use if that is more.
    limit: int = 0  # The limit that its processes last set.


def group_limits(capacity: int, accounts: Sequence[Account]) -> dict[str, int]:
    """A limit for each group. With all that is outside them, they add up to the capacity.

    Several groups divide what is spare, and each takes its part only once the others have let go.
    """
    groups: dict[str, _Group] = {}
    outside, capacities = 0, []
    for account in accounts:
        for grant in account.grants.values():
            if not (account.limit_group and grant.claim.grouped):
                outside += grant.memory_in_use
                continue
            group = groups.setdefault(account.limit_group, _Group())
            group.reserved += grant.claim.resources.memory
            group.needed += grant.resources.memory
            group.limit = max(group.limit, account.group_limit)
            capacities.append(account.capacity.memory or capacity)
    # A process that was given a small capacity must not squeeze the workers of the others.
    room = max(capacities, default=0) - outside
    spare = room - sum(group.needed for group in groups.values())
    limits = {}
    for name, group in groups.items():
        others = (other for other in groups.values() if other is not group)
        theirs = sum(max(other.limit, other.needed) for other in others)
        limits[name] = max(group.reserved, min(group.needed + spare // len(groups), room - theirs))
    return limits


def oom_scores(mine: Account, others: Sequence[Account]) -> dict[str, int]:
    """Scores that tell the kernel which job to take, if memory runs out between two samples."""
    order = _victims_in_order((mine, *others))
    return {
        name: _OOM_SCORES[min(position, len(_OOM_SCORES) - 1)]
        for position, (account, name) in enumerate(order)
        if account is mine
    }


def victim(capacity: int, mine: Account, others: Sequence[Account]) -> str | None:
    """The job that must go now, if it is this process's."""
    grants = grants_of((mine, *others))
    free = capacity - sum(grant.memory_in_use for grant in grants)
    # Where no kernel limit stands behind the samples, a step must go before memory is full.
    sampled = (grant for grant in grants if grant.claim.step and not grant.claim.grouped)
    headroom = sum(max(0, grant.expected - grant.used) for grant in sampled if _is_over(grant))
    headroom += max(account.headroom for account in (mine, *others))
    if free >= headroom:
        return None
    order = _victims_in_order([mine, *(account for account in others if not account.suspended)])
    if free >= (headroom if len(order) > 1 else 0):
        return None
    return order[0][1] if order and order[0][0] is mine else None


def victim_at_outer_limit(mine: Account, used: Mapping[str, int]) -> str:
    """One of the running jobs must go, or the kernel would take them all."""

    def cost(name: str) -> tuple[bool, bool, float]:
        grant = mine.grants[name]
        return grant.claim.adopted, used[name] <= grant.claim.resources.memory, -grant.since

    return min(used, key=cost)


def _victims_in_order(accounts: Sequence[Account]) -> list[tuple[Account, str]]:
    """The jobs that are over their reservation, or about to be; the youngest first.

    A build answers for all its steps together, and loses least by ending its youngest. Even if
    none is over, they come last, since the build tool may have grown.
    """
    found = []
    for account in accounts:
        grants = {name: grant for name, grant in account.grants.items() if _is_evictable(grant)}
        is_over = any(map(_is_over, grants.values()))
        found += [
            (is_over, grant.since, position, account, name)
            for position, (name, grant) in enumerate(grants.items())
            if grant.claim.step or _is_over(grant)
        ]
    return [row[3:] for row in sorted(found, key=lambda row: row[:3], reverse=True)]


def _is_evictable(grant: Grant) -> bool:
    return grant.claim.elastic and not grant.claim.lasting


def _is_over(grant: Grant) -> bool:
    return max(grant.used, grant.expected) > grant.claim.resources.memory
