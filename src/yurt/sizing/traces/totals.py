"""The rows of a trace that sum other rows, and so are not tasks."""

import math
import re
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

_LABEL = re.compile(r"\b((sub|grand)?totals?|sum|summe|gesamt|totale|totaal)\b", re.IGNORECASE)


class Figures(Struct, frozen=True):
    job: str
    peak: float | None
    seconds: float | None


def is_total_label(job: str) -> bool:
    return not job or _LABEL.search(job) is not None


def find_totals(rows: Sequence[Figures]) -> set[int]:
    """The indexes of totals. A name is not enough, as a job may be called 'total'."""
    totals = set()
    start = 0
    for index, row in enumerate(rows[:-1]):
        if is_total_label(row.job):
            above = rows[start:index]
            is_named = any(row.job.startswith(f"{other.job} ") for other in above)
            if (len(above) > 1 or is_named) and _sums(row, above):
                totals.add(index)
            start = index + 1
    tasks = [row for index, row in enumerate(rows) if index not in totals]
    if len(tasks) > 2 and is_total_label(tasks[0].job) and _sums(tasks[0], tasks[1:]):
        totals.add(0)
        del tasks[0]
    if len(tasks) > 1 and (
        _is_footer(tasks[-1], tasks[:-1])
        or (totals and is_total_label(tasks[-1].job) and _sums(tasks[-1], rows[start:-1]))
    ):
        totals.add(len(rows) - 1)
    return totals


def _is_footer(last: Figures, others: Sequence[Figures]) -> bool:
    if any(other.job == last.job for other in others):
        return len(others) > 2 and is_total_label(last.job) and _sums(last, others)
    if not is_total_label(last.job):  # A label in another language takes more proof.
        return len(others) > 2 and bool(last.seconds) and _sums(last, others)
    if last.peak is None:
        return _sums(last, others)
    peaks = [other.peak or 0 for other in others]
    return _close(last.peak, sum(peaks)) or (
        _close(last.seconds, sum(other.seconds or 0 for other in others))
        and (_close(last.peak, max(peaks)) or _close(last.peak, fmean(peaks)))
    )


def _sums(total: Figures, others: Sequence[Figures]) -> bool:
    """Whether every figure of the total is the sum of the others'."""
    if total == Figures("", None, None):
        return False
    peak, seconds = sum(row.peak or 0 for row in others), sum(row.seconds or 0 for row in others)
    figures = (total.peak, peak), (total.seconds, seconds)
    return all(shown is None or _close(shown, exact) for shown, exact in figures)


def _close(shown: float | None, exact: float) -> bool:
    """A spreadsheet saves what it shows, which may be three digits: 1.23E+10."""
    return bool(shown) and math.isclose(shown or 0, exact, rel_tol=0.005)
