"""Recorded runs, as CSV."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from yurt.errors import InputError
from yurt.spec.faults import place
from yurt.spec.text import read_text
from yurt.spec.units import GIB

COLUMNS = ("job", "input_bytes", "requested_bytes", "peak_bytes", "seconds")
_REQUIRED = ("job", "peak_bytes")
_SPACES = "[ \u00a0\u202f']"


class TraceRow(Struct, frozen=True):
    job: str
    input_bytes: int | None
    requested_bytes: int | None
    peak_bytes: int
    seconds: float | None


def read_trace(path: Path) -> list[TraceRow]:
    text = read_text(path, limit=GIB, fallback="cp1252").text
    rows = _rows(text, path)
    line, header, delimiter = next(rows, (1, [], ","))
    names = [re.sub(r"[ -]", "_", cell.strip().lower()) for cell in header]
    if missing := [name for name in _REQUIRED if name not in names]:
        expected = ",".join(COLUMNS)
        raise InputError(
            f"{place(path, line)}: the column '{missing[0]}' is missing; the header is {expected}"
        )
    if twice := [name for name in COLUMNS if names.count(name) > 1]:
        raise InputError(f"{place(path, line)}: the column '{twice[0]}' is there twice")
    trace = []
    for line, cells, _ in rows:
        try:
            if any(cells[len(names) :]):
                raise ValueError(
                    f"{len(cells)} cells under {len(names)} columns; is one not quoted?"
                )
            trace.append(_parse_row(dict(zip(names, cells, strict=False)), delimiter))
        except ValueError as error:
            raise InputError(f"{place(path, line)}: row {line}: {error}") from None
    return trace


def _rows(text: str, path: Path) -> Iterator[tuple[int, list[str], str]]:
    """The rows that hold anything, numbered as a spreadsheet would, with the delimiter."""
    first = text.lstrip().partition("\n")[0]
    hint = re.match(r'"?sep=(.)', first)  # Excel's way of naming the delimiter.
    delimiter = hint[1] if hint else max(",;\t|", key=first.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and not cells[0].startswith("sep="):
                yield reader.line_num, cells, delimiter
    except csv.Error as error:
        raise InputError(f"{place(path, reader.line_num)}: not valid CSV: {error}") from None


def _parse_row(cells: dict[str, str], delimiter: str) -> TraceRow:
    def number(column: str) -> float | None:
        if not (text := cells.get(column)):
            return None
        value = _parse_number(text, whole=column != "seconds", decimal_comma=delimiter != ",")
        if value is None:
            raise ValueError(f"{column} is '{text}', which is not a number from 0 up")
        return value

    for column in _REQUIRED:
        if not cells.get(column):
            raise ValueError(f"{column} is empty")
    given, requested, peak = (number(column) for column in COLUMNS[1:4])
    return TraceRow(
        job=cells["job"],
        input_bytes=None if given is None else round(given),
        requested_bytes=None if requested is None else round(requested),
        peak_bytes=round(peak or 0),
        seconds=number("seconds"),
    )


def _parse_number(text: str, *, whole: bool, decimal_comma: bool) -> float | None:
    """Plain, with thousands separators, with a decimal comma, or like 1.5E+09."""
    if not (text.isascii() and text.isdigit()):
        text = re.sub(_SPACES, "", text)
        by_commas = re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?", text)
        by_points = re.fullmatch(r"[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]*)?", text)
        if by_commas and (whole or not decimal_comma or "." in text):
            text = text.replace(",", "")
        elif by_points and ((whole and decimal_comma) or "," in text or text.count(".") > 1):
            text = text.replace(".", "")
        text = text.replace(",", ".")
        if not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?", text):
            return None
    return value if (value := float(text)) < 2**63 else None
