"""The rows of a trace that sum other rows, and so are not tasks."""

import math
import re
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

_LABEL = re.compile(r"\b((sub|grand)?totals?|sum|summe|gesamt|totale|totaal)\b", re.IGNORECASE)


class Entry(Struct, frozen=True):
    job: str
    peak: float | None
    seconds: float | None


def is_total_label(job: str) -> bool:
    return not job or _LABEL.search(job) is not None


def find_totals(entries: Sequence[Entry]) -> set[int]:
    """Their indexes. A name is not enough, as a job may be called 'total'."""
    totals = set()
    start = 0
    for index, entry in enumerate(entries[:-1]):
        if is_total_label(entry.job):
            above = entries[start:index]
            is_group = len(above) > 1 or any(entry.job.startswith(f"{e.job} ") for e in above)
            if is_group and _sums(entry, above):
                totals.add(index)
            start = index + 1
    tasks = [entry for index, entry in enumerate(entries) if index not in totals]
    if len(tasks) > 2 and is_total_label(tasks[0].job) and _sums(tasks[0], tasks[1:]):
        totals.add(0)
        del tasks[0]
    if len(tasks) > 1 and (
        _is_footer(tasks[-1], tasks[:-1])
        or (totals and is_total_label(tasks[-1].job) and _sums(tasks[-1], entries[start:-1]))
    ):
        totals.add(len(entries) - 1)
    return totals


def _is_footer(last: Entry, others: Sequence[Entry]) -> bool:
    if any(each.job == last.job for each in others):
        return len(others) > 2 and is_total_label(last.job) and _sums(last, others)
    if not is_total_label(last.job):  # A label in another language takes more proof.
        return len(others) > 2 and bool(last.seconds) and _sums(last, others)
    if last.peak is None:
        return _sums(last, others)
    peaks = [each.peak or 0 for each in others]
    return _close(last.peak, sum(peaks)) or (
        _close(last.seconds, sum(each.seconds or 0 for each in others))
        and (_close(last.peak, max(peaks)) or _close(last.peak, fmean(peaks)))
    )


def _sums(total: Entry, others: Sequence[Entry]) -> bool:
    """Whether each figure that it has is the sum of the others'."""
    if total == Entry("", None, None):
        return False
    return (total.peak is None or _close(total.peak, sum(e.peak or 0 for e in others))) and (
        total.seconds is None or _close(total.seconds, sum(e.seconds or 0 for e in others))
    )


def _close(shown: float | None, exact: float) -> bool:
    """A spreadsheet saves what it shows, which may be three digits: 1.23E+10."""
    return bool(shown) and math.isclose(shown or 0, exact, rel_tol=0.005)
