"""Why a job waits, in words."""

from collections.abc import Sequence

from yurt.policy.accounts import Account, Claim, Grant, grants_of, held
from yurt.policy.packing import free_for, reachable
from yurt.spec.resources import Resources
from yurt.spec.units import format_size

MOST_NAMED = 3
NEVER_FREED = "which no job will free"


def why_waiting(claim: Claim, capacity: Resources, mine: Account, others: Sequence[Account]) -> str:
    for account in (mine, *others) if claim.exclusion_key else ():
        for job, grant in account.grants.items():
            if grant.claim.exclusion_key == claim.exclusion_key:
                return f"waits for {job} to end (one_per_node)"
    need, free = claim.resources, free_for(capacity, mine, others)
    elsewhere = held(grants_of(others))
    if need.memory > free.memory:
        wanted = f"{format_size(need.memory)} of memory"
        have, theirs = format_size(max(0, free.memory)), format_size(elsewhere.memory)
        if need.memory > reachable(capacity, others).memory and not claim.elastic:
            wanted += f", {NEVER_FREED}"
    elif need.millicores > free.millicores:
        wanted, have, theirs = f"{need.cpu:g} CPU", f"{max(0, free.cpu):g}", f"{elsewhere.cpu:g}"
    else:
        return "waits behind a job that is ahead of it"
    reason = f"waits for {wanted}; {have} is free"
    if not any(account.grants for account in others):
        return reason
    return f"{reason}, and other yurt processes hold {theirs}: {_largest_holders(others)}"


def describe(name: str, account: Account) -> str:
    """One grant's holder."""
    holder = account.holder
    if holder.kind == "tmpfs":
        return f"{name} in a tmpfs"
    whose = f"run {holder.run}" if holder.run else holder.kind
    return f"{name} ({whose}{', suspended' if account.suspended else ''})"


def _largest_holders(accounts: Sequence[Account]) -> str:
    found: list[tuple[str, Grant]] = [
        (describe(name, account), grant)
        for account in accounts
        for name, grant in account.grants.items()
    ]
    found.sort(key=lambda each: -each[1].claim.resources.memory)
    # What was claimed, since a figure that moved with each sample would be stored again and again.
    named = [f"{name} {format_size(grant.claim.resources.memory)}" for name, grant in found]
    more = f" and {len(named) - MOST_NAMED} more" if len(named) > MOST_NAMED else ""
    return ", ".join(named[:MOST_NAMED]) + more
