"""Nextflow's trace.txt, with units or with `trace.raw`."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from yurt.base.errors import Say
from yurt.base.units import counted, parse_duration, parse_size
from yurt.sizing.traces.table import Row, Table, TraceRow, parse_number

FIELDS = ("task_id", "hash", "process", "name", "status", "exit", "memory", "peak_rss", "realtime")
_SUCCEEDED = ("COMPLETED", "CACHED")
_UNFINISHED = ("FAILED", "ABORTED", "NEW", "SUBMITTED", "RUNNING")
_MULTILINE = {"script", "env"}


def read_tasks(table: Table, notice: Say) -> list[TraceRow]:
    """The tasks whose peak shows what they need, in the order in which they ended."""
    table.refuse_twice(FIELDS)
    for choices in (("name", "process"), ("peak_rss",)):
        if not any(name in table.names for name in choices):
            problem = f"the column '{choices[0]}' is missing; add it to trace.fields"
            raise table.fault(table.line, problem)
    tasks = []
    left_out: Counter[str] = Counter()
    seen = set()
    rows = list(_rows(table))
    for line, cells in rows:
        if len(cells) < len(table.names) and line == rows[-1][0]:
            left_out["cut short at the end of the file"] += 1
            continue
        try:
            fields = _fields(table, cells)
            identity = (fields.get("hash"), fields.get("name"))
            if why := _why_left_out(fields):
                left_out[why] += 1
            elif fields.get("status", "").upper() == "CACHED" and identity in seen:
                left_out["CACHED, and already counted"] += 1
            elif task := _task(fields):
                tasks.append(task)
                if "hash" in fields:
                    seen.add(identity)
            else:
                left_out["with no peak_rss measured"] += 1
        except ValueError as error:
            raise table.fault(line, error) from None
    reasons = "; ".join(f"{count} {why}" for why, count in left_out.items())
    if left_out and not tasks:
        raise table.fault(table.line, f"no task can be replayed: {reasons}")
    if left_out:
        notice(f"left out {left_out.total()} of {counted(len(rows), 'row')}: {reasons}")
    if "realtime" not in table.names and "duration" in table.names:
        notice("there is no realtime, so times are duration, which includes waiting in the queue")
    if not {"status", "exit"} & {*table.names}:
        notice("there is no status or exit, so failed tasks count as if they had completed")
    return tasks


def _rows(table: Table) -> Iterator[Row]:
    """Nextflow quotes nothing, so a script spreads its row over several lines."""
    if not _MULTILINE & {*table.names}:
        yield from table.rows()
        return
    start, row = 0, list[str]()
    for line, cells in table.rows(quoted=False):
        if row and (len(row) < len(table.names) or len(cells) == 1):
            row += cells[1:]
            continue
        if row:
            yield start, row
        start, row = line, cells
    if row:
        yield start, row


def _fields(table: Table, cells: list[str]) -> dict[str, str]:
    if len(cells) < len(table.names) or any(cells[len(table.names) :]):
        raise ValueError(
            f"{counted(len(cells), 'cell')} under {len(table.names)} columns; "
            "does a tag or a script hold the separator?"
        )
    pairs = zip(table.names, cells, strict=False)
    return {name: cell for name, cell in pairs if cell not in ("", "-")}


def _why_left_out(fields: dict[str, str]) -> str | None:
    status = fields.get("status", "").upper()
    if not ("process" in fields or "name" in fields):
        return "with no name"
    if status in _UNFINISHED or (not status and fields.get("exit", "0") != "0"):
        return f"{status or 'FAILED'}, whose peak does not show the need"
    if status and status not in _SUCCEEDED:
        raise ValueError(f"status is '{fields['status']}', which is not one of Nextflow's")
    return None


def _task(fields: dict[str, str]) -> TraceRow | None:
    # A task that ends before it is first sampled has a peak of 0.
    if not (peak := _quantity(fields, "peak_rss", parse_size, 1)):
        return None
    memory = _quantity(fields, "memory", parse_size, 1)
    time = "realtime" if "realtime" in fields else "duration"
    return TraceRow(
        job=fields.get("process") or fields["name"].partition(" (")[0],
        input_bytes=None,  # rchar is known only once the task has run.
        requested_bytes=round(memory) if memory else None,
        peak_bytes=round(peak),
        seconds=_quantity(fields, time, parse_duration, 1000),
    )


def _quantity(
    fields: dict[str, str], name: str, parse: Callable[[str], float], raw_per_unit: int
) -> float | None:
    if (text := fields.get(name)) is None:
        return None
    try:
        if text[-1].isalpha():
            return parse(re.sub(r",(?=[0-9]{1,2}\b|[0-9]s)", ".", text))
        # Raw figures are whole bytes or milliseconds, so a mark in 3.600 groups thousands.
        return parse_number(text, "," if "." in text else ".") / raw_per_unit
    except ValueError:
        example = "1.5 GB" if parse is parse_size else "1m 30s"
        raise ValueError(f"{name} is '{text}', which is not like {example}, nor raw") from None
