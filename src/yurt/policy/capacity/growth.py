"""Which running worker gets more memory, which is held, and which must be killed.

Workers stand in line, the oldest first. The first that may still grow is the leader, and the
others get only what leaves it a way to finish, as in the banker's algorithm. A held worker keeps
its memory, so a kill is needed once all are waiting. Among compilers, the youngest is killed
sooner, since to run it again costs less than to leave the cores of the older ones idle.

Every process decides from the whole ledger, so all of them come to the same plan.
"""

from collections.abc import Sequence

from msgspec import Struct

from yurt.base.units import MIB
from yurt.policy.capacity.accounts import (
    Account,
    Claim,
    Grant,
    Growth,
    are_all_compilers,
    grants_of,
)

SETTLE_SECONDS = 0.5  # For every yurt to learn of a hold, and give up what it does not use.
GRACE_SECONDS = 2.0  # A leader that has not moved for this long is not about to.
IDLE_SECONDS = 30.0  # A worker that has been idle for this long may be waiting for a held one.
LONGEST_HOLD = 3600.0  # A worker may also wait for a held one without ever being idle.
SHORT_HOLD = 10.0  # For a server, which is of no use while it stands still, and for a compiler.
LIKELY_GROWTH = 4  # How many times its size a worker of unknown appetite is expected to take.
COMPILER_GROWTH = 1.15  # The same for a compiler that has outgrown its estimate.


class Plan(Struct, kw_only=True):
    """The part of the decision that is about one process's own workers, by their names."""

    free: int
    granted: dict[str, int] = {}  # Bytes to add. A worker that asks, and gets none, is held.
    spare: dict[str, int] = {}  # What each worker could be given at once, were it to ask.
    new_leader: str | None = None
    victim: str | None = None
    is_alone: bool = False  # The victim has all the memory that there is for workers.
    pages_out: bool = False  # The victim goes to swap, and lives.


class _Entry(Struct, frozen=True):
    name: str
    grant: Grant
    growth: Growth
    account: Account


