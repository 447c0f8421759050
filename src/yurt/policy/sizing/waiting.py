"""Whether a job that waits for a node is worth submitting again, at a size learned since."""

from collections.abc import Collection

RISE, FALL = 1.05, 0.7  # A size that moves less has only drifted, and its margin covers that.
SHORT_SECONDS = 1.0  # About what a cluster takes to start a worker.


def is_worth_resizing(size: int, learned: int, recent_seconds: Collection[float]) -> bool:
    """Short jobs are soon through the workers that there are, so smaller ones would not pay."""
    are_short = sum(recent_seconds) < len(recent_seconds) * SHORT_SECONDS
    return learned > RISE * size or (learned < FALL * size and not are_short)
