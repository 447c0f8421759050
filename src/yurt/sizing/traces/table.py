"""Delimited text as spreadsheets save it, and the task that a row of a trace stands for."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct

from yurt.base.errors import InputError
from yurt.base.faults import fault_at

Row = tuple[int, list[str]]

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100


class TraceRow(Struct, frozen=True):
    job: str
    input_bytes: int | None
    requested_bytes: int | None
    peak_bytes: int
    seconds: float | None


class Table(Struct, frozen=True):
    """A header, and the text below it. Rows are numbered by their line in the file."""

    path: Path
    line: int
    header: list[str]
    names: list[str]
    delimiter: str
    body: str

    def rows(self, *, quoted: bool = True) -> Iterator[Row]:
        """The rows that hold anything, but for the header again where files were joined."""
        reader = csv.reader(
            io.StringIO(self.body, newline=""),
            delimiter=self.delimiter,
            skipinitialspace=True,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        )
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                if any(cells) and cells[: len(self.header)] != self.header:
                    yield self.line + reader.line_num, cells
        except csv.Error as error:
            raise self.fault(self.line + reader.line_num, f"not valid CSV: {error}") from None

    def fault(self, line: int, message: object) -> InputError:
        row = "" if line == self.line else f"row {line}: "
        return fault_at(self.path, line, f"{row}{message}")

    def refuse_twice(self, columns: Collection[str]) -> None:
        if twice := [name for name in columns if self.names.count(name) > 1]:
            raise self.fault(self.line, f"the column '{twice[0]}' is there twice")


def find_table(path: Path, text: str, known: Collection[str]) -> Table:
    """The header is the first line that names the most `known` columns, by any delimiter."""
    hint = re.match(r'\s*"?sep=([^"\r\n])', text)  # Excel's way of naming the delimiter.
    most, best = 0, (1, list[str](), ",", len(text))
    stream = io.StringIO(text, newline="")
    for delimiter in hint[1] if hint else _DELIMITERS:
        stream.seek(0)
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in islice(reader, _MOST_TITLE_LINES):
                if (count := sum(_name(cell) in known for cell in cells)) > most:
                    most, best = count, (reader.line_num, cells, delimiter, stream.tell())
        except csv.Error:  # The wrong delimiter, or a fault that reading the rows will name.
            continue
    line, cells, delimiter, end = best
    header = [cell.strip() for cell in cells]
    while header and not header[-1]:
        header.pop()
    return Table(path, line, header, [_name(cell) for cell in header], delimiter, text[end:])


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())
