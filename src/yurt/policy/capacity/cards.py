"""Which graphics cards a worker gets. The count `gpu` is in thousandths of a card."""

from collections import Counter
from collections.abc import Iterable, Sequence

from yurt.model.resources import GPU, WHOLE_CARD
from yurt.policy.capacity.accounts import Grant


def taken_of_each(grants: Iterable[Grant]) -> Counter[str]:
    taken = Counter[str]()
    for claim in (grant.claim for grant in grants if grant.claim.cards):
        for card in claim.cards:
            taken[card] += claim.resources.counts.get(GPU, 0) // len(claim.cards)
    return taken


def choose(wanted: int, cards: Sequence[str], grants: Iterable[Grant]) -> tuple[str, ...] | None:
    """A part goes on the fullest card that has room for it, which keeps whole cards free."""
    taken = taken_of_each(grants)
    if wanted < WHOLE_CARD:
        fitting = [card for card in cards if taken[card] + wanted <= WHOLE_CARD]
        return (max(fitting, key=taken.__getitem__),) if fitting else None
    free, count = [card for card in cards if not taken[card]], wanted // WHOLE_CARD
    return tuple(free[:count]) if len(free) >= count else None
