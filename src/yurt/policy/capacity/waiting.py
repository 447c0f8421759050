"""Works out which resource a job waits for, and who holds it."""

from collections.abc import Sequence

from yurt.model.reasons import room
from yurt.model.reasons.reason import Reason
from yurt.model.resources import CPU, GPU, MEMORY, Resources
from yurt.policy.capacity import cards
from yurt.policy.capacity.accounts import Account, Claim, Outsiders, first_held, grants_of, held
from yurt.policy.capacity.packing import excluded_by, free_for, listed_part, reachable


def why_waiting(
    claim: Claim, mine: Account, others: Sequence[Account], piped: Sequence[Account] = ()
) -> Reason:
    """`piped` are those of `others` that cannot end before this claim's command has run."""
    if job := excluded_by(claim.resources, mine.capacity, (mine, *others)):
        return room.one_per_node(job)
    need, free = listed_part(claim.resources, mine.capacity).amounts(), free_for(mine, others)
    short = [dimension for dimension in need if need[dimension] > free.amounts()[dimension]]
    if GPU in need and not cards.choose(need[GPU], mine.cards, grants_of((mine, *others))):
        short.append(GPU)
    if not short:
        return room.behind_held(job) if (job := first_held((mine, *others))) else room.BEHIND
    dimension = short[-1]  # CPU comes first, and is the least likely to be the lasting obstacle.

    def part(resources: Resources) -> int:
        return resources.amounts().get(dimension, 0)

    most = part(reachable(mine.usable, others))
    can_be_cut_down = dimension == CPU or (dimension == MEMORY and claim.elastic)
    is_out_of_reach = need[dimension] > most - part(held(grants_of(piped)))
    # Give what was claimed: a figure that moved with each sample would be stored again and again.
    holders = [
        (account, account.describe(name), part(grant.claim.resources))
        for account in others
        for name, grant in account.grants.items()
        if part(grant.claim.resources)
    ]
    shortfall = room.Shortfall(
        dimension=dimension,
        need=need[dimension],
        free=part(free),
        own=part(held(mine.grants.values())) if mine.grants else None,
        elsewhere=part(held(grants_of(others))),
        holders=[(name, amount) for _, name, amount in holders],
        has_outsiders=any(isinstance(account.holder, Outsiders) for account, *_ in holders),
        is_never_freed=is_out_of_reach and not can_be_cut_down,
        is_held_by_pipeline=need[dimension] <= most,
    )
    return room.short_of(shortfall)
