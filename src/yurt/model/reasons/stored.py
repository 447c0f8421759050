"""Reasons that are worked out when a run is read, since storing them would cost many writes."""

from collections.abc import Sequence

from yurt.model.reasons.reason import Reason, Why

MOST_NEEDS = 5


def unfinished_needs(names: Sequence[str]) -> Reason:
    """`names` may stop at one more than MOST_NEEDS, since a huge matrix is not counted."""
    if not names:  # A need that was skipped counts as ended only once its own needs have.
        return Reason(Why.NEEDS, "waits for the jobs that come before those that it needs")
    others = " and others" if len(names) > MOST_NEEDS else ""
    return Reason(Why.NEEDS, f"waits for {', '.join(names[:MOST_NEEDS])}{others}")
