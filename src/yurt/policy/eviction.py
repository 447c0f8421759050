"""Who gives way when `auto` jobs, having outgrown their reservations, fill the machine."""

from collections.abc import Sequence

from yurt.policy.packing import Account, Grant, held


def elastic_room(capacity: int, mine: Account, others: Sequence[Account]) -> int:
    """The memory that this process's `auto` jobs may use together."""
    fixed = held(hold for hold in mine.holds.values() if not hold.claim.elastic).memory
    theirs = held(hold for account in others for hold in account.holds.values()).memory
    reserved = sum(hold.claim.room.memory for hold in mine.holds.values() if hold.claim.elastic)
    return max(capacity - fixed - theirs, reserved)


def victims_in_order(account: Account) -> list[str]:
    """This process's jobs that are over their reservation, the youngest first."""
    return [name for name, hold in reversed(account.holds.items()) if _is_over(hold)]


def victim(capacity: int, mine: Account, others: Sequence[Account]) -> str | None:
    """The job of this process that must go now, if the machine's youngest offender is one.

    An `auto` job within its reservation counts with what it uses: until it needs the rest, there
    is room.
    """
    holds = [hold for account in (mine, *others) for hold in account.holds.values()]
    if sum(hold.used if hold.claim.elastic else hold.room.memory for hold in holds) <= capacity:
        return None
    theirs = [hold.since for account in others for hold in account.holds.values() if _is_over(hold)]
    name = next(iter(victims_in_order(mine)), None)
    return name if name and mine.holds[name].since >= max(theirs, default=0.0) else None


def _is_over(hold: Grant) -> bool:
    return hold.claim.elastic and hold.used > hold.claim.room.memory
