"""Recorded runs, as CSV or as Nextflow's trace."""

import math
import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from statistics import fmean

from msgspec import Struct

from yurt.base.errors import Say
from yurt.base.faults import place
from yurt.base.text import read_text
from yurt.base.units import GIB
from yurt.sizing.traces import nextflow
from yurt.sizing.traces.table import (
    Table,
    TraceRow,
    decimal_marks,
    find_table,
    is_ambiguous,
    parse_number,
)

COLUMNS = ("job", "input_bytes", "requested_bytes", "peak_bytes", "seconds")
_REQUIRED = ("job", "peak_bytes")
_BYTES = COLUMNS[1:4]
_UNKNOWN = {"", "-", "na", "n/a", "#n/a", "null"}
_LABEL = re.compile(r"\b((sub|grand)?totals?|sum|summe|gesamt|totale|totaal)\b", re.IGNORECASE)


def read_trace(path: Path, notice: Say = lambda _: None) -> list[TraceRow]:
    """`notice` is told of what is left out or assumed."""

    def tell(message: str) -> None:
        notice(f"{place(path)}: {message}")

    text = read_text(path, limit=GIB, errors="backslashreplace", may_be_pipe=True)
    table = find_table(path, unicodedata.normalize("NFC", text), {*COLUMNS, *nextflow.FIELDS})
    names = {*table.names}
    if "peak_bytes" in names or not ("peak_rss" in names or {"task_id", "name"} <= names):
        return _read_csv(table, tell)
    return nextflow.read_tasks(table, tell)


def _read_csv(table: Table, notice: Say) -> list[TraceRow]:
    lines, columns = _columns(table, notice)
    inputs, requests, peaks, seconds = _numbers(table, lines, columns, notice)
    rows = [Figures(*cells) for cells in zip(columns["job"], peaks, seconds, strict=True)]
    totals = find_totals(rows)
    trace = []
    for index, (line, row) in enumerate(zip(lines, rows, strict=True)):
        if index in totals:
            notice(f"left out row {line}, which is a total of other rows")
        elif not row.job or row.peak is None:
            raise table.fault(line, f"{'peak_bytes' if row.job else 'job'} is empty")
        else:
            given, requested = _whole(inputs[index]), _whole(requests[index])
            trace.append(TraceRow(row.job, given, requested, round(row.peak), row.seconds))
    if len(lines) > 1 and len(lines) - 1 not in totals:
        *others, last = columns["job"]
        if is_total_label(last) and last not in others:
            notice(f"row {lines[-1]}, '{last}', counts as a task: it is not the sum of the others")
    _tell_lookalikes(trace, notice)
    return trace


def _tell_lookalikes(trace: list[TraceRow], notice: Say) -> None:
    """Names that look alike may be one job typed twice, or two jobs."""
    first: dict[str, str] = {}
    for job in dict.fromkeys(row.job for row in trace):
        plain = re.sub(r"\s|\.$", "", unicodedata.normalize("NFKC", job)).casefold()
        if first.setdefault(plain, job) != job:
            notice(
                f"'{first[plain]}' and '{job}' count as two jobs; spell them alike if they are one"
            )


def _columns(table: Table, notice: Say) -> tuple[list[int], dict[str, list[str]]]:
    """Each row's line, and the cells of each of COLUMNS."""
    names = table.names
    if missing := [name for name in _REQUIRED if name not in names]:
        raise table.fault(
            table.line,
            f"the column '{missing[0]}' is missing; the header is {','.join(COLUMNS)}, "
            "or Nextflow's, separated by commas, semicolons, tabs or |",
        )
    table.refuse_twice(COLUMNS)
    rows = list(table.rows())
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise table.fault(
                line, f"{len(cells)} cells under {len(names)} columns; is one not quoted?"
            )
        cells += [""] * (len(names) - len(cells))
    absent = [name for name in COLUMNS if name not in names]
    columns = {name: [""] * len(rows) for name in absent}
    for index, name in enumerate(names):
        if name in COLUMNS:
            columns[name] = [cells[index] for _, cells in rows]
        elif name:
            hint = "".join(f"; did you mean {like}?" for like in get_close_matches(name, absent, 1))
            notice(f"ignored the column '{table.header[index]}'{hint}")
        elif any(cells[index] for _, cells in rows):
            notice(f"ignored column {index + 1}, which has no name")
    return [line for line, _ in rows], columns


def _numbers(
    table: Table, lines: list[int], columns: dict[str, list[str]], notice: Say
) -> list[list[float | None]]:
    """The values of each column after `job`."""
    numbers = []
    for name, marks in decimal_marks({n: columns[n] for n in COLUMNS[1:]}, _BYTES).items():
        mark = next(iter(marks)) if len(marks) == 1 else None
        if not marks and table.delimiter == ",":
            mark = "."  # Where the comma is the decimal mark, CSV has semicolons.
            if text := next(filter(is_ambiguous, columns[name]), None):
                read = parse_number(text, mark)
                notice(f"read {name} like '{text}' as {read:g}, since commas separate the cells")
        values: list[float | None] = []
        for line, text in zip(lines, columns[name], strict=True):
            try:
                value = None if text.lower() in _UNKNOWN else parse_number(text, mark)
                if value and value % 1 and name in _BYTES and is_ambiguous(text):
                    raise ValueError(f"'{text}', which by the file's other numbers is not whole")
            except ValueError as error:
                raise table.fault(line, f"{name} is {error}") from None
            values.append(value)
        numbers.append(values)
    return numbers


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


class Figures(Struct, frozen=True):
    job: str
    peak: float | None
    seconds: float | None


def is_total_label(job: str) -> bool:
    return not job or _LABEL.search(job) is not None


def find_totals(rows: Sequence[Figures]) -> set[int]:
    """The rows that sum other rows. A name is not enough, as a job may be called 'total'."""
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