def margin_of(capacity: int) -> int:
    """Room for what workers take between passing their sizes and being held."""
    return min(max(32 * MIB, capacity // 50), capacity // 8)


def compiler_margin(capacity: int) -> int:
    """The same among compilers, which grow gradually, and lose little if it is too thin."""
    return margin_of(capacity) // 3


def likely_peak_of_compiler(claim: Claim, used: int) -> int:
    expected = max(claim.resources.memory, claim.full_memory)
    return expected if used <= expected else round(COMPILER_GROWTH * used)


def plan(capacity: int, mine: Account, others: Sequence[Account], now: float) -> Plan:
    accounts = (mine, *others)
    line, grants = _line(accounts), grants_of(accounts)
    result = Plan(free=capacity - sum(grant.committed for grant in grants))
    oldest_margin = margin = 0
    if sum(not _never_ends(grant) for grant in grants) > 1:
        headroom = max(account.headroom for account in accounts)
        if are_all_compilers(grants):
            oldest_margin, margin = headroom, headroom + compiler_margin(capacity)
        else:
            oldest_margin = margin = max(margin_of(capacity), headroom)
    if _share_out(result, line, mine, (oldest_margin, margin), capacity, now):
        return result
    held = [entry for entry in line if entry.growth.held_since is not None]
    if result.free < 0 and (runaways := [entry for entry in held if entry.growth.is_runaway]):
        _choose(result, runaways[-1], mine)
    elif overdue := [it for it in held if _is_overdue(it, line, accounts, result.free, now)]:
        _choose(result, overdue[-1], mine)
    elif held and (youngest := _compiler_to_restart(line, capacity, now)):
        _choose(result, youngest, mine)
    elif held and _all_wait(accounts, victim := _loses_least(line), held, now):
        # Nothing else moves, so the margin and the leader's way are of no more use.
        if fitting := [entry for entry in held if entry.growth.shortfall <= result.free]:
            _lead(result, fitting[0], mine)
            _grant(result, fitting[0], mine, result.free)
        else:
            _choose(result, victim, mine)
            result.is_alone = not margin
            is_awaited = any(entry is not victim for entry in held)
            result.pages_out = is_awaited and victim.growth.may_page_out
    return result


def _line(accounts: Sequence[Account]) -> list[_Entry]:
    entries = [
        _Entry(name, grant, grant.growth, account)
        for account in accounts
        if not account.suspended
        for name, grant in account.grants.items()
        if grant.growth
    ]
    return sorted(entries, key=_place)


def _place(entry: _Entry) -> tuple[float, float, float]:
    return -entry.growth.led_since, entry.growth.since or entry.grant.since, entry.grant.since


def _share_out(
    result: Plan,
    line: list[_Entry],
    mine: Account,
    margins: tuple[int, int],
    capacity: int,
    now: float,
) -> bool:
    """Give each worker what it can have without harm. True if any, of any process, goes on.

    `margins` are what the first in line must leave free, and what the others must.
    """
    leader: _Entry | None = None
    way, has_granted = 0, False
    for entry in line:
        growth, room = entry.growth, result.free - margins[entry is not line[0]]
        if leader and not (_never_ends(entry.grant) or _is_entitled(entry.grant)):
            is_in_the_way = room - way < growth.shortfall <= room
            if is_in_the_way and _may_pass(
                entry, leader, _way(entry, capacity) <= result.free, now
            ):
                leader = None
                _lead(result, entry, mine)
            else:
                room -= way
        extra = 0
        if 0 < growth.shortfall <= room:
            extra, has_granted = _grant(result, entry, mine, room), True
        if entry.account is mine:
            result.spare[entry.name] = max(0, room - extra)
        if not (leader or _never_ends(entry.grant)) and (way := _way(entry, capacity) - extra) > 0:
            leader = entry
    return has_granted


def _way(entry: _Entry, capacity: int) -> int:
    """What the worker may yet need. An `auto` one has no cap to tell, so it keeps only a part."""
    way = entry.growth.likely_peak - entry.growth.size
    if entry.grant.claim.elastic:
        way = min(way, capacity * 3 // 5)
    return max(way, entry.growth.shortfall)


def _never_ends(grant: Grant) -> bool:
    return grant.claim.lasting and not grant.claim.adopted


def _is_entitled(grant: Grant) -> bool:
    """Whether the worker stays within a reservation that rests on evidence."""
    growth = grant.growth
    assert growth
    if growth.is_guess or grant.claim.compiler:
        return False
    return growth.size + growth.shortfall <= grant.claim.resources.memory


def _may_pass(entry: _Entry, leader: _Entry, can_finish: bool, now: float) -> bool:
    """A leader that does not use its way loses it.

    That risks a kill unless the worker that passes can finish. So such a worker first waits for as
    long as it has run, which is what a kill would cost; and longer if the leader's need is known.
    """
    if (held_since := entry.growth.held_since) is None or leader.growth.held_since is not None:
        return False
    if entry.grant.claim.compiler and leader.grant.claim.compiler:
        return False  # The leader's end is sure, and once passed it would be the one to be killed.
    if now - leader.growth.rose_at < max(GRACE_SECONDS, (now - leader.grant.since) / 10):
        return False
    if can_finish:
        return now - held_since >= GRACE_SECONDS
    is_need_known = not (leader.growth.is_guess or leader.grant.claim.step)
    least = IDLE_SECONDS if is_need_known else GRACE_SECONDS
    return now - held_since >= max(
        least, _age(entry, now) if leader.grant.idle_since is None else 0
    )


def _age(entry: _Entry, now: float) -> float:
    """For how long the worker had run when it was held."""
    held_since = entry.growth.held_since
    return (now if held_since is None else held_since) - entry.grant.since


def _is_overdue(
    entry: _Entry, line: list[_Entry], accounts: Sequence[Account], free: int, now: float
) -> bool:
    age = _age(entry, now)
    if _never_ends(entry.grant):
        longest = SHORT_HOLD
    elif not _is_cheap(entry):
        longest = max(LONGEST_HOLD, 4 * age)
    elif _is_memory_wanted(entry, line, accounts, free):
        # No step starts during a hold, so it soon costs more than running this one again would.
        longest = max(GRACE_SECONDS, age)
    else:
        # A compiler that runs is sure to end, and is not waiting for this step.
        is_end_sure = any(it.grant.claim.compiler and not it.grant.is_held for it in line)
        longest = max(LONGEST_HOLD if is_end_sure else SHORT_HOLD, 4 * age)
    return now - entry.grant.since - age >= longest


def _is_memory_wanted(
    step: _Entry, line: list[_Entry], accounts: Sequence[Account], free: int
) -> bool:
    """Whether other work could go on in the memory of a held step."""
    if any(account.waiting for account in accounts if account is not step.account):
        return True
    others = [entry for entry in line if entry is not step]
    if any(entry.grant.is_held and not _is_cheap(entry) for entry in others):
        return True
    growing = (entry.growth for entry in others if entry.grant.claim.compiler)
    coming = sum(max(0, growth.likely_peak - growth.size) for growth in growing)
    return 0 < step.account.least_waiting <= free + step.growth.size - coming


def _compiler_to_restart(line: list[_Entry], capacity: int, now: float) -> _Entry | None:
    """The youngest, once the oldest is held, or older ones have lost half the time it has run."""
    compilers = [entry for entry in line if entry.grant.claim.compiler]
    # A kill is of no use while another's is under way, or if what it frees is kept for others.
    if len(compilers) < 2 or not all(map(_is_cheap, compilers)):
        return None
    if any(_way(entry, capacity) for entry in line if not entry.grant.claim.compiler):
        return None
    *older, youngest = compilers
    lost = sum(now - (entry.growth.held_since or now) for entry in older)
    return youngest if older[0].grant.is_held or lost > _age(youngest, now) / 2 else None


def _loses_least(line: list[_Entry]) -> _Entry:
    """A job that keeps within its declared size is never the victim."""

    def cost(entry: _Entry) -> tuple[bool, bool, bool, float]:
        growth, grant = entry.growth, entry.grant
        is_needed = growth.held_since is None or _is_entitled(grant)
        # Any program's death fails its build, so the one that is the cause goes, and is named.
        loss = -growth.size if grant.claim.adopted else -grant.since
        return growth.is_paged_out, not growth.may_run_again, is_needed, loss

    def may_go(entry: _Entry) -> bool:
        claim, growth = entry.grant.claim, entry.growth
        if growth.held_since is not None:
            return True
        is_over = claim.elastic and entry.grant.used > claim.resources.memory
        return growth.may_run_again and (claim.step or is_over)

    # Jobs that were admitted together are of one age, and then the last in line goes.
    return min(filter(may_go, reversed(line)), key=cost)


def _all_wait(accounts: Sequence[Account], victim: _Entry, held: list[_Entry], now: float) -> bool:
    """Whether no worker is left whose end can be waited for. An idle one may yet end."""
    held_at = [entry.growth.held_since or 0.0 for entry in held]
    if now - max(held_at) < SETTLE_SECONDS:
        return False
    patience = max(GRACE_SECONDS if _is_cheap(victim) else IDLE_SECONDS, _age(victim, min(held_at)))
    for account in accounts:
        for grant in account.grants.values():
            if _never_ends(grant) or (grant.is_held and not account.suspended):
                continue
            if victim.grant.claim.adopted and account is not victim.account:
                return False  # Another yurt's job is not waiting for a program of this build.
            idle_since = 0.0 if account.suspended else grant.idle_since
            if idle_since is None or now - max(idle_since, min(held_at)) < patience:
                return False
    return True


def _is_cheap(entry: _Entry) -> bool:
    """To run a step again costs little, and its build has other work for the memory."""
    return entry.grant.claim.step and entry.growth.may_run_again


def _grant(result: Plan, entry: _Entry, mine: Account, room: int) -> int:
    extra = min(max(entry.growth.wish, entry.growth.shortfall), room)
    result.free -= extra
    if entry.account is mine:
        result.granted[entry.name] = extra
    return extra


def _lead(result: Plan, entry: _Entry, mine: Account) -> None:
    if entry.account is mine:
        result.new_leader = entry.name


def _choose(result: Plan, entry: _Entry, mine: Account) -> None:
    if entry.account is mine:
        result.victim = entry.name
