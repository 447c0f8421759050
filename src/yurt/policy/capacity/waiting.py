"""Why a job waits, in words."""

from collections.abc import Sequence

from yurt.base.units import format_size
from yurt.model.resources import Resources
from yurt.policy.capacity.accounts import Account, Claim, grants_of, held
from yurt.policy.capacity.packing import free_for, reachable

MOST_NAMED = 3
NEVER_FREED = "which no job will free"


def why_waiting(
    claim: Claim,
    capacity: Resources,
    mine: Account,
    others: Sequence[Account],
    piped: Sequence[Account] = (),
) -> str:
    """`piped` are those of `others` that cannot end before this claim's command has run."""
    for account in (mine, *others) if claim.exclusion_key else ():
        for job, grant in account.grants.items():
            if grant.claim.exclusion_key == claim.exclusion_key:
                return f"waits for {job} to end (one_per_node)"
    need, free = claim.resources, free_for(capacity, mine, others)
    own, elsewhere = held(mine.grants.values()), held(grants_of(others))
    if need.memory > free.memory:
        wanted = f"{format_size(need.memory)} of memory"
        have, ours, theirs = (format_size(max(0, each.memory)) for each in (free, own, elsewhere))
        most = reachable(capacity, others).memory
        if need.memory > most - held(grants_of(piped)).memory and not claim.elastic:
            wanted += f", {NEVER_FREED}" + (
                " while its pipeline waits" if need.memory <= most else ""
            )
    elif need.millicores > free.millicores:
        wanted = f"{need.cpu:g} CPU"
        have, ours, theirs = (f"{max(0, each.cpu):g}" for each in (free, own, elsewhere))
    else:
        return "waits behind a job that is ahead of it"
    reason = f"waits for {wanted}; {have} is free"
    if not any(account.grants for account in others):
        return reason
    reason += f", its own run holds {ours}" if mine.grants else ""
    holders = _largest_holders(others, by_cpu=need.memory <= free.memory)
    return f"{reason}, and other yurt processes hold {theirs}: {holders}"


def describe(name: str, account: Account) -> str:
    """One grant's holder."""
    holder = account.holder
    if holder.kind == "tmpfs":
        return f"{name} in a tmpfs"
    if holder.kind == "job":
        return name
    whose = f"run {holder.run}" if holder.run else holder.kind
    return f"{name} ({whose}{', suspended' if account.suspended else ''})"


def _largest_holders(accounts: Sequence[Account], *, by_cpu: bool) -> str:
    # What was claimed, since a figure that moved with each sample would be stored again and again.
    found = [
        (describe(name, account), grant.claim.resources)
        for account in accounts
        for name, grant in account.grants.items()
    ]
    found.sort(key=lambda each: -(each[1].millicores if by_cpu else each[1].memory))
    named = [
        f"{name} {size.cpu:g} CPU" if by_cpu else f"{name} {format_size(size.memory)}"
        for name, size in found
    ]
    more = f" and {len(named) - MOST_NAMED} more" if len(named) > MOST_NAMED else ""
    return ", ".join(named[:MOST_NAMED]) + more
